//! The ways in which ranks first come together.

use crate::{Communicator, Error, ErrorKind, Result, Store};
use ccl_core::{ErrorExt, Settings, error};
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

/// Names a meeting place. One process makes it and gives its bytes to all ranks, by any means; it has to
/// stay alive until they have met. The id holds the job's key, so keep it out of logs.
#[derive(Clone, Debug)]
pub struct UniqueId(pub(crate) bootstrap::UniqueId);

impl UniqueId {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const BYTES: usize = 128;

    /// An id for one communicator.
    pub fn new() -> Result<Self> {
        bootstrap::UniqueId::new().map(Self)
    }

    /// The id, to be sent to the ranks.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        self.0.to_bytes()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        bootstrap::UniqueId::from_bytes(bytes).map(Self)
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
        ccl_transport::join::join_launcher(self.settings()?).map(Communicator::new)
    }

    /// As [`Communicator::from_unique_id`].
    pub fn join_unique_id(&self, id: &UniqueId, rank: usize, size: usize) -> Result<Communicator> {
        self.join(|settings| bootstrap::from_unique_id(&id.0, rank, size, settings))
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
        ccl_transport::join::join(meet(&settings)?, settings).map(Communicator::new)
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
