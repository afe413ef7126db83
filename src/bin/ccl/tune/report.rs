//! What `ccl tune` prints. All but the rules is a comment, so the output can be pasted into a tuning file.

use super::super::words;
use super::Timed;
use ccl_core::selection::TuningRule;
use std::{fmt, path::Path};

/// The outcome at one size.
pub(super) struct Measurement {
    pub rule: TuningRule,
    /// Of the larger buffer.
    pub bytes: usize,
    /// By the rule's method.
    pub us: f64,
    pub default: Timed,
}

impl Measurement {
    fn beats_default(&self) -> bool {
        self.rule.method != self.default.method
    }

    fn speedup(&self) -> f64 {
        self.default.us / self.us
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:<80} # {:.2} us; ", self.rule.to_string(), self.us)?;
        if self.beats_default() {
            write!(f, "{} takes {:.2}", self.default.method, self.default.us)
        } else {
            write!(f, "the default")
        }
    }
}

pub(super) fn summary(measurements: &[Measurement], file: &Path) -> String {
    let Some(Measurement { rule: TuningRule { ranks, hosts, .. }, .. }) = measurements.first() else {
        return String::new();
    };
    let mut lines = vec![String::new()];
    for series in measurements.chunk_by(|one, next| one.rule.subject() == next.rule.subject()) {
        let gains = || series.iter().filter(|measurement| measurement.beats_default());
        let Some(best) = gains().max_by(|one, other| one.speedup().total_cmp(&other.speedup())) else {
            continue;
        };
        let sizes = match series.len() {
            1 => String::new(),
            all => format!(
                " at {}; the default loses at {} of {all} sizes",
                words::size(best.bytes as f64),
                gains().count()
            ),
        };
        let (subject, method, default) = (best.rule.subject(), best.rule.method, best.default.method);
        lines
            .push(format!(" {subject}: {method} is {:.2} times as fast as {default}{sizes}", best.speedup()));
    }
    let gains = measurements.iter().filter(|measurement| measurement.beats_default()).count();
    lines.push(format!(
        " Wrote {} for {} on {} to {}; {gains} of them differ{} from the defaults.",
        words::counted(measurements.len() as u64, "rule"),
        words::counted(*ranks as u64, "rank"),
        words::counted(*hosts as u64, "host"),
        file.display(),
        if gains == 1 { "s" } else { "" },
    ));
    // The job may well run in another folder.
    let file = std::path::absolute(file).unwrap_or_else(|_| file.to_owned());
    lines.push(match gains {
        0 => " So this job does not need the file.".to_owned(),
        _ => format!(" To use them, set CCL_TUNING_FILE={}", file.display()),
    });
    lines.iter().map(|line| format!("#{line}\n")).collect()
}

#[test]
fn the_summary_names_the_largest_gain() {
    use crate::{DataType, raw::Collective::Allreduce};
    use ccl_core::{algorithms::*, selection::Method};
    let measured = |bytes, algorithm, us| Measurement {
        rule: TuningRule {
            collective: Allreduce,
            dtype: Some(DataType::BF16),
            hosts: 2,
            ranks: 8,
            bytes: 0..=bytes,
            method: Method::flat(algorithm),
        },
        bytes,
        us,
        default: Timed { method: Method::flat(&ONE_SHOT), us: 6.0 },
    };
    let all = [measured(8, &ONE_SHOT, 6.0), measured(1024, &RING, 3.0), measured(4096, &RING, 4.0)];
    assert_eq!(
        summary(&all, "/a".as_ref()),
        "#\n# allreduce:bf16: ring is 2.00 times as fast as one_shot at 1 KiB; the default loses at 2 of 3 sizes\n\
         # Wrote 3 rules for 8 ranks on 2 hosts to /a; 2 of them differ from the defaults.\n\
         # To use them, set CCL_TUNING_FILE=/a\n"
    );
    assert!(summary(&all[..1], "/a".as_ref()).ends_with("does not need the file.\n"));
}
