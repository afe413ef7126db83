//! Proves a set of plans by running them on symbols: no deadlock with bounded queues and send buffers, each input counted
//! once, the same order of reducing on all ranks, nothing left in a queue, and safe in place, also where
//! peers read the buffers themselves.

use super::loans::Loans;
use super::{Form, Place, Plan, Step};
use crate::{Collective, Topology, topology::few_slots, transport::QUEUE_DEPTH};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};

/// What a proof found out besides correctness.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Proof {
    /// Every element is a left reduce of the ranks in order.
    pub in_rank_order: bool,
    /// A hash of the tree of reduces, if it is the same for every element, whichever block that lies in.
    pub order: Option<u64>,
}

/// The contents of one block.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Symbol {
    chunk: usize,
    /// The block of the inputs that it comes from.
    block: usize,
    /// A bit for each rank that is in it, and how many inputs that took.
    ranks: u64,
    inputs: usize,
    /// A hash of the tree of reduces.
    order: u64,
    form: Form,
}

fn join(left: u64, right: u64) -> u64 {
    let mix = |value: u64| (value ^ value >> 31).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mix(mix(mix(left)) ^ right)
}

/// Input, output, and the scratch of final and of partial values.
const AREAS: usize = 4;

type Message = Rc<[Symbol]>;

struct World<'a> {
    collective: Collective,
    root: usize,
    topology: &'a Topology,
    plans: &'a [Plan],
    in_place: bool,
    scratch_copies: Vec<usize>,
    memory: Vec<Vec<Option<Symbol>>>,
    /// By sender, then receiver.
    queues: Vec<Vec<VecDeque<Message>>>,
    /// For each rank, what it has written into its send buffer. A slot is taken while any queue holds its message.
    send_buffers: Vec<Vec<Weak<[Symbol]>>>,
    /// If the buffers lie in windows.
    loans: Option<Loans>,
}

macro_rules! ensure {
    ($holds:expr, $($otherwise:tt)+) => {
        if !$holds {
            return Err(format!($($otherwise)+));
        }
    };
}

/// Proves `plans`, one for each rank, for one chunk and for a full pipeline, in place and out of place.
pub fn prove(
    collective: Collective,
    root: usize,
    topology: &Topology,
    plans: &[Plan],
) -> Result<Proof, String> {
    ensure!(plans.len() <= u64::BITS as usize, "proves up to 64 ranks");
    ensure!(plans.iter().all(|plan| plan.shape == plans[0].shape), "the ranks' shapes differ");
    let depth = plans.iter().map(Plan::depth).max().unwrap_or(0);
    let mut orders = Vec::new();
    for (chunks, in_place) in [(1, false), (1, true), (depth + QUEUE_DEPTH + 2, true)] {
        let in_place = in_place && collective != Collective::Alltoallv;
        let scratch_copies = plans.iter().map(Plan::scratch_copies).collect();
        let memory = vec![vec![None; chunks * AREAS * plans[0].shape.blocks]; plans.len()];
        let queues = vec![vec![VecDeque::new(); plans.len()]; plans.len()];
        let send_buffers = vec![Vec::new(); plans.len()];
        // Chunks do not share memory, so one of them shows all there is to see of lending.
        let may_lend = !in_place || plans[0].shape.lends_in_place && topology.is_one_host();
        let loans = (may_lend && chunks == 1).then(|| Loans::new(plans.len()));
        let mut world = World {
            collective,
            root,
            topology,
            plans,
            in_place,
            scratch_copies,
            memory,
            queues,
            send_buffers,
            loans,
        };
        let context = |fault| format!("{chunks} chunks, in place {in_place}: {fault}");
        orders.extend(world.run(chunks).and_then(|()| world.check_outputs(chunks)).map_err(context)?);
    }
    let ranked = (0..plans.len() as u64).reduce(join);
    Ok(Proof {
        in_rank_order: orders.iter().all(|&order| Some(order) == ranked),
        order: orders.first().copied().filter(|first| orders.iter().all(|order| order == first)),
    })
}

impl World<'_> {
    fn run(&mut self, chunks: usize) -> Result<(), String> {
        let mut orders: Vec<_> = self.plans.iter().map(|plan| plan.in_order(chunks).peekable()).collect();
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for (rank, in_order) in orders.iter_mut().enumerate() {
                while let Some((step, chunk)) = in_order.next_if(|(step, _)| self.is_ready(rank, step)) {
                    self.execute(rank, step, chunk)
                        .map_err(|fault| format!("rank {rank}, {step:?}: {fault}"))?;
                    moved = true;
                }
            }
        }
        let stuck = orders.iter_mut().enumerate().find_map(|(rank, rest)| Some((rank, rest.next()?)));
        ensure!(stuck.is_none(), "deadlock at {stuck:?}");
        ensure!(self.queues.iter().flatten().all(VecDeque::is_empty), "a message is never received");
        Ok(())
    }

    fn is_ready(&self, rank: usize, step: &Step) -> bool {
        let queued = |from: usize, to: usize| self.queues[from][to].len();
        step.senders().all(|from| queued(from, rank) > 0)
            && step.receivers().all(|to| queued(rank, to) < QUEUE_DEPTH)
            && (step.receivers().next().is_none() || self.has_free_slot(rank))
    }

    /// Other plans have a slot for every place in their queues.
    fn has_free_slot(&self, rank: usize) -> bool {
        let is_limited = self.plans[rank].shape.needs_few_slots && self.topology.is_one_host();
        let taken = self.send_buffers[rank].iter().filter(|slot| slot.strong_count() > 0);
        !is_limited || taken.count() < few_slots(self.plans.len())
    }

    fn execute(&mut self, rank: usize, step: &Step, chunk: usize) -> Result<(), String> {
        if let Some(loans) = &mut self.loans {
            loans.receive(rank, step);
        }
        let mut total = Vec::<Symbol>::new();
        for source in &step.sources {
            let symbols = match source.place {
                Place::Peer(from) => self.queues[from][rank].pop_front().unwrap_or_default().to_vec(),
                place => {
                    let read = |block| self.read(rank, place, source.form, chunk, block);
                    step.blocks.iter().map(read).collect::<Result<_, _>>()?
                }
            };
            ensure!(symbols.len() == step.blocks.count(), "got {} blocks", symbols.len());
            ensure!(symbols.iter().all(|it| it.form == source.form && it.chunk == chunk), "got {symbols:?}");
            ensure!(step.is_copy() || source.form != Form::Final, "reduces a final value");
            for (sum, next) in total.iter_mut().zip(&symbols) {
                ensure!(sum.block == next.block, "reduces block {} into block {}", next.block, sum.block);
                (sum.ranks, sum.inputs) = (sum.ranks | next.ranks, sum.inputs + next.inputs);
                sum.order = join(sum.order, next.order);
            }
            if total.is_empty() {
                total = symbols;
            }
        }
        ensure!(step.is_copy() || step.result != Form::Raw, "a reduction is not raw");
        total.iter_mut().for_each(|symbol| symbol.form = step.result);
        let total = Message::from(total);
        if step.receivers().next().is_some() {
            self.send_buffers[rank].retain(|slot| slot.strong_count() > 0);
            self.send_buffers[rank].push(Rc::downgrade(&total));
        }
        for (at, &place) in step.destinations.iter().enumerate() {
            ensure!(!step.destinations[..at].contains(&place), "writes twice to {place:?}");
            self.write(rank, place, step, chunk, &total)?;
        }
        if let Some(mut loans) = self.loans.take() {
            loans.send(rank, step, |to| self.lent_cells(rank, to, step, chunk));
            self.loans = Some(loans);
        }
        Ok(())
    }

    fn lent_cells(&self, rank: usize, to: usize, step: &Step, chunk: usize) -> Vec<usize> {
        let is_local = self.topology.host_of(to) == self.topology.host_of(rank);
        let Some(place) = step.lendable().filter(|_| is_local) else { return Vec::new() };
        let is_stacked = self.plans[rank].shape.stacks_inputs;
        let cell = |block| self.cell(rank, place, step.result, chunk, if is_stacked { 0 } else { block });
        step.blocks.iter().map(cell).collect()
    }

    fn read(
        &self,
        rank: usize,
        place: Place,
        form: Form,
        chunk: usize,
        block: usize,
    ) -> Result<Symbol, String> {
        let (place, block) = match place {
            Place::InputAt(block) => (Place::Input, block),
            Place::ScratchAt(block) => (Place::Scratch, block),
            Place::Input if self.plans[rank].shape.stacks_inputs => (place, 0),
            _ => (place, block),
        };
        ensure!(block < self.plans[rank].shape.blocks, "there is no block {block}");
        let written = self.memory[rank][self.cell(rank, place, form, chunk, block)];
        if place != Place::Input {
            return written.ok_or_else(|| format!("block {block} is read before it is written"));
        }
        let has_input = match self.collective {
            Collective::Broadcast | Collective::Scatter => rank == self.root,
            Collective::Allgather | Collective::Allgatherv | Collective::Gather => block == rank,
            _ => true,
        };
        ensure!(has_input, "there is no input block {block}");
        let form = if self.reduces() { Form::Raw } else { Form::Final };
        Ok(written.unwrap_or(Symbol { chunk, block, ranks: 1 << rank, inputs: 1, order: rank as u64, form }))
    }

    fn write(
        &mut self,
        rank: usize,
        place: Place,
        step: &Step,
        chunk: usize,
        total: &Message,
    ) -> Result<(), String> {
        let shape = self.plans[rank].shape;
        match place {
            Place::Peer(to) => {
                let local = self.topology.host_of(to) == self.topology.host_of(rank);
                let widest = if local { shape.widest_local } else { shape.widest_remote };
                ensure!(to != rank && total.len() <= widest, "sends to itself, or too much");
                ensure!(step.result != Form::Partial || shape.sends_partials, "sends a partial");
                self.queues[rank][to].push_back(total.clone());
                return Ok(());
            }
            Place::Input | Place::InputAt(_) => return Err("writes the input".into()),
            Place::ScratchAt(_) => return Err("writes to another block".into()),
            Place::Scratch => {
                ensure!(
                    shape.uses_scratch && (step.result != Form::Raw || shape.stacks_inputs),
                    "writes scratch"
                )
            }
            Place::Output => ensure!(step.result == Form::Final, "writes an unfinished value to the output"),
        }
        for (block, symbol) in step.blocks.iter().zip(total.iter()) {
            ensure!(
                place != Place::Output || self.has_output(rank, block),
                "there is no output block {block}"
            );
            let cell = self.cell(rank, place, step.result, chunk, block);
            // A copy in place writes nothing.
            let is_kept = place == Place::Output && step.is_copy() && step.sources[0].place == Place::Input;
            let is_free = self.loans.as_ref().is_none_or(|loans| loans.is_returned(rank, cell));
            ensure!(is_free || is_kept && self.in_place, "writes block {block}, which a peer may still read");
            self.memory[rank][cell] = Some(*symbol);
        }
        Ok(())
    }

    fn cell(&self, rank: usize, place: Place, form: Form, chunk: usize, block: usize) -> usize {
        let (area, copy) = match place {
            Place::Scratch => (2 + usize::from(form == Form::Partial), chunk % self.scratch_copies[rank]),
            Place::Output => (1, chunk),
            _ => (usize::from(self.in_place), chunk),
        };
        (copy * AREAS + area) * self.plans[rank].shape.blocks + block
    }

    /// A barrier is an allreduce of nothing.
    fn reduces(&self) -> bool {
        self.collective.reduces() || self.collective == Collective::Barrier
    }

    fn has_output(&self, rank: usize, block: usize) -> bool {
        match self.collective {
            _ if block > 0 && self.plans[rank].shape.stacks_inputs => false,
            Collective::Reduce | Collective::Gather => rank == self.root,
            Collective::ReduceScatter | Collective::Scatter => block == rank,
            _ => true,
        }
    }

    /// Checks every output, and gives the order in which each reduced block was reduced.
    fn check_outputs(&self, chunks: usize) -> Result<Vec<u64>, String> {
        let (size, blocks) = (self.plans.len(), self.plans[0].shape.blocks);
        let mut orders = vec![None; blocks];
        for (rank, block) in (0..size).flat_map(|rank| (0..blocks).map(move |block| (rank, block))) {
            let (from_block, from_ranks) = match self.collective {
                _ if !self.has_output(rank, block) => continue,
                _ if self.reduces() => (block, 0..size),
                Collective::Broadcast | Collective::Scatter => (block, self.root..self.root + 1),
                Collective::Alltoall | Collective::Alltoallv => (rank, block..block + 1),
                _ => (block, block..block + 1),
            };
            let wanted = u64::MAX >> (64 - from_ranks.len()) << from_ranks.start;
            for chunk in 0..chunks {
                let got = self.read(rank, Place::Output, Form::Final, chunk, block)?;

                let right = (got.chunk, got.block) == (chunk, from_block)
                    && (got.ranks, got.inputs) == (wanted, from_ranks.len());
                ensure!(right, "rank {rank} ends with {got:?} in block {block} of chunk {chunk}");
                let agrees = !self.reduces() || *orders[block].get_or_insert(got.order) == got.order;
                ensure!(agrees, "ranks reduce block {block} in different orders");
            }
        }
        Ok(orders.into_iter().flatten().collect())
    }
}
