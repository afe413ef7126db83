//! Runs every algorithm over a transport that takes all the liberties of direct transfers, and compares the result
//! with that of steps that run one by one, which is what the checker proves.

use ccl_core::algorithms::serving;
use ccl_core::executor::{Cursor, Executor, Progress, Schedule};
use ccl_core::selection::{Choice, Method, Problem};
use ccl_core::transport::{Buffers, Delivery, MAX_POSTED_RECEIVES, Message, QUEUE_DEPTH, Token, Transport};
use ccl_core::{Call, Collective, Collective::*, DataType, Result, Topology};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use std::collections::{BTreeMap, VecDeque};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

const MESSAGE_BYTES: usize = 4096;

/// Messages, each with its stamp.
type Queue = VecDeque<(Vec<u8>, u64)>;

#[derive(Default)]
struct Wires {
    /// By sender and receiver.
    queues: BTreeMap<(usize, usize), Queue>,
    /// The most that one rank has had at once.
    open_sends: usize,
    posted_receives: usize,
}

/// A receive spoils its memory when it is posted, and fills it as late as it can. A send checks when it completes
/// that its memory has not changed.
struct Hostile {
    rank: usize,
    is_direct: bool,
    wires: Arc<Mutex<Wires>>,
    random: SmallRng,
    rooms: BTreeMap<usize, Vec<u8>>,
    sends: BTreeMap<Token, (usize, Vec<u8>)>,
    tokens: Token,
    /// By peer and by the number of the message: the address and length.
    receives: BTreeMap<(usize, usize), (usize, usize)>,
    released: BTreeMap<usize, usize>,
}

impl Hostile {
    fn queue<T>(&self, from: usize, to: usize, work: impl FnOnce(&mut Queue) -> T) -> T {
        work(self.wires.lock().unwrap().queues.entry((from, to)).or_default())
    }

    fn is_full(&self, peer: usize) -> bool {
        self.queue(self.rank, peer, |queue| queue.len() == QUEUE_DEPTH)
    }

    fn oldest(&self, peer: usize) -> (usize, usize) {
        (peer, self.released.get(&peer).copied().unwrap_or(0))
    }
}

// SAFETY: rooms and messages are vectors that it keeps until they are committed or released.
unsafe impl Transport for Hostile {
    fn reserve(&mut self, peer: usize, len: usize) -> Result<Option<NonNull<u8>>> {
        let is_full = self.is_full(peer);
        let room = self.rooms.entry(peer).or_insert_with(|| vec![0; len]);
        Ok(NonNull::new(room.as_mut_ptr()).filter(|_| !is_full))
    }

    fn commit(&mut self, peer: usize, _len: usize, stamp: u64) -> Result<()> {
        let room = self.rooms.remove(&peer).unwrap();
        self.queue(self.rank, peer, |queue| queue.push_back((room, stamp)));
        Ok(())
    }

    fn peek(&mut self, peer: usize) -> Result<Option<Message>> {
        assert!(!self.receives.contains_key(&self.oldest(peer)), "peeks a message that was posted for");
        let lend = |(bytes, stamp): &mut (Vec<u8>, u64)| Message {
            data: NonNull::new(bytes.as_mut_ptr()).unwrap(),
            len: bytes.len(),
            stamp: *stamp,
        };
        Ok(self.queue(peer, self.rank, |queue| queue.front_mut().map(lend)))
    }

    fn release(&mut self, peer: usize) -> Result<()> {
        self.queue(peer, self.rank, VecDeque::pop_front).unwrap();
        *self.released.entry(peer).or_default() += 1;
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<usize>> {
        Ok(None)
    }

    fn any_waiting(&mut self, _first: usize) -> Result<Option<usize>> {
        Ok(None)
    }

    fn prefers_direct(&self, _peer: usize, _len: usize) -> bool {
        self.is_direct
    }

    unsafe fn post_send(
        &mut self,
        peer: usize,
        data: *const u8,
        len: usize,
        stamp: u64,
    ) -> Result<Option<Token>> {
        if self.is_full(peer) {
            return Ok(None);
        }
        // SAFETY: the memory is lent.
        let bytes = unsafe { std::slice::from_raw_parts(data, len) }.to_vec();
        self.queue(self.rank, peer, |queue| queue.push_back((bytes.clone(), stamp)));
        self.tokens += 1;
        self.sends.insert(self.tokens, (data as usize, bytes));
        let wires = &mut *self.wires.lock().unwrap();
        wires.open_sends = wires.open_sends.max(self.sends.len());
        Ok(Some(self.tokens))
    }

    fn test_send(&mut self, _peer: usize, token: Token) -> Result<bool> {
        if self.random.random_ratio(2, 3) {
            return Ok(false);
        }
        let (address, bytes) = self.sends.remove(&token).unwrap();
        // SAFETY: the memory is lent until now.
        let now = unsafe { std::slice::from_raw_parts(address as *const u8, bytes.len()) };
        assert!(now == bytes, "the memory of an open send was written");
        Ok(true)
    }

    unsafe fn post_receive(
        &mut self,
        peer: usize,
        ahead: usize,
        data: Option<NonNull<u8>>,
        len: usize,
        _: u64,
    ) -> Result<()> {
        assert!(ahead < MAX_POSTED_RECEIVES);
        let Some(data) = data else { return Ok(()) };
        // SAFETY: the memory is lent.
        unsafe { data.write_bytes(0xEE, len) };
        let place = (peer, self.oldest(peer).1 + ahead);
        assert!(self.receives.insert(place, (data.as_ptr() as usize, len)).is_none());
        let wires = &mut *self.wires.lock().unwrap();
        wires.posted_receives = wires.posted_receives.max(self.receives.len());
        Ok(())
    }

    fn test_receive(&mut self, peer: usize) -> Result<Delivery> {
        if self.queue(peer, self.rank, |queue| queue.is_empty()) || self.random.random_ratio(2, 3) {
            return Ok(Delivery::Pending);
        }
        let (address, len) = self.receives.remove(&self.oldest(peer)).unwrap();
        // SAFETY: the memory is lent until now.
        let memory = unsafe { std::slice::from_raw_parts_mut(address as *mut u8, len) };
        self.queue(peer, self.rank, |queue| memory.copy_from_slice(&queue[0].0));
        self.release(peer).map(|()| Delivery::Done)
    }
}

impl Drop for Hostile {
    fn drop(&mut self) {
        assert!(std::thread::panicking() || self.sends.is_empty() && self.receives.is_empty());
    }
}

/// Gives every rank's buffer, whose first half is the input, and the most sends and receives that were open.
fn run(
    collective: Collective,
    choice: Choice,
    topology: &Topology,
    in_place: bool,
    is_direct: bool,
) -> (Vec<Vec<u32>>, [usize; 2]) {
    let (size, count) = (topology.size(), 7 * MESSAGE_BYTES / 4 + 300);
    let whole = size * count;
    let wires = Arc::<Mutex<Wires>>::default();
    let mut buffers: Vec<Vec<u32>> =
        (0..size as u32).map(|rank| (rank << 20..).take(2 * whole).collect()).collect();
    let start = |(rank, buffer): (usize, &mut Vec<u32>)| {
        let (base, own) = (buffer.as_mut_ptr(), rank * count);
        let (input, output) = match collective {
            _ if !in_place => (0, whole),
            Allgather | Gather => (own, 0),
            ReduceScatter | Scatter => (0, own),
            _ => (0, 0),
        };
        let counts: Vec<_> = (0..size).map(|other| count - (rank + other) * 1000).collect();
        let count = if matches!(collective, Allreduce | Reduce | Broadcast) { whole } else { count };
        let call = Call::new(
            collective,
            base.wrapping_add(input).cast(),
            base.wrapping_add(output).cast(),
            count,
            DataType::U32,
        );
        let call =
            if collective == Alltoallv { call.with_counts(&counts, &counts) } else { call.with_root(1) };
        let transport = Hostile {
            rank,
            is_direct,
            wires: wires.clone(),
            random: SmallRng::seed_from_u64(rank as u64),
            rooms: BTreeMap::new(),
            sends: BTreeMap::new(),
            tokens: 0,
            receives: BTreeMap::new(),
            released: BTreeMap::new(),
        };
        let schedule = Arc::new(Schedule::new(&call, choice, topology, rank).unwrap());
        (Executor::new(Box::new(transport), false), schedule, Cursor::new(Buffers::of(&call, 1)))
    };
    let mut ranks: Vec<_> = buffers.iter_mut().enumerate().map(start).collect();
    let mut random = SmallRng::seed_from_u64(size as u64);
    for _ in 0..100_000 {
        let rank = random.random_range(0..ranks.len());
        let (executor, schedule, cursor) = &mut ranks[rank];
        // SAFETY: the buffers have room for any collective, and outlive the executors.
        if unsafe { executor.advance(schedule, cursor) }.unwrap() == Progress::Done {
            ranks.remove(rank);
        }
        if ranks.is_empty() {
            let wires = wires.lock().unwrap();
            assert!(wires.queues.values().all(VecDeque::is_empty));
            return (buffers, [wires.open_sends, wires.posted_receives]);
        }
    }
    panic!("deadlock");
}

#[test]
fn transfers_in_flight_give_the_same_result_as_one_step_at_a_time() {
    for collective in
        [Allreduce, Reduce, ReduceScatter, Broadcast, Allgather, Alltoall, Alltoallv, Gather, Scatter]
    {
        let mut most_open = [0; 2];
        for (algorithm, size) in
            serving(collective).flat_map(|algorithm| [(algorithm, 2), (algorithm, 3), (algorithm, 4)])
        {
            let topology = Topology::new(0..size);
            let choice = Problem::of_f32(collective, 1 << 20, &topology).by(Method::flat(algorithm));
            for (in_place, message_bytes) in
                [(false, MESSAGE_BYTES), (true, MESSAGE_BYTES), (true, 3 * MESSAGE_BYTES)]
            {
                let (choice, in_place) =
                    (Choice { message_bytes, ..choice }, in_place && collective != Alltoallv);
                let (expected, _) = run(collective, choice, &topology, in_place, false);
                let (got, open) = run(collective, choice, &topology, in_place, true);
                assert!(
                    got == expected,
                    "{collective} by {} on {size} ranks, in place {in_place}",
                    algorithm.name
                );
                most_open = [0, 1].map(|kind| most_open[kind].max(open[kind]));
            }
        }
        // The messages of a reduce-scatter are all operands, which no receive puts into the caller's memory.
        assert!(
            most_open[0] >= 3 && (most_open[1] >= 3 || collective == ReduceScatter),
            "{collective}: {most_open:?}"
        );
    }
}
