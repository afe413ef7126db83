//! Every setting: its variable, default, parser and meaning.

use super::{Environment, Rules, Tuning, Variable, parse};
use crate::Collective::{self, *};
use crate::{Result, Wire, algorithms::Algorithm, log::Level, wire::WIRES};
use std::{ops::RangeInclusive, time::Duration};

/// What carries data between hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Network {
    Tcp,
    Ofi,
    Mpi,
}

/// Which NICs a rank stripes over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Multirail {
    None,
    Local,
    Global,
}

/// How collectives on device memory reach the other ranks of one host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DevicePath {
    Auto,
    Slices,
    Staged,
}

/// What becomes of a queue whose call has failed, in a program that may never ask for the error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnDeviceError {
    Hold,
    Release,
}

macro_rules! settings {
    ($($(#[doc = $meaning:literal])+ $field:ident: $type:ty = $name:literal, $default:literal, $parse:expr;)*) => {
        /// The parsed variables. It has no `Debug`, as it holds the job's key.
        #[derive(Clone)]
        pub struct Settings {
            $($(#[doc = $meaning])+ pub $field: $type,)*
            /// All variables, the launcher's too.
            pub environment: Environment,
        }

        impl Settings {
            pub fn new(environment: Environment) -> Result<Self> {
                Self { $($field: environment.read($name, $default, $parse)?,)* environment }.checked()
            }

            /// What the variable of this name was read as.
            pub(super) fn meaning_of(&self, name: &str) -> Option<String> {
                match name {
                    $($name => Some(format!("{:?}", self.$field)),)*
                    _ => None,
                }
            }

            pub fn variables() -> Vec<Variable> {
                vec![$(Variable { name: $name, default: $default, meaning: concat!($($meaning),+).trim_ascii() },)*]
            }
        }
    };
}

settings! {
    /// Which lines go to stderr: error, warn, info or debug.
    log_level: Level = "CCL_LOG_LEVEL", "warn", parse::level;
    /// How long a rank waits for a live one, at start-up or in a call, before it fails.
    timeout: Option<Duration> = "CCL_TIMEOUT", "1800", parse::duration;
    /// How long it waits before it warns.
    warn_after: Option<Duration> = "CCL_WARN_AFTER", "60", parse::duration;
    /// Whether your launcher starts dead ranks again. If so, `init` and `repair` wait for the new process.
    replace_ranks: bool = "CCL_REPLACE_RANKS", "0", parse::switch;
    /// How many threads work on a large call, the caller included. The default is the rank's own cores, up to 16.
    worker_count: Option<usize> = "CCL_WORKER_COUNT", "auto",
        |text| parse::or_auto(text, |text| parse::number(text, 0..=256));
    /// The CPUs for those threads, such as 4-7. A host's ranks share them out in order.
    worker_affinity: Option<Vec<usize>> = "CCL_WORKER_AFFINITY", "auto", |text| parse::or_auto(text, parse::cpus);
    /// The algorithm for allreduce, or a list by size in bytes such as one_shot:0-4K;ring:4097-max.
    allreduce: Rules = "CCL_ALLREDUCE", "auto", |text| Rules::parse(Allreduce, text);
    /// The same for reduce.
    reduce: Rules = "CCL_REDUCE", "auto", |text| Rules::parse(Reduce, text);
    /// The same for broadcast.
    broadcast: Rules = "CCL_BROADCAST", "auto", |text| Rules::parse(Broadcast, text);
    /// Another name for CCL_BROADCAST, which holds where both force an algorithm.
    bcast: Rules = "CCL_BCAST", "auto", |text| Rules::parse(Broadcast, text);
    /// The same for allgather.
    allgather: Rules = "CCL_ALLGATHER", "auto", |text| Rules::parse(Allgather, text);
    /// The same for allgatherv.
    allgatherv: Rules = "CCL_ALLGATHERV", "auto", |text| Rules::parse(Allgatherv, text);
    /// The same for reduce_scatter.
    reduce_scatter: Rules = "CCL_REDUCE_SCATTER", "auto", |text| Rules::parse(ReduceScatter, text);
    /// The same for alltoall.
    alltoall: Rules = "CCL_ALLTOALL", "auto", |text| Rules::parse(Alltoall, text);
    /// The same for alltoallv.
    alltoallv: Rules = "CCL_ALLTOALLV", "auto", |text| Rules::parse(Alltoallv, text);
    /// The same for gather.
    gather: Rules = "CCL_GATHER", "auto", |text| Rules::parse(Gather, text);
    /// The same for scatter.
    scatter: Rules = "CCL_SCATTER", "auto", |text| Rules::parse(Scatter, text);
    /// The same for barrier.
    barrier: Rules = "CCL_BARRIER", "auto", |text| Rules::parse(Barrier, text);
    /// The algorithm for allreduce between hosts, in the form of CCL_ALLREDUCE.
    allreduce_scaleout: Rules = "CCL_ALLREDUCE_SCALEOUT", "auto", |text| Rules::parse_flat(Allreduce, text);
    /// The same for reduce.
    reduce_scaleout: Rules = "CCL_REDUCE_SCALEOUT", "auto", |text| Rules::parse_flat(Reduce, text);
    /// The same for broadcast.
    broadcast_scaleout: Rules = "CCL_BROADCAST_SCALEOUT", "auto", |text| Rules::parse_flat(Broadcast, text);
    /// Another name for CCL_BROADCAST_SCALEOUT.
    bcast_scaleout: Rules = "CCL_BCAST_SCALEOUT", "auto", |text| Rules::parse_flat(Broadcast, text);
    /// The same for allgather.
    allgather_scaleout: Rules = "CCL_ALLGATHER_SCALEOUT", "auto", |text| Rules::parse_flat(Allgather, text);
    /// The same for allgatherv.
    allgatherv_scaleout: Rules = "CCL_ALLGATHERV_SCALEOUT", "auto",
        |text| Rules::parse_flat(Allgatherv, text);
    /// The same for reduce_scatter.
    reduce_scatter_scaleout: Rules = "CCL_REDUCE_SCATTER_SCALEOUT", "auto",
        |text| Rules::parse_flat(ReduceScatter, text);
    /// The same for alltoall.
    alltoall_scaleout: Rules = "CCL_ALLTOALL_SCALEOUT", "auto", |text| Rules::parse_flat(Alltoall, text);
    /// The same for alltoallv.
    alltoallv_scaleout: Rules = "CCL_ALLTOALLV_SCALEOUT", "auto", |text| Rules::parse_flat(Alltoallv, text);
    /// The same for gather.
    gather_scaleout: Rules = "CCL_GATHER_SCALEOUT", "auto", |text| Rules::parse_flat(Gather, text);
    /// The same for scatter.
    scatter_scaleout: Rules = "CCL_SCATTER_SCALEOUT", "auto", |text| Rules::parse_flat(Scatter, text);
    /// The same for barrier.
    barrier_scaleout: Rules = "CCL_BARRIER_SCALEOUT", "auto", |text| Rules::parse_flat(Barrier, text);
    /// Whether ranks on one host use shared memory.
    shared_memory: bool = "CCL_ATL_SHM", "1", parse::switch;
    /// What carries data between hosts: tcp, ofi (libfabric) or mpi. The default is ofi on an RDMA network, and tcp
    /// elsewhere.
    network: Option<Network> = "CCL_ATL_TRANSPORT", "auto", |text| parse::or_auto(text, |text| {
        parse::choice(text, &[("tcp", Network::Tcp), ("ofi", Network::Ofi), ("mpi", Network::Mpi)])
    });
    /// The interfaces that TCP may use, as names, prefixes or subnets, such as ib,10.1.0.0/16.
    tcp_interface: Option<String> = "CCL_TCP_IFACE", "", parse::text;
    /// The ports that a rank may listen on, such as 40000-40099.
    tcp_ports: Option<RangeInclusive<usize>> = "CCL_TCP_PORT_RANGE", "auto",
        |text| parse::or_auto(text, |text| parse::range(text, 65535));
    /// How many TCP connections share a long message, from 1 to 8. The default is 5, and 1 over loopback.
    tcp_streams: Option<usize> = "CCL_TCP_STREAMS", "auto",
        |text| parse::or_auto(text, |text| parse::number(text, 1..=8));
    /// The interface on which the maker of a unique id listens. The default is CCL_TCP_IFACE.
    store_interface: Option<String> = "CCL_KVS_IFACE", "", parse::text;
    /// Whether TCP traffic is encrypted and authenticated. It rules out ofi and mpi.
    encrypt: bool = "CCL_ENCRYPT", "0", parse::switch;
    /// A secret that ranks need to join the job. The value none lets anyone join.
    job_key: Option<String> = "CCL_JOB_KEY", "", parse::text;
    /// How long another host may be silent before it counts as gone; 0 is never.
    heartbeat_timeout: Option<Duration> = "CCL_HEARTBEAT_TIMEOUT", "20", parse::duration;
    /// Which NICs a rank uses over ofi: none (only the nearest), local (all near it) or global (all).
    multirail: Multirail = "CCL_MNIC", "none", |text| {
        parse::choice(text, &[("none", Multirail::None), ("local", Multirail::Local), ("global", Multirail::Global)])
    };
    /// The NICs that ofi may use, as name prefixes separated by commas; ^ before one excludes it.
    nic_names: Option<String> = "CCL_MNIC_NAME", "", parse::text;
    /// The libfabric to load. The default is the libfabric.so.1 that the loader finds.
    ofi_library: Option<String> = "CCL_OFI_LIBRARY_PATH", "", parse::text;
    /// The libmpi to load if the program has none. The default is the launcher's.
    mpi_library: Option<String> = "CCL_MPI_LIBRARY_PATH", "", parse::text;
    /// Whether a reduction across hosts gives an element the same bits, whatever the buffer's size.
    reproducible: bool = "CCL_REPRODUCIBLE", "0", parse::switch;
    /// What sums of floats send between hosts: exact, or the narrower bf16 or int8, which round.
    wire: Wire = "CCL_WIRE", "exact", |text| parse::choice(text, &WIRES);
    /// A file from `ccl tune` that chooses the algorithms.
    tuning: Tuning = "CCL_TUNING_FILE", "", Tuning::load;
    /// How device buffers reach the ranks of one host: slices treats processes that share a GPU as if each had
    /// its own, and staged never maps a peer's memory.
    device_path: DevicePath = "CCL_DEVICE_PATH", "auto", |text| {
        parse::choice(text, &[("auto", DevicePath::Auto), ("slices", DevicePath::Slices), ("staged", DevicePath::Staged)])
    };
    /// After a failed call on PyTorch's backend or a SYCL queue: hold keeps the queue waiting until the program
    /// has taken the error, and ends the process if it has not within 10 s; release lets the queue go on.
    on_device_error: OnDeviceError = "CCL_ON_DEVICE_ERROR", "hold", |text| {
        parse::choice(text, &[("hold", OnDeviceError::Hold), ("release", OnDeviceError::Release)])
    };
    /// A folder into which each rank records its calls, for `ccl trace`.
    trace: Option<String> = "CCL_TRACE", "", parse::text;
    /// 1 emits ITT tasks for PTI, unitrace and VTune.
    itt_level: usize = "CCL_ITT_LEVEL", "0", |text| parse::number(text, 0..=9);
    /// Whether calls through oneCCL's APIs have ended when they return, or when their group does.
    op_sync: bool = "CCL_OP_SYNC", "0", parse::switch;
    /// PyTorch back ends to stand in for: gloo, nccl or both, separated by a comma.
    torch_replace: Option<String> = "CCL_TORCH_REPLACE", "", parse::text;
}

impl Settings {
    /// What forces a collective's algorithm, and its algorithm between hosts.
    pub(super) fn rules(&self, collective: Collective) -> Option<[&Rules; 2]> {
        Some(match collective {
            Allreduce => [&self.allreduce, &self.allreduce_scaleout],
            Reduce => [&self.reduce, &self.reduce_scaleout],
            Broadcast => [&self.broadcast, &self.broadcast_scaleout],
            Allgather => [&self.allgather, &self.allgather_scaleout],
            Allgatherv => [&self.allgatherv, &self.allgatherv_scaleout],
            ReduceScatter => [&self.reduce_scatter, &self.reduce_scatter_scaleout],
            Alltoall => [&self.alltoall, &self.alltoall_scaleout],
            Alltoallv => [&self.alltoallv, &self.alltoallv_scaleout],
            Gather => [&self.gather, &self.gather_scaleout],
            Scatter => [&self.scatter, &self.scatter_scaleout],
            Barrier => [&self.barrier, &self.barrier_scaleout],
            Send | Recv => return None,
        })
    }

    pub fn forced_algorithm(&self, collective: Collective, bytes: usize) -> Option<&'static Algorithm> {
        let other_name = || self.bcast.forced(bytes).filter(|_| collective == Broadcast);
        self.rules(collective)?[0].forced(bytes).or_else(other_name)
    }

    pub fn forced_between_hosts(&self, collective: Collective, bytes: usize) -> Option<&'static Algorithm> {
        let other_name = || self.bcast_scaleout.forced(bytes).filter(|_| collective == Broadcast);
        self.rules(collective)?[1].forced(bytes).or_else(other_name)
    }
}

/// Whether all ranks must agree on a variable.
pub(super) fn is_shared(name: &str) -> bool {
    let topic = name.trim_start_matches("CCL_");
    let chooses_algorithm = topic.trim_end_matches("_SCALEOUT").parse::<Collective>().is_ok();
    chooses_algorithm
        || [
            "ATL_SHM",
            "ATL_TRANSPORT",
            "DEVICE_PATH",
            "ENCRYPT",
            "REPLACE_RANKS",
            "REPRODUCIBLE",
            "TUNING_FILE",
            "WIRE",
        ]
        .contains(&topic)
}

/// oneCCL's variables that job scripts set and that mean nothing here. A final `_` stands for a family.
const INERT: &str = "ABORT_ON_THROW ALGO_FALLBACK ALLREDUCE_2D_ ALLREDUCE_NREDUCE_ ALLGATHERV_MONOLITHIC_ \
    ALLGATHERV_TOPO_ ALLTOALL_SCATTER_ ALLTOALLV_MONOLITHIC_ ATL_CACHE ATL_EXTRA_EP ATL_HMEM ATL_MPI_ ATL_RMA \
    ATL_SEND_PROXY ATL_SYNC_COLL BACKEND BARRIER_SYNC BCAST_PART_COUNT BF16 BLOCKING_WAIT BUFFER_CACHE CACHE_ \
    CHUNK_COUNT COMM_ CONFIGURATION CONFIGURATION_PATH DRMFD_ ENABLE_ FP16 FRAMEWORK FUSION FUSION_ KERNEL_ \
    KVS_CONNECTION_TIMEOUT KVS_GET_TIMEOUT KVS_IP_EXCHANGE KVS_IP_PORT KVS_MODE KVS_MPI_ALLGATHER KVS_PREFER_IPV6 \
    KVS_USE_MPI_RANKS LOCAL_RANK LOCAL_SIZE MAX_SHORT_SIZE MIN_CHUNK_SIZE MNIC_COUNT MNIC_OFFSET \
    OFI_ PLATFORM_TYPE PLUGIN PM_TYPE PMIX_ PRIORITY PROCESS_LAUNCHER QUEUE_DUMP RECV REDUCE_SCATTER_MONOLITHIC_ \
    REDUCE_SCATTER_TOPO_ ROOT RS_ SAME_STREAM SCHED_ SEND SKIP_SCHEDULER SPIN_COUNT STAGING_BUFFER SYCL_ TOPO_ \
    UNORDERED_COLL USE_EXTERNAL_QUEUE USE_HMEM WORKER_MEM_AFFINITY WORKER_OFFLOAD WORKER_WAIT WORLD_SIZE YIELD ZE_ \
    ALLGATHERV_PIPE_ ALLREDUCE_PIPE_ ALLTOALLV_TOPO_ ATL_MPI ATL_OFI_ CHECK_INPLACE_ALIASING DEBUG_TIMESTAMPS_LEVEL DTREE_ \
    ENTRY_MAX_UPDATE_TIME_SEC PLATFORM_INFO_HIDE PMI_FORCE_FINALIZE REDUCE_MONOLITHIC_ REDUCE_PIPE_ \
    REDUCE_SCATTER_FALLBACK_ALGO REDUCE_SCATTER_PIPE_ STRICT_ORDER";

pub(super) fn is_inert(name: &str) -> bool {
    name.strip_prefix("CCL_").is_some_and(|name| {
        INERT.split_whitespace().any(|inert| name == inert || inert.ends_with('_') && name.starts_with(inert))
    })
}
