//! A host program that takes the library's log lines.

use log::{Level, Metadata, Record};
use test_support::{run, this_test};

/// Prints the records of one level.
struct Only(Level);

impl log::Log for Only {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() == self.0
    }

    fn log(&self, record: &Record) {
        println!("{} {}: {}", record.target(), record.level(), record.args());
    }

    fn flush(&self) {}
}

#[test]
fn a_line_goes_to_the_logger_that_wants_it_or_else_to_stderr() {
    if let Ok(level) = std::env::var("TEST_LEVEL") {
        log::set_logger(Box::leak(Box::new(Only(level.parse().unwrap())))).unwrap();
        log::set_max_level(log::LevelFilter::Trace);
        return ccl::init().unwrap().close().unwrap();
    }
    let job = |level| run(this_test().env("TEST_LEVEL", level).env("CCL_TIMEOTU", "1")).success();
    let end = job("warn");
    assert!(end.stdout.contains("ccl WARN: CCL_TIMEOTU is not a setting") && end.stderr.is_empty(), "{end}");
    let end = job("info");
    assert!(end.stdout.contains("ccl INFO: rank 0 of 1 has joined"), "{end}");
    assert!(end.stderr.starts_with("ccl warning: CCL_TIMEOTU"), "{end}");
}
