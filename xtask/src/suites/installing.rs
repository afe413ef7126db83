//! The README's ways of installing, from a Git URL, with nothing built or locked beforehand.

use crate::manual::{Page, typed};
use crate::{Shell, Suite, components::python::TOOLS, root, target_dir, wheel::empty};
use anyhow::{Result, ensure};
use std::path::{Path, PathBuf};
use std::{env, fs, process::Command};

const PROGRAM: &str = "fn main() -> ccl::Result<()> {
    let (comm, mut ranks) = (ccl::init()?, [1u32]);
    comm.allreduce(&mut ranks, ccl::Op::Sum)?;
    assert_eq!(ranks, [2]);
    comm.close()
}";

/// The builds share their dependencies, and optimise nothing.
const QUICKLY: [(&str, &str); 2] = [("CARGO_INCREMENTAL", "false"), ("CARGO_PROFILE_DEV_DEBUG", "false")];
const UNOPTIMISED: &str =
    "--config profile.dev.package.ccl-core.opt-level=0 --config profile.dev.package.snow.opt-level=0";

pub const SUITE: Suite = Suite {
    name: "installing",
    about: "the command, the crate and the Python package, installed from a Git URL as the README says",
    needs: &[&TOOLS],
    minutes: 60,
    run: |shell| {
        let scratch = tempfile::tempdir()?;
        let user = User { shell, home: scratch.path(), repository: commit_working_tree(shell)? };
        user.install_for_rust()?;
        user.install_for_python()
    },
};

/// A repository whose one commit has the files as they are now. Its place is fixed, as Cargo keeps each URL.
fn commit_working_tree(shell: &Shell) -> Result<PathBuf> {
    let repository = target_dir().join("tmp/ccl-rs.git");
    empty(&repository)?;
    shell.read(Command::new("git").args(["init", "--bare"]).arg(&repository))?;
    for step in ["add --all", "-c user.name=test -c user.email=test@localhost commit --message=Test"] {
        let mut git = Command::new("git");
        shell.read(git.env("GIT_DIR", &repository).env("GIT_WORK_TREE", root()).args(step.split(' ')))?;
    }
    Ok(repository)
}

fn command(page: &str, start: &str) -> Result<String> {
    Page::read(page)?.line(start).map(str::to_owned)
}

struct User<'a> {
    shell: &'a Shell,
    /// Programs are installed into its `bin`.
    home: &'a Path,
    repository: PathBuf,
}

impl User<'_> {
    fn types(&self, line: &str, folder: &Path) -> Result<String> {
        let mut command = typed(line);
        command.current_dir(folder).envs(QUICKLY).env_remove("PYTHONPATH");
        command.env("MATURIN_PEP517_ARGS", format!("--profile dev {UNOPTIMISED}"));
        command.env("CARGO_INSTALL_ROOT", self.home).env("CARGO_TARGET_DIR", self.home.join("target"));
        self.shell.read(command.env("PATH", format!("{}/bin:{}", self.home.display(), env::var("PATH")?)))
    }

    fn reads(&self, start: &str) -> Result<String> {
        Ok(command("README.md", start)?.replace("URL", &format!("file://{}", self.repository.display())))
    }

    fn install_for_rust(&self) -> Result<()> {
        self.types(&format!("{} --debug {UNOPTIMISED}", self.reads("cargo install")?), self.home)?;
        self.types("ccl bench -e 1K --iters 10", self.home)?;

        let project = self.home.join("user");
        self.types("cargo new --vcs none user", self.home)?;
        let manifest = fs::read_to_string(project.join("Cargo.toml"))?;
        fs::write(project.join("Cargo.toml"), manifest + &self.reads("ccl-rs = ")?)?;
        fs::write(project.join("src/main.rs"), PROGRAM)?;
        self.types("cargo build", &project)?;
        self.types("ccl run -n 2 target/debug/user", self.home)?;
        // What runs next has to be the Python package's command.
        self.types("cargo uninstall ccl-rs", self.home).map(drop)
    }

    fn install_for_python(&self) -> Result<()> {
        let install = command("docs/python.md", "pip install")?;
        let expanded = install.replace('"', "").replace("$PWD", &self.repository.to_string_lossy());
        ensure!(expanded == self.reads("pip install")?, "docs/python.md and the README install differently");
        // The plug-ins' build is mostly bindgen's, which other suites have made.
        if target_dir().join("mpi").exists() {
            self.shell.run(
                Command::new("cp").arg("-a").arg(target_dir().join("mpi")).arg(self.home.join("target")),
            )?;
        }
        self.types("python3 -m venv .", self.home)?;
        self.types(&format!("{install} numpy"), &self.repository)?;
        let printed = self.types(&command("docs/python.md", "ccl run")?, root())?;
        ensure!(printed.matches("[2. 2. 2. 2.]").count() == 3, "the example printed {printed}");
        self.types(&command("docs/frameworks.md", "pip install")?, root()).map(drop)
    }
}
