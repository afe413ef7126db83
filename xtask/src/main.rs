use anyhow::{Context, Result};
use clap::Parser;
use std::process::ExitCode;
use xtask::{Shell, components, kernels, shell, suites};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Run the given suites, or all of them
    Test { suites: Vec<String> },
    /// Install the given components and print their folders
    Setup {
        #[arg(required = true)]
        components: Vec<String>,
    },
    /// Compile the device kernel to the committed SPIR-V and PTX
    Kernels,
    /// List the suites and the components
    List,
}

fn main() -> Result<ExitCode> {
    shell::stop_on_interrupt()?;
    match Task::parse() {
        Task::Test { suites: names } => {
            let chosen = choose(suites::ALL, |suite| suite.name, &names)?;
            return Ok(xtask::run_suites(&chosen));
        }
        Task::Setup { components: names } => {
            for component in choose(components::ALL, |component| component.name, &names)? {
                println!("{}", component.ensure()?.display());
            }
        }
        Task::Kernels => {
            components::kernel_compilers::COMPONENT.ensure()?;
            kernels::compile(&Shell::new(10), &kernels::committed())?;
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
