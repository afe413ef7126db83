//! Intel's PTI collects our ITT tasks.

use crate::*;
use std::ffi::{CStr, c_char};
use std::{ptr, sync::Mutex};
use test_support::{component, rank, start_ranks};

const COMMUNICATION_VIEW: u32 = 12;
const BUFFER_BYTES: usize = 1 << 16;

/// `pti_view_record_comms`
#[repr(C)]
struct Record {
    view: u32,
    times: [u64; 2],
    process_and_thread: [u32; 2],
    sizes: [u64; 2],
    comm_id: u64,
    name: *const c_char,
}

/// The address and the used length of each buffer that PTI has handed back.
static FILLED: Mutex<Vec<(usize, usize)>> = Mutex::new(Vec::new());

extern "C" fn lend(buffer: &mut *mut u64, bytes: &mut usize) {
    (*buffer, *bytes) = (vec![0; BUFFER_BYTES / 8].leak().as_mut_ptr(), BUFFER_BYTES);
}

extern "C" fn take_back(buffer: usize, _bytes: usize, used: usize) {
    FILLED.lock().unwrap().push((buffer, used));
}

fn calls() {
    let comm = ccl::init().unwrap();
    comm.allreduce(&mut [0f32; 100], Op::Sum).unwrap();
    comm.allgather_into(&[0u8; 7], &mut [0; 14]).unwrap();
    comm.start_alltoall(vec![0u16; 4]).wait().unwrap();
    let receive = comm.start_recv(vec![0u8; 5], 1 - comm.rank(), 0);
    comm.send(&[0u8; 5], 1 - comm.rank(), 0).and(receive.wait()).unwrap();
    comm.close().unwrap();
}

fn print_what_pti_collects() {
    // SAFETY: the signatures and the record are those of pti_view.h.
    unsafe {
        let pti = Box::leak(Box::new(
            libloading::Library::new(std::env::var_os("INTEL_LIBITTNOTIFY64").unwrap()).unwrap(),
        ));
        let set_callbacks =
            pti.get::<extern "C" fn(*const (), *const ()) -> i32>(b"ptiViewSetCallbacks").unwrap();
        let next = pti
            .get::<extern "C" fn(usize, usize, &mut *const Record) -> i32>(b"ptiViewGetNextRecord")
            .unwrap();
        assert_eq!(set_callbacks(lend as *const (), take_back as *const ()), 0);
        assert_eq!(pti.get::<extern "C" fn(u32) -> i32>(b"ptiViewEnable").unwrap()(COMMUNICATION_VIEW), 0);
        calls();
        assert_eq!(pti.get::<extern "C" fn(u32) -> i32>(b"ptiViewDisable").unwrap()(COMMUNICATION_VIEW), 0);
        assert_eq!(pti.get::<extern "C" fn() -> i32>(b"ptiFlushAllViews").unwrap()(), 0);
        for &(buffer, used) in FILLED.lock().unwrap().iter() {
            let mut record = ptr::null();
            while next(buffer, used, &mut record) == 0 {
                let Record { view, times, sizes, comm_id, name, .. } = &*record;
                assert!(*view == COMMUNICATION_VIEW && times[0] <= times[1]);
                println!("task {} {sizes:?} {comm_id:016x}", CStr::from_ptr(*name).to_str().unwrap());
            }
        }
    }
}

#[test]
#[ignore = "needs intel-pti"]
fn pti_gets_a_task_for_each_call() {
    if rank().is_some() {
        return print_what_pti_collects();
    }
    let (dir, [pti, level_zero]) =
        (tempfile::tempdir().unwrap(), ["intel-pti", "level-zero"].map(|name| component(name).join("lib")));
    let tasks = |level, trace: &Path| {
        let libraries = std::env::join_paths([&pti, &level_zero, &component("sycl-9").join("lib")]).unwrap();
        let ranks = start_ranks(2, |_, command| {
            command.env("CCL_ITT_LEVEL", level).env("CCL_TRACE", trace).env("LD_LIBRARY_PATH", &libraries);
            command.env("ZE_ENABLE_ALT_DRIVERS", Path::new(CCL).with_file_name("libze_test_driver.so"));
            command.env("INTEL_LIBITTNOTIFY64", pti.join("libpti_view.so.1"));
        });
        let printed = ranks.into_iter().map(|rank| rank.finish().success().stdout).collect::<String>();
        printed.lines().filter_map(|line| line.strip_prefix("task ")).map(str::to_owned).collect::<Vec<_>>()
    };
    assert_eq!(tasks("0", Path::new("")).len(), 0);
    assert_eq!(tasks("1", Path::new("")).len(), 10);
    let tasks = tasks("1", dir.path());
    ccl_trace(dir.path()).success();
    let id = events(dir.path(), 0, "collective")[0]["args"]["communicator"].take();
    let wanted =
        ["allreduce [400, 400]", "allgather [7, 14]", "alltoall [8, 8]", "recv [0, 5]", "send [5, 0]"];
    assert_eq!(
        tasks,
        wanted.repeat(2).iter().map(|task| format!("{task} {}", id.as_str().unwrap())).collect::<Vec<_>>()
    );
}

#[test]
fn without_a_collector_nothing_happens() {
    test_support::in_ranks(2, &[("CCL_ITT_LEVEL", "1")], |_| calls());
}
