//! `ccl trace`: reads what the ranks recorded, and says where the time went.

mod analysis;
mod charts;
mod chrome;
mod clocks;
mod folder;
mod job;
mod json;
mod page;
mod read;
mod summary;
mod thinning;
mod verdict;

use super::{Outcome, words};
use analysis::Analysis;
use job::{Job, Names};
use std::io::{self, BufWriter, Write};
use std::{fs, path::Path, path::PathBuf};

const CHROME_FILE: &str = "trace.json";
const PAGE_FILE: &str = "report.html";

#[derive(clap::Args)]
pub struct Args {
    /// The folder that CCL_TRACE named [default: the value of CCL_TRACE]
    dir: Option<PathBuf>,
    /// The folder for report.html and trace.json, or one file that ends in .html or .json; may be repeated [default: DIR]
    #[arg(short, long, value_name = "PATH")]
    output: Vec<PathBuf>,
    /// Print the summary as one JSON object
    #[arg(long)]
    json: bool,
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

fn is_page(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("html"))
}

/// Whether it is named like a file that this command writes.
fn is_output(path: &Path) -> bool {
    let is_json = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
    (is_json || is_page(path)) && !path.is_dir()
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    vec![folder.join(PAGE_FILE), folder.join(CHROME_FILE)]
}

/// Gives a line that says what was written.
fn save(report: &Report, path: &Path) -> Result<String, String> {
    let write = || {
        path.parent().map(fs::create_dir_all).transpose()?;
        let mut file = BufWriter::new(fs::File::create(path)?);
        let thinned =
            if is_page(path) { page::write(report, &mut file) } else { chrome::write(report, &mut file) }?;
        file.flush().map(|()| thinned.map_or(String::new(), |note| format!(" ({note})")))
    };
    match write() {
        Ok(note) => Ok(format!("wrote {}{note}", path.display())),
        Err(cause) => Err(format!("cannot write {}: {cause}; -o names another place", path.display())),
    }
}

pub fn run(Args { dir, output, json }: Args) -> Outcome {
    let dir = match dir {
        Some(dir) => dir,
        None => {
            let named = ccl_core::Settings::global()?.trace.as_ref();
            named
                .ok_or("name the folder of a job that ran with CCL_TRACE set, as in `ccl trace my-trace`")?
                .into()
        }
    };
    // One rank's file says little without the others'.
    let dir = if dir.is_file() { dir.with_file_name(".").components().collect() } else { dir };
    let (mut names, mut warnings) = (Names::default(), Vec::new());
    let jobs = folder::read(&dir, &mut names, &mut warnings);
    warnings.iter().for_each(|warning| eprintln!("ccl warning: {}", words::printable(warning)));
    let jobs = jobs?.into_iter().map(|job| examine(job, &names)).collect();
    let report = Report { jobs, names, warnings };

    let expand = |path: PathBuf| if is_output(&path) { vec![path] } else { files_in(&path) };
    let files =
        if output.is_empty() { files_in(&dir) } else { output.into_iter().flat_map(expand).collect() };
    let saved: Result<Vec<_>, _> = files.iter().map(|path| save(&report, path)).collect();
    let mut out = io::stdout().lock();
    if json {
        saved?;
        writeln!(out, "{}", json::object(&report, &files))?;
    } else {
        summary::write(&report, &mut out)?;
        writeln!(out, "{}", saved?.join("\n"))?;
    }
    Ok(0)
}
