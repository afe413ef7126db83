//! A suite of tests, and the run of several.

use crate::{Component, Shell};
use anyhow::Result;
use std::{fmt, process::ExitCode, time::Instant};

/// Many tests of these suites wait for a timeout, so on few cores more of them run at once than there are cores.
const MOSTLY_WAITING: [&str; 5] = ["workspace", "hosts", "scale", "starting", "ofi"];

pub struct Suite {
    pub name: &'static str,
    pub about: &'static str,
    /// Installed first. If one cannot be had the suite is skipped, or fails when `CI=true`.
    pub needs: &'static [&'static Component],
    /// The deadline, builds included and installs apart.
    pub minutes: u64,
    pub run: fn(&Shell) -> Result<()>,
}

/// The error of a suite that lacks its hardware, or has to be asked for. It is then skipped, in CI too.
#[derive(Debug)]
pub struct Skipped(pub &'static str);

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.0)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
enum Verdict {
    Passed,
    Failed,
    Skipped,
}

impl Suite {
    /// The verdict, and its reason.
    fn judge(&self, in_ci: bool) -> (Verdict, String) {
        if let Err(missing) = self.needs.iter().try_for_each(|component| component.ensure().map(drop)) {
            return (if in_ci { Verdict::Failed } else { Verdict::Skipped }, format!("{missing:#}"));
        }
        let mut shell = Shell::new(self.minutes);
        self.needs.iter().for_each(|component| shell.export(component.variable(), component.dir()));
        if MOSTLY_WAITING.contains(&self.name) && std::env::var_os("RUST_TEST_THREADS").is_none() {
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            shell.export("RUST_TEST_THREADS".to_owned(), cores.max(4).to_string());
        }
        match std::panic::catch_unwind(|| (self.run)(&shell)) {
            Ok(Ok(())) => (Verdict::Passed, String::new()),
            Ok(Err(failure)) if failure.is::<Skipped>() => (Verdict::Skipped, failure.to_string()),
            Ok(Err(failure)) => (Verdict::Failed, format!("{failure:#}")),
            Err(_) => (Verdict::Failed, "it panicked".to_owned()),
        }
    }
}

/// Runs every suite, whatever became of those before it, and prints a summary.
pub fn run_suites(suites: &[&Suite]) -> ExitCode {
    let in_ci = std::env::var("CI").is_ok_and(|value| value.eq_ignore_ascii_case("true") || value == "1");
    let mut outcomes = Vec::new();
    for suite in suites {
        println!("\n=== {}: {}", suite.name, suite.about);
        let start = Instant::now();
        let (verdict, reason) = suite.judge(in_ci);
        outcomes.push(Outcome { name: suite.name, verdict, reason, seconds: start.elapsed().as_secs() });
    }
    print!("\n=== summary\n{}", summary(&outcomes));
    let failed = outcomes.iter().any(|outcome| outcome.verdict == Verdict::Failed);
    if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

struct Outcome {
    name: &'static str,
    verdict: Verdict,
    reason: String,
    seconds: u64,
}

/// A line for each suite, and then the totals, which name the suites that did not pass.
fn summary(outcomes: &[Outcome]) -> String {
    let word = |verdict: Verdict| format!("{verdict:?}").to_lowercase();
    let mut text = String::new();
    for Outcome { name, verdict, reason, seconds } in outcomes {
        text += format!("{name:<20} {:<8} {seconds:>4} s  {reason}", word(*verdict)).trim_end();
        text += "\n";
    }
    let totals = [Verdict::Passed, Verdict::Failed, Verdict::Skipped].map(|verdict| {
        let names: Vec<_> = outcomes.iter().filter(|it| it.verdict == verdict).map(|it| it.name).collect();
        let count = format!("{} {}", names.len(), word(verdict));
        if verdict == Verdict::Passed || names.is_empty() {
            count
        } else {
            format!("{count} ({})", names.join(", "))
        }
    });
    let seconds: u64 = outcomes.iter().map(|outcome| outcome.seconds).sum();
    format!("{text}\n{}, in {} min {} s\n", totals.join(", "), seconds / 60, seconds % 60)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Source;
    use std::process::Command;

    const PASSING: Suite = Suite {
        name: "",
        about: "",
        needs: &[],
        minutes: 5,
        run: |shell| shell.run(&mut Command::new("true")),
    };

    #[test]
    fn a_failed_or_late_command_fails_its_suite() {
        assert_eq!(PASSING.judge(false).0, Verdict::Passed);
        let failing = Suite { run: |shell| shell.run(&mut Command::new("false")), ..PASSING };
        assert_eq!(failing.judge(false).0, Verdict::Failed);
        let late = Suite { minutes: 0, run: |shell| shell.run(Command::new("sleep").arg("600")), ..PASSING };
        assert_eq!(late.judge(false), (Verdict::Failed, "`sleep 600` ran past the deadline".to_owned()));
    }

    #[test]
    fn the_summary_names_what_was_skipped() {
        let outcome =
            |name, verdict, reason: &str| Outcome { name, verdict, reason: reason.into(), seconds: 40 };
        let text =
            summary(&[outcome("lint", Verdict::Passed, ""), outcome("cuda", Verdict::Skipped, "no GPU")]);
        assert!(text.contains("cuda                 skipped    40 s  no GPU\n"), "{text}");
        assert!(text.ends_with("1 passed, 0 failed, 1 skipped (cuda), in 1 min 20 s\n"), "{text}");
    }

    #[test]
    fn missing_hardware_skips_even_in_ci() {
        let suite = Suite { run: |_| anyhow::bail!(Skipped("this machine has no GPU")), ..PASSING };
        assert_eq!(suite.judge(true), (Verdict::Skipped, "this machine has no GPU".to_owned()));
    }

    #[test]
    fn a_missing_component_skips_but_fails_in_ci() {
        if test_support::rank().is_none() {
            let home = crate::target_dir().join("tmp/xtask-home");
            let mut inner = test_support::start_ranks(1, |_, command| _ = command.env("HOME", &home));
            assert!(inner.remove(0).finish().success().stdout.contains("1 passed"));
            return;
        }
        const REFUSED: Source = Source::Custom { version: "1", install: |_, _| anyhow::bail!("refused") };
        let suite =
            Suite { needs: &[&Component { name: "absent", about: "", sources: &[REFUSED] }], ..PASSING };
        assert_eq!(suite.judge(false), (Verdict::Skipped, "cannot install absent: refused".to_owned()));
        assert_eq!(suite.judge(true).0, Verdict::Failed);
    }
}
