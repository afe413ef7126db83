//! A communicator's format between hosts, which its ranks change together.

use super::Comm;
use crate::signature::Purpose;
use crate::wire::WIRES;
use crate::{Call, Collective, DataType, ErrorExt, Result, Wire, error};
use std::sync::{Arc, atomic::Ordering::Relaxed};

impl Comm {
    pub fn wire(&self) -> Wire {
        WIRES[usize::from(self.wire.load(Relaxed))].1
    }

    /// Collective. It blocks, so every rank has ended its earlier calls in the earlier format.
    pub fn set_wire(self: &Arc<Self>, wire: Wire) -> Result<()> {
        if wire != Wire::Exact && self.settings.reproducible {
            let refusal = error!(InvalidArgument, "wire is {wire}, but CCL_REPRODUCIBLE=1 needs exact");
            return Err(self.refuse(Collective::Allgather, refusal));
        }
        let (own, mut all) = (wire as u8, vec![0u8; self.size()]);
        let call = Call::new(Collective::Allgather, &raw const own, all.as_mut_ptr(), 1, DataType::U8);
        // SAFETY: the buffers hold one byte, and one for each rank, and outlive the call.
        unsafe { self.run(&call, Purpose::SetWire) }?;
        if let Some(other) = all.iter().position(|&code| code != all[0]) {
            let name = |rank: usize| WIRES.get(usize::from(all[rank])).map_or("unknown", |row| row.0);
            let (first, second) = (name(0), name(other));
            let error = error!(Mismatch, "set_wire: wire is {first} on rank 0 but {second} on rank {other}");
            return Err(self.fail(error.blaming(other)));
        }
        self.adopt_wire(wire);
        Ok(())
    }

    /// For all ranks at the same place in their order of calls, with none running.
    pub fn adopt_wire(&self, wire: Wire) {
        self.wire.store(wire as u8, Relaxed);
        self.forget_schedules();
    }
}
