//! The answers in words: who made the others wait, and where a failed job stopped.

use super::analysis::{Analysis, Lateness, TRANSFERS};
use super::job::{Communicator, Event, Job, Member, NOBODY, Names, Place, State};
use super::words;
use std::collections::BTreeMap;

/// A rank is named if it cost the others this share of the time from the first call to the last, and so many
/// times what the median rank did,
const MIN_SHARE: f64 = 0.05;
const MIN_RATIO: f64 = 3.0;

/// and if chance does not explain that: it is so many standard errors, which takes five late calls, or this long.
const MIN_SIGNIFICANCE: f64 = 2.1;
const BEYOND_DOUBT: f64 = 0.5e9;

const MAX_NAMED: usize = 3;

/// The indices of the ranks that held the others up, the worst first.
pub fn culprits(analysis: &Analysis) -> Vec<usize> {
    let mut all: Vec<(usize, Lateness)> =
        analysis.ranks.iter().map(|rank| rank.all_lateness()).enumerate().collect();
    all.sort_by(|one, other| other.1.cost.total_cmp(&one.1.cost));
    let Some(&(_, usual)) = all.get(all.len() / 2) else { return Vec::new() };
    let stands_out = |(_, Lateness { cost, squares, .. }): &&(usize, Lateness)| {
        let is_sure =
            cost - usual.cost >= BEYOND_DOUBT.min(MIN_SIGNIFICANCE * (squares + usual.squares).sqrt());
        *cost >= MIN_SHARE * (analysis.last_end - analysis.first_start) as f64
            && *cost >= MIN_RATIO * usual.cost
            && is_sure
    };
    all.iter().filter(stands_out).map(|(rank, _)| *rank).collect()
}

fn plural(collective: &str) -> String {
    match collective {
        TRANSFERS => "its sends and receives".into(),
        name if name.ends_with('v') => format!("{name} calls"),
        name => format!("{name}s"),
    }
}

pub fn lateness(job: &Job, analysis: &Analysis) -> Vec<String> {
    let culprits = culprits(analysis);
    let sentence = |&rank: &usize| {
        let totals = &analysis.ranks[rank];
        let (&collective, worst) =
            totals.lateness.iter().max_by(|one, other| one.1.cost.total_cmp(&other.1.cost))?;
        let all = totals.all_lateness();
        let cost = all.cost;
        let share = |lateness: &Lateness| words::percent(lateness.last as f64, lateness.calls as f64);
        let costliest = format!("{} of {}", share(worst), plural(&analysis.collectives[collective].name));
        // The first figure is the table's, which counts calls of every kind.
        let how_often = match share(&all) {
            overall if overall == share(worst) => costliest,
            overall => format!("{overall} of all calls ({costliest})"),
        };
        Some(format!(
            "rank {} came last to {how_often}, and cost the others {} each, {} of the run",
            job.ranks[rank].number,
            words::time(cost),
            words::percent(cost, job.duration as f64),
        ))
    };
    let mut sentences: Vec<_> = culprits.iter().take(MAX_NAMED).filter_map(sentence).collect();
    if let Some(more @ [_, ..]) = culprits.get(MAX_NAMED..) {
        sentences
            .push(format!("also late: {}", words::ranks(more.iter().map(|&rank| job.ranks[rank].number))));
    }
    if sentences.is_empty() {
        let lateness: Lateness = analysis.ranks.iter().map(|rank| rank.all_lateness()).sum();
        sentences.push(match lateness.calls {
            0 => "no call was recorded by more than one rank, so nobody can be named".into(),
            _ => format!(
                "nobody stands out as slow; waiting for latecomers took {} of the run",
                words::percent(lateness.cost.min(job.duration as f64), job.duration as f64)
            ),
        });
    }
    sentences
}

/// The call in which a job failed, or in which its trace ends.
pub struct Stop {
    pub headline: String,
    /// The error that the first rank to notice got.
    pub message: Option<String>,
    /// A sentence for each group of ranks that were in the same place.
    pub whereabouts: Vec<String>,
    pub time: i64,
}

/// The call that a member was in when its communicator failed or its trace ended.
fn last_call(member: &Member) -> Option<&Event> {
    let was_running = |event: &&Event| match (event.state, &member.failure) {
        (State::Failed, Some(failure)) => event.end >= failure.time,
        (state, _) => state == State::Unfinished,
    };
    member.collectives.iter().find(was_running).or_else(|| member.transfers.iter().find(was_running))
}

fn describe(event: &Event, names: &Names) -> String {
    match &*names[event.kind].name {
        "recv" if event.peer == NOBODY => "a recv from any rank".into(),
        "recv" => format!("a recv from rank {}", event.peer),
        "send" => format!("a send to rank {}", event.peer),
        name => format!("{name} #{}", event.number),
    }
}

fn whereabouts(job: &Job, names: &Names, comm: &Communicator) -> Vec<String> {
    let mut groups = BTreeMap::<String, Vec<u32>>::new();
    for &place in comm.members.values() {
        let (rank, member) = (&job.ranks[place.rank], job.member(place));
        let position = match (last_call(member), member.collectives.last().or(member.transfers.last())) {
            (Some(call), _) => format!("in {}", describe(call, names)),
            (None, Some(call)) => format!("had finished {} and made no further call", describe(call, names)),
            (None, None) => "had made no call".into(),
        };
        let fate = match () {
            () if rank.is_cut => "the file is not complete",
            () if member.failure.is_some() => "got the error",
            () if member.has_left => "left the communicator",
            () => "the trace ends there: killed, exited or still running",
        };
        groups.entry(format!("{position}; {fate}")).or_default().push(rank.number);
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|(_, ranks)| ranks.len());
    groups.into_iter().map(|(position, ranks)| format!("{}: {position}", words::ranks(ranks))).collect()
}

pub fn stop(job: &Job, names: &Names) -> Option<Stop> {
    let members =
        || job.communicators.iter().flat_map(|comm| comm.members.values().map(move |&place| (comm, place)));
    let failed =
        |(comm, place): (_, Place)| job.member(place).failure.as_ref().map(|it| (it.time, comm, Some(it)));
    let hung = |(comm, place): (_, Place)| Some((last_call(job.member(place))?.start, comm, None));
    let (time, comm, failure) = members()
        .filter_map(failed)
        .min_by_key(|it| it.0)
        .or_else(|| members().filter_map(hung).min_by_key(|it| it.0))?;

    let calls = comm.members.values().filter_map(|&place| last_call(job.member(place)));
    let call = calls.min_by_key(|call| call.start);
    let mut headline = match (call, failure) {
        (Some(call), Some(_)) => format!("the job failed in {}", describe(call, names)),
        (Some(call), None) => format!("the job stopped in {}", describe(call, names)),
        (None, _) => "the job failed between calls".into(),
    };
    if comm.id != job.communicators[0].id {
        headline += &format!(" of communicator {:016x}", comm.id);
    }
    headline += &format!(", after {}", words::time(time as f64));
    let in_job = |rank: u32| comm.members.get(&rank).map_or(rank, |place| job.ranks[place.rank].number);
    if let Some(blamed) = failure.and_then(|failure| failure.blamed) {
        headline += &format!(", because of rank {}", in_job(blamed));
    }
    let message = failure.map(|failure| failure.message.clone());
    Some(Stop {
        headline,
        message,
        whereabouts: whereabouts(job, names, comm),
        time: call.map_or(time, |call| call.start),
    })
}
