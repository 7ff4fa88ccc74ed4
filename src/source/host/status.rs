//! A process's resident set with its high-water mark, read often for as long as someone is measuring it.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::{Arc, Mutex},
    thread::{self, Thread},
    time::Duration,
};

use super::{kib_field, proc_text};
use crate::{
    model::units::{Bytes, Time},
    os::{clock::Clock, lock::lock},
};

/// A process can fault in about 10 MiB in this time.
const BETWEEN_READINGS: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Status {
    pub resident: Bytes,
    /// The part that files back. Shared and pinned memory is not in it.
    pub files: Bytes,
    pub high_water: Bytes,
}

pub fn read(pid: u32) -> Option<Status> {
    let text = proc_text(pid, "status")?;
    let field = |name| kib_field(&text, name);
    let (files, high_water) = (field("RssFile:").unwrap_or_default(), field("VmHWM:").unwrap_or_default());
    Some(Status { resident: field("VmRSS:")?, files, high_water })
}

/// By PID, the readings that `Poller::take` has not returned yet.
pub type Readings = BTreeMap<u32, Vec<(Time, Status)>>;

/// A thread that sleeps while it has no process to read.
pub struct Poller {
    readings: Arc<Mutex<Readings>>,
    thread: Thread,
}

impl Poller {
    pub fn start(clock: Clock) -> std::io::Result<Self> {
        let readings = Arc::new(Mutex::new(Readings::new()));
        let theirs = Arc::clone(&readings);
        let poll = move || {
            loop {
                let mut readings = lock(&theirs);
                for (&pid, list) in readings.iter_mut() {
                    list.extend(read(pid).map(|status| (clock.now(), status)));
                }
                let is_idle = readings.is_empty();
                drop(readings);
                if is_idle { thread::park() } else { thread::sleep(BETWEEN_READINGS) }
            }
        };
        Ok(Self { readings, thread: thread::Builder::new().name("measure".into()).spawn(poll)?.thread().clone() })
    }

    /// From now on it reads these processes, and no others.
    pub fn follow(&self, pids: &BTreeSet<u32>) {
        let mut readings = lock(&self.readings);
        if !readings.keys().eq(pids) {
            *readings = pids.iter().map(|&pid| (pid, readings.remove(&pid).unwrap_or_default())).collect();
            self.thread.unpark();
        }
    }

    /// The readings since the last call.
    pub fn take(&self) -> Readings {
        lock(&self.readings).iter_mut().map(|(&pid, list)| (pid, mem::take(list))).collect()
    }
}
