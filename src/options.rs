//! The ways in which ranks first come together.

use crate::{Communicator, Error, ErrorKind, Result, Store, UniqueId};
use ccl_core::{ErrorExt, Settings, error};
use ccl_transport::ofi;
use ccl_transport::{
    bootstrap::{self, Rendezvous},
    mpi,
};
use std::{sync::Arc, thread, time::Duration};

const MAX_LOCAL_RANKS: usize = 4096;

/// Joins the job of whatever launched this process. Without a launcher, that is a job of one rank.
///
/// A process that was started in place of a dead rank joins the others' [`Communicator::repair`].
pub fn init() -> Result<Communicator> {
    Options::new().init()
}

/// Runs `body` on `size` threads, at most 4,096, as the ranks of one communicator, and gives what each returned.
///
/// ```
/// let sums = ccl::local(4, |comm| {
///     let mut value = [comm.rank() as u32];
///     comm.allreduce(&mut value, ccl::Op::Sum)?;
///     Ok(value[0])
/// })?;
/// assert_eq!(sums, [6; 4]);
/// # Ok::<(), ccl::Error>(())
/// ```
pub fn local<T: Send>(size: usize, body: impl Fn(Communicator) -> Result<T> + Sync) -> Result<Vec<T>> {
    Options::new().local(size, body)
}

impl Communicator {
    /// Meets the other ranks at `id`. Returns once all `size` have come. This is also how a newcomer joins a
    /// [`grow`](Self::grow) or a [`repair_with_id`](Self::repair_with_id).
    ///
    /// ```
    /// let id = ccl::UniqueId::new()?;
    /// let bytes = id.to_bytes(); // for the other ranks
    /// let comm = ccl::Communicator::from_unique_id(&ccl::UniqueId::from_bytes(&bytes)?, 0, 1)?;
    /// # Ok::<(), ccl::Error>(())
    /// ```
    pub fn from_unique_id(id: &UniqueId, rank: usize, size: usize) -> Result<Self> {
        Options::new().join_unique_id(id, rank, size)
    }

    /// Meets the other ranks at `address`, which is `host:port`. Rank 0 listens there, so the host must be its own.
    /// Between hosts, all ranks need the same `CCL_JOB_KEY` or a shared home folder.
    ///
    /// ```no_run
    /// # let rank = 0;
    /// let comm = ccl::Communicator::from_address("node0:29500", rank, 2)?;
    /// # Ok::<(), ccl::Error>(())
    /// ```
    pub fn from_address(address: &str, rank: usize, size: usize) -> Result<Self> {
        Options::new().join_address(address, rank, size)
    }

    /// Meets the other ranks through `store`, which is not used afterwards.
    pub fn from_store(store: Arc<dyn Store>, rank: usize, size: usize) -> Result<Self> {
        Options::new().join_store(store, rank, size)
    }

    /// Collective over an MPI communicator: makes one with the same ranks. MPI only introduces them, unless
    /// `CCL_ATL_TRANSPORT` is `mpi`, and the MPI communicator is not used afterwards.
    ///
    /// `handle` is the Fortran handle, an integer in every MPI: `MPI_Comm_c2f(comm)` in C, `comm.py2f()` in mpi4py.
    ///
    /// # Safety
    /// `handle` is that of a communicator, which no other thread uses meanwhile, or of `MPI_COMM_NULL`.
    pub unsafe fn from_mpi(handle: i32) -> Result<Self> {
        // SAFETY: by the caller.
        unsafe { Options::new().join_mpi(handle) }
    }
}

/// Settings for one communicator, and those made from it, in place of the environment's.
///
/// ```
/// let options = ccl::Options::new().set("CCL_ALLREDUCE", "ring").timeout(None);
/// options.local(3, |comm| comm.allreduce(&mut [1.0, 2.0], ccl::Op::Max))?;
/// # Ok::<(), ccl::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Options {
    variables: Vec<Variable>,
}

#[derive(Clone)]
struct Variable {
    name: String,
    value: String,
    precedence: Precedence,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Precedence {
    Override,
    /// It yields to a value that is set already.
    Default,
}

impl Options {
    /// The environment's settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Overrides a variable. Those that concern the whole process, such as `CCL_LOG_LEVEL`, stay as they are.
    pub fn set(self, variable: &str, value: &str) -> Self {
        self.with(variable, value, Precedence::Override)
    }

    pub(crate) fn with(mut self, name: &str, value: &str, precedence: Precedence) -> Self {
        self.variables.push(Variable { name: name.to_owned(), value: value.to_owned(), precedence });
        self
    }

    /// How long to wait for a live rank, at start-up and in calls. `None` is for ever.
    pub fn timeout(self, timeout: Option<Duration>) -> Self {
        let seconds = timeout.map_or(0.0, |timeout| timeout.as_secs_f64().clamp(1e-3, 1e12));
        self.set("CCL_TIMEOUT", &seconds.to_string())
    }

    /// As [`ccl::init`](init).
    pub fn init(&self) -> Result<Communicator> {
        let settings = self.settings()?;
        ofi::set_gpu_finder(ccl_gpu::pci_address_in_use);
        let member = ccl_transport::join::join_launcher(settings.clone());
        member.map(Communicator::new).inspect_err(|_| settings.warn())
    }

    /// As [`Communicator::from_unique_id`].
    pub fn join_unique_id(&self, id: &UniqueId, rank: usize, size: usize) -> Result<Communicator> {
        self.join(|settings| bootstrap::from_unique_id(&id.0, rank, size, settings))
    }

    /// As [`Communicator::from_address`].
    pub fn join_address(&self, address: &str, rank: usize, size: usize) -> Result<Communicator> {
        self.join(|settings| bootstrap::from_address(address, rank, size, settings))
    }

    /// As [`Communicator::from_store`].
    pub fn join_store(&self, store: Arc<dyn Store>, rank: usize, size: usize) -> Result<Communicator> {
        self.join(|settings| bootstrap::from_store(store, rank, size, settings))
    }

    /// As [`Communicator::from_mpi`].
    ///
    /// # Safety
    /// As there.
    pub unsafe fn join_mpi(&self, handle: i32) -> Result<Communicator> {
        self.join(|settings| {
            // SAFETY: by the caller.
            bootstrap::from_mpi(unsafe { mpi::Communicator::wrap(handle, settings) }?, settings)
        })
    }

    /// As [`ccl::local`](local). A panic of one rank fails the others' calls, and then goes on in the caller.
    pub fn local<T: Send>(
        &self,
        size: usize,
        body: impl Fn(Communicator) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        if !(1..=MAX_LOCAL_RANKS).contains(&size) {
            return Err(error!(InvalidArgument, "size is {size}, but must be from 1 to {MAX_LOCAL_RANKS}"));
        }
        let results = thread::scope(|scope| {
            let start = |client: Box<dyn Rendezvous + Send>| {
                let thread = thread::Builder::new().name(format!("rank {}", client.rank()));
                thread
                    .spawn_scoped(scope, || body(self.join(|_| Ok(client))?))
                    .map_err(Error::system("start a new thread"))
            };
            let threads: Vec<_> = bootstrap::threads(size).into_iter().map(start).collect();
            let finish = |thread: thread::ScopedJoinHandle<_>| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            threads.into_iter().map(|thread| thread.and_then(finish)).collect::<Vec<_>>()
        });
        // A rank that returns an error is lost to the others, which says less than its error does.
        let errors = results.iter().filter_map(|result| result.as_ref().err());
        match errors.min_by_key(|error| error.kind() == ErrorKind::RankLost) {
            Some(cause) => Err(cause.clone()),
            None => results.into_iter().collect(),
        }
    }

    pub(crate) fn join(
        &self,
        meet: impl FnOnce(&Settings) -> Result<Box<dyn Rendezvous>>,
    ) -> Result<Communicator> {
        let settings = self.settings()?;
        let rendezvous = meet(&settings).inspect_err(|_| settings.warn())?;
        ofi::set_gpu_finder(ccl_gpu::pci_address_in_use);
        ccl_transport::join::join(rendezvous, settings).map(Communicator::new)
    }

    fn settings(&self) -> Result<Arc<Settings>> {
        let global = Settings::global()?;
        if self.variables.is_empty() {
            return Ok(global.clone());
        }
        let mut environment = global.environment.clone();
        for Variable { name, value, precedence } in &self.variables {
            if *precedence == Precedence::Override || environment.get(name).is_none() {
                environment.set(name, value);
            }
        }
        let settings = Settings::new(environment)?;
        let misspelt =
            settings.unknown_names().find(|warning| !global.unknown_names().any(|given| given == *warning));
        misspelt.map_or(Ok(Arc::new(settings)), |warning| {
            Err(error!(Setting, "{}", warning.replace(" and is ignored", "")))
        })
    }
}
