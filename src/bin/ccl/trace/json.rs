//! `--json`: the summary for scripts, with every rank and no rounding.

use super::{Findings, Report, verdict};
use serde_json::{Value, json};
use std::path::PathBuf;

fn microseconds(nanoseconds: f64) -> f64 {
    nanoseconds / 1e3
}

pub fn object(report: &Report, files: &[PathBuf]) -> Value {
    json!({
        "jobs": report.jobs.iter().map(job).collect::<Vec<_>>(),
        "warnings": report.warnings,
        "files": files.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>(),
    })
}

fn job(findings: &Findings) -> Value {
    let Findings { job, analysis, .. } = findings;
    let ranks = job.ranks.iter().zip(&analysis.ranks).map(|(rank, totals)| {
        let lateness = totals.all_lateness();
        json!({
            "rank": rank.number,
            "host": rank.host,
            "calls": totals.calls,
            "waiting_us": microseconds(totals.waiting),
            "moving_us": microseconds(totals.moving),
            "outside_us": microseconds(totals.outside),
            "shared_calls": lateness.calls,
            "came_last": lateness.last,
            "cost_us": microseconds(lateness.cost),
        })
    });
    let collectives = analysis.collectives.iter().map(|collective| {
        let all = collective.all();
        json!({"name": collective.name, "calls": all.calls, "bytes": all.bytes as u64, "time_us": microseconds(all.time)})
    });
    let ranges = findings
        .range_totals()
        .into_iter()
        .map(|(name, (count, time))| json!({"name": name, "count": count, "time_us": microseconds(time)}));
    let stop = findings.stop.as_ref().map(
        |stop| json!({"headline": stop.headline, "error": stop.message, "whereabouts": stop.whereabouts}),
    );
    let slow_ranks = verdict::culprits(analysis).into_iter().map(|index| job.ranks[index].number);
    json!({
        "verdict": findings.verdict,
        "slow_ranks": slow_ranks.collect::<Vec<_>>(),
        "stop": stop,
        "start_unix_s": job.unix_time() as f64 / 1e9,
        "duration_us": microseconds(job.duration as f64),
        "clocks": findings.clocks,
        "ranks": ranks.collect::<Vec<_>>(),
        "collectives": collectives.collect::<Vec<_>>(),
        "ranges": ranges.collect::<Vec<_>>(),
    })
}
