//! Finds what a reader could run on a page.

use crate::root;
use anyhow::Result;
use std::fs;

/// Examples whose opening comment says how to run them.
const EXAMPLES: [&str; 3] = ["examples/candle/src/main.rs", "examples/repair.rs", "examples/survive.rs"];

/// How a command begins in a block of plain text, which otherwise shows output.
const IN_TEXT: [&str; 8] = ["cargo ", "pip ", "ccl ", "target/", "mpirun ", "torchrun ", "python ", "CCL_"];

/// How one begins within a sentence or a table, where most of what starts with `ccl` is only a name.
const INLINE: [&str; 4] = ["cargo ", "pip ", "ccl sim -", "ccl-rs = "];

/// One command, or one block of code.
pub struct Snippet {
    pub page: String,
    /// The block's language, or `inline`.
    pub kind: String,
    /// The command without its comment, or the code's first line.
    pub text: String,
}

/// Those of every page. The README comes first, since its command builds the `ccl` that the others run.
pub fn all() -> Result<Vec<Snippet>> {
    let mut pages = Vec::from(["README.md", "CONTRIBUTING.md"].map(String::from));
    let names = fs::read_dir(root().join("docs"))?.map(|entry| Ok(entry?.file_name()));
    let mut names = names.collect::<Result<Vec<_>>>()?;
    names.sort();
    pages
        .extend(names.iter().map(|name| format!("docs/{}", name.display())).filter(|it| it.ends_with(".md")));
    pages.extend(EXAMPLES.map(String::from));
    pages.iter().try_fold(Vec::new(), |mut all, page| {
        all.extend(of(page)?);
        Ok(all)
    })
}

pub fn of(page: &str) -> Result<Vec<Snippet>> {
    let mut text = fs::read_to_string(root().join(page))?;
    if page.ends_with(".rs") {
        text = text.lines().filter_map(|line| line.strip_prefix("//! ")).collect::<Vec<_>>().join("\n");
    }
    Ok(parse(&text).into_iter().map(|(kind, text)| Snippet { page: page.into(), kind, text }).collect())
}

/// Each snippet's kind and text.
fn parse(markdown: &str) -> Vec<(String, String)> {
    let begins = |starts: &[&str], text: &str| starts.iter().any(|start| text.starts_with(start));
    let mut found = Vec::new();
    for (index, part) in markdown.split("```").enumerate() {
        let is_fenced = index % 2 == 1;
        let (kind, body) =
            if is_fenced { part.split_once('\n').unwrap_or_default() } else { ("inline", part) };
        let lines = body.lines().map(|line| line.split(" # ").next().unwrap_or_default().trim());
        let texts: Vec<_> = match kind {
            "inline" => body
                .split('`')
                .skip(1)
                .step_by(2)
                .filter(|span| begins(&INLINE, &span.replace('\n', " ")))
                .collect(),
            "sh" => lines.filter(|line| !line.is_empty()).collect(),
            "text" | "" => lines.filter(|line| begins(&IN_TEXT, line)).collect(),
            _ => lines.take(1).collect(),
        };
        found.extend(texts.into_iter().map(|text| (kind.to_owned(), text.replace('\n', " "))));
    }
    found
}

#[test]
fn commands_are_told_from_names_and_output() {
    let page = "`ccl run` is from `cargo\nbuild`.\n```sh\nmake  # all\n\nls\n```\n\
                ```text\nok\ncargo peers\n```\n```c\n// a.c\nint a;\n```\n";
    let found: Vec<_> = parse(page).iter().map(|(kind, text)| format!("{kind}: {text}")).collect();
    assert_eq!(found, ["inline: cargo build", "sh: make", "sh: ls", "text: cargo peers", "c: // a.c"]);
}
