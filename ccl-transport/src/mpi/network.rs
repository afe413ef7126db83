//! The `mpi` network.

use super::{Session, abi};
use crate::{
    net::{Completion, HEADER, Limits, Network, Peer, Posted, Sending, Span, Token},
    ofi::rdma_devices,
    socket,
};
use ccl_core::{Result, Settings, error, transport::NETWORK_MESSAGE_BYTES};
use serde::{Deserialize, Serialize};
use std::ffi::c_int;

const EAGER_BYTES: usize = HEADER + (64 << 10);
/// Over TCP, Open MPI holds a message of 64 KiB or more until its receiver answers.
const OPEN_MPI_EAGER_BYTES: usize = 60 << 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Address {
    world_rank: c_int,
    world_size: c_int,
    /// Tells two processes that claim one rank from two threads.
    process: [u8; 8],
}

impl Address {
    fn parse(bytes: &[u8]) -> Result<Self> {
        let address = postcard::from_bytes::<Self>(bytes).ok();
        let address = address.filter(|address| (0..address.world_size).contains(&address.world_rank));
        address.ok_or_else(|| error!(Mismatch, "a rank's address is not one of MPI"))
    }
}

/// A process has one at a time.
pub struct Mpi {
    session: &'static Session,
    own: Address,
    world_ranks: Vec<c_int>,
    /// Open MPI then takes UCX or libfabric, which move a long message best in one piece.
    has_rdma: bool,
}

/// Initialises MPI unless the program has. Nothing can be sent before [`create_comm`].
pub fn open(settings: &Settings) -> Result<Mpi> {
    let session = Session::get(settings)?;
    let abi::CommInfo { rank, size, .. } = session.world;
    let own = Address { world_rank: rank, world_size: size, process: socket::random()? };
    Ok(Mpi { session, own, world_ranks: Vec::new(), has_rdma: !rdma_devices().is_empty() })
}

/// Lets the processes with these addresses reach each other. Each of them calls it, with the same addresses.
pub fn create_comm<'a>(settings: &Settings, addresses: impl IntoIterator<Item = &'a [u8]>) -> Result<()> {
    let session = Session::get(settings)?;
    let mut addresses = addresses.into_iter().map(Address::parse).collect::<Result<Vec<_>>>()?;
    addresses.sort();
    addresses.dedup();
    if addresses
        .windows(2)
        .any(|pair| pair[0].world_rank == pair[1].world_rank || pair[0].world_size != pair[1].world_size)
    {
        return Err(error!(
            Startup,
            "the ranks are not in one MPI_COMM_WORLD: start them with the mpirun of {}, or set CCL_ATL_TRANSPORT to tcp or ofi",
            session.title
        ));
    }
    let ranks: Vec<_> = addresses.iter().map(|address| address.world_rank).collect();
    // SAFETY: there are so many.
    session.check(unsafe { (session.plugin.create_comm)(ranks.as_ptr(), ranks.len()) }, "make a communicator")
}

// SAFETY: it uses each buffer within its length, and only until it reports the end.
unsafe impl Network for Mpi {
    fn name(&self) -> String {
        format!("mpi ({})", self.session.title)
    }

    fn limits(&self) -> Limits {
        let is_open_mpi = self.session.title.starts_with("Open MPI");
        Limits {
            message_bytes: NETWORK_MESSAGE_BYTES,
            eager_bytes: if is_open_mpi { OPEN_MPI_EAGER_BYTES } else { EAGER_BYTES },
            piece_bytes: if is_open_mpi && !self.has_rdma {
                OPEN_MPI_EAGER_BYTES
            } else {
                NETWORK_MESSAGE_BYTES
            },
            // The least that the standard allows.
            max_tag: 32767,
            ports: 1,
            // MPI cannot give up a transfer that has begun, so it never gets the caller's memory.
            direct_from: None,
            preposted_receives: 0,
            callers_only: !self.session.any_thread,
        }
    }

    fn address(&self) -> Vec<u8> {
        postcard::to_stdvec(&self.own).unwrap_or_default()
    }

    fn add_peer(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        crate::net::set_entry(&mut self.world_ranks, peer, Address::parse(address)?.world_rank);
        Ok(())
    }

    unsafe fn send(&mut self, to: Peer, tag: u32, span: Span, _: Sending, token: Token) -> Result<Posted> {
        let (data, len) = (span.data.as_ptr(), span.len as c_int);
        // SAFETY: by the caller.
        let code =
            unsafe { (self.session.plugin.send)(self.world_ranks[to], tag as c_int, data, len, token) };
        self.session.check(code, "send").map(|()| Posted::Pending)
    }

    unsafe fn receive(&mut self, from: Option<Peer>, tag: u32, span: Span, token: Token) -> Result<Posted> {
        let from = from.map_or(abi::ANY_SOURCE, |peer| self.world_ranks[peer]);
        let (data, len) = (span.data.as_ptr(), span.len as c_int);
        // SAFETY: by the caller.
        match unsafe { (self.session.plugin.receive)(from, tag as c_int, data, len, token) } {
            abi::WRONG_THREAD => Ok(Posted::Busy),
            code => self.session.check(code, "receive").map(|()| Posted::Pending),
        }
    }

    fn poll(&mut self, _: Option<Peer>, completions: &mut Vec<Completion>) -> Result<()> {
        let (mut ended, mut count) = (std::ptr::dangling(), 0);
        match (self.session.plugin.poll)(&mut ended, &mut count) {
            // A thread that waits on another communicator polls this one too, which must not fail it.
            abi::WRONG_THREAD => return Ok(()),
            code => self.session.check(code, "make progress")?,
        }
        // SAFETY: the plug-in's list lasts until the next poll.
        for &abi::Completion { token, len, code } in unsafe { std::slice::from_raw_parts(ended, count) } {
            completions.push(Completion {
                token,
                outcome: self.session.check(code, "end a transfer").map(|()| len),
            });
        }
        Ok(())
    }

    fn cancel(&mut self, _: Token) {}
}

impl Drop for Mpi {
    fn drop(&mut self) {
        (self.session.plugin.release)();
    }
}
