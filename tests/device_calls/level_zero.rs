//! Whole collectives on each machine that the Level Zero test driver plays.

use crate::rig::*;
use ccl::device::Backend;
use ccl::raw::Collective::Allreduce;
use std::process::Command;
use test_support::{Finished, Process, rank, start_ranks};

const CCL: &str = env!("CARGO_BIN_EXE_ccl");

/// The hierarchy, each rank's `ZE_AFFINITY_MASK`, the link between the cards, and why data is staged, if it is.
/// Ranks take the devices that they see in turn.
type Machine<'a> = (&'a str, &'a [&'a str], &'a str, Option<&'a str>);

const MACHINES: [Machine; 10] = [
    ("FLAT", &["0,2", "0,2", "0,2"], "", None),
    ("FLAT", &["0,2", "0,2"], "broken", Some("gave wrong data")),
    ("FLAT", &["0,2", "0,2"], "stale", Some("gave wrong data")),
    (
        "FLAT",
        &["", "", ""],
        "",
        Some("ranks 1 and 2 is staged through host memory, which is slow: their devices have no access"),
    ),
    ("FLAT", &["0", "1"], "", None),
    ("FLAT", &["1", "2"], "", Some("cannot map")),
    ("FLAT", &["3", "2,3"], "", None),
    ("COMPOSITE", &["1", "1"], "", None),
    ("COMPOSITE", &["", ""], "", Some("have no access")),
    ("COMPOSITE", &["0.0,1.0", "0.0,1.0"], "", None),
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
    for (hierarchy, masks, link, why) in MACHINES {
        let ranks = finish(start_ranks(masks.len(), |rank, command| {
            command.env("ZE_FLAT_DEVICE_HIERARCHY", hierarchy).env("ZE_AFFINITY_MASK", masks[rank]);
            command.env("ZE_TEST_DRIVER_LINK", link);
        }));
        let printed: String = ranks.iter().map(|rank| rank.stderr.as_str()).collect();
        assert_eq!(
            printed.matches("is staged").count(),
            usize::from(why.is_some()),
            "{hierarchy} {masks:?}: {printed}"
        );
        assert!(printed.contains(why.unwrap_or("")), "{printed}");
    }
}

#[test]
#[ignore = "needs a device"]
fn the_benchmark_is_right_on_each_machine() {
    if is_skipped() {
        return;
    }
    for (hierarchy, masks, link, _) in MACHINES.into_iter().step_by(3) {
        let script = "shift $RANK; ZE_AFFINITY_MASK=$1 exec \"$0\" bench --device level-zero \
            -b 8 -e 2M -f 512 --iters 3 --warmup 1 --json";
        let mut command = Command::new(CCL);
        command.args(["run", "-n", &masks.len().to_string(), "sh", "-c", script, CCL]).args(masks);
        command.env("ZE_FLAT_DEVICE_HIERARCHY", hierarchy).env("ZE_TEST_DRIVER_LINK", link);
        let end = test_support::run(&mut command).success();
        assert_eq!(end.stdout.lines().count(), 3, "{end}");
        for line in end.stdout.lines() {
            let row: serde_json::Value = serde_json::from_str(line).unwrap();
            assert!(row["wrong"] == 0 && row["device"] == "level-zero", "{end}");
        }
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
