//! The files that a command was given, which may be those of a job's many tasks, and a moment or a rank in them.

use std::{
    ffi::{OsStr, OsString},
    num::NonZero,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
};

use anyhow::{Context, anyhow, bail, ensure};

use super::input::Input;
use crate::{
    findings::cluster::{Address, Cluster, Outline, ranges},
    history::History,
    model::{
        record::{Moment, MomentKind, ProcessId, Record},
        units::Bytes,
    },
    recording::{self, runs, tasks},
    report,
};

/// Files that are larger than this together are compared by their summaries.
const MOST_IN_FULL: Bytes = Bytes::mib(8);
const MOST_THREADS: usize = 16;
const MOST_NAMED: usize = 8;

pub struct Tasks {
    pub paths: Vec<PathBuf>,
    /// What followed the colon.
    pub moment: Option<String>,
    /// Whether the files should be all of a job's, so that one that is not there is missing.
    is_whole: bool,
    /// How many files of earlier launches were left out.
    earlier: usize,
    /// The mark up to which each file is read.
    pub mark: Option<String>,
    /// The value of `--job-only`.
    #[allow(clippy::option_option, reason = "a flag whose value may be left out")]
    pub job_only: Option<Option<u32>>,
}

impl Tasks {
    /// Each argument is a file or a folder, perhaps with `:NAME` after it. With no path, it is the last job.
    pub fn of(arguments: &[OsString]) -> anyhow::Result<Self> {
        let mut all = Self { paths: Vec::new(), moment: None, is_whole: false, earlier: 0, mark: None, job_only: None };
        for argument in arguments.iter().map(OsString::as_os_str).chain(arguments.is_empty().then_some(OsStr::new("")))
        {
            let (path, moment) = split(argument);
            all.moment = all.moment.or(moment);
            if path.as_os_str().is_empty() {
                // Inside a job it is that job's run, whatever has started since.
                let last = runs::own().map_or_else(runs::last_job, |own| vec![own]);
                ensure!(
                    !last.is_empty(),
                    "no run has been recorded yet; trace a job with `vramscope run -- CMD`, or name a file"
                );
                all.paths.extend(last);
            } else if path.is_dir() {
                let listed = tasks::list(path).with_context(|| format!("cannot read {}", path.display()))?;
                ensure!(!listed.is_empty(), "cannot read {}: it is a folder with no recording in it", path.display());
                let (paths, earlier) = tasks::of_last_launch(listed, true);
                all.paths.extend(paths);
                (all.is_whole, all.earlier) = (true, all.earlier + earlier);
            } else if !all.paths.iter().any(|known| known == path) {
                all.paths.push(path.into());
            }
        }
        all.is_whole |= all.paths.len() > 1;
        Ok(all)
    }

    /// The one file, if there are no more.
    pub fn only(&self) -> Option<&Path> {
        self.paths.first().filter(|_| self.paths.len() == 1).map(PathBuf::as_path)
    }

    /// Takes `rank2` off the front of the moment, and gives the number. In `history`, a mark of that name comes first.
    pub fn take_rank(&mut self, history: Option<&History>) -> Option<u32> {
        let moment = self.moment.as_deref().filter(|name| history.is_none_or(|it| it.find_mark(name).is_none()))?;
        let (rank, rest) = moment.split_once(':').map_or((moment, None), |(rank, rest)| (rank, Some(rest.to_owned())));
        let rank = rank.strip_prefix("rank")?.parse().ok()?;
        self.moment = rest;
        Some(rank)
    }

    /// Applies `mark` and `job_only` to the whole history of a file.
    pub fn narrow(&self, path: &Path, mut history: History) -> anyhow::Result<History> {
        if let Some(name) = self.mark.as_ref().filter(|&name| name != "end" || history.find_mark(name).is_some()) {
            history = up_to_mark(path, &history, name)?;
        }
        if let Some(first) = self.job_only {
            report::keep_job_only(&mut history, first)?;
        }
        Ok(history)
    }

    /// One task's history in full, with the medians of the whole job.
    pub fn load(&self, cluster: &Cluster, source: usize) -> anyhow::Result<History> {
        let path = &self.paths[source];
        Ok(self.narrow(path, Input::open(path)?.into_history()?)?.with_medians(cluster.medians_in(source)))
    }

    /// Reads the files on several threads, and keeps only what `keep` makes of each.
    pub fn map<T: Send>(&self, keep: impl Fn(usize, anyhow::Result<History>) -> T + Sync) -> Vec<T> {
        let size = self.paths.iter().flat_map(|path| path.metadata()).map(|file| Bytes(file.len())).sum::<Bytes>();
        let read = |path: &Path| {
            let input = Input::open(path)?;
            self.narrow(path, if size > MOST_IN_FULL { input.briefly() } else { input }.into_history()?)
        };
        let next = AtomicUsize::new(0);
        let work = || {
            let taken = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            taken.map_while(|index| Some((index, keep(index, read(self.paths.get(index)?))))).collect::<Vec<_>>()
        };
        let mut kept = thread::scope(|scope| {
            let threads = thread::available_parallelism().map_or(1, NonZero::get).min(MOST_THREADS);
            let helpers: Vec<_> = (1..threads).flat_map(|_| thread::Builder::new().spawn_scoped(scope, work)).collect();
            let mut kept = work();
            kept.extend(
                helpers.into_iter().flat_map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))),
            );
            kept
        });
        kept.sort_by_key(|(index, _)| *index);
        kept.into_iter().map(|(_, kept)| kept).collect()
    }

    /// A file that cannot be read is named, and is an error only if none can.
    pub fn cluster(&self) -> anyhow::Result<Cluster> {
        let outlines = self.map(|source, history| Arc::new(outline(&self.paths[source], history)));
        if let Some(problem) =
            outlines.iter().all(|it| it.members.is_empty()).then(|| outlines[0].problem.clone()).flatten()
        {
            bail!(problem);
        }
        Ok(Cluster::of(outlines))
    }

    /// A sentence for each kind of thing that is not in the cluster.
    pub fn gaps(&self, cluster: &Cluster) -> Vec<String> {
        let tasks: Vec<_> = cluster.outlines.iter().filter_map(|it| it.origin.job.as_ref()?.task).collect();
        let count = tasks.iter().map(|task| task.count.unwrap_or(task.rank)).max().unwrap_or(0).min(1 << 20);
        // A batch script has the variables of task 0, and may start all the ranks itself.
        let is_complete = !self.is_whole || self.only().is_some() && cluster.ranks().count() >= count as usize;
        let present: std::collections::BTreeSet<_> = tasks.iter().map(|task| task.rank).collect();
        let missing: Vec<_> = (0..count).filter(|rank| !is_complete && !present.contains(rank)).collect();
        let mut gaps = Vec::from_iter(match missing[..] {
            [] => None,
            [rank] => Some(format!("The recording of rank {rank} is missing.")),
            _ => Some(format!("The recordings of ranks {} are missing.", ranges(missing))),
        });
        let problems: Vec<_> = cluster.outlines.iter().filter_map(|it| it.problem.clone()).collect();
        gaps.extend(problems.iter().take(MOST_NAMED).cloned());
        let more = problems.len().saturating_sub(MOST_NAMED);
        gaps.extend((more > 0).then(|| format!("{more} more files are incomplete; --json names them.")));
        let earlier = self.earlier;
        gaps.extend(
            (earlier > 0).then(|| format!("Left out: {earlier} of the files, which an earlier launch recorded.")),
        );
        gaps
    }

    /// For a folder with one file in it, adds the notices of what is not there.
    pub fn note_gaps(&self, history: &mut History) {
        if self.is_whole {
            let gaps = self.gaps(&Cluster::of(vec![Arc::new(Outline::of_task(history))]));
            history.notices.extend(gaps.into_iter().enumerate().map(|(index, text)| (format!("folder {index}"), text)));
        }
    }
}

fn outline(path: &Path, history: anyhow::Result<History>) -> Outline {
    let history = match history {
        Ok(history) => history,
        Err(error) => return Outline { problem: Some(format!("{error:#}.")), ..Outline::default() },
    };
    let is_damaged = history.notices.keys().any(|topic| topic == "recording: damage");
    let state = match (history.ended || history.stops_at_mark, is_damaged) {
        (true, false) => None,
        (true, true) => Some("is damaged, and was read in part".into()),
        _ if recording::is_live(path) => Some(format!("is still being written, and was read up to {}", history.now)),
        _ => Some(format!("was cut short at {}", history.now)),
    };
    let outline = Outline::of_task(&history);
    let rank = outline.origin.job.as_ref().and_then(|job| job.task).map(|task| format!(" (rank {})", task.rank));
    Outline {
        problem: state.map(|state| format!("{}{} {state}.", path.display(), rank.unwrap_or_default())),
        ..outline
    }
}

/// The process with this number.
pub fn find_rank(cluster: &Cluster, number: u32) -> anyhow::Result<Address> {
    let found = cluster.ranks().find(|(_, member)| member.rank.number == Some(number));
    found.map(|(source, member)| (source, member.rank.id)).ok_or_else(|| {
        match ranges(cluster.ranks().filter_map(|(_, member)| member.rank.number).collect()).as_str() {
            "" => anyhow!("there is no rank {number}, nor a mark of that name; no launcher numbered these processes"),
            known => anyhow!("there is no rank {number}; choose from {known}"),
        }
    })
}

pub fn rank_in(history: &History, number: u32) -> anyhow::Result<ProcessId> {
    Ok(find_rank(&Cluster::of(vec![Arc::new(Outline::of_task(history))]), number)?.1)
}

/// Both a file's name and a mark's may hold colons, so the file is the longest start that exists.
fn split(argument: &OsStr) -> (&Path, Option<String>) {
    let bytes = argument.as_bytes();
    let file = |end: usize| Path::new(OsStr::from_bytes(&bytes[..end]));
    let colons = || memchr::memchr_iter(b':', bytes);
    let found = colons().chain([bytes.len()]).rfind(|&end| file(end).exists());
    let end = found.or_else(|| colons().next()).unwrap_or(bytes.len());
    (file(end), bytes.get(end + 1..).map(|name| String::from_utf8_lossy(name).into_owned()))
}

/// Reads the recording again, as far as the mark. `whole` is all of it.
fn up_to_mark(path: &Path, whole: &History, name: &str) -> anyhow::Result<History> {
    let Some(mark) = whole.find_mark(name) else {
        bail!("{} has no mark {name:?}; choose from {}\"end\"", path.display(), report::mark_names(whole))
    };
    ensure!(path.is_file(), "a mark cannot be explained from a pipe; save the recording to a file");
    let mut history = History::default();
    Input::open(path)?.read(&mut |record| {
        if !history.stops_at_mark {
            history.stops_at_mark = matches!(&record,
                Record::Moment(Moment { time, kind: MomentKind::Mark(name), .. }) if (time, name) == (&mark.time, &mark.name));
            history.apply(record);
        }
    })?;
    Ok(history)
}
