//! The table and the JSON lines. Only rank 0's reach the user.

use super::{
    case::Case,
    timing::{Percentiles, Row, Timing},
};
use crate::Communicator;
use serde_json::{Value, json};
use std::collections::HashSet;
use std::io::{self, Write};

pub struct Report {
    out: Box<dyn Write>,
    json: bool,
    has_table: bool,
    /// Each rank's host.
    pub hosts: Vec<String>,
}

impl Report {
    pub fn new(comm: &Communicator, json: bool) -> Self {
        let out: Box<dyn Write> =
            if comm.rank() == 0 { Box::new(io::stdout()) } else { Box::new(io::sink()) };
        let (topology, membership) = (&comm.core().topology, &comm.core().membership);
        let names: Vec<_> = topology.hosts().iter().map(|ranks| membership.identity(ranks[0]).host).collect();
        // Containers often share a name.
        let distinct = names.iter().collect::<HashSet<_>>().len() == names.len();
        let name =
            |host: usize| if distinct { names[host].clone() } else { format!("{}#{host}", names[host]) };
        Self {
            out,
            json,
            has_table: false,
            hosts: (0..comm.size()).map(|rank| name(topology.host_of(rank))).collect(),
        }
    }

    /// A line of the table that is no row. JSON leaves it out.
    pub fn comment(&mut self, text: std::fmt::Arguments) -> io::Result<()> {
        if self.json { Ok(()) } else { writeln!(self.out, "{}", format!("# {text}").trim_end()) }
    }

    pub fn title(&mut self, case: &Case, transport: &str, device: &str) -> io::Result<()> {
        let (ranks, hosts) = (self.hosts.len(), self.hosts.iter().collect::<HashSet<_>>().len());
        let (name, version) = (case.operation.name(), env!("CARGO_PKG_VERSION"));
        if std::mem::replace(&mut self.has_table, true) {
            self.comment(format_args!(""))?;
        }
        self.comment(format_args!(
            "ccl-rs {version}  {name}  ranks {ranks}  hosts {hosts}  transport {transport}  device {device}"
        ))
    }

    pub fn size(&mut self, case: &Case, row: &Row, first: bool) -> io::Result<()> {
        if self.json {
            return writeln!(self.out, "{}", object(case, row));
        }
        if first {
            self.title(case, &row.transport, &row.device)?;
            let (names, units) = ("     time   algbw   busbw #wrong", "     (us)  (GB/s)  (GB/s)       ");
            self.comment(format_args!(
                "{:42}{:^33}{:^33}{:^22}{:21}one call",
                "", "out-of-place", "in-place", "rank:us", ""
            ))?;
            self.comment(format_args!(
                "     size       count    type  redop root {names} {names}    fastest    slowest  algorithm             median       p99"
            ))?;
            self.comment(format_args!(
                "      (B)  (elements) {:20}{units} {units}{:48}(us)      (us)",
                "", ""
            ))?;
        }
        let op = case.op.as_ref().map_or("none".to_owned(), ToString::to_string);
        let root = case.root.map_or(-1, |root| root as isize);
        let [fastest, slowest] = [row.apart.fastest, row.apart.slowest]
            .map(|time| format!("{}:{}", time.rank, microseconds(time.us)));
        let [apart, in_place] = [Some(&row.apart), row.in_place.as_ref()].map(columns);
        write!(self.out, "{:>11} {:>11} {:>7} {op:>6} {root:>4} ", case.bytes(), case.count, case.dtype)?;
        let Percentiles { median_us, p99_us } = row.percentiles.unwrap_or_default();
        let [median, p99] = [median_us, p99_us].map(microseconds);
        writeln!(
            self.out,
            "{apart} {in_place} {fastest:>10} {slowest:>10}  {:<18} {median:>9} {p99:>9}",
            row.algorithm
        )
    }

    pub fn totals(&mut self, rows: &[Row]) -> io::Result<()> {
        let wrong: usize = rows.iter().map(Row::wrong).sum();
        let timings = || rows.iter().flat_map(|row| [&row.apart].into_iter().chain(&row.in_place));
        let mean = timings().map(|timing| timing.busbw).sum::<f64>() / timings().count() as f64;
        self.comment(format_args!(
            "Out of bounds values : {wrong} {}",
            if wrong == 0 { "OK" } else { "FAILED" }
        ))?;
        self.comment(format_args!("Avg bus bandwidth    : {mean:.4}"))
    }

    pub fn pair(
        &mut self,
        case: &Case,
        row: &Row,
        pair: [usize; 2],
        slow: bool,
        first: bool,
    ) -> io::Result<()> {
        let hosts = pair.map(|rank| self.hosts[rank].clone());
        if self.json {
            let mut object = object(case, row);
            (object["pair"], object["hosts"], object["slow"]) = (json!(pair), json!(hosts), json!(slow));
            for field in ["fastest_rank", "slowest_rank"] {
                object[field] = json!(object[field].as_u64().map(|within| pair[within as usize]));
            }
            return writeln!(self.out, "{object}");
        }
        if first {
            self.comment(format_args!(
                "rank  rank        size  time(us)   algbw   busbw #wrong  transport  hosts"
            ))?;
        }
        let Timing { time_us, algbw, busbw, .. } = row.apart;
        write!(
            self.out,
            "{:>6} {:>5} {:>11} {:>9} {algbw:>7.2} {busbw:>7.2} ",
            pair[0],
            pair[1],
            case.bytes(),
            microseconds(time_us)
        )?;
        writeln!(
            self.out,
            "{:>6}  {:<10} {}{}",
            row.wrong(),
            row.transport,
            hosts.join(" "),
            if slow { "  SLOW" } else { "" }
        )
    }
}

fn columns(timing: Option<&Timing>) -> String {
    match timing {
        Some(Timing { time_us, algbw, busbw, wrong, .. }) => {
            format!("{:>9} {algbw:>7.2} {busbw:>7.2} {wrong:>6}", microseconds(*time_us))
        }
        None => format!("{0:>9} {0:>7} {0:>7} {0:>6}", "N/A"),
    }
}

fn microseconds(time: f64) -> String {
    let decimals = [1e4, 100.0, 1.0].iter().filter(|&&bound| time < bound).count();
    format!("{time:.decimals$}")
}

fn object(case: &Case, row: &Row) -> Value {
    let Timing { calls, time_us, fastest, slowest, algbw, busbw, .. } = row.apart;
    json!({
        "collective": case.operation.name(),
        "ranks": case.ranks,
        "bytes": case.bytes(),
        "count": case.count,
        "dtype": case.dtype.to_string(),
        "op": case.op.as_ref().map(ToString::to_string),
        "root": case.root,
        "algorithm": row.algorithm,
        "transport": row.transport,
        "device": row.device,
        "iters": calls,
        "time_us": time_us,
        "median_us": row.percentiles.map(|it| it.median_us),
        "p99_us": row.percentiles.map(|it| it.p99_us),
        "algbw": algbw,
        "busbw": busbw,
        "in_place_time_us": row.in_place.as_ref().map(|timing| timing.time_us),
        "fastest_rank": fastest.rank,
        "fastest_us": fastest.us,
        "slowest_rank": slowest.rank,
        "slowest_us": slowest.us,
        "wrong": row.wrong(),
    })
}
