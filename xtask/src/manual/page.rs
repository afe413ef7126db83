//! Reads the fenced blocks and the links of a page. CONTRIBUTING.md says what each kind of block means.

use crate::root;
use anyhow::{Context, Result, bail, ensure};
use std::{fs, path::Path};

pub struct Page {
    /// From the repository's root.
    pub path: String,
    pub blocks: Vec<Block>,
    /// All that is outside the blocks.
    pub prose: String,
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Language {
    Rust,
    C,
    Cpp,
    Python,
    Shell,
    /// Commands after `$ `, each with lines that it prints.
    Console,
    /// Nothing to run.
    Text,
}

pub struct Block {
    pub line: usize,
    pub language: Language,
    pub text: String,
    pub ranks: usize,
    pub compile_only: bool,
    pub fails: bool,
    pub cuda: bool,
    pub hosts: bool,
    /// Why it cannot run.
    pub skip: Option<String>,
}

/// The README, CONTRIBUTING.md and every page under `docs/`.
pub fn all_paths() -> Result<Vec<String>> {
    let mut paths = vec!["README.md".to_owned(), "CONTRIBUTING.md".to_owned()];
    for folder in ["docs", "docs/contributing"] {
        for entry in fs::read_dir(root().join(folder))? {
            paths.push(format!("{folder}/{}", entry?.file_name().display()));
        }
    }
    paths.retain(|path| Path::new(path).extension().is_some_and(|extension| extension == "md"));
    paths.sort();
    Ok(paths)
}

impl Page {
    pub fn read(path: &str) -> Result<Self> {
        let text = fs::read_to_string(root().join(path)).with_context(|| format!("cannot read {path}"))?;
        Self::parse(path, &text)
    }

    fn parse(path: &str, markdown: &str) -> Result<Self> {
        let mut page = Self { path: path.to_owned(), blocks: Vec::new(), prose: String::new() };
        let mut open: Option<Block> = None;
        for (line, number) in markdown.lines().zip(1..) {
            match (line.trim_start().strip_prefix("```"), &mut open) {
                (Some(_), Some(_)) => page.blocks.extend(open.take()),
                (Some(fence), None) => {
                    open = Some(Block::open(fence, number).with_context(|| format!("{path}:{number}"))?);
                }
                (None, Some(block)) => block.text.extend([line, "\n"]),
                (None, None) => page.prose.extend([line, "\n"]),
            }
        }
        ensure!(open.is_none(), "{path}: the last block is not closed");
        Ok(page)
    }

    /// The one command or line of code that begins with `start`, without its comment.
    pub fn line(&self, start: &str) -> Result<&str> {
        let in_blocks = self.blocks.iter().flat_map(|block| block.text.lines());
        let in_prose = self.prose.split('`').skip(1).step_by(2);
        let found = in_blocks.chain(in_prose).find(|line| line.starts_with(start));
        let line = found.with_context(|| format!("{} no longer has `{start}`", self.path))?;
        Ok(without_comment(line))
    }
}

pub fn without_comment(line: &str) -> &str {
    line.split_once(" # ").map_or(line, |(command, _)| command).trim()
}

impl Block {
    fn open(fence: &str, line: usize) -> Result<Self> {
        let words = shlex::split(fence).context("a quote is not closed")?;
        let (language, marks) = words.split_first().context("the block names no language")?;
        let language = match language.as_str() {
            "rust" => Language::Rust,
            "c" => Language::C,
            "cpp" => Language::Cpp,
            "python" => Language::Python,
            "sh" => Language::Shell,
            "console" => Language::Console,
            "text" | "toml" | "yaml" | "json" => Language::Text,
            other => bail!("unknown language `{other}`"),
        };
        let mut block = Self {
            line,
            language,
            text: String::new(),
            ranks: 2,
            compile_only: false,
            fails: false,
            cuda: false,
            hosts: false,
            skip: None,
        };
        for mark in marks {
            match mark.split_once('=').unwrap_or((mark, "")) {
                ("ranks", count) => block.ranks = count.parse()?,
                ("compile-only", "") => block.compile_only = true,
                ("fails", "") => block.fails = true,
                ("cuda", "") => block.cuda = true,
                ("hosts", "") => block.hosts = true,
                ("skip", reason) if !reason.is_empty() => block.skip = Some(reason.to_owned()),
                _ => bail!("unknown mark `{mark}`"),
            }
        }
        Ok(block)
    }

    /// The name in a first line such as `// sum.c`.
    pub fn file_name(&self) -> Option<&str> {
        let first = self.text.lines().next()?;
        let name = first.strip_prefix("// ").or_else(|| first.strip_prefix("# "))?;
        (name.ends_with(self.language.extension()?) && !name.contains([' ', '/'])).then_some(name)
    }
}

impl Language {
    /// Of a source file. Commands have none.
    pub fn extension(self) -> Option<&'static str> {
        match self {
            Self::Rust => Some(".rs"),
            Self::C => Some(".c"),
            Self::Cpp => Some(".cpp"),
            Self::Python => Some(".py"),
            Self::Shell | Self::Console | Self::Text => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fence_gives_the_language_and_the_marks() {
        let text = "`pip install x`\n```c ranks=3 skip=\"no GPU\"\n// a.c\n```\n```sh\nmake  # all\n```\n";
        let page = Page::parse("page", text).unwrap();
        let [source, commands] = &page.blocks[..] else { panic!() };
        assert_eq!((source.language, source.ranks, source.line), (Language::C, 3, 2));
        assert_eq!((source.file_name(), source.skip.as_deref()), (Some("a.c"), Some("no GPU")));
        assert_eq!(commands.file_name(), None);
        assert_eq!((page.line("pip").unwrap(), page.line("make").unwrap()), ("pip install x", "make"));
        for wrong in ["```\n```", "```bash\n```", "```sh skip\n```", "```sh slow\n```", "```sh\n"] {
            assert!(Page::parse("page", wrong).is_err(), "{wrong}");
        }
    }

    /// As GitHub makes them of the headings.
    fn anchors(page: &Page) -> Vec<String> {
        let headings = page.prose.lines().filter(|line| line.starts_with('#'));
        let anchor = |heading: &str| {
            let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
            words.replace(|letter: char| !letter.is_alphanumeric() && !"-_".contains(letter), "")
        };
        headings.map(anchor).collect()
    }

    #[test]
    fn every_link_leads_somewhere() {
        let mut broken = Vec::new();
        for path in all_paths().unwrap().into_iter().chain(["CHANGELOG.md".to_owned()]) {
            let page = Page::read(&path).unwrap();
            let links = page.prose.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
            for link in links.filter(|link| !link.contains("://")) {
                let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
                let mut target = root().join(&path);
                if !file.is_empty() {
                    target.set_file_name(file);
                }
                let has_anchor =
                    || anchors(&Page::read(target.to_str().unwrap()).unwrap()).iter().any(|it| it == anchor);
                if !target.exists() || !(anchor.is_empty() || has_anchor()) {
                    broken.push(format!("{path}: {link}"));
                }
            }
        }
        assert!(broken.is_empty(), "{broken:#?}");
    }

    #[test]
    fn the_pages_name_only_suites_that_exist() {
        for path in all_paths().unwrap() {
            let text = fs::read_to_string(root().join(&path)).unwrap();
            for rest in text.split("cargo xtask test ").skip(1) {
                let names = rest.split(['`', '#', '\n']).next().unwrap().split_whitespace();
                for name in names.filter(|&name| name != "NAME") {
                    let exists = crate::suites::ALL.iter().any(|suite| suite.name == name);
                    assert!(exists, "{path} names the suite {name}");
                }
            }
        }
    }
}
