//! MPI, as a network and as a way to start. Every call goes through a plug-in built for the library's ABI.

mod abi;
mod communicator;
mod library;
mod network;

pub use communicator::Communicator;
pub(crate) use library::{is_loaded, world_size};
pub use network::{create_comm, open};

use ccl_core::{
    Error, ErrorExt, Result, Settings,
    comm::{self, Comm},
    error,
    fork::Generation,
    log,
    settings::Network,
};
use std::{fmt::Display, sync::OnceLock};

/// Whether ranks should meet through MPI, and leave the process's one connection to the launcher to it.
///
/// A library that is merely loaded does not count: the program may be about to call `MPI_Init` itself.
pub(crate) fn is_in_use(settings: &Settings) -> bool {
    settings.network == Some(Network::Mpi) || library::is_initialised() && Session::get(settings).is_ok()
}

/// The MPI that this process would use, in words. It is loaded, but not initialised.
pub fn survey(settings: &Settings) -> Result<String> {
    library::load(settings).map(|(title, _)| title)
}

/// The `MPI_Finalize` at exit waits for all ranks, so one that waits for this rank must not wait for its death.
extern "C" fn leave_all() {
    comm::live().iter().for_each(Comm::leave);
}

/// An initialised MPI.
struct Session {
    title: String,
    plugin: &'static abi::Table,
    world: abi::CommInfo,
    any_thread: bool,
    process: Generation,
}

impl Session {
    fn get(settings: &Settings) -> Result<&'static Self> {
        static SESSION: OnceLock<Session> = OnceLock::new();
        let session = match SESSION.get() {
            Some(session) => session,
            None => {
                let started = Self::start(settings)?;
                SESSION.get_or_init(|| started)
            }
        };
        if session.process.is_inherited() {
            return Err(error!(InvalidUsage, "MPI cannot be used in the child of a fork"));
        }
        Ok(session)
    }

    fn start(settings: &Settings) -> Result<Self> {
        let (title, plugin) = library::load(settings)?;
        let (mut world, mut any_thread) = Default::default();
        let is_ours = !library::is_initialised();
        let code = (plugin.start)(&mut world, &mut any_thread);
        if is_ours {
            // SAFETY: it is an ordinary function. Registered later, it runs before the plug-in's.
            unsafe { libc::atexit(leave_all) };
        }
        let session = Self { title, plugin, world, any_thread, process: Generation::current() };
        session.check(code, "start")?;
        let threads =
            if any_thread { "" } else { ", below MPI_THREAD_MULTIPLE: only the program's threads call it" };
        log!(Info, "{}{threads}", session.title);
        Ok(session)
    }

    fn check(&self, code: abi::Code, action: impl Display) -> Result<()> {
        if code == 0 { Ok(()) } else { Err(self.failure(code).within(format_args!("MPI cannot {action}"))) }
    }

    #[cold]
    fn failure(&self, code: abi::Code) -> Error {
        match code {
            abi::FINALIZED => error!(InvalidUsage, "the program has called MPI_Finalize"),
            abi::WRONG_THREAD => {
                error!(
                    InvalidUsage,
                    "below MPI_THREAD_SERIALIZED, only the thread that called MPI_Init may use it"
                )
            }
            abi::BAD_COMMUNICATOR => {
                error!(InvalidArgument, "the handle is not that of an intracommunicator")
            }
            _ => {
                let mut text = [0; 1024];
                let len = (self.plugin.describe)(code, &mut text).min(text.len());
                error!(System, "{} (error {code})", String::from_utf8_lossy(&text[..len]))
            }
        }
    }
}
