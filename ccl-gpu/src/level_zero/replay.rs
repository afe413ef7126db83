//! Recorded command lists, for submissions that come again. A replay saves setting each kernel's arguments.

use super::{
    Context,
    api::{Owned, Raw},
    engines::Engine,
};
use crate::{Command, Place};
use ccl_core::{Result, log};
use std::collections::HashMap;

/// The most submissions that one queue remembers.
const CAPACITY: usize = 256;

struct Entry {
    /// A recording refers to allocations, not addresses, so it is void once an address has another id.
    allocations: Vec<u64>,
    list: Option<Owned>,
    /// The number of the submission that last replayed it, or that first came with these commands.
    used: u64,
}

pub struct Recordings {
    engine: Engine,
    entries: HashMap<Vec<Command>, Entry>,
}

/// The id of each operand's allocation. `None` for ordinary host memory, and for a virtual range, whose
/// pieces can change without a trace.
fn allocations(context: &Context, commands: &[Command]) -> Option<Vec<u64>> {
    let mut places: Vec<Place> = Vec::new();
    for command in commands {
        match command {
            Command::Copy { from, to, .. } => places.extend([from, to]),
            Command::Combine(combine) => {
                places.extend(combine.sources.iter().map(|source| &source.place).chain(&combine.targets));
            }
        }
    }
    let id = |address| {
        context.find(address).filter(|_| !context.is_virtual(address, 1)).map(|it| it.allocation.id)
    };
    places.into_iter().map(Place::address).map(id).collect()
}

impl Recordings {
    pub fn new(engine: Engine) -> Self {
        Self { engine, entries: HashMap::new() }
    }

    /// The list to replay for submission `number`, if these commands came before. Submissions below
    /// `finished` have finished; the list of a later one may be neither replayed nor destroyed.
    ///
    /// # Safety
    /// The operands are valid until the submission has finished.
    pub unsafe fn list(
        &mut self,
        context: &Context,
        commands: &[Command],
        number: u64,
        finished: u64,
    ) -> Result<Option<Raw>> {
        if !context.gpu.can_replay || !commands.iter().any(|command| matches!(command, Command::Combine(_))) {
            return Ok(None);
        }
        let Some(allocations) = allocations(context, commands) else { return Ok(None) };
        let fresh = |allocations| Entry { allocations, list: None, used: number };
        match self.entries.get_mut(commands) {
            Some(entry) if entry.list.is_some() && entry.used >= finished => {}
            Some(entry) if entry.allocations != allocations => *entry = fresh(allocations),
            Some(entry) => {
                if entry.list.is_none() {
                    log!(Debug, "Level Zero: recording a list of {} commands to replay", commands.len());
                    // SAFETY: the list only ever runs while its operands are these same allocations.
                    entry.list = Some(unsafe { context.recorded_list(self.engine, commands) }?);
                }
                entry.used = number;
                return Ok(entry.list.as_ref().map(|list| list.raw));
            }
            None => {
                if self.entries.len() == CAPACITY {
                    let oldest_kept = finished.min(number.saturating_sub(CAPACITY as u64 / 2));
                    self.entries.retain(|_, entry| entry.used >= oldest_kept);
                }
                if self.entries.len() < CAPACITY {
                    self.entries.insert(commands.to_vec(), fresh(allocations));
                }
            }
        }
        Ok(None)
    }
}
