//! Making and dropping communicators.

use crate::collective_check::check;
use crate::{options, ranks};
use ccl::raw::Collective::{Allgather, Allreduce};
use ccl::{Communicator, Op, Store, UniqueId};
use rustix::process::{Resource, Rlimit, setrlimit};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

#[test]
fn split_orders_by_key_and_then_by_rank() {
    let members = ranks(options(), 7, |world| {
        let color = Some(world.rank() as u64 % 2).filter(|_| world.rank() != 4);
        let Some(part) = world.split(color, -(world.rank() as i64 / 3))? else { return Ok(Vec::new()) };
        let (again, mut members) = (part.duplicate()?, vec![0; part.size()]);
        again.allgather_into(&[world.rank() as u8], &mut members)?;
        check(&part, Allreduce, 50_000, 0, true);
        Ok(members)
    });
    let (even, odd) = (vec![6, 0, 2], vec![3, 5, 1]);
    assert_eq!(members, [&even, &odd, &even, &odd, &vec![], &odd, &even].map(Clone::clone));
}

#[derive(Default)]
struct Table(Mutex<HashMap<String, Vec<u8>>>);

impl Store for Table {
    fn set(&self, key: &str, value: &[u8]) -> ccl::Result<()> {
        self.0.lock().unwrap().insert(key.into(), value.into());
        Ok(())
    }

    fn get(&self, key: &str) -> ccl::Result<Option<Vec<u8>>> {
        Ok(self.0.lock().unwrap().get(key).cloned())
    }
}

#[test]
fn ranks_meet_through_a_users_store() {
    let store = Arc::new(Table::default());
    ranks(options(), 3, |threads| {
        let comm = options().join_store(store.clone(), 2 - threads.rank(), 3)?;
        check(&comm, Allgather, 10, 0, false);
        comm.close()
    });
}

fn by_unique_id(world: &Communicator) -> Communicator {
    let mut id = if world.rank() == 0 { UniqueId::new().unwrap().to_bytes() } else { [0; UniqueId::BYTES] };
    world.broadcast(&mut id, 0).unwrap();
    options().join_unique_id(&UniqueId::from_bytes(&id).unwrap(), world.rank(), world.size()).unwrap()
}

#[test]
fn ranks_are_processes_and_their_threads_at_once() {
    test_support::in_ranks(2, &[], |process| {
        let world = ccl::init().unwrap();
        let mut id = UniqueId::new().unwrap().to_bytes();
        world.broadcast(&mut id, 1).unwrap();
        let rank = move |thread: usize| {
            let comm = options()
                .join_unique_id(&UniqueId::from_bytes(&id).unwrap(), 2 * thread + process, 4)
                .unwrap();
            check(&comm, Allreduce, 100_000, 0, false);
        };
        [0, 1]
            .map(|thread| std::thread::spawn(move || rank(thread)))
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
        world.close().unwrap();
    });
}

/// Descriptors, threads, mappings of shared memory, and resident KiB.
fn held() -> [usize; 4] {
    let entries = |folder| std::fs::read_dir(folder).unwrap().count();
    let text = |file| std::fs::read_to_string(file).unwrap();
    let pages: usize = text("/proc/self/statm").split(' ').nth(1).unwrap().parse().unwrap();
    [
        entries("/proc/self/fd"),
        entries("/proc/self/task"),
        text("/proc/self/maps").matches("memfd:").count(),
        pages * 4,
    ]
}

#[test]
fn ten_thousand_cycles_leak_nothing() {
    test_support::in_ranks(2, &[], |_| {
        setrlimit(Resource::Nofile, Rlimit { current: Some(256), maximum: Some(256) }).unwrap();
        let world = ccl::init().unwrap();
        let cycles = |count| {
            for cycle in 0..count {
                let comm = if cycle % 20 == 0 { by_unique_id(&world) } else { world.duplicate().unwrap() };
                assert_eq!(comm.start_allreduce(vec![cycle], Op::Sum).wait().unwrap(), [2 * cycle]);
            }
            held()
        };
        let (before, after) = (cycles(200), cycles(10_000));
        // A few are in passing hands at any moment; a leak would be hundreds.
        let slack = [8, 2, 30, 4096];
        assert!((0..4).all(|at| after[at] <= before[at] + slack[at]), "{before:?} grew to {after:?}");
        world.close().unwrap();
    });
}

#[test]
fn ten_thousand_are_alive_at_once_without_a_descriptor_each() {
    test_support::in_ranks(2, &[], |_| {
        setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) }).unwrap();
        let world = ccl::init().unwrap();
        let all: Vec<_> = (0..10_000).map(|_| world.duplicate().unwrap()).collect();
        for (number, comm) in (0u32..).zip(&all) {
            let mut value = [number];
            comm.allreduce(&mut value, Op::Sum).unwrap();
            assert_eq!(value, [2 * number]);
        }
    });
}

#[test]
fn ranks_meet_at_an_address() {
    let address = format!("127.0.0.1:{}", test_support::free_port());
    let join = |rank| {
        let comm = options().join_address(&address, rank, 2)?;
        comm.start_allgather(vec![rank; 2]).wait()
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(|| join(1));
        assert_eq!([join(0).unwrap(), other.join().unwrap().unwrap()], [[0, 1]; 2]);
    });
    let error = ccl::Communicator::from_address("127.0.0.1", 0, 2).unwrap_err();
    assert!(error.to_string().contains("port"), "{error}");
}
