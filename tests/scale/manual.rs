//! docs/algorithms.md says what is so. `UPDATE_DOCS=1` makes the test of the table write it.

use crate::collective_check::COLLECTIVES;
use ccl_core::{algorithms::REGISTRY, selection::Tuning};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/algorithms.md");

#[test]
fn the_table_of_supported_calls_is_the_registry() {
    let row = |first: &str, cells: [&str; 11]| format!("| {first} | {} |\n", cells.join(" | "));
    let mut table =
        row("algorithm", COLLECTIVES.map(|collective| collective.name())) + &row("---", [":-:"; 11]);
    for algorithm in REGISTRY {
        let cells = COLLECTIVES.map(|collective| if algorithm.serves(collective) { "✓" } else { "" });
        table += &row(&format!("`{}`", algorithm.name), cells);
    }
    let page = std::fs::read_to_string(PAGE).unwrap();
    let (before, rest) = page.split_at(page.find("| algorithm | allreduce |").unwrap());
    let current = format!("{before}{table}\n{}", rest.split_once("\n\n").unwrap().1);
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(PAGE, current).unwrap();
    }
    assert!(
        page == current,
        "docs/algorithms.md is stale: run `UPDATE_DOCS=1 cargo test --test scale manual`"
    );
    assert!(REGISTRY.iter().all(|algorithm| before.contains(&format!("| `{}` |", algorithm.name))));
}

#[test]
fn the_tuning_file_on_the_page_parses() {
    let files = test_support::blocks(&std::fs::read_to_string(PAGE).unwrap(), "text");
    Tuning::parse(&files[0]).unwrap();
}
