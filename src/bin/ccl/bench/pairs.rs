//! `--pairs`: every two ranks by themselves, to find what holds a cluster back.

use super::{
    Bench, Outcome,
    case::Case,
    timing::{self, Row},
};
use crate::Communicator;
use std::collections::BTreeMap;

/// A pair is slow if it takes this many times as long as the quicker pairs on the same transport.
const SLOW: f64 = 2.0;

type Pair = [usize; 2];

pub(super) fn measure(comm: &Communicator, case: &Case, bench: &mut Bench) -> Outcome<Vec<Row>> {
    let (rank, rounds) = (comm.rank(), rounds(comm.size()));
    let iterations = bench.iterations(case, rounds);
    let Bench { memory, report, .. } = bench;
    let mut mine = Vec::new();
    for round in 0..rounds {
        let other = partner(rank, round, comm.size());
        if let Some((two, other)) = comm.split(other.map(|other| other.min(rank) as u64), 0)?.zip(other) {
            let row = timing::measure(&two, case, memory.as_mut(), iterations)?;
            mine.extend((rank < other).then_some(([rank, other], row)));
            two.close()?;
        }
    }
    let rows = share(comm, &mine)?;

    let slow = slow_pairs(
        &rows
            .iter()
            .map(|(&pair, row)| (pair, row.transport.as_str(), row.apart.time_us))
            .collect::<Vec<_>>(),
    );
    report.title(case, &comm.member.transports(), memory.name())?;
    for (index, (&pair, row)) in rows.iter().enumerate() {
        report.pair(case, row, pair, slow[&pair], index == 0)?;
    }
    for finding in findings(&slow, &report.hosts) {
        report.comment(format_args!("{finding}"))?;
    }
    Ok(rows.into_values().collect())
}

fn rounds(size: usize) -> usize {
    size.next_multiple_of(2) - 1
}

/// A round-robin tournament by the circle method, so that all pairs of n ranks take about n rounds.
fn partner(rank: usize, round: usize, size: usize) -> Option<usize> {
    let pivot = rounds(size);
    let other = match rank {
        _ if rank == pivot => round,
        _ if rank == round => pivot,
        _ => (2 * round + pivot - rank) % pivot,
    };
    (other < size).then_some(other)
}

/// Gives every rank the rows of all, so that all come to one verdict.
fn share(comm: &Communicator, mine: &[(Pair, Row)]) -> Outcome<BTreeMap<Pair, Row>> {
    let (text, mut lengths) = (serde_json::to_vec(mine)?, vec![0; comm.size()]);
    comm.allgather_into(&[text.len() as u64], &mut lengths)?;
    let lengths: Vec<_> = lengths.into_iter().map(|length| length as usize).collect();
    let mut all = vec![0; lengths.iter().sum()];
    comm.allgatherv_into(&text, &mut all, &lengths)?;
    let lists = serde_json::Deserializer::from_slice(&all).into_iter::<Vec<(Pair, Row)>>();
    Ok(lists.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
}

/// Compares with the lower quartile: among three hosts, one slow host is in most of the pairs.
fn slow_pairs(times: &[(Pair, &str, f64)]) -> BTreeMap<Pair, bool> {
    let mut by_transport = BTreeMap::<_, Vec<_>>::new();
    times.iter().for_each(|&(_, transport, time)| by_transport.entry(transport).or_default().push(time));
    by_transport.values_mut().for_each(|times| times.sort_by(f64::total_cmp));
    let usual = |transport| by_transport[transport][(by_transport[transport].len() - 1) / 4];
    times.iter().map(|&(pair, transport, time)| (pair, time > SLOW * usual(transport))).collect()
}

/// The pairs of one host or rank with other hosts or ranks.
#[derive(Default)]
struct Tally {
    slow_pairs: Vec<Pair>,
    /// The other end of each of those.
    slow_with: Vec<String>,
    all: usize,
}

/// Blames a host, else a rank, if most of its pairs with others are slow; what remains is blamed on links.
fn findings(slow: &BTreeMap<Pair, bool>, hosts: &[String]) -> Vec<String> {
    let (mut unexplained, mut findings) = (slow.clone(), Vec::new());
    let host = |rank: usize| format!("host {}", hosts[rank]);
    let rank = |rank: usize| format!("rank {rank} on {}", hosts[rank]);
    for end in [&host as &dyn Fn(usize) -> String, &rank] {
        let mut tallies = BTreeMap::<String, Tally>::new();
        for (&pair, &is_slow) in &unexplained {
            let [first, second] = pair.map(end);
            for (one, other) in [(&first, &second), (&second, &first)].into_iter().filter(|_| first != second)
            {
                let Tally { slow_pairs, slow_with, all } = tallies.entry(one.clone()).or_default();
                slow_pairs.extend(is_slow.then_some(pair));
                slow_with.extend(is_slow.then(|| other.clone()));
                *all += 1;
            }
        }
        for (name, Tally { slow_pairs, slow_with, all }) in tallies {
            // With one other end alone, either end may be at fault.
            if 3 * slow_pairs.len() > 2 * all && slow_with.iter().any(|other| *other != slow_with[0]) {
                findings.push(format!("slow: {name}, in {} of its {all} pairs", slow_pairs.len()));
                slow_pairs.iter().for_each(|pair| _ = unexplained.remove(pair));
            }
        }
    }
    let links = unexplained.iter().filter(|(_, is_slow)| **is_slow).map(|(pair, _)| pair.map(rank));
    findings.extend(links.map(|[one, other]| format!("slow: the link between {one} and {other}")));
    if findings.is_empty() {
        findings.push("no pair stands out as slow".to_owned());
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pair_meets_once() {
        for size in 2..12 {
            for rank in 0..size {
                let meetings =
                    (0..rounds(size)).filter_map(|round| Some((partner(rank, round, size)?, round)));
                assert!(meetings.clone().all(|(other, round)| partner(other, round, size) == Some(rank)));
                let mut others: Vec<_> = meetings.map(|(other, _)| other).collect();
                others.sort();
                assert_eq!(others, (0..size).filter(|&other| other != rank).collect::<Vec<_>>());
            }
        }
    }

    /// Four hosts of two ranks, where shared memory is ten times as quick as the network.
    fn blamed(is_slow: impl Fn(Pair) -> bool) -> Vec<String> {
        let pairs = (0..8).flat_map(|low| (low + 1..8).map(move |high| [low, high]));
        let time = |pair: Pair| match pair[0] / 2 == pair[1] / 2 {
            true => (pair, "shm", 10.0),
            false => (pair, "tcp", if is_slow(pair) { 500.0 } else { 100.0 }),
        };
        let hosts = ["a", "a", "b", "b", "c", "c", "d", "d"].map(String::from);
        findings(&slow_pairs(&pairs.map(time).collect::<Vec<_>>()), &hosts)
    }

    #[test]
    fn the_smallest_cause_that_explains_the_slow_pairs_is_named() {
        assert_eq!(blamed(|_| false), ["no pair stands out as slow"]);
        assert_eq!(
            blamed(|pair| pair.iter().any(|rank| rank / 2 == 1)),
            ["slow: host b, in 12 of its 12 pairs"]
        );
        assert_eq!(blamed(|pair| pair.contains(&5)), ["slow: rank 5 on c, in 6 of its 7 pairs"]);
        assert_eq!(blamed(|pair| pair == [0, 7]), ["slow: the link between rank 0 on a and rank 7 on d"]);
    }
}
