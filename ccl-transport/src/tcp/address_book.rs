//! Where the other processes listen. A process talks to few of a large job's, so it fetches a contact only when it
//! first needs it.

use super::Contact;
use crate::{net::NodeId, socket::JobKey};
use std::{collections::HashMap, net::SocketAddr, sync::Arc};

/// The contacts of one job's ranks.
pub struct Directory {
    pub key: JobKey,
    pub contact_of: Box<dyn Fn(usize) -> Option<Contact> + Send + Sync>,
}

/// A listener's addresses, and the secret that it demands.
pub type Listener = (Vec<SocketAddr>, JobKey);

pub enum Entry {
    /// The process has this rank there.
    Listed(Arc<Directory>, usize),
    Fetched(Listener),
}

#[derive(Default)]
pub struct AddressBook(pub HashMap<NodeId, Entry>);

impl AddressBook {
    pub fn get(&mut self, node: NodeId) -> Option<Listener> {
        let entry = self.0.get_mut(&node)?;
        let listener = match entry {
            Entry::Fetched(listener) => return Some(listener.clone()),
            Entry::Listed(directory, rank) => {
                let contact = (directory.contact_of)(*rank)?;
                let secret = contact.open(&directory.key).ok()?;
                (contact.addresses, secret)
            }
        };
        *entry = Entry::Fetched(listener.clone());
        Some(listener)
    }
}

#[test]
fn a_contact_is_fetched_once_and_only_when_needed() {
    let (secret, key) = (JobKey::from_text("listener"), JobKey::from_text("job"));
    let address = |rank: usize| SocketAddr::from(([192, 0, 2, 1], rank as u16));
    let (fetched, fetches) = std::sync::mpsc::channel();
    let sealed = (secret.clone(), key.clone());
    let contact_of = Box::new(move |rank| {
        fetched.send(rank).unwrap();
        Some(Contact::new(rank as NodeId, vec![address(rank)], &sealed.0, &sealed.1))
    });
    let directory = Arc::new(Directory { key, contact_of });
    let entries = (0..1000).map(|rank| (rank as NodeId, Entry::Listed(directory.clone(), rank)));
    let mut book = AddressBook(entries.collect());
    for rank in [7, 900, 7] {
        let (addresses, found) = book.get(rank as NodeId).unwrap();
        assert_eq!((addresses, found.0), (vec![address(rank)], secret.0));
    }
    assert!(book.get(1000).is_none() && fetches.try_iter().eq([7, 900]));
}
