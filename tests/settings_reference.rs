//! docs/settings.md is made from the table of settings. `UPDATE_DOCS=1` makes this test write it.

use ccl_core::Settings;

const INTRODUCTION: &str = "\
<!-- Made by `UPDATE_DOCS=1 cargo test --test settings_reference`. -->
# Settings

The library reads these environment variables once, at its first use. `ccl info` shows each with its value.

An empty variable counts as not set. A value that is not allowed is an error that names the variable and says what
it takes. A `CCL_*` name that is not listed here gives one warning with the nearest known name, unless it is one of
oneCCL's that means nothing here.

| variable | default | meaning |
|---|---|---|
";

#[test]
fn the_reference_is_current() {
    let mut page = INTRODUCTION.to_owned();
    for variable in Settings::variables() {
        let default =
            if variable.default.is_empty() { String::new() } else { format!("`{}`", variable.default) };
        let meaning = variable.meaning.replace('|', "\\|").replace('<', "\\<");
        page += &format!("| `{}` | {default} | {meaning} |\n", variable.name);
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/settings.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, &page).unwrap();
    }
    let current = std::fs::read_to_string(path).unwrap() == page;
    assert!(current, "docs/settings.md is stale: run `UPDATE_DOCS=1 cargo test --test settings_reference`");
}
