//! The choice for ranks on several hosts: of the methods that the settings leave, the one with the least estimate.

use super::profile::{is_direct, profile};
use super::{Choice, Method, Problem, estimate::estimate};
use crate::algorithms::{Algorithm, HIERARCHICAL, LEADERS, ONE_SHOT};
use crate::{Collective::*, Settings};

/// Among more than a few, a socket for every peer has to pay for itself, and among very many it never does.
const FEW_PARTICIPANTS: usize = 8;
const DIRECT_HANDICAP: f64 = 1.1;
const MAX_DIRECT_PARTICIPANTS: usize = 128;

/// Above this, sharing the reducing beats saving a crossing even for two ranks, as measured over TCP.
const MAX_REDUCED_BY_ALL: usize = 1 << 20;

pub(super) fn choose(problem: Problem, settings: &Settings) -> Choice {
    let Problem { collective, bytes, topology, .. } = problem;
    let keeps_promise = |&method: &Method| {
        problem.keeps_wire(method) && (!settings.reproducible || method.is_reproducible(collective, topology))
    };
    let (forced, between) =
        (settings.forced_algorithm(collective, bytes), settings.forced_between_hosts(collective, bytes));
    let levels = match forced {
        Some(flat) if flat.is_flat() => return problem.by(Method::flat(flat)),
        Some(_) => vec![forced],
        None if Method::has_levels(collective, topology) => vec![Some(&LEADERS), Some(&HIERARCHICAL)],
        None => vec![None],
    };
    let is_free = forced.is_none() && between.is_none();
    if let Some(tuned) = settings
        .tuning
        .find(collective, problem.dtype, bytes, topology)
        .filter(|tuned| is_free && keeps_promise(tuned))
    {
        return problem.by(tuned);
    }
    let mut estimates = Vec::new();
    for around in levels {
        let participants = if around.is_some() { topology.hosts().len() } else { topology.size() };
        for flat in Method::flat_ones(collective) {
            let method =
                around.map_or(Method::flat(flat), |algorithm| Method { algorithm, between: Some(flat) });
            let handicap = match between {
                Some(between) => (between == flat).then_some(1.0),
                None => handicap(problem, flat, participants).filter(|_| keeps_promise(&method)),
            };
            if let Some(handicap) = handicap {
                let (seconds, choice) = estimate(problem, method);
                estimates.push((seconds * handicap, choice));
            }
        }
    }
    let least = estimates.into_iter().min_by(|left, right| left.0.total_cmp(&right.0));
    least.map_or_else(|| problem.by(Method::flat(&ONE_SHOT)), |(_, choice)| choice)
}

/// What a flat algorithm's estimate is multiplied by, or `None` if it is not to be the default.
fn handicap(
    Problem { collective, bytes, .. }: Problem,
    flat: &'static Algorithm,
    participants: usize,
) -> Option<f64> {
    let reduces_everything = Method::flat(flat).reduces_redundantly(collective);
    if profile(collective, flat, participants).is_none() || reduces_everything && bytes > MAX_REDUCED_BY_ALL {
        return None;
    }
    if !is_direct(flat) || participants <= FEW_PARTICIPANTS || matches!(collective, Alltoall | Alltoallv) {
        return Some(1.0);
    }
    (participants <= MAX_DIRECT_PARTICIPANTS).then_some(DIRECT_HANDICAP)
}
