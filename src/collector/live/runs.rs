//! Finds this user's traced runs on this machine, and follows their recordings.

use std::{
    path::PathBuf,
    sync::{
        atomic::{AtomicU32, Ordering},
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use crate::{
    model::{record::Record, units::Time},
    os::clock::Clock,
    recording,
};

const SEARCH_INTERVAL: Time = Time::seconds(2);
/// A run's recording is current when it reaches to within this of now.
const CURRENT: Time = Time::millis(1_200);
const HISTORY_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Run {
    /// Never reused.
    pub number: u32,
    pub path: PathBuf,
    /// Since the Unix epoch.
    pub started: Time,
}

impl Run {
    /// `None` until its first frame is written.
    fn at(path: PathBuf) -> Option<Self> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let started = recording::origin_of(&path)?.started;
        Some(Self { started, number: COUNT.fetch_add(1, Ordering::Relaxed), path })
    }
}

/// Oldest first.
pub fn going_on() -> Vec<Run> {
    recording::runs::live().into_iter().filter_map(Run::at).collect()
}

struct Followed {
    run: Run,
    batches: Receiver<Vec<Record>>,
    is_current: bool,
}

#[derive(Default)]
pub struct Runs {
    followed: Vec<Followed>,
    /// Those followed so far, while their writers last. One whose recording has ended is not taken up again.
    known: Vec<PathBuf>,
    next_look: Time,
}

impl Runs {
    pub fn look_soon(&mut self) {
        self.next_look = Time::ZERO;
    }

    pub fn newcomers(&mut self, now: Time) -> Vec<Run> {
        if now < self.next_look {
            return Vec::new();
        }
        self.next_look = now + SEARCH_INTERVAL;
        let live = recording::runs::live();
        self.known.retain(|path| live.contains(path));
        live.into_iter().filter(|path| !self.known.contains(path)).filter_map(Run::at).collect()
    }

    pub fn follow(&mut self, run: Run) {
        let (sender, batches) = mpsc::sync_channel(8);
        let path = run.path.clone();
        self.known.push(path.clone());
        // If it cannot be read the channel closes, and its processes are shown as watched.
        let _ = thread::Builder::new().spawn(move || recording::follow(&path, |batch| sender.send(batch).is_ok()));
        self.followed.push(Followed { run, batches, is_current: false });
    }

    /// Gives what each run has written since, then `None` if it is over.
    ///
    /// It waits for a new run's history, so that the past comes before the present.
    pub fn gather(&mut self, clock: Clock, mut each: impl FnMut(&Run, Option<Vec<Record>>)) {
        let now = clock.started + clock.now();
        self.followed.retain_mut(|Followed { run, batches, is_current }| {
            loop {
                match batches.recv_timeout(if *is_current { Duration::ZERO } else { HISTORY_TIMEOUT }) {
                    Ok(batch) => {
                        let latest = batch.iter().filter_map(Record::time).max();
                        *is_current |=
                            batch.is_empty() || latest.is_some_and(|time| run.started + time + CURRENT >= now);
                        each(run, Some(batch));
                    }
                    Err(RecvTimeoutError::Timeout) => {
                        *is_current = true;
                        return true;
                    }
                    Err(RecvTimeoutError::Disconnected) => {
                        each(run, None);
                        return false;
                    }
                }
            }
        });
    }
}
