//! Shared memory, among threads.

use crate::World;
use ccl_core::flight_recorder::Lane;
use ccl_transport::shm::{self, DescriptorServer, Segment, Shm};

pub fn world(size: usize) -> World {
    let descriptor_server = DescriptorServer::get().unwrap();
    let communicator = move || {
        let id = u64::from_ne_bytes(ccl_transport::socket::random().unwrap());
        let share = move |rank| {
            let members = (0..size).map(|rank| (rank, descriptor_server.process.clone())).collect();
            Segment::share(id, members, rank, descriptor_server.address, &mut |_| Ok(()), &|error| error)
                .unwrap()
        };
        let ranks: Vec<_> = (0..size).map(|rank| std::thread::spawn(move || share(rank))).collect();
        ranks
            .into_iter()
            .map(|rank| Box::new(Shm::new(rank.join().unwrap(), Lane::Collectives)) as _)
            .collect()
    };
    World { communicator: Box::new(communicator), longest: shm::message_bytes(size) }
}
