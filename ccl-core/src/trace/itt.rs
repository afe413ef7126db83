//! The ITT tasks that PTI, unitrace and VTune collect from oneCCL. The collector is the library that
//! `INTEL_LIBITTNOTIFY64` names; without one, nothing is done.

use crate::Collective;
use ittapi_sys::{__itt_domain, __itt_id, __itt_metadata_type___itt_metadata_u64, __itt_string_handle};
use std::ffi::{CStr, CString};
use std::{marker::PhantomData, ptr, sync::OnceLock};

const NO_ID: __itt_id = __itt_id { d1: 0, d2: 0, d3: 0 };

struct Handles {
    domain: *const __itt_domain,
    names: [*mut __itt_string_handle; Collective::ALL.len()],
    keys: [*mut __itt_string_handle; 3],
}

// SAFETY: ITT's handles last as long as the process, and any thread may use them.
unsafe impl Send for Handles {}
// SAFETY: as above.
unsafe impl Sync for Handles {}

fn handles() -> Option<&'static Handles> {
    static HANDLES: OnceLock<Option<Handles>> = OnceLock::new();
    // SAFETY: the names are C strings, which ITT copies. Its first call loads the collector and sets the other
    // entry points, which are read only after that.
    let make = || unsafe {
        let domain = ittapi_sys::__itt_domain_create_ptr__3_0?(c"oneCCL::API".as_ptr());
        let create = ittapi_sys::__itt_string_handle_create_ptr__3_0?;
        let handle = |name: &CStr| create(name.as_ptr());
        let names = Collective::ALL.map(|(_, name)| handle(&CString::new(name).unwrap_or_default()));
        let keys = [c"send_size", c"recv_size", c"comm_id"].map(handle);
        (!domain.is_null()).then_some(Handles { domain, names, keys })
    };
    HANDLES.get_or_init(make).as_ref()
}

/// A task, which ends on the thread that began it.
pub struct Announcement(&'static Handles, PhantomData<*const ()>);

impl Announcement {
    pub(crate) fn begin(
        collective: Collective,
        input_bytes: usize,
        output_bytes: usize,
        comm_id: u64,
    ) -> Option<Self> {
        let handles = handles()?;
        // SAFETY: the handles are ITT's own, and each value is one u64. A collector clears the flags at any time
        // to turn the domain off.
        unsafe {
            let begin = ittapi_sys::__itt_task_begin_ptr__3_0;
            let begin = begin.filter(|_| ptr::read_volatile(&raw const (*handles.domain).flags) != 0)?;
            begin(handles.domain, NO_ID, NO_ID, handles.names[collective as usize]);
            if let Some(add) = ittapi_sys::__itt_metadata_add_ptr__3_0 {
                let values = [input_bytes as u64, output_bytes as u64, comm_id];
                for (key, mut value) in handles.keys.into_iter().zip(values) {
                    let kind = __itt_metadata_type___itt_metadata_u64;
                    add(handles.domain, NO_ID, key, kind, 1, (&raw mut value).cast());
                }
            }
        }
        Some(Self(handles, PhantomData))
    }
}

impl Drop for Announcement {
    fn drop(&mut self) {
        // SAFETY: this thread began a task in the domain.
        unsafe { ittapi_sys::__itt_task_end_ptr__3_0.into_iter().for_each(|end| end(self.0.domain)) };
    }
}
