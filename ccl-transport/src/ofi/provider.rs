//! What libfabric offers on this host, and the choice of a provider.

use super::{
    abi,
    library::{Library, enter, keeping_signal_handlers, text},
    nic::Nic,
    quirks::Quirks,
};
use crate::socket;
use ccl_core::{Result, Settings, error};
use std::{
    collections::BTreeSet,
    net::IpAddr,
    ptr::{self, NonNull},
};

/// PSM3 claims queues without end.
const MAX_QUEUE: usize = 1 << 20;

/// An `fi_info` list that we own. After [`providers`] it has one entry: one provider on one NIC.
pub struct ProviderInfo {
    pub library: &'static Library,
    info: NonNull<abi::Info>,
}

impl ProviderInfo {
    /// # Safety
    /// `info` is null, which gives an empty entry, or valid.
    unsafe fn copy(library: &'static Library, info: *const abi::Info) -> Result<Self> {
        // SAFETY: by the caller.
        let info = NonNull::new(unsafe { (library.dupinfo)(info) });
        Ok(Self { library, info: info.ok_or_else(|| error!(System, "libfabric is out of memory"))? })
    }

    pub fn as_ptr(&self) -> *mut abi::Info {
        self.info.as_ptr()
    }

    pub fn info(&self) -> &abi::Info {
        // SAFETY: we own it.
        unsafe { self.info.as_ref() }
    }

    pub fn endpoint(&self) -> &abi::EpAttr {
        // SAFETY: libfabric fills in every `_attr`, and they live as long as the entry.
        unsafe { &*self.info().ep_attr }
    }

    pub fn domain(&self) -> &abi::DomainAttr {
        // SAFETY: as in `endpoint`.
        unsafe { &*self.info().domain_attr }
    }

    /// How many sends and how many receives can be pending.
    pub fn queue_sizes(&self) -> [usize; 2] {
        // SAFETY: as in `endpoint`.
        [self.info().tx_attr, self.info().rx_attr].map(|queue| unsafe { (*queue).size }.clamp(1, MAX_QUEUE))
    }

    /// The provider with its layers, such as `verbs;ofi_rxm`.
    pub fn provider(&self) -> String {
        // SAFETY: as in `endpoint`.
        unsafe { text((*self.info().fabric_attr).prov_name) }
    }

    /// The name of the fabric, such as a subnet.
    pub fn network(&self) -> String {
        // SAFETY: as in `endpoint`.
        unsafe { text((*self.info().fabric_attr).name) }
    }

    pub fn quirks(&self) -> Quirks {
        Quirks::of(&self.provider(), &self.network())
    }

    pub fn has_hmem(&self) -> bool {
        self.info().caps & abi::FI_HMEM != 0 && self.quirks().is_real_fabric()
    }

    pub fn is_real_fabric(&self) -> bool {
        self.quirks().is_real_fabric()
    }

    pub fn nic(&self) -> Nic {
        // SAFETY: each of these is null or lives as long as the entry.
        let (name, device, bus, link) = unsafe {
            let nic = self.info().nic.as_ref();
            (
                text(self.domain().name),
                nic.and_then(|nic| nic.device_attr.as_ref()).map(|device| text(device.name)),
                nic.and_then(|nic| nic.bus_attr.as_ref()),
                nic.and_then(|nic| nic.link_attr.as_ref()),
            )
        };
        // A provider may offer several domains of one device, such as `mlx5_0` and `mlx5_0-xrc`.
        let name = device.filter(|device| !device.is_empty() && name.starts_with(device)).unwrap_or(name);
        // PSM3 gives only the interface.
        let ip_by_name = || Some(socket::interfaces().ok()?.into_iter().find(|it| it.name == name)?.ip);
        let ip = if self.is_real_fabric() { None } else { self.ip().or_else(ip_by_name) };
        Nic {
            name,
            pci: bus.filter(|bus| bus.bus_type == abi::FI_BUS_PCI).map(|bus| {
                format!(
                    "{:04x}:{:02x}:{:02x}.{:x}",
                    bus.domain_id, bus.bus_id, bus.device_id, bus.function_id
                )
            }),
            ip,
            down: link.is_some_and(|link| link.state == abi::FI_LINK_DOWN),
        }
    }

    fn ip(&self) -> Option<IpAddr> {
        let address = self.info().src_addr;
        if address.is_null() || !(abi::FI_SOCKADDR..=abi::FI_SOCKADDR_IN6).contains(&self.info().addr_format)
        {
            return None;
        }
        // SAFETY: in these formats it is a socket address, as long as its family requires.
        unsafe {
            match (*address.cast::<libc::sockaddr>()).sa_family.into() {
                libc::AF_INET => {
                    Some((*address.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes().into())
                }
                libc::AF_INET6 => Some((*address.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr.into()),
                _ => None,
            }
        }
    }
}

impl Drop for ProviderInfo {
    fn drop(&mut self) {
        // SAFETY: libfabric allocated it, and we own it.
        unsafe { (self.library.freeinfo)(self.as_ptr()) }
    }
}

/// What libfabric is asked for, beside what we always need.
#[derive(Clone, Copy)]
struct Request {
    /// Whether we offer to register host memory.
    registers: bool,
    wants_hmem: bool,
}

/// What we need, and the demands of a provider that we can meet. One that makes others is not offered.
fn hints(library: &'static Library, Request { registers, wants_hmem }: Request) -> Result<ProviderInfo> {
    // SAFETY: a copy of null is an entry of zeros with all its attributes, which nothing else refers to yet.
    unsafe {
        let hints = ProviderInfo::copy(library, ptr::null())?;
        let info = &mut *hints.as_ptr();
        info.caps = abi::FI_TAGGED | abi::FI_SEND | abi::FI_RECV;
        info.mode = abi::FI_CONTEXT | abi::FI_CONTEXT2 | abi::FI_ASYNC_IOV | abi::FI_RX_CQ_DATA;
        (*info.ep_attr).kind = abi::FI_EP_RDM;
        let domain = &mut *info.domain_attr;
        domain.threading = abi::FI_THREAD_DOMAIN;
        domain.control_progress = abi::FI_PROGRESS_MANUAL;
        domain.data_progress = abi::FI_PROGRESS_MANUAL;
        domain.resource_mgmt = abi::FI_RM_ENABLED;
        domain.mr_mode = if registers { abi::FI_MR_LOCAL } else { 0 }
            | abi::FI_MR_VIRT_ADDR
            | abi::FI_MR_ALLOCATED
            | abi::FI_MR_PROV_KEY
            | abi::FI_MR_ENDPOINT;
        if wants_hmem {
            info.caps |= abi::FI_HMEM;
            domain.mr_mode |= abi::FI_MR_HMEM;
        }
        Ok(hints)
    }
}

/// All that libfabric offers.
fn list(library: &'static Library, request: Request) -> Result<Vec<ProviderInfo>> {
    let (hints, mut first) = (hints(library, request)?, ptr::null_mut());
    // SAFETY: the hints are valid, and the name and service may be null.
    let code = keeping_signal_handlers(|| unsafe {
        (library.getinfo)(library.interface(), ptr::null(), ptr::null(), 0, hints.as_ptr(), &mut first)
    });
    if code != -abi::FI_ENODATA {
        library.check(code, "list its providers")?;
    }
    let list = NonNull::new(first).map(|info| ProviderInfo { library, info });
    let mut all = Vec::new();
    let mut entry = list.as_ref().map_or(ptr::null_mut(), ProviderInfo::as_ptr);
    while !entry.is_null() {
        // SAFETY: `list` keeps every entry alive.
        unsafe {
            all.push(ProviderInfo::copy(library, entry)?);
            entry = (*entry).next;
        }
    }
    // PSM3 also lists all its NICs as one, of which it would choose for us.
    all.retain(|info| !info.network().starts_with("autoselect"));
    Ok(all)
}

/// What the best provider offers, in libfabric's order. There is at least one.
pub fn providers(settings: &Settings) -> Result<Vec<ProviderInfo>> {
    let library = Library::get(settings)?;
    let _inside = enter()?;
    let mut request = Request { registers: true, wants_hmem: false };
    let mut all = list(library, request)?;
    let kind = |info: &ProviderInfo| (info.quirks().preference, info.provider());
    let Some(best) = all.iter().min_by_key(|info| (info.nic().down, info.quirks().preference)).map(kind)
    else {
        let limit = settings.environment.get("FI_PROVIDER").map(|names| format!(" with FI_PROVIDER={names}"));
        return Err(error!(
            Unsupported,
            "{library} has no provider of tagged, reliable messages here{}: install the provider and driver \
             of the fabric, and see `fi_info -c FI_TAGGED -t FI_EP_RDM`",
            limit.unwrap_or_default()
        ));
    };
    all.retain(|info| kind(info) == best);
    let quirks = all[0].quirks();
    let nics = |list: &[ProviderInfo]| {
        list.iter().map(ProviderInfo::nic).map(|nic| (nic.name, nic.pci)).collect::<BTreeSet<_>>()
    };
    // Asks for more, and takes the answer unless that costs a NIC.
    let mut try_request = |wanted: Request| {
        let mut offered = list(library, wanted).unwrap_or_default();
        offered.retain(|info| kind(info) == best);
        let is_taken = nics(&offered) == nics(&all);
        if is_taken {
            all = offered;
        }
        is_taken
    };
    if quirks.caches_registrations {
        request.registers = !try_request(Request { registers: false, ..request });
    }
    if quirks.is_real_fabric() && !quirks.connects_in_send {
        try_request(Request { wants_hmem: true, ..request });
    }
    Ok(all)
}
