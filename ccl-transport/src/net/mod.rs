//! Between hosts: one adapter that makes a [`Transport`](ccl_core::transport::Transport) of any [`Network`].

mod network;

pub use network::{Completion, ENVELOPE, Limits, Network, Peer, Posted, Region, Sending, Span, Token};
