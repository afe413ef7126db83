//! Which instruction set this CPU offers.

use std::sync::LazyLock;

/// A set of kernels. One is only ever used after [`Isa::is_available`] has said yes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Isa {
    Avx512,
    Avx2,
    Neon,
    Portable,
}

impl Isa {
    /// Best first.
    pub(super) const ALL: [Self; 4] = [Self::Avx512, Self::Avx2, Self::Neon, Self::Portable];

    #[inline]
    pub(super) fn best() -> Self {
        static BEST: LazyLock<Isa> =
            LazyLock::new(|| Isa::ALL.into_iter().find(|isa| isa.is_available()).unwrap_or(Isa::Portable));
        *BEST
    }

    pub(super) fn is_available(self) -> bool {
        let needed: &[&str] = match self {
            Self::Avx512 => &["avx2", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl"],
            Self::Avx2 => &["avx2", "f16c"],
            Self::Neon => &["neon"],
            Self::Portable => &[],
        };
        needed.iter().all(|name| features().contains(&(name, true)))
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Neon => "neon",
            Self::Portable => "portable",
        }
    }
}

macro_rules! detect {
    ($test:ident: $($name:tt),*) => { [$(($name, std::arch::$test!($name))),*] };
}

#[cfg(target_arch = "x86_64")]
fn features() -> [(&'static str, bool); 7] {
    detect!(is_x86_feature_detected: "ermsb", "avx2", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl")
}

#[cfg(target_arch = "aarch64")]
fn features() -> [(&'static str, bool); 1] {
    detect!(is_aarch64_feature_detected: "neon")
}

/// The name of the kernels in use: `avx512`, `avx2`, `neon` or `portable`.
pub fn instruction_set() -> &'static str {
    Isa::best().name()
}

/// The features of this CPU that matter to the kernels.
pub fn cpu_features() -> Vec<&'static str> {
    features().into_iter().filter_map(|(name, present)| present.then_some(name)).collect()
}
