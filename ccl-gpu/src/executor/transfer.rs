//! A send or receive of a group.

use super::call::DeviceCall;
use ccl_core::{Collective, comm::Comm};
use std::sync::Arc;

pub struct Transfer {
    pub comm: Arc<Comm>,
    pub call: DeviceCall,
}

impl Transfer {
    pub fn sends(&self) -> bool {
        self.call.collective() == Collective::Send
    }

    pub fn is_to_self(&self) -> bool {
        self.call.arguments().root == self.comm.rank
    }

    pub fn bytes(&self) -> usize {
        self.call.extent.larger()
    }
}

/// A send to this very rank whose receive is in the same group is a copy on the device. Gives each one's partner.
pub fn pair_self_sends(transfers: &[Transfer]) -> Vec<Option<usize>> {
    let mut partners = vec![None; transfers.len()];
    for (place, send) in transfers.iter().enumerate().filter(|(_, it)| it.sends() && it.is_to_self()) {
        let sent = send.call.arguments();
        let matches = |&other: &usize| {
            let receive = &transfers[other];
            let is_open = !receive.sends() && receive.is_to_self() && partners[other].is_none();
            is_open && Arc::ptr_eq(&receive.comm, &send.comm) && receive.call.arguments().tag == sent.tag
        };
        // The host's matching words the error for a pair that differs.
        let is_equal = |&other: &usize| {
            let received = transfers[other].call.arguments();
            (received.count, received.dtype) == (sent.count, sent.dtype)
        };
        if let Some(receive) = (0..transfers.len()).find(matches).filter(is_equal) {
            partners[place] = Some(receive);
            partners[receive] = Some(place);
        }
    }
    partners
}
