//! Start-up through a key-value store: rank 0 opens a root and posts its id where the others can read it.

use super::{
    JobKey, Rendezvous, UniqueId,
    client::client,
    connect::{Connection, Waiter},
    root::Root,
    threads::alone,
    wire::check_rank,
};
use ccl_core::{ErrorExt, Result, Settings, Store, error};
use std::sync::Arc;

/// A launcher's or a user's way of passing one line of text from rank 0 to all ranks.
pub trait Kvs {
    /// Returns the text that rank 0 gives as `root_id`, on rank 0 too.
    fn broadcast(&mut self, root_id: Option<&str>, waiter: &mut Waiter) -> Result<Vec<u8>>;

    /// The id as it stands now, where a second rank 0 could have replaced it.
    fn reread(&mut self) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }
}

pub fn from_kvs(
    mut kvs: impl Kvs + 'static,
    rank: usize,
    size: usize,
    settings: &Settings,
) -> Result<Box<dyn Rendezvous>> {
    check_rank(rank, size)?;
    if size == 1 {
        return Ok(alone());
    }
    client(rank, size, settings, move |waiter| {
        // Whoever can read the key-value store can read the id's key, but not this one.
        let secret = JobKey::from_settings(waiter.settings);
        let key = |id: &UniqueId| secret.as_ref().map_or(id.key(), |secret| secret.derive(&id.key().0));
        let own = (rank == 0).then(|| UniqueId::listen(waiter.settings)).transpose()?;
        let root_id = own.as_ref().map(|(id, _)| id.to_text());
        waiter.missing = if rank == 0 { vec![] } else { vec![0] };
        let posted = kvs.broadcast(root_id.as_deref(), waiter)?;
        let id = UniqueId::from_text(&posted).map_err(|error| error.within("what rank 0 posted"))?;
        let Some((_, listeners)) = own.filter(|(own, _)| *own == id) else {
            return id.connect(key(&id), Some(0), waiter);
        };
        let root = Root::new(listeners, key(&id), waiter.settings)?;
        let poll_kvs = move || match kvs.reread()? {
            Some(now) if now != posted => {
                Err(error!(Mismatch, "rank 0 joined twice: another has written to the store").blaming(0))
            }
            _ => Ok(()),
        };
        Ok(Connection {
            poll_kvs: Some(Box::new(poll_kvs)),
            ..Connection::with_root(root, id.session(), Some(key(&id)))?
        })
    })
}

const STORE_KEY: &str = "ccl-rs/root";

impl Kvs for Arc<dyn Store> {
    fn broadcast(&mut self, root_id: Option<&str>, waiter: &mut Waiter) -> Result<Vec<u8>> {
        root_id.map(|root_id| self.set(STORE_KEY, root_id.as_bytes())).transpose()?;
        waiter.poll(format_args!("the key {STORE_KEY} of the store"), |_| self.get(STORE_KEY))
    }

    fn reread(&mut self) -> Result<Option<Vec<u8>>> {
        self.get(STORE_KEY)
    }
}

/// The client of `rank` among the `size` ranks that share `store`.
pub fn from_store(
    store: Arc<dyn Store>,
    rank: usize,
    size: usize,
    settings: &Settings,
) -> Result<Box<dyn Rendezvous>> {
    from_kvs(store, rank, size, settings)
}
