//! Where log lines go: to a binding's callback, to the host program's logger, or else to stderr.
//!
//! A healthy job with default settings prints none.

pub use ::log::Level;

use std::{
    fmt::Arguments,
    io::Write,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
    sync::{
        OnceLock,
        atomic::{AtomicPtr, Ordering},
    },
};

const TARGET: &str = "ccl";

/// Gets lines of every level, on any thread. A line for which it returns false goes the usual way.
pub type Sink = Box<dyn Fn(Level, &str) -> bool + Send + Sync>;

/// Not behind a lock, which a forked child could inherit held.
static SINK: AtomicPtr<Registration> = AtomicPtr::new(ptr::null_mut());

struct Registration {
    sink: Option<Sink>,
    /// It is never freed, since another thread may be in its sink. It stays reachable for the host's leak checker.
    former: AtomicPtr<Self>,
}

pub fn set_sink(sink: Option<Sink>) {
    let new: &Registration = Box::leak(Box::new(Registration { sink, former: AtomicPtr::default() }));
    new.former.store(SINK.swap(ptr::from_ref(new).cast_mut(), Ordering::AcqRel), Ordering::Relaxed);
}

/// What a value of `CCL_LOG_LEVEL` stands for.
pub const LEVELS: [(&str, Level); 6] = [
    ("error", Level::Error),
    ("warn", Level::Warn),
    ("warning", Level::Warn),
    ("info", Level::Info),
    ("debug", Level::Debug),
    ("trace", Level::Debug),
];

/// It reads the variable itself, since reading the settings can log. They report a value that is not allowed.
fn stderr_level() -> Level {
    static LEVEL: OnceLock<Level> = OnceLock::new();
    *LEVEL.get_or_init(|| {
        let value = std::env::var("CCL_LOG_LEVEL").unwrap_or_default();
        let named = LEVELS.iter().find(|(name, _)| name.eq_ignore_ascii_case(value.trim()));
        named.map_or(Level::Warn, |&(_, level)| level)
    })
}

pub fn line(level: Level, text: Arguments) {
    // A panic of the host's logger must not unwind through calls that are running. Its payload could panic again.
    std::mem::forget(catch_unwind(AssertUnwindSafe(|| deliver(level, text))));
}

fn deliver(level: Level, text: Arguments) {
    // SAFETY: a published sink is never freed.
    let sink = unsafe { SINK.load(Ordering::Acquire).as_ref() }.and_then(|current| current.sink.as_ref());
    if sink.is_some_and(|sink| sink(level, &text.to_string())) {
        return;
    }
    // A logger that shows only errors must not swallow the warning that a job is stuck.
    if ::log::log_enabled!(target: TARGET, level) {
        ::log::log!(target: TARGET, level, "{text}");
    } else if level <= stderr_level() {
        let label = if level == Level::Warn { "warning".into() } else { level.as_str().to_lowercase() };
        // One write keeps ranks' lines apart, and a closed stderr must not fail the job.
        let _ = std::io::stderr().write_all(format!("ccl {label}: {text}\n").as_bytes());
    }
}

/// `log!(Warn, "rank {rank} is late")`
#[macro_export]
macro_rules! log {
    ($level:ident, $($text:tt)+) => {
        $crate::log::line($crate::log::Level::$level, format_args!($($text)+))
    };
}
