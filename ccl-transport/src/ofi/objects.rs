//! libfabric's objects, owned: a domain, its endpoints and its registrations.

use super::{
    abi,
    library::{Library, set_closed_at_exit, text},
    provider::ProviderInfo,
    quirks::Quirks,
};
use crate::net::{Peer, Span};
use ccl_core::{Result, error};
use std::{
    ffi::{c_int, c_void},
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
    _fabric: Owned<abi::Fabric>,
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
        Ok(Self { domain, _fabric: fabric, quirks: provider.quirks(), provider, peers, next_key: 0 })
    }

    /// Whether a registration belongs to one endpoint, and has to be closed before it.
    pub fn binds_registrations(&self) -> bool {
        self.provider.domain().mr_mode & abi::FI_MR_ENDPOINT != 0
    }

    pub fn needs_registration(&self) -> bool {
        self.provider.domain().mr_mode & abi::FI_MR_LOCAL != 0
    }

    /// Registers memory for `endpoint`, if the provider needs that.
    pub fn register(&mut self, endpoint: &Endpoint, span: Span, access: u64) -> Result<Option<Registration>> {
        if !self.needs_registration() {
            return Ok(None);
        }
        let (library, domain) = (self.provider.library, self.domain.get());
        // Unless the provider picks keys, ours must differ, and may have only 32 bits.
        self.next_key = self.next_key.wrapping_add(1);
        let (data, key) = (span.data.as_ptr(), self.next_key.into());
        // SAFETY: the domain is open, and registering does not touch the memory.
        let registration = Owned::open(library, "register memory (see `ulimit -l`)", |mr| unsafe {
            ((*(*domain).mr).reg)(domain, data, span.len, access, 0, key, 0, mr, ptr::null_mut())
        })?;
        if self.binds_registrations() {
            library.check(registration.bind(&endpoint.ep, 0), "bind a registration")?;
            library.check(registration.enable(), "enable a registration")?;
        }
        Ok(Some(registration))
    }

    /// Opens an endpoint, which must be dropped before the domain.
    pub fn endpoint(&self) -> Result<Endpoint> {
        let (library, domain, room) = (self.provider.library, self.domain.get(), self.provider.queue_sizes());
        let mut av_attr =
            abi::AvAttr { kind: self.provider.domain().av_type, count: self.peers, ..Default::default() };
        let size = if self.quirks.keeps_queue_size { 0 } else { room[0].saturating_add(room[1]) };
        let mut cq_attr = abi::CqAttr { size, format: abi::FI_CQ_FORMAT_MSG, ..Default::default() };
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
        let endpoint = Endpoint { ep, cq, av, library, peers: Vec::new(), room };
        library.check(endpoint.ep.bind(&endpoint.av, 0), "bind an address vector")?;
        library
            .check(endpoint.ep.bind(&endpoint.cq, abi::FI_SEND | abi::FI_RECV), "bind a completion queue")?;
        library.check(endpoint.ep.enable(), "enable an endpoint")?;
        set_closed_at_exit(endpoint.ep.get(), self.quirks.completes_early);
        Ok(endpoint)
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
    peers: Vec<Option<u64>>,
    /// How many more sends and receives fit. Not every provider refuses one too many.
    room: [usize; 2],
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
    pub fn resolve(&mut self, peer: Peer, name: &[u8]) -> Result<u64> {
        if let Some(&Some(address)) = self.peers.get(peer) {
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
        self.peers.resize(self.peers.len().max(peer + 1), None);
        self.peers[peer] = Some(address);
        Ok(address)
    }

    /// Forgets a peer. Its handle stays with the provider if a send still uses it, which would be undefined
    /// otherwise, or if a later process has been given the same name.
    pub fn remove_peer(&mut self, peer: Peer, is_in_use: impl FnOnce(u64) -> bool) {
        let Some(mut address) = self.peers.get_mut(peer).and_then(Option::take) else { return };
        if !is_in_use(address) && !self.peers.contains(&Some(address)) {
            let av = self.av.get();
            // SAFETY: the vector is open, and the handle is one of its own. A refusal only leaves the entry.
            unsafe { ((*(*av).ops).remove)(av, &mut address, 1, 0) };
        }
    }

    pub fn room(&self, direction: Direction) -> usize {
        self.room[direction as usize]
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
        let (code, action) = unsafe {
            match transfer.direction {
                Direction::Send => (((*(*ep).tagged).sendmsg)(ep, &message, flags), "send"),
                Direction::Receive => (((*(*ep).tagged).recvmsg)(ep, &message, flags), "receive"),
            }
        };
        match -code {
            0 => self.room[transfer.direction as usize] -= 1,
            abi::FI_EAGAIN => {}
            _ => return Err(self.library.failure(code, action)),
        }
        Ok(code == 0)
    }

    /// Counts a transfer as complete.
    pub fn retire(&mut self, direction: Direction) {
        self.room[direction as usize] += 1;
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
        let count = unsafe { ((*(*cq).ops).read)(cq, entries.as_mut_ptr(), entries.len()) };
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
