//! How much has to be in flight to keep a TCP link busy: its bandwidth times its round trip.

use ccl_core::transport::{NETWORK_MESSAGE_BYTES, REMOTE_DEPTH};
use std::time::Duration;

/// What one queue lets a sender have in flight. A channel's pipeline moves about as much in a round trip.
const WINDOW_BYTES: usize = REMOTE_DEPTH * NETWORK_MESSAGE_BYTES;
/// With this many, the longest message costs a single credit.
const MAX_WINDOWS: u32 = 8;
/// For an interface that gives no speed, as in most clouds.
const USUAL_MEGABITS: u32 = 25_000;

/// How many windows the link needs. Credit comes back only after half of one, so they hold two round trips' bytes.
pub fn windows(megabits: Option<u32>, round_trip: Duration) -> u32 {
    let bytes = u128::from(megabits.unwrap_or(USUAL_MEGABITS)) * round_trip.as_micros() / 8;
    (2 * bytes).div_ceil(WINDOW_BYTES as u128).clamp(1, MAX_WINDOWS.into()) as u32
}

#[test]
fn the_window_follows_the_link() {
    let needed = |megabits, micros| windows(megabits, Duration::from_micros(micros));
    assert_eq!(needed(Some(100_000), 50), 1);
    assert_eq!(needed(Some(100_000), 1000), 6);
    assert_eq!(needed(Some(1000), 1000), 1);
    assert_eq!(needed(Some(1000), 40_000), 3);
    assert_eq!(needed(None, 2000), 3);
    assert_eq!(needed(None, 100_000), MAX_WINDOWS);
    assert_eq!(needed(None, 0), 1);
}
