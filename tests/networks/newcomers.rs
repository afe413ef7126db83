//! Growing and repairing across hosts.

use crate::{every_collective, expect, sends_and_receives, succeed, sum_until_failure};
use ccl::{Communicator, ErrorKind::*, Op, UniqueId};
use std::process::Command;
use test_support::{Hosts, Process, in_loopback_namespace, rank, rank_command, replacing};

/// Debian's libfabric stands in for a fabric.
pub fn select<'a>(network: &str, command: &'a mut Command) -> &'a mut Command {
    command.envs([("CCL_ATL_TRANSPORT", network), ("FI_PROVIDER", "tcp"), ("FI_TCP_IFACE", "eth0")])
}

#[test]
#[ignore = "needs network-tools and libfabric"]
fn a_job_on_one_host_grows_to_two_and_then_to_three() {
    const PLACES: [usize; 6] = [0, 0, 1, 0, 2, 1];
    if let Some(rank) = rank() {
        let mut comm = (rank < 2).then(|| ccl::init().unwrap());
        // The second id is made by a rank that was a newcomer itself.
        for (size, maker) in [(4, 0), (6, 2)].into_iter().filter(|&(size, _)| rank < size) {
            let id = (rank == maker).then(|| UniqueId::new().unwrap());
            if let Some(id) = &id {
                std::fs::write(format!("id{size}"), id.to_bytes()).unwrap();
                println!("made the id for {size}");
            }
            let read = || UniqueId::from_bytes(&std::fs::read(format!("id{size}")).unwrap()).unwrap();
            let grown = match &comm {
                Some(comm) => comm.grow(id.as_ref(), size).unwrap(),
                None => Communicator::from_unique_id(&read(), rank, size).unwrap(),
            };
            assert_eq!((grown.rank(), grown.newcomers()), (rank, &[size - 2, size - 1][..]));
            every_collective(&grown, &[5, 70_000]);
            sends_and_receives(&grown, &[3]);
            comm = Some(grown);
        }
        return comm.unwrap().close().unwrap();
    }
    in_loopback_namespace(|| {
        let hosts = Hosts::new(3);
        for network in ["tcp", "ofi"] {
            let mut ranks: Vec<Process> = Vec::new();
            for (rank, host) in PLACES.into_iter().enumerate() {
                if rank == 2 || rank == 4 {
                    ranks[rank - 2].wait_for_output("made the id");
                }
                let mut command = rank_command(rank, 2, 29500);
                select(network, &mut command).env("CCL_LOG_LEVEL", "info").current_dir(hosts.folder());
                ranks.push(Process::spawn(hosts.enter(host, &mut command)));
            }
            let ends = succeed(ranks);
            assert!(ends[0].stderr.contains(&format!("hosts: 3; transports: shm+{network}")), "{}", ends[0]);
        }
    });
}

/// Each side is given new processes for all the ranks that it cannot reach, so each could make a whole job.
#[test]
#[ignore = "needs network-tools"]
fn only_the_larger_side_of_a_cut_is_repaired() {
    if let Some(rank) = rank() {
        let id = || UniqueId::from_bytes(&std::fs::read(std::env::var("ID").unwrap()).unwrap()).unwrap();
        let repaired = if std::env::var_os("NEWCOMER").is_some() {
            Communicator::from_unique_id(&id(), rank, 3)
        } else {
            let comm = ccl::init().unwrap();
            if rank != 1 {
                std::fs::write(std::env::var("ID").unwrap(), UniqueId::new().unwrap().to_bytes()).unwrap();
            }
            sum_until_failure(&comm);
            comm.repair_with_id(&id()).map(|repaired| repaired.communicator).inspect_err(|error| {
                expect(error, RankLost, &["only a majority"]);
                expect(&comm.shrink().unwrap_err(), InvalidUsage, &["may have gone on"]);
            })
        };
        let outcome = repaired.map(|comm| {
            every_collective(&comm, &[70_000]);
            comm.newcomers().to_vec()
        });
        return println!("outcome: {:?}", outcome.map_err(|error| error.kind()));
    }
    in_loopback_namespace(|| {
        let hosts = Hosts::new(2);
        let start = |rank, host: usize, is_newcomer: bool| {
            let mut command = rank_command(rank, 3, 29500);
            command.env("CCL_HEARTBEAT_TIMEOUT", "3").env("ID", hosts.folder().join(format!("id{host}")));
            Process::spawn(hosts.enter(host, command.envs(is_newcomer.then_some(("NEWCOMER", "1")))))
        };
        let mut ranks = vec![start(0, 0, false), start(1, 0, false), start(2, 1, false)];
        ranks.iter_mut().for_each(|rank| rank.wait_for_output("ready"));
        hosts.cut(1);
        ranks.extend([start(2, 0, true), start(0, 1, true), start(1, 1, true)]);
        let (repaired, out) = ("outcome: Ok([2])", "outcome: Err(RankLost)");
        for (end, expected) in succeed(ranks).iter().zip([repaired, repaired, out, repaired, out, out]) {
            assert!(end.stdout.contains(expected), "{end}");
        }
    });
}

#[test]
#[ignore = "needs network-tools"]
fn a_rank_that_was_cut_off_comes_back_as_a_newcomer() {
    if let Some(rank) = rank() {
        let old = ccl::init().unwrap();
        sum_until_failure(&old);
        let comm = if rank == 2 {
            expect(&old.repair().unwrap_err(), RankLost, &["only a majority"]);
            println!("left out");
            ccl::init().unwrap()
        } else {
            let smaller = old.shrink().unwrap().communicator;
            println!("left out");
            smaller.repair().unwrap().communicator
        };
        assert_eq!((comm.rank(), comm.newcomers()), (rank, &[2][..]));
        every_collective(&comm, &[70_000]);
        return comm.close().unwrap();
    }
    in_loopback_namespace(|| {
        let hosts = Hosts::new(2);
        let mut ranks = crate::hosts::start(&hosts, &[0, 0, 1], &[("CCL_HEARTBEAT_TIMEOUT", "3")]);
        ranks.iter_mut().for_each(|rank| rank.wait_for_output("ready"));
        hosts.cut(1);
        ranks.iter_mut().for_each(|rank| rank.wait_for_output("left out"));
        hosts.reconnect(1);
        succeed(ranks);
    });
}

/// So many ranks start through a leader on each host, and each is monitored by only a few.
#[test]
#[ignore = "needs network-tools"]
fn a_job_of_36_ranks_is_repaired() {
    const VICTIMS: [&[usize]; 2] = [&[0], &[12, 13, 35]];
    if let Some(rank) = rank() {
        let (mut comm, mut repairs) = (ccl::init().unwrap(), [0u8]);
        loop {
            let mut sum = [rank as u32];
            comm.allreduce(&mut repairs, Op::Max).unwrap();
            comm.allreduce(&mut sum, Op::Sum).unwrap();
            assert_eq!(sum, [35 * 36 / 2]);
            let Some(victims) = VICTIMS.get(usize::from(repairs[0])) else { return comm.close().unwrap() };
            let _ = comm.barrier();
            if victims.contains(&rank) {
                std::process::exit(9);
            }
            assert!(comm.barrier().is_err());
            comm = comm.repair().unwrap().communicator;
            assert_eq!(comm.newcomers(), *victims);
            repairs[0] += 1;
        }
    }
    in_loopback_namespace(|| {
        let hosts = Hosts::new(3);
        succeed([(0, 1), (1, 2), (2, 1)].map(|(host, replacements)| {
            let mut command =
                replacing(env!("CARGO_BIN_EXE_ccl"), 12 * host..12 * host + 12, 36, replacements);
            Process::spawn(hosts.enter(host, command.env("CCL_TIMEOUT", "100")))
        }));
    });
}
