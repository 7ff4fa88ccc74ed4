//! The folder that every run is recorded in. A run recorded elsewhere is a link there.

pub(super) mod name;
mod prune;

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant, SystemTime},
};

use jiff::Timestamp;

pub use self::{name::Category, prune::count_as_run};
use self::{
    name::{Entry, entries},
    prune::{LIMITS, group_by_job, make_room},
};
use super::{file::is_live, tasks};
use crate::{
    model::record::Origin,
    os::{
        folder::{self, private_dir},
        xdg,
    },
};

/// In a job's environment: the path of its own recording.
pub const OWN_RECORDING: &str = "VRAMSCOPE_RECORDING";

/// A fresh name for a run's recording. Makes room for it first.
pub fn new_path(origin: &Origin, category: Category) -> anyhow::Result<PathBuf> {
    let started = Timestamp::from_microsecond(origin.started.0 as i64).unwrap_or_else(|_| Timestamp::now());
    let path = private_dir(&xdg::state())?.join(name::new(started, category));
    make_room(&path, LIMITS);
    Ok(path)
}

/// Lets a run that is recorded elsewhere be found as the last run, and by a second viewer.
pub fn remember(recording: &Path, category: Category) {
    let (Ok(target), Ok(folder)) = (fs::canonicalize(recording), private_dir(&xdg::state())) else { return };
    if target.is_file() && target.parent() != fs::canonicalize(&folder).ok().as_deref() {
        let link = folder.join(name::new(Timestamp::now(), category));
        make_room(&link, LIMITS);
        if let Err(error) = symlink(target, link) {
            log::warn!("{} will not be found as the last run: {error}", recording.display());
        }
    }
}

/// A fresh name for the file that a collector leaves if it panics.
pub fn crash_file_name() -> String {
    name::new(Timestamp::now(), Category::Run).replace(".vrs", ".panic")
}

/// Looks for a file in the state folder, and in those that stand in for it.
pub fn find(name: &str) -> Option<PathBuf> {
    folder::existing(&xdg::state()).into_iter().map(|folder| folder.join(name)).find(|path| path.is_file())
}

/// The recording of the run that this process is a part of, once it has caught up with the present.
pub fn own() -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(OWN_RECORDING)?);
    // The ledger holds readings back for a moment, and the collector writes at least once a second.
    let (wanted, began) = (SystemTime::now() + Duration::from_millis(100), Instant::now());
    let is_current = || path.metadata().and_then(|file| file.modified()).is_ok_and(|written| written >= wanted);
    // With `--force`, the file takes its name just after the job has started.
    thread::sleep(Duration::from_millis(100));
    while is_live(&path) && !is_current() && began.elapsed() < Duration::from_secs(2) {
        thread::sleep(Duration::from_millis(20));
    }
    Some(path)
}

/// This user's runs, the newest last.
pub fn list() -> Vec<PathBuf> {
    recordings(|_| true)
}

/// The last run, with the other tasks of its launch.
pub fn last_job() -> Vec<PathBuf> {
    let mut entries = entries(&folder::existing(&xdg::state()));
    entries.retain(|entry| entry.path.is_file());
    let job = group_by_job(entries).pop().unwrap_or_default();
    let mut paths: Vec<_> = job.into_iter().map(|entry| fs::read_link(&entry.path).unwrap_or(entry.path)).collect();
    let is_task = paths.last().and_then(|last| super::origin_of(last)?.job?.task).is_some();
    if is_task { tasks::of_last_launch(paths, false).0 } else { paths.pop().into_iter().collect() }
}

/// The runs that are going on now on this machine. A home folder may be shared with others.
pub fn live() -> Vec<PathBuf> {
    let host = name::host();
    recordings(|entry| entry.host == host).into_iter().filter(|path| is_live(path)).collect()
}

fn recordings(wanted: impl Fn(&Entry) -> bool) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in entries(&folder::existing(&xdg::state())).into_iter().rev().filter(|entry| wanted(entry)) {
        let path = fs::read_link(&entry.path).unwrap_or(entry.path);
        if path.is_file() && !found.contains(&path) {
            found.push(path);
        }
    }
    found.reverse();
    found
}
