//! The `CCL_*` variables. The environment is read once, at the first use, and never written.

pub mod parse;
mod rules;
mod table;
mod tuning;

pub use rules::Rules;
pub use table::{DevicePath, Multirail, Network, OnDeviceError, Settings};
pub use tuning::{Tuning, TuningRule};

use crate::{Collective::*, Result, Topology, Wire, algorithms::Method, error, warnings};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, sync::Arc, sync::OnceLock};

/// One variable, as `ccl info` and the settings reference show it.
#[derive(Clone, Copy, Debug)]
pub struct Variable {
    pub name: &'static str,
    pub default: &'static str,
    pub meaning: &'static str,
}

/// A setting as ranks compare it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shared {
    /// For messages.
    pub text: String,
    /// The same for all spellings of one value.
    pub meaning: String,
}

/// A copy of the process's variables, with values trimmed and empty ones left out.
#[derive(Clone, Default)]
pub struct Environment(BTreeMap<String, String>);

impl Environment {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn set(&mut self, name: &str, value: &str) {
        match value.trim() {
            "" => self.0.remove(name),
            value => self.0.insert(name.to_owned(), value.to_owned()),
        };
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub fn read<T>(
        &self,
        name: &str,
        default: &str,
        parse: impl FnOnce(&str) -> parse::Parsed<T>,
    ) -> Result<T> {
        let value = self.get(name).unwrap_or(default);
        parse(value).map_err(|allowed| error!(Setting, "{name}={value} is not allowed: it takes {allowed}"))
    }
}

impl<N: AsRef<str>, V: AsRef<str>> FromIterator<(N, V)> for Environment {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        let mut environment = Self::default();
        pairs.into_iter().for_each(|(name, value)| environment.set(name.as_ref(), value.as_ref()));
        environment
    }
}

impl Settings {
    /// The settings of this process.
    pub fn global() -> Result<&'static Arc<Self>> {
        Self::global_with(|_| ())
    }

    /// As [`global`](Self::global). If this is the first use, `edit` changes our copy of the environment.
    pub fn global_with(edit: fn(&mut Environment)) -> Result<&'static Arc<Self>> {
        static GLOBAL: OnceLock<Result<Arc<Settings>>> = OnceLock::new();
        let read = || {
            let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
            let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
            let mut environment = variables.collect();
            edit(&mut environment);
            Self::new(environment).map(Arc::new)
        };
        GLOBAL.get_or_init(read).as_ref().map_err(Clone::clone)
    }

    /// Warns of variables that are ignored, or that undo each other.
    pub fn warn(&self) {
        self.unknown_names().chain(self.irreproducible()).for_each(warnings::warn_once);
    }

    /// Warns if the tuning file was measured on other jobs than this. Only a process's first job with that file
    /// counts, since a framework goes on to make groups of many shapes.
    pub fn warn_of_unused_tuning(&self, topology: &Topology) {
        let Some(path) = self.environment.get("CCL_TUNING_FILE").filter(|_| topology.size() > 1) else {
            return;
        };
        if warnings::is_new(&format!("{:?}", self.tuning))
            && let Some(fault) = self.tuning.lacks_shape(topology)
        {
            warnings::warn_once(format!(
                "CCL_TUNING_FILE={path} {fault}; run `ccl tune` in a job like this one"
            ));
        }
    }

    /// Refuses settings that rule each other out.
    fn checked(self) -> Result<Self> {
        if self.reproducible && self.wire != Wire::Exact {
            let wire = self.wire;
            return Err(error!(
                Setting,
                "CCL_WIRE={wire} is not allowed with CCL_REPRODUCIBLE=1: its rounding depends on the size of a call"
            ));
        }
        Ok(self)
    }

    /// The settings that all ranks must agree on and that differ from their defaults, by name.
    pub fn shared(&self) -> BTreeMap<String, Shared> {
        let defaults = Self::new(Environment::default()).ok();
        let changed = |(name, text): (&str, &str)| {
            let default = defaults.as_ref().and_then(|defaults| defaults.meaning_of(name));
            let meaning = self.meaning_of(name).filter(|meaning| Some(meaning) != default.as_ref())?;
            // One path may lead to different files on different hosts.
            let text =
                if name == "CCL_TUNING_FILE" { format!("{text} ({meaning})") } else { text.to_owned() };
            Some((name.to_owned(), Shared { text, meaning }))
        };
        self.environment.iter().filter(|(name, _)| table::is_shared(name)).filter_map(changed).collect()
    }

    /// A warning for each forced algorithm that takes away what `CCL_REPRODUCIBLE` asks for.
    fn irreproducible(&self) -> impl Iterator<Item = String> {
        let asked = [Allreduce, Reduce, ReduceScatter].into_iter().filter(|_| self.reproducible);
        asked.filter_map(|collective| {
            let [whole, between] = self.rules(collective)?;
            let unfixed = between.algorithms().filter(|&algorithm| !Method::has_fixed_tree(algorithm));
            let name = whole.algorithms().filter(|algorithm| algorithm.is_flat()).chain(unfixed).next()?.name;
            Some(format!(
                "{name} is forced for {collective}, and CCL_REPRODUCIBLE does not hold where it runs"
            ))
        })
    }

    /// A warning for each `CCL_*` name that means nothing here or in oneCCL.
    pub fn unknown_names(&self) -> impl Iterator<Item = String> {
        let known = Self::variables();
        self.environment.iter().filter_map(move |(name, _)| {
            let upper = name.to_uppercase();
            if !upper.starts_with("CCL_")
                || table::is_inert(name)
                || known.iter().any(|known| known.name == name)
            {
                return None;
            }
            let nearest = known.iter().min_by_key(|known| strsim::damerau_levenshtein(known.name, &upper))?;
            Some(format!("{name} is not a setting and is ignored; the nearest is {}", nearest.name))
        })
    }
}
