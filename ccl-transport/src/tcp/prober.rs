//! For `ccl doctor`: whether this process gets through to others.

use super::{Connection, ConnectionManager, Connector, Contact, Keepalive, Purpose};
use crate::socket::JobKey;
use ccl_core::Result;
use std::{collections::HashMap, sync::Arc, time::Duration};

const PROBES_AT_ONCE: usize = 64;
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

/// Calls other processes only to see whether they answer.
pub struct Prober {
    pub manager: Arc<ConnectionManager>,
    connector: Connector,
}

impl Prober {
    pub fn new(encrypts: bool) -> Result<Self> {
        let manager = Arc::new(ConnectionManager::new(encrypts)?);
        Ok(Self { connector: Connector::new(manager.clone(), Keepalive::new(Some(PROBE_TIMEOUT)))?, manager })
    }

    /// The places in `contacts` of those that cannot be reached, each with the reason.
    pub fn probe(&mut self, contacts: &[Contact], key: &JobKey) -> Vec<(usize, String)> {
        let (mut failures, mut open, mut untried) = (Vec::new(), HashMap::new(), contacts.iter().enumerate());
        loop {
            for (place, contact) in untried.by_ref().take(PROBES_AT_ONCE - open.len()) {
                match self.manager.add_contact(contact, key) {
                    Ok(()) => {
                        self.manager.connect(contact.node, Purpose::Control);
                        open.insert(contact.node, place);
                    }
                    Err(cause) => failures.push((place, cause.to_string())),
                }
            }
            if open.is_empty() && untried.len() == 0 {
                failures.sort();
                return failures;
            }
            for connection in
                self.answer(Keepalive::CHECK_EVERY).into_iter().filter(|connection| connection.outgoing)
            {
                if let (Some(place), Err(why)) = (open.remove(&connection.node), connection.socket) {
                    failures.push((place, why.to_string()));
                }
            }
        }
    }

    /// Waits no longer than `limit` for something to do, and does it. Others' probes need this to be called.
    pub fn answer(&mut self, limit: Duration) -> Vec<Connection> {
        self.connector.poll(limit).control
    }
}
