//! `CCL_ALLREDUCE` and its siblings, in oneCCL's syntax: `name`, or `name:lo-hi;name:lo-hi`.

use super::parse::{self, Parsed};
use crate::Collective;
use crate::algorithms::{self, Algorithm, Method};
use std::ops::RangeInclusive;

/// oneCCL's names and our nearest. Its `direct` and `topo` leave the choice to the layer below, as `auto` does.
const ALIASES: [(&str, &str); 11] = [
    ("direct", "auto"),
    ("topo", "auto"),
    ("2d", "hierarchical"),
    ("nreduce", "two_shot"),
    ("ring_rma", "ring"),
    ("naive", "one_shot"),
    ("flat", "one_shot"),
    ("scatter", "one_shot"),
    ("multi_bcast", "one_shot"),
    ("tree", "binomial"),
    ("recursive_halving", "rabenseifner"),
];

/// Algorithms forced for ranges of sizes. Where ranges overlap, the later one holds.
#[derive(Clone, Debug, Default)]
pub struct Rules(Vec<(Option<&'static Algorithm>, RangeInclusive<usize>)>);

impl Rules {
    pub fn parse(collective: Collective, text: &str) -> Parsed<Self> {
        Self::among(&algorithms::serving(collective).collect::<Vec<_>>(), text)
    }

    /// For the phase between hosts, which has no hosts within it.
    pub fn parse_flat(collective: Collective, text: &str) -> Parsed<Self> {
        Self::among(&Method::flat_ones(collective).collect::<Vec<_>>(), text)
    }

    fn among(known: &[&'static Algorithm], text: &str) -> Parsed<Self> {
        let rules = text.split(';').filter(|rule| !rule.trim().is_empty()).map(|rule| {
            let (name, sizes) = rule.split_once(':').unwrap_or((rule, "0-max"));
            Some((named(known, name)?, byte_range(sizes)?))
        });
        let mut rules: Vec<_> = rules.collect::<Option<_>>().ok_or_else(|| {
            let names: Vec<_> = known.iter().map(|algorithm| algorithm.name).collect();
            format!("auto, {}, or a list such as {}:0-64K;auto:65537-max", names.join(", "), names[0])
        })?;
        // So that `auto` equals no setting when ranks compare theirs.
        rules.drain(..rules.iter().take_while(|rule| rule.0.is_none()).count());
        Ok(Self(rules))
    }

    pub fn algorithms(&self) -> impl Iterator<Item = &'static Algorithm> {
        self.0.iter().filter_map(|rule| rule.0)
    }

    pub fn forced(&self, bytes: usize) -> Option<&'static Algorithm> {
        self.0.iter().rev().find(|rule| rule.1.contains(&bytes))?.0
    }
}

/// `Some(None)` stands for `auto`.
pub(super) fn named(known: &[&'static Algorithm], name: &str) -> Option<Option<&'static Algorithm>> {
    let name = name.trim().to_lowercase().replace(['-', ' '], "_");
    let is_2d = name == "2d";
    match ALIASES.iter().find(|alias| alias.0 == name).map_or(name.as_str(), |alias| alias.1) {
        "auto" => Some(None),
        name => match known.iter().find(|algorithm| algorithm.name == name) {
            // Between hosts, oneCCL's `2d` has no two levels to work with.
            None if is_2d => Some(None),
            found => found.copied().map(Some),
        },
    }
}

pub(super) fn byte_range(text: &str) -> Option<RangeInclusive<usize>> {
    let size = |text: &str| {
        if text.trim().eq_ignore_ascii_case("max") { Some(usize::MAX) } else { parse::bytes(text).ok() }
    };
    let (low, high) = text.split_once('-')?;
    Some(size(low)?..=size(high)?).filter(|range| !range.is_empty())
}
