//! Lines on stderr. A healthy job with default settings prints none.

use crate::Settings;
use std::{fmt::Arguments, io::Write};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Error,
    Warn,
    Info,
    Debug,
}

/// Prints one line if `CCL_LOG_LEVEL` asks for it.
pub fn line(level: Level, text: Arguments) {
    if level <= Settings::global().map_or(Level::Warn, |settings| settings.log_level) {
        print(level, text);
    }
}

pub(crate) fn print(level: Level, text: Arguments) {
    let label = ["error", "warning", "info", "debug"][level as usize];
    // One write keeps ranks' lines apart, and a closed stderr must not fail the job.
    let _ = std::io::stderr().write_all(format!("ccl {label}: {text}\n").as_bytes());
}

/// `log!(Warn, "rank {rank} is late")`
#[macro_export]
macro_rules! log {
    ($level:ident, $($text:tt)+) => {
        $crate::log::line($crate::log::Level::$level, format_args!($($text)+))
    };
}
