//! What holds on the test driver and on Intel's hardware alike.

use crate::{
    native::{Application, descriptor, ze},
    *,
};
use rustix::time::{ClockId, clock_gettime};

fn in_own_context() -> (Application, Gpu) {
    let application = Application::new();
    // SAFETY: the application never destroys its handles.
    let gpu = Gpu::on(unsafe { ccl_gpu::adopt(application.queue()) }.unwrap());
    (application, gpu)
}

#[test]
#[ignore = "needs a Level Zero driver"]
fn copies_and_kernels_keep_their_order_across_engines() {
    const COUNT: usize = 100_003;
    let mut gpu = Gpu::open(0);
    let (total, term) = (gpu.holding(&[0; COUNT]), gpu.holding(&[0; COUNT]));
    let (total, term) = (total.place(), term.place());
    let terms: Vec<_> = (1..=20).map(|factor| multiples(factor, COUNT)).collect();
    for values in &terms {
        let from = Place::Host(values.as_ptr().cast_mut().cast());
        submit(&mut *gpu.queue, &[Command::Copy { from, to: term, bytes: 4 * COUNT }]);
        submit(&mut *gpu.queue, &[sum(&[term, term], term, COUNT), sum(&[total, term], total, COUNT)]);
    }
    assert!(gpu.read(total, COUNT) == multiples(420, COUNT));
}

/// The first thing to look at on new hardware: it fails if side work cannot pass a list that is held.
#[test]
#[ignore = "needs a Level Zero driver"]
pub fn side_work_runs_between_the_callers_earlier_and_later_commands() {
    let (application, mut gpu) = in_own_context();
    let memory = gpu.holding(&[0; 64]);
    let place = memory.place();
    for round in 1..100 {
        let (input, mut output) = (multiples(round, 64), [0u32; 64]);
        let pinned = gpu.device.allocate(MemoryKind::Pinned, 256).unwrap();
        application.copy(place.address(), input.as_ptr() as u64, 256);
        // SAFETY: the list is this device's, and this thread's.
        let mut block = unsafe { gpu.device.hold(application.queue()) }.unwrap();
        application.copy(pinned.place().address(), place.address(), 256);
        eventually(|| block.reached().unwrap());
        submit(&mut *gpu.queue, &[sum(&[place; 3], place, 64)]);
        eventually(|| gpu.queue.pending().unwrap() == 0);
        drop(block);
        application.synchronize();
        application.copy(output.as_mut_ptr() as u64, pinned.place().address(), 256);
        application.synchronize();
        assert_eq!(output[..], multiples(3 * round, 64));
    }
}

#[test]
#[ignore = "needs a Level Zero driver"]
fn gates_may_open_before_the_list_reaches_them() {
    let (application, gpu) = in_own_context();
    // SAFETY: the list is this device's, and this thread's.
    let hold = || unsafe { gpu.device.hold(application.queue()) }.unwrap();
    let first = hold();
    (0..100).for_each(|_| drop(hold()));
    let mut last = hold();
    drop(gpu.device.allocate(MemoryKind::Device, 64).unwrap());
    assert!(!last.reached().unwrap());
    drop(first);
    eventually(|| last.reached().unwrap());
    drop(last);
    application.synchronize();
}

#[test]
#[ignore = "needs a Level Zero driver"]
fn repeated_work_sees_new_data_and_new_allocations() {
    let mut gpu = Gpu::open(0);
    for generation in 0..4 {
        let memory = gpu.holding(&[0; 1000]);
        let place = memory.place();
        for round in 1..5 {
            gpu.write(place, &multiples(10 * generation + round, 1000));
            (0..3).for_each(|_| submit(&mut *gpu.queue, &[sum(&[place; 2], place, 1000)]));
            assert_eq!(gpu.read(place, 1000), multiples(8 * (10 * generation + round), 1000));
        }
    }
}

#[test]
#[ignore = "needs a Level Zero driver"]
fn a_buffer_may_span_the_pieces_of_a_reserved_range() {
    let (application, mut gpu) = in_own_context();
    let (start, page) = application.segments(3);
    let (place, count) = (Place::Pointer(start + 4), 3 * page / 4 - 1);
    assert_eq!(gpu.device.locate(place, 4 * count), Ok(None));
    assert_refused(gpu.device.locate(place, 4 * count + 1), "reach past its allocation");
    gpu.write(place, &multiples(1, count));
    (0..3).for_each(|_| gpu.run(&[sum(&[place; 2], place, count)]));
    assert!(gpu.read(place, count) == multiples(8, count));
}

#[test]
#[ignore = "needs a Level Zero driver"]
fn an_exported_allocation_is_the_same_memory_in_another_context() {
    let (mut owner, (_application, mut peer)) = (Gpu::open(0), in_own_context());
    let memory = owner.holding(&multiples(1, 1 << 20));
    let allocation = owner.device.locate(memory.place().at(400), 8).unwrap().unwrap();
    assert_eq!((allocation.base, allocation.bytes), (memory.place().address(), 4 << 20));
    for factor in [2, 4] {
        let handle = owner.device.sharing().unwrap().export(allocation).unwrap();
        let mapping = peer.device.sharing().unwrap().import(handle, allocation.bytes).unwrap();
        peer.run(&[sum(&[mapping.place(); 2], mapping.place(), 1 << 20)]);
        assert!(owner.read(memory.place(), 1 << 20) == multiples(factor, 1 << 20));
    }
    let handle = owner.device.sharing().unwrap().export(allocation).unwrap();
    assert_refused(peer.device.sharing().unwrap().import(handle, 1 << 40), "only a part");
}

#[test]
#[ignore = "needs a Level Zero driver"]
fn wrong_arguments_are_named() {
    let (mut application, mut gpu) = in_own_context();
    let (memory, ordinary) = (gpu.holding(&[0; 1 << 16]), [0u8; 64]);
    assert_refused(
        gpu.device.locate(Place::Pointer(ordinary.as_ptr() as u64), 64),
        "is not device, shared or",
    );
    assert_refused(gpu.device.locate(memory.place().at(1), 4 << 16), "reach past its allocation");
    assert_refused(gpu.device.locate(memory.place(), usize::MAX), "reach past its allocation");
    assert_refused(gpu.device.allocate(MemoryKind::Device, 1 << 46), "cannot allocate");
    let recorded = descriptor(0xf, &[0, 0]);
    ze!(zeCommandListCreate(
        application.context,
        application.device,
        recorded.as_ptr(),
        &raw mut application.list
    ));
    // SAFETY: the list is this device's, and this thread's.
    assert_refused(unsafe { gpu.device.hold(application.queue()) }, "needs an immediate command list");
    application.device = 0;
    // SAFETY: the handles are valid or null.
    assert_refused(unsafe { ccl_gpu::adopt(application.queue()) }, "not a Level Zero GPU");
}

#[test]
#[ignore = "needs a Level Zero driver"]
fn a_timed_queue_reports_in_the_hosts_time() {
    let now = || Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap().as_nanos() as u64;
    let mut gpu = Gpu::open(0);
    let memory = gpu.holding(&[1; 1 << 18]);
    let opened = now();
    gpu.queue = gpu.device.side_queue(true).unwrap();
    let start = now();
    gpu.run(&[sum(&[memory.place(); 2], memory.place(), 1 << 18)]);
    // The two clocks were read together at some moment while the queue was made.
    let (span, slack) = (gpu.queue.take_span().unwrap(), start - opened + 1_000_000);
    assert!(start - slack < span.start && span.start < span.end && span.end < now() + slack, "{span:?}");
    assert_eq!(gpu.queue.take_span(), None);
}
