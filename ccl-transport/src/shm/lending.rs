//! Messages that are read straight from the sender's part of a window.

use ccl_core::window::{WindowMap, WindowTable};
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

/// What a cell holds in place of such a message.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct WindowAddress {
    window: u64,
    offset: usize,
}

/// One lane's use of its rank's windows, as lender and as reader.
pub struct Lending {
    windows: Arc<WindowTable>,
    rank: usize,
    /// Where the bytes lie that are about to be lent. It does not keep a freed window mapped.
    found: Option<(Weak<WindowMap>, usize)>,
    /// The peers that may still read this rank's memory, each with the number of the last such message.
    pub readers: Vec<(usize, u32)>,
    /// The peers whose memory is being read, each with its window.
    lenders: Vec<(usize, Arc<WindowMap>)>,
}

impl Lending {
    pub fn new(windows: Arc<WindowTable>, rank: usize) -> Self {
        Self { windows, rank, found: None, readers: Vec::new(), lenders: Vec::new() }
    }

    /// Whether these bytes lie in a window. If so, they are what `lend` lends.
    pub fn find(&mut self, data: *const u8, len: usize) -> bool {
        self.found = self.windows.find(data, len).map(|(map, offset)| (Arc::downgrade(&map), offset));
        self.found.is_some()
    }

    /// `None` if `peer` has freed the window.
    pub fn lend(&self, peer: usize) -> Option<WindowAddress> {
        let (map, offset) = self.found.as_ref()?;
        let map = map.upgrade()?;
        map.begin_loan(map.index_of(peer)?).then_some(WindowAddress { window: map.id, offset: *offset })
    }

    /// The message to `peer` has been committed under this number.
    pub fn note_reader(&mut self, peer: usize, message: u32) {
        self.readers.retain(|reader| reader.0 != peer);
        self.readers.push((peer, message));
    }

    /// Where a message of `peer` is mapped here.
    pub fn borrow(&mut self, peer: usize, address: WindowAddress, len: usize) -> Option<NonNull<u8>> {
        let map = self.windows.get(address.window)?;
        let data = map.address(peer, address.offset, len)?;
        self.lenders.retain(|lender| lender.0 != peer);
        self.lenders.push((peer, map));
        Some(data)
    }

    /// Ends the loan of the message from `peer` that is being released, and gives whether it was one.
    #[inline]
    pub fn give_back(&mut self, peer: usize) -> bool {
        let Some(at) = self.lenders.iter().position(|lender| lender.0 == peer) else { return false };
        self.windows.end_loan(&self.lenders.swap_remove(at).1, self.rank);
        true
    }

    pub fn cancel(&mut self) {
        self.readers.clear();
        self.lenders.clear();
    }
}
