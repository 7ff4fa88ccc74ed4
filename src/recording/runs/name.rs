//! The names of recordings in the folder of runs: `HOST_TIME[_JOB][_auto]_PID.vrs`.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process,
};

use jiff::{Timestamp, civil::DateTime};
use serde::{Deserialize, Serialize};

use crate::{model::task::Task, os::host_name};

const TIME_FORMAT: &str = "%Y%m%dT%H%M%S%.3fZ";
const AUTOMATIC: &str = "auto";
/// The variable in which each scheduler gives a job's number, and the prefix of that number in a name.
const SCHEDULERS: [(&str, &str); 3] = [("SLURM_JOB_ID", "slurm"), ("PBS_JOBID", "pbs"), ("LSB_JOBID", "lsf")];
const LAUNCH_PREFIX: &str = "ranks";

/// Each category of recordings has its own limits, so that one never pushes out the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Category {
    /// Someone asked for it, with `run` or `attach`.
    Run,
    /// It was made along the way, by `inspect`, `release` or the Python package.
    Automatic,
}

/// A recording in the folder of runs, or a link to one, with what its name says.
pub struct Entry {
    pub path: PathBuf,
    pub host: String,
    /// In UTC.
    pub started: DateTime,
    /// The recordings of one job's ranks have the same.
    pub job: Option<String>,
    pub category: Category,
}

impl Entry {
    /// `None` for a file that the user put there under another name, which is not ours to list or remove.
    pub fn parse(path: &Path) -> Option<Self> {
        let fields: Vec<_> = path.file_name()?.to_str()?.strip_suffix(".vrs")?.split('_').collect();
        let [host, time, tags @ .., _pid] = &fields[..] else { return None };
        Some(Self {
            path: path.into(),
            host: (*host).into(),
            started: DateTime::strptime(TIME_FORMAT, time).ok()?,
            job: tags.iter().find(|&&tag| tag != AUTOMATIC).map(|&tag| tag.into()),
            category: if tags.contains(&AUTOMATIC) { Category::Automatic } else { Category::Run },
        })
    }

    /// Whether `job` came from a launcher's settings, which a later job may have too.
    pub fn has_reusable_job(&self) -> bool {
        self.job.as_ref().is_some_and(|job| job.starts_with(LAUNCH_PREFIX))
    }
}

/// Oldest first.
pub fn entries(folders: &[PathBuf]) -> Vec<Entry> {
    let listed = folders.iter().flat_map(fs::read_dir).flatten().flatten();
    let mut entries: Vec<_> = listed.filter_map(|file| Entry::parse(&file.path())).collect();
    entries.sort_by(|a, b| (a.started, &a.path).cmp(&(b.started, &b.path)));
    entries
}

pub fn new(started: Timestamp, category: Category) -> String {
    let mut fields = vec![host(), started.strftime(TIME_FORMAT).to_string()];
    fields.extend(own_job());
    fields.extend((category == Category::Automatic).then(|| AUTOMATIC.into()));
    format!("{}_{}.vrs", fields.join("_"), process::id())
}

/// Names the job that this process is one rank or task of, if it is one.
fn own_job() -> Option<String> {
    let scheduled = |(variable, prefix)| Some(format!("{prefix}{}", plain(&env::var(variable).ok()?)));
    SCHEDULERS.into_iter().find_map(scheduled).or_else(|| Some(format!("{LAUNCH_PREFIX}{:08x}", Task::own()?.launch)))
}

pub fn host() -> String {
    plain(&host_name())
}

fn plain(text: &str) -> String {
    text.chars().take(64).map(|c| if c.is_ascii_alphanumeric() || c == '.' { c } else { '-' }).collect()
}
