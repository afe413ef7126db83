//! One sleeping thread in each process, which hands its neighbours the descriptors of shared memory over an
//! abstract Unix socket. Both ends check that the other is the same user.

use super::{mapping::memory_file, process::Process};
use crate::socket::{self, Poller, RETRY, Reserve, Uninherited, is_same_user, random, wait};
use ccl_core::comm::Report;
use ccl_core::sync::{Condvar, Mutex};
use ccl_core::{Error, ErrorExt, Result, error, fork::PerProcess, log, thread};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, *};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeSet, HashMap};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};

const NAME_PREFIX: &str = "ccl-rs.fd-server.";
const VERSION: &str = env!("CARGO_PKG_VERSION");
const MAX_ANSWER: usize = 128 << 10;
const ON_WAIT_INTERVAL: Duration = Duration::from_millis(20);

/// Connections that have not asked yet. More wait in the backlog, so that descriptors do not run out.
const MAX_WAITING: usize = 32;

type OnWait<'a> = &'a mut dyn FnMut() -> Result<()>;

#[derive(Serialize, Deserialize)]
enum Question {
    /// First, so that every version of `ccl doctor` can ask it.
    Report,
    ProcessPage,
    Segment {
        id: u64,
        rank: usize,
    },
    /// [`Question::Report`] as data, which only the same version of the library can read.
    Details {
        version: String,
    },
}

#[derive(Serialize, Deserialize)]
enum Answer {
    Report(String),
    /// With a descriptor.
    Memory,
    NotYet,
    Failed(Error),
    Details(Report),
}

struct Offer {
    memory: Result<OwnedFd>,
    /// The ranks that have yet to fetch it.
    awaited: BTreeSet<usize>,
}

/// Names a process on its host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DescriptorServerAddress {
    pub pid: u32,
    /// Random, and so the process's name on any host.
    pub nonce: u64,
}

pub struct DescriptorServer {
    pub address: DescriptorServerAddress,
    pub process: Arc<Process>,
    page: OwnedFd,
    offers: Mutex<HashMap<u64, Offer>>,
    fetched: Condvar,
    neighbours: Mutex<HashMap<u64, Weak<Process>>>,
}

/// A descriptor that a neighbour can fetch under this `id`.
pub struct Offered {
    server: &'static DescriptorServer,
    pub id: u64,
}

impl Drop for Offered {
    fn drop(&mut self) {
        self.server.offers.lock().remove(&self.id);
    }
}

impl DescriptorServer {
    /// This process's descriptor server, started at the first use.
    pub fn get() -> Result<&'static Self> {
        static DESCRIPTOR_SERVER: PerProcess<Mutex<Option<&'static DescriptorServer>>> = PerProcess::new();
        match &mut *DESCRIPTOR_SERVER.get().lock() {
            Some(descriptor_server) => Ok(descriptor_server),
            none => Ok(none.insert(Self::start()?)),
        }
    }

    fn start() -> Result<&'static Self> {
        let address =
            DescriptorServerAddress { pid: std::process::id(), nonce: u64::from_ne_bytes(random()?) };
        let page = memory_file(Process::BYTES)?;
        let process = Arc::new(Process::map(&page)?);
        let listener = Uninherited::open(new_socket).and_then(|socket| {
            bind(&socket, &address.socket_address()?)?;
            listen(&socket, i32::MAX).map(|()| socket)
        });
        let listener = listener.map_err(Error::system("listen for the other ranks of this host"))?;
        let (poller, reserve) = (Poller::new()?, Reserve::new());
        let (offers, fetched, neighbours) = Default::default();
        let descriptor_server = Self { address, process, page, offers, fetched, neighbours };
        let (started, has_started) = mpsc::sync_channel(1);
        thread::spawn("ccl-fd-server", move || {
            let descriptor_server: &Self = Box::leak(Box::new(descriptor_server));
            if let Err(cause) = descriptor_server.process.tie_to_this_thread() {
                log!(
                    Warn,
                    "this host's ranks will notice this one's death only by timing out: set_robust_list: {cause}"
                );
            }
            let _ = started.send(descriptor_server);
            descriptor_server.serve(&listener, poller, reserve);
        })?;
        has_started.recv().map_err(Error::system("start the descriptor server"))
    }

    /// A caller needs a descriptor only until it has its answer, so the reserve serves all of them in turn.
    fn serve(&self, listener: &Uninherited, mut poller: Poller, mut reserve: Reserve) {
        let mut waiting = Vec::new();
        poller.add(listener);
        loop {
            let accepted = match waiting.len() {
                MAX_WAITING.. => Err(Errno::AGAIN),
                _ => reserve.accept(listener, true),
            };
            let limit = match accepted {
                Ok(Some(caller)) => {
                    poller.add(&caller);
                    waiting.extend(Some(caller).filter(|caller| is_same_user(caller)));
                    Some(Duration::ZERO)
                }
                Ok(None) => None,
                Err(_) => Some(RETRY),
            };
            waiting.retain(|caller| {
                let mut question = [0; 64];
                let heard = recv(caller, &mut question, RecvFlags::empty());
                if let Some(question) =
                    heard.ok().and_then(|(len, _)| postcard::from_bytes(&question[..len]).ok())
                {
                    self.answer(caller, question);
                }
                heard == Err(Errno::AGAIN)
            });
            reserve.restore();
            poller.wait(limit);
        }
    }

    /// Gives whether the answer was sent.
    fn answer(&self, caller: &Uninherited, question: Question) -> bool {
        let (id, rank) = match question {
            Question::Report => {
                let report = ccl_core::comm::report().to_string().chars().take(MAX_ANSWER / 2).collect();
                return send_message(caller, &Answer::Report(report), None);
            }
            Question::Details { version } => {
                return version == VERSION && send_message(caller, &Answer::Details(short_report()), None);
            }
            Question::ProcessPage => return send_message(caller, &Answer::Memory, Some(self.page.as_fd())),
            Question::Segment { id, rank } => (id, rank),
        };
        let mut offers = self.offers.lock();
        let Some(offer) = offers.get_mut(&id) else { return send_message(caller, &Answer::NotYet, None) };
        let sent = match &offer.memory {
            Ok(memory) => send_message(caller, &Answer::Memory, Some(memory.as_fd())),
            Err(error) => send_message(caller, &Answer::Failed(error.clone()), None),
        };
        if sent && offer.awaited.remove(&rank) && offer.awaited.is_empty() {
            self.fetched.notify_all();
        }
        sent
    }

    /// Hands `memory`, or the reason that there is none, to each of `ranks`. Returns once they have it or
    /// `still_awaited` has struck them off.
    pub(super) fn offer(
        &self,
        id: u64,
        memory: Result<OwnedFd>,
        ranks: BTreeSet<usize>,
        still_awaited: &mut dyn FnMut(&mut BTreeSet<usize>) -> Result<()>,
    ) -> Result<()> {
        self.offers.lock().insert(id, Offer { memory, awaited: ranks });
        let result = loop {
            let unfetched = |offers: &mut HashMap<u64, Offer>| {
                offers.get(&id).is_some_and(|offer| !offer.awaited.is_empty())
            };
            let waited = self.fetched.wait_timeout_while(self.offers.lock(), ON_WAIT_INTERVAL, unfetched);
            let awaited = waited.0.get(&id).map(|offer| offer.awaited.clone());
            let mut awaited = awaited.unwrap_or_default();
            let checked = if awaited.is_empty() { Ok(()) } else { still_awaited(&mut awaited) };
            if checked.is_err() || awaited.is_empty() {
                break checked;
            }
        };
        self.offers.lock().remove(&id);
        result
    }

    /// Lets `rank` fetch `descriptor` once, for as long as the result lives.
    pub fn offer_to(&'static self, rank: usize, descriptor: OwnedFd) -> Result<Offered> {
        let id = u64::from_ne_bytes(random()?);
        self.offers.lock().insert(id, Offer { memory: Ok(descriptor), awaited: [rank].into() });
        Ok(Offered { server: self, id })
    }

    /// The page of another process, or `None` if trying shows that it shares no memory with this one.
    pub fn neighbour(
        &self,
        address: DescriptorServerAddress,
        on_wait: OnWait,
    ) -> Result<Option<Arc<Process>>> {
        if address == self.address {
            return Ok(Some(self.process.clone()));
        }
        if let Some(known) = self.neighbours.lock().get(&address.nonce).and_then(Weak::upgrade) {
            return Ok(Some(known));
        }
        let Some((_, Some(page))) = address.ask(&Question::ProcessPage, on_wait)? else { return Ok(None) };
        let (process, mut neighbours) = (Arc::new(Process::map(page)?), self.neighbours.lock());
        neighbours.retain(|_, known| known.strong_count() > 0);
        neighbours.insert(address.nonce, Arc::downgrade(&process));
        Ok(Some(process))
    }
}

impl DescriptorServerAddress {
    fn socket_address(self) -> rustix::io::Result<SocketAddrUnix> {
        SocketAddrUnix::new_abstract_name(format!("{NAME_PREFIX}{}.{:x}", self.pid, self.nonce).as_bytes())
    }

    /// The descriptor servers in this network namespace, by rising pid.
    pub fn all() -> Result<Vec<Self>> {
        let sockets = std::fs::read("/proc/net/unix").map_err(Error::system("list Unix sockets"))?;
        let parse = |word: &str| {
            let (pid, nonce) = word.strip_prefix('@')?.strip_prefix(NAME_PREFIX)?.split_once('.')?;
            Some((pid.parse().ok()?, u64::from_str_radix(nonce, 16).ok()?))
        };
        // A server's connections are listed under its name too.
        let found: BTreeSet<_> =
            String::from_utf8_lossy(&sockets).split_whitespace().filter_map(parse).collect();
        Ok(found.into_iter().map(|(pid, nonce)| Self { pid, nonce }).collect())
    }

    /// The process's flight records, in words.
    pub fn report(self, on_wait: OnWait) -> Result<String> {
        match self.ask(&Question::Report, on_wait)? {
            Some((Answer::Report(report), _)) => Ok(report),
            _ => Err(error!(InvalidArgument, "process {} has ended, or belongs to another user", self.pid)),
        }
    }

    /// The same as data. `None` if the process has another version of the library, or does not answer.
    pub fn details(self, on_wait: OnWait) -> Result<Option<Report>> {
        match self.ask(&Question::Details { version: VERSION.into() }, on_wait)? {
            Some((Answer::Details(report), _)) => Ok(Some(report)),
            _ => Ok(None),
        }
    }

    /// Waits for the process to offer a communicator's memory. `on_wait` has to notice if it dies.
    pub fn fetch_segment(self, id: u64, rank: usize, on_wait: OnWait) -> Result<OwnedFd> {
        let (began, mut pause) = (Instant::now(), Duration::from_micros(10));
        loop {
            match self.ask(&Question::Segment { id, rank }, on_wait)? {
                Some((Answer::Memory, Some(memory))) => return Ok(memory),
                Some((Answer::Failed(error), _)) => return Err(error),
                _ => on_wait()?,
            }
            std::thread::sleep(pause);
            // Many ranks that ask often would keep the process from getting ready.
            pause = (pause * 2).min(ON_WAIT_INTERVAL.max(socket::pause(began.elapsed())));
        }
    }

    /// `None` if nobody of this user's answers there.
    fn ask(self, question: &Question, on_wait: OnWait) -> Result<Option<(Answer, Option<OwnedFd>)>> {
        let failed = |cause| Error::system(format_args!("reach process {} on this host", self.pid))(cause);
        let (socket, address) = (new_socket().map_err(failed)?, self.socket_address().map_err(failed)?);
        let mut connected = connect(&socket, &address);
        while connected == Err(Errno::AGAIN) {
            on_wait()?;
            std::thread::sleep(Duration::from_millis(1));
            connected = connect(&socket, &address);
        }
        if connected.is_err() || !is_same_user(&socket) || !send_message(&socket, question, None) {
            return Ok(None);
        }
        let mut bytes = vec![
            0;
            if matches!(question, Question::Report | Question::Details { .. }) {
                MAX_ANSWER
            } else {
                4096
            }
        ];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut extras = RecvAncillaryBuffer::new(&mut space);
        let received = loop {
            wait(&mut [PollFd::new(&socket, PollFlags::IN)], Some(ON_WAIT_INTERVAL));
            match recvmsg(&socket, &mut [IoSliceMut::new(&mut bytes)], &mut extras, RecvFlags::CMSG_CLOEXEC) {
                Ok(received) if received.flags.contains(ReturnFlags::CTRUNC) => {
                    return Err(failed(Errno::MFILE));
                }
                Ok(received) => break received,
                Err(Errno::AGAIN | Errno::INTR) => on_wait()?,
                Err(_) => return Ok(None),
            }
        };
        let descriptor = extras.drain().find_map(|extra| match extra {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        Ok(postcard::from_bytes(&bytes[..received.bytes]).ok().map(|answer| (answer, descriptor)))
    }
}

/// As much of this process's report as fits into an answer.
fn short_report() -> Report {
    let mut report = ccl_core::comm::report();
    let (count, mut bytes) = (report.communicators.len(), 0);
    report.communicators.retain(|comm| {
        bytes += postcard::to_stdvec(comm).map_or(0, |encoded| encoded.len());
        bytes < MAX_ANSWER - 64
    });
    report.omitted += count - report.communicators.len();
    report
}

fn new_socket() -> rustix::io::Result<OwnedFd> {
    socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )
}

fn send_message(socket: impl AsFd, message: &impl Serialize, descriptor: Option<BorrowedFd>) -> bool {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut extras = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        extras.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    let bytes = postcard::to_stdvec(message).unwrap_or_default();
    net::sendmsg(socket, &[IoSlice::new(&bytes)], &mut extras, SendFlags::NOSIGNAL).is_ok()
}
