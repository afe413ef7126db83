//! What is made once for a kind of call, and kept while any call of that kind may run.

use super::connection::Connection;
use super::pool::Block;
use super::proxy::Proxy;
use super::runtime::Loaded;
use super::window::Window;
use crate::Memory;
use std::sync::Arc;

/// All that one kind of call needs each time that it runs.
#[derive(Default)]
pub struct Prepared {
    pub programs: Vec<Arc<Loaded>>,
    pub proxy: Option<Proxy>,
    /// The bytes that the device writes to each peer itself, and those that it leaves to the proxy.
    pub traffic: Vec<(usize, usize)>,
    pub proxied_bytes: usize,
    pub algorithm: &'static str,
    pub blocks: Vec<Block>,
    pub memory: Vec<Arc<dyn Memory>>,
    pub connections: Vec<Arc<Connection>>,
    pub _window: Option<Arc<Window>>,
}

impl Prepared {
    /// The proxy wakes a suspended call for every message that it has moved, so a long call leaves that much more often.
    pub fn suspensions_for_proxy(&self) -> usize {
        self.proxy.as_ref().map_or(0, |_| 4 * self.programs[0].rounds.saturating_sub(2))
    }
}
