//! What processes say to each other on a control link.

use super::{agreement::Ballot, tree::Relayed};
use ccl_core::Error;
use serde::{Deserialize, Serialize};

/// One rank of one communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankId {
    pub communicator: u128,
    pub rank: usize,
}

/// What a rank publishes in one round of agreement.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vote {
    pub ballot: Ballot,
    pub relayed: Relayed,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    /// Empty until the rank has made the communicator, and once that has failed.
    pub flight_recorder: Vec<u8>,
    pub failure: Option<Error>,
    /// One for each round of agreement.
    pub votes: Vec<Vote>,
    /// Once it has left, how many messages its process has sent to the asker's.
    pub left_after: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    Ask(RankId),
    /// It also comes unasked, when a rank that was asked before fails, votes or leaves.
    Answer(RankId, Status),
    Fail(RankId, Error),
    /// Only there to be acknowledged by the other host's kernel.
    Ping,
    /// Why the sender's data does not reach the receiver. It is repeated for as long as that lasts.
    Stalled(String),
}
