//! docs/algorithms.md says what is so. `UPDATE_DOCS=1` makes the test of the table write it.

use crate::collective_check::COLLECTIVES;
use ccl_core::{algorithms::REGISTRY, selection::Tuning};
use std::process::Command;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/algorithms.md");

/// The page's code blocks in one language.
fn blocks(language: &str) -> Vec<String> {
    let found = test_support::blocks(&std::fs::read_to_string(PAGE).unwrap(), language);
    assert!(!found.is_empty());
    found
}

#[test]
fn the_table_of_supported_calls_is_the_registry() {
    let row = |first: &str, cells: [&str; 11]| format!("| {first} | {} |\n", cells.join(" | "));
    let mut table =
        row("algorithm", COLLECTIVES.map(|collective| collective.name())) + &row("---", [":-:"; 11]);
    for algorithm in REGISTRY {
        let cells = COLLECTIVES.map(|collective| if algorithm.serves(collective) { "yes" } else { "" });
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
fn the_commands_run_and_print_what_is_shown() {
    let (folder, binary) = (tempfile::tempdir().unwrap(), std::path::Path::new(env!("CARGO_BIN_EXE_ccl")));
    let path = format!("{}:{}", binary.parent().unwrap().display(), std::env::var("PATH").unwrap());
    let run = |script: &str| {
        test_support::run(Command::new("sh").args(["-ec", script]).env("PATH", &path).current_dir(&folder))
            .success()
    };
    blocks("sh").iter().for_each(|script| drop(run(script)));
    for block in blocks("console") {
        let (command, shown) = block.trim_start_matches("$ ").split_once('\n').unwrap();
        assert_eq!(run(command).stdout, shown);
    }
    blocks("text").iter().for_each(|file| drop(Tuning::parse(file).unwrap()));
}
