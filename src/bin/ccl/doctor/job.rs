//! Under a launcher: every rank's findings, and whether each rank reaches every other.

use super::{
    findings::{Finding, Ranks, Verdict},
    host,
};
use ccl_core::{Deadline, Error, ErrorExt, Result, Settings, error};
use ccl_transport::{
    bootstrap::{self, JobKey, Rendezvous},
    tcp::{Contact, Prober},
};
use serde::{Serialize, de::DeserializeOwned};
use std::time::Duration;

/// How many ranks a line names, and how many unreachable ones a rank reports.
const MAX_NAMED: usize = 8;

/// Once the ranks have met, only rank 0 gets findings: a launcher ends all ranks when one fails, which would cut
/// the report short.
pub fn examine(settings: &Settings) -> Vec<Finding> {
    let own = host::examine(settings);
    meet(settings, own.clone()).unwrap_or_else(|cause| {
        let remedy = "start every rank, and let all of them reach the meeting place; docs/starting.md has each launcher's needs";
        [own, vec![Finding::problem("start-up", cause, remedy)]].concat()
    })
}

fn exchange<T: Serialize + DeserializeOwned>(
    job: &mut dyn Rendezvous,
    prober: &mut Prober,
    settings: &Settings,
    own: &T,
) -> Result<Vec<T>> {
    let limit = settings.warn_after.into_iter().chain(settings.timeout).min();
    let mut deadline = Deadline::new(limit, None);
    let mut on_wait = |missing: &[usize]| {
        while !prober.answer(Duration::from_millis(5)).is_empty() {}
        match limit {
            Some(limit) if deadline.has_expired() => {
                Err(error!(Startup, "after {limit:?} these ranks are missing: {}", list(missing)))
            }
            _ => Ok(()),
        }
    };
    let all =
        job.exchange(&serde_json::to_vec(own).map_err(Error::system("write a report"))?, &mut on_wait)?;
    all.iter()
        .map(|bytes| serde_json::from_slice(bytes).map_err(Error::system("read a rank's report")))
        .collect()
}

fn meet(settings: &Settings, mut own: Vec<Finding>) -> Result<Vec<Finding>> {
    let (mut job, prober) = (bootstrap::from_launcher(settings)?, &mut Prober::new(settings.encrypt)?);
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let hosts = exchange(&mut *job, prober, settings, &host)?;
    let card = prober.manager.listen_for(job.local_address(), job.job_key(), settings);
    let cards: Vec<Result<Contact>> = exchange(&mut *job, prober, settings, &card)?;
    let listening = cards.into_iter().enumerate().filter_map(|(rank, card)| Some((rank, card.ok()?)));
    let (ranks, cards): (Vec<_>, Vec<_>) = listening.unzip();

    let is_local = cards.iter().flat_map(|card| &card.addresses).all(|address| address.ip().is_loopback());
    own.push(match job.job_key() {
        Some(_) => Finding::fine("job key", "connections have to prove it"),
        None if is_local => Finding::fine("job key", "CCL_JOB_KEY is none, and the job stays on loopback"),
        None => Finding::warning(
            "job key",
            "CCL_JOB_KEY is none, so anyone who reaches a host can join",
            "set CCL_JOB_KEY to the same secret on every rank",
        ),
    });
    let remedy =
        "set CCL_TCP_IFACE to a network that all hosts share, and open CCL_TCP_PORT_RANGE in their firewalls";
    let failures = prober.probe(&cards, &job.job_key().unwrap_or(JobKey::NONE));
    if failures.is_empty() {
        own.push(Finding::fine("reach", format_args!("connected to all {} ranks that listen", ranks.len())));
    }
    for (place, why) in failures.iter().take(MAX_NAMED) {
        let rank = ranks[*place];
        own.push(Finding::problem(
            "reach",
            format_args!("cannot connect to rank {rank} on {}: {why}", hosts[rank]),
            remedy,
        ));
    }
    if let Some(more @ 1..) = failures.len().checked_sub(MAX_NAMED) {
        own.push(Finding::problem("reach", format_args!("cannot connect to {more} more ranks"), remedy));
    }
    own.extend(card.err().map(|cause| Finding::problem("reach", cause, remedy)));

    let all = exchange(&mut *job, prober, settings, &own)?;
    if job.rank() > 0 {
        return Ok(Vec::new());
    }
    let launcher =
        bootstrap::launcher(settings).map(|it| format!("{it} started {} ranks, and they met", job.size()));
    let mut findings: Vec<_> = launcher.map(|fact| Finding::fine("start-up", fact)).into_iter().collect();
    findings.extend(merge(all, &hosts));
    Ok(findings)
}

/// Says each thing once, with the ranks that found it.
fn merge(all: Vec<Vec<Finding>>, hosts: &[String]) -> impl Iterator<Item = Finding> {
    let mut merged: Vec<(Finding, Vec<usize>)> = Vec::new();
    for (rank, finding) in
        all.into_iter().enumerate().flat_map(|(rank, own)| own.into_iter().map(move |it| (rank, it)))
    {
        match merged.iter_mut().find(|(known, _)| *known == finding) {
            Some((_, ranks)) => ranks.push(rank),
            None => merged.push((finding, vec![rank])),
        }
    }
    merged.sort_by_key(|(finding, _)| finding.verdict != Verdict::Fine);
    merged.into_iter().map(|(finding, ranks)| {
        let words = match ranks[..] {
            _ if ranks.len() == hosts.len() => "all ranks".into(),
            [rank] => format!("rank {rank} on {}", hosts[rank]),
            _ => format!("ranks {}", list(&ranks)),
        };
        Finding { found_by: Some(Ranks { numbers: ranks, words }), ..finding }
    })
}

fn list(ranks: &[usize]) -> String {
    let named = ranks.iter().take(MAX_NAMED).map(usize::to_string).collect::<Vec<_>>().join(", ");
    if ranks.len() > MAX_NAMED { format!("{named} and {} more", ranks.len() - MAX_NAMED) } else { named }
}
