//! The file that `ccl tune` writes and `CCL_TUNING_FILE` names. docs/algorithms.md has its format.

use super::parse::{self, Parsed};
use super::rules::{byte_range, named};
use crate::algorithms::{Method, serving};
use crate::{Collective, DataType, Topology};
use std::{collections::BTreeSet, fmt, fs::File, io::Read, ops::RangeInclusive};

const MAGIC: &str = "ccl-tuning";
/// Version 2 has rules for one type.
const VERSIONS: [&str; 2] = ["1", "2"];
const MAX_FILE: usize = 1 << 20;

/// One line: the method for some sizes of one collective, on communicators of one shape.
#[derive(Clone, Debug, PartialEq)]
pub struct TuningRule {
    pub collective: Collective,
    /// `None` for every type.
    pub dtype: Option<DataType>,
    pub hosts: usize,
    pub ranks: usize,
    pub bytes: RangeInclusive<usize>,
    pub method: Method,
}

/// A rule for the call's type goes before one for every type. Otherwise, where rules overlap, the later one holds.
#[derive(Clone, Default, PartialEq)]
pub struct Tuning(Vec<TuningRule>);

impl Tuning {
    /// A file's first line, with the oldest version that can hold its rules.
    pub fn heading(has_types: bool) -> String {
        format!("{MAGIC} {}", VERSIONS[usize::from(has_types)])
    }

    /// An empty path stands for no file.
    pub fn load(path: &str) -> Parsed<Self> {
        if path.is_empty() {
            return Ok(Self::default());
        }
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MAX_FILE as u64 + 1).read_to_end(&mut bytes));
        let tuning = match read {
            Err(cause) => Err(format!("this cannot be read: {cause}")),
            Ok(length) if length > MAX_FILE => Err("this is larger than 1 MiB".to_owned()),
            Ok(_) => Self::parse(&String::from_utf8_lossy(&bytes)),
        };
        tuning.map_err(|fault| format!("a file from `ccl tune`, but {fault}"))
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        let (mut rules, mut has_heading) = (Vec::new(), false);
        for (line, number) in text.split('\n').flat_map(|line| line.trim_end().split('\r')).zip(1..) {
            let line = line.trim_start_matches('\u{feff}').split('#').next().unwrap_or("").to_lowercase();
            let words: Vec<_> = line.split_whitespace().collect();
            match words[..] {
                [] => {}
                // Files that were joined have several.
                [MAGIC, version] if VERSIONS.contains(&version) => has_heading = true,
                [MAGIC, other] => {
                    return Err(format!(
                        "this has version {other}, and this library reads {}",
                        VERSIONS.join(" and ")
                    ));
                }
                _ if !has_heading => break,
                _ => rules
                    .push(TuningRule::parse(&words).map_err(|fault| format!("in line {number}, {fault}"))?),
            }
        }
        has_heading
            .then_some(Self(rules))
            .ok_or_else(|| format!("this does not begin with `{}`", Self::heading(false)))
    }

    /// Says so if no rule is for these numbers of ranks and hosts, and which there are.
    pub(super) fn lacks_shape(&self, topology: &Topology) -> Option<String> {
        let shapes: BTreeSet<_> = self.0.iter().map(|rule| (rule.ranks, rule.hosts)).collect();
        let shape = (topology.size(), topology.hosts().len());
        if shapes.contains(&shape) {
            return None;
        }
        let describe = |&(ranks, hosts): &(usize, usize)| {
            format!("{ranks} ranks on {hosts} host{}", if hosts == 1 { "" } else { "s" })
        };
        let others: Vec<_> = shapes.iter().map(describe).collect();
        let others =
            if others.is_empty() { String::new() } else { format!(", only for {}", others.join(" and ")) };
        Some(format!("has no rule for {}{others}", describe(&shape)))
    }

    pub(crate) fn find(
        &self,
        collective: Collective,
        dtype: Option<DataType>,
        bytes: usize,
        topology: &Topology,
    ) -> Option<Method> {
        let shape = (collective, topology.hosts().len(), topology.size());
        let fits = |rule: &&TuningRule| {
            (rule.collective, rule.hosts, rule.ranks) == shape && rule.bytes.contains(&bytes)
        };
        let last_for = |dtype| self.0.iter().rev().filter(fits).find(|rule| rule.dtype == dtype);
        last_for(dtype).or_else(|| last_for(None)).map(|rule| rule.method)
    }
}

impl TuningRule {
    /// A comment that names the columns.
    pub const COLUMNS: &str = "# collective          hosts ranks  bytes                  algorithm";

    /// `allreduce`, or `allreduce:bf16`.
    pub fn subject(&self) -> String {
        self.dtype.map_or(self.collective.to_string(), |dtype| format!("{}:{dtype}", self.collective))
    }

    fn parse(words: &[&str]) -> Result<Self, String> {
        let [collective, hosts, ranks, bytes @ .., method] = words else {
            return Err(
                "a rule needs a collective, hosts, ranks, a range of bytes and an algorithm".to_owned()
            );
        };
        let (collective, dtype) = match collective.split_once(':') {
            Some((collective, dtype)) => (collective, Some(dtype)),
            None => (*collective, None),
        };
        let collective: Collective = collective.parse().map_err(|error| format!("{error}"))?;
        let dtype = dtype.map(str::parse::<DataType>).transpose().map_err(|error| format!("{error}"))?;
        if dtype.is_some() && !collective.reduces() {
            return Err(format!("{collective} only moves bytes, so its rules have no type"));
        }
        let ranks = parse::number(ranks, 1..=u32::MAX as usize)
            .map_err(|allowed| format!("ranks takes {allowed}"))?;
        let hosts = parse::number(hosts, 1..=ranks).map_err(|allowed| format!("hosts takes {allowed}"))?;
        let bytes = byte_range(&bytes.join(" ")).ok_or("bytes takes a range such as 0-64K or 65537-max")?;

        let known: Vec<_> = serving(collective).collect();
        let find = |name| {
            named(&known, name).flatten().ok_or_else(|| format!("{collective} has no algorithm {name}"))
        };
        let method = match method.split_once('/') {
            Some((around, between)) => Method { algorithm: find(around)?, between: Some(find(between)?) },
            None => Method::flat(find(method)?),
        };
        if method.algorithm.is_flat() != method.between.is_none() || !method.carrier().is_flat() {
            return Err(format!("{method} is neither a flat algorithm nor one such as hierarchical/ring"));
        }
        if hosts == 1 && collective.reduces() && !method.algorithm.in_rank_order {
            return Err(format!("{method} would change the bits of {collective} on one host"));
        }
        Ok(Self { collective, dtype, hosts, ranks, bytes, method })
    }
}

impl fmt::Display for TuningRule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { hosts, ranks, bytes, method, .. } = self;
        let last = if *bytes.end() == usize::MAX { "max".to_owned() } else { bytes.end().to_string() };
        write!(
            f,
            "{:<21} {hosts:>5} {ranks:>5}  {:<22} {method}",
            self.subject(),
            format!("{}-{last}", bytes.start())
        )
    }
}

/// Ranks compare this at start-up, so it is short, and the same in every build.
impl fmt::Debug for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let text: String = self.0.iter().map(TuningRule::to_string).collect();
        let fnv = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        write!(
            f,
            "{} rules with the checksum {:016x}",
            self.0.len(),
            text.bytes().fold(0xcbf2_9ce4_8422_2325, fnv)
        )
    }
}
