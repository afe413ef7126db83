//! A launcher's variables, with errors that say which is missing or wrong.

use crate::bootstrap::wire::MAX_RANKS;
use ccl_core::{
    ErrorExt, Result, error,
    settings::{Environment, parse},
};
use std::ops::RangeInclusive;

#[derive(Clone, Copy)]
pub struct Variables<'a>(pub &'a Environment);

impl<'a> Variables<'a> {
    pub fn has(self, name: &str) -> bool {
        self.0.get(name).is_some()
    }

    pub fn require(self, names: &[&str]) -> Result<()> {
        match &names.iter().copied().filter(|name| !self.has(name)).collect::<Vec<_>>()[..] {
            [] => Ok(()),
            [name] => Err(error!(Startup, "{name} is not set")),
            names => Err(error!(Startup, "{} are not set", names.join(" and "))),
        }
    }

    pub fn text(self, name: &str) -> Result<&'a str> {
        self.require(&[name]).map(|()| self.0.get(name).unwrap_or_default())
    }

    pub fn number(self, name: &str, allowed: RangeInclusive<usize>) -> Result<usize> {
        self.require(&[name])?;
        self.0.read(name, "", |text| parse::number(text, allowed))
    }

    /// The variable's value, if that is a number.
    pub fn count(self, name: &str) -> Option<usize> {
        self.0.get(name)?.parse().ok()
    }

    pub fn rank_and_size(self, rank: &str, size: &str) -> Result<(usize, usize)> {
        let count = self.number(size, 1..=MAX_RANKS)?;
        if count == 1 && !self.has(rank) {
            return Ok((0, 1));
        }
        let rank = self.number(rank, 0..=count - 1);
        Ok((rank.map_err(|error| error.within(format_args!("{size} is {count}")))?, count))
    }
}
