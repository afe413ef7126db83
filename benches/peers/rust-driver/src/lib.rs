//! drivers/library.h on the Rust API, so that the step loop of every other contestant times it too.

use ccl::{Communicator, Op};
use std::{
    ffi::{c_int, c_void},
    slice,
    sync::OnceLock,
};

static WORLD: OnceLock<Communicator> = OnceLock::new();

fn world() -> &'static Communicator {
    WORLD.get().expect("library_start comes first")
}

#[unsafe(no_mangle)]
extern "C" fn library_start(_rank: c_int, _ranks: c_int, _bootstrap: *mut c_void) {
    WORLD.get_or_init(|| ccl::init().unwrap());
}

#[unsafe(no_mangle)]
extern "C" fn library_stop() {
    ccl::internal::finalize(world()).unwrap();
}

#[unsafe(no_mangle)]
extern "C" fn library_communicates() -> bool {
    true
}

#[unsafe(no_mangle)]
extern "C" fn library_barrier() {
    world().barrier().unwrap();
}

#[unsafe(no_mangle)]
unsafe extern "C" fn library_broadcast(buffer: *mut f32, count: usize) {
    // SAFETY: the step loop lends that many elements.
    world().broadcast(unsafe { slice::from_raw_parts_mut(buffer, count) }, 0).unwrap();
}

/// Each row gives the number of blocks in the input and in the output.
macro_rules! out_of_place {
    ($($name:ident: $inputs:expr, $outputs:expr => $method:ident($($op:expr)?);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(input: *const f32, output: *mut f32, count: usize) {
            // SAFETY: the step loop lends that many elements, in separate buffers.
            let (input, output) = unsafe {
                (slice::from_raw_parts(input, count * $inputs), slice::from_raw_parts_mut(output, count * $outputs))
            };
            world().$method(input, output, $($op)?).unwrap();
        }
    )*};
}

out_of_place! {
    library_allreduce: 1, 1 => allreduce_into(Op::Sum);
    library_reduce_scatter: world().size(), 1 => reduce_scatter_into(Op::Sum);
    library_allgather: 1, world().size() => allgather_into();
    library_alltoall: world().size(), world().size() => alltoall_into();
}
