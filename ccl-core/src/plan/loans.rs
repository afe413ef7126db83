//! The checker's record of lent memory. A step may send a window's memory without copying it, and goes on at once.
//! So whatever later writes that memory has to come after the readers' steps in every order of execution, which
//! vector clocks decide (Mattern, "Virtual time and global states of distributed systems", 1989).

use super::Step;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

/// For each rank, the last of its steps that is known to have run.
type Clock = Vec<u32>;

/// A rank, and a cell of its memory.
type Cell = (usize, usize);

struct Message {
    clock: Rc<Clock>,
    lent: Vec<usize>,
}

#[derive(Default)]
struct Loan {
    unread: usize,
    /// Each reader, with the step in which it read.
    reads: Vec<(usize, u32)>,
}

pub struct Loans {
    clocks: Vec<Clock>,
    /// By sender and receiver.
    queues: HashMap<(usize, usize), VecDeque<Message>>,
    loans: HashMap<Cell, Loan>,
}

impl Loans {
    pub fn new(ranks: usize) -> Self {
        Self { clocks: vec![vec![0; ranks]; ranks], queues: HashMap::new(), loans: HashMap::new() }
    }

    /// `rank` begins a step, and reads its messages.
    pub fn receive(&mut self, rank: usize, step: &Step) {
        let clock = &mut self.clocks[rank];
        clock[rank] += 1;
        for from in step.senders() {
            let Some(message) = self.queues.entry((from, rank)).or_default().pop_front() else { continue };
            clock.iter_mut().zip(&*message.clock).for_each(|(ours, theirs)| *ours = (*ours).max(*theirs));
            for cell in message.lent {
                let loan = self.loans.entry((from, cell)).or_default();
                loan.unread -= 1;
                loan.reads.push((rank, clock[rank]));
            }
        }
    }

    /// Whether `rank` knows that every reader is done with a cell.
    pub fn is_returned(&self, rank: usize, cell: usize) -> bool {
        let is_known = |&(reader, step): &(usize, u32)| self.clocks[rank][reader] >= step;
        self.loans.get(&(rank, cell)).is_none_or(|loan| loan.unread == 0 && loan.reads.iter().all(is_known))
    }

    /// `rank` ends a step, and lends the cells that `lent_to` gives for each receiver.
    pub fn send(&mut self, rank: usize, step: &Step, lent_to: impl Fn(usize) -> Vec<usize>) {
        let mut clock = None;
        for to in step.receivers() {
            let lent = lent_to(to);
            lent.iter().for_each(|&cell| self.loans.entry((rank, cell)).or_default().unread += 1);
            let clock = clock.get_or_insert_with(|| Rc::new(self.clocks[rank].clone())).clone();
            self.queues.entry((rank, to)).or_default().push_back(Message { clock, lent });
        }
    }
}
