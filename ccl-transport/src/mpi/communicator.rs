//! A communicator of the program's, used only to meet.

use super::{Session, abi, library};
use ccl_core::{Result, Settings, error};
use std::ffi::c_int;

pub struct Communicator {
    session: &'static Session,
    place: abi::Place,
}

impl Communicator {
    /// `MPI_COMM_WORLD`. This initialises MPI unless the program has.
    pub fn world(settings: &Settings) -> Result<Self> {
        Session::get(settings).map(|session| Self { session, place: session.world })
    }

    /// # Safety
    /// `handle` is what `MPI_Comm_c2f` gives, and its communicator is not freed while this is in use.
    pub unsafe fn wrap(handle: c_int, settings: &Settings) -> Result<Self> {
        if !library::is_initialised() {
            return Err(error!(InvalidUsage, "there is no MPI communicator to wrap before MPI_Init"));
        }
        let (session, mut place) =
            (Session::get(settings)?, abi::Place { communicator: handle, rank: 0, size: 0 });
        // SAFETY: by the caller.
        session.check(unsafe { (session.plugin.locate)(&mut place) }, "use the communicator")?;
        Ok(Self { session, place })
    }

    pub fn rank(&self) -> usize {
        self.place.rank as usize
    }

    pub fn size(&self) -> usize {
        self.place.size as usize
    }

    /// Starts to replace a few `bytes` with those of rank 0, which has as many.
    pub fn broadcast(&self, mut bytes: Vec<u8>) -> Result<Broadcast> {
        let (session, len, mut request) = (self.session, bytes.len() as c_int, 0);
        // SAFETY: the communicator has been located, and the bytes are freed only once the request is done.
        let code = unsafe { (session.plugin.broadcast)(&self.place, bytes.as_mut_ptr(), len, &mut request) };
        session.check(code, "broadcast").map(|()| Broadcast { session, request, bytes: Some(bytes) })
    }
}

pub struct Broadcast {
    session: &'static Session,
    request: usize,
    bytes: Option<Vec<u8>>,
}

impl Broadcast {
    /// The bytes, once they have come.
    pub fn test(&mut self) -> Result<Option<Vec<u8>>> {
        let mut done = false;
        // SAFETY: the plug-in made the request.
        let code = unsafe { (self.session.plugin.test)(&mut self.request, &mut done) };
        self.session.check(code, "broadcast")?;
        Ok(self.bytes.take_if(|_| done))
    }
}

impl Drop for Broadcast {
    fn drop(&mut self) {
        // A collective cannot be cancelled, so MPI keeps the memory.
        std::mem::forget(self.bytes.take());
    }
}
