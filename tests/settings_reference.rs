//! The rows of docs/settings.md come from the table of settings. `UPDATE_DOCS=1` makes this test write them.

use ccl_core::settings::Variable;
use ccl_core::{Collective, Settings};

/// The page has one passage for all of these.
fn forces_an_algorithm(variable: &Variable) -> bool {
    variable.name.trim_start_matches("CCL_").trim_end_matches("_SCALEOUT").parse::<Collective>().is_ok()
}

fn row(variable: &Variable) -> String {
    let default = if variable.default.is_empty() { String::new() } else { format!("`{}`", variable.default) };
    let meaning = variable.meaning.replace('|', "\\|").replace('<', "\\<");
    format!("| `{}` | {default} | {meaning} |", variable.name)
}

fn name_in(line: &str) -> Option<&str> {
    Some(line.strip_prefix("| `")?.split_once("` |")?.0).filter(|name| name.starts_with("CCL_"))
}

#[test]
fn the_reference_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/settings.md");
    let page = std::fs::read_to_string(path).unwrap();
    let variables: Vec<_> = Settings::variables().into_iter().filter(|it| !forces_an_algorithm(it)).collect();

    let mut lines: Vec<_> = page.lines().map(str::to_owned).collect();
    lines.retain(|line| name_in(line).is_none_or(|name| variables.iter().any(|it| it.name == name)));
    let mut previous = 0;
    for variable in &variables {
        match lines.iter().position(|line| name_in(line) == Some(variable.name)) {
            Some(found) => previous = found,
            // A new variable follows the one before it in the table of settings.
            None => {
                previous += 1;
                lines.insert(previous, String::new());
            }
        }
        lines[previous] = row(variable);
    }
    let current = lines.join("\n") + "\n";
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(path, current).unwrap();
    }
    assert!(
        page == current,
        "docs/settings.md is stale: run `UPDATE_DOCS=1 cargo test --test settings_reference`"
    );
}
