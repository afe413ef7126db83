//! Flags that people bring from `mpirun`, `torchrun` and nccl-tests.

use clap::error::{ContextKind, ErrorKind};
use std::ffi::OsString;

/// A subcommand, flags that it does not have, and what to do instead.
const TIPS: &[(&str, &str, &str)] = &[
    (
        "bench",
        "-g --ngpus -t --nthreads",
        "here each rank is a process with one GPU: for nccl-tests' `-g 8`, use `-n 8 --device cuda`; \
         under a launcher, only `--device cuda`",
    ),
    ("bench", "-c --check", "results are always checked, outside the timed calls: leave the flag out"),
    ("bench", "-i --stepbytes", "sizes grow by a factor: use `-f 2`"),
    (
        "bench",
        "-m --agg_iters -z --blocking -G --cudagraph",
        "calls are timed back to back: leave the flag out",
    ),
    ("bench", "-a --average", "the table has the mean, the fastest and the slowest rank: leave the flag out"),
    ("bench", "-T --timeout", "set CCL_TIMEOUT, as in CCL_TIMEOUT=30s"),
    ("bench", "-N --run_cycles", "use `--duration 5m` to keep it running"),
    ("bench tune sim", "", "name a collective with --collective"),
    (
        "run bench tune",
        "-H --host --hosts --hostfile --machinefile --ppn --npernode --nnodes --nodes --node-rank --node_rank --rdzv-endpoint",
        "this command starts ranks on one host; across hosts, use mpirun, srun or torchrun",
    ),
    ("run", "-x --env --genv --export", "ranks get this shell's variables, as in `NAME=value ccl run ...`"),
    (
        "run",
        "--bind-to --cpu-bind --map-by",
        "each rank gets an equal share of the cores, or with `--bind none` all",
    ),
    ("run", "--oversubscribe --allow-run-as-root --standalone", "that needs no flag here"),
    ("run", "-m --module", "name the interpreter too, as in `ccl run -n 2 python -m package`"),
    (
        "tune",
        "--device",
        "tuning times host memory; to compare algorithms on GPUs, use `ccl bench --algorithm all`",
    ),
    ("run", "--output-filename --output --tee --redirects", "use --log-dir DIR"),
    ("run", "--max-restarts --max_restarts", "--replace N starts failed ranks again"),
];

/// What to do about a flag or word that the subcommand does not know.
pub fn tip(arguments: &[OsString], error: &clap::Error) -> Option<&'static str> {
    let unknown =
        error.get(ContextKind::InvalidArg).filter(|_| error.kind() == ErrorKind::UnknownArgument)?;
    let (unknown, subcommand) = (unknown.to_string(), arguments.first()?);
    let is_collective = unknown.parse::<super::bench::case::Operation>().is_ok();
    let fits = |(subcommands, flags, _): &&(&str, &str, &str)| {
        subcommands.split(' ').any(|name| name == subcommand)
            && if flags.is_empty() { is_collective } else { flags.split(' ').any(|flag| flag == unknown) }
    };
    TIPS.iter().find(fits).map(|(_, _, tip)| *tip)
}

/// `mpirun` writes long flags with one dash. clap would take `-np` for `-n p`, and `-hostfile` for `-h`, so this
/// gives them a second. A program's own arguments stay as they are.
pub fn respell(command: &clap::Command, arguments: &mut [OsString]) {
    let Some((name, words)) = arguments.split_first_mut() else { return };
    if name == "version" || name == "-v" {
        *name = "--version".into();
    }
    let Some(subcommand) = command.find_subcommand(name) else { return };
    let find = |word: &str| {
        subcommand.get_arguments().find(|flag| {
            let mut longs = flag.get_all_aliases().into_iter().flatten().chain(flag.get_long());
            longs.any(|long| word.strip_prefix("--") == Some(long))
                || flag.get_short().is_some_and(|short| word.chars().eq(['-', short]))
        })
    };
    let has_tip = |word: &str| TIPS.iter().any(|(_, flags, _)| flags.split(' ').any(|flag| flag == word));
    let mut words = words.iter_mut();
    while let Some(word) = words.next() {
        let Some(text) = word.to_str().filter(|text| text.starts_with('-') && *text != "--") else { return };
        let long = format!("-{text}");
        let text = match text.strip_prefix("-np") {
            _ if find(&long).is_some() || has_tip(&long) => long,
            Some(number) => format!("-n{number}"),
            None => text.to_owned(),
        };
        if find(&text).is_some_and(|flag| flag.get_action().takes_values()) {
            words.next();
        }
        *word = text.into();
    }
}
