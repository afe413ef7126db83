//! Where our own work runs while a caller's list waits for it.
//!
//! Intel's driver puts all lists of an engine into one ring, where a list that waits can stop those behind it.
//! Our work therefore goes to rings that callers hardly use.

use super::{Context, abi::*, api::Raw, list::barrier};
use ccl_core::{Result, error, log};
use std::mem::ManuallyDrop;

/// Nanoseconds for the callers' ring to come to a command, and for our own to run one meanwhile.
const BRIEFLY: u64 = 1_000_000_000;
const PATIENTLY: u64 = 3_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Engine {
    pub device: Raw,
    pub ordinal: u32,
    pub index: u32,
    pub priority: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Engines {
    pub usual: Engine,
    /// The last compute engine, or where there is only one, its ring for low priority. Then that for high
    /// priority, which is the second choice because older devices have none, and take the usual ring for it.
    pub sides: [Engine; 2],
    /// The last link copy engine. The main one is left alone, as SYCL queues its own copies there.
    pub copy: Option<Engine>,
}

impl Engines {
    pub fn choose(device: Raw, groups: &[QueueGroupProperties]) -> Option<Self> {
        let last = |ordinal: usize| Engine {
            device,
            ordinal: ordinal as u32,
            index: groups[ordinal].queues.saturating_sub(1),
            priority: PRIORITY_NORMAL,
        };
        let compute = last(groups.iter().position(|group| group.flags & GROUP_COMPUTE != 0)?);
        let first = if compute.index == 0 { PRIORITY_LOW } else { PRIORITY_NORMAL };
        let links = |group: &QueueGroupProperties| {
            group.flags & (GROUP_COMPUTE | GROUP_COPY) == GROUP_COPY && group.queues > 1
        };
        Some(Self {
            usual: Engine { index: 0, ..compute },
            sides: [first, PRIORITY_HIGH].map(|priority| Engine { priority, ..compute }),
            copy: groups.iter().position(links).map(last),
        })
    }
}

impl Context {
    /// The specification promises no ring that runs while another waits, so the first use tries them out.
    pub fn side_engine(&self) -> Result<Engine> {
        let mut chosen = self.side.lock();
        if let Some(engine) = *chosen {
            return Ok(engine);
        }
        let mut cause = String::new();
        for engine in self.gpu.engines.sides {
            match self.runs_beside_a_waiting_list(engine) {
                Ok(true) => {
                    log!(Debug, "Level Zero: working on {engine:?}");
                    return Ok(*chosen.insert(engine));
                }
                Ok(false) => {}
                Err(failure) => cause = format!(" ({failure})"),
            }
        }
        let name = &self.gpu.info.name;
        Err(error!(
            Device,
            "{name} runs no command list while another waits{cause}, so a call would never end"
        ))
    }

    /// A ring that is busy with the caller's own work allows no trial, and the engine is taken on trust.
    fn runs_beside_a_waiting_list(&self, engine: Engine) -> Result<bool> {
        let lists = [self.immediate_list(self.gpu.engines.usual)?, self.immediate_list(engine)?];
        let take = || self.events.take();
        // All of this is leaked unless the device is known to have finished with it.
        let parts = ManuallyDrop::new((lists, [take()?, take()?, take()?, take()?]));
        let ([waiting, side], [reached, open, passed, done]) = &*parts;
        // SAFETY: the lists and events are ours, and outlive their commands.
        let attempt = || unsafe {
            barrier(waiting.raw, Some(reached), None)?;
            barrier(waiting.raw, Some(passed), Some(open))?;
            let is_waiting = reached.wait(BRIEFLY)?;
            barrier(side.raw, Some(done), None)?;
            Ok(!is_waiting || done.wait(PATIENTLY)?)
        };
        let runs = attempt();
        open.signal()?;
        if reached.is_signalled()? && passed.wait(BRIEFLY)? && done.wait(BRIEFLY)? {
            drop(ManuallyDrop::into_inner(parts));
        }
        runs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(groups: &[(u32, u32)]) -> Option<Engines> {
        let group =
            |&(flags, queues): &(u32, u32)| QueueGroupProperties { flags, queues, ..Default::default() };
        Engines::choose(Raw::NULL, &groups.iter().map(group).collect::<Vec<_>>())
    }

    #[test]
    fn side_work_avoids_the_rings_that_callers_use() {
        let engine = |ordinal, index, priority| Engine { device: Raw::NULL, ordinal, index, priority };
        let both = GROUP_COMPUTE | GROUP_COPY;
        let max = choose(&[(both, 4), (GROUP_COPY, 1), (GROUP_COPY, 7)]).unwrap();
        assert_eq!((max.sides[0], max.copy), (engine(0, 3, 0), Some(engine(2, 6, 0))));
        let arc = choose(&[(GROUP_COPY, 1), (both, 1)]).unwrap();
        assert_eq!((arc.usual, arc.copy), (engine(1, 0, 0), None));
        assert_eq!(arc.sides, [engine(1, 0, PRIORITY_LOW), engine(1, 0, PRIORITY_HIGH)]);
        assert_eq!(choose(&[(GROUP_COPY, 1)]), None);
    }
}
