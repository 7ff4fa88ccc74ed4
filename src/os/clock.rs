//! The one clock that every source stamps its events with.

use std::time::{SystemTime, UNIX_EPOCH};

use nix::time::{ClockId, clock_gettime};

use crate::model::units::Time;

/// Counts from its making on `CLOCK_MONOTONIC`, which the tracer also reads inside the job.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    origin_ns: u64,
    /// The wall-clock time of the start, since the Unix epoch.
    pub started: Time,
}

impl Clock {
    pub fn start() -> Self {
        let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Self { origin_ns: monotonic_ns(), started: Time(since_epoch.as_micros() as u64) }
    }

    pub fn now(self) -> Time {
        self.at(monotonic_ns())
    }

    pub fn at(self, monotonic_ns: u64) -> Time {
        Time(monotonic_ns.saturating_sub(self.origin_ns) / 1_000)
    }
}

pub fn monotonic_ns() -> u64 {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(0, |now| std::time::Duration::from(now).as_nanos() as u64)
}

/// The time that this thread has spent on a processor. On a busy machine it measures work better than the wall clock.
pub fn thread_time() -> Time {
    Time(
        clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID)
            .map_or(0, |now| std::time::Duration::from(now).as_micros() as u64),
    )
}
