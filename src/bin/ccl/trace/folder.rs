//! Sorts a folder's files into jobs. Files belong to one job if a chain of communicators connects them.

use super::job::{Communicator, Job, Names, Place, Rank};
use super::{is_output, read, words};
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::{fs, path::Path};

const MAX_JOBS: usize = 20;
const MAX_FILE_WARNINGS: usize = 20;

fn read_files(dir: &Path, names: &mut Names, warnings: &mut Vec<String>) -> Result<Vec<Rank>, String> {
    let entries = fs::read_dir(dir).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<_> =
        entries.map_err(|cause| format!("cannot read the folder {}: {cause}", dir.display()))?;
    paths.retain(|path| !is_output(path));
    // A copy's name is usually the longer one.
    paths.sort_by_cached_key(|path| (path.as_os_str().len(), path.clone()));
    let (mut ranks, mut owners) = (Vec::<Rank>::new(), HashMap::new());
    for path in paths {
        let file = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let outcome = if path.is_file() { read::read(&path, names) } else { Err("is not a file".into()) };
        let outcome = outcome.and_then(|(rank, fault)| {
            let members = || rank.members.iter().map(|member| (member.id, member.rank));
            if let Some(&owner) = members().find_map(|member| owners.get(&member)) {
                let Rank { file: original, .. } = &ranks[owner];
                return Err(format!("is a copy of {original}"));
            }
            owners.extend(members().map(|member| (member, ranks.len())));
            Ok((rank, fault))
        });
        match outcome {
            Ok((rank, fault)) => {
                warnings
                    .extend(fault.map(|fault| format!("{file} {fault}; what comes before that is shown")));
                ranks.push(Rank { file, ..rank });
            }
            Err(fault) => warnings.push(format!("{file} {fault}; it is left out")),
        }
    }
    if let Some(more @ 1..) = warnings.len().checked_sub(MAX_FILE_WARNINGS) {
        warnings.truncate(MAX_FILE_WARNINGS);
        warnings.push(format!("{more} more files have faults"));
    }
    Ok(ranks)
}

fn group(ranks: Vec<Rank>) -> Vec<Vec<Rank>> {
    let mut users = HashMap::<u64, Vec<usize>>::new();
    for (at, rank) in ranks.iter().enumerate() {
        rank.members.iter().for_each(|member| users.entry(member.id).or_default().push(at));
    }
    let (mut left, mut groups): (Vec<_>, _) = (ranks.into_iter().map(Some).collect(), Vec::new());
    for first in 0..left.len() {
        let (mut group, mut next) = (Vec::new(), vec![first]);
        while let Some(at) = next.pop() {
            let Some(rank) = left[at].take() else { continue };
            next.extend(rank.members.iter().filter_map(|member| users.remove(&member.id)).flatten());
            group.push(rank);
        }
        groups.extend((!group.is_empty()).then_some(group));
    }
    groups
}

fn assemble(mut ranks: Vec<Rank>) -> Job {
    let members = ranks.iter().flat_map(|rank| rank.members.iter().enumerate());
    let world = members.min_by_key(|(at, member)| (Reverse(member.size), *at));
    let (world, mut spare) = world.map_or((0, 0), |(_, member)| (member.id, member.size));
    for rank in &mut ranks {
        let member = rank.members.iter().find(|member| member.id == world);
        rank.number = member.map_or(spare, |member| member.rank);
        spare = spare.saturating_add(member.is_none().into());
    }
    ranks.sort_by_key(|rank| rank.number);
    let (mut communicators, mut known) = (Vec::new(), HashMap::new());
    for (at, rank) in ranks.iter().enumerate() {
        for (index, member) in rank.members.iter().enumerate() {
            let comm = *known.entry(member.id).or_insert_with(|| {
                communicators.push(Communicator {
                    id: member.id,
                    size: member.size,
                    members: BTreeMap::new(),
                });
                communicators.len() - 1
            });
            communicators[comm].members.insert(member.rank, Place { rank: at, member: index });
        }
    }
    communicators.sort_by_key(|comm| comm.id != world);
    Job { ranks, communicators, duration: 0 }
}

fn missing(job: &Job) -> Option<String> {
    let (world, mut next) = (&job.communicators[0], 0);
    let ends = world.members.keys().copied().chain([world.size]);
    let gaps = ends.map(|rank| std::mem::replace(&mut next, rank.saturating_add(1))..rank);
    let gaps: Vec<_> = gaps.filter(|gap| !gap.is_empty()).collect();
    let verb = if gaps.iter().map(ExactSizeIterator::len).sum::<usize>() == 1 { "is" } else { "are" };
    (!gaps.is_empty()).then(|| {
        format!(
            "{} of {} {verb} missing: no file could be read. Was CCL_TRACE set there, and are all hosts' files here?",
            words::rank_runs(&gaps),
            world.size
        )
    })
}

/// The newest job comes first.
pub fn read(dir: &Path, names: &mut Names, warnings: &mut Vec<String>) -> Result<Vec<Job>, String> {
    let mut jobs: Vec<_> = group(read_files(dir, names, warnings)?).into_iter().map(assemble).collect();
    jobs.sort_by_key(|job| Reverse(job.unix_time()));
    match jobs.len() {
        0 => {
            return Err(format!(
                "{} has no trace that can be read: run a job with CCL_TRACE set to it",
                dir.display()
            ));
        }
        1 => warnings.extend(missing(&jobs[0])),
        count => {
            let shown = if count > MAX_JOBS { format!("the last {MAX_JOBS} are") } else { "they are".into() };
            warnings.push(format!("the folder holds {count} jobs; {shown} shown apart, the newest first"));
            jobs.truncate(MAX_JOBS);
            warnings.extend(
                (1..).zip(&jobs).filter_map(|(number, job)| Some(format!("job {number}: {}", missing(job)?))),
            );
        }
    }
    Ok(jobs)
}
