//! `ccl trace`: reads what the ranks recorded, and says where the time went.

mod analysis;
mod charts;
mod chrome;
mod clocks;
mod folder;
mod job;
mod page;
mod read;
mod summary;
mod thinning;
mod verdict;
mod words;

use super::Outcome;
use analysis::Analysis;
use job::{Job, Names};
use std::io::{self, BufWriter, Write};
use std::{fs::File, path::PathBuf};

const CHROME_FILE: &str = "trace.json";
const PAGE_FILE: &str = "report.html";

#[derive(clap::Args)]
pub struct Args {
    /// The folder that CCL_TRACE named. trace.json and report.html are written into it
    dir: PathBuf,
}

/// All that is known of one job.
struct Findings {
    job: Job,
    /// How well the hosts' clocks are aligned, as a sentence.
    clocks: String,
    analysis: Analysis,
    verdict: Vec<String>,
    stop: Option<verdict::Stop>,
}

/// What the outputs are made from. The newest job comes first.
struct Report {
    jobs: Vec<Findings>,
    names: Names,
    warnings: Vec<String>,
}

fn examine(mut job: Job, names: &Names) -> Findings {
    let alignment = clocks::align(&mut job, names);
    job.start_at_zero();
    let analysis = Analysis::new(&mut job, names, alignment.least_error);
    let (verdict, stop) = (verdict::lateness(&job, &analysis), verdict::stop(&job, names));
    Findings { job, clocks: alignment.statement, analysis, verdict, stop }
}

pub fn run(Args { dir }: Args) -> Outcome {
    let (mut names, mut warnings) = (Names::default(), Vec::new());
    let jobs = folder::read(&dir, &mut names, &mut warnings);
    warnings.iter().for_each(|warning| eprintln!("ccl warning: {}", words::printable(warning)));
    let jobs = jobs?.into_iter().map(|job| examine(job, &names)).collect();
    let report = Report { jobs, names, warnings };

    let save = |name: &str, write: fn(&Report, &mut dyn Write) -> io::Result<Option<String>>| {
        let path = dir.join(name);
        let thinned = File::create(&path).map(BufWriter::new).and_then(|mut file| {
            let thinned = write(&report, &mut file)?;
            file.flush().map(|()| thinned.map_or(String::new(), |note| format!(" ({note})")))
        });
        let path = path.display();
        thinned
            .map(|note| format!("wrote {path}{note}"))
            .map_err(|cause| format!("cannot write {path}: {cause}"))
    };
    let saved = [save(PAGE_FILE, page::write), save(CHROME_FILE, chrome::write)];
    let mut out = io::stdout().lock();
    summary::write(&report, &mut out)?;
    for line in saved {
        writeln!(out, "{}", line?)?;
    }
    Ok(0)
}
