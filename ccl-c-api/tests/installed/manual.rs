//! The pages on the C and C++ APIs.

use crate::{ON_POCL, STRICT, Workbench, source};
use std::fs;
use test_support::blocks;

/// The suite has run the real command.
const PRELUDE: &str = r#"
    tree=$CCL_ROOT PATH=${PATH#*:}
    unset CCL_ROOT CPATH LIBRARY_PATH LD_LIBRARY_PATH PKG_CONFIG_PATH CMAKE_PREFIX_PATH
    cargo() { [ "$*" = "xtask install --prefix $HOME/ccl-rs" ] && ln -s "$tree" ccl-rs; }
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
"#;

fn page(name: &str) -> String {
    fs::read_to_string(source("../docs").join(name)).unwrap()
}

/// Saves each source under the name in its first line, runs the `sh` blocks, and expects the `text` ones.
fn follow(page: &str) -> Workbench {
    let bench = Workbench::new();
    for text in [blocks(page, "c"), blocks(page, "cpp")].concat() {
        fs::write(bench.path().join(text.split_whitespace().nth(1).unwrap()), &text).unwrap();
    }
    let printed = bench.sh(&(PRELUDE.to_owned() + &blocks(page, "sh").concat()));
    let expected = blocks(page, "text").concat();
    let expected: Vec<_> = expected.lines().collect();
    assert!(!expected.is_empty());
    for line in &expected {
        let times = expected.iter().filter(|other| *other == line).count();
        assert!(printed.lines().filter(|other| other == line).count() >= times, "no {line:?} in:\n{printed}");
    }
    bench
}

#[track_caller]
fn expect_every_function(page: &str, prefix: &str) {
    let listed = fs::read_to_string(source("abi.txt")).unwrap();
    let functions = listed.lines().filter_map(|line| line.strip_prefix("function "));
    let named = |name: &str| page.contains(&format!("`{name}`")) || page.contains(&format!("`{name}("));
    let missing: Vec<_> = functions.filter(|name| name.starts_with(prefix) && !named(name)).collect();
    assert!(missing.is_empty(), "the page does not name {missing:?}");
}

#[test]
fn the_pages_name_every_function() {
    expect_every_function(&page("c.md"), "ccl_rs_");
    expect_every_function(&page("from-oneccl.md"), "oneccl");
}

#[test]
#[ignore = "needs the installed tree"]
fn the_c_reference_can_be_followed() {
    let build = format!("cc {STRICT} -I. \"$PROGRAMS/manual.c\" -lccl_rs -l:libOpenCL.so.1");
    follow(&page("c.md")).sh(&format!("{build}; {ON_POCL} ccl run -n 2 ./a.out"));
}

#[test]
#[ignore = "needs the installed tree"]
fn the_page_on_oneccl_can_be_followed() {
    follow(&page("from-oneccl.md"));
}
