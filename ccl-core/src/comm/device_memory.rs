//! Sends and receives whose buffer is device memory, which the CPU must not touch.

use super::Comm;
use crate::transport::{DeviceInterface, DeviceMemory, DeviceRegistration};
use crate::{Call, Collective, Result, error};

impl Comm {
    /// Whether the way to `peer` can carry registered device memory.
    pub fn takes_device_memory(&self, peer: usize, interface: DeviceInterface) -> bool {
        self.is_remote(peer) && self.device_network.as_ref().is_some_and(|network| network.takes(interface))
    }

    /// Lets [`post`](Self::post) take any part of `memory`, for a peer that [takes
    /// it](Self::takes_device_memory). The other end of such a transfer may be memory of any kind.
    pub fn register_device_memory(&self, memory: DeviceMemory) -> Result<DeviceRegistration> {
        let network = self.device_network.clone();
        let network = network.ok_or_else(|| error!(Unsupported, "the network takes no device memory"))?;
        let address = memory.address;
        network.register(memory)?;
        Ok(DeviceRegistration { network, address })
    }

    /// Whether the buffer of a send or a receive is registered device memory.
    pub(super) fn is_on_device(&self, call: &Call) -> Result<bool> {
        let Some(network) = &self.device_network else { return Ok(false) };
        let buffer = if call.collective == Collective::Send { call.input } else { call.output.cast_const() };
        let is_on_device = call.count > 0 && network.is_registered(buffer);
        if is_on_device && !self.is_remote(call.root) {
            return Err(error!(InvalidArgument, "device memory goes only to a named rank on another host"));
        }
        Ok(is_on_device)
    }

    fn is_remote(&self, peer: usize) -> bool {
        peer < self.size() && self.topology.host_of(peer) != self.topology.host_of(self.rank)
    }
}
