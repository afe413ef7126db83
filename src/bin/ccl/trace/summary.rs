//! What the command prints. The page has the same tables.

use super::words::{self, printable};
use super::{Findings, Report};
use std::collections::{HashMap, HashSet};
use std::io::{self, Write};

/// Of a larger job, the ranks that cost the others most are listed.
pub const MAX_RANKS: usize = 32;
const MAX_RANGES: usize = 10;

/// Names beyond so many are not added up, as they are hardly meant to be.
const MAX_RANGE_NAMES: usize = 100_000;

/// The first row has the headings.
pub type Table = Vec<Vec<String>>;

fn table(headings: &[&str], rows: impl Iterator<Item = Vec<String>>) -> Table {
    [headings.iter().map(ToString::to_string).collect()].into_iter().chain(rows).collect()
}

impl Findings {
    /// `4 ranks on 1 host, 800 calls in 2.1 s, from 2026-03-01 12:30:05 UTC`
    pub fn outline(&self) -> String {
        let hosts: HashSet<_> = self.job.ranks.iter().map(|rank| (&rank.host, &rank.clock)).collect();
        format!(
            "{} on {}, {} in {}, from {}",
            words::counted(self.job.ranks.len() as u64, "rank"),
            words::counted(hosts.len() as u64, "host"),
            words::counted(self.analysis.ranks.iter().map(|rank| rank.calls).sum(), "call"),
            words::time(self.job.duration as f64),
            words::date(self.job.unix_time()),
        )
    }

    pub fn listed_ranks(&self) -> Vec<usize> {
        let costs: Vec<_> = self.analysis.ranks.iter().map(|rank| rank.all_lateness().cost).collect();
        let mut listed: Vec<_> = (0..costs.len()).collect();
        listed.sort_by(|&one, &other| costs[other].total_cmp(&costs[one]));
        listed.truncate(MAX_RANKS);
        listed.sort();
        listed
    }

    pub fn rank_table(&self) -> Table {
        let row = |index: usize| {
            let (rank, totals) = (&self.job.ranks[index], &self.analysis.ranks[index]);
            let (lateness, times) = (totals.all_lateness(), [totals.waiting, totals.moving, totals.outside]);
            let mut row = vec![rank.number.to_string(), rank.host.clone(), words::count(totals.calls)];
            row.extend(times.map(words::time));
            row.extend([
                words::percent(lateness.last as f64, lateness.calls as f64),
                words::time(lateness.cost),
            ]);
            row
        };
        let headings = [
            "rank",
            "host",
            "calls",
            "waiting",
            "moving data",
            "outside calls",
            "came last",
            "cost the others",
        ];
        table(&headings, self.listed_ranks().into_iter().map(row))
    }

    pub fn collective_table(&self) -> Table {
        let mut all: Vec<_> = self.analysis.collectives.iter().map(|it| (&it.name, it.all())).collect();
        all.sort_by(|one, other| other.1.time.total_cmp(&one.1.time));
        let rows = all.into_iter().map(|(name, all)| {
            let bandwidth = if all.bytes > 0.0 { words::bandwidth(all.bandwidth()) } else { "-".into() };
            vec![
                name.clone(),
                words::count(all.calls),
                words::size(all.bytes),
                words::time(all.time),
                bandwidth,
            ]
        });
        table(&["collective", "calls", "bytes", "time once all came", "bandwidth"], rows)
    }

    /// How often each range was entered and how long that took in all, the longest first.
    pub fn range_totals(&self) -> Vec<(&str, (u64, f64))> {
        let mut totals = HashMap::<&str, (u64, f64)>::new();
        for (rank, range) in
            self.job.ranks.iter().flat_map(|rank| rank.ranges.iter().map(move |range| (rank, range)))
        {
            if totals.len() < MAX_RANGE_NAMES || totals.contains_key(rank.label(range)) {
                let (count, time) = totals.entry(rank.label(range)).or_default();
                (*count, *time) = (*count + 1, *time + (range.end - range.start) as f64);
            }
        }
        let mut totals = Vec::from_iter(totals);
        totals.sort_by(|one, other| other.1.1.total_cmp(&one.1.1).then(one.0.cmp(other.0)));
        totals
    }

    pub fn range_table(&self) -> Table {
        let rows = self.range_totals().into_iter().take(MAX_RANGES).map(|(name, (count, time))| {
            vec![name.chars().take(60).collect(), words::count(count), words::time(time / count as f64)]
        });
        table(&["longest ranges", "times", "mean"], rows)
    }
}

fn print(table: Table, out: &mut dyn Write) -> io::Result<()> {
    let rows: Table = table.iter().map(|row| row.iter().map(|cell| printable(cell)).collect()).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    for row in rows.iter().filter(|_| rows.len() > 1) {
        write!(out, "{:<1$}", row[0], width(0))?;
        (1..row.len()).try_for_each(|column| write!(out, "  {:>1$}", row[column], width(column)))?;
        writeln!(out)?;
    }
    if rows.len() > 1 { writeln!(out) } else { Ok(()) }
}

pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    for (number, findings) in (1..).zip(&report.jobs) {
        if report.jobs.len() > 1 {
            writeln!(out, "== job {number} ==")?;
        }
        if let Some(stop) = &findings.stop {
            writeln!(out, "Verdict: {}.", printable(&stop.headline))?;
            stop.message
                .iter()
                .chain(&stop.whereabouts)
                .try_for_each(|line| writeln!(out, "  {}", printable(line)))?;
        }
        findings
            .verdict
            .iter()
            .try_for_each(|sentence| writeln!(out, "Verdict: {}.", printable(sentence)))?;
        writeln!(out, "\n{}.\n{}\n", findings.outline(), findings.clocks)?;
        if findings.job.ranks.len() > MAX_RANKS {
            writeln!(out, "The {MAX_RANKS} ranks that cost the others most:")?;
        }
        let tables = [findings.rank_table(), findings.collective_table(), findings.range_table()];
        tables.into_iter().try_for_each(|table| print(table, out))?;
    }
    Ok(())
}
