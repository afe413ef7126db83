//! Where a peer takes pieces. At first that is its main port, which receives only into staging buffers. Once it has
//! received a piece it offers its zero-copy port, and it offers a new one whenever that has been replaced.

use crate::net::{MAIN_PORT, PORTS, Port};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Offer {
    /// Offers may overtake each other.
    pub generation: u64,
    pub port: Port,
    /// An endpoint for each NIC.
    pub names: Vec<Vec<u8>>,
}

/// What is known of one peer's ports.
#[derive(Default)]
pub struct PeerPorts {
    /// By port, and then by NIC. An old port's names stay, for the pieces that were meant for it.
    pub names: [Vec<Vec<u8>>; PORTS],
    pub current: Port,
    /// That of the latest offer.
    generation: Option<u64>,
}

impl PeerPorts {
    pub fn new(main: Vec<Vec<u8>>) -> Self {
        let mut ports = Self::default();
        ports.names[MAIN_PORT] = main;
        ports
    }

    pub fn has_offered(&self) -> bool {
        self.generation.is_some()
    }

    /// Ignores an offer that is out of date, or makes no sense.
    pub fn accept(&mut self, offer: &[u8]) {
        let Ok(Offer { generation, port, names }) = postcard::from_bytes(offer) else { return };
        let is_whole = port < PORTS && names.len() == self.names[MAIN_PORT].len();
        if !is_whole || self.generation > Some(generation) {
            return;
        }
        if port != MAIN_PORT {
            self.names[port] = names;
        }
        self.current = port;
        self.generation = Some(generation);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_sound_offer_counts() {
        let offer = |generation, port, nics| {
            postcard::to_stdvec(&Offer { generation, port, names: vec![vec![port as u8]; nics] }).unwrap()
        };
        let mut ports = PeerPorts::new(vec![vec![9]]);
        for ignored in [offer(0, PORTS, 1), offer(0, 1, 2), offer(0, 1, 0), vec![255; 3]] {
            ports.accept(&ignored);
            assert!(ports.current == MAIN_PORT && !ports.has_offered());
        }
        ports.accept(&offer(1, 2, 1));
        ports.accept(&offer(0, 1, 1));
        assert_eq!((ports.current, &ports.names[2][0][..]), (2, &[2][..]));
        ports.accept(&offer(2, MAIN_PORT, 1));
        assert_eq!((ports.current, &ports.names[MAIN_PORT][0][..]), (MAIN_PORT, &[9][..]));
    }
}
