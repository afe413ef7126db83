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
fn repeated_work_sees_new_data_and_new_allocations() {
    let mut gpu = Gpu::open(0);
    for generation in 0..4 {
        let memory = gpu.holding(&[0; 1000]);
        let place = memory.place();
        for round in 1..5 {
            gpu.write(place, &multiples(10 * generation + round, 1000));
            (0..3).for_each(|_| gpu.sum(&[place; 2], place, 1000));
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
    (0..3).for_each(|_| gpu.sum(&[place; 2], place, count));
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
        let handle = owner.device.export(allocation.base).unwrap();
        let mapping = peer.device.import(handle, allocation.bytes).unwrap();
        peer.sum(&[mapping.place(); 2], mapping.place(), 1 << 20);
        assert!(owner.read(memory.place(), 1 << 20) == multiples(factor, 1 << 20));
    }
    let handle = owner.device.export(allocation.base).unwrap();
    assert_refused(peer.device.import(handle, 1 << 40), "only a part");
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
    assert_refused(unsafe { gpu.device.owns(application.queue()) }, "needs an immediate command list");
    application.device = 0;
    // SAFETY: the handles are valid or null.
    assert_refused(unsafe { ccl_gpu::adopt(application.queue()) }, "not a Level Zero GPU");
}

#[test]
#[ignore = "needs a Level Zero driver"]
fn marks_are_in_the_hosts_time() {
    let now = || Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap().as_nanos() as u64;
    let (mut gpu, start) = (Gpu::open(0), now());
    // SAFETY: the queue is this device's.
    let mark = unsafe { gpu.device.mark(gpu.queue.raw()) }.unwrap();
    // The two clocks were read together at some moment of that call.
    let slack = now() - start + 1_000_000;
    gpu.queue.finish().unwrap();
    assert!((start - slack..now() + slack).contains(&mark.time().unwrap().unwrap()));
}
