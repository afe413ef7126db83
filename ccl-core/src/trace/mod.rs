//! Recording calls for `ccl trace` (`CCL_TRACE`), and announcing them to ITT collectors (`CCL_ITT_LEVEL`).
//!
//! Each communicator's [tracer](crate::comm::Tracer) makes the records. All tracers of a rank share its recorder,
//! which owns the file.

mod clock;
mod context;
mod file;
pub mod format;
mod itt;
pub(crate) mod meter;
mod range;
pub(crate) mod recorder;

pub use clock::now;
pub use context::{DeviceWork, RankContext};
pub use itt::Announcement;
pub use range::{Range, range};
