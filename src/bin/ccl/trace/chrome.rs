//! trace.json, in Chrome's trace event format, for Perfetto.

use super::job::{Job, NOBODY, Names, Part, Place, State, Track};
use super::thinning::{self, Selection};
use super::{Report, words};
use serde_json::{Map, Value, json};
use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};

const MAX_EVENTS: usize = 150_000;

/// A track's events must nest, so calls that overlap get further tracks, up to so many.
const MAX_LANES: usize = 256;

/// An older job's ranks have pids from a multiple of this.
const PIDS_IN_A_JOB: u64 = 1_000_000;

struct Writer<'a> {
    out: &'a mut dyn Write,
    is_first: bool,
    /// By pid and name.
    tids: HashMap<(u64, String), usize>,
    links: u64,
}

fn microseconds(nanoseconds: i64) -> f64 {
    nanoseconds as f64 / 1e3
}

fn arguments(job: &Job, names: &Names, track: Track, Part { place, at, event }: Part) -> Value {
    let (member, kind) = (job.member(place), &names[event.kind]);
    let mut all = Map::new();
    let mut add = |name: &str, value: Value| _ = all.insert(name.to_owned(), value);
    add("communicator", format!("{:016x}", member.id).into());
    add("call", event.number.into());
    add("bytes", event.bytes.into());
    let texts = [
        ("type", &kind.dtype),
        ("op", &kind.op),
        ("algorithm", &kind.algorithm),
        ("transport", &kind.transport),
    ];
    for (name, text) in
        texts.into_iter().chain([("device", &kind.device)]).filter(|(_, text)| !text.is_empty())
    {
        add(name, text.as_str().into());
    }
    if event.peer != NOBODY {
        add(if track == Track::Transfers { "peer" } else { "root" }, event.peer.into());
    }
    if track == Track::Transfers {
        add("tag", member.tags[at].into());
    }
    if track != Track::Device {
        add("waiting_us", microseconds(event.waited).into());
        add("moving_us", microseconds(event.duration() - event.waited).into());
    }
    if event.state != State::Done {
        add("state", json!(event.state));
    }
    all.into()
}

/// For each part, by its track, place and index: the first lane that is free when it starts.
fn lanes(selection: &Selection) -> HashMap<(Track, Place, usize), usize> {
    let mut tracks = BTreeMap::<_, Vec<_>>::new();
    for call in &selection.calls {
        call.parts.iter().for_each(|&Part { place, at, event }| {
            tracks.entry((call.track, place)).or_default().push((event, at))
        });
    }
    let mut lanes = HashMap::new();
    for ((track, place), mut events) in tracks {
        events.sort_by_key(|(event, _)| event.start);
        let mut ends = [i64::MIN; MAX_LANES];
        for (event, at) in events {
            let lane = ends.iter().position(|&end| end <= event.start).unwrap_or(MAX_LANES - 1);
            ends[lane] = event.end;
            lanes.insert((track, place, at), lane);
        }
    }
    lanes
}

impl Writer<'_> {
    fn event(&mut self, event: Value) -> io::Result<()> {
        self.out.write_all(if std::mem::take(&mut self.is_first) { b"\n" } else { b",\n" })?;
        Ok(serde_json::to_writer(&mut *self.out, &event)?)
    }

    fn tid(&mut self, pid: u64, name: String) -> io::Result<usize> {
        let next = self.tids.len() + 1;
        let tid = *self.tids.entry((pid, name.clone())).or_insert(next);
        if tid == next {
            self.event(
                json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}),
            )?;
        }
        Ok(tid)
    }

    fn job(
        &mut self,
        job: &Job,
        names: &Names,
        selection: &Selection,
        first_pid: u64,
        prefix: &str,
    ) -> io::Result<()> {
        let pid = |rank: usize| first_pid + u64::from(job.ranks[rank].number);
        for (index, rank) in job.ranks.iter().enumerate() {
            let (pid, name) =
                (pid(index), format!("{prefix}rank {} ({}, pid {})", rank.number, rank.host, rank.pid));
            self.event(json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}))?;
            self.event(
                json!({"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}),
            )?;
            for failure in rank.members.iter().filter_map(|member| member.failure.as_ref()) {
                let (ts, args) = (microseconds(failure.time), json!({"message": failure.message}));
                self.event(json!({"ph": "i", "s": "p", "name": "failure", "pid": pid, "tid": 0, "ts": ts, "args": args}))?;
            }
        }
        for &(rank, range) in &selection.ranges {
            let (pid, name) = (pid(rank), job.ranks[rank].label(range));
            let tid = self.tid(pid, format!("ranges of thread {}", range.thread))?;
            let (ts, dur) = (microseconds(range.start), microseconds((range.end - range.start).max(0)));
            self.event(json!({"ph": "X", "cat": "range", "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur}))?;
        }
        self.calls(job, names, selection, &pid)
    }

    /// Each call's parts, and the arrows that link them.
    fn calls(
        &mut self,
        job: &Job,
        names: &Names,
        selection: &Selection,
        pid: &dyn Fn(usize) -> u64,
    ) -> io::Result<()> {
        let lanes = lanes(selection);
        for call in &selection.calls {
            let mut parts = call.parts.clone();
            parts.sort_by_key(|part| part.event.start);
            self.links += 1;
            for (step, &part) in parts.iter().enumerate() {
                let Part { place, at, event } = part;
                let (pid, id, kind) = (pid(place.rank), job.member(place).id, &names[event.kind]);
                let (cat, title) = match call.track {
                    Track::Collectives => ("collective", format!("collectives of {id:016x}")),
                    Track::Transfers => ("exchange", format!("sends and receives of {id:016x}")),
                    Track::Device => ("device", format!("device {} for {id:016x}", kind.device)),
                };
                let lane = lanes[&(call.track, place, at)];
                let tid = self.tid(pid, if lane == 0 { title } else { format!("{title} ({})", lane + 1) })?;
                let (ts, dur) = (microseconds(event.start), microseconds(event.duration()));
                let args = arguments(job, names, call.track, part);
                let name = &kind.name;
                self.event(json!({"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}))?;
                let phase = match (step, parts.len() - step) {
                    (0, 1) => continue,
                    (0, _) => "s",
                    (_, 1) => "f",
                    _ => "t",
                };
                let id = self.links;
                self.event(json!({"ph": phase, "bp": "e", "cat": "link", "name": "same call", "id": id, "pid": pid, "tid": tid, "ts": ts}))?;
            }
        }
        Ok(())
    }
}

/// Says so if the events were thinned.
pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<Option<String>> {
    let Report { jobs, names, warnings } = report;
    let selections: Vec<_> =
        jobs.iter().map(|it| Selection::new(&it.job, names, MAX_EVENTS / jobs.len())).collect();
    let thinned = thinning::note(&selections);
    let about = jobs.iter().map(
        |it| json!({"start": words::date(it.job.unix_time()), "verdict": it.verdict, "clocks": it.clocks}),
    );
    let other = json!({"jobs": about.collect::<Vec<_>>(), "warnings": warnings, "thinned": thinned});
    write!(out, r#"{{"displayTimeUnit":"ns","otherData":{other},"traceEvents":["#)?;
    let mut writer = Writer { out, is_first: true, tids: HashMap::new(), links: 0 };
    for (index, (findings, selection)) in (0..).zip(jobs.iter().zip(&selections)) {
        let prefix = if jobs.len() > 1 { format!("job {}, ", index + 1) } else { String::new() };
        writer.job(&findings.job, names, selection, index * PIDS_IN_A_JOB, &prefix)?;
    }
    writeln!(out, "\n]}}").map(|()| thinned)
}
