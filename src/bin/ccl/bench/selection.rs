//! `--collective` and `--algorithm`: which tables a run has.

use super::case::Operation;
use crate::{Options, Result, raw::Collective};
use ccl_core::selection::Method;
use ccl_core::settings::Rules;
use ccl_core::{Topology, error};

/// One collective, by one algorithm.
pub struct Table {
    pub operation: Operation,
    /// `None` leaves the choice to the library.
    pub algorithm: Option<String>,
}

fn is_all(name: &str) -> bool {
    name.trim().eq_ignore_ascii_case("all")
}

/// One word of `--collective`.
pub fn operations(name: &str) -> Result<Vec<Operation>> {
    if is_all(name) { Ok(Operation::all()) } else { Ok(vec![name.parse()?]) }
}

/// Whether `name` can be forced for `collective`. An error says what can.
fn check_algorithm(collective: Collective, name: &str) -> Result<(), String> {
    if collective.is_point_to_point() {
        return Err("sendrecv has no algorithms".into());
    }
    let parsed = match name.split_once('/') {
        Some((around, between)) => {
            Rules::parse(collective, around).and(Rules::parse_flat(collective, between))
        }
        None => Rules::parse(collective, name),
    };
    parsed.map(drop).map_err(|allowed| format!("{collective} takes all, {allowed}"))
}

/// Refuses an algorithm that none of the collectives has.
pub fn check(operations: &[Operation], algorithms: &[String]) -> Result<()> {
    for name in algorithms.iter().filter(|name| !is_all(name)) {
        let checks = operations.iter().map(|operation| check_algorithm(operation.collective(), name));
        if let Some(Err(allowed)) = checks.reduce(|first, next| next.or(first)) {
            return Err(error!(InvalidArgument, "--algorithm {name} is not known: {allowed}"));
        }
    }
    Ok(())
}

/// Each collective with each of the algorithms that it has.
pub fn tables(operations: &[Operation], algorithms: &[String], topology: &Topology) -> Vec<Table> {
    let mut tables = Vec::new();
    for &operation in operations {
        let collective = operation.collective();
        let mut forced = Vec::new();
        for name in algorithms {
            if is_all(name) && !collective.is_point_to_point() {
                forced.extend(Method::all(collective, topology).iter().map(Method::to_string));
            } else if check_algorithm(collective, name).is_ok() {
                forced.push(name.clone());
            }
        }
        if forced.is_empty() && algorithms.iter().all(|name| is_all(name)) {
            tables.push(Table { operation, algorithm: None });
        }
        tables.extend(forced.into_iter().map(|name| Table { operation, algorithm: Some(name) }));
    }
    tables
}

impl Table {
    /// The variables that force the algorithm, so that it runs just as it would in a user's job.
    pub fn options(&self) -> Option<Options> {
        let name = self.algorithm.as_deref()?;
        let variable = format!("CCL_{}", self.operation.name().to_uppercase());
        Some(match name.split_once('/') {
            Some((around, between)) => {
                Options::new().set(&variable, around).set(&(variable + "_SCALEOUT"), between)
            }
            None => Options::new().set(&variable, name),
        })
    }
}
