//! Runs kernels/program.cl itself, which clang compiles for the CPU the first time. Each block is a thread.

use ccl_gpu::{kernel::Format, program::Arguments};
use rustix::fs::{FlockOperation, flock};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::{cell::Cell, fs::File, path::Path, process::Command, thread, time::Duration};

pub type Entry = unsafe extern "C" fn(*const Arguments, *mut u64);

const SOURCES: [&str; 7] = [
    include_str!("cpu.cl"),
    include_str!("entry.cl"),
    include_str!("hooks.c"),
    include_str!("../../kernels/formats.cl"),
    include_str!("../../kernels/packets.cl"),
    include_str!("../../kernels/program.cl"),
    include_str!("../../kernels/reduce.cl"),
];
const FLAGS: &str =
    "-x cl -cl-std=CL1.2 -ffp-contract=off -O1 -fPIC -Wno-psabi -Isrc -I../kernels -c src/entry.cl";

/// What a GPU gives a block without being asked.
const SHARED_BYTES: usize = 48 << 10;

thread_local! {
    static BLOCK: Cell<[u32; 2]> = const { Cell::new([0; 2]) };
    static POLLS: Cell<u32> = const { Cell::new(0) };
}

extern "C" fn block_index() -> u32 {
    BLOCK.get()[0]
}

extern "C" fn block_count() -> u32 {
    BLOCK.get()[1]
}

/// There are many more blocks than cores.
extern "C" fn between_polls() {
    POLLS.set(POLLS.get() + 1);
    if POLLS.get().is_multiple_of(128) {
        thread::sleep(Duration::from_micros((POLLS.get() / 32).min(500).into()));
    }
}

pub fn load(format: Format) -> Entry {
    let mut hasher = DefaultHasher::new();
    (SOURCES, FLAGS).hash(&mut hasher);
    let library = Path::new(env!("OUT_DIR")).join(format!("{}-{:x}.so", format.name(), hasher.finish()));
    if !library.exists() {
        compile(format, &library);
    }
    // SAFETY: entry.cl and hooks.c define the symbols with these types, and the library is never closed.
    unsafe {
        let library = Box::leak(Box::new(libloading::Library::new(library).expect("cannot load a kernel")));
        type Connect = unsafe extern "C" fn(extern "C" fn() -> u32, extern "C" fn() -> u32, extern "C" fn());
        library.get::<Connect>(b"connect_driver").unwrap()(block_index, block_count, between_polls);
        *library.get(b"run_block").unwrap()
    }
}

/// One process compiles, and the others wait for it.
fn compile(format: Format, library: &Path) {
    let lock = File::create(library.with_extension("lock")).unwrap();
    flock(&lock, FlockOperation::LockExclusive).unwrap();
    if library.exists() {
        return;
    }
    let [object, unfinished] = ["o", "new"].map(|extension| library.with_extension(extension));
    let clang = |arguments: &str, further: &[&Path]| {
        let mut clang = Command::new("clang-15");
        clang.current_dir(env!("CARGO_MANIFEST_DIR")).env_remove("LD_LIBRARY_PATH").env_remove("LD_PRELOAD");
        let status =
            clang.args(arguments.split(' ')).args(further).status().expect("the test driver needs clang-15");
        assert!(status.success(), "the kernel does not compile");
    };
    clang(&format!("-DFORMAT_{} {FLAGS} -o", format.name().to_uppercase()), &[&object]);
    clang("-O1 -fPIC -shared src/hooks.c -o", &[&unfinished, &object]);
    std::fs::rename(unfinished, library).unwrap();
}

/// The last block starts first.
pub fn run(entry: Entry, blocks: u32, arguments: &Arguments) {
    let run_block = |block| {
        BLOCK.set([block, blocks]);
        POLLS.set(0);
        let mut shared = vec![0xA5A5_A5A5_A5A5_A5A5; SHARED_BYTES / 8];
        // SAFETY: whoever launched the kernel vouches for its memory.
        unsafe { entry(arguments, shared.as_mut_ptr()) };
    };
    thread::scope(|scope| {
        (1..blocks).rev().for_each(|block| drop(scope.spawn(move || run_block(block))));
        run_block(0);
    });
}
