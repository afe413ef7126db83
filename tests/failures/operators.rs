//! Custom operators that do more than reduce.

use crate::{failed, outcomes};
use ccl::{Communicator, ErrorKind::InvalidUsage, Op, Options};
use std::sync::{Arc, Mutex};

#[test]
fn an_operator_that_calls_its_own_communicator_gets_an_error() {
    let attempts: [fn(&Communicator) -> ccl::Result<()>; 7] = [
        |comm| comm.barrier(),
        |comm| comm.start_barrier().wait(),
        |comm| comm.scope(|scope| scope.barrier()),
        |comm| comm.group(|group| group.barrier()),
        |comm| comm.recv(&mut [0u8], 0, 0),
        |comm| comm.duplicate().map(drop),
        |comm| comm.shrink().map(drop),
    ];
    let options = Options::new().set("CCL_TIMEOUT", "120").set("CCL_WORKER_COUNT", "2");
    let results = options.local(2, |comm| {
        let other = Arc::new(comm.split(Some(comm.rank() as u64), 0)?.unwrap());
        let comm = Arc::new(comm);
        let inner = Arc::new(Mutex::new(Vec::new()));
        let (own, seen) = (Arc::downgrade(&comm), inner.clone());
        let op = Op::custom::<u32>(move |total, next| {
            let own = own.upgrade().unwrap();
            seen.lock().unwrap().extend(attempts.map(|attempt| attempt(&own)));
            other.barrier().unwrap();
            total.iter_mut().zip(next).for_each(|(total, next)| *total += next);
        });
        for count in [1, 1 << 20] {
            let mut values = vec![1u32; count];
            comm.allreduce(&mut values, op.clone())?;
            assert!(comm.start_allreduce(values, op.clone()).wait()? == vec![4; count]);
        }
        ccl::internal::finalize(&comm)?;
        Ok(std::mem::take(&mut *inner.lock().unwrap()))
    });
    let results = results.unwrap().concat();
    assert!(!results.is_empty());
    results.iter().for_each(|result| _ = failed(result, InvalidUsage, "a custom operator cannot call"));
}

#[test]
fn an_operator_that_waits_for_a_later_call_gets_an_error() {
    let results = outcomes(2, |comm| {
        let (sender, receiver) = std::sync::mpsc::channel::<ccl::Request<()>>();
        let (receiver, result) = (Mutex::new(receiver), Arc::new(Mutex::new(None)));
        let seen = result.clone();
        let op = Op::custom::<u8>(move |_, _| {
            if let Ok(later) = receiver.lock().unwrap().recv() {
                *seen.lock().unwrap() = Some(later.wait());
            }
        });
        // Large enough to be left to the progress thread.
        let first = comm.start_allreduce(vec![0u8; 1 << 20], op);
        sender.send(comm.start_barrier()).unwrap();
        drop(sender);
        first.wait()?;
        comm.barrier()?;
        result.lock().unwrap().take().unwrap()
    });
    results.iter().for_each(|result| _ = failed(result, InvalidUsage, "a custom operator cannot call"));
}

struct PanicsWhenDropped;

impl Drop for PanicsWhenDropped {
    fn drop(&mut self) {
        panic!("planted");
    }
}

/// Each call pushes an earlier one's operator out of the cache, while the scope's other calls run.
#[test]
fn a_panic_in_an_operators_destructor_does_not_end_a_scope() {
    let op = || {
        let captured = PanicsWhenDropped;
        Op::custom::<u32>(move |total, next| {
            let _ = &captured;
            total.iter_mut().zip(next).for_each(|(total, next)| *total += next);
        })
    };
    let results = outcomes(2, |comm| {
        let mut buffers = vec![vec![1u32; 100_000]; 6];
        let (scoped, grouped) = buffers.split_at_mut(3);
        comm.scope(|scope| scoped.iter_mut().try_for_each(|buffer| scope.allreduce(buffer, op())))?;
        comm.group(|group| grouped.iter_mut().try_for_each(|buffer| group.allreduce(buffer, op())))?;
        Ok(buffers.concat().iter().all(|&sum| sum == 2))
    });
    assert_eq!(results, [Ok(true), Ok(true)]);
}
