//! Start-up through a key-value store: rank 0 opens a root and posts its id where the others can read it.

use super::{
    Rendezvous, UniqueId,
    client::client,
    connect::{Connection, Waiter},
    threads::alone,
    wire::check_rank,
};
use crate::socket::{Credential, JobKey};
use ccl_core::{ErrorExt, Result, Settings, Store, error};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

/// A launcher's or a user's way of passing one line of text from rank 0 to all ranks.
pub trait Kvs {
    /// Returns the text that rank 0 gives as `root_id`, on rank 0 too.
    fn broadcast(&mut self, root_id: Option<&str>, waiter: &mut Waiter) -> Result<Vec<u8>>;

    /// Rank 0 calls this, ever more rarely, until all ranks have joined.
    fn poll(&mut self, _root_id: &str, _: &mut Waiter) -> Result<()> {
        Ok(())
    }
}

pub fn from_kvs(
    kvs: impl Kvs + 'static,
    rank: usize,
    size: usize,
    settings: &Settings,
) -> Result<Box<dyn Rendezvous>> {
    check_rank(rank, size)?;
    if size == 1 {
        return Ok(alone());
    }
    client(rank, size, settings, move |waiter| connect_through(kvs, rank, Credential::for_random, waiter))
}

/// Whoever can read the store has the id's key, so `credential` may add to it.
pub fn connect_through(
    mut kvs: impl Kvs + 'static,
    rank: usize,
    credential: fn(JobKey, &Settings) -> Credential,
    waiter: &mut Waiter,
) -> Result<Connection> {
    let own = (rank == 0).then(|| UniqueId::listen(waiter.settings)).transpose()?;
    let root_id = own.as_ref().map(|(id, _)| id.to_text());
    waiter.missing = if rank == 0 { vec![] } else { vec![0] };
    let posted = kvs.broadcast(root_id.as_deref(), waiter)?;
    let id = UniqueId::from_text(&posted).map_err(|error| error.within("what rank 0 posted"))?;
    let credential = credential(id.key(), waiter.settings);
    let Some((_, listeners)) = own.filter(|(own, _)| *own == id) else {
        return id.connect(credential, Some(0), waiter);
    };
    let mut connection = Connection::with_root(listeners, id.session(), credential, waiter.settings)?;
    let root_id = id.to_text();
    connection.poll_kvs = Some(Box::new(move |waiter| kvs.poll(&root_id, waiter)));
    Ok(connection)
}

const STORE_KEY: &str = "ccl-rs/root";
const REREAD_EVERY: Duration = Duration::from_millis(500);

struct UserStore {
    store: Arc<dyn Store>,
    read_at: Instant,
}

impl Kvs for UserStore {
    fn broadcast(&mut self, root_id: Option<&str>, waiter: &mut Waiter) -> Result<Vec<u8>> {
        if let Some(root_id) = root_id {
            self.store.set(STORE_KEY, root_id.as_bytes())?;
        }
        waiter.poll(format_args!("the key {STORE_KEY} of the store"), |_| self.store.get(STORE_KEY))
    }

    fn poll(&mut self, root_id: &str, _: &mut Waiter) -> Result<()> {
        if self.read_at.elapsed() > REREAD_EVERY {
            self.read_at = Instant::now();
            if self.store.get(STORE_KEY)?.is_some_and(|now| now != root_id.as_bytes()) {
                return Err(
                    error!(Mismatch, "rank 0 joined twice: another has written to the store").blaming(0)
                );
            }
        }
        Ok(())
    }
}

/// The client of `rank` among the `size` ranks that share `store`.
pub fn from_store(
    store: Arc<dyn Store>,
    rank: usize,
    size: usize,
    settings: &Settings,
) -> Result<Box<dyn Rendezvous>> {
    from_kvs(UserStore { store, read_at: Instant::now() }, rank, size, settings)
}
