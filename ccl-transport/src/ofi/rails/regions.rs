//! Registrations. Staging buffers and device memory keep theirs until their owner ends them. The caller's memory has
//! one only for a transfer, since only the provider sees when memory is unmapped and so can cache that safely.

use super::{Rail, Rails};
use crate::net::{MAIN_PORT, Port, Region, Span};
use crate::ofi::{
    abi,
    objects::{Direction, Registration},
};
use ccl_core::{Result, error, transport::DeviceMemory};
use slab::Slab;
use std::{collections::BTreeMap, rc::Rc};

enum Memory {
    Host(Span),
    Device(DeviceMemory),
}

#[derive(Default)]
pub struct Regions {
    all: Slab<Memory>,
    /// The length and the region of device memory, by its address.
    devices: BTreeMap<u64, (usize, Region)>,
}

impl Regions {
    /// The region of device memory that holds `data`.
    pub fn on_device(&self, data: *const u8) -> Option<Region> {
        let address = data.addr() as u64;
        let (start, &(bytes, region)) = self.devices.range(..=address).next_back()?;
        (address - start < bytes as u64).then_some(region)
    }
}

impl Rail {
    /// The registration of a region for this port, which is made on first use. `None` if none is needed.
    pub(super) fn registration(
        &mut self,
        port: Port,
        region: Region,
        regions: &Regions,
    ) -> Result<Option<Rc<Registration>>> {
        let memory = &regions.all[region];
        if matches!(memory, Memory::Host(_)) && !self.domain.needs_registration() {
            return Ok(None);
        }
        let table = &mut self.registrations[if self.domain.binds_registrations() { port } else { MAIN_PORT }];
        if table.len() <= region {
            table.resize(region + 1, None);
        }
        if table[region].is_none() {
            let endpoint = self.endpoints[port].as_ref().ok_or_else(super::closed_port)?;
            table[region] = Some(Rc::new(match memory {
                Memory::Host(span) => self.domain.register(endpoint, *span, abi::FI_SEND | abi::FI_RECV)?,
                Memory::Device(memory) => self.domain.register_device_memory(endpoint, memory)?,
            }));
        }
        Ok(table[region].clone())
    }

    pub(super) fn register_for_transfer(
        &mut self,
        port: Port,
        span: Span,
        direction: Direction,
    ) -> Result<Option<Rc<Registration>>> {
        let Some(endpoint) = self.endpoints[port].as_ref().filter(|_| self.domain.needs_registration())
        else {
            return Ok(None);
        };
        let access = if direction == Direction::Send { abi::FI_SEND } else { abi::FI_RECV };
        Ok(Some(Rc::new(self.domain.register(endpoint, span, access)?)))
    }
}

impl Rails {
    /// Registers a staging buffer with every NIC.
    pub fn register(&mut self, span: Span) -> Result<Region> {
        self.add_region(Memory::Host(span), MAIN_PORT)
    }

    pub fn register_device_memory(&mut self, memory: DeviceMemory) -> Result<()> {
        let DeviceMemory { address, bytes, .. } = memory;
        let last_before_end = self.regions.devices.range(..address + bytes as u64).next_back();
        if last_before_end.is_some_and(|(start, &(len, _))| start + len as u64 > address) {
            return Err(error!(InvalidUsage, "the device memory at {address:#x} is registered already"));
        }
        let port = self.zero_copy_port()?;
        let region = self.add_region(Memory::Device(memory), port)?;
        self.regions.devices.insert(address, (bytes, region));
        Ok(())
    }

    fn add_region(&mut self, memory: Memory, port: Port) -> Result<Region> {
        self.check()?;
        let region = self.regions.all.insert(memory);
        let mut rails = self.rails.iter_mut();
        let registered = rails.try_for_each(|rail| rail.registration(port, region, &self.regions).map(drop));
        registered.map(|()| region).inspect_err(|_| self.deregister(region))
    }

    pub fn deregister(&mut self, region: Region) {
        let tables = self.rails.iter_mut().flat_map(|rail| &mut rail.registrations);
        tables.filter_map(|table| table.get_mut(region)).for_each(|entry| *entry = None);
        self.regions.all.try_remove(region);
    }

    pub fn deregister_device_memory(&mut self, address: u64) {
        if let Some((_, region)) = self.regions.devices.remove(&address) {
            self.deregister(region);
        }
    }

    pub fn is_device_memory(&self, data: *const u8) -> bool {
        self.regions.on_device(data).is_some()
    }
}
