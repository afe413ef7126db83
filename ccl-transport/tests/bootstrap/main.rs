//! How ranks find each other, before there is a communicator.

mod keys;
mod launchers;
mod leaders;
mod ports;
mod sessions;
mod unique_ids;

use ccl_core::{Error, ErrorKind, Result, Settings};
use ccl_transport::bootstrap::{Rendezvous, from_launcher};
use std::{thread, time::Instant};
use test_support::DEADLINE;

const PORT: &str = "29500";

fn settings(variables: &[(&str, &str)]) -> Settings {
    Settings::new(variables.iter().copied().collect()).unwrap()
}

/// Later entries of `more` replace the usual ones.
fn plain(rank: usize, size: usize, more: &[(&str, &str)]) -> Result<Box<dyn Rendezvous>> {
    let (rank, size) = (rank.to_string(), size.to_string());
    let usual = [
        ("RANK", &*rank),
        ("WORLD_SIZE", &size),
        ("MASTER_ADDR", "127.0.0.1"),
        ("MASTER_PORT", PORT),
        ("HOME", "/nonexistent"),
    ];
    from_launcher(&settings(&[&usual, more].concat()))
}

fn until_deadline() -> impl FnMut(&[usize]) -> Result<()> {
    let since = Instant::now();
    move |missing| if since.elapsed() < DEADLINE { Ok(()) } else { panic!("still waiting for {missing:?}") }
}

/// Exchanges twice, and returns the key.
fn meet(client: Result<Box<dyn Rendezvous>>) -> Result<Option<[u8; 32]>> {
    let mut client = client?;
    for round in 0..2 {
        let value = |rank: usize| format!("{round} {rank}").repeat(1 + rank % 3).into_bytes();
        let values = client.exchange(&value(client.rank()), &mut until_deadline())?;
        assert!(values.iter().eq((0..client.size()).map(value)));
    }
    assert!(client.local_address().unwrap().is_loopback());
    Ok(client.job_key().map(|key| key.0))
}

fn together<T: Send>(count: usize, body: impl Fn(usize) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let body = &body;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || body(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[track_caller]
fn assert_error<T>(result: Result<T>, kind: ErrorKind, parts: &[&str]) -> Error {
    let error = result.err().expect("no error");
    assert!(error.kind() == kind && parts.iter().all(|part| error.to_string().contains(part)), "{error:?}");
    error
}
