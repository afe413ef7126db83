//! `ccl doctor` with no process: whether this host, and under a launcher the whole job, is fit to run.

use super::{Outcome, host, job};
use ccl_core::Settings;
use ccl_transport::bootstrap;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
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
    /// `None` without a launcher.
    pub found_by: Option<Ranks>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ranks {
    pub numbers: Vec<usize>,
    /// As in "all ranks".
    pub words: String,
}

impl Finding {
    pub fn fine(topic: &str, fact: impl Display) -> Self {
        Self { topic: topic.into(), fact: fact.to_string(), verdict: Verdict::Fine, found_by: None }
    }

    pub fn warning(topic: &str, fact: impl Display, remedy: impl Display) -> Self {
        Self { verdict: Verdict::Warning(remedy.to_string()), ..Self::fine(topic, fact) }
    }

    pub fn problem(topic: &str, fact: impl Display, remedy: impl Display) -> Self {
        Self { verdict: Verdict::Problem(remedy.to_string()), ..Self::fine(topic, fact) }
    }
}

/// Exits with 1 if there is a problem.
pub fn run(json: bool) -> Outcome {
    let findings = match Settings::global() {
        Err(cause) => vec![Finding::problem("settings", cause, "correct the variable, or unset it")],
        Ok(settings) if bootstrap::launcher(settings).is_some() => job::examine(settings),
        Ok(settings) => host::examine(settings),
    };
    let is_fit = !findings.iter().any(|finding| matches!(finding.verdict, Verdict::Problem(_)));
    let mut out = std::io::stdout().lock();
    if !json {
        findings.iter().try_for_each(|finding| print(finding, &mut out))?;
    } else if !findings.is_empty() {
        writeln!(
            out,
            "{}",
            json!({"ok": is_fit, "findings": findings.iter().map(object).collect::<Vec<_>>()})
        )?;
    }
    Ok(u8::from(!is_fit))
}

fn print(Finding { topic, fact, verdict, found_by }: &Finding, out: &mut impl Write) -> std::io::Result<()> {
    let topic = found_by.as_ref().map_or(topic.clone(), |ranks| format!("{topic} ({})", ranks.words));
    match verdict {
        Verdict::Fine => writeln!(out, "ok       {topic}: {fact}"),
        Verdict::Warning(remedy) => writeln!(out, "warning  {topic}: {fact}\n         remedy: {remedy}"),
        Verdict::Problem(remedy) => writeln!(out, "PROBLEM  {topic}: {fact}\n         remedy: {remedy}"),
    }
}

fn object(Finding { topic, fact, verdict, found_by }: &Finding) -> Value {
    let (status, remedy) = match verdict {
        Verdict::Fine => ("ok", None),
        Verdict::Warning(remedy) => ("warning", Some(remedy)),
        Verdict::Problem(remedy) => ("problem", Some(remedy)),
    };
    let ranks = found_by.as_ref().map(|ranks| &ranks.numbers);
    json!({"status": status, "topic": topic, "fact": fact, "remedy": remedy, "ranks": ranks})
}
