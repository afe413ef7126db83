//! What two ranks of a host tell each other while they set up. It is written as futures, so that one thread can
//! meet several peers, for several ranks, at once.

use crate::{Handle, KernelDevice, Memory};
use bytemuck::{Pod, Zeroable};
use ccl_core::comm::{Comm, check_interrupt};
use ccl_core::signature::UserCall;
use ccl_core::{Call, DataType, Error, Result};
use ccl_transport::shm::{DescriptorServer, DescriptorServerAddress, Offered};
use std::os::fd::OwnedFd;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};
use std::{future::poll_fn, pin::Pin, pin::pin, sync::Arc};

/// Arbitrary, and far from the tags that programs use.
const TAG: u64 = 0xc0_77ec_7de7_1ce5;

pub type Pending<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

pub async fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    poll_fn(|_| attempt().map_or(Poll::Pending, Poll::Ready)).await
}

/// Runs all of them to their ends, by turns.
pub async fn join_all<T>(mut futures: Vec<Pending<'_, T>>) -> Vec<T> {
    let mut outputs: Vec<_> = futures.iter().map(|_| None).collect();
    poll_fn(|context| {
        for (future, output) in futures.iter_mut().zip(&mut outputs).filter(|(_, output)| output.is_none()) {
            if let Poll::Ready(value) = future.as_mut().poll(context) {
                *output = Some(value);
            }
        }
        if outputs.iter().all(Option::is_some) { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
    outputs.into_iter().flatten().collect()
}

/// Polls on the calling thread. `interrupted` has to make the future end.
pub fn block_on<T>(future: impl Future<Output = T>, interrupted: impl Fn()) -> T {
    let (mut future, start) = (pin!(future), Instant::now());
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return output;
        }
        std::thread::sleep((start.elapsed() / 64).clamp(Duration::from_micros(20), Duration::from_millis(5)));
        if check_interrupt().is_err() {
            interrupted();
        }
    }
}

/// A communicator that is being set up, and the user's call that errors then name.
pub struct Setup {
    pub comm: Arc<Comm>,
    pub user_call: UserCall,
}

impl std::ops::Deref for Setup {
    type Target = Arc<Comm>;

    fn deref(&self) -> &Arc<Comm> {
        &self.comm
    }
}

impl Setup {
    /// Fails the communicator, which also ends its other handshakes, on both sides.
    pub fn fail(&self, error: Error) -> Error {
        crate::executor::fail(self, self.user_call.signature.name(), error)
    }
}

/// Sends `value` to `peer`, and gives what that sends here.
pub async fn swap<T: Pod>(comm: &Setup, peer: usize, value: T) -> Result<T> {
    let buffers = Box::leak(Box::new([value, T::zeroed()]));
    let [ours, theirs] = buffers.each_mut().map(|buffer| std::ptr::from_mut(buffer).cast::<u8>());
    let calls = [
        Call::recv(theirs, size_of::<T>(), DataType::U8, peer, TAG),
        Call::send(ours, size_of::<T>(), DataType::U8, peer, TAG),
    ];
    let mut result = Ok(());
    // SAFETY: the buffers are freed only after both calls have ended.
    for started in calls.map(|call| unsafe { comm.post_for(comm.user_call, 0, &call) }) {
        result = result.and(match started {
            Ok(request) => until(|| request.test()).await.map(drop),
            Err(error) => Err(error),
        });
    }
    // SAFETY: this is the box from above, and nothing uses it any more.
    let buffers = unsafe { Box::from_raw(buffers) };
    result.map(|()| buffers[1])
}

/// A descriptor that a rank has put up for one peer. All zeros is none.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct DescriptorOffer {
    pid: u64,
    nonce: u64,
    id: u64,
}

impl DescriptorOffer {
    /// The offer stands until what this adds to `open_offers` is dropped.
    pub fn new(descriptor: OwnedFd, peer: usize, open_offers: &mut Vec<Offered>) -> Result<Self> {
        let server = DescriptorServer::get()?;
        let offered = server.offer_to(peer, descriptor)?;
        let offer = Self { pid: server.address.pid.into(), nonce: server.address.nonce, id: offered.id };
        open_offers.push(offered);
        Ok(offer)
    }

    pub fn fetch(self, comm: &Setup, peer: usize) -> Result<Option<OwnedFd>> {
        let server = DescriptorServerAddress { pid: self.pid as u32, nonce: self.nonce };
        let mut stall = ccl_core::comm::Stall::default();
        let mut on_wait = || {
            comm.check()?;
            stall.inspect(comm, &comm.user_call, |rank| rank == peer, || Some(peer))
        };
        (self.pid != 0).then(|| server.fetch_segment(self.id, comm.rank, &mut on_wait)).transpose()
    }
}

/// CUDA refuses to map memory at addresses where its owner has freed other memory that is still mapped, as after the
/// owner alone has ended a communicator. The owner then keeps what was refused, and offers a new allocation.
pub const MAX_MAPPING_ATTEMPTS: usize = 8;

/// Device memory that a rank has exported for a peer in another context. All zeros is none.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct MemoryOffer {
    handle: [u8; 64],
    descriptor: DescriptorOffer,
    bytes: u64,
}

impl MemoryOffer {
    pub fn new(
        device: &dyn KernelDevice,
        base: u64,
        bytes: usize,
        peer: usize,
        open_offers: &mut Vec<Offered>,
    ) -> Result<Self> {
        let Handle { bytes: handle, descriptor } = device.export(base)?;
        let descriptor =
            descriptor.map(|descriptor| DescriptorOffer::new(descriptor, peer, open_offers)).transpose()?;
        Ok(Self { handle, descriptor: descriptor.unwrap_or(Zeroable::zeroed()), bytes: bytes as u64 })
    }

    pub fn import(
        self,
        comm: &Setup,
        peer: usize,
        device: &dyn KernelDevice,
    ) -> Result<Option<Box<dyn Memory>>> {
        if self.bytes == 0 {
            return Ok(None);
        }
        let handle = Handle { bytes: self.handle, descriptor: self.descriptor.fetch(comm, peer)? };
        device.import(handle, self.bytes).map(Some)
    }
}
