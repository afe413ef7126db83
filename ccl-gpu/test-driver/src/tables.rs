//! The tables through which the loader finds the entry points. A number is a position in a table of
//! `ze_ddi.h`; the loader answers "unsupported" for those left empty.

use crate::{
    abi::{SUCCESS, Status},
    accept, destroy, event, ipc, kernel, list, memory, properties, topology, virtual_memory,
};
use std::ffi::CString;

macro_rules! tables {
    ($($name:ident { $($position:literal: $function:expr),* $(,)? })*) => {$(
        /// # Safety
        /// `table` has the layout of API 1.10 or later.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(version: u32, table: *mut *const ()) -> Status {
            if version < (1 << 16 | 10) {
                misuse!("the loader is older than API 1.10");
            }
            for (position, function) in [$(($position, $function as *const ())),*] {
                // SAFETY: the position exists since that version.
                unsafe { table.add(position).write(function) };
            }
            SUCCESS
        }
    )*};
}

tables! {
    zeGetGlobalProcAddrTable { 0: accept, 1: topology::init_drivers }
    zeGetDriverProcAddrTable {
        0: topology::init_drivers, 1: properties::api_version, 2: properties::driver,
        4: properties::extensions, 5: properties::extension_function,
    }
    zeGetDeviceProcAddrTable {
        0: topology::devices, 1: topology::subdevices, 2: properties::device, 3: properties::compute,
        4: properties::module, 5: properties::queue_groups, 6: properties::memories, 7: properties::access,
        11: properties::peer, 12: topology::can_access_peer, 14: properties::timestamps, 18: topology::root_device,
    }
    zeGetContextProcAddrTable { 0: topology::create_context, 1: destroy::<topology::Context>, 4: accept }
    zeGetCommandListProcAddrTable {
        0: list::create, 1: list::create_immediate, 2: list::destroy, 3: list::close, 4: list::reset,
        5: list::timestamp, 6: list::barrier, 8: list::copy, 9: list::fill, 18: list::signal, 19: list::wait,
        20: list::reset_event, 22: list::launch, 28: list::synchronize, 29: list::device, 30: list::context,
        31: list::ordinal, 33: list::is_immediate,
    }
    zeGetCommandListExpProcAddrTable { 1: list::replay }
    zeGetEventPoolProcAddrTable { 0: event::create_pool, 1: destroy::<event::Pool> }
    zeGetEventProcAddrTable {
        0: event::create, 1: event::destroy, 2: event::signal, 3: event::synchronize, 4: event::query,
        5: event::reset,
    }
    zeGetMemProcAddrTable {
        0: memory::allocate_shared, 1: memory::allocate_device, 2: memory::allocate_host, 3: memory::free,
        4: memory::properties, 5: memory::address_range, 6: ipc::get, 7: ipc::open, 8: ipc::close,
        9: memory::free_with_policy, 10: ipc::put,
    }
    zeGetPhysicalMemProcAddrTable { 0: virtual_memory::create, 1: virtual_memory::destroy }
    zeGetVirtualMemProcAddrTable {
        0: virtual_memory::reserve, 1: virtual_memory::free, 2: virtual_memory::page_size,
        3: virtual_memory::map, 4: virtual_memory::unmap, 6: virtual_memory::access,
    }
    zeGetModuleProcAddrTable { 0: kernel::create_module, 1: destroy::<kernel::Module>, 6: accept }
    zeGetModuleBuildLogProcAddrTable { 0: destroy::<CString>, 1: kernel::log_text }
    zeGetKernelProcAddrTable {
        0: kernel::create, 1: destroy::<kernel::Kernel>, 3: kernel::set_group_size, 4: kernel::suggest_group_size,
        6: kernel::set_argument, 7: kernel::set_indirect_access, 10: kernel::describe, 11: kernel::name,
    }
    zeGetKernelExpProcAddrTable { 0: kernel::set_global_offset }
}
