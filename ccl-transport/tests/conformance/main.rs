//! One suite for every transport: what `ccl_core::transport::Transport` promises.

mod cases;
mod direct;
mod fabrics;
mod jumble;
mod junk;
mod overtaking;
mod shm;
mod tcp;

use ccl_core::transport::Transport;
use ccl_transport::net::{Endpoint, NodeId};
use std::sync::Arc;

/// Each rank's transport.
pub type Communicator = Vec<Box<dyn Transport>>;

/// Ranks that can make any number of communicators.
pub struct World {
    pub communicator: Box<dyn FnMut() -> Communicator>,
    /// The longest message.
    pub longest: usize,
}

impl World {
    /// Rank `r` lives at `endpoints[r]`, which it may share with others.
    pub fn over(endpoints: Vec<(NodeId, Arc<Endpoint>)>) -> Self {
        let meet = |(_, own): &(NodeId, Arc<Endpoint>)| -> Arc<[usize]> {
            endpoints.iter().map(|(node, other)| own.add_peer(*node, &other.address()).unwrap()).collect()
        };
        let (peers, mut id): (Vec<_>, _) = (endpoints.iter().map(meet).collect(), 0);
        let communicator = move || {
            id += 1;
            let open =
                |rank: usize| Box::new(endpoints[rank].1.transport(id, 0, rank, peers[rank].clone())) as _;
            (0..peers.len()).map(open).collect()
        };
        Self { communicator: Box::new(communicator), longest: ccl_core::transport::NETWORK_MESSAGE_BYTES }
    }
}

fn in_this_process(case: fn()) {
    case();
}

/// `suite!(name, make, attributes..)` runs every case on `make(ranks) -> World`; with `make => host`, each case
/// is passed to `host` to be run.
macro_rules! suite {
    ($name:ident, $make:expr $(, #[$attribute:meta])*) => {
        suite!($name, $make => crate::in_this_process $(, #[$attribute])*);
    };
    ($name:ident, $make:expr => $host:expr $(, #[$attribute:meta])*) => {
        mod $name {
            suite!(@each $make, $host, [$(#[$attribute])*],
                cases::every_size_arrives_whole_and_in_order
                cases::the_promised_depth_is_taken_before_any_release
                cases::a_queue_is_bounded_and_moves_again_when_it_is_read
                cases::an_unread_communicator_holds_up_no_other
                cases::a_freed_communicator_leaves_nothing_to_the_next
                cases::what_was_sent_outlives_its_sender
                cases::any_waiting_searches_round_from_where_it_is_told
                cases::a_reply_may_use_the_room_of_its_question
                cases::threads_drive_their_own_communicators
                direct::direct_and_staged_ends_mix
                direct::many_transfers_are_in_flight_both_ways
                direct::an_unexpected_message_is_not_written
                direct::cancelled_memory_is_left_alone
            );
        }
    };
    (@each $make:expr, $host:expr, $attributes:tt, $($file:ident::$case:ident)*) => {
        $(suite!(@one $make, $host, $attributes, $file::$case);)*
    };
    (@one $make:expr, $host:expr, [$($attribute:tt)*], $file:ident::$case:ident) => {
        #[test]
        $($attribute)*
        fn $case() {
            $host(|| crate::$file::$case(&$make));
        }
    };
}

suite!(in_shared_memory, crate::shm::world);
suite!(in_send_buffers, |ranks| crate::shm::among(9, ranks));
suite!(over_tcp, crate::tcp::processes);
suite!(over_striped_tcp, crate::tcp::striped);
suite!(over_encrypted_tcp, crate::tcp::encrypted);
suite!(over_tcp_among_threads, crate::tcp::threads);
suite!(over_a_jumbling_network, crate::jumble::world);
suite!(over_a_jumbling_network_with_preposted_receives, crate::jumble::world_with_preposted_receives);
suite!(over_libfabric, crate::fabrics::libfabric => crate::fabrics::on_each_libfabric, #[ignore = "needs libfabric"]);
suite!(over_mpi, crate::fabrics::mpi => crate::fabrics::on_each_mpi, #[ignore = "needs MPI"]);
