//! HPE's Parallel Application Launch Service without PMIx. No variable gives the world size or a host.

use super::{master::Master, variables::Variables};
use crate::bootstrap::{Rendezvous, threads::alone, wire::MAX_RANKS};
use ccl_core::{Result, Settings, error};
use std::{collections::BTreeSet, ffi::CStr, fs};

struct Layout {
    size: usize,
    /// The host of rank 0, or `None` if all ranks are on this one.
    first_host: Option<String>,
}

pub fn client(settings: &Settings) -> Result<Box<dyn Rendezvous>> {
    let variables = Variables(&settings.environment);
    let described = variables.0.get("PALS_APINFO").and_then(|path| read_apinfo(&fs::read(path).ok()?));
    let Layout { size, first_host } = described.map_or_else(|| from_node_file(variables), Ok)?;
    let rank = variables.number("PALS_RANKID", 0..=size - 1)?;
    if size == 1 {
        return Ok(alone());
    }
    let job = variables.0.get("PALS_APID").unwrap_or_default();
    Master::for_job(first_host.as_deref(), job, settings)?.client((rank, size), settings)
}

/// The file that PALS writes for Cray's MPI. Versions 1 to 5 agree on the fields used here.
fn read_apinfo(file: &[u8]) -> Option<Layout> {
    let int = |at: usize| usize::try_from(i32::from_ne_bytes(*file.get(at..)?.first_chunk()?)).ok();
    let size_t = |at: usize| Some(usize::from_ne_bytes(*file.get(at..)?.first_chunk()?));
    int(0).filter(|version| (1..=5).contains(version))?;
    let ranks_offset = size_t(72)?;
    let size = int(80).filter(|size| (1..=MAX_RANKS).contains(size))?;
    let node_bytes = size_t(88)?;
    let nodes_offset = size_t(96)?;
    let nodes = int(104)?;
    // A rank's third number is its node's index, and a node's name follows its number.
    let first_node = int(ranks_offset.checked_add(8)?).filter(|&node| node < nodes)?;
    let name_offset = first_node.checked_mul(node_bytes)?.checked_add(nodes_offset)?.checked_add(4)?;
    let name = CStr::from_bytes_until_nul(file.get(name_offset..)?).ok()?.to_str().ok()?;
    Some(Layout { size, first_host: (nodes > 1).then(|| name.to_owned()) })
}

/// Unless a variable gives the size, each host of the PBS job is taken to have as many ranks as this one.
fn from_node_file(variables: Variables) -> Result<Layout> {
    let local_size = variables.count("PALS_LOCAL_SIZE");
    let sizes = ["PMI_SIZE", "WORLD_SIZE"].map(|name| variables.count(name));
    let given = sizes.into_iter().flatten().find(|&size| size >= local_size.unwrap_or(1).max(1));
    let list =
        variables.0.get("PBS_NODEFILE").and_then(|path| fs::read_to_string(path).ok()).unwrap_or_default();
    let hosts: BTreeSet<_> = list.split_whitespace().collect();
    let size = given.or(local_size.and_then(|ranks| ranks.checked_mul(hosts.len()))).filter(|&size| size > 0);
    let first_host = list.split_whitespace().next().or(variables.0.get("MASTER_ADDR"));
    match (size, first_host) {
        (Some(size), _) if size == 1 || Some(size) == local_size => Ok(Layout { size, first_host: None }),
        (Some(size), Some(host)) => Ok(Layout { size, first_host: Some(host.to_owned()) }),
        _ => Err(error!(
            Startup,
            "neither PALS_APINFO nor PBS_NODEFILE tells the job's size and hosts; use `mpiexec --pmi=pmix`, or set \
             WORLD_SIZE and MASTER_ADDR"
        )),
    }
}

#[test]
fn a_damaged_apinfo_is_refused_or_within_bounds() {
    use rand::{Rng, SeedableRng, rngs::SmallRng};
    let mut good = vec![0; 400];
    for (at, value) in [(0, 5), (72, 160), (80, 3), (88, 68), (96, 200), (104, 2), (168, 1), (272, b'b')] {
        good[at] = value;
    }
    let layout = read_apinfo(&good).unwrap();
    assert_eq!((layout.size, layout.first_host.as_deref()), (3, Some("b")));
    let mut random = SmallRng::seed_from_u64(0);
    for _ in 0..10_000 {
        let mut file = good[..random.random_range(100..=400)].to_vec();
        file[random.random_range(0..100)] = random.random();
        assert!(read_apinfo(&file).is_none_or(|layout| (1..=MAX_RANKS).contains(&layout.size)));
    }
}
