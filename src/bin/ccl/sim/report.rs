//! A comparison as a table, or as JSON.

use super::Comparison;
use ccl_core::{selection::parts, sim::Outcome, sim::lower_bound};
use std::io::{Result, Write};

fn short(bytes: usize) -> String {
    let units = [(40, "T"), (30, "G"), (20, "M"), (10, "K")];
    match units.iter().find(|(shift, _)| bytes >> shift > 0) {
        Some((shift, unit)) => {
            format!("{}{unit}", (bytes as f64 / (1u64 << shift) as f64 * 10.0).round() / 10.0)
        }
        None => bytes.to_string(),
    }
}

impl Comparison {
    fn bytes(&self, size: usize) -> usize {
        self.counts[size] * size_of::<f32>() * parts(self.collective, self.topology.size())
    }

    fn bound(&self, size: usize) -> f64 {
        lower_bound(self.collective, &self.topology, self.model, self.counts[size])
    }

    fn best(&self, size: usize) -> f64 {
        self.outcomes.iter().map(|row| row[size].seconds).fold(f64::INFINITY, f64::min)
    }

    fn of_chosen(&self, size: usize) -> Outcome {
        let row = self.methods.iter().position(|method| *method == self.chosen[size]);
        self.outcomes[row.expect("the chosen methods are among those compared")][size]
    }

    pub fn write_json(&self, out: &mut dyn Write) -> Result<()> {
        for size in 0..self.counts.len() {
            for (method, row) in self.methods.iter().zip(&self.outcomes) {
                let line = serde_json::json!({
                    "collective": self.collective.name(),
                    "hosts": self.topology.hosts().len(),
                    "ranks": self.topology.size(),
                    "bytes": self.bytes(size),
                    "algorithm": method.algorithm.name,
                    "between": method.between.map(|between| between.name),
                    "chosen": *method == self.chosen[size],
                    "time_us": row[size].seconds * 1e6,
                    "bound_us": self.bound(size) * 1e6,
                    "extrapolated": row[size].is_extrapolated,
                    "host_bytes": row[size].host_bytes,
                    "shared_bytes": row[size].shared_bytes,
                    "socket_bytes": row[size].socket_bytes,
                    "piece_bytes": row[size].piece_bytes,
                    "messages": row[size].messages,
                    "chain": row[size].chain,
                    "steps": row[size].steps,
                    "remote_peers": row[size].remote_peers,
                });
                writeln!(out, "{line}")?;
            }
        }
        Ok(())
    }

    pub fn write_table(&self, out: &mut dyn Write) -> Result<()> {
        let Self { collective, topology, model, .. } = self;
        let (ranks, hosts) = (topology.size(), topology.hosts().len());
        let (latency, overhead, bandwidth) =
            (model.latency * 1e6, model.overhead * 1e6, model.bandwidth / 1e9);
        writeln!(
            out,
            "# {collective}, ranks: {ranks}, hosts: {hosts}, latency {latency:.1} us, overhead {overhead:.1} us, {bandwidth:.3} GB/s"
        )?;
        writeln!(
            out,
            "# Each algorithm's time over the lower bound; * is the one chosen, ~ is extrapolated."
        )?;
        let mut line = |title: &str, cell: &dyn Fn(usize) -> String, end: &str| {
            let cells: String = (0..self.counts.len()).map(|size| format!(" {:>9}", cell(size))).collect();
            writeln!(out, "{}", format!("{title:<31}{cells}{end}").trim_end())
        };
        line("bytes", &|size| format!("{} ", short(self.bytes(size))), "  steps  peers")?;
        line("lower bound, us", &|size| format!("{:.1} ", self.bound(size) * 1e6), "")?;
        for (method, row) in self.methods.iter().zip(&self.outcomes) {
            let cell = |size: usize| {
                let mark = if *method == self.chosen[size] { '*' } else { ' ' };
                let about = if row[size].is_extrapolated { "~" } else { "" };
                format!("{about}{:.2}{mark}", row[size].seconds / self.bound(size))
            };
            let last = row[row.len() - 1];
            line(&method.to_string(), &cell, &format!(" {:>6} {:>6}", last.steps, last.remote_peers))?;
        }
        line("chosen, longest chain", &|size| format!("{} ", self.of_chosen(size).chain), "")?;
        line("chosen, messages of a rank", &|size| format!("{} ", self.of_chosen(size).messages), "")?;
        if topology.shares_hosts() {
            line(
                "chosen, bytes a rank shares",
                &|size| format!("{} ", short(self.of_chosen(size).shared_bytes)),
                "",
            )?;
        }
        line("chosen, us", &|size| format!("{:.1} ", self.of_chosen(size).seconds * 1e6), "")?;
        line(
            "chosen over best",
            &|size| format!("{:.2} ", self.of_chosen(size).seconds / self.best(size)),
            "",
        )
    }
}
