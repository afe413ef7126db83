//! The one error type. It is a pointer wide, cheap to clone, and can travel to other ranks.

use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};
use std::{fmt::Display, sync::Arc};

/// The result of any call of this library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument was refused before anything was written.
    InvalidArgument,
    /// The call is not allowed here, as on a communicator inherited through `fork`.
    InvalidUsage,
    /// A `CCL_*` variable has a value that is not allowed.
    Setting,
    /// The ranks could not find each other.
    Startup,
    /// Ranks disagree on a call or a setting.
    Mismatch,
    /// A rank that is needed died, left or cannot be reached.
    RankLost,
    /// A live rank did not arrive in time.
    Timeout,
    /// A rank aborted the communicator.
    Aborted,
    /// The operating system or a network library refused something.
    System,
    /// A device or its driver failed, or is missing.
    Device,
    /// The library cannot do this.
    Unsupported,
}

/// A failure, with its cause in words and the rank to look at, if there is one.
#[derive(Clone, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{}", .0.message)]
pub struct Error(Arc<Details>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    rank: Option<usize>,
    message: String,
}

/// This is what `unwrap` and a `main` that returns an error print, so it is meant to be read.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl Error {
    /// Makes an error, as an implementation of [`Store`](crate::Store) has to.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self(Arc::new(Details { kind, rank: None, message: message.to_string() }))
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The rank that died, is late, aborted or disagrees.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank
    }
}

/// How the library words its errors. It is a trait so that users, who get [`Error`], do not get these.
pub trait ErrorExt {
    /// Sets what [`Error::rank`] gives.
    fn blaming(self, rank: usize) -> Self;

    /// Puts `context` in front of the message.
    fn within(self, context: impl Display) -> Self;

    /// For `map_err`: a refusal by the operating system while trying to do `action`.
    fn system<E: Display>(action: impl Display) -> impl FnOnce(E) -> Self;
}

impl ErrorExt for Error {
    fn blaming(mut self, rank: usize) -> Self {
        Arc::make_mut(&mut self.0).rank = Some(rank);
        self
    }

    fn within(mut self, context: impl Display) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.message = format!("{context}: {}", details.message);
        self
    }

    fn system<E: Display>(action: impl Display) -> impl FnOnce(E) -> Self {
        move |cause| {
            let mut message = format!("cannot {action}: {cause}");
            // Causes come from several crates, which all end in the error's number.
            if message.ends_with(&format!("(os error {})", libc::EMFILE)) {
                let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
                message += &format!("; the limit is {limit}, so raise `ulimit -n`");
            }
            Self::new(ErrorKind::System, message)
        }
    }
}

/// Makes an [`Error`] of a kind, with a formatted message.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format_args!($($message)+))
    };
}
