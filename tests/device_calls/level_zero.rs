//! Whole collectives on each machine that the Level Zero test driver plays.

use crate::rig::*;
use ccl::device::Backend;
use ccl::raw::Collective::Allreduce;
use std::process::Command;
use test_support::{Finished, Process, rank, start_ranks};

const CCL: &str = env!("CARGO_BIN_EXE_ccl");

/// The hierarchy, each rank's `ZE_AFFINITY_MASK`, the link between the cards, and how collectives then run, or
/// why they are staged. Ranks take the devices that they see in turn.
type Machine<'a> = (&'a str, &'a [&'a str], &'a str, Result<&'a str, &'a str>);

const MACHINES: [Machine; 8] = [
    ("FLAT", &["0,2", "0,2", "0,2"], "", Ok("slices")),
    ("FLAT", &["0,2", "0,2"], "broken", Err("gave wrong data")),
    ("FLAT", &["", "", ""], "", Err("rank 1's device has no access to rank 2's")),
    ("FLAT", &["0", "1"], "", Err("rank 0's device has no access to rank 1's")),
    ("FLAT", &["3", "2,3"], "", Ok("shared_device")),
    ("COMPOSITE", &["1", "1"], "", Ok("shared_device")),
    ("COMPOSITE", &["", ""], "", Err("rank 0's device has no access to rank 1's")),
    ("COMPOSITE", &["0.0,1.0", "0.0,1.0"], "", Ok("slices")),
];

fn is_skipped() -> bool {
    let is_test_driver =
        backend() == Backend::LevelZero && std::env::var_os("ZE_ENABLE_ALT_DRIVERS").is_some();
    if !is_test_driver {
        println!("skipped: not on the Level Zero test driver");
    }
    !is_test_driver
}

fn finish(ranks: Vec<Process>) -> Vec<Finished> {
    ranks.into_iter().map(|rank| rank.finish().success()).collect()
}

#[test]
#[ignore = "needs a device"]
fn every_collective_on_each_machine() {
    if is_skipped() {
        return;
    }
    if let Some(rank) = rank() {
        let device = rank % backend().devices().unwrap().len();
        return Rig::with(ccl::init().unwrap(), device, 1 << 17).check_all(&[5003]);
    }
    for (hierarchy, masks, link, path) in MACHINES {
        let ranks = finish(start_ranks(masks.len(), |rank, command| {
            command.env("ZE_FLAT_DEVICE_HIERARCHY", hierarchy).env("ZE_AFFINITY_MASK", masks[rank]);
            command.env("ZE_TEST_DRIVER_LINK", link).env("CCL_LOG_LEVEL", "info");
        }));
        let why_staged = ranks[0].stderr.lines().find(|line| line.contains("collectives are staged"));
        assert_eq!(why_staged.is_some(), path.is_err(), "{hierarchy} {masks:?}: {}", ranks[0]);
        assert!(why_staged.unwrap_or("").contains(path.err().unwrap_or("")), "{why_staged:?}");
    }
}

#[test]
#[ignore = "needs a device"]
fn the_benchmark_is_right_on_each_machine_and_names_its_path() {
    if is_skipped() {
        return;
    }
    for (hierarchy, masks, link, path) in MACHINES {
        let script = "shift $RANK; ZE_AFFINITY_MASK=$1 exec \"$0\" bench --device level-zero \
            -b 8 -e 2M -f 512 --iters 3 --warmup 1 --json";
        let mut command = Command::new(CCL);
        command.args(["run", "-n", &masks.len().to_string(), "sh", "-c", script, CCL]).args(masks);
        command.env("ZE_FLAT_DEVICE_HIERARCHY", hierarchy).env("ZE_TEST_DRIVER_LINK", link);
        let end = test_support::run(&mut command).success();
        assert_eq!(end.stdout.lines().count(), 3, "{end}");
        for line in end.stdout.lines() {
            let row: serde_json::Value = serde_json::from_str(line).unwrap();
            let through_peers =
                ["slices", "shared_device"].into_iter().find(|&name| row["algorithm"] == name);
            assert!(
                through_peers == path.ok() && row["wrong"] == 0 && row["device"] == "level-zero",
                "{end}"
            );
        }
    }
}

#[test]
#[ignore = "needs a device"]
fn a_repeated_call_is_recorded_once_and_replayed_on_new_values() {
    if is_skipped() {
        return;
    }
    if rank().is_some() {
        let mut rig = Rig::new(1 << 12);
        return (0..8).for_each(|_| rig.check(&Case::new(Allreduce, 1000)));
    }
    for (hierarchy, path) in [("FLAT", SLICES), ("FLAT", STAGED), ("COMPOSITE", DEFAULT)] {
        let ranks = finish(start_ranks(2, |_, command| {
            command.env("ZE_FLAT_DEVICE_HIERARCHY", hierarchy).env("CCL_LOG_LEVEL", "debug");
            command.envs(path.iter().copied());
        }));
        assert_eq!(ranks[0].stderr.matches("recording a list").count(), 1, "{}", ranks[0]);
    }
}

#[test]
#[ignore = "needs a device"]
fn threads_share_a_device_whose_lists_run_apart_and_are_warned() {
    if is_skipped() {
        return;
    }
    if rank().is_some() {
        let check = |comm| {
            Rig::with(comm, 0, 1 << 12).check(&Case::new(Allreduce, 1000));
            Ok(())
        };
        return drop(ccl::local(2, check).unwrap());
    }
    let ends = finish(start_ranks(1, |_, command| _ = command.env("ZE_TEST_DRIVER_RINGS", "own")));
    assert!(ends[0].stderr.contains("ranks 0 and 1 are in one process"), "{}", ends[0]);
}

#[test]
#[ignore = "needs a device"]
fn info_lists_the_devices_that_the_mask_shows() {
    if is_skipped() {
        return;
    }
    for (hierarchy, mask, count) in [("FLAT", "", 4), ("FLAT", "1,2,3", 3), ("COMPOSITE", "", 2)] {
        let variables = [("ZE_FLAT_DEVICE_HIERARCHY", hierarchy), ("ZE_AFFINITY_MASK", mask)];
        let end = test_support::run(Command::new(CCL).arg("info").envs(variables)).success();
        assert_eq!(end.stdout.matches("Test driver GPU").count(), count, "{end}");
    }
}
