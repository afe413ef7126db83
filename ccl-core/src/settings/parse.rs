//! Values as people type them. Each parser's error says what is allowed.

use crate::log::Level;
use std::{ops::RangeInclusive, time::Duration};

pub type Parsed<T> = Result<T, String>;

pub fn choice<T: Clone>(text: &str, choices: &[(&str, T)]) -> Parsed<T> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    found.map(|(_, value)| value.clone()).ok_or_else(|| {
        format!("one of {}", choices.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", "))
    })
}

pub fn switch(text: &str) -> Parsed<bool> {
    let words = ["0", "1", "false", "true", "off", "on", "no", "yes"];
    choice(text, &std::array::from_fn::<_, 8, _>(|at| (words[at], at % 2 == 1)))
}

pub fn level(text: &str) -> Parsed<Level> {
    choice(text, &crate::log::LEVELS)
}

/// A size in bytes. `4M`, `4MB` and `4 MiB` are all 4 × 2²⁰, as in nccl-tests.
pub fn bytes(text: &str) -> Parsed<usize> {
    let size = parse_size::Config::new().with_binary().parse_size(text.trim());
    size.ok().and_then(|size| size.try_into().ok()).ok_or_else(|| "a size such as 512, 64K or 4MiB".into())
}

/// Seconds, or a time with units such as `500ms`, `5m` or `1h 30m`. Zero means never.
pub fn duration(text: &str) -> Parsed<Option<Duration>> {
    // In lower case, since `M` would be a month.
    let text = text.trim().to_lowercase();
    let duration = match text.trim_end_matches('s').trim_end().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) if text == "never" => Some(Duration::ZERO),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    let duration = duration.ok_or("seconds, a time such as 500ms, 5m or 1h30m, or 0 for never")?;
    Ok(Some(duration).filter(|duration| !duration.is_zero()))
}

pub fn number(text: &str, allowed: RangeInclusive<usize>) -> Parsed<usize> {
    let number = text.parse().ok().filter(|number| allowed.contains(number));
    number.ok_or_else(|| format!("a whole number from {} to {}", allowed.start(), allowed.end()))
}

/// `3` or `2-5`, with neither end above `max`.
pub fn range(text: &str, max: usize) -> Parsed<RangeInclusive<usize>> {
    let (low, high) = text.split_once(['-', ':']).unwrap_or((text, text));
    match (number(low.trim(), 0..=max), number(high.trim(), 0..=max)) {
        (Ok(low), Ok(high)) if low <= high => Ok(low..=high),
        _ => Err(format!("a number or a range LOW-HIGH, from 0 to {max}")),
    }
}

/// `0,2,4-7`
pub fn cpus(text: &str) -> Parsed<Vec<usize>> {
    let max = rustix::thread::CpuSet::MAX_CPU - 1;
    let ranges: Parsed<Vec<_>> = text.split(',').map(|part| range(part, max)).collect();
    ranges.map(|ranges| ranges.into_iter().flatten().collect()).map_err(|_| "CPUs such as 0,2,4-7".into())
}

pub fn text(text: &str) -> Parsed<Option<String>> {
    Ok(Some(text.to_owned()).filter(|text| !text.is_empty()))
}

/// `None` for `auto`, else what `parse` makes of it.
pub fn or_auto<T>(text: &str, parse: impl FnOnce(&str) -> Parsed<T>) -> Parsed<Option<T>> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    parse(text).map(Some).map_err(|allowed| format!("auto, or {allowed}"))
}
