//! Flags that several subcommands have.

use super::{Outcome, run};
use crate::Result;
use ccl_core::{Settings, error, settings::parse};
use std::{ffi::OsString, ops::RangeInclusive, time::Duration};

/// For a subcommand that joins a launcher's job, or else starts its own ranks.
#[derive(clap::Args)]
pub struct Ranks {
    /// How many ranks to start on this host [default: 2; under a launcher, its job]
    #[arg(short = 'n', long, aliases = run::RANKS_ALIASES, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=run::MAX_RANKS))]
    ranks: Option<u32>,
    /// What [`start_ranks`] adds to the command line
    #[arg(long, hide = true)]
    as_rank: bool,
}

impl Ranks {
    /// `None` if this process is a rank already. `advice` is for a user who gave `-n` under a launcher.
    pub fn to_start(&self, advice: Option<&str>) -> Outcome<Option<usize>> {
        match ccl_transport::bootstrap::launcher(Settings::global()?) {
            // A variable that merely looks like a launcher's does not outweigh the flag.
            Some(ccl_transport::bootstrap::Launcher::Unknown) if self.ranks.is_some() => {
                Ok(self.ranks.map(|it| it as usize))
            }
            Some(launcher) if self.ranks.is_some() && !self.as_rank => {
                let advice = advice.map_or(String::new(), |advice| format!("; {advice}"));
                Err(format!("-n is the number of ranks to start, but {launcher} has started them{advice}")
                    .into())
            }
            Some(_) => Ok(None),
            None => Ok(Some(self.ranks.unwrap_or(2) as usize)),
        }
    }
}

/// `command_line` starts this very subcommand again.
pub fn start_ranks(ranks: usize, command_line: &[OsString]) -> Outcome {
    run::run(run::Args::new(ranks, [command_line, &["--as-rank".into()]].concat()))
}

/// From `-b` to `-e`, where the default of either yields to the other.
pub fn sizes(first: Option<usize>, last: Option<usize>, usual_last: usize) -> Result<RangeInclusive<usize>> {
    let last = last.unwrap_or(usual_last.max(first.unwrap_or(0)));
    let first = first.unwrap_or(last.min(8));
    if first > last {
        return Err(error!(InvalidArgument, "the first size (-b {first}) is above the last (-e {last})"));
    }
    Ok(first..=last)
}

pub fn size(text: &str) -> Result<usize, String> {
    parse::bytes(text).map_err(|allowed| format!("it takes {allowed}"))
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    parse::duration(text).ok().flatten().ok_or("it takes seconds, or a time such as 500ms or 5m, more than 0")
}
