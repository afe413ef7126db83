//! Sends and receives on device memory, which here is a mapping that the CPU cannot touch.

use crate::providers::LARGE_MESSAGES;
use ccl_core::comm::{Comm, Request};
use ccl_core::transport::{DeviceInterface, DeviceMemory};
use ccl_core::{Call, DataType, ErrorKind};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use std::{fs::File, os::unix::fs::FileExt, sync::Arc};
use test_support::{Libfabric, StrictCounts, in_ranks};

const BYTES: usize = 8 << 20;

struct DeviceBuffer {
    file: File,
    start: *mut u8,
}

impl DeviceBuffer {
    fn new(access: ProtFlags) -> Self {
        let file = File::from(rustix::fs::memfd_create("device", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
        file.set_len(BYTES as u64).unwrap();
        // SAFETY: a new mapping, which stays until the process ends.
        let start = unsafe { mmap(std::ptr::null_mut(), BYTES, access, MapFlags::SHARED, &file, 0) }.unwrap();
        Self { file, start: start.cast() }
    }

    fn describe(&self, interface: DeviceInterface) -> DeviceMemory {
        let dmabuf = Some(self.file.try_clone().unwrap().into());
        DeviceMemory { interface, ordinal: 0, address: self.start as u64, bytes: BYTES, dmabuf }
    }

    fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.file.read_exact_at(&mut bytes, offset as u64).unwrap();
        bytes
    }
}

fn pattern(len: usize, seed: usize) -> Vec<u8> {
    let period: Vec<_> = (0..251).map(|at| (at + seed) as u8).collect();
    period.repeat(len.div_ceil(251))[..len].to_vec()
}

/// Rank 0 sends, and rank 1 receives. The caller keeps the bytes until the request has ended.
fn post(comm: &Arc<Comm>, data: *mut u8, len: usize) -> Request {
    let call = match comm.rank {
        0 => Call::send(data, len, DataType::U8, 1, 7),
        _ => Call::recv(data, len, DataType::U8, 0, 7),
    };
    // SAFETY: by the caller.
    unsafe { comm.post(&call, None) }.unwrap()
}

/// Sends one message, with this rank's end in `device` or else on the host.
fn transfer(comm: &Arc<Comm>, device: Option<&DeviceBuffer>, len: usize, seed: usize) {
    const OFFSET: usize = 77;
    let expected = [pattern(len, seed), vec![0xEE]].concat();
    let mut bytes = if comm.rank == 0 { expected.clone() } else { vec![0xEE; len + 1] };
    if let Some(device) = device {
        device.file.write_all_at(&bytes, OFFSET as u64).unwrap();
        post(comm, device.start.wrapping_add(OFFSET), len).wait().unwrap();
        bytes = device.read(OFFSET, len + 1);
    } else {
        post(comm, bytes.as_mut_ptr(), len).wait().unwrap();
    }
    assert!(bytes == expected, "{len} bytes");
}

fn on_two_ranks(builds: &[Libfabric], variables: &[(&str, &str)], body: impl Fn(&Arc<Comm>)) {
    Libfabric::run(builds, variables, || {
        in_ranks(2, &[], |_| {
            let comm = ccl::init().unwrap();
            body(&ccl_core::comm::live()[0]);
            comm.close().unwrap();
        })
    });
}

fn every_length_between_every_kind_of_memory(comm: &Arc<Comm>) {
    let device = DeviceBuffer::new(ProtFlags::empty());
    let registration = comm.register_device_memory(device.describe(DeviceInterface::Cuda)).unwrap();
    // The first long message is sent before the receiver has offered its zero-copy port.
    for (seed, len) in [600_001, 0, 1, 3000, 32 << 10, 100_000, (1 << 20) + 5].into_iter().enumerate() {
        for on_device in [[true, true], [true, false], [false, true]] {
            transfer(comm, on_device[comm.rank].then_some(&device), len, seed);
        }
    }
    drop(registration);
    let counts = StrictCounts::take();
    assert!(counts.dmabuf_registrations > 0 && counts.live_device_registrations == 0, "{counts:?}");
}

#[test]
#[ignore = "needs libfabric"]
fn the_cpu_never_touches_it() {
    let builds = [Libfabric::Strict, Libfabric::StrictStriped];
    on_two_ranks(&builds, &[("STRICT_HMEM", "dmabuf")], every_length_between_every_kind_of_memory);
}

#[test]
#[ignore = "needs libfabric"]
fn on_efa_it_alone_is_registered() {
    let variables = [LARGE_MESSAGES, ("STRICT_HMEM", "dmabuf"), ("STRICT_PROVIDER", "efa")];
    on_two_ranks(&[Libfabric::Strict], &variables, every_length_between_every_kind_of_memory);
}

#[test]
#[ignore = "needs libfabric"]
fn many_messages_go_straight_from_device_to_device_under_one_registration() {
    const MESSAGE: usize = 512 << 10;
    on_two_ranks(&[Libfabric::Strict], &[LARGE_MESSAGES, ("STRICT_HMEM", "dmabuf")], |comm| {
        let device = DeviceBuffer::new(ProtFlags::empty());
        let _registration = comm.register_device_memory(device.describe(DeviceInterface::LevelZero)).unwrap();
        (0..3).for_each(|seed| transfer(comm, Some(&device), MESSAGE, seed));
        assert_eq!(StrictCounts::take().device_registrations, 1);

        let expected = pattern(BYTES, 9);
        if comm.rank == 0 {
            device.file.write_all_at(&expected, 0).unwrap();
        }
        let offsets = (0..BYTES).step_by(MESSAGE);
        let requests: Vec<_> = offsets.map(|at| post(comm, device.start.wrapping_add(at), MESSAGE)).collect();
        requests.iter().for_each(|request| _ = request.wait().unwrap());
        assert!(device.read(0, BYTES) == expected);
        let counts = StrictCounts::take();
        assert!([counts.open_sends, counts.open_device_receives][comm.rank] > 1, "{counts:?}");
        assert_eq!([counts.device_bytes_sent, counts.device_bytes_received][comm.rank], BYTES, "{counts:?}");
        assert_eq!(counts.device_bytes_copied, 0, "{counts:?}");
        assert_eq!(counts.device_registrations + counts.transfer_registrations, 0, "{counts:?}");
    });
}

#[test]
#[ignore = "needs libfabric"]
fn a_nic_that_takes_no_dmabuf_gets_the_address() {
    on_two_ranks(&[Libfabric::Strict], &[LARGE_MESSAGES, ("STRICT_HMEM", "address")], |comm| {
        let device = DeviceBuffer::new(ProtFlags::READ | ProtFlags::WRITE);
        let _registration = comm.register_device_memory(device.describe(DeviceInterface::Cuda)).unwrap();
        transfer(comm, Some(&device), 100_000, 1);
        let counts = StrictCounts::take();
        assert_eq!((counts.device_registrations, counts.dmabuf_registrations), (1, 0));

        let again = comm.register_device_memory(device.describe(DeviceInterface::Cuda));
        assert_eq!(again.err().unwrap().kind(), ErrorKind::InvalidUsage);
        let to_itself = Call::send(device.start, 1, DataType::U8, comm.rank, 0);
        // SAFETY: the mapping stays.
        assert_eq!(unsafe { comm.post(&to_itself, None) }.err().unwrap().kind(), ErrorKind::InvalidArgument);
    });
}

fn interfaces_taken(comm: &Comm) -> [bool; 2] {
    [DeviceInterface::Cuda, DeviceInterface::LevelZero].map(|it| comm.takes_device_memory(1 - comm.rank, it))
}

#[test]
#[ignore = "needs libfabric"]
fn a_provider_that_would_call_cuda_gets_none_of_its_memory() {
    let check = |comm: &Arc<Comm>| assert_eq!(interfaces_taken(comm), [false, true]);
    on_two_ranks(&[Libfabric::Strict], &[("STRICT_HMEM", "copies")], check);
}

#[test]
#[ignore = "needs libfabric"]
fn a_provider_without_hmem_gets_none() {
    let check = |comm: &Arc<Comm>| assert_eq!(interfaces_taken(comm), [false, false]);
    on_two_ranks(&[Libfabric::Strict, Libfabric::CondaTcp], &[], check);
}
