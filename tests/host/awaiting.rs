//! Requests as futures.

use crate::{options, ranks};
use ccl::{Communicator, ErrorKind, Op, raw::Call};
use std::pin::Pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};
use std::{thread::sleep, time::Duration};
use test_support::{DEADLINE, block_on};

fn pair() -> [Communicator; 2] {
    options().local(2, Ok).unwrap().try_into().unwrap()
}

fn poll_once(future: &mut (impl Future + Unpin), waker: &Waker) {
    assert!(Pin::new(future).poll(&mut Context::from_waker(waker)).is_pending());
}

#[test]
fn a_task_sleeps_until_its_call_has_ended() {
    ranks(options(), 3, |comm| {
        for count in [1, 1_000_000] {
            sleep(Duration::from_millis(50 * comm.rank() as u64));
            let (sums, polls) = block_on(comm.start_allreduce(vec![1u32; count], Op::Sum));
            assert!(sums? == vec![3; count]);
            assert!(polls <= 2, "{polls} polls");
        }
        // SAFETY: a barrier has no buffers.
        block_on(unsafe { comm.start(&Call::barrier()) }?).0.map(drop)
    });
}

#[test]
fn no_wake_up_is_lost_and_a_task_can_move_between_threads() {
    ranks(options(), 2, |comm| {
        let other = 1 - comm.rank();
        let task = async {
            for step in 0..500 {
                let received = comm.start_recv(vec![0], other, 0);
                comm.start_send(vec![step], other, 0).await?;
                assert_eq!(comm.start_allreduce(received.await?, Op::Sum).await?, [2 * step]);
            }
            Ok(())
        };
        std::thread::scope(|scope| scope.spawn(|| block_on(task).0).join().unwrap())
    });
}

#[test]
fn the_waker_of_the_last_poll_is_the_one_woken() {
    let [first, second] = pair();
    let mut request = first.start_barrier();
    poll_once(&mut request, Waker::noop());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            sleep(Duration::from_millis(50));
            second.barrier().unwrap();
        });
        block_on(request).0.unwrap();
    });
}

#[test]
fn errors_wake_the_task() {
    let kind = |request: ccl::Request<Vec<u8>>| block_on(request).0.unwrap_err().kind();
    let [first, _second] = pair();
    assert_eq!(kind(first.start_broadcast(vec![0], 2)), ErrorKind::InvalidArgument);
    first.set_timeout(Some(Duration::from_millis(100)));
    assert_eq!(kind(first.start_recv(vec![0], 1, 0)), ErrorKind::Timeout);

    let [first, second] = pair();
    let mut request = first.start_allreduce(vec![0], Op::Sum);
    poll_once(&mut request, Waker::noop());
    drop(second);
    assert_eq!(kind(request), ErrorKind::RankLost);
}

/// Does its work inside `wake`, as an executor without a queue would.
struct Inline(Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl Wake for Inline {
    fn wake(self: Arc<Self>) {
        let work = self.0.lock().unwrap().take();
        work.into_iter().for_each(|work| work());
    }
}

fn inline(work: impl FnOnce() + Send + 'static) -> Arc<Inline> {
    Arc::new(Inline(Mutex::new(Some(Box::new(work)))))
}

#[test]
fn the_call_of_a_dropped_or_forgotten_future_runs_on() {
    let [first, second] = pair();
    for forget in [false, true] {
        // So large that freeing it would unmap it.
        let count = 10 << 20;
        let (mut request, task) = (first.start_allreduce(vec![1u32; count], Op::Sum), inline(|| {}));
        poll_once(&mut request, &task.clone().into());
        if forget {
            std::mem::forget(request);
        } else {
            drop(request);
            assert_eq!(Arc::strong_count(&task), 1, "the call keeps the task alive");
        }
        assert!(second.start_allreduce(vec![2u32; count], Op::Sum).wait().unwrap() == vec![3; count]);
    }
}

#[test]
fn a_waker_may_panic_or_use_and_drop_the_communicator() {
    let [first, second] = pair();
    let (mut early, mut late) = (first.start_barrier(), first.start_barrier());
    let (done, is_done) = mpsc::channel();
    poll_once(&mut early, &inline(|| panic!("a faulty executor")).into());
    poll_once(&mut late, &inline(move || done.send(first.close()).unwrap()).into());
    second.barrier().and_then(|()| second.barrier()).and_then(|()| second.close()).unwrap();
    is_done.recv_timeout(DEADLINE).unwrap().unwrap();
}
