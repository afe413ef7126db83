//! A communicator of the program's, used only to meet.

use super::{Session, abi, library};
use ccl_core::{Result, Settings, error};
use std::ffi::c_int;

pub struct Communicator {
    session: &'static Session,
    info: abi::CommInfo,
}

impl Communicator {
    /// `MPI_COMM_WORLD`. This initialises MPI unless the program has.
    pub(crate) fn world(settings: &Settings) -> Result<Self> {
        Session::get(settings).map(|session| Self { session, info: session.world })
    }

    /// # Safety
    /// `handle` is what `MPI_Comm_c2f` gives, and its communicator is not freed while this is in use.
    pub unsafe fn wrap(handle: c_int, settings: &Settings) -> Result<Self> {
        if !library::is_initialised() {
            return Err(error!(InvalidUsage, "there is no MPI communicator to wrap before MPI_Init"));
        }
        let (session, mut info) =
            (Session::get(settings)?, abi::CommInfo { communicator: handle, rank: 0, size: 0 });
        // SAFETY: by the caller.
        session.check(unsafe { (session.plugin.query)(&mut info) }, "use the communicator")?;
        Ok(Self { session, info })
    }

    pub(crate) fn rank(&self) -> usize {
        self.info.rank as usize
    }

    /// The library's name, if its `MPI_COMM_WORLD` has only this process.
    pub(crate) fn singleton(&self) -> Option<&'static str> {
        (self.session.world.size == 1).then_some(&self.session.title)
    }

    pub(crate) fn size(&self) -> usize {
        self.info.size as usize
    }

    /// Starts to OR a few bytes, as many on each rank. It ends only once all ranks have come.
    pub(crate) fn bitwise_or(&self, mine: &[u8]) -> Result<BitwiseOr> {
        let (session, mut bytes, mut request) = (self.session, mine.repeat(2), 0);
        let (from, to) = bytes.split_at_mut(mine.len());
        // SAFETY: the communicator has been located, and the bytes are freed only once the request is done.
        let code = unsafe {
            (session.plugin.bitwise_or)(
                &self.info,
                from.as_ptr(),
                to.as_mut_ptr(),
                mine.len() as c_int,
                &mut request,
            )
        };
        session.check(code, "meet").map(|()| BitwiseOr { session, request, bytes: Some(bytes) })
    }

    /// Collective, and blocking: does what [`create_comm`](super::create_comm) would, which then needs no call on `MPI_COMM_WORLD`.
    pub(crate) fn create_comm(&self) -> Result<()> {
        // SAFETY: the communicator has been located.
        self.session.check(unsafe { (self.session.plugin.split_from)(&self.info) }, "make a communicator")
    }
}

pub struct BitwiseOr {
    session: &'static Session,
    request: usize,
    /// This rank's, and then the result.
    bytes: Option<Vec<u8>>,
}

impl BitwiseOr {
    pub fn test(&mut self) -> Result<Option<Vec<u8>>> {
        let mut done = false;
        // SAFETY: the plug-in made the request.
        let code = unsafe { (self.session.plugin.test)(&mut self.request, &mut done) };
        self.session.check(code, "meet")?;
        Ok(self.bytes.take_if(|_| done).map(|mut bytes| bytes.split_off(bytes.len() / 2)))
    }
}

impl Drop for BitwiseOr {
    fn drop(&mut self) {
        // A collective cannot be cancelled, so MPI keeps the memory.
        std::mem::forget(self.bytes.take());
    }
}
