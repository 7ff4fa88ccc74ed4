//! One process that is shown: what was last sent about it, and how far the slow work on it has got.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use super::{pace::STEADY_AFTER, sink::EventSink};
use crate::{
    model::{
        event::{Counters, EventKind, Resident},
        record::Process,
        units::{Bytes, Time},
    },
    source::{
        OomCounter,
        host::{self, identity::Identity, resident::Statm, sharing::Sharing},
        pytorch::Pools,
    },
};

/// Why a process is shown. A later one outranks an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    Largest,
    Child,
    /// It uses a GPU, or was asked for.
    Chosen,
    /// It is traced, and its exit is the caller's to report.
    Followed,
}

pub struct Entry {
    /// As last sent.
    pub process: Process,
    /// `None` for a PID that the driver lists and we cannot see.
    pub identity: Option<Identity>,
    pub reason: Reason,
    /// By device.
    pub held: BTreeMap<u32, Option<Bytes>>,
    /// As last sent in `EventKind::Parked`.
    pub parked: Bytes,
    pub restore_failed: bool,
    /// At its last survey it had something that the driver cannot checkpoint.
    pub has_parking_obstacle: bool,
    pub communicators: Option<u32>,
    /// Its processor time in ticks at its last check, and when that last rose by more than an idle process's does.
    activity: (u64, Time),
    /// Its family's files in /dev/shm were last sent as its own.
    pub has_shared_files: bool,
    pub resident: Option<Resident>,
    pub survey: SmapsSchedule,
    /// From its last survey, with the time at which that began.
    pub sharing: Option<(Time, Sharing)>,
    /// The anonymous memory that it got from its parent by `fork`, as far as we have seen.
    pub inherited: Bytes,
    /// The key of its family: see `families`.
    pub family: Option<u32>,
    pub counter_search: CounterSearch,
    /// When its description was last checked, and how many times.
    pub checked: (Time, u32),
    /// From before its last check, so that a kill counted just before that check still explains its exit.
    pub oom: Option<OomCounter>,
    pub statm: Option<Statm>,
    pub read_due: Time,
    /// When its resident set last moved by more than a job at work makes it waver, and to what.
    pub moved_at: Time,
    moved_to: Bytes,
    /// Its resident set has been steady, and is not read again before this time.
    pub rests_until: Time,
}

impl Entry {
    pub fn new(process: Process, identity: Option<Identity>, reason: Reason, now: Time) -> Self {
        let oom = identity.as_ref().and_then(|identity| identity.oom.clone());
        let (held, resident, survey, counter_search, statm, read_due, moved_at, rests_until) = Default::default();
        Self {
            process,
            identity,
            reason,
            held,
            parked: Bytes::ZERO,
            restore_failed: false,
            has_parking_obstacle: false,
            communicators: None,
            activity: (0, now),
            has_shared_files: false,
            resident,
            survey,
            sharing: None,
            inherited: Bytes::ZERO,
            family: None,
            counter_search,
            checked: (now, 0),
            oom,
            statm,
            read_due,
            moved_at,
            moved_to: Bytes::ZERO,
            rests_until,
        }
    }

    pub fn started(&self) -> Option<u64> {
        self.identity.as_ref().map(|identity| identity.started)
    }

    pub fn describe(&mut self, mut process: Process, sink: &EventSink) {
        process.unmeasured = self.held.iter().filter(|(_, bytes)| bytes.is_none()).map(|(&device, _)| device).collect();
        (process.communicators, process.idle_since) = (self.communicators, self.process.idle_since);
        process.unreadable &= self.reason != Reason::Followed;
        let can_look_in = self.identity.as_ref().is_some_and(|it| !it.process.unreadable);
        (process.cannot_park, process.restore_failed) =
            (self.has_parking_obstacle || !can_look_in, self.restore_failed);
        if process != self.process {
            self.process = process;
            sink.send([EventKind::Process(Box::new(self.process.clone()))]);
        }
    }

    /// Takes its processor time, every two seconds. Work on a GPU has to be launched, so a process that takes none is idle.
    pub fn note_activity(&mut self, ticks: u64, now: Time, sink: &EventSink) {
        const IDLE_TICKS: u64 = 2;
        const IDLE_AFTER: Time = Time::seconds(10);
        let (before, active) = self.activity;
        self.activity = (ticks, if ticks > before + IDLE_TICKS { now } else { active });
        let idle_since = Some(self.activity.1).filter(|&since| now >= since + IDLE_AFTER && !self.held.is_empty());
        if std::mem::replace(&mut self.process.idle_since, idle_since) != idle_since {
            sink.send([EventKind::Process(Box::new(self.process.clone()))]);
        }
    }

    /// As `read_resident`, and lets a resident set that has been steady rest until `next_slow_poll`.
    pub fn poll(&mut self, now: Time, next_slow_poll: Time, events: &mut Vec<EventKind>) -> bool {
        const WAVERING: u64 = 1 << 20;
        let is_alive = self.read_resident(events);
        if let Some(resident) = self.resident.filter(|it| it.total.0.abs_diff(self.moved_to.0) >= WAVERING) {
            (self.moved_at, self.moved_to) = (now, resident.total);
        }
        // A traced process's growth is put down to the line that is running, so it is never read late.
        if self.reason != Reason::Followed && now > self.moved_at + STEADY_AFTER {
            self.rests_until = next_slow_poll;
        }
        is_alive
    }

    /// Adds an event if the resident set has changed. False if the process is gone.
    pub fn read_resident(&mut self, events: &mut Vec<EventKind>) -> bool {
        let (pid, Some(started)) = (self.process.pid, self.started()) else { return true };
        let is_alive = || host::stat(pid).is_some_and(|stat| stat.starttime == started && !host::is_dead(&stat));
        let resident = match &self.statm {
            Some(statm) => statm.read(),
            None => host::resident::read(pid).filter(|_| is_alive()),
        };
        let Some(resident) = resident else { return is_alive() };
        if self.resident.replace(resident) != Some(resident) {
            events.push(EventKind::Resident { pid, resident });
        }
        true
    }
}

/// When a process's mappings were last read.
#[derive(Default)]
pub struct SmapsSchedule {
    pub asked: bool,
    pub count: u32,
    /// The time, what it cost, and the resident set then.
    pub last: Option<(Time, Time, Resident)>,
}

/// Locked apart from the process table: a read waits for the job's memory-map lock.
pub type SharedPools = Arc<Mutex<Pools>>;

/// The search for its PyTorch counters, and what was last sent of them.
#[derive(Default)]
pub struct CounterSearch {
    pub pools: Option<SharedPools>,
    pub sent: Vec<Counters>,
    pub search_due: Time,
    pub pause: Time,
    /// It has counters, but some or all are not laid out in a way that we know.
    pub unknown_layout: bool,
}

impl CounterSearch {
    pub fn is_found(&self) -> bool {
        self.pools.is_some()
    }

    /// Whether these are still the process's: it may have gone, or called `exec`, while they were read.
    pub fn has(&self, pools: &SharedPools) -> bool {
        self.pools.as_ref().is_some_and(|current| Arc::ptr_eq(current, pools))
    }
}
