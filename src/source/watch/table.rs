//! The processes that are shown: adding them, reading each when it is due, and noticing their exits.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::{
    entry::{Entry, Reason},
    pace::{Movement, Pace},
    sink::EventSink,
};
use crate::{
    model::{
        event::{EventKind, GpuProcess},
        record::{Device, Exit, Process},
        units::{Bytes, Time},
    },
    os::job_mark::JobMark,
    source::host::{self, identity::Identity, resident::Statm},
};

/// Leaves most of the usual 1,024 descriptors for other uses.
const MOST_KEPT_OPEN: usize = 192;
/// With more processes than this, each is read less often, and a tick costs no more.
const READS_A_TICK: u64 = 16;
/// How seldom a process is read that is shown only for its parent's sake, or for its size.
const POLL_BYSTANDERS: Time = Time::millis(100);

/// Up to this age, a forked process's anonymous memory is taken to be its parent's. Later, only sharing shows that.
const FRESH_FORK: Time = Time::millis(700);

pub struct Polled {
    /// The processes whose counters are to be read in this tick.
    pub with_counters: Vec<u32>,
    /// When a resident set is next to be read.
    pub due: Time,
    /// The totals never stand still, and no process is traced.
    pub is_restless: bool,
}

#[derive(Default)]
pub struct ProcessTable {
    pub entries: BTreeMap<u32, Entry>,
    /// The devices that are watched, and how many the machine has.
    pub devices: BTreeMap<u32, Device>,
    pub device_count: usize,
    /// The PIDs in each device's last listing, with their figures.
    listed: BTreeMap<u32, FxHashMap<u32, Option<Bytes>>>,
    /// Processes whose exit the caller has reported, by start time. One may linger while the driver cleans up.
    forgotten: FxHashMap<u32, u64>,
    movement: Movement,
    job_mark: Option<JobMark>,
}

impl ProcessTable {
    pub fn new(job_mark: Option<JobMark>) -> Self {
        Self { job_mark, ..Self::default() }
    }

    /// Takes into the job each process that was shown before it, or its parent, was known to be the job's.
    pub fn extend_job(&mut self, sink: &EventSink) {
        while let Some((&pid, _)) =
            self.entries.iter().find(|(_, entry)| !entry.process.of_job && self.is_of_job(&entry.process, entry.reason))
        {
            self.entries
                .entry(pid)
                .and_modify(|entry| entry.describe(Process { of_job: true, ..entry.process.clone() }, sink));
        }
    }

    fn is_of_job(&self, process: &Process, reason: Reason) -> bool {
        let parent = process.parent.and_then(|parent| self.entries.get(&parent));
        reason == Reason::Followed || parent.is_some_and(|parent| parent.process.of_job)
    }

    /// Shows a process, or brings its description up to date.
    pub fn admit(&mut self, mut identity: Identity, reason: Reason, sink: &EventSink) {
        let pid = identity.process.pid;
        if reason != Reason::Followed && self.forgotten.get(&pid) == Some(&identity.started) {
            return;
        }
        identity.process.of_job =
            self.is_of_job(&identity.process, reason) || self.job_mark.is_some_and(|mark| mark.is_on(pid));
        match self.entries.get_mut(&pid) {
            Some(entry) if entry.started() == Some(identity.started) => {
                entry.reason = entry.reason.max(reason);
                if identity.blank {
                    return;
                }
                let adopted = entry.identity.as_ref().is_some_and(|old| old.process.parent != identity.process.parent);
                // A daemon's first parent leaves at once; a forked worker's had stayed.
                let was_worker = identity.worker.is_some() || (identity.forked && entry.checked.1 > 1);
                identity.process.orphan |= entry.process.orphan || (adopted && was_worker);
                identity.process.of_job |= entry.process.of_job;
                entry.survey.asked |= entry.process.command != identity.process.command;
                // An orphan keeps its launcher's PID, whose exit then tells when it became one.
                let parent = if identity.process.orphan { entry.process.parent } else { identity.process.parent };
                let process = Process { parent, ..identity.process.clone() };
                entry.identity = Some(identity);
                entry.describe(process, sink);
                return;
            }
            Some(entry) if entry.reason == Reason::Followed && reason != Reason::Followed => return,
            Some(_) => self.exit(pid, sink),
            None => {}
        }
        let is_fresh_fork = identity.forked && identity.age() < FRESH_FORK;
        let mut entry = Entry::new(Process::default(), Some(identity.clone()), reason, sink.clock.now());
        entry.describe(identity.process, sink);
        entry.statm = (self.entries.len() < MOST_KEPT_OPEN).then(|| Statm::open(pid)).flatten();
        let mut events = Vec::new();
        entry.read_resident(&mut events);
        let parent = entry.process.parent.and_then(|parent| self.entries.get(&parent)?.resident);
        if let (true, Some(own), Some(parent)) = (is_fresh_fork, entry.resident, parent) {
            entry.inherited = own.anonymous.min(parent.anonymous);
        }
        sink.send(events);
        self.entries.insert(pid, entry);
    }

    pub fn admit_unseen(&mut self, process: Process, sink: &EventSink) {
        self.entries.entry(process.pid).or_insert_with(|| {
            sink.send([EventKind::Process(Box::new(process.clone()))]);
            Entry::new(process, None, Reason::Chosen, sink.clock.now())
        });
    }

    /// Takes in a device's listing, and sends it.
    pub fn hold(&mut self, device: u32, began: Time, gpu_processes: Vec<GpuProcess>, sink: &EventSink) {
        let listed: FxHashMap<_, _> =
            gpu_processes.iter().map(|gpu_process| (gpu_process.pid, gpu_process.bytes)).collect();
        let before = self.listed.remove(&device).unwrap_or_default();
        if listed != before {
            self.movement.note(began);
        }
        let mut gone = Vec::new();
        for pid in listed.keys().chain(before.keys().filter(|pid| !listed.contains_key(pid))) {
            let Some(entry) = self.entries.get_mut(pid) else { continue };
            let now = listed.get(pid).copied();
            let was = match now {
                Some(bytes) => entry.held.insert(device, bytes),
                None => entry.held.remove(&device),
            };
            if (was == Some(None)) != (now == Some(None)) {
                entry.describe(entry.process.clone(), sink);
            }
            if entry.identity.is_none() && entry.held.is_empty() {
                gone.push(*pid);
            }
        }
        self.listed.insert(device, listed);
        sink.send([EventKind::GpuProcesses { device, began, gpu_processes }]);
        for pid in gone {
            self.exit(pid, sink);
        }
    }

    /// Reads the resident sets that are due, and notices exits.
    pub fn poll(&mut self, now: Time, pace: Pace, sink: &EventSink) -> Polled {
        let every = |count: usize| Time(pace.interval.0.saturating_mul((count as u64).div_ceil(READS_A_TICK)));
        let chosen = self.entries.values().filter(|entry| entry.reason >= Reason::Chosen).count();
        let (often, seldom) = (every(chosen), every(self.entries.len()).max(POLL_BYSTANDERS));
        let (soon, next_slow_poll) = (pace.soon(now), pace.next_slow_poll(now));
        let (mut events, mut gone) = (Vec::new(), Vec::new());
        let mut polled =
            Polled { with_counters: Vec::new(), due: next_slow_poll, is_restless: self.movement.is_restless(now) };
        for (&pid, entry) in &mut self.entries {
            let is_chosen = entry.reason >= Reason::Chosen;
            polled.is_restless &= entry.reason != Reason::Followed;
            if soon >= entry.read_due {
                entry.read_due = now + if is_chosen { often } else { seldom };
                let is_alive = soon < entry.rests_until || entry.poll(now, next_slow_poll, &mut events);
                if !is_alive && entry.reason != Reason::Followed {
                    gone.push(pid);
                    continue;
                }
                if is_chosen && entry.moved_at == now {
                    self.movement.note(now);
                }
                polled.with_counters.extend(entry.counter_search.is_found().then_some(pid));
            }
            // Only chosen processes bring the next tick forward. With many of them, no tick is left out.
            if is_chosen {
                polled.due = polled.due.min(if often > pace.interval { now } else { entry.rests_until });
            }
        }
        sink.send(events);
        for pid in gone {
            self.exit(pid, sink);
        }
        polled
    }

    /// Whether every process on the device has counters, which are read more often and show its pool change.
    pub fn has_counters_for_all(&self, device: u32) -> bool {
        let has = |pid| self.entries.get(pid).is_some_and(|entry| entry.counter_search.is_found());
        self.listed.get(&device).is_some_and(|listed| listed.keys().all(has))
    }

    pub fn forget(&mut self, pid: u32) {
        if self.forgotten.len() >= 1024 {
            self.forgotten.retain(|&pid, started| host::stat(pid).is_some_and(|stat| stat.starttime == *started));
        }
        self.forgotten.extend(self.entries.remove(&pid).and_then(|entry| Some((pid, entry.started()?))));
    }

    fn exit(&mut self, pid: u32, sink: &EventSink) {
        let Some(entry) = self.entries.remove(&pid) else { return };
        // Until it is reaped, its status can show that it was not killed.
        let zombie = || host::stat(pid).filter(|stat| Some(stat.starttime) == entry.started());
        let spared = || {
            !entry.process.unreadable
                && zombie().and_then(|stat| stat.exit_code).is_some_and(|code| code != libc::SIGKILL)
        };
        let kill = entry.oom.as_ref().filter(|oom| oom.rose() && !spared());
        if let Some(kill) = kill {
            for other in self.entries.values_mut() {
                let next = other.identity.as_mut().and_then(|identity| identity.oom.as_mut());
                other.oom.iter_mut().chain(next).for_each(|oom| oom.discount(kill));
            }
        }
        sink.send([EventKind::Exit { pid, exit: Exit { status: None, oom_killed: kill.is_some() } }]);
    }
}
