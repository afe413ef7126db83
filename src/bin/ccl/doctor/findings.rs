//! `ccl doctor` with no process: whether this host, and under a launcher the whole job, is fit to run.

use super::{Outcome, host, job};
use ccl_core::Settings;
use ccl_transport::bootstrap;
use serde::{Deserialize, Serialize};
use std::{fmt::Display, io::Write};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    Fine,
    /// Jobs run, but worse than they could. Like the next, it holds the remedy.
    Warning(String),
    Problem(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub topic: String,
    pub fact: String,
    pub verdict: Verdict,
}

impl Finding {
    pub fn fine(topic: &str, fact: impl Display) -> Self {
        Self { topic: topic.into(), fact: fact.to_string(), verdict: Verdict::Fine }
    }

    pub fn warning(topic: &str, fact: impl Display, remedy: impl Display) -> Self {
        Self { verdict: Verdict::Warning(remedy.to_string()), ..Self::fine(topic, fact) }
    }

    pub fn problem(topic: &str, fact: impl Display, remedy: impl Display) -> Self {
        Self { verdict: Verdict::Problem(remedy.to_string()), ..Self::fine(topic, fact) }
    }
}

/// Exits with 1 if there is a problem.
pub fn run() -> Outcome {
    let findings = match Settings::global() {
        Err(cause) => vec![Finding::problem("settings", cause, "correct the variable, or unset it")],
        Ok(settings) if bootstrap::launcher(settings).is_some() => job::examine(settings),
        Ok(settings) => host::examine(settings),
    };
    let mut out = std::io::stdout().lock();
    for Finding { topic, fact, verdict } in &findings {
        match verdict {
            Verdict::Fine => writeln!(out, "ok       {topic}: {fact}"),
            Verdict::Warning(remedy) => writeln!(out, "warning  {topic}: {fact}\n         remedy: {remedy}"),
            Verdict::Problem(remedy) => writeln!(out, "PROBLEM  {topic}: {fact}\n         remedy: {remedy}"),
        }?;
    }
    Ok(u8::from(findings.iter().any(|finding| matches!(finding.verdict, Verdict::Problem(_)))))
}
