//! The part of libfabric's C interface that is used, as its headers lay it out.
//!
//! Later versions only append to these structures. Those that libfabric allocates are declared up to the
//! last field that we touch, and a run of fields that we do not touch is an array of words.

use std::ffi::{c_char, c_int, c_void};

pub const FI_TAGGED: u64 = 1 << 3;
pub const FI_RECV: u64 = 1 << 10;
pub const FI_SEND: u64 = 1 << 11;
pub const FI_HMEM: u64 = 1 << 47;
pub const FI_COMPLETION: u64 = 1 << 24;
pub const FI_INJECT_COMPLETE: u64 = 1 << 26;
pub const FI_TRANSMIT_COMPLETE: u64 = 1 << 27;

pub const FI_CONTEXT2: u64 = 1 << 52;
pub const FI_RX_CQ_DATA: u64 = 1 << 56;
pub const FI_ASYNC_IOV: u64 = 1 << 57;
pub const FI_CONTEXT: u64 = 1 << 59;

pub const FI_MR_LOCAL: c_int = 1 << 2;
pub const FI_MR_VIRT_ADDR: c_int = 1 << 4;
pub const FI_MR_ALLOCATED: c_int = 1 << 5;
pub const FI_MR_PROV_KEY: c_int = 1 << 6;
pub const FI_MR_ENDPOINT: c_int = 1 << 9;
pub const FI_MR_HMEM: c_int = 1 << 10;

pub const FI_MR_DMABUF: u64 = 1 << 40;
pub const FI_HMEM_CUDA: c_int = 1;
pub const FI_HMEM_ZE: c_int = 3;

pub const FI_SOCKADDR: u32 = 1;
pub const FI_SOCKADDR_IN6: u32 = 3;
pub const FI_ADDR_UNSPEC: u64 = u64::MAX;

pub const FI_EP_RDM: c_int = 3;
pub const FI_THREAD_DOMAIN: c_int = 3;
pub const FI_PROGRESS_MANUAL: c_int = 2;
pub const FI_RM_ENABLED: c_int = 2;
pub const FI_BUS_PCI: c_int = 1;
pub const FI_LINK_DOWN: c_int = 1;
pub const FI_CQ_FORMAT_MSG: c_int = 2;
pub const FI_WAIT_NONE: c_int = 0;
pub const FI_WAIT_FD: c_int = 3;
pub const FI_GETWAIT: c_int = 5;
pub const FI_ENABLE: c_int = 6;
pub const FI_OPT_ENDPOINT: c_int = 0;
pub const FI_OPT_CUDA_API_PERMITTED: c_int = 10;

pub const FI_EAGAIN: isize = libc::EAGAIN as isize;
pub const FI_ENODATA: c_int = libc::ENODATA;
pub const FI_EAVAIL: isize = 259;

#[repr(C)]
pub struct Info {
    pub next: *mut Info,
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    _lengths: [usize; 2],
    pub src_addr: *mut c_void,
    _destination: [usize; 2],
    pub tx_attr: *mut QueueAttr,
    pub rx_attr: *mut QueueAttr,
    pub ep_attr: *mut EpAttr,
    pub domain_attr: *mut DomainAttr,
    pub fabric_attr: *mut FabricAttr,
    pub nic: *mut Nic,
}

/// `fi_tx_attr` and `fi_rx_attr`, which agree this far.
#[repr(C)]
pub struct QueueAttr {
    _before: [u64; 6],
    pub size: usize,
}

#[repr(C)]
pub struct EpAttr {
    pub kind: c_int,
    _protocol: [u32; 2],
    pub max_msg_size: usize,
    _sizes: [usize; 4],
    pub mem_tag_format: u64,
}

#[repr(C)]
pub struct DomainAttr {
    _domain: usize,
    pub name: *mut c_char,
    pub threading: c_int,
    pub control_progress: c_int,
    pub data_progress: c_int,
    pub resource_mgmt: c_int,
    pub av_type: c_int,
    pub mr_mode: c_int,
}

#[repr(C)]
pub struct FabricAttr {
    _fabric: usize,
    pub name: *mut c_char,
    pub prov_name: *mut c_char,
}

#[repr(C)]
pub struct Nic {
    _fid: Fid,
    pub device_attr: *mut DeviceAttr,
    pub bus_attr: *mut BusAttr,
    pub link_attr: *mut LinkAttr,
}

#[repr(C)]
pub struct DeviceAttr {
    pub name: *mut c_char,
}

#[repr(C)]
pub struct BusAttr {
    pub bus_type: c_int,
    pub domain_id: u16,
    pub bus_id: u8,
    pub device_id: u8,
    pub function_id: u8,
}

#[repr(C)]
pub struct LinkAttr {
    _before: [usize; 3],
    pub state: c_int,
}

/// The start of every object.
#[repr(C)]
pub struct Fid {
    _class_and_context: [usize; 2],
    pub ops: *const FidOps,
}

#[repr(C)]
pub struct FidOps {
    _size: usize,
    pub close: unsafe extern "C" fn(*mut Fid) -> c_int,
    pub bind: unsafe extern "C" fn(*mut Fid, *mut Fid, u64) -> c_int,
    pub control: unsafe extern "C" fn(*mut Fid, c_int, *mut c_void) -> c_int,
}

/// A call that makes a `T` from its parent and attributes.
pub type Open<Parent, Attr, T> =
    unsafe extern "C" fn(*mut Parent, *mut Attr, *mut *mut T, *mut c_void) -> c_int;

#[repr(C)]
pub struct Fabric {
    _fid: Fid,
    pub ops: *const FabricOps,
}

#[repr(C)]
pub struct FabricOps {
    _size: usize,
    pub domain: Open<Fabric, Info, Domain>,
    _other_objects: [usize; 3],
    pub trywait: unsafe extern "C" fn(*mut Fabric, *mut *mut Fid, c_int) -> c_int,
}

#[repr(C)]
pub struct Domain {
    _fid: Fid,
    pub ops: *const DomainOps,
    pub mr: *const MrOps,
}

#[repr(C)]
pub struct DomainOps {
    _size: usize,
    pub av_open: Open<Domain, AvAttr, Av>,
    pub cq_open: Open<Domain, CqAttr, Cq>,
    pub endpoint: Open<Domain, Info, Ep>,
}

#[repr(C)]
pub struct MrOps {
    _size: usize,
    pub reg: unsafe extern "C" fn(
        domain: *mut Domain,
        buf: *const u8,
        len: usize,
        access: u64,
        offset: u64,
        requested_key: u64,
        flags: u64,
        mr: *mut *mut Mr,
        context: *mut c_void,
    ) -> c_int,
    _regv: usize,
    pub regattr: unsafe extern "C" fn(*mut Domain, *const MrAttr, u64, *mut *mut Mr) -> c_int,
}

#[repr(C)]
pub struct MrAttr {
    /// An `iovec`, or under `FI_MR_DMABUF` an [`MrDmabuf`].
    pub memory: *const c_void,
    pub iov_count: usize,
    pub access: u64,
    pub offset: u64,
    pub requested_key: u64,
    pub context_and_auth_key: [usize; 3],
    pub iface: c_int,
    pub device: u64,
    /// Room for what later versions append.
    pub rest: [u64; 8],
}

#[repr(C)]
pub struct MrDmabuf {
    pub fd: c_int,
    pub offset: u64,
    pub len: usize,
    pub base_addr: u64,
}

#[repr(C)]
pub struct Mr {
    _fid: Fid,
    pub mem_desc: *mut c_void,
}

#[repr(C)]
#[derive(Default)]
pub struct AvAttr {
    pub kind: c_int,
    pub rx_ctx_bits: c_int,
    /// How many addresses to expect.
    pub count: usize,
    /// With room for what later versions append.
    pub rest: [u64; 12],
}

#[repr(C)]
pub struct Av {
    _fid: Fid,
    pub ops: *const AvOps,
}

#[repr(C)]
pub struct AvOps {
    _size: usize,
    pub insert: unsafe extern "C" fn(*mut Av, *const u8, usize, *mut u64, u64, *mut c_void) -> c_int,
    _insert_by_name: [usize; 2],
    pub remove: unsafe extern "C" fn(*mut Av, *mut u64, usize, u64) -> c_int,
}

#[repr(C)]
#[derive(Default)]
pub struct CqAttr {
    pub size: usize,
    pub flags: u64,
    pub format: c_int,
    pub wait_obj: c_int,
    pub signalling: [c_int; 2],
    pub wait_set: usize,
    /// Room for what later versions append, since providers copy all of it.
    pub rest: [u64; 8],
}

#[repr(C)]
pub struct Cq {
    _fid: Fid,
    pub ops: *const CqOps,
}

#[repr(C)]
pub struct CqOps {
    _size: usize,
    pub read: unsafe extern "C" fn(*mut Cq, *mut CqEntry, usize) -> isize,
    _readfrom: usize,
    pub readerr: unsafe extern "C" fn(*mut Cq, *mut CqErrEntry, u64) -> isize,
    _blocking: [usize; 3],
    pub strerror: unsafe extern "C" fn(*mut Cq, c_int, usize, *mut u8, usize) -> *const c_char,
}

/// `fi_cq_msg_entry`
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct CqEntry {
    pub op_context: usize,
    _flags: u64,
    pub len: usize,
}

#[repr(C)]
#[derive(Default)]
pub struct CqErrEntry {
    pub op_context: usize,
    _transfer: [u64; 6],
    pub err: c_int,
    pub prov_errno: c_int,
    pub err_data: usize,
    /// `err_data_size`, and room for what later versions append.
    _rest: [u64; 8],
}

#[repr(C)]
pub struct Ep {
    _fid: Fid,
    pub ops: *const EpOps,
    pub cm: *const CmOps,
    _msg_and_rma: [usize; 2],
    pub tagged: *const TaggedOps,
}

#[repr(C)]
pub struct EpOps {
    _size: usize,
    pub cancel: unsafe extern "C" fn(*mut Ep, *mut c_void) -> isize,
    _getopt: usize,
    pub setopt: unsafe extern "C" fn(*mut Ep, c_int, c_int, *const c_void, usize) -> c_int,
}

#[repr(C)]
pub struct CmOps {
    _size_and_setname: [usize; 2],
    pub getname: unsafe extern "C" fn(*mut Ep, *mut u8, *mut usize) -> c_int,
}

#[repr(C)]
pub struct TaggedOps {
    _size_and_plain_receives: [usize; 3],
    pub recvmsg: unsafe extern "C" fn(*mut Ep, *const MsgTagged, u64) -> isize,
    _plain_sends: [usize; 2],
    pub sendmsg: unsafe extern "C" fn(*mut Ep, *const MsgTagged, u64) -> isize,
}

#[repr(C)]
pub struct MsgTagged {
    pub msg_iov: *const libc::iovec,
    pub desc: *mut *mut c_void,
    pub iov_count: usize,
    pub addr: u64,
    pub tag: u64,
    pub ignore: u64,
    pub context: *mut c_void,
    pub data: u64,
}
