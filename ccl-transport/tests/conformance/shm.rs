//! Shared memory, among threads.

use crate::World;
use crate::cases::{pattern, receive, send};
use ccl_core::topology::local_message_bytes;
use ccl_core::transport::QUEUE_DEPTH;
use ccl_transport::shm::{DescriptorServer, Segment, Shm};
use std::collections::HashSet;

pub fn world(size: usize) -> World {
    let descriptor_server = DescriptorServer::get().unwrap();
    let communicator = move || {
        let id = u64::from_ne_bytes(ccl_transport::socket::random().unwrap());
        let share = move |rank| {
            let members = (0..size).map(|rank| (rank, descriptor_server.process.clone())).collect();
            Segment::share(id, members, rank, 1, descriptor_server.address, &mut |_| Ok(()), &|error| error)
                .unwrap()
        };
        let ranks: Vec<_> = (0..size).map(|rank| std::thread::spawn(move || share(rank))).collect();
        ranks.into_iter().map(|rank| Box::new(Shm::new(rank.join().unwrap(), 0)) as _).collect()
    };
    World { communicator: Box::new(communicator), longest: local_message_bytes(size) }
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
