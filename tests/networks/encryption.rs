//! `CCL_ENCRYPT`.

use crate::{
    as_rank, every_collective, expect, hosts::start, sends_and_receives, succeed, sum_until_failure,
};
use ccl::ErrorKind::RankLost;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use test_support::{Hosts, in_loopback_namespace, start_ranks};

const ENCRYPT: (&str, &str) = ("CCL_ENCRYPT", "1");

/// Records the packets of the calling test's namespace, which has the switch.
struct Recorder(OwnedFd);

impl Recorder {
    fn new() -> Self {
        let protocol = (libc::ETH_P_ALL as u16).to_be().into();
        // SAFETY: the call takes no pointer.
        let socket = unsafe { libc::socket(libc::AF_PACKET, libc::SOCK_RAW | libc::SOCK_CLOEXEC, protocol) };
        assert!(socket >= 0, "{}", std::io::Error::last_os_error());
        // SAFETY: the descriptor is new.
        Self(unsafe { OwnedFd::from_raw_fd(socket) })
    }

    /// The packets that have passed since the last call, as far as they fit into the socket.
    fn drain(&self, packets: &mut Vec<u8>) {
        let mut room = vec![0u8; 1 << 16];
        // SAFETY: the room has that length.
        let next = |room: &mut [u8]| unsafe {
            libc::recv(self.0.as_raw_fd(), room.as_mut_ptr().cast(), room.len(), libc::MSG_DONTWAIT)
        };
        while let Ok(len) = usize::try_from(next(&mut room)) {
            packets.extend(&room[..len]);
        }
    }
}

#[test]
#[ignore = "needs network-tools"]
fn nothing_of_start_up_data_or_errors_can_be_read_on_the_wire() {
    const DATA: &[u8] = b"these are the gradients";
    as_rank(|comm| {
        for copies in [1, 1000] {
            let mut bytes = if comm.rank() == 0 { DATA.repeat(copies) } else { vec![0; DATA.len() * copies] };
            comm.broadcast(&mut bytes, 0).unwrap();
            assert!(bytes == DATA.repeat(copies));
        }
        comm.barrier().unwrap();
        comm.shrink().unwrap();
    });
    in_loopback_namespace(|| {
        let hosts = Hosts::new(2);
        for (setting, is_readable) in [("0", true), ("1", false)] {
            let (recorder, mut packets) = (Recorder::new(), Vec::new());
            let mut ranks = start(&hosts, &[0, 1], &[("CCL_ENCRYPT", setting), ("CCL_REPRODUCIBLE", "1")]);
            let began = std::time::Instant::now();
            while ranks[1].wait(std::time::Duration::ZERO).is_none()
                && began.elapsed() < test_support::DEADLINE
            {
                recorder.drain(&mut packets);
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            succeed(ranks);
            recorder.drain(&mut packets);
            // The ranks compare their settings at the start, and a shrink is passed on as an error.
            for text in [&b"CCL_REPRODUCIBLE"[..], DATA, b"began to shrink"] {
                let is_seen = packets.windows(text.len()).any(|bytes| bytes == text);
                assert_eq!(is_seen, is_readable, "{}", text.escape_ascii());
            }
        }
    });
}

#[test]
#[ignore = "needs network-tools"]
fn every_call_is_right_and_the_survivors_of_a_killed_host_go_on() {
    as_rank(|comm| {
        every_collective(&comm, &[0, 5, 100_001]);
        sends_and_receives(&comm, &[3, 400_000]);
        expect(&sum_until_failure(&comm), RankLost, &["has died or exited"]);
        assert_eq!(comm.shrink().unwrap().survivors, [0, 1]);
    });
    in_loopback_namespace(|| {
        let hosts = Hosts::new(2);
        let mut ranks = start(&hosts, &[0, 0, 1, 1], &[ENCRYPT]);
        ranks.iter_mut().for_each(|rank| rank.wait_for_output("ready"));
        ranks.truncate(2);
        succeed(ranks);
    });
}

#[test]
#[ignore = "needs network-tools"]
fn a_job_that_cannot_be_encrypted_throughout_does_not_start() {
    as_rank(drop);
    in_loopback_namespace(|| {
        let hosts = Hosts::new(2);
        for (variable, words) in [
            (("CCL_ATL_TRANSPORT", "ofi"), "works only over tcp"),
            (("CCL_ATL_TRANSPORT", "mpi"), "works only over tcp"),
            (("CCL_JOB_KEY", "none"), "needs a job key"),
        ] {
            start(&hosts, &[0, 1], &[ENCRYPT, variable])
                .into_iter()
                .for_each(|rank| _ = rank.finish().failure(&[words]));
        }
        for settings in [["0", "1"], ["1", "0"]] {
            let mut ranks = start_ranks(2, |rank, command| {
                _ = hosts.enter(rank, command).env("CCL_ENCRYPT", settings[rank])
            });
            ranks.remove(1).finish().failure(&["only one of the two ends has CCL_ENCRYPT=1"]);
        }
    });
}
