//! A client of PMI-1, whose requests and answers are lines of `name=value` words on the socket `PMI_FD`.
//!
//! A process has only this one connection, and the program's own MPI may want it later. So it is borrowed: every
//! answer is read, nothing past it is, and `finalize` is sent at exit, and only if nobody else has.

use super::variables::Variables;
use crate::{
    bootstrap::{connect::Waiter, kvs::Kvs},
    socket,
};
use ccl_core::sync::Mutex;
use ccl_core::{Result, error};
use rustix::{
    event::{PollFd, PollFlags},
    fs::fstat,
    net::{AddressFamily, sockopt::socket_domain},
};
use std::{
    os::fd::{BorrowedFd, RawFd},
    sync::OnceLock,
    time::Duration,
};

const PEER: &str = "the launcher through PMI_FD";
const MAX_LINE: usize = 8192;

/// Who borrowed which socket.
#[derive(PartialEq)]
struct PmiSocket {
    pid: u32,
    descriptor: RawFd,
    inode: u64,
}

static PMI_SOCKET: OnceLock<PmiSocket> = OnceLock::new();
static STATE: Mutex<State> = Mutex::new(State { job: String::new(), sessions: 0, unanswered: false });

struct State {
    /// The name of the job's key-value space.
    job: String,
    sessions: u64,
    /// Whether a wait for an answer was given up, so that the next line would be the wrong one.
    unanswered: bool,
}

pub struct Pmi {
    descriptor: RawFd,
    /// MPICH's and Intel's launchers publish names at once. Others need a barrier, which hides who is late.
    publishes: bool,
}

/// Whether the launcher is MPICH's or Intel's.
pub(super) fn is_hydra(variables: Variables) -> bool {
    variables.has("MPI_LOCALNRANKS")
}

impl Pmi {
    pub(super) fn new(variables: Variables) -> Result<Self> {
        let descriptor = variables.number("PMI_FD", 0..=RawFd::MAX as usize)? as RawFd;
        Ok(Self { descriptor, publishes: is_hydra(variables) })
    }
}

impl PmiSocket {
    /// What is open under `descriptor` now, if that is a Unix socket.
    fn of(descriptor: RawFd) -> Option<(Self, BorrowedFd<'static>)> {
        // SAFETY: the launcher opened it for this process; the calls below find out if it has been closed.
        let socket = unsafe { BorrowedFd::borrow_raw(descriptor) };
        socket_domain(socket).ok().filter(|family| *family == AddressFamily::UNIX)?;
        Some((Self { pid: std::process::id(), descriptor, inode: fstat(socket).ok()?.st_ino }, socket))
    }
}

impl Kvs for Pmi {
    fn broadcast(&mut self, root_id: Option<&str>, waiter: &mut Waiter) -> Result<Vec<u8>> {
        let pmi_socket = PmiSocket::of(self.descriptor)
            .filter(|(now, _)| PMI_SOCKET.get().is_none_or(|first| first == now));
        let Some((pmi_socket, socket)) = pmi_socket else {
            return Err(error!(
                Startup,
                "PMI_FD={} is not this process's connection to the launcher: MPI_Finalize has closed it, or the \
                 process is a rank's child",
                self.descriptor
            ));
        };
        let mut state = STATE.lock();
        if PMI_SOCKET.set(pmi_socket).is_ok() {
            // SAFETY: the handler lives as long as this library, and does not unwind.
            unsafe { libc::atexit(finalize) };
            state.expect(socket, "init pmi_version=1 pmi_subversion=1", "cmd", waiter)?;
            state.job = state.expect(socket, "get_my_kvsname", "kvsname", waiter)?;
        }
        state.sessions += 1;
        let (job, key) = (state.job.clone(), format!("ccl-rs-{}", state.sessions));
        let posted = if self.publishes {
            if let Some(root_id) = root_id {
                let publish = format!("publish_name service={key}-{job} port={root_id}");
                state.expect(socket, &publish, "cmd", waiter)?;
            }
            let lookup = format!("lookup_name service={key}-{job}");
            waiter.poll(PEER, |waiter| Ok(field(&state.ask(socket, &lookup, waiter)?, "port")))?
        } else {
            if let Some(root_id) = root_id {
                let put = format!("put kvsname={job} key={key} value={root_id}");
                state.expect(socket, &put, "cmd", waiter)?;
            }
            waiter.missing.clear();
            state.expect(socket, "barrier_in", "cmd", waiter)?;
            state.expect(socket, &format!("get kvsname={job} key={key}"), "value", waiter)?
        };
        Ok(posted.into_bytes())
    }
}

impl State {
    fn ask(&mut self, socket: BorrowedFd, command: &str, waiter: &mut Waiter) -> Result<String> {
        if std::mem::replace(&mut self.unanswered, true) {
            return Err(error!(Startup, "an earlier start-up left a request to {PEER} unanswered"));
        }
        waiter.send(socket, format!("cmd={command}\n").as_bytes(), PEER)?;
        let mut line = Vec::new();
        while line.last() != Some(&b'\n') {
            if line.len() == MAX_LINE {
                return Err(error!(Startup, "a line from {PEER} is longer than {MAX_LINE} bytes"));
            }
            let mut byte = [0];
            waiter.receive(socket, &mut byte, PEER)?;
            line.extend(byte);
        }
        self.unanswered = false;
        Ok(String::from_utf8_lossy(&line).into_owned())
    }

    /// The field `name` of an answer that has to be a success.
    fn expect(
        &mut self,
        socket: BorrowedFd,
        command: &str,
        name: &str,
        waiter: &mut Waiter,
    ) -> Result<String> {
        let answer = self.ask(socket, command, waiter)?;
        field(&answer, name).ok_or_else(|| {
            // The rest of a command may hold the job's key.
            let verb = command.split(' ').next().unwrap_or(command);
            error!(Startup, "asked to {verb}, {PEER} answered: {}", answer.trim())
        })
    }
}

/// A field of an answer, unless that reports a failure.
fn field(answer: &str, name: &str) -> Option<String> {
    let value =
        |name| answer.split_whitespace().filter_map(|word| word.split_once('=')).find(|word| word.0 == name);
    value(name).filter(|_| value("rc").is_none_or(|(_, code)| code == "0")).map(|(_, value)| value.to_owned())
}

/// A launcher ends the whole job when a rank that has spoken to it exits without this.
extern "C" fn finalize() {
    let Some(first) = PMI_SOCKET.get() else { return };
    if let Some((_, socket)) = PmiSocket::of(first.descriptor).filter(|(now, _)| now == first)
        && STATE.try_lock().is_some_and(|state| !state.unanswered)
        && socket::send_some(socket, b"cmd=finalize\n").is_ok()
    {
        socket::wait(&mut [PollFd::new(&socket, PollFlags::IN)], Some(Duration::from_secs(5)));
        let _ = socket::receive_some(socket, &mut [0; 256]);
    }
}

#[test]
fn fields_of_answers() {
    assert_eq!(field("cmd=get_result rc=0 msg=success value=a=b\n", "value").as_deref(), Some("a=b"));
    assert_eq!(field("cmd=lookup_result  port=x\n", "port").as_deref(), Some("x"));
    assert_eq!(field("cmd=get_result rc=-1 value=unknown\n", "value"), None);
    assert_eq!(field("= == value\n", "value"), None);
}

#[test]
fn random_answers_give_only_their_own_words() {
    use rand::{SeedableRng, rngs::SmallRng, seq::IndexedRandom};
    let mut random = SmallRng::seed_from_u64(0);
    let pieces = ["value", "value=", "rc=", "=", " ", " ", "0", "1", "\0", "é", "\n"];
    for _ in 0..10_000 {
        let answer: String = (0..8).flat_map(|_| pieces.choose(&mut random).copied()).collect();
        if let Some(value) = field(&answer, "value") {
            assert!(answer.split_whitespace().any(|word| word == format!("value={value}")), "{answer:?}");
        }
    }
}
