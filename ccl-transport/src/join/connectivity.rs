//! Which ranks check that they reach which, and who is left out if two hosts cannot reach each other.

use ccl_core::Topology;
use std::cmp::Reverse;

/// Up to this many ranks all monitor each other. So do up to this many hosts; of more, each monitors the next.
const MAX_FULL_MESH: usize = 8;

/// The other hosts' ranks, from the host after that of `rank` on.
fn hosts_ahead(topology: &Topology, rank: usize) -> impl Iterator<Item = &[usize]> {
    let (hosts, own) = (topology.hosts(), topology.host_of(rank));
    hosts[own + 1..].iter().chain(&hosts[..own]).map(Vec::as_slice)
}

/// The place of `rank` among the ranks of its host, and their number.
fn local_rank(topology: &Topology, rank: usize) -> (usize, usize) {
    let neighbours = topology.neighbours(rank);
    (neighbours.partition_point(|&other| other < rank), neighbours.len())
}

/// The ranks whose deaths `rank` can prove. A host's ranks share out those of each host that it monitors.
pub fn monitored(topology: &Topology, rank: usize) -> Vec<usize> {
    if topology.size() <= MAX_FULL_MESH {
        return (1..topology.size()).map(|distance| (rank + distance) % topology.size()).collect();
    }
    let (place, local_size) = local_rank(topology, rank);
    let hosts = if topology.hosts().len() <= MAX_FULL_MESH { MAX_FULL_MESH } else { 1 };
    let share =
        |host: &[usize]| host[place % host.len()..].iter().copied().step_by(local_size).collect::<Vec<_>>();
    hosts_ahead(topology, rank).take(hosts).flat_map(share).collect()
}

/// The ranks that `rank` tries, so that every host tries every other.
pub fn probed(topology: &Topology, rank: usize) -> impl Iterator<Item = usize> {
    let (place, local_size) = local_rank(topology, rank);
    hosts_ahead(topology, rank).skip(place).step_by(local_size).map(move |host| host[place % host.len()])
}

/// The hosts to leave out, so that none of `broken`, which are pairs of hosts, remains. The host in the most pairs
/// goes first, then the one with the fewest ranks, then the last.
pub fn hosts_to_exclude(topology: &Topology, broken: impl Iterator<Item = [usize; 2]>) -> Vec<usize> {
    let mut broken: Vec<_> = broken.map(|[a, b]| [a.min(b), a.max(b)]).collect();
    broken.sort_unstable();
    broken.dedup();
    let mut excluded = Vec::new();
    loop {
        let mut pairs = vec![0; topology.hosts().len()];
        broken.iter().flatten().for_each(|&host| pairs[host] += 1);
        let order = |&host: &usize| (pairs[host], Reverse(topology.hosts()[host].len()), host);
        let Some(worst) = broken.iter().flatten().copied().max_by_key(order) else { return excluded };
        broken.retain(|pair| !pair.contains(&worst));
        excluded.push(worst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts_of(sizes: &[usize]) -> Topology {
        Topology::new(sizes.iter().enumerate().flat_map(|(host, &size)| vec![host; size]))
    }

    #[test]
    fn every_rank_is_monitored_from_another_host_and_every_host_tries_every_other() {
        for sizes in [&[1, 1][..], &[2, 3], &[1, 12], &[8; 4], &[3, 5, 1, 7, 2, 2, 4, 1, 6], &[1; 40]] {
            let topology = hosts_of(sizes);
            for (host, ranks) in topology.hosts().iter().enumerate() {
                let seen: Vec<_> = ranks.iter().flat_map(|&rank| monitored(&topology, rank)).collect();
                let next = &topology.hosts()[(host + 1) % sizes.len()];
                assert!(next.iter().all(|rank| seen.contains(rank)), "{sizes:?}");
                let mut tried: Vec<_> = ranks
                    .iter()
                    .flat_map(|&rank| probed(&topology, rank))
                    .map(|it| topology.host_of(it))
                    .collect();
                tried.sort();
                assert!(tried.into_iter().eq((0..sizes.len()).filter(|&other| other != host)), "{sizes:?}");
            }
        }
        assert_eq!(monitored(&hosts_of(&[8; 1250]), 9), [17]);
    }

    #[test]
    fn as_little_as_possible_is_excluded() {
        let excluded =
            |sizes, broken: &[[usize; 2]]| hosts_to_exclude(&hosts_of(sizes), broken.iter().copied());
        assert_eq!(excluded(&[2, 2, 2], &[[1, 2], [2, 1]]), [2]);
        assert_eq!(excluded(&[2, 1, 2], &[[1, 2]]), [1]);
        assert_eq!(excluded(&[4, 1, 1, 1], &[[1, 0], [2, 0], [0, 3]]), [0]);
        assert_eq!(excluded(&[1; 4], &[[0, 1], [2, 3]]), [3, 1]);
    }
}
