//! Calls on f32 on one NVIDIA GPU: among threads, which stand in for separate GPUs, among processes that share it,
//! and over loopback TCP beside NCCL's sockets.
//!
//! `cargo bench --bench gpu`. NCCL comes from the PyTorch of `python3`. Arguments choose among [`PARTS`].

mod cuda;
mod rank;

use ccl::raw::{Collective, Collective::*};
use ccl::{Communicator, Op, Result};
use cuda::{Graph, Product, stream_of};
use rank::Rank;
use std::process;

const PARTS: [&str; 4] = ["threads", "processes", "tcp", "nccl"];

const SMALL: usize = 1 << 10;
const MEDIUM: usize = 64 << 20;
const LARGE: usize = 256 << 20;

/// peers.py times the same.
const OVER_TCP: [Collective; 6] = [Allreduce, Allgather, ReduceScatter, Alltoall, Broadcast, Send];

fn gigabytes_a_second(bytes: usize, microseconds: f64) -> f64 {
    bytes as f64 / microseconds / 1e3
}

/// From a graph of many calls, as a model's has.
fn time_replayed(rank: &mut Rank) -> Result<f64> {
    const CALLS: u32 = 100;
    let graph =
        Graph::capture(stream_of(&*rank.queue), || (0..CALLS).try_for_each(|_| rank.call(Allreduce, SMALL)))?;
    Ok(rank.time(10, |_| graph.replay())? / f64::from(CALLS))
}

fn small_calls_among_threads(comm: Communicator) -> Result<()> {
    let mut rank = Rank::new(comm, SMALL)?;
    let (queued, replayed) = (rank.time_call(1000, Allreduce, SMALL)?, time_replayed(&mut rank)?);
    rank.check_sums(SMALL)?;
    let size = rank.comm.size();
    rank.report(format_args!(
        "{size} threads: allreduce of 1 KiB {queued:.1} µs, from a graph {replayed:.1} µs"
    ));
    rank.close()
}

fn large_calls_among_threads(comm: Communicator) -> Result<()> {
    let mut rank = Rank::new(comm, LARGE)?;
    let allreduce = rank.time_call(20, Allreduce, LARGE)?;
    rank.check_sums(LARGE)?;
    let [send, exchange] = [rank.time_call(20, Send, LARGE)?, rank.time(20, |rank| rank.exchange(LARGE))?];
    let [reduced, sent, exchanged] = [allreduce, send, exchange].map(|time| gigabytes_a_second(LARGE, time));
    rank.report(format_args!(
        "2 threads, 256 MiB: allreduce {reduced:.0} GB/s, send {sent:.0} GB/s, send and receive {exchanged:.0} GB/s each way"
    ));

    const PRODUCTS: u32 = 30;
    let mut product = if rank.comm.rank() == 0 { Product::new(&*rank.device)? } else { None };
    let mut time_products = || product.as_mut().map(|product| product.time(PRODUCTS)).transpose();
    let alone = time_products().and_then(|_| time_products())?;
    rank.comm.barrier()?;
    // Enough to outlast the products.
    (0..300).try_for_each(|_| rank.call(Allreduce, LARGE))?;
    let beside = time_products()?;
    rank.queue.finish()?;
    rank.comm.barrier()?;
    match alone.zip(beside) {
        Some((alone, beside)) => rank.report(format_args!(
            "2 threads: a bf16 product of 8192² takes {alone:.0} µs alone, {beside:.0} µs beside both ranks' allreduce: \
             it loses {:.0}%",
            100.0 * (1.0 - alone / beside)
        )),
        None => rank.report(format_args!("2 threads: no matrix product, as libcublas is not on the library path")),
    }
    rank.close()
}

fn among_processes(comm: Communicator) -> Result<()> {
    let mut rank = Rank::new(comm, LARGE)?;
    let (small, replayed) = (rank.time_call(1000, Allreduce, SMALL)?, time_replayed(&mut rank)?);
    let large = rank.time_call(30, Allreduce, LARGE)?;
    rank.check_sums(LARGE)?;
    let [from, to] = rank.buffers.each_ref().map(|buffer| buffer.place());
    let copy =
        rank.time(30, |rank| if rank.comm.rank() == 0 { rank.copy(from, to, LARGE) } else { Ok(()) })?;
    rank.report(format_args!(
        "2 processes: allreduce of 1 KiB {small:.1} µs, from a graph {replayed:.1} µs; of 256 MiB {large:.0} µs, {:.2} times two copies",
        large / copy / 2.0
    ));
    let [alltoallv, send] = [rank.time_call(10, Alltoallv, MEDIUM)?, rank.time_call(10, Send, MEDIUM)?];
    let exchange = rank.time(10, |rank| rank.exchange(MEDIUM))?;
    rank.report(format_args!(
        "2 processes, 64 MiB: alltoallv {alltoallv:.0} µs, send {send:.0} µs, send and receive {exchange:.0} µs"
    ));
    rank.close()
}

fn over_tcp(comm: Communicator) -> Result<()> {
    let mut rank = Rank::new(comm, MEDIUM)?;
    let on_device = rank.time_call(3, Allreduce, MEDIUM)?;
    rank.check_sums(MEDIUM)?;
    let (input, mut output) = (vec![1f32; MEDIUM / 4], vec![0f32; MEDIUM / 4]);
    let on_host = rank.time(3, |rank| rank.comm.allreduce_into(&input, &mut output, Op::Sum))?;
    rank.report(format_args!(
        "tcp: allreduce of 64 MiB {on_device:.0} µs, {:.2} times the call on host memory ({on_host:.0} µs)",
        on_device / on_host
    ));
    for collective in OVER_TCP {
        let [small, medium] =
            [rank.time_call(20, collective, SMALL)?, rank.time_call(2, collective, MEDIUM)?];
        rank.report(format_args!("tcp: {collective} of 1 KiB {small:.0} µs, of 64 MiB {medium:.0} µs"));
    }
    rank.close()
}

fn measure(part: &str) -> Result<()> {
    match part {
        "threads" => {
            ccl::local(2, small_calls_among_threads)?;
            ccl::local(8, small_calls_among_threads)?;
            ccl::local(2, large_calls_among_threads).map(drop)
        }
        "processes" => among_processes(ccl::init()?),
        _ => over_tcp(ccl::init()?),
    }
}

fn command_for(part: &str) -> process::Command {
    let this = std::env::current_exe().expect("cannot find this program");
    let mut command = process::Command::new(if part == "nccl" { "python3".into() } else { this });
    match part {
        "nccl" => command.args(["-c", include_str!("peers.py")]),
        // Each rank's stream needs a hardware queue of its own.
        "threads" => command.arg(part).env("CUDA_DEVICE_MAX_CONNECTIONS", "32"),
        "tcp" => command.arg(part).envs([("CCL_ATL_SHM", "0"), ("CCL_ATL_TRANSPORT", "tcp")]),
        _ => command.arg(part),
    };
    command
}

/// Its processes meet on loopback.
fn run(part: &str) -> bool {
    let (port, size) = (test_support::free_port().to_string(), if part == "threads" { 1 } else { 2 });
    let start = |rank: usize| {
        let mut command = command_for(part);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", size.to_string());
        command
            .envs([("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", &port)])
            .spawn()
            .expect("cannot start a rank")
    };
    let ranks: Vec<_> = (0..size).map(start).collect();
    ranks.into_iter().filter_map(|mut rank| rank.wait().ok()).filter(|status| status.success()).count()
        == size
}

fn main() -> Result<()> {
    let asked: Vec<_> = std::env::args().filter(|word| PARTS.contains(&word.as_str())).collect();
    if std::env::var_os("RANK").is_some() {
        return measure(&asked[0]);
    }
    println!("{}", ccl::device::Backend::Cuda.devices()?[0].name);
    let parts = PARTS.into_iter().filter(|&part| asked.is_empty() || asked.iter().any(|word| word == part));
    let failed: Vec<_> = parts.filter(|part| !run(part)).collect();
    assert!(failed.is_empty(), "a rank failed in {failed:?}");
    Ok(())
}
