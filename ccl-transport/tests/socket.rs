//! The handshake, frames and listeners, on loopback.

use ccl_transport::socket::{self, Acceptor, Address, Dialer, Frames, JobKey, Poller, Stream, Uninherited};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use std::{
    io::{ErrorKind, Write},
    net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    os::unix::net::UnixStream,
    time::{Duration, Instant},
};

const KEY: JobKey = JobKey([7; 32]);

fn listener() -> (Uninherited, SocketAddr) {
    let listener = socket::listen_at(Some(Ipv4Addr::LOCALHOST.into()), 0).unwrap();
    let address = socket::local_address(&listener).unwrap();
    (listener, address)
}

struct Server(Acceptor, Poller);

impl Server {
    fn accept(&mut self) -> Vec<Stream> {
        self.0.accept(&mut self.1).sockets
    }
}

fn acceptor() -> (Server, SocketAddr) {
    let (listener, address) = listener();
    let mut server = Server(Acceptor::new(KEY), Poller::new().unwrap());
    server.0.add(listener, &mut server.1);
    (server, address)
}

fn until<T>(mut step: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        if let Some(value) = step() {
            return value;
        }
        assert!(Instant::now() < deadline, "no progress");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Returns the client's end and the server's.
fn connect(acceptor: &mut Server, addresses: &[SocketAddr]) -> (Stream, Stream) {
    let mut dialer = Dialer::new(addresses.iter().copied().map(Address::Tcp), KEY);
    let mut accepted = Vec::new();
    let client = until(|| {
        accepted.extend(acceptor.accept());
        dialer.advance()
    });
    assert_eq!(accepted.len(), 1);
    (client, accepted.remove(0))
}

#[test]
fn frames_follow_the_proof() {
    let (mut acceptor, address) = acceptor();
    let (client, server) = connect(&mut acceptor, &[address]);
    let (mut out, mut into) = (Frames::new(0), Frames::new(5_000_000));
    for length in [0, 1, 65_536, 5_000_000, 3] {
        let body: Vec<_> = (0..length).map(|at| (at % 251) as u8).collect();
        out.queue(Frames::encode(&body));
        let received = until(|| out.flush(&client).and_then(|_| into.receive(&server)).unwrap());
        assert!(received == body);
    }
    into.queue(Frames::encode(b"too long"));
    into.flush(&server).unwrap();
    assert_eq!(until(|| out.receive(&client).err()).kind(), ErrorKind::InvalidData);
}

#[test]
fn a_wrong_key_is_refused_and_told_so() {
    let (mut acceptor, address) = acceptor();
    let mut dialer = Dialer::new([Address::Tcp(address)], JobKey::NONE);
    until(|| {
        assert!(acceptor.accept().is_empty() && dialer.advance().is_none());
        dialer.failures().find(|&kind| kind == Some(ErrorKind::PermissionDenied))
    });
    assert_eq!(dialer.to_string(), format!("{address}: the two ends have different job keys"));
}

#[test]
fn idle_strays_and_a_silent_address_hold_nobody_up() {
    let (mut acceptor, address) = acceptor();
    let _idle: Vec<_> = (0..100).map(|_| TcpStream::connect(address).unwrap()).collect();
    let (_silent, silent_address) = listener();
    connect(&mut acceptor, &[silent_address, address]);
}

#[test]
fn a_recorded_handshake_holds_no_key_and_cannot_be_replayed() {
    let (mut acceptor, address) = acceptor();
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut dialer = Dialer::new([Address::Tcp(relay.local_addr().unwrap())], KEY);
    assert!(dialer.advance().is_none());
    let ends = [relay.accept().unwrap().0, TcpStream::connect(address).unwrap()];
    let mut recorded = [Vec::new(), Vec::new()];
    let mut accepted = Vec::new();
    until(|| {
        for from in 0..2 {
            let mut bytes = [0; 256];
            let length = socket::receive_some(&ends[from], &mut bytes).unwrap();
            (&ends[1 - from]).write_all(&bytes[..length]).unwrap();
            recorded[from].extend_from_slice(&bytes[..length]);
        }
        accepted.extend(acceptor.accept());
        dialer.advance()
    });
    assert!(!recorded.concat().windows(8).any(|window| window == &KEY.0[..8]));

    let mut replay = TcpStream::connect(address).unwrap();
    replay.write_all(&recorded[0]).unwrap();
    until(|| {
        assert!(acceptor.accept().is_empty());
        socket::receive_some(&replay, &mut [0; 256]).err()
    });
}

#[test]
fn random_junk_never_gets_in() {
    let mut random = SmallRng::seed_from_u64(1);
    let (mut acceptor, address) = acceptor();
    for round in 0..300 {
        let mut junk = if round % 2 == 0 { b"ccl-rs?\n".to_vec() } else { Vec::new() };
        junk.extend((0..random.random_range(0..100)).map(|_| random.random::<u8>()));
        TcpStream::connect(address).unwrap().write_all(&junk).unwrap();
        assert!(acceptor.accept().is_empty());
    }
    connect(&mut acceptor, &[address]);
}

#[test]
fn random_bytes_give_only_frames_within_the_limit() {
    let mut random = SmallRng::seed_from_u64(2);
    for _ in 0..2000 {
        let junk: Vec<u8> =
            (0..64).map(|_| if random.random_bool(0.7) { 0 } else { random.random_range(0..24) }).collect();
        let (mut writer, reader) = UnixStream::pair().unwrap();
        writer.write_all(&junk).unwrap();
        writer.shutdown(Shutdown::Write).unwrap();
        let reader = Stream::plain(Uninherited::open(|| std::io::Result::Ok(reader.into())).unwrap());
        let (mut frames, mut again) = (Frames::new(16), Vec::new());
        while let Ok(frame) = frames.receive(&reader) {
            let frame = frame.unwrap();
            assert!(frame.len() <= 16);
            again.extend_from_slice(&Frames::encode(&frame));
        }
        assert!(junk.starts_with(&again));
    }
}

#[test]
fn a_full_port_range_is_named() {
    let (_taken, address) = listener();
    let port = usize::from(address.port());
    let error = socket::listen_in_range(Some(address.ip()), Some(&(port..=port))).unwrap_err();
    assert!(error.to_string().contains(&format!("CCL_TCP_PORT_RANGE={port}-{port}")), "{error}");
}
