//! Finds the NUMA node and the last-level cache that a rank is bound to.

use ccl_core::{settings::parse, topology::Locality};
use std::path::Path;

/// More levels of cache than any processor has.
const MAX_CACHES: usize = 8;

/// `cpus` are those that the rank may run on, and `system` is `/sys/devices/system`. A part is named by its first CPU.
pub fn of(cpus: &[usize], system: &Path) -> Locality {
    let Some(first) = cpus.first() else { return Locality::default() };
    let list = |path: String| parse::cpus(std::fs::read_to_string(system.join(path)).ok()?.trim()).ok();
    let holding_all = |part: Vec<usize>| cpus.iter().all(|cpu| part.contains(cpu)).then(|| part[0] as u32);
    let nodes = list("node/online".into()).unwrap_or_default();
    let mut caches = (0..MAX_CACHES).rev();
    Locality {
        node: nodes.iter().find_map(|node| holding_all(list(format!("node/node{node}/cpulist"))?)),
        cache: caches
            .find_map(|index| list(format!("cpu/cpu{first}/cache/index{index}/shared_cpu_list")))
            .and_then(holding_all),
    }
}

#[test]
fn a_rank_has_the_parts_that_hold_all_its_cpus() {
    let system = tempfile::tempdir().unwrap();
    let write = |path: String, text: &str| {
        let path = system.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, format!("{text}\n")).unwrap();
    };
    write("node/online".into(), "0-1");
    write("node/node0/cpulist".into(), "0-3");
    write("node/node1/cpulist".into(), "4-7");
    for cpu in 0..8 {
        write(format!("cpu/cpu{cpu}/cache/index2/shared_cpu_list"), &cpu.to_string());
        write(format!("cpu/cpu{cpu}/cache/index3/shared_cpu_list"), &format!("{}-{}", cpu & !1, cpu | 1));
    }
    let parts = |cpus: &[usize]| {
        let Locality { node, cache } = of(cpus, system.path());
        (node, cache)
    };
    assert_eq!(parts(&[7]), (Some(4), Some(6)));
    assert_eq!(parts(&[2, 3]), (Some(0), Some(2)));
    assert_eq!(parts(&[1, 2]), (Some(0), None));
    assert_eq!(parts(&[3, 4]), (None, None));
    assert_eq!(of(&[0], &system.path().join("missing")), Locality::default());
}
