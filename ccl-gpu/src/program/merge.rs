//! All ranks' plans as one list of steps, for a rank that reaches every rank's buffers.
//!
//! Running the plans on names shows what each message would hold. A message that is some rank's input is then read
//! where it lies, and a result is written straight to every output that it would reach.

use ccl_core::plan::{Place, Plan, Step};
use ccl_core::{Result, error};
use std::collections::{HashMap, VecDeque};

/// A block of a rank's input or output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RankBlock {
    pub rank: usize,
    pub block: usize,
}

/// Reduces or copies blocks of inputs into blocks of outputs.
#[derive(Debug, PartialEq, Eq)]
pub struct MergedStep {
    pub sources: Vec<RankBlock>,
    pub targets: Vec<RankBlock>,
    pub is_copy: bool,
}

#[derive(Clone, Copy)]
enum Value {
    Input(RankBlock),
    /// The result of this merged step.
    Result(usize),
}

#[derive(Default)]
struct Merger {
    steps: Vec<MergedStep>,
    /// By sender and receiver.
    queues: HashMap<(usize, usize), VecDeque<Value>>,
}

/// `plans` has one for each rank. They move single blocks, and reduce nothing twice.
pub fn merge(plans: &[Plan]) -> Result<Vec<MergedStep>> {
    let mut merger = Merger::default();
    let mut remaining: Vec<_> =
        plans.iter().map(|plan| plan.in_order(1).map(|(step, _)| step).peekable()).collect();
    let mut has_moved = true;
    while std::mem::take(&mut has_moved) {
        for (rank, steps) in remaining.iter_mut().enumerate() {
            while let Some(step) = steps.next_if(|step| merger.is_ready(rank, step)) {
                merger
                    .run(rank, step)
                    .ok_or_else(|| error!(Unsupported, "cannot merge the step {step:?}"))?;
                has_moved = true;
            }
        }
    }
    Ok(merger.steps)
}

impl Merger {
    fn is_ready(&self, rank: usize, step: &Step) -> bool {
        step.senders().all(|from| self.queues.get(&(from, rank)).is_some_and(|queue| !queue.is_empty()))
    }

    fn run(&mut self, rank: usize, step: &Step) -> Option<()> {
        let block = step.blocks.iter().next().filter(|_| step.blocks.count() == 1)?;
        let mut values = Vec::new();
        for source in &step.sources {
            values.push(match source.place {
                Place::Input => Value::Input(RankBlock { rank, block }),
                Place::Peer(from) => self.queues.get_mut(&(from, rank))?.pop_front()?,
                _ => return None,
            });
        }
        let value = if step.is_copy() {
            values[0]
        } else {
            let input = |value| if let Value::Input(input) = value { Some(input) } else { None };
            let sources = values.into_iter().map(input).collect::<Option<_>>()?;
            self.steps.push(MergedStep { sources, targets: Vec::new(), is_copy: false });
            Value::Result(self.steps.len() - 1)
        };
        for &destination in &step.destinations {
            match destination {
                Place::Peer(to) => self.queues.entry((rank, to)).or_default().push_back(value),
                Place::Output => self.step_that_gives(value).targets.push(RankBlock { rank, block }),
                _ => return None,
            }
        }
        Some(())
    }

    /// All copies of one input are one step, which reads it once.
    fn step_that_gives(&mut self, value: Value) -> &mut MergedStep {
        let index = match value {
            Value::Result(index) => index,
            Value::Input(input) => {
                let copies_it = |step: &MergedStep| step.is_copy && step.sources == [input];
                self.steps.iter().rposition(copies_it).unwrap_or_else(|| {
                    self.steps.push(MergedStep { sources: vec![input], targets: Vec::new(), is_copy: true });
                    self.steps.len() - 1
                })
            }
        };
        &mut self.steps[index]
    }
}
