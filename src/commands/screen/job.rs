//! The job behind a run's screen: its output, its marks, and the one signal that the user may send it.

use std::{
    fs::{self, OpenOptions},
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::Path,
    thread,
    time::Duration,
};

use anyhow::Context;
use nix::{
    sys::signal::{Signal, killpg},
    unistd::{Pid, getuid},
};

use super::actions::traced_pids;
use crate::{
    client::{CollectorClient, Request},
    commands::NO_THREAD,
    model::record::Job,
    os::host_name,
    tui::Feed,
};

/// Of a job that prints more than this between two reads, only the end is read.
const MOST_PER_READ: u64 = 256 << 10;
const READ_INTERVAL: Duration = Duration::from_millis(250);

/// Only a job whose output is logged has no terminal of its own, and leads a process group.
fn logged(feed: &Feed) -> Option<Job> {
    feed.with_history(|history| history.origin.job.clone()).filter(|job| job.log.is_some())
}

/// Whether a recording's PID and log are of this machine and this user. Its folder may be shared by many.
pub fn is_ours(recording: &Path, feed: &Feed) -> bool {
    let host = feed.with_history(|history| history.origin.host.clone());
    logged(feed).is_some()
        && host_name() == host
        && fs::metadata(recording).is_ok_and(|file| file.uid() == getuid().as_raw())
}

pub fn interrupt(feed: &Feed) {
    let group = logged(feed).and_then(|job| i32::try_from(job.pid).ok()).filter(|&pid| pid > 1 && feed.is_live());
    if let Some(Err(error)) = group.map(|group| killpg(Pid::from_raw(group), Signal::SIGINT)) {
        feed.notice("interrupt", format!("The job could not be interrupted: {}.", error.desc()));
    }
}

/// The mark reaches the screen through the recording, and a failure as a notice.
pub fn mark(name: String, feed: &Feed) {
    let pids = traced_pids(feed).unwrap_or_default();
    let ours = feed.clone();
    let ask = move || {
        let collector = pids.into_iter().find_map(|pid| CollectorClient::of(pid).ok().flatten());
        let answer = collector.context("no traced process is left").and_then(|it| it.ask(&Request::Mark { name }));
        ours.notice(
            "mark",
            answer.err().map(|error| format!("The mark was not recorded: {error:#}.")).unwrap_or_default(),
        );
    };
    if let Err(error) = thread::Builder::new().name("mark".into()).spawn(ask) {
        feed.notice("mark", format!("The mark was not recorded: {error}."));
    }
}

pub fn tail_output(feed: &Feed) -> anyhow::Result<()> {
    let Some(log) = logged(feed).and_then(|job| job.log) else { return Ok(()) };
    let feed = feed.clone();
    let work = move || {
        if let Err(error) = tail(Path::new(&log), &feed) {
            feed.notice("output", format!("The job's output cannot be read from {log}: {error}."));
        }
    };
    thread::Builder::new().name("output".into()).spawn(work).map(drop).context(NO_THREAD)
}

fn tail(log: &Path, feed: &Feed) -> io::Result<()> {
    let mut file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(log)?;
    let (mut position, mut bytes) = (0, Vec::new());
    // The job's last lines may still be on their way to the log when its recording ends.
    let mut rounds_left = 4;
    while rounds_left > 0 {
        rounds_left -= i32::from(!feed.is_live());
        let length = file.metadata()?.len();
        if length != position {
            // A file that has shrunk was emptied or cut to its limit, and is read afresh.
            let start = if length < position { 0 } else { position };
            position = file.seek(SeekFrom::Start(start.max(length.saturating_sub(MOST_PER_READ))))?;
            bytes.clear();
            position += (&mut file).take(MOST_PER_READ).read_to_end(&mut bytes)? as u64;
            feed.output(&bytes);
        }
        thread::sleep(READ_INTERVAL);
    }
    Ok(())
}
