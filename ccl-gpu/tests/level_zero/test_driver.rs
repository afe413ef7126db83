//! The machines that the test driver plays, and the faults that it has to catch.

use crate::{
    native::{Application, ze},
    *,
};
use ccl_gpu::kernel::Format;
use std::os::unix::process::ExitStatusExt;
use test_support::{Finished, in_ranks, rank, start_ranks};

/// Runs `body` in a process of its own, which may die.
fn apart(variables: &[(&str, &str)], body: impl FnOnce()) -> Finished {
    if rank().is_some() {
        body();
        std::process::exit(0);
    }
    start_ranks(1, |_, command| _ = command.envs(variables.iter().copied())).remove(0).finish()
}

#[test]
#[ignore = "needs the test driver"]
fn devices_follow_the_hierarchy_and_the_affinity_mask() {
    for (hierarchy, mask, expected) in [
        ("FLAT", "", "0 tile 0,0 tile 1,1 tile 0,1 tile 1"),
        ("FLAT", "1,2", "0 tile 1,1 tile 0"),
        ("COMPOSITE", "", "0,1"),
        ("COMPOSITE", "0.1,1", "0 tile 1,1"),
        ("FLAT", "7", "ZE_AFFINITY_MASK may hide them all"),
    ] {
        let place = |device: &ccl_gpu::DeviceInfo| match device.uuid {
            [.., card, 0] => card.to_string(),
            [.., card, tile] => format!("{card} tile {}", tile - 1),
        };
        let list = || match Backend::LevelZero.devices() {
            Ok(all) => println!("{}.", all.iter().map(place).collect::<Vec<_>>().join(",")),
            Err(failure) => println!("{failure}."),
        };
        let printed =
            apart(&[("ZE_FLAT_DEVICE_HIERARCHY", hierarchy), ("ZE_AFFINITY_MASK", mask)], list).stdout;
        assert!(printed.contains(&format!("{expected}.")), "{printed}");
    }
}

#[test]
#[ignore = "needs the test driver"]
fn a_loader_without_a_driver_is_an_error() {
    in_ranks(1, &[("ZE_ENABLE_ALT_DRIVERS", "libabsent.so")], |_| {
        assert_refused(Backend::LevelZero.devices(), "no driver has a GPU");
    });
}

#[test]
#[ignore = "needs the test driver"]
fn peer_access_is_partial() {
    in_ranks(1, &[("ZE_FLAT_DEVICE_HIERARCHY", "FLAT"), ("ZE_AFFINITY_MASK", "")], |_| {
        let mut gpus: Vec<_> = (0..4).map(Gpu::open).collect();
        let reached = |gpu: &Gpu| -> Vec<_> {
            (0..4).filter(|&peer| gpu.device.may_reach(gpus[peer].device.info().uuid)).collect()
        };
        assert_eq!(
            gpus.iter().map(reached).collect::<Vec<_>>(),
            [&[0, 1, 2][..], &[0, 1], &[0, 2, 3], &[2, 3]]
        );
        let memory = gpus[0].holding(&[1]);
        assert_eq!(gpus[2].device.locate(memory.place(), 4), Ok(None));
        assert_refused(gpus[3].device.locate(memory.place(), 4), "is on another device");
    });
}

#[test]
#[ignore = "needs the test driver"]
fn a_device_without_f64_runs_the_other_formats() {
    in_ranks(1, &[("ZE_TEST_DRIVER_F64", "0")], |_| {
        let device = Gpu::open(0).device;
        assert_refused(device.prepare(Format::F64), "has no f64");
        Format::ALL
            .iter()
            .filter(|&&format| format != Format::F64)
            .for_each(|&it| device.prepare(it).unwrap());
    });
}

/// Whether `action` has to wait while a list of the compute engine does.
fn is_held_up(application: &Application, action: impl FnOnce() + Send) -> bool {
    let event = application.wait_for_host();
    thread::scope(|scope| {
        let action = scope.spawn(action);
        thread::sleep(Duration::from_millis(300));
        let is_held_up = !action.is_finished();
        ze!(zeEventHostSignal(event));
        is_held_up
    })
}

#[test]
#[ignore = "needs the test driver"]
fn a_list_that_waits_starves_low_priority_and_holds_up_an_export() {
    in_ranks(1, &[], |_| {
        let (application, mut gpu) = (Application::new(), Gpu::open(0));
        let (memory, mut words) = (gpu.holding(&[1]), [0u32; 2]);
        let low = Application { list: application.new_list(1), ..application };
        let at = words.as_mut_ptr() as u64;
        assert!(is_held_up(&application, || {
            low.copy(at, at + 4, 4);
            low.synchronize();
        }));
        assert!(is_held_up(&application, || drop(gpu.device.export(memory.place().address()))));
    });
}

#[test]
#[ignore = "needs the test driver"]
fn a_host_read_of_device_memory_faults() {
    let finished = apart(&[], || {
        let memory = Gpu::open(0).holding(&[1]);
        // SAFETY: not at all; this process is meant to die of it.
        unsafe { (memory.place().address() as *const u32).read_volatile() };
    });
    assert_eq!(finished.status.signal(), Some(rustix::process::Signal::SEGV.as_raw()), "{finished}");
}

#[test]
#[ignore = "needs the test driver"]
fn commands_without_a_barrier_between_them_are_reordered() {
    let application = Application::new();
    let (input, mut middle, mut output) = ([7u32], [0u32], [0u32]);
    eventually(|| {
        middle[0] = 0;
        application.copy(middle.as_mut_ptr() as u64, input.as_ptr() as u64, 4);
        application.copy(output.as_mut_ptr() as u64, middle.as_ptr() as u64, 4);
        application.synchronize();
        std::hint::black_box(&mut output)[0] == 0
    });
}

#[test]
#[ignore = "needs the test driver"]
fn a_free_before_a_command_has_run_aborts() {
    let finished = apart(&[], || {
        let application = Application::new();
        // SAFETY: the application never destroys its handles.
        let mut gpu = Gpu::on(unsafe { ccl_gpu::adopt(application.queue()) }.unwrap());
        let memory = gpu.holding(&[1, 2]);
        let event = application.wait_for_host();
        application.copy(memory.place().address(), memory.place().at(4).address(), 4);
        ze!(zeMemFree(application.context, memory.place().address()));
        ze!(zeEventHostSignal(event));
        application.synchronize();
    });
    finished.failure(&["was freed before a command that uses it ran"]);
}
