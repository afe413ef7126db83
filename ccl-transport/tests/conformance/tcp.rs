//! TCP over loopback, and what it has to do beyond the common cases.

use crate::{World, cases};
use ccl_core::transport::NETWORK_MESSAGE_BYTES;
use ccl_transport::{
    control::Node,
    net::{Endpoint, NodeId, Sleeper},
    socket::{self, Address, Dialer, Frames, JobKey},
    tcp::{Contact, Purpose, Tcp},
};
use std::{
    io::{Read, Write},
    net::{Ipv4Addr, TcpStream},
    sync::Arc,
    time::Duration,
};

const KEY: JobKey = JobKey([7; 32]);

/// Each node stands for a process.
fn nodes(count: usize, stripes: Option<u32>, encrypts: bool) -> (Vec<(NodeId, Arc<Endpoint>)>, Vec<Contact>) {
    let nodes: Vec<_> = (0..count).map(|_| Node::start(None, encrypts).unwrap()).collect();
    let listen = |node: &Arc<Node>| node.manager.listen(&[Ipv4Addr::LOCALHOST.into()], None, &KEY).unwrap();
    let contacts: Vec<_> = nodes.iter().map(listen).collect();
    let open = |node: &Arc<Node>| {
        contacts.iter().for_each(|contact| node.manager.add_contact(contact, &KEY).unwrap());
        assert!(node.manager.add_contact(&contacts[0], &JobKey::NONE).is_err());
        let endpoint =
            Endpoint::new(node.manager.node, Box::new(Tcp::new(node.manager.clone(), 0, stripes).unwrap()))
                .unwrap();
        node.drive(&endpoint);
        (node.manager.node, endpoint)
    };
    (nodes.iter().map(open).collect(), contacts)
}

pub fn processes(size: usize) -> World {
    World::over(nodes(size, None, false).0)
}

pub fn striped(size: usize) -> World {
    World::over(nodes(size, Some(5), false).0)
}

pub fn encrypted(size: usize) -> World {
    World::over(nodes(size, Some(2), true).0)
}

pub fn threads(size: usize) -> World {
    World::over(vec![nodes(1, Some(2), false).0.remove(0); size])
}

#[test]
fn a_send_to_a_rank_that_never_polls_completes() {
    let World { mut communicator, longest } = processes(2);
    let mut communicators: Vec<_> = (0..6).map(|_| communicator()).collect();
    // Together these are more than the kernel buffers.
    for ranks in &mut communicators {
        (0..8).for_each(|stamp| cases::send(&mut ranks[..1], 0, 1, longest, stamp));
        cases::flush(&mut ranks[..1], 0);
    }
    for ranks in &mut communicators {
        (0..8).for_each(|stamp| cases::receive(&mut ranks[1..], 0, 0, longest, stamp));
    }
}

#[test]
fn each_window_lets_a_sender_run_further_ahead() {
    let (endpoints, _) = nodes(2, None, false);
    for windows in [1, 3, 8] {
        let open = |rank: usize| {
            let own = &endpoints[rank].1;
            let peers = endpoints.iter().map(|(node, other)| own.add_peer(*node, &other.address()).unwrap());
            Box::new(own.transport(windows.into(), 0, rank, peers.collect()).with_windows(windows)) as _
        };
        let mut ranks: crate::Communicator = vec![open(0), open(1)];
        // A message costs whole credits, of which there are 64.
        let (len, depth) = (NETWORK_MESSAGE_BYTES, 64 / u64::from(8u32.div_ceil(windows)));
        (0..depth).for_each(|stamp| cases::send(&mut ranks[..1], 0, 1, len, stamp));
        assert!(ranks[0].reserve(1, len).unwrap().is_none());
        // The receiver gives back what the sender has paid, so the sender can stay half a window ahead.
        for stamp in 0..2 * depth {
            cases::receive(&mut ranks, 1, 0, len, stamp);
            if let Some(next) = Some(stamp + depth / 2).filter(|&next| next >= depth) {
                cases::send(&mut ranks, 0, 1, len, next);
            }
        }
    }
}

#[test]
fn calls_that_cross_leave_one_connection_and_lose_nothing() {
    let ranks = &mut (processes(12).communicator)();
    let pairs = || (0..12).flat_map(|a| (0..a).flat_map(move |b| [(a, b), (b, a)]));
    for stamp in 0..2 {
        pairs().for_each(|(from, to)| cases::send(ranks, from, to, 100, stamp));
        pairs().for_each(|(from, to)| cases::receive(ranks, to, from, 100, stamp));
    }
}

#[test]
fn junk_costs_the_sender_its_connection_and_the_job_nothing() {
    let (mut endpoints, contacts) = nodes(3, None, false);
    let mut world = World::over(endpoints.clone());
    let (insider, address) = (endpoints.remove(2).0, contacts[0].addresses[0]);
    let is_dropped = |mut stream: TcpStream, junk: &[u8]| {
        stream.set_nonblocking(false).and(stream.set_read_timeout(Some(test_support::DEADLINE))).unwrap();
        stream.write_all(junk).unwrap();
        stream
            .read_to_end(&mut Vec::new())
            .err()
            .is_none_or(|cause| cause.kind() == std::io::ErrorKind::ConnectionReset)
    };
    let _idler = TcpStream::connect(address).unwrap();
    assert!(is_dropped(TcpStream::connect(address).unwrap(), b"GET / HTTP/1.1\r\n\r\n"));

    let greeting = |purpose| Frames::encode(&postcard::to_stdvec(&(insider, purpose)).unwrap());
    let after_the_proof = [
        vec![0xFF; 64],
        [&greeting(Purpose::Data { channel: 0, slot: 0 }), &[0, 0, 0, 0, 0, 0, 1, 0][..]].concat(),
        [&greeting(Purpose::Data { channel: 0, slot: 0 }), &[0xFF; 8][..]].concat(),
        [&greeting(Purpose::Control), &[0xFF; 8][..]].concat(),
        [greeting(Purpose::Control), Frames::encode(&[9; 40])].concat(),
    ];
    for junk in after_the_proof {
        let mut dialer = Dialer::new([Address::Tcp(address)], contacts[0].open(&KEY).unwrap());
        let connection = cases::until(&mut [], |_| {
            socket::wait(&mut dialer.poll_fds().collect::<Vec<_>>(), Some(Duration::from_millis(10)));
            dialer.advance()
        });
        assert!(is_dropped(
            std::os::fd::AsFd::as_fd(&connection).try_clone_to_owned().unwrap().into(),
            &junk
        ));
        let ranks = &mut (world.communicator)();
        cases::send(ranks, 1, 0, world.longest, 1);
        cases::receive(ranks, 0, 1, world.longest, 1);
    }
}

#[test]
fn a_sleeper_is_woken_by_a_message_and_by_room_to_send() {
    struct Woken(std::sync::mpsc::Sender<()>);
    impl Sleeper for Woken {
        fn wake(&self) {
            self.0.send(()).unwrap();
        }
    }
    let (endpoints, _) = nodes(2, Some(3), false);
    let World { mut communicator, longest } = World::over(endpoints.clone());
    let (woken, wakes) = std::sync::mpsc::channel();
    let sleeper: Arc<dyn Sleeper> = Arc::new(Woken(woken));
    let mut communicators: Vec<_> = (0..8).map(|_| communicator()).collect();
    // The first message makes the connection.
    for stamp in 0..3 {
        assert!(endpoints[1].1.arm(&sleeper));
        cases::send(&mut communicators[0][..1], 0, 1, 8, stamp);
        cases::flush(&mut communicators[0][..1], 0);
        wakes.recv_timeout(test_support::DEADLINE).unwrap();
        cases::receive(&mut communicators[0], 1, 0, 8, stamp);
    }
    // Together these are more than the kernel buffers.
    for ranks in &mut communicators {
        (0..4).for_each(|stamp| cases::try_send(&mut ranks[0], 1, longest, stamp).unwrap());
    }
    for ranks in &mut communicators {
        while endpoints[0].1.arm(&sleeper) && ranks[0].poll().unwrap().is_some() {
            wakes.recv_timeout(test_support::DEADLINE).unwrap();
        }
        assert_eq!(ranks[0].poll().unwrap(), None);
    }
    endpoints[0].1.wake_sleepers();
}
