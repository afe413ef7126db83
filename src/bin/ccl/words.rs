//! Numbers and lists as people read them.

use std::ops::Range;

const MAX_RUNS: usize = 12;

/// Three digits, and the unit that suits them.
fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= step - 0.5 && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    let digits = format!("{value:.*}", usize::from(value < 99.95) + usize::from(value < 9.995));
    let digits =
        if digits.contains('.') { digits.trim_end_matches('0').trim_end_matches('.') } else { &digits };
    format!("{digits} {}", units[unit])
}

pub fn time(nanoseconds: f64) -> String {
    if nanoseconds == 0.0 { "0 s".into() } else { scaled(nanoseconds, 1000.0, &["ns", "µs", "ms", "s"]) }
}

pub fn size(bytes: f64) -> String {
    scaled(bytes, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"])
}

pub fn bandwidth(bytes_a_second: f64) -> String {
    scaled(bytes_a_second, 1000.0, &["B/s", "kB/s", "MB/s", "GB/s", "TB/s"])
}

pub fn percent(part: f64, whole: f64) -> String {
    format!("{:.0}%", 100.0 * part / whole.max(1.0))
}

/// `1,234,567`
pub fn count(count: u64) -> String {
    if count < 1000 {
        count.to_string()
    } else {
        format!("{},{:03}", self::count(count / 1000), count % 1000)
    }
}

/// `1 rank`, `2 ranks`
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", self::count(count), if count == 1 { "" } else { "s" })
}

/// `rank 3`, `ranks 0-2, 5`
pub fn rank_runs(runs: &[Range<u32>]) -> String {
    let run = |run: &Range<u32>| {
        if run.len() == 1 { run.start.to_string() } else { format!("{}-{}", run.start, run.end - 1) }
    };
    let list = runs.iter().take(MAX_RUNS).map(run).collect::<Vec<_>>().join(", ");
    match runs {
        [only] if only.len() == 1 => format!("rank {list}"),
        _ if runs.len() > MAX_RUNS => format!("ranks {list} and more"),
        _ => format!("ranks {list}"),
    }
}

pub fn ranks(ranks: impl IntoIterator<Item = u32>) -> String {
    let mut ranks = Vec::from_iter(ranks);
    ranks.sort();
    let runs =
        ranks.chunk_by(|one, next| next - one <= 1).map(|run| run[0]..run[run.len() - 1].saturating_add(1));
    rank_runs(&runs.collect::<Vec<_>>())
}

/// `2026-03-01 12:30:05 UTC`
pub fn date(unix_nanoseconds: i64) -> String {
    let seconds = unix_nanoseconds / 1_000_000_000;
    // SAFETY: all zeroes is a `tm`, and the call only fills it in.
    let libc::tm { tm_year, tm_mon, tm_mday, tm_hour, tm_min, tm_sec, .. } = unsafe {
        let mut parts = std::mem::zeroed();
        libc::gmtime_r(&seconds, &mut parts);
        parts
    };
    format!("{}-{:02}-{tm_mday:02} {tm_hour:02}:{tm_min:02}:{tm_sec:02} UTC", tm_year + 1900, tm_mon + 1)
}

/// Text from a file, without what a terminal would take for a command.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(
            |letter| if letter.is_control() { letter.escape_default().collect() } else { letter.to_string() },
        )
        .collect()
}

/// Text from a file, as HTML shows it.
pub fn html(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
