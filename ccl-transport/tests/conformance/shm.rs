//! Shared memory, among threads.

use crate::cases::{pattern, receive, send};
use crate::{Communicator, World};
use ccl_core::topology::local_message_bytes;
use ccl_core::transport::QUEUE_DEPTH;
use ccl_core::window::{Part, WindowMap, WindowTable};
use ccl_transport::shm::{DescriptorServer, Segment, Shm};
use std::sync::{Arc, atomic::Ordering::SeqCst};
use std::{collections::HashSet, ptr::NonNull};

/// Of a rank for each table.
fn communicator(windows: &[Arc<WindowTable>]) -> Communicator {
    let (server, size) = (DescriptorServer::get().unwrap(), windows.len());
    let id = u64::from_ne_bytes(ccl_transport::socket::random().unwrap());
    let share = move |rank| {
        let members = (0..size).map(|rank| (rank, server.process.clone())).collect();
        Segment::share(id, members, rank, 1, server.address, &mut |_| Ok(()), &|error| error).unwrap()
    };
    let ranks: Vec<_> = (0..size).map(|rank| std::thread::spawn(move || share(rank))).collect();
    let segments = ranks.into_iter().map(|rank| rank.join().unwrap());
    segments
        .zip(windows)
        .map(|(segment, windows)| Box::new(Shm::new(segment, 0, windows.clone())) as _)
        .collect()
}

pub fn world(size: usize) -> World {
    among(size, size)
}

/// The first `size` ranks of a host that has `all`.
pub fn among(all: usize, size: usize) -> World {
    let windows: Vec<_> = (0..all).map(|_| Arc::default()).collect();
    let communicator = move || communicator(&windows).into_iter().take(size).collect();
    World { communicator: Box::new(communicator), longest: local_message_bytes(all) }
}

#[test]
fn a_published_message_is_written_once_and_kept_for_its_slowest_reader() {
    let ranks = &mut (world(4).communicator)();
    let len = 40_000;
    for stamp in 0..QUEUE_DEPTH as u64 {
        let rooms: Vec<_> = (1..4).map(|peer| ranks[0].publish(peer, len).unwrap().unwrap()).collect();
        assert!(rooms.iter().all(|room| *room == rooms[0]));
        // SAFETY: the room is `len` long.
        unsafe { rooms[0].as_ptr().copy_from_nonoverlapping(pattern(len, stamp).as_ptr(), len) };
        (1..4).for_each(|peer| ranks[0].commit(peer, len, stamp).unwrap());
        (1..3).for_each(|peer| receive(ranks, peer, 0, len, stamp));
    }
    assert_eq!(ranks[0].publish(3, len).unwrap(), None);
    // Other messages go on meanwhile, through other slots.
    for stamp in 100..150 {
        send(ranks, 0, 1, len, stamp);
        receive(ranks, 1, 0, len, stamp);
    }
    (0..QUEUE_DEPTH as u64).for_each(|stamp| receive(ranks, 3, 0, len, stamp));
}

#[test]
fn a_send_buffer_uses_no_more_slots_than_are_in_flight() {
    let ranks = &mut (world(9).communicator)();
    let mut rooms = HashSet::new();
    for (stamp, peer) in (0..100).zip((1..9).cycle()) {
        rooms.insert(ranks[0].reserve(peer, 5000).unwrap().unwrap());
        send(ranks, 0, peer, 5000, stamp);
        receive(ranks, peer, 0, 5000, stamp);
    }
    assert_eq!(rooms.len(), 1);
}

#[test]
fn a_window_is_read_where_it_is_unless_the_reader_has_freed_it() {
    const LEN: usize = 20_000;
    let counters = [(); 3].map(|()| vec![0u128; (WindowMap::counter_bytes(3) + 128) / 16].leak());
    let counters = counters.map(|words| words.as_mut_ptr().map_addr(|at| at.next_multiple_of(128)));
    let data = [0, 1, 2].map(|stamp| NonNull::from(pattern(LEN, stamp).leak()).cast::<u8>());
    let part = |rank: usize| {
        let counters = NonNull::new(counters[rank].cast()).unwrap();
        Part { rank, data: data[rank], counters, eventcount: NonNull::dangling() }
    };
    // SAFETY: the memory is never freed, and nothing here looks at the eventcounts.
    let map = Arc::new(unsafe { WindowMap::new(1, LEN, (0..3).map(part).collect(), Box::new(())) });
    let tables = [(); 3].map(|()| Arc::<WindowTable>::default());
    tables.iter().zip(data).for_each(|(table, own)| table.insert(own, map.clone()));
    let ranks = &mut communicator(&tables);
    let free = |rank: usize| {
        map.freed(rank).store(1, SeqCst);
        tables[rank].remove_freed(rank);
    };

    free(2);
    assert!(ranks[0].is_lendable(data[0], LEN) && !ranks[0].is_lendable(data[1], LEN));
    assert!(ranks[0].is_lendable(data[0], LEN));
    assert_ne!(ranks[0].lend(2, data[0], LEN).unwrap().unwrap(), data[0]);
    assert_eq!(ranks[0].lend(1, data[0], LEN).unwrap(), Some(data[0]));
    ranks[0].commit(1, LEN, 0).unwrap();
    assert_eq!(ranks[0].poll().unwrap(), Some(1));

    // The message that is under way keeps the window mapped.
    free(1);
    assert_eq!(ranks[1].peek(0).unwrap().unwrap().data, data[0]);
    receive(ranks, 1, 0, LEN, 0);
    assert_eq!(ranks[0].poll().unwrap(), None);
    assert!(tables[1].get(1).is_none());
}
