//! libfabric's objects, owned: a domain, its endpoints and its registrations.

use super::{
    abi,
    library::{DMABUF_VERSION, Library, keep_loaded, set_closed_at_exit, text},
    provider::ProviderInfo,
    psm3,
    quirks::Quirks,
};
use crate::net::{Peer, Span};
use ccl_core::transport::{DeviceInterface, DeviceMemory};
use ccl_core::{Result, error};
use std::{
    collections::BTreeMap,
    ffi::{c_int, c_void},
    os::fd::{AsRawFd, RawFd},
    ptr::{self, NonNull},
};

/// The longest address of an endpoint.
pub const NAME_BYTES: usize = 256;

/// An object that starts with an `fid`, closed on drop.
pub struct Owned<T>(NonNull<T>);

impl<T> Owned<T> {
    /// `open` gets the place for the new object.
    fn open(library: &Library, action: &str, open: impl FnOnce(*mut *mut T) -> c_int) -> Result<Self> {
        let mut object = ptr::null_mut();
        library.check(open(&mut object), action)?;
        NonNull::new(object).map(Self).ok_or_else(|| error!(System, "libfabric cannot {action}"))
    }

    fn get(&self) -> *mut T {
        self.0.as_ptr()
    }

    fn bind<U>(&self, other: &Owned<U>, flags: u64) -> c_int {
        let fid = self.get().cast::<abi::Fid>();
        // SAFETY: both objects are open.
        unsafe { ((*(*fid).ops).bind)(fid, other.get().cast(), flags) }
    }

    fn enable(&self) -> c_int {
        let fid = self.get().cast::<abi::Fid>();
        // SAFETY: the object is open, and this command takes no argument.
        unsafe { ((*(*fid).ops).control)(fid, abi::FI_ENABLE, ptr::null_mut()) }
    }
}

impl Owned<abi::Cq> {
    /// The queue's `FI_WAIT_FD`, which it has to have been opened with.
    fn descriptor(&self) -> Option<RawFd> {
        let (fid, mut descriptor) = (self.get().cast::<abi::Fid>(), -1);
        // SAFETY: the queue is open, and for that wait object this command writes an int.
        let code = unsafe { ((*(*fid).ops).control)(fid, abi::FI_GETWAIT, (&raw mut descriptor).cast()) };
        (code == 0 && descriptor >= 0).then_some(descriptor)
    }
}

impl Owned<abi::Ep> {
    /// Gives whether the provider agrees.
    fn forbid_cuda_calls(&self) -> bool {
        let (ep, is_permitted) = (self.get(), false);
        let (option, value) = (abi::FI_OPT_CUDA_API_PERMITTED, (&raw const is_permitted).cast());
        // SAFETY: the endpoint is open, and this option is a bool.
        unsafe { ((*(*ep).ops).setopt)(ep, abi::FI_OPT_ENDPOINT, option, value, size_of::<bool>()) == 0 }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        let fid = self.get().cast::<abi::Fid>();
        // SAFETY: the object is open, and owners drop children before their parents.
        unsafe { ((*(*fid).ops).close)(fid) };
    }
}

pub type Registration = Owned<abi::Mr>;

impl Registration {
    pub fn descriptor(&self) -> *mut c_void {
        // SAFETY: the registration is open.
        unsafe { (*self.get()).mem_desc }
    }
}

/// One NIC, opened.
pub struct Domain {
    domain: Owned<abi::Domain>,
    fabric: Owned<abi::Fabric>,
    pub provider: ProviderInfo,
    pub quirks: Quirks,
    /// How many processes the first job has.
    peers: usize,
    next_key: u32,
}

impl Domain {
    pub fn open(provider: ProviderInfo, peers: usize) -> Result<Self> {
        let library = provider.library;
        // SAFETY: the attributes are those that libfabric offered.
        let fabric = Owned::open(library, "open the fabric", |fabric| unsafe {
            (library.fabric)(provider.info().fabric_attr, fabric, ptr::null_mut())
        })?;
        // SAFETY: the fabric is open, and of this offer.
        let domain = Owned::open(library, &format!("open {}", provider.nic().name), |domain| unsafe {
            ((*(*fabric.get()).ops).domain)(fabric.get(), provider.as_ptr(), domain, ptr::null_mut())
        })?;
        // SAFETY: the domain is open.
        keep_loaded(unsafe { (*(*domain.get()).ops).endpoint } as *const c_void);
        Ok(Self { domain, fabric, quirks: provider.quirks(), provider, peers, next_key: 0 })
    }

    /// Whether a registration belongs to one endpoint, and has to be closed before it.
    pub fn binds_registrations(&self) -> bool {
        self.provider.domain().mr_mode & abi::FI_MR_ENDPOINT != 0
    }

    pub fn needs_registration(&self) -> bool {
        self.provider.domain().mr_mode & abi::FI_MR_LOCAL != 0
    }

    /// Unless the provider picks keys, ours must differ, and may have only 32 bits.
    fn new_key(&mut self) -> u64 {
        self.next_key = self.next_key.wrapping_add(1);
        self.next_key.into()
    }

    pub fn register(&mut self, endpoint: &Endpoint, span: Span, access: u64) -> Result<Registration> {
        let (library, domain, key) = (self.provider.library, self.domain.get(), self.new_key());
        // SAFETY: the domain is open, and registering does not touch the memory.
        let registration = Owned::open(library, "register memory (see `ulimit -l`)", |mr| unsafe {
            ((*(*domain).mr).reg)(
                domain,
                span.data.as_ptr(),
                span.len,
                access,
                0,
                key,
                0,
                mr,
                ptr::null_mut(),
            )
        })?;
        self.bind(registration, endpoint)
    }

    /// Tries the dma-buf first, which needs no module in the kernel, and then the address.
    pub fn register_device_memory(
        &mut self,
        endpoint: &Endpoint,
        memory: &DeviceMemory,
    ) -> Result<Registration> {
        let (library, domain) = (self.provider.library, self.domain.get());
        let &DeviceMemory { interface, ordinal, address, bytes, ref dmabuf } = memory;
        let mut register = |description: *const c_void, flags| {
            let attributes = abi::MrAttr {
                memory: description,
                iov_count: 1,
                access: abi::FI_SEND | abi::FI_RECV,
                offset: 0,
                requested_key: self.new_key(),
                context_and_auth_key: [0; 3],
                iface: if interface == DeviceInterface::Cuda { abi::FI_HMEM_CUDA } else { abi::FI_HMEM_ZE },
                device: ordinal.into(),
                rest: [0; 8],
            };
            // SAFETY: the domain is open, and the description is of the kind that the flags say.
            Owned::open(library, "register device memory", |mr| unsafe {
                ((*(*domain).mr).regattr)(domain, &attributes, flags, mr)
            })
        };
        let as_dmabuf = dmabuf.as_ref().filter(|_| library.interface() >= DMABUF_VERSION).and_then(|file| {
            let dmabuf = abi::MrDmabuf { fd: file.as_raw_fd(), offset: 0, len: bytes, base_addr: address };
            register((&raw const dmabuf).cast(), abi::FI_MR_DMABUF).ok()
        });
        let range = libc::iovec { iov_base: address as *mut c_void, iov_len: bytes };
        let registration = as_dmabuf.map_or_else(|| register((&raw const range).cast(), 0), Ok)?;
        self.bind(registration, endpoint)
    }

    fn bind(&self, registration: Registration, endpoint: &Endpoint) -> Result<Registration> {
        if self.binds_registrations() {
            self.provider.library.check(registration.bind(&endpoint.ep, 0), "bind a registration")?;
            self.provider.library.check(registration.enable(), "enable a registration")?;
        }
        Ok(registration)
    }

    /// Opens an endpoint, which must be dropped before the domain.
    pub fn endpoint(&self) -> Result<Endpoint> {
        let open = |wait_obj| self.quirks.guard(|| self.endpoint_with(wait_obj));
        let with_descriptor = self.quirks.wakes_sleepers.then(|| open(abi::FI_WAIT_FD));
        with_descriptor.and_then(Result::ok).map_or_else(|| open(abi::FI_WAIT_NONE), Ok)
    }

    fn endpoint_with(&self, wait_obj: c_int) -> Result<Endpoint> {
        let (library, domain) = (self.provider.library, self.domain.get());
        let capacity = self.provider.queue_sizes();
        let mut av_attr =
            abi::AvAttr { kind: self.provider.domain().av_type, count: self.peers, ..Default::default() };
        let size = if self.quirks.keeps_queue_size { 0 } else { capacity[0].saturating_add(capacity[1]) };
        let mut cq_attr = abi::CqAttr { size, format: abi::FI_CQ_FORMAT_MSG, wait_obj, ..Default::default() };
        // SAFETY: the domain is open, and the attributes are valid.
        let (av, cq, ep) = unsafe {
            let (ops, none) = (&*(*domain).ops, ptr::null_mut());
            (
                Owned::open(library, "open an address vector", |av| {
                    (ops.av_open)(domain, &mut av_attr, av, none)
                })?,
                Owned::open(library, "open a completion queue", |cq| {
                    (ops.cq_open)(domain, &mut cq_attr, cq, none)
                })?,
                Owned::open(library, "open an endpoint", |ep| {
                    (ops.endpoint)(domain, self.provider.as_ptr(), ep, none)
                })?,
            )
        };
        let endpoint = Endpoint {
            wait_descriptor: if wait_obj == abi::FI_WAIT_FD { cq.descriptor() } else { None },
            avoids_cuda_calls: self.provider.has_hmem() && ep.forbid_cuda_calls(),
            ep,
            cq,
            av,
            library,
            quirks: self.quirks,
            addresses: BTreeMap::new(),
            capacity,
            pending: [0; 2],
        };
        library.check(endpoint.ep.bind(&endpoint.av, 0), "bind an address vector")?;
        library
            .check(endpoint.ep.bind(&endpoint.cq, abi::FI_SEND | abi::FI_RECV), "bind a completion queue")?;
        library.check(endpoint.ep.enable(), "enable an endpoint")?;
        set_closed_at_exit(endpoint.ep.get(), self.quirks.completes_early);
        Ok(endpoint)
    }

    /// The descriptor of the endpoint's completion queue, if the provider says that it is safe to sleep on it.
    pub fn try_wait(&self, endpoint: &Endpoint) -> Option<RawFd> {
        let (fabric, mut queue) = (self.fabric.get(), endpoint.cq.get().cast());
        // SAFETY: the fabric is open, and so is the queue, which has a wait object.
        endpoint.wait_descriptor.filter(|_| unsafe { ((*(*fabric).ops).trywait)(fabric, &mut queue, 1) } == 0)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Send,
    Receive,
}

/// The context of a transfer that has ended, and its length or failure.
pub type Event = (usize, Result<usize>);

/// One tagged send or receive.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub direction: Direction,
    pub span: Span,
    pub descriptor: *mut c_void,
    pub address: u64,
    pub tag: u64,
    pub flags: u64,
    pub context: *mut c_void,
}

pub struct Endpoint {
    ep: Owned<abi::Ep>,
    cq: Owned<abi::Cq>,
    av: Owned<abi::Av>,
    library: &'static Library,
    quirks: Quirks,
    /// The names of each peer's endpoints, and the provider's handles for them. `None` is this endpoint itself.
    addresses: BTreeMap<Option<Peer>, Vec<(Vec<u8>, u64)>>,
    /// How many sends and receives fit, and how many are pending. Not every provider refuses one too many.
    capacity: [usize; 2],
    pending: [usize; 2],
    wait_descriptor: Option<RawFd>,
    pub avoids_cuda_calls: bool,
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        set_closed_at_exit(self.ep.get(), false);
    }
}

impl Endpoint {
    pub fn name(&self) -> Result<Vec<u8>> {
        let (ep, mut name, mut len) = (self.ep.get(), vec![0; NAME_BYTES], NAME_BYTES);
        // SAFETY: the endpoint is open, and `name` has `len` bytes.
        let code = unsafe { ((*(*ep).cm).getname)(ep, name.as_mut_ptr(), &mut len) };
        self.library.check(code, "name an endpoint")?;
        name.truncate(len);
        Ok(name)
    }

    /// The provider's handle for `peer`, whose endpoint has this name.
    pub fn resolve(&mut self, peer: Option<Peer>, name: &[u8]) -> Result<u64> {
        let known = self.addresses.entry(peer).or_default();
        if let Some(&(_, address)) = known.iter().find(|(other, _)| other == name) {
            return Ok(address);
        }
        // The provider takes the length from its own format, or looks for a final zero.
        let mut padded = [0; NAME_BYTES + 1];
        padded[..NAME_BYTES].iter_mut().zip(name).for_each(|(to, from)| *to = *from);
        let (av, mut address) = (self.av.get(), abi::FI_ADDR_UNSPEC);
        // SAFETY: the vector is open, and there is one name and room for one handle.
        let inserted =
            unsafe { ((*(*av).ops).insert)(av, padded.as_ptr(), 1, &mut address, 0, ptr::null_mut()) };
        self.library.check(if inserted == 0 { -libc::EINVAL } else { inserted }, "take a peer's address")?;
        known.push((name.to_vec(), address));
        Ok(address)
    }

    /// Forgets a peer. A handle stays with the provider if a send still uses it, which would be undefined
    /// otherwise, or if a later process has been given the same name.
    pub fn remove_peer(&mut self, peer: Peer, is_in_use: impl Fn(u64) -> bool) {
        for (_, mut address) in self.addresses.remove(&Some(peer)).unwrap_or_default() {
            let is_shared = self.addresses.values().flatten().any(|&(_, other)| other == address);
            if !is_in_use(address) && !is_shared {
                let av = self.av.get();
                // SAFETY: the vector is open, and the handle is one of its own. A refusal only leaves the entry.
                unsafe { ((*(*av).ops).remove)(av, &mut address, 1, 0) };
            }
        }
    }

    pub fn room(&self, direction: Direction) -> usize {
        self.capacity[direction as usize] - self.pending[direction as usize]
    }

    pub fn is_idle(&self) -> bool {
        self.pending == [0, 0]
    }

    /// Starts a transfer if there is room; `false` means that the provider is busy.
    ///
    /// # Safety
    /// The span, its descriptor and the context stay valid until the completion, or the endpoint's drop.
    pub unsafe fn post(&mut self, mut transfer: Transfer) -> Result<bool> {
        let iov = libc::iovec { iov_base: transfer.span.data.as_ptr().cast(), iov_len: transfer.span.len };
        let message = abi::MsgTagged {
            msg_iov: &iov,
            desc: &mut transfer.descriptor,
            iov_count: 1,
            addr: transfer.address,
            tag: transfer.tag,
            ignore: 0,
            context: transfer.context,
            data: 0,
        };
        let (ep, flags) = (self.ep.get(), transfer.flags | abi::FI_COMPLETION);
        // SAFETY: by the caller. Even under FI_ASYNC_IOV, a vector of one element is not kept.
        let (code, action) = self.quirks.guard(|| unsafe {
            match transfer.direction {
                Direction::Send => {
                    if self.quirks.mishandles_dead_peers {
                        psm3::prepare_stack();
                    }
                    (((*(*ep).tagged).sendmsg)(ep, &message, flags), "send")
                }
                Direction::Receive => (((*(*ep).tagged).recvmsg)(ep, &message, flags), "receive"),
            }
        });
        match -code {
            0 => self.pending[transfer.direction as usize] += 1,
            abi::FI_EAGAIN => {}
            _ => return Err(self.library.failure(code, action)),
        }
        Ok(code == 0)
    }

    /// Counts a transfer as complete.
    pub fn release(&mut self, direction: Direction) {
        self.pending[direction as usize] -= 1;
    }

    /// Asks to drop a receive that no message has matched. Either way its completion follows.
    pub fn cancel(&mut self, context: *mut c_void) {
        let ep = self.ep.get();
        // SAFETY: the endpoint is open; the provider only searches for the context.
        unsafe { ((*(*ep).ops).cancel)(ep, context) };
    }

    /// Makes progress, and appends what has ended. A transfer that was cancelled ends as `Aborted`.
    pub fn poll(&mut self, events: &mut Vec<Event>) -> Result<()> {
        let (cq, mut entries) = (self.cq.get(), [abi::CqEntry::default(); 32]);
        // SAFETY: the queue is open, and its entries have this format.
        let count =
            self.quirks.guard(|| unsafe { ((*(*cq).ops).read)(cq, entries.as_mut_ptr(), entries.len()) });
        match -count {
            ..=0 => events
                .extend(entries.iter().take(count as usize).map(|entry| (entry.op_context, Ok(entry.len)))),
            abi::FI_EAGAIN => {}
            abi::FI_EAVAIL => events.extend(self.read_error()?),
            _ => return Err(self.library.failure(count, "read its completion queue")),
        }
        Ok(())
    }

    fn read_error(&mut self) -> Result<Option<Event>> {
        let (cq, mut entry, mut detail) = (self.cq.get(), abi::CqErrEntry::default(), [0; 512]);
        // SAFETY: the queue is open. With no buffer of ours, `err_data` is the provider's until the next read.
        let count = unsafe { ((*(*cq).ops).readerr)(cq, &mut entry, 0) };
        match -count {
            0 | abi::FI_EAGAIN => return Ok(None),
            1.. => return Err(self.library.failure(count, "read its error queue")),
            _ => {}
        }
        if entry.err == libc::ECANCELED {
            return Ok(Some((entry.op_context, Err(error!(Aborted, "libfabric cancelled the transfer")))));
        }
        let mut cause = self.library.describe(entry.err as isize);
        if entry.prov_errno != 0 {
            let (buffer, len) = (detail.as_mut_ptr(), detail.len() - 1);
            // SAFETY: the arguments are the entry's, and the buffer ends in a zero that is not lent.
            let detail =
                unsafe { text(((*(*cq).ops).strerror)(cq, entry.prov_errno, entry.err_data, buffer, len)) };
            if !detail.is_empty() && detail != cause {
                cause = format!("{cause} ({detail})");
            }
        }
        Ok(Some((entry.op_context, Err(error!(System, "a libfabric transfer failed: {cause}")))))
    }
}
