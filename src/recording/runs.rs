//! The folder that every run is recorded in. A run recorded elsewhere is a link there.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process, thread,
    time::{Duration, Instant, SystemTime},
};

use jiff::Timestamp;

use super::{folder, is_live, private_dir, read};
use crate::{
    model::{
        record::{Moment, MomentKind, Origin, Record},
        units::Bytes,
    },
    os::{host_name, xdg},
};

/// In a job's environment: the path of its own recording.
pub const OWN_RECORDING: &str = "VRAMSCOPE_RECORDING";

const MOST_RUNS: usize = 50;
const MOST_BYTES: Bytes = Bytes::gib(1);

/// A fresh name for a run's recording. Makes room for it first.
pub fn new_path(origin: &Origin) -> anyhow::Result<PathBuf> {
    let folder = private_dir(&home())?;
    prune(&folder, MOST_RUNS - 1, MOST_BYTES);
    let started = Timestamp::from_microsecond(origin.started.0 as i64).unwrap_or_else(|_| Timestamp::now());
    Ok(folder.join(name(started)))
}

/// Lets a run that is recorded elsewhere be found as the last run, and by a second viewer.
pub fn remember(recording: &Path) {
    let (Ok(target), Ok(folder)) = (fs::canonicalize(recording), private_dir(&home())) else { return };
    if target.is_file() && target.parent() != fs::canonicalize(&folder).ok().as_deref() {
        prune(&folder, MOST_RUNS - 1, MOST_BYTES);
        if let Err(error) = symlink(target, folder.join(name(Timestamp::now()))) {
            log::warn!("{} will not be found as the last run: {error}", recording.display());
        }
    }
}

/// A fresh name for the file that a collector leaves if it panics.
pub fn crash_file_name() -> String {
    name(Timestamp::now()).replace(".vrs", ".panic")
}

/// Looks for a file in the state folder, and in those that stand in for it.
pub fn find(name: &str) -> Option<PathBuf> {
    folder::existing(&home()).into_iter().map(|folder| folder.join(name)).find(|path| path.is_file())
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

/// The runs that are going on now on this machine. A home folder may be shared with others.
pub fn live() -> Vec<PathBuf> {
    let host = host();
    recordings(|entry| field(entry, 0) == Some(&host)).into_iter().filter(|path| is_live(path)).collect()
}

fn recordings(wanted: impl Fn(&Path) -> bool) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in entries(&folder::existing(&home())).into_iter().rev().filter(|entry| wanted(entry)) {
        let path = fs::read_link(&entry).unwrap_or(entry);
        if path.is_file() && !found.contains(&path) {
            found.push(path);
        }
    }
    found.reverse();
    found
}

/// Where runs go, unless `private_dir` has to fall back.
pub fn home() -> PathBuf {
    xdg::state().unwrap_or_else(|| env::temp_dir().join(folder::fallback_name()))
}

/// `HOST_TIME[_slurmJOB]_PID.vrs`
fn name(started: Timestamp) -> String {
    let slurm = env::var("SLURM_JOB_ID").map(|job| format!("_slurm{}", plain(&job))).unwrap_or_default();
    format!("{}_{}{slurm}_{}.vrs", host(), started.strftime("%Y%m%dT%H%M%S%.3fZ"), process::id())
}

fn host() -> String {
    plain(&host_name())
}

fn plain(text: &str) -> String {
    text.chars().take(64).map(|c| if c.is_ascii_alphanumeric() || c == '.' { c } else { '-' }).collect()
}

fn field(entry: &Path, index: usize) -> Option<&str> {
    entry.file_name()?.to_str()?.split('_').nth(index)
}

/// Oldest first. Files that the user put there under other names are not ours to list or remove.
fn entries(folders: &[PathBuf]) -> Vec<PathBuf> {
    let is_run = |path: &PathBuf| {
        path.extension().is_some_and(|extension| extension == "vrs")
            && field(path, 1).is_some_and(|time| time.len() == "20260101T000000.000Z".len() && time.ends_with('Z'))
    };
    let listed = folders.iter().flat_map(fs::read_dir).flatten().flatten();
    let mut paths: Vec<_> = listed.map(|entry| entry.path()).filter(is_run).collect();
    paths.sort_by_cached_key(|path| (field(path, 1).map(str::to_owned), path.clone()));
    paths
}

/// Drops the oldest runs that went well, and then the oldest that failed. Never a live one, nor the newest.
pub(super) fn prune(folder: &Path, most_runs: usize, most_bytes: Bytes) {
    let files = |run: &Path| [run.to_owned(), run.with_extension("log")];
    let size = |run: &Path| files(run).iter().flat_map(fs::symlink_metadata).map(|file| Bytes(file.len())).sum();
    let mut runs = entries(&[folder.to_owned()]);
    let (mut count, mut bytes) = (runs.len(), runs.iter().map(|run| size(run)).sum::<Bytes>());
    runs.pop();
    for spare_failed in [true, false] {
        runs.retain(|run| {
            if (count <= most_runs && bytes <= most_bytes) || is_live(run) || (spare_failed && failed(run)) {
                return true;
            }
            (count, bytes) = (count - 1, bytes - size(run));
            for file in files(run).into_iter().chain([run.with_extension("failed")]) {
                let _ = fs::remove_file(file);
            }
            false
        });
    }
}

/// A failed run stays for long, so an empty file beside it saves reading it again before every new run.
fn failed(run: &Path) -> bool {
    let flag = run.with_extension("failed");
    if !run.is_file() || flag.exists() {
        return run.is_file();
    }
    let (mut ended, mut bad_exit, mut refusals) = (false, false, 0);
    let _ = read(run, |record| match record {
        Record::End(_) => ended = true,
        Record::Moment(Moment { kind, .. }) => match kind {
            MomentKind::Exit(exit) => bad_exit |= exit.oom_killed || exit.status.is_some_and(|status| status != 0),
            MomentKind::Failure(failure) => refusals += i32::from(!failure.handled),
            MomentKind::Retried => refusals -= 1,
            _ => {}
        },
        _ => {}
    });
    let failed = !ended || bad_exit || refusals > 0;
    if failed {
        let _ = fs::write(flag, "");
    }
    failed
}
