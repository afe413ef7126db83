use crate::components::python::{NEWEST_PYTORCH, OLDEST_PYTORCH, TOOLS, TORCHFT};
use crate::components::{fabrics::DEBIAN_MPI, pocl};
use crate::{Component, Shell, Suite, install, root, target_dir, wheel};
use anyhow::Result;
use std::{path::PathBuf, process::Command, sync::OnceLock};
use test_support::loopback_only;

pub const PACKAGE: Suite = Suite {
    name: "python",
    about: "the wheel, on NumPy, DLPack and pyopencl arrays and under mpi4py, without PyTorch",
    needs: &[&TOOLS, &DEBIAN_MPI, &pocl::COMPONENT],
    minutes: 40,
    run: |shell| shell.run(&mut pytest(shell, &TOOLS, "arrays")?),
};

pub const OLDEST: Suite = Suite {
    name: "pytorch-oldest",
    about: "the PyTorch backend on the oldest version, with PyTorch's own distributed tests",
    needs: &[&TOOLS, &DEBIAN_MPI, &OLDEST_PYTORCH, &NEWEST_PYTORCH],
    minutes: 40,
    run: |shell| shell.run(pytest(shell, &OLDEST_PYTORCH, "pytorch")?.arg("python/tests/upstream")),
};

pub const NEWEST: Suite = Suite {
    name: "pytorch-newest",
    about: "the PyTorch backend on the newest version",
    needs: &[&TOOLS, &DEBIAN_MPI, &OLDEST_PYTORCH, &NEWEST_PYTORCH],
    minutes: 40,
    run: |shell| shell.run(&mut pytest(shell, &NEWEST_PYTORCH, "pytorch")?),
};

pub const FRAMEWORKS: Suite = Suite {
    name: "frameworks",
    about: "Accelerate, Transformers and DeepSpeed in Gloo's place, DeepSpeed's oneCCL extension, and torchft",
    needs: &[&TOOLS, &DEBIAN_MPI, &OLDEST_PYTORCH, &NEWEST_PYTORCH, &TORCHFT],
    minutes: 40,
    run: frameworks,
};

fn frameworks(shell: &Shell) -> Result<()> {
    let [prefix, bindings, extensions] =
        ["prefix", "bindings", "extensions"].map(|name| target_dir().join("python").join(name));
    install::everything(shell, &prefix, install::Profile::Debug)?;
    wheel::install(shell, &root().join("python/oneccl-bindings"), &bindings)?;
    let mut command = wheel::activated("bash", &NEWEST_PYTORCH, site(shell, &NEWEST_PYTORCH)?)?;
    command.args(["-ec", r#"source "$0"/env/vars.sh; python -m pytest --quiet python/tests/frameworks"#]);
    command.arg(prefix).env("TEST_BINDINGS", bindings).env("TORCH_EXTENSIONS_DIR", extensions);
    shell.run(loopback_only(&mut command))
}

/// The folder into which this run has installed a debug wheel for that Python. One for PyTorch is as a release's.
pub fn site(shell: &Shell, python: &Component) -> Result<&'static PathBuf> {
    static SITES: [OnceLock<PathBuf>; 2] = [OnceLock::new(), OnceLock::new()];
    let (known, name, pytorches) = match python.name == TOOLS.name {
        true => (&SITES[0], "python/site", &[][..]),
        false => (&SITES[1], "python/pytorch-site", wheel::PYTORCHES),
    };
    if let Some(site) = known.get() {
        return Ok(site);
    }
    let site = target_dir().join(name);
    wheel::install(shell, &wheel::build(shell, install::Profile::Debug, pytorches)?, &site)?;
    Ok(known.get_or_init(|| site))
}

fn pytest(shell: &Shell, python: &Component, tests: &str) -> Result<Command> {
    let mut command = wheel::activated("python", python, site(shell, python)?)?;
    command.args(["-m", "pytest", "--quiet", &format!("python/tests/{tests}")]);
    loopback_only(&mut command);
    Ok(command)
}
