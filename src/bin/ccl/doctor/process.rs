//! Asks live processes for their flight records: a rank, or all ranks that a launcher has started.

use super::Outcome;
use ccl_core::comm::{CommReport, Report};
use ccl_core::{Result, error};
use ccl_transport::shm::DescriptorServerAddress;
use serde_json::{Value, json};
use std::io::Write;
use std::time::{Duration, Instant};

/// The thread that answers does nothing else, so only a stopped process takes this long.
const TIMEOUT: Duration = Duration::from_secs(3);
/// Each is asked by a thread, so that stopped processes cost one timeout between them.
const ASKED_AT_ONCE: usize = 256;
/// In a deadlock each rank blames another, and all tell of the same circle.
const MAX_VERDICTS: usize = 4;
const MAX_SUGGESTED: usize = 16;

enum Answer {
    Report(Report),
    /// From another version of the library.
    Text(String),
}

pub fn examine(pid: u32, json: bool) -> Outcome {
    let (processes, others): (Vec<_>, Vec<_>) =
        DescriptorServerAddress::all()?.into_iter().partition(|process| descends_from(process.pid, pid));
    if processes.is_empty() {
        return Err(explain_absence(pid, &others).into());
    }
    let (mut report, mut notes, mut answers) = (Report::default(), Vec::new(), 0);
    for (process, answer) in processes.iter().zip(ask_all(&processes)) {
        answers += usize::from(answer.is_ok());
        match answer {
            Ok(Answer::Report(own)) if own.communicators.is_empty() => {
                notes.push((process.pid, format!("process {}: {own}", process.pid)));
            }
            Ok(Answer::Report(own)) => merge(&mut report, own),
            Ok(Answer::Text(text)) => notes.push((process.pid, text)),
            Err(error) => notes.push((process.pid, error.to_string())),
        }
    }
    let mut lines: Vec<_> = notes.iter().map(|(_, note)| note.clone()).collect();
    if answers == 0 {
        return Err(lines.join("\n").into());
    }
    if json {
        let notes: Vec<_> = notes.iter().map(|(pid, text)| json!({"pid": pid, "text": text})).collect();
        let communicators: Vec<_> = report.communicators.iter().map(object).collect();
        lines = vec![
            json!({"communicators": communicators, "omitted": report.omitted, "notes": notes}).to_string(),
        ];
    } else if !report.communicators.is_empty() {
        lines.insert(0, report.to_string());
    }
    writeln!(std::io::stdout(), "{}", lines.join("\n"))?;
    Ok(0)
}

/// Whether `pid` is `ancestor`, or was started by it through any number of wrappers.
fn descends_from(pid: u32, ancestor: u32) -> bool {
    let parent = |pid: &u32| {
        let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        status
            .lines()
            .find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
            .filter(|&parent| parent != 0)
    };
    std::iter::successors(Some(pid), parent).any(|pid| pid == ancestor)
}

fn explain_absence(pid: u32, others: &[DescriptorServerAddress]) -> String {
    let mut text = match std::fs::exists(format!("/proc/{pid}")) {
        Ok(false) => format!("there is no process {pid}"),
        _ => format!(
            "process {pid} has made no communicator, nor has any process that it started on this host and in this \
             network namespace"
        ),
    };
    // The ranks of `srun`, for one, are children of a daemon.
    let pids: Vec<_> = others.iter().take(MAX_SUGGESTED).map(|process| process.pid.to_string()).collect();
    if !pids.is_empty() {
        text += &format!("; these processes use the library: {}", pids.join(", "));
    }
    text
}

fn ask_all(processes: &[DescriptorServerAddress]) -> Vec<Result<Answer>> {
    let ask_together = |processes: &[DescriptorServerAddress]| {
        std::thread::scope(|scope| {
            let start = |&process| std::thread::Builder::new().spawn_scoped(scope, move || ask(process));
            let threads: Vec<_> = processes.iter().map(start).collect();
            let answers = threads.into_iter().map(|thread| thread.ok()?.join().ok());
            // Without a thread, it is asked from here.
            answers
                .zip(processes)
                .map(|(answer, &process)| answer.unwrap_or_else(|| ask(process)))
                .collect::<Vec<_>>()
        })
    };
    processes.chunks(ASKED_AT_ONCE).flat_map(ask_together).collect()
}

fn ask(process: DescriptorServerAddress) -> Result<Answer> {
    let (pid, asked_at) = (process.pid, Instant::now());
    let mut on_wait = || {
        if asked_at.elapsed() < TIMEOUT {
            return Ok(());
        }
        Err(error!(
            Timeout,
            "process {pid} does not answer, as when a signal or a debugger has stopped it; ask another rank"
        ))
    };
    match process.details(&mut on_wait)? {
        Some(report) => Ok(Answer::Report(report)),
        None => process.report(&mut on_wait).map(Answer::Text),
    }
}

/// Keeps one account of each communicator, with the lowest rank's calls and all ranks' verdicts.
fn merge(all: &mut Report, own: Report) {
    all.omitted = all.omitted.max(own.omitted);
    for mut comm in own.communicators {
        let Some(known) = all.communicators.iter_mut().find(|known| known.id == comm.id) else {
            all.communicators.push(comm);
            continue;
        };
        if comm.rank < known.rank {
            std::mem::swap(known, &mut comm);
        }
        known.failure = known.failure.take().or(comm.failure);
        known.ranks.extend(comm.ranks);
        known.ranks.sort_by_key(|rank| rank.rank);
        known.ranks.dedup_by_key(|rank| rank.rank);
        known.verdicts.extend(comm.verdicts);
        known.verdicts.sort_by_key(|verdict| verdict.rank);
        known.verdicts.dedup_by_key(|verdict| verdict.rank);
        known.verdicts.truncate(MAX_VERDICTS);
    }
}

fn object(comm: &CommReport) -> Value {
    let ranks = comm.ranks.iter().map(|rank| {
        json!({
            "rank": rank.rank,
            "host": rank.identity.host,
            "pid": rank.identity.pid,
            "alive": rank.is_alive,
            "waits_for": rank.waits_for,
            "state": rank.state,
        })
    });
    json!({
        "id": format!("{:016x}", comm.id),
        "size": comm.size,
        "rank": comm.rank,
        "last_calls": comm.last_calls,
        "ranks": ranks.collect::<Vec<_>>(),
        "failure": comm.failure,
        "verdicts": comm.verdicts,
    })
}
