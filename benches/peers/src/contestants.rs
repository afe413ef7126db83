//! Each library, with the settings at which it does best.

use crate::events::{Event, Network};
use clap::ValueEnum;
use xtask::{Component, components::peers};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Library {
    /// ccl-rs through libccl.so.2
    Ccl,
    /// ccl-rs through its Rust API
    CclRust,
    Oneccl,
    IntelMpi,
    OpenMpi,
    Mpich,
    /// Only the copies that cannot be avoided, and one crossing of a cache line
    Limit,
}

impl Library {
    pub fn is_ours(self) -> bool {
        matches!(self, Self::Ccl | Self::CclRust)
    }

    /// What holds a peer.
    pub fn component(self) -> Option<&'static Component> {
        match self {
            Self::Oneccl | Self::IntelMpi => Some(&peers::ONECCL),
            Self::OpenMpi => Some(&peers::OPEN_MPI),
            Self::Mpich => Some(&peers::MPICH),
            Self::Ccl | Self::CclRust | Self::Limit => None,
        }
    }
}

impl Network {
    /// The peer whose libraries carry our data too.
    pub fn carrier(self) -> Option<Library> {
        match self {
            Self::Shm | Self::Tcp => None,
            Self::Ofi => Some(Library::Oneccl),
            Self::IntelMpi | Self::IntelMpiShm => Some(Library::IntelMpi),
            Self::OpenMpi | Self::OpenMpiShm => Some(Library::OpenMpi),
            Self::Mpich | Self::MpichShm => Some(Library::Mpich),
        }
    }
}

/// A library with one set of settings. Of several for one library, the best counts at each size.
pub struct Contestant {
    pub library: Library,
    /// The peer whose launcher starts it. Without one, ranks are plain processes.
    pub launcher: Option<Library>,
    /// `NAME=value`, apart by spaces.
    pub variables: String,
}

const OVER_LIBFABRIC: &str = "FI_PROVIDER=tcp FI_TCP_IFACE=lo";

pub fn entered(event: &Event, libraries: &[Library]) -> Vec<Contestant> {
    let carrier = event.network.carrier();
    let mut contestants = Vec::new();
    for &library in libraries {
        let is_peer = library.component().is_some();
        if is_peer && carrier.is_some_and(|carrier| carrier != library) {
            continue;
        }
        let launcher = if library.is_ours() { carrier } else { is_peer.then_some(library) };
        let variants = settings(library, event).into_iter();
        contestants.extend(variants.map(|variables| Contestant { library, launcher, variables }));
    }
    contestants
}

fn settings(library: Library, event: &Event) -> Vec<String> {
    use {Library::*, Network::Ofi, Network::Shm, Network::Tcp};
    let if_oversubscribed = |variables| if event.ranks > 2 { variables } else { "" };
    let intel_yield = if_oversubscribed("I_MPI_THREAD_YIELD=2 I_MPI_SPIN_COUNT=1");
    let intel_shm = format!("I_MPI_FABRICS=shm {intel_yield}");
    let one = |variables: &str| vec![variables.to_owned()];
    let network = match event.network {
        network if library.is_ours() => network,
        Network::IntelMpi | Network::OpenMpi | Network::Mpich => Tcp,
        Network::IntelMpiShm | Network::OpenMpiShm | Network::MpichShm => Shm,
        network => network,
    };
    match (library, network) {
        (Limit, _) | (Ccl | CclRust, Shm) => one(""),
        (Ccl | CclRust, Tcp) => one("CCL_ATL_SHM=0 CCL_ATL_TRANSPORT=tcp"),
        (Ccl | CclRust, Ofi) => one(&format!("CCL_ATL_SHM=0 CCL_ATL_TRANSPORT=ofi {OVER_LIBFABRIC}")),
        (Ccl | CclRust, network) => {
            let carriers = network.carrier().into_iter().flat_map(|mpi| settings(mpi, event));
            carriers.map(|mpi| format!("CCL_ATL_SHM=0 CCL_ATL_TRANSPORT=mpi {mpi}")).collect()
        }
        (Oneccl, Tcp | Ofi) => one(&format!("CCL_WORKER_OFFLOAD=0 CCL_ATL_TRANSPORT=ofi {OVER_LIBFABRIC}")),
        (Oneccl, _) => {
            let inline = format!("CCL_WORKER_OFFLOAD=0 {intel_shm}");
            let direct = format!("{inline} CCL_ATL_SYNC_COLL=1 CCL_ALLREDUCE=direct");
            if event.ranks > 2 { vec![direct] } else { vec![inline, direct] }
        }
        // Without `pt2pt` its small collectives go through shared memory whatever the fabric.
        (IntelMpi, Tcp) => {
            one(&format!("I_MPI_FABRICS=ofi I_MPI_COLL_INTRANODE=pt2pt {OVER_LIBFABRIC} {intel_yield}"))
        }
        (IntelMpi, _) => {
            let large = "I_MPI_ADJUST_ALLREDUCE=13 I_MPI_ADJUST_ALLTOALL=3 I_MPI_ADJUST_BCAST=4";
            vec![intel_shm.clone(), format!("{intel_shm} {large} I_MPI_SHM={}", intel_copy_routines())]
        }
        (OpenMpi, Tcp) => one("OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo"),
        (OpenMpi, _) => one("OMPI_MCA_pml=ucx OMPI_MCA_pml_ucx_tls=any OMPI_MCA_pml_ucx_devices=any"),
        // It never yields its core: each message would cost a time slice, and a turn many minutes.
        (Mpich, Shm | Tcp) if event.ranks > 2 => Vec::new(),
        (Mpich, Tcp) => one(&format!("MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_CH4_NETMOD=ofi {OVER_LIBFABRIC}")),
        (Mpich, _) => one(""),
    }
}

/// Intel MPI's fastest way through shared memory that this processor can run.
fn intel_copy_routines() -> &'static str {
    let cpu = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    if cpu.contains(" avx512f") { "skx_avx512" } else { "skx_avx2" }
}
