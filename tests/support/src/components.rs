//! Where `cargo xtask setup` keeps outside components.

use std::path::PathBuf;

/// The file that is written last into a component's folder.
pub const INSTALLED_MARKER: &str = ".installed";

/// The folder that holds a folder for each component.
pub fn cache_dir() -> PathBuf {
    std::env::home_dir().expect("no home folder: set HOME").join(".cache/ccl-rs")
}

/// The folder of an installed component.
#[track_caller]
pub fn component(name: &str) -> PathBuf {
    let dir = cache_dir().join(name);
    assert!(dir.join(INSTALLED_MARKER).exists(), "{name} is not installed: run `cargo xtask setup {name}`");
    dir
}

/// An example of the root package, which `cargo test` builds unless it is told to build only some tests.
pub fn example(name: &str) -> PathBuf {
    let test = std::env::current_exe().expect("cannot find the test binary");
    let path = test.with_file_name("../examples").join(name);
    assert!(path.exists(), "build it first: cargo build --example {name}");
    path
}
