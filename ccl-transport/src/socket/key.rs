//! The job's secret.

use ccl_core::{Error, ErrorExt, Result};
use hmac_sha256::HMAC;
use rustix::{
    io::retry_on_intr,
    rand::{GetRandomFlags, getrandom},
};

/// The secret that a job's connections prove.
#[derive(Clone, PartialEq, Eq)]
pub struct JobKey(pub [u8; 32]);

impl JobKey {
    /// What a job without a key proves. It keeps out strays, but nobody who means to get in.
    pub const NONE: Self = Self([0; 32]);

    pub fn random() -> Result<Self> {
        random().map(Self)
    }

    /// The key that a user's secret stands for.
    pub fn from_text(text: &str) -> Self {
        Self::NONE.derive(text.as_bytes())
    }

    /// Hides `secret` from whoever lacks this key, or reveals it again. A `nonce` serves one secret only.
    pub fn mask(&self, secret: [u8; 32], nonce: &[u8]) -> [u8; 32] {
        let pad = self.derive(b"mask").derive(nonce);
        std::array::from_fn(|at| secret[at] ^ pad.0[at])
    }

    /// A key for one purpose, which tells nothing about this one.
    pub fn derive(&self, purpose: &[u8]) -> Self {
        Self(HMAC::mac(purpose, self.0))
    }
}

/// Unpredictable bytes, which a forked child does not repeat.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    // The kernel fills a request of this size whole.
    const { assert!(N <= 256) };
    let mut bytes = [0; N];
    retry_on_intr(|| getrandom(&mut bytes[..], GetRandomFlags::empty()))
        .map_err(Error::system("get random bytes"))?;
    Ok(bytes)
}
