//! The peer benchmark. docs/performance.md gives its method.

mod contestants;
mod drivers;
mod events;
mod launch;
mod plot;
mod samples;
mod table;

use anyhow::{Result, ensure};
use clap::Parser;
use contestants::{Contestant, Library};
use events::{Collective, Event, Network};
use samples::Samples;
use std::{os::unix::process::CommandExt, path::PathBuf, process::Command};
use table::Table;

/// How often a contestant runs again to fill in sizes at which the cores lay otherwise than for the rest.
const EXTRA_TURNS: usize = 4;

#[derive(Parser)]
#[command(bin_name = "cargo peers", about)]
struct Options {
    /// [default: all that have a goal]
    #[arg(short, long, value_delimiter = ',')]
    collective: Vec<Collective>,
    /// [default: all that have a goal]
    #[arg(short = 'n', long, value_delimiter = ',', value_parser = clap::value_parser!(u8).range(2..=64))]
    ranks: Vec<u8>,
    /// Bytes of the larger buffer, as 8,64K,4M [default: those of the goal]
    #[arg(short, long, value_delimiter = ',', value_parser = events::parse_size)]
    sizes: Vec<usize>,
    #[arg(long, value_delimiter = ',', default_value = "shm")]
    network: Vec<Network>,
    /// Of ccl and ccl-rust, the first one named is compared with the peers
    #[arg(long, value_delimiter = ',', default_value = "ccl,oneccl,intel-mpi,open-mpi,mpich,limit")]
    contestants: Vec<Library>,
    /// One short turn each, up to 32 MiB; allreduce on 2 ranks unless told otherwise
    #[arg(short, long)]
    quick: bool,
    /// Turns of each contestant [default: 3]
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..))]
    turns: Option<u8>,
    /// Where the plot goes [default: target/peers/peers.svg]
    #[arg(long)]
    plot: Option<PathBuf>,
    /// Install and build, and time nothing
    #[arg(long)]
    prepare: bool,
    /// Set once everything is built and the benchmark has started itself again in its namespace
    #[arg(long, hide = true)]
    isolated: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let events = options.events()?;
    if !options.isolated {
        drivers::build(&options.contestants, &options.network)?;
        if options.prepare {
            return Ok(());
        }
        let mut again = Command::new(std::env::current_exe()?);
        let failure =
            test_support::loopback_only(again.args(std::env::args_os().skip(1)).arg("--isolated")).exec();
        return Err(anyhow::Error::new(failure).context("cannot enter a network namespace"));
    }

    let cores = launch::keep_two_cores()?;
    let mut tables = Vec::new();
    for event in &events {
        let contestants = contestants::entered(event, &options.contestants);
        let samples = hold(event, &contestants, cores, &options)?;
        for (index, &placement) in samples.placements().iter().enumerate() {
            let table = Table::new(event, &contestants, &samples, placement);
            if index == 0 || table.is_complete() {
                println!("{table}");
            }
            if index == 0 {
                tables.push(table);
            }
        }
    }
    println!("oneCCL turns its worker threads off on two cores: its speed with spare cores is not measured.");
    let path = options.plot.unwrap_or_else(|| drivers::dir().join("peers.svg"));
    plot::draw(&tables, &path)?;
    println!("plot: {}", path.display());
    Ok(())
}

impl Options {
    fn events(&self) -> Result<Vec<Event>> {
        let mut events = Vec::new();
        for &network in &self.network {
            for &collective in
                or(&self.collective, if self.quick { &[Collective::Allreduce] } else { Collective::ALL })
            {
                for &ranks in or(&self.ranks, if self.quick { &[2] } else { &[2, 4, 8] }) {
                    let mut event = Event::new(network, collective, ranks.into());
                    let asked_for = (!self.ranks.is_empty() || ranks == 2)
                        && (!self.collective.is_empty() || collective == Collective::Allreduce);
                    if !self.sizes.is_empty() {
                        event.choose_sizes(&self.sizes)?;
                    } else if self.quick {
                        event.sizes.retain(|&bytes| bytes <= 32 << 20);
                    }
                    if asked_for || !event.goals.is_empty() {
                        events.push(event);
                    }
                }
            }
        }
        ensure!(!events.is_empty(), "nothing to time");
        Ok(events)
    }
}

fn or<'a, T>(chosen: &'a [T], default: &'a [T]) -> &'a [T] {
    if chosen.is_empty() { default } else { chosen }
}

/// Gives the contestants their turns.
fn hold(event: &Event, contestants: &[Contestant], cores: [usize; 2], options: &Options) -> Result<Samples> {
    let turns = options.turns.map_or(if options.quick { 1 } else { 3 }, usize::from);
    let mut samples = Samples::default();
    for turn in 0..turns + EXTRA_TURNS {
        let placement = samples.placements().first().copied().filter(|_| turn >= turns);
        for (index, contestant) in contestants.iter().enumerate() {
            let mut sizes = event.sizes.clone();
            sizes.retain(|&bytes| {
                placement.is_none_or(|placement| samples.median(index, bytes, placement).is_none())
            });
            if !sizes.is_empty() {
                samples.add(index, &launch::turn(contestant, event, &sizes, cores, options.quick)?)?;
            }
        }
    }
    Ok(samples)
}
