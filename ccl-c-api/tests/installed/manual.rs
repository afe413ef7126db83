//! The pages on the C APIs name every function.

use crate::source;
use std::fs;

fn page(name: &str) -> String {
    fs::read_to_string(source("../docs").join(name)).unwrap()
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
    expect_every_function(&(page("c.md") + &page("windows.md")), "ccl_rs_");
    expect_every_function(&page("from-oneccl.md"), "oneccl");
}
