//! report.html: one file, which needs nothing else. Only the timeline is drawn by a script.

use super::job::{Job, NOBODY, Names, Part, Rank, State, Track};
use super::summary::MAX_RANKS;
use super::thinning::{self, Selection};
use super::words::html;
use super::{Findings, Report, charts, verdict};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::io::{self, Write};

const MAX_EVENTS: usize = 40_000;

/// A thinned timeline also shows all calls, added up in so many slices of time for a rank, and for all.
const MAX_SLICES_OF_A_RANK: usize = 1000;
const MAX_SLICES: usize = 100_000;

/// For each slice of the run, the percentages spent waiting and moving data.
fn slices(rank: &Rank, duration: i64, count: usize) -> Vec<[u8; 2]> {
    let (mut slices, width) = (vec![[0.0; 2]; count], duration as f64 / count as f64);
    for event in rank.calls() {
        let times = [event.start, event.start + event.waited, event.end].map(|time| time as f64 / width);
        for (side, [from, to]) in [[times[0], times[1]], [times[1], times[2]]].into_iter().enumerate() {
            for (at, slice) in
                slices.iter_mut().enumerate().take((to as usize).saturating_add(1)).skip(from as usize)
            {
                slice[side] += to.min(at as f64 + 1.0) - from.max(at as f64);
            }
        }
    }
    let percent = |[waiting, moving]: [f64; 2]| {
        [waiting, moving].map(|it| (100.0 * it / (waiting + moving).max(1.0)).round() as u8)
    };
    slices.into_iter().map(percent).collect()
}

/// What timeline.js draws.
fn timeline(findings: &Findings, names: &Names, selection: &Selection, slice_count: usize) -> Value {
    let Job { ranks, duration, .. } = &findings.job;
    let (mut calls, mut ranges) = (vec![Vec::new(); ranks.len()], vec![Vec::new(); ranks.len()]);
    let (mut kinds, mut comms) = (BTreeMap::new(), BTreeMap::new());
    for (link, call) in selection.calls.iter().enumerate() {
        for &Part { place, event: it, .. } in &call.parts {
            kinds.insert(it.kind, &names[it.kind]);
            let next = comms.len();
            let comm = *comms.entry(findings.job.member(place).id).or_insert(next);
            let (peer, is_work) =
                ((it.peer != NOBODY).then_some(it.peer), u8::from(call.track == Track::Device));
            calls[place.rank].push(json!([
                it.start,
                it.duration(),
                it.waited,
                it.kind,
                it.bytes,
                it.number,
                comm,
                peer,
                link,
                is_work,
                it.state as u8
            ]));
        }
    }
    for &(rank, range) in &selection.ranges {
        ranges[rank].push(json!([
            range.start,
            range.end - range.start,
            ranks[rank].label(range),
            range.state == State::Done
        ]));
    }
    let culprits = verdict::culprits(&findings.analysis);
    let row = |(index, ((rank, calls), ranges)): (usize, ((&Rank, _), _))| {
        let slices =
            if selection.shown < selection.all { slices(rank, *duration, slice_count) } else { Vec::new() };
        json!({"number": rank.number, "end": rank.end, "isLate": culprits.contains(&index), "calls": calls, "ranges": ranges, "slices": slices})
    };
    let ranks: Vec<_> = ranks.iter().zip(calls).zip(ranges).enumerate().map(row).collect();
    let comms: BTreeMap<_, _> =
        comms.into_iter().map(|(id, number)| (number, format!("{id:016x}"))).collect();
    json!({"duration": duration, "stop": findings.stop.as_ref().map(|stop| stop.time), "kinds": kinds, "comms": comms, "ranks": ranks})
}

fn sentence(text: &str) -> String {
    format!("{}.", html(text))
}

fn items<'a>(lines: impl IntoIterator<Item = &'a String>) -> String {
    lines.into_iter().map(|line| format!("<li>{}</li>", html(line))).collect()
}

fn section(report: &Report, index: usize, selection: &Selection) -> String {
    let findings = &report.jobs[index];
    let mood = match () {
        () if findings.stop.is_some() => "failed",
        () if verdict::culprits(&findings.analysis).is_empty() => "even",
        () => "uneven",
    };
    let sentences = findings.stop.iter().map(|stop| &stop.headline).chain(&findings.verdict);
    let verdict: String = sentences.map(|text| format!("<p>{}</p>", sentence(text))).collect();
    let title = if report.jobs.len() > 1 { format!("<h1>Job {}</h1>", index + 1) } else { String::new() };
    let warnings = if index == 0 { items(&report.warnings) } else { String::new() };
    let (outline, clocks) = (sentence(&findings.outline()), html(&findings.clocks));
    let thinned = thinning::note(std::slice::from_ref(selection)).map_or(String::new(), |note| {
        format!(r#"<p class="thinned">The timeline is {note}. Each rank’s top strip, and all totals, count every call.</p>"#)
    });
    let stop = findings.stop.as_ref().map_or(String::new(), |stop| {
        let message: String = stop.message.iter().map(|message| format!("<pre>{}</pre>", html(message))).collect();
        let (headline, ranks) = (sentence(&stop.headline), items(&stop.whereabouts));
        format!(r#"<div class="stop"><h2>Where the job stopped</h2><p>{headline}</p>{message}<ul>{ranks}</ul></div>"#)
    });
    let listed = match findings.job.ranks.len() > MAX_RANKS {
        true => format!(" These are the {MAX_RANKS} ranks that cost the others most."),
        false => String::new(),
    };
    let slice_count =
        (MAX_SLICES / report.jobs.len() / findings.job.ranks.len()).clamp(1, MAX_SLICES_OF_A_RANK);
    // In JSON a `<` can only be in a string, where this means the same and cannot end the element.
    let data = timeline(findings, &report.names, selection, slice_count).to_string().replace('<', "\\u003c");
    format!(
        include_str!("section.html"),
        title = title,
        mood = mood,
        verdict = verdict,
        warnings = warnings,
        outline = outline,
        clocks = clocks,
        thinned = thinned,
        data = data,
        listed = listed,
        waiting = charts::waiting(findings),
        bandwidth = charts::bandwidth(findings),
        traffic = charts::traffic(findings),
        stop = stop,
        collectives = charts::table(&findings.collective_table()),
        ranges = charts::table(&findings.range_table()),
    )
}

/// Says so if the events were thinned.
pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<Option<String>> {
    let budget = MAX_EVENTS / report.jobs.len();
    let selections: Vec<_> =
        report.jobs.iter().map(|it| Selection::new(&it.job, &report.names, budget)).collect();
    let sections: String =
        selections.iter().enumerate().map(|(index, it)| section(report, index, it)).collect();
    let (style, script) = (include_str!("page.css"), include_str!("timeline.js"));
    write!(out, include_str!("page.html"), style = style, sections = sections, script = script)?;
    Ok(thinning::note(&selections))
}
