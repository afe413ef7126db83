//! Recording calls for `ccl trace` (`CCL_TRACE`), and announcing them to ITT collectors (`CCL_ITT_LEVEL`).
//!
//! A communicator has a [`Tracer`] only if one of the two is set. All tracers of a rank share its recorder,
//! which owns the file.

mod alignment;
mod clock;
mod file;
pub mod format;
mod itt;
mod meter;
mod range;
mod recorder;
mod recording;
mod tracer;

pub use alignment::compare_clocks;
pub use clock::now;
pub use itt::Announcement;
pub use range::{Range, range};
pub use tracer::{DeviceWork, RankContext, Tracer};
