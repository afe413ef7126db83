use anyhow::{Context, Result};
use clap::Parser;
use std::process::ExitCode;
use xtask::{Shell, components, install, kernels, shell, suites};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Run the given suites, or all of them
    Test { suites: Vec<String> },
    /// Run the examples of the given pages, such as docs/c.md
    Manual {
        #[arg(required = true)]
        pages: Vec<String>,
    },
    /// Install the given components and print their folders
    Setup {
        #[arg(required = true)]
        components: Vec<String>,
    },
    /// Build the libraries, headers and command into a tree that can be moved
    Install {
        #[arg(long, value_name = "DIR")]
        prefix: std::path::PathBuf,
        #[command(flatten)]
        build: Build,
    },
    /// Compile the device kernel to the committed SPIR-V and PTX
    Kernels,
    /// Build a plug-in for each ABI among the MPIs that are installed, and print their paths
    MpiPlugins {
        /// The folder of the program or library that holds ccl-rs
        folder: std::path::PathBuf,
    },
    /// Build libnccl.so.2 alone, and print its path
    Nccl {
        /// The folder in which ccl-rs/libnccl.so.2 is made
        folder: std::path::PathBuf,
        #[command(flatten)]
        build: Build,
    },
    /// Build the Python wheel, and print its path
    Wheel {
        #[command(flatten)]
        build: Build,
    },
    /// Run a script of benches/pytorch on the wheel and the newest PyTorch
    BenchPytorch {
        #[command(flatten)]
        build: Build,
        /// all_reduce, inference, overhead, steps or wire
        script: String,
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// List the suites and the components
    List,
}

#[derive(clap::Args)]
struct Build {
    /// Build without optimisation, which is quicker
    #[arg(long)]
    debug: bool,
}

impl Build {
    fn profile(&self) -> install::Profile {
        if self.debug { install::Profile::Debug } else { install::Profile::Release }
    }
}

fn main() -> Result<ExitCode> {
    shell::stop_on_interrupt()?;
    match Task::parse() {
        Task::Test { suites: names } => {
            let chosen = choose(suites::ALL, |suite| suite.name, &names)?;
            return Ok(xtask::run_suites(&chosen));
        }
        Task::Manual { pages } => xtask::manual::run(&Shell::new(40), &pages)?,
        Task::Setup { components: names } => {
            for component in choose(components::ALL, |component| component.name, &names)? {
                println!("{}", component.ensure()?.display());
            }
        }
        Task::Install { prefix, build } => {
            install::everything(&Shell::new(120), &prefix, build.profile())?;
            println!("installed; to use it: source {}", prefix.join("env/vars.sh").display());
        }
        Task::Kernels => {
            components::kernel_compilers::COMPONENT.ensure()?;
            kernels::compile(&Shell::new(10), &kernels::committed())?;
        }
        Task::MpiPlugins { folder } => {
            let plugins = xtask::mpi_plugins::build(&Shell::new(30), &folder)?;
            anyhow::ensure!(
                !plugins.is_empty(),
                "no mpi.h was found: put an MPI's mpicc in PATH or in MPICC"
            );
            plugins.iter().for_each(|plugin| println!("{}", plugin.display()));
        }
        Task::Nccl { folder, build } => {
            println!("{}", xtask::nccl::build(&Shell::new(60), &folder, build.profile(), None)?.display());
        }
        Task::Wheel { build } => {
            let wheel = xtask::wheel::build(&Shell::new(45), build.profile(), xtask::wheel::PYTORCHES)?;
            println!("{}", wheel.display());
        }
        Task::BenchPytorch { build, script, arguments } => {
            xtask::wheel::benchmark(&Shell::new(60), build.profile(), &script, &arguments)?;
        }
        Task::List => {
            println!("suites:");
            suites::ALL.iter().for_each(|suite| println!("  {:<20} {}", suite.name, suite.about));
            println!("components:");
            components::ALL.iter().for_each(|part| println!("  {:<20} {}", part.name, part.about));
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The entries with the given names; all of them if there is no name.
fn choose<'a, T>(all: &[&'a T], name_of: fn(&T) -> &str, names: &[String]) -> Result<Vec<&'a T>> {
    if names.is_empty() {
        return Ok(all.to_vec());
    }
    let find = |name: &String| {
        let found = all.iter().copied().find(|entry| name_of(entry) == name);
        found.with_context(|| format!("there is no {name}: see `cargo xtask list`"))
    };
    names.iter().map(find).collect()
}
