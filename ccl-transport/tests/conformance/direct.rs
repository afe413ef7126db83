//! The cases for transports that move data from and to the caller's memory.

use crate::cases::{Make, Ranks, pattern, receive, send, try_receive, try_send, until};
use crate::{Communicator, World};
use ccl_core::transport::{Delivery, MAX_POSTED_RECEIVES, QUEUE_DEPTH, Token, Transport};
use std::ptr::NonNull;

/// A communicator of two and the length of its direct moves, if it makes any.
fn direct(make: Make) -> Option<(World, Communicator, usize)> {
    let mut world = make(2);
    let (ranks, len) = ((world.communicator)(), world.longest);
    ranks[0].prefers_direct(1, len).then_some((world, ranks, len))
}

/// The caller keeps `input` until the send is complete or cancelled.
fn post_send(ranks: &mut Ranks, from: usize, input: &[u8], stamp: u64) -> Token {
    until(ranks, |ranks| {
        // SAFETY: by the caller.
        unsafe { ranks[from].post_send(1 - from, input.as_ptr(), input.len(), stamp) }.unwrap()
    })
}

/// The caller keeps `output` until the receive has ended or is cancelled.
fn post_receive(at: &mut Box<dyn Transport>, from: usize, ahead: usize, output: &mut [u8], stamp: u64) {
    // SAFETY: by the caller.
    unsafe { at.post_receive(from, ahead, NonNull::new(output.as_mut_ptr()), output.len(), stamp) }.unwrap();
}

fn wait_for_send(ranks: &mut Ranks, from: usize, token: Token) {
    until(ranks, |ranks| ranks[from].test_send(1 - from, token).unwrap().then_some(()));
}

fn wait_for_receive(ranks: &mut Ranks, at: usize) -> Delivery {
    until(ranks, |ranks| Some(ranks[at].test_receive(1 - at).unwrap()).filter(|&it| it != Delivery::Pending))
}

pub fn direct_and_staged_ends_mix(make: Make) {
    let Some((_world, mut ranks, len)) = direct(make) else { return };
    for stamp in 0..24 {
        let (input, mut output) = (pattern(len, stamp), vec![0xEE; len + 1]);
        if stamp % 3 == 2 {
            post_receive(&mut ranks[1], 0, 0, &mut output[..len], stamp);
        }
        // A send must not need the receive.
        if stamp % 2 == 0 {
            let token = post_send(&mut ranks, 0, &input, stamp);
            wait_for_send(&mut ranks, 0, token);
        } else {
            until(&mut ranks, |ranks| try_send(&mut ranks[0], 1, len, stamp));
        }
        if stamp % 3 == 0 {
            receive(&mut ranks, 1, 0, len, stamp);
            continue;
        }
        post_receive(&mut ranks[1], 0, 0, &mut output[..len], stamp);
        assert_eq!(wait_for_receive(&mut ranks, 1), Delivery::Done);
        assert!(output[..len] == input && output[len] == 0xEE);
    }
}

/// All have one stamp, as in one call, and there are enough for tags to be used again. Every third is staged.
pub fn many_transfers_are_in_flight_both_ways(make: Make) {
    let Some((_world, mut ranks, len)) = direct(make) else { return };
    for round in 0..20 {
        let payload =
            |from: usize, place: usize| pattern(len - place, (100 * from + 10 * round + place) as u64);
        let mut outputs = vec![vec![vec![0; len]; QUEUE_DEPTH]; 2];
        let is_staged = |place: usize| (round + place).is_multiple_of(3);
        let both = || (0..QUEUE_DEPTH).flat_map(|place| [(0, place), (1, place)]);
        for (at, place) in both() {
            let data = NonNull::new(outputs[at][place].as_mut_ptr()).filter(|_| !is_staged(place));
            // SAFETY: the outputs outlive the round, which ends every receive.
            unsafe { ranks[at].post_receive(1 - at, place, data, len - place, 7) }.unwrap();
        }
        let inputs: Vec<_> = both().map(|(from, place)| (from, payload(from, place))).collect();
        let tokens: Vec<_> =
            inputs.iter().map(|(from, input)| (*from, post_send(&mut ranks, *from, input, 7))).collect();
        tokens.into_iter().rev().for_each(|(from, token)| wait_for_send(&mut ranks, from, token));
        for (at, place) in both() {
            let output = &mut outputs[at][place][..len - place];
            if is_staged(place) {
                let message = until(&mut ranks, |ranks| ranks[at].peek(1 - at).unwrap());
                // SAFETY: the message is lent until it is released.
                output.copy_from_slice(unsafe {
                    std::slice::from_raw_parts(message.data.as_ptr(), message.len)
                });
                ranks[at].release(1 - at).unwrap();
            } else {
                assert_eq!(wait_for_receive(&mut ranks, at), Delivery::Done);
            }
            assert!(*output == payload(1 - at, place), "round {round}, message {place}");
        }
    }
}

pub fn an_unexpected_message_is_not_written(make: Make) {
    let Some((_world, mut ranks, len)) = direct(make) else { return };
    for (sent, stamp, expected) in [(len, 2, 1), (len - 1, 3, 3), (3, 4, 4), (len, 6, 5)] {
        let mut output = vec![0xEE; len];
        post_receive(&mut ranks[1], 0, 0, &mut output, expected);
        send(&mut ranks, 0, 1, sent, stamp);
        assert_eq!(wait_for_receive(&mut ranks, 1), Delivery::Unexpected { len: sent, stamp });
        receive(&mut ranks, 1, 0, sent, stamp);
        assert!(output == vec![0xEE; len]);
    }
}

pub fn cancelled_memory_is_left_alone(make: Make) {
    let Some((mut world, mut other, len)) = direct(make) else { return };
    for (tries, receiver_cancels) in (0..6).flat_map(|tries| [(tries, false), (tries, true)]) {
        let mut ranks = (world.communicator)();
        // After this, receives with that stamp may begin before their headers.
        send(&mut ranks, 0, 1, len, 1);
        receive(&mut ranks, 1, 0, len, 1);
        let (mut input, mut output) = (pattern(len, 1), vec![0; MAX_POSTED_RECEIVES * len]);
        for (ahead, output) in output.chunks_mut(len).enumerate().filter(|_| receiver_cancels) {
            post_receive(&mut ranks[1], 0, ahead, output, 1);
        }
        post_send(&mut ranks, 0, &input, 1);
        (0..tries).for_each(|_| ranks.iter_mut().for_each(|rank| _ = rank.poll().unwrap()));
        ranks.iter_mut().for_each(|rank| rank.cancel());
        input.fill(0xDD);
        output.fill(0xEE);
        if receiver_cancels {
            try_send(&mut ranks[0], 1, len, 1);
        }
        // Others on the same connection go on.
        for stamp in 0..2 {
            send(&mut other, 0, 1, len, stamp);
            receive(&mut other, 1, 0, len, stamp);
        }
        assert!(output == vec![0xEE; output.len()]);
        if !receiver_cancels {
            try_receive(&mut ranks[1], 0, len, 1);
        }
    }
}
