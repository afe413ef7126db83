//! `ccl sim`: every algorithm's real plans on a virtual cluster, against the lower bound.

mod report;
mod units;

use super::{Outcome, sweep};
use crate::raw::Collective;
use ccl_core::selection::{Method, Model, Problem, choose};
use ccl_core::{Settings, Topology, sim};

/// About what a message costs through the kernel's TCP.
const MAX_USUAL_OVERHEAD: f64 = 5e-6;

#[derive(clap::Args)]
pub struct Args {
    /// How many hosts [default: one for each rank]
    #[arg(long, value_name = "N", value_parser = units::participants)]
    hosts: Option<usize>,
    /// How many ranks in all, spread evenly over the hosts in order [default: one on each host, or 8]
    #[arg(short = 'n', long, alias = "np", value_name = "N", value_parser = units::participants)]
    ranks: Option<usize>,
    /// In place of those two: the ranks on each host, such as 8,8,4
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = units::participants, conflicts_with_all = ["hosts", "ranks"])]
    placement: Vec<usize>,
    /// Of each host; each is a NUMA node
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = units::participants)]
    sockets: usize,
    /// Last-level caches of each host [default: one for each socket]
    #[arg(long, value_name = "N", value_parser = units::participants)]
    caches: Option<usize>,
    /// Of each host [default: one for each rank]
    #[arg(long, value_name = "N", value_parser = units::participants)]
    cores: Option<usize>,
    /// From one host to another, such as 2us or 1.5ms [default: 10us]
    #[arg(long, value_name = "TIME", value_parser = units::time)]
    latency: Option<f64>,
    /// Of each host's link in each direction, such as 25Gbit/s or 3GB/s [default: 100Gbit/s]
    #[arg(long, value_name = "RATE", value_parser = units::rate)]
    bandwidth: Option<f64>,
    /// What a message between hosts costs its sender, and again its receiver [default: a fifth of the latency, up to 5us]
    #[arg(long, value_name = "TIME", value_parser = units::time)]
    overhead: Option<f64>,
    /// What one rank reads and writes, added up [default: 100GB/s]
    #[arg(long, value_name = "RATE", value_parser = units::rate)]
    memory_bandwidth: Option<f64>,
    /// allreduce, reduce, broadcast, allgather(v), reduce_scatter, alltoall(v), gather, scatter or barrier
    #[arg(long, value_name = "NAME", default_value = "allreduce", value_parser = sweep::collective)]
    collective: Collective,
    #[command(flatten)]
    sweep: sweep::Sweep,
    /// Print a JSON object for each algorithm and size, in place of the table
    #[arg(long)]
    json: bool,
}

/// What was simulated, and what came of it.
struct Comparison {
    collective: Collective,
    topology: Topology,
    model: Model,
    counts: Vec<usize>,
    /// For each count, what the library would run under this process's settings.
    chosen: Vec<Method>,
    methods: Vec<Method>,
    /// For each method, and then each count.
    outcomes: Vec<Vec<sim::Outcome>>,
}

impl Args {
    fn topology(&self) -> Outcome<Topology> {
        let ranks = self.ranks.or(self.hosts).unwrap_or(8);
        let hosts = self.hosts.unwrap_or(ranks);
        if hosts > ranks {
            return Err(format!("--ranks counts all ranks, and {ranks} are too few for {hosts} hosts").into());
        }
        let even: Vec<_> = (0..hosts).map(|host| (ranks + hosts - 1 - host) / hosts).collect();
        let sizes = if self.placement.is_empty() { &even } else { &self.placement };
        if sizes.iter().sum::<usize>() > sim::MAX_RANKS {
            return Err(format!("--placement has more than {} ranks", sim::MAX_RANKS).into());
        }
        let labels = sizes.iter().enumerate().flat_map(|(host, &ranks)| std::iter::repeat_n(host, ranks));
        Ok(self.machine()?.place(Topology::new(labels)))
    }

    fn machine(&self) -> Outcome<sim::Machine> {
        let (sockets, caches) = (self.sockets, self.caches.unwrap_or(self.sockets));
        if !caches.is_multiple_of(sockets) {
            return Err(format!(
                "--caches counts those of a host, and {sockets} sockets cannot share {caches}"
            )
            .into());
        }
        Ok(sim::Machine { sockets, caches, cores: self.cores })
    }

    fn model(&self) -> Model {
        let usual = Model::REFERENCE;
        let latency = self.latency.unwrap_or(usual.latency);
        // A quicker network mostly comes with a lighter protocol.
        let overhead = (usual.overhead * latency / usual.latency).min(MAX_USUAL_OVERHEAD);
        Model {
            latency,
            bandwidth: self.bandwidth.unwrap_or(usual.bandwidth),
            overhead: self.overhead.unwrap_or(overhead),
            memory_bandwidth: self.memory_bandwidth.unwrap_or(usual.memory_bandwidth),
            ..usual
        }
    }
}

pub fn run(args: Args) -> Outcome {
    let (collective, topology, model, settings) =
        (args.collective, args.topology()?, args.model(), Settings::global()?);
    settings.warn();
    let counts = args.sweep.counts(collective, crate::DataType::F32, topology.size())?;
    let choice = |&count: &usize| choose(Problem::of_f32(collective, count, &topology), settings).method();
    let (chosen, mut methods) =
        (counts.iter().map(choice).collect::<Vec<_>>(), Method::all(collective, &topology));
    // Two levels can be forced where they are no different from one.
    for method in &chosen {
        methods.extend(Some(*method).filter(|method| !methods.contains(method)));
    }
    let outcomes = sim::compare(collective, &topology, (model, args.machine()?), &methods, &counts)?;
    let comparison = Comparison { collective, topology, model, counts, chosen, methods, outcomes };
    let out = &mut std::io::stdout().lock();
    if args.json { comparison.write_json(out) } else { comparison.write_table(out) }?;
    Ok(0)
}
