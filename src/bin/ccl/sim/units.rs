//! The figures of a cluster, as people write them.

use ccl_core::{settings::parse, sim::MAX_RANKS};

pub fn participants(text: &str) -> Result<usize, String> {
    parse::number(text.trim(), 1..=MAX_RANKS).map_err(|allowed| format!("it takes {allowed}"))
}

fn number_and_unit(text: &str) -> Option<(f64, &str)> {
    let (number, unit) = text.split_at(text.rfind(|letter: char| letter.is_ascii_digit())? + 1);
    Some((number.trim().parse().ok()?, unit.trim()))
}

/// In seconds. A bare number is microseconds.
pub fn time(text: &str) -> Result<f64, &'static str> {
    let seconds = number_and_unit(text).and_then(|(number, unit)| match &*unit.to_lowercase() {
        "ns" => Some(number / 1e9),
        "" | "us" | "µs" | "μs" => Some(number / 1e6),
        "ms" => Some(number / 1e3),
        "s" => Some(number),
        _ => None,
    });
    seconds
        .filter(|seconds| (0.0..=10.0).contains(seconds))
        .ok_or("it takes a time such as 5us or 1.5ms, up to 10s")
}

/// In bytes a second. A bare number is GB/s, and a small `b` stands for bits.
pub fn rate(text: &str) -> Result<f64, &'static str> {
    let bytes = number_and_unit(text).and_then(|(number, unit)| {
        let unit = ["/s", "/S", "ps", "PS"].iter().find_map(|per| unit.strip_suffix(per)).unwrap_or(unit);
        let (prefix, rest) = if unit.is_empty() { ("G", "B") } else { unit.split_at(unit.find(['b', 'B'])?) };
        let power = ["", "k", "m", "g", "t"]
            .iter()
            .position(|it| it.eq_ignore_ascii_case(prefix.trim_end_matches('i')))?;
        let scale = if prefix.ends_with('i') { 1024f64 } else { 1000.0 }.powi(power as i32);
        match &*rest.to_lowercase() {
            _ if rest == "B" => Some(number * scale),
            "byte" | "bytes" => Some(number * scale),
            "b" | "bit" | "bits" => Some(number * scale / 8.0),
            _ => None,
        }
    });
    bytes.filter(|bytes| (1.0..=1e15).contains(bytes)).ok_or("it takes a rate such as 100Gbit/s or 12.5GB/s")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_read_as_people_write_them() {
        for text in ["12.5", "12.5GB/s", " 12500 MB/s", "100Gb/s", "100 Gbps", "100gbit/s", "1e2GBIT"] {
            assert_eq!(rate(text), Ok(12.5e9), "{text}");
        }
        assert_eq!(rate("1 GiB/s"), Ok(1073741824.0));
        for text in ["1500", "1500us", "1500 µs ", "1.5MS", "1.5e-3s"] {
            assert_eq!(time(text), Ok(1.5e-3), "{text}");
        }
        for text in ["", "fast", "-1", "1 parsec", "inf", "1e99"] {
            assert!(rate(text).is_err() && time(text).is_err(), "{text}");
        }
        assert!(rate("0").is_err() && rate("100G").is_err());
    }
}
