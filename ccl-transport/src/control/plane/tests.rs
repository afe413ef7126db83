//! A job of one rank a process, on a virtual clock.

use super::*;
use ccl_core::error;
use rand::{Rng, SeedableRng, rngs::SmallRng};
use std::sync::OnceLock;

fn rank_id(rank: usize) -> RankId {
    RankId { communicator: 9, rank }
}

#[derive(Default)]
struct Rank(OnceLock<Error>);

impl Sleeper for Rank {
    fn wake(&self) {}
}

impl RankState for Rank {
    fn flight_recorder(&self) -> Vec<u8> {
        vec![1]
    }

    fn failure(&self) -> Option<Error> {
        self.0.get().cloned()
    }

    fn fail(&self, error: &Error) {
        self.0.get_or_init(|| error.clone());
    }
}

struct Job {
    planes: Vec<Plane>,
    ranks: Vec<Arc<Rank>>,
    /// Processes that get no message.
    deaf: Vec<usize>,
    now: Instant,
}

impl Job {
    fn new(size: usize, late: &[usize]) -> Self {
        let (planes, ranks) = (0..size).map(|_| Default::default()).unzip();
        let mut job = Self { planes, ranks, deaf: Vec::new(), now: Instant::now() };
        (0..size).filter(|rank| !late.contains(rank)).for_each(|rank| job.join(rank));
        job
    }

    fn join(&mut self, rank: usize) {
        let nodes = (0..self.planes.len() as NodeId).collect();
        self.planes[rank].join(
            rank_id(rank),
            nodes,
            self.ranks[rank].clone(),
            Arc::new(|to| 10 + to),
            self.now,
        );
    }

    /// Delivers until nothing is left, and counts the messages.
    fn settle(&mut self) -> usize {
        let mut count = 0;
        while let Some(from) = self.planes.iter().position(|plane| !plane.outbox.is_empty()) {
            for (to, message) in std::mem::take(&mut self.planes[from].outbox) {
                count += 1;
                if !self.deaf.contains(&(to as usize)) {
                    self.planes[to as usize].receive(from as NodeId, message, self.now);
                }
            }
        }
        count
    }

    fn status(&mut self, asker: usize, rank: usize) -> Option<Status> {
        self.planes[asker].observe(rank_id(rank), self.now).unwrap().0.status.clone()
    }
}

#[test]
fn a_failure_gets_round_the_dead_over_few_links_and_waits_for_the_late() {
    let mut job = Job::new(256, &[77]);
    job.deaf = vec![6, 7, 9, 13];
    let error = error!(Aborted, "rank 5 aborted");
    job.planes[5].fail(rank_id(5), &error, job.now);
    job.settle();
    job.join(77);
    for rank in (0..256).filter(|rank| !job.deaf.contains(rank)) {
        assert_eq!(job.ranks[rank].failure(), Some(error.clone()), "rank {rank}");
        assert_eq!(job.planes[rank].wanted.len(), 8);
    }
}

#[test]
fn a_waiter_learns_of_a_failure_from_the_rank_it_watches() {
    let mut job = Job::new(2, &[]);
    job.ranks[1].fail(&error!(Mismatch, "by way of shared memory"));
    job.status(0, 1);
    job.settle();
    assert_eq!(job.ranks[0].failure(), job.ranks[1].failure());
}

#[test]
fn a_long_wait_asks_seldom_and_a_stopped_rank_only_once() {
    for (deaf, most) in [(vec![], 2 * 170), (vec![1], 1)] {
        let (mut job, mut messages) = (Job::new(2, &[]), 0);
        job.deaf = deaf;
        for _ in 0..3000 {
            job.now += Duration::from_millis(20);
            job.status(0, 1);
            messages += job.settle();
        }
        assert!((1..=most).contains(&messages), "{messages}");
        job.planes[0].forget_idle(job.now);
        assert!(job.planes[0].wants(1));
        job.planes[0].forget_idle(job.now + IDLE);
        assert!(!job.planes[0].wants(1));
    }
}

#[test]
fn leaving_is_told_to_past_askers_and_remembered_for_later_ones() {
    let mut job = Job::new(3, &[]);
    job.status(0, 1);
    job.settle();
    job.planes[1].leave(rank_id(1));
    job.status(2, 1);
    job.settle();
    for asker in [0, 2] {
        let status = job.status(asker, 1).unwrap();
        assert_eq!((status.left_after, status.flight_recorder), (Some(10 + asker as u64), vec![1]));
    }
}

#[test]
fn a_silent_host_gets_another_chance_once_nobody_waits_for_it() {
    let mut job = Job::new(2, &[]);
    job.status(0, 1);
    job.planes[0].lose(1, Unreachable::Silent("cut".into()), job.now);
    assert!(job.planes[0].observe(rank_id(1), job.now + IDLE).unwrap().1.is_some());
    job.planes[0].forget_idle(job.now + 2 * IDLE);
    assert!(job.planes[0].observe(rank_id(1), job.now + 2 * IDLE).unwrap().1.is_none());
}

#[test]
fn damaged_messages_are_refused_or_harmless() {
    let error = error!(Aborted, "no");
    let status = Status { flight_recorder: vec![1; 9], failure: Some(error.clone()), ..Status::default() };
    let messages =
        [Message::Ask(rank_id(0)), Message::Answer(rank_id(1), status), Message::Fail(rank_id(0), error)];
    let (mut random, mut understood) = (SmallRng::seed_from_u64(3), 0);
    let mut job = Job::new(2, &[]);
    job.status(0, 1);
    for message in messages.iter().cycle().take(30_000) {
        let mut bytes = postcard::to_stdvec(message).unwrap();
        for _ in 0..random.random_range(1..4) {
            let place = random.random_range(0..bytes.len());
            bytes[place] = random.random();
        }
        if let Ok(message) = postcard::from_bytes(&bytes) {
            job.planes[0].receive(1, message, job.now);
            job.planes[0].outbox.clear();
            understood += 1;
        }
    }
    assert!(understood > 1000 && job.planes[0].early_failures.len() <= REMEMBERED);
}
