//! A window over buffers that the ranks already have, on the host or on SYCL devices.

use super::host_memory::{self, Shared};
use crate::sycl;
use ccl::{Communicator, Error, Result, internal, raw::On};
use ccl_core::{ErrorExt, comm::Comm, comm::Stall, error};
use ccl_transport::shm::{DescriptorServer, DescriptorServerAddress, Mapping};
use std::sync::Arc;

/// This rank's buffer.
pub struct Buffer {
    address: usize,
    bytes: usize,
    memory: Memory,
}

enum Memory {
    Host(Shared),
    /// With a queue of its device.
    LevelZero(On),
    /// No other process can map it.
    OpenCl,
}

/// What a rank tells the others: its kind of memory, and its buffer's bytes. The rest is for host memory.
type Record = [u64; 6];

/// The kind of a rank whose arguments were refused.
const REFUSED: u64 = 0;
const KINDS: [&str; 4] = ["nothing", "host memory", "Level Zero memory", "OpenCL memory"];

impl Buffer {
    pub fn new(communicator: &Communicator, address: usize, bytes: usize) -> Result<Self> {
        if address == 0 || bytes == 0 {
            return Err(error!(InvalidArgument, "{}", if bytes == 0 { "size is 0" } else { "buff is null" }));
        }
        let memory = match host_memory::share(address, bytes)? {
            Some(shared) => Memory::Host(shared),
            None => match sycl::queue_for_memory(communicator, address, bytes)? {
                Some((on, true)) => Memory::LevelZero(on),
                Some((_, false)) => Memory::OpenCl,
                None => {
                    return Err(error!(
                        InvalidArgument,
                        "buff: {address:#x} is neither from onecclMemAlloc nor memory of a SYCL device"
                    ));
                }
            },
        };
        Ok(Self { address, bytes, memory })
    }

    fn record(&self) -> Result<Record> {
        let bytes = self.bytes as u64;
        Ok(match &self.memory {
            Memory::Host(Shared { file_bytes, offset, .. }) => {
                let server = DescriptorServer::get()?.address;
                [1, bytes, *file_bytes as u64, *offset as u64, server.pid.into(), server.nonce]
            }
            Memory::LevelZero(_) => [2, bytes, 0, 0, 0, 0],
            Memory::OpenCl => [3, bytes, 0, 0, 0, 0],
        })
    }
}

pub struct Window {
    pub rank: usize,
    /// The ranks of this host.
    pub neighbours: Vec<usize>,
    /// For each rank, its buffer's bytes, and its address here if that is in reach.
    parts: Vec<(usize, Option<usize>)>,
    _mappings: Vec<Mapping>,
    _on_device: Option<Arc<ccl_gpu::Window>>,
}

impl Window {
    /// Collective. A rank whose buffer was refused takes part too, so that all return an error and stay in step.
    pub fn register(communicator: &Communicator, buffer: Result<Buffer>) -> Result<Self> {
        let (comm, rank) = (internal::core(communicator), communicator.rank());
        let own = buffer.and_then(|buffer| Ok((buffer.record()?, buffer)));
        let mut records = vec![Record::default(); communicator.size()];
        let own_record = own.as_ref().map_or(Record::default(), |own| own.0);
        communicator.allgather_into(&own_record[..], records.as_flattened_mut())?;
        let (_, buffer) = own?;
        check_kinds(&records)?;

        let mut window = Self {
            rank,
            neighbours: comm.topology.neighbours(rank).to_vec(),
            parts: records.iter().map(|record| (record[1] as usize, None)).collect(),
            _mappings: Vec::new(),
            _on_device: None,
        };
        match &buffer.memory {
            Memory::Host(shared) => {
                // The others are waiting for this rank, so its failure has to be theirs.
                let mapped = window.map_neighbours(communicator, shared, &records);
                mapped.map_err(|error| comm.check().err().unwrap_or_else(|| fail(comm, error)))?;
            }
            Memory::LevelZero(on) => {
                let (engine, start) = (internal::devices(communicator), buffer.address as *mut u8);
                // SAFETY: the plug-in keeps the queue for ever, and the caller the buffer as long as the window.
                let on_device = unsafe { engine.register_window(start, buffer.bytes, on) }?;
                for peer in on_device.peers() {
                    window.parts[peer].1 = Some(on_device.address(peer)? as usize);
                }
                window._on_device = Some(on_device);
            }
            Memory::OpenCl => {}
        }
        window.parts[rank].1 = Some(buffer.address);
        Ok(window)
    }

    fn map_neighbours(
        &mut self,
        communicator: &Communicator,
        own: &Shared,
        records: &[Record],
    ) -> Result<()> {
        let (comm, rank) = (internal::core(communicator), self.rank);
        let peers: Vec<_> = self.neighbours.iter().copied().filter(|&peer| peer != rank).collect();
        let mut offers = Vec::new();
        let mut ids = vec![0u64; records.len()];
        for &peer in &peers {
            let file = own.file.try_clone().map_err(Error::system("duplicate a descriptor"))?;
            let offer = DescriptorServer::get()?.offer_to(peer, file.into())?;
            ids[peer] = offer.id;
            offers.push(offer);
        }
        communicator.alltoall(&mut ids)?;

        for peer in peers {
            let [_, _, file_bytes, offset, pid, nonce] = records[peer];
            let mut stall = Stall::default();
            let mut on_wait = || {
                comm.check()?;
                stall.inspect(comm, &"registering a window", |other| other == peer, || Some(peer))
            };
            let server = DescriptorServerAddress { pid: pid as u32, nonce };
            let mapping =
                Mapping::new(server.fetch_segment(ids[peer], rank, &mut on_wait)?, file_bytes as usize)?;
            self.parts[peer].1 = Some(mapping.at(offset as usize).as_ptr().expose_provenance());
            self._mappings.push(mapping);
        }
        // The offers have to stand until every peer has fetched its own.
        communicator.barrier()
    }

    /// Null if the buffer of `peer` is out of reach.
    pub fn address(&self, peer: usize, offset: usize) -> Result<usize> {
        let last = self.parts.len() - 1;
        let &(bytes, start) = self
            .parts
            .get(peer)
            .ok_or_else(|| error!(InvalidArgument, "peer is {peer}, but the ranks are 0 to {last}"))?;
        if offset >= bytes {
            return Err(error!(
                InvalidArgument,
                "offset is {offset}, but rank {peer} registered {bytes} bytes"
            ));
        }
        Ok(start.map_or(0, |start| start + offset))
    }
}

fn check_kinds(records: &[Record]) -> Result<()> {
    if let Some(rank) = records.iter().position(|record| record[0] == REFUSED) {
        return Err(error!(InvalidArgument, "the buffer of rank {rank} was refused").blaming(rank));
    }
    let Some(rank) = records.iter().position(|record| record[0] != records[0][0]) else { return Ok(()) };
    let kind = |rank: usize| KINDS.get(records[rank][0] as usize).unwrap_or(&"unknown memory");
    Err(error!(InvalidArgument, "rank 0 registers {}, but rank {rank} {}", kind(0), kind(rank)).blaming(rank))
}

fn fail(comm: &Comm, error: Error) -> Error {
    comm.fail(error.within(format_args!("registering a window on rank {}", comm.rank)).blaming(comm.rank))
}
