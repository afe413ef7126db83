//! Sends and receives, and their end.

use crate::{
    abi::{self, Code, Completion},
    check,
    communicators::{Communicators, PrivateComm, Route},
};
use mpi::ffi::{self, MPI_Request, MPI_Status};
use std::{ffi::c_int, mem::zeroed};

/// The tag of every receive from anyone, and of no other.
const HEADER_TAG: c_int = 0;
/// Receives from anyone that are posted ahead on the oldest communicator, which saves a probe and a copy.
const PREPOSTED_RECEIVES: usize = 4;

pub struct Buffer {
    pub data: *mut u8,
    pub len: c_int,
    pub token: usize,
}

struct Operation {
    token: usize,
    /// For a receive: its communicator.
    receiving: Option<usize>,
    /// A receive that may still wait for its message, and so can be cancelled.
    unmatched: bool,
    /// It is one of the [`PREPOSTED_RECEIVES`].
    is_preposted: bool,
}

#[derive(Default)]
pub struct Requests {
    pub communicators: Communicators,
    /// Receives from anyone. Most wait here, since one that is posted listens to one communicator only.
    spare: Vec<Buffer>,
    handles: Vec<MPI_Request>,
    operations: Vec<Operation>,
    indices: Vec<c_int>,
    statuses: Vec<MPI_Status>,
    completions: Vec<Completion>,
}

// SAFETY: handles and lent buffers belong to no thread; the session checks MPI's thread level.
unsafe impl Send for Requests {}

/// Every method needs MPI to be initialised, as a session ensures.
impl Requests {
    fn begin(
        &mut self,
        operation: Operation,
        call: impl FnOnce(*mut MPI_Request) -> Code,
    ) -> Result<(), Code> {
        // SAFETY: a constant of the MPI.
        let mut request = unsafe { ffi::RSMPI_REQUEST_NULL };
        check(call(&mut request))?;
        self.handles.push(request);
        self.operations.push(operation);
        Ok(())
    }

    /// # Safety
    /// The buffer is lent until its token has ended.
    pub unsafe fn send(&mut self, to: c_int, tag: c_int, buffer: Buffer) -> Result<(), Code> {
        let (Route { comm, rank }, Buffer { data, len, token }) = (self.communicators.route(to)?, buffer);
        let communicator = self.communicators.all[comm].communicator;
        let operation = Operation { token, receiving: None, unmatched: false, is_preposted: false };
        // SAFETY: by the caller.
        self.begin(operation, |request| unsafe {
            ffi::MPI_Isend(data.cast(), len, ffi::RSMPI_UINT8_T, rank, tag, communicator, request)
        })?;
        self.communicators.all[comm].sent[rank as usize] += 1;
        Ok(())
    }

    /// # Safety
    /// The buffer is lent until its token has ended.
    pub unsafe fn receive(&mut self, from: c_int, tag: c_int, buffer: Buffer) -> Result<(), Code> {
        if from == abi::ANY_SOURCE {
            self.spare.push(buffer);
            return Ok(());
        }
        // SAFETY: by the caller.
        unsafe { self.post_receive(self.communicators.route(from)?, tag, buffer) }
    }

    /// # Safety
    /// The buffer is lent until its token has ended.
    unsafe fn post_receive(
        &mut self,
        Route { comm, rank }: Route,
        tag: c_int,
        buffer: Buffer,
    ) -> Result<(), Code> {
        let (Buffer { data, len, token }, communicator) = (buffer, self.communicators.all[comm].communicator);
        let operation =
            Operation { token, receiving: Some(comm), unmatched: true, is_preposted: tag == HEADER_TAG };
        // SAFETY: by the caller.
        self.begin(operation, |request| unsafe {
            ffi::MPI_Irecv(data.cast(), len, ffi::RSMPI_UINT8_T, rank, tag, communicator, request)
        })
    }

    /// Claims a message that has arrived on a communicator, and gives its length.
    fn probe(&self, comm: usize, tag: c_int) -> Result<Option<(ffi::MPI_Message, c_int)>, Code> {
        // SAFETY: the communicator is ours, and the rest is written by the call.
        unsafe {
            let (mut found, mut message, mut status) = (0, zeroed(), zeroed());
            let communicator = self.communicators.all[comm].communicator;
            check(ffi::MPI_Improbe(
                ffi::RSMPI_ANY_SOURCE,
                tag,
                communicator,
                &mut found,
                &mut message,
                &mut status,
            ))?;
            Ok((found != 0).then(|| (message, length(&status))))
        }
    }

    pub fn poll(&mut self) -> Result<&[Completion], Code> {
        for _ in self.operations.iter().filter(|operation| operation.is_preposted).count()..PREPOSTED_RECEIVES
        {
            if !self.communicators.all.is_empty()
                && let Some(buffer) = self.spare.pop()
            {
                // SAFETY: the buffer was lent to `receive`.
                unsafe {
                    self.post_receive(Route { comm: 0, rank: ffi::RSMPI_ANY_SOURCE }, HEADER_TAG, buffer)
                }?;
            }
        }
        for comm in 1..self.communicators.all.len() {
            if !self.spare.is_empty()
                && let Some((mut message, _)) = self.probe(comm, HEADER_TAG)?
                && let Some(Buffer { data, len, token }) = self.spare.pop()
            {
                let operation =
                    Operation { token, receiving: Some(comm), unmatched: false, is_preposted: false };
                // SAFETY: the buffer was lent to `receive`.
                self.begin(operation, |request| unsafe {
                    ffi::MPI_Imrecv(data.cast(), len, ffi::RSMPI_UINT8_T, &mut message, request)
                })?;
            }
        }
        self.reap()?;
        Ok(&self.completions)
    }

    /// Replaces `completions` with the operations that have ended since.
    fn reap(&mut self) -> Result<(), Code> {
        self.completions.clear();
        let (pending, mut count) = (self.handles.len(), 0);
        if pending == 0 {
            return Ok(());
        }
        self.indices.resize(pending, 0);
        // SAFETY: a status is plain data.
        self.statuses.resize(pending, unsafe { zeroed() });
        let (indices, statuses) = (self.indices.as_mut_ptr(), self.statuses.as_mut_ptr());
        // SAFETY: all three arrays have this length.
        let code = unsafe {
            ffi::MPI_Testsome(pending as c_int, self.handles.as_mut_ptr(), &mut count, indices, statuses)
        };
        if code != 0 && class(code) != ffi::MPI_ERR_IN_STATUS as c_int {
            return Err(code);
        }
        let done = &mut self.indices[..count.max(0) as usize];
        for (&index, status) in done.iter().zip(&self.statuses) {
            let Operation { token, receiving, .. } = self.operations[index as usize];
            let mut len = 0;
            if let Some(comm) = receiving.filter(|_| !was_cancelled(status)) {
                self.communicators.all[comm].received += 1;
                len = length(status) as usize;
            }
            self.completions.push(Completion {
                token,
                len,
                code: if code == 0 { 0 } else { status.MPI_ERROR },
            });
        }
        done.sort_unstable();
        for &index in done.iter().rev() {
            self.handles.remove(index as usize);
            self.operations.remove(index as usize);
        }
        Ok(())
    }

    fn cancel_receives(&mut self) -> Result<(), Code> {
        self.spare.clear();
        let pairs = self.handles.iter_mut().zip(&self.operations);
        // SAFETY: the request is pending.
        pairs
            .filter(|pair| pair.1.unmatched)
            .try_for_each(|(request, _)| check(unsafe { ffi::MPI_Cancel(request) }))
    }

    pub fn release(&mut self) -> Result<(), Code> {
        self.cancel_receives()?;
        while !self.handles.is_empty() {
            self.reap()?;
            std::thread::yield_now();
        }
        Ok(())
    }

    /// Receives every message that was sent and never read, as `MPI_Finalize` requires. All ranks call it.
    pub fn finish(mut self) -> Result<(), Code> {
        self.cancel_receives()?;
        for comm in 0..self.communicators.all.len() {
            let (PrivateComm { communicator, sent, .. }, mut due) = (&self.communicators.all[comm], 0u64);
            // SAFETY: there is a count for each rank, and room for one sum.
            check(unsafe {
                let (sent, due) = (sent.as_ptr().cast(), (&raw mut due).cast());
                ffi::MPI_Reduce_scatter_block(
                    sent,
                    due,
                    1,
                    ffi::RSMPI_UINT64_T,
                    ffi::RSMPI_SUM,
                    *communicator,
                )
            })?;
            while self.communicators.all[comm].received < due {
                self.reap()?;
                // SAFETY: a constant of the MPI.
                let Some((mut message, len)) = self.probe(comm, unsafe { ffi::RSMPI_ANY_TAG })? else {
                    continue;
                };
                let mut sink = vec![0u8; len as usize];
                // SAFETY: the message is claimed, and fits.
                check(unsafe {
                    ffi::MPI_Mrecv(
                        sink.as_mut_ptr().cast(),
                        len,
                        ffi::RSMPI_UINT8_T,
                        &mut message,
                        ffi::RSMPI_STATUS_IGNORE,
                    )
                })?;
                self.communicators.all[comm].received += 1;
            }
        }
        self.operations.iter_mut().for_each(|operation| operation.unmatched = false);
        self.release()?;
        // SAFETY: nothing is pending on it.
        let free = |comm: &mut PrivateComm| check(unsafe { ffi::MPI_Comm_free(&mut comm.communicator) });
        self.communicators.all.iter_mut().try_for_each(free)
    }
}

fn length(status: &MPI_Status) -> c_int {
    let mut len = 0;
    // SAFETY: it reads the status, and writes one number.
    unsafe { ffi::MPI_Get_count(status, ffi::RSMPI_UINT8_T, &mut len) };
    len.max(0)
}

fn was_cancelled(status: &MPI_Status) -> bool {
    let mut flag = 0;
    // SAFETY: it reads the status, and writes one number.
    unsafe { ffi::MPI_Test_cancelled(status, &mut flag) };
    flag != 0
}

fn class(code: Code) -> c_int {
    let mut class = 0;
    // SAFETY: it writes one number.
    unsafe { ffi::MPI_Error_class(code, &mut class) };
    class
}
