//! Runs the examples of the README and the docs, as a reader would.

mod console;
mod page;

pub use page::{Page, all_paths, without_comment};

use crate::components::python::{NEWEST_PYTORCH, TOOLS};
use crate::{Shell, install, root, shell::without_package, suites, target_dir, wheel};
use anyhow::{Context, Result, bail, ensure};
use page::{Block, Language};
use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};
use test_support::{Process, loopback_only};

/// For one command, so that one that hangs leaves time for the other pages.
const DEADLINE: Duration = Duration::from_secs(180);

/// Runs every block of these pages, and names those that failed or are marked as skipped.
pub fn run(shell: &Shell, paths: &[String]) -> Result<()> {
    let home = target_dir().join("manual");
    install::everything(shell, &home.join("tree"), install::Profile::Debug)?;
    compile_rust(shell, &root().join("xtask/src/manual/train.rs"), &home.join("train"), "bin")?;
    let mut failed = Vec::new();
    for path in paths {
        let (page, start) = (Page::read(path)?, Instant::now());
        let reader = Reader::new(shell, &home, &page)?;
        for block in page.blocks.iter().filter(|block| block.language != Language::Text) {
            let place = format!("{path}:{}", block.line);
            if let Some(reason) = &block.skip {
                println!("{place} is skipped: {reason}");
            } else if let Err(failure) = reader.follow(block) {
                println!("{place} FAILED: {failure:#}");
                failed.push(place);
            }
        }
        println!("{path} took {:.1} s", start.elapsed().as_secs_f64());
    }
    ensure!(failed.is_empty(), "these examples failed: {}", failed.join(", "));
    Ok(())
}

/// Someone who has installed everything, and follows one page in an empty folder.
struct Reader<'a> {
    shell: &'a Shell,
    home: &'a Path,
    folder: tempfile::TempDir,
    /// The Python's programs, and the folder of our package.
    python: Option<(PathBuf, PathBuf)>,
}

impl<'a> Reader<'a> {
    fn new(shell: &'a Shell, home: &'a Path, page: &Page) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        symlink(root().join("examples"), folder.path().join("examples"))?;
        symlink(home.join("train"), folder.path().join("train"))?;
        let runs = |block: &&Block| block.skip.is_none() && block.language != Language::Text;
        let mentions = |word| page.blocks.iter().filter(runs).any(|block| block.text.contains(word));
        let environment = if mentions("torch") {
            Some(&NEWEST_PYTORCH)
        } else {
            (mentions("python") || mentions("import ")).then_some(&TOOLS)
        };
        let python = match environment {
            Some(python) => {
                Some((python.ensure()?.join("bin"), suites::python::site(shell, python)?.clone()))
            }
            None => None,
        };
        Ok(Self { shell, home, folder, python })
    }

    fn follow(&self, block: &Block) -> Result<()> {
        match block.language {
            Language::Shell if block.hosts => self.types(&at_once(&block.text), block).map(drop),
            Language::Shell => self.types(&block.text, block).map(drop),
            Language::Console => console::commands(&block.text).iter().try_for_each(|(command, shown)| {
                let printed = self.types(command, block)?;
                match console::missing(shown, &printed) {
                    Some(line) => bail!("`{command}` did not print `{line}`, but:\n{printed}"),
                    None => Ok(()),
                }
            }),
            _ => self.build_and_run(block),
        }
    }

    /// A program with a file name is left for the page's own commands.
    fn build_and_run(&self, block: &Block) -> Result<()> {
        let unnamed = format!("example{}", block.language.extension().unwrap_or_default());
        let name = block.file_name().unwrap_or(&unnamed);
        let source = self.folder.path().join(name);
        fs::write(&source, &block.text)?;
        if block.language == Language::Rust {
            let program = source.with_extension("");
            // It may be the link to our own `train`.
            _ = fs::remove_file(&program);
            compile_rust(self.shell, &source, &program, if block.compile_only { "lib" } else { "bin" })?;
        }
        let launch = format!("ccl run -n {}", block.ranks);
        let compiler = if block.language == Language::C { "cc" } else { "c++" };
        let compile = format!("{compiler} -Wall -Werror {name}");
        let script = match (block.language, block.compile_only) {
            (Language::Rust, true) => return Ok(()),
            (Language::Python, true) => format!("python -m py_compile {name}"),
            (_, true) => format!("{compile} -c"),
            _ if block.file_name().is_some() => return Ok(()),
            (Language::Rust, _) => format!("{launch} ./example"),
            (Language::Python, _) => format!("{launch} python {name}"),
            _ => format!("{compile} -lccl_rs -lccl -o example\n{launch} ./example"),
        };
        self.types(&script, block).map(drop)
    }

    /// Gives what the script printed, to either stream.
    fn types(&self, script: &str, block: &Block) -> Result<String> {
        let mut command = bash(&format!("exec 2>&1\nsource \"$0\"\n{script}"));
        command.arg(self.home.join("tree/env/vars.sh")).current_dir(&self.folder);
        command.env("HOME", self.folder.path()).env("XDG_CACHE_HOME", self.home.join("cache"));
        command.env("OCL_ICD_VENDORS", "/etc/OpenCL/vendors/pocl.icd");
        if let Some((programs, site)) = &self.python {
            wheel::activate(&mut command, programs, site)?;
        }
        if block.cuda {
            command.env("LD_LIBRARY_PATH", suites::gpu::cuda_test_driver(self.shell)?);
        }
        if block.hosts {
            command.env("CCL_ATL_SHM", "0");
        }
        let mut process = Process::start_captured(loopback_only(&mut command))?;
        let (status, printed) = (process.wait(DEADLINE), process.stdout());
        let status = status.with_context(|| format!("it did not end\n{printed}"))?;
        ensure!(status.success() != block.fails, "it ended with {status}\n{printed}");
        Ok(printed)
    }
}

/// A script that runs all lines at the same time, and fails if one does.
fn at_once(lines: &str) -> String {
    let lines = lines.lines().map(without_comment).filter(|line| !line.is_empty());
    let started: String = lines.map(|line| format!("{line} &\njobs+=($!)\n")).collect();
    started.replace("node0", "127.0.0.1") + "for job in ${jobs[@]}; do wait $job; done"
}

/// Against the library that the installed tree was made from.
fn compile_rust(shell: &Shell, source: &Path, output: &Path, crate_type: &str) -> Result<()> {
    let mut rustc = Command::new(Path::new(env!("CARGO")).with_file_name("rustc"));
    rustc.current_dir(target_dir().join("debug"));
    rustc.args(["--edition=2024", "--extern=ccl=libccl.rlib", "-Ldependency=deps", "-Dwarnings"]);
    if crate_type == "lib" {
        rustc.arg("-Adead_code");
    }
    shell.read(rustc.args(["--crate-type", crate_type, "-o"]).arg(output).arg(source)).map(drop)
}

fn bash(script: &str) -> Command {
    let mut command = Command::new("bash");
    without_package(command.args(["-e", "-o", "pipefail", "-c", script]));
    for permission in ["ALLOW_RUN_AS_ROOT", "ALLOW_RUN_AS_ROOT_CONFIRM", "MCA_rmaps_base_oversubscribe"] {
        command.env(format!("OMPI_{permission}"), "1");
    }
    command
}

/// A line that builds or installs, as a user types it in the checkout.
pub fn typed(line: &str) -> Command {
    println!("$ {line}");
    let mut command = bash(line);
    // Cargo and pip may have to fetch; a launcher must see no real interface.
    if !line.contains("cargo ") && !line.contains("pip ") {
        loopback_only(&mut command);
    }
    command
}
