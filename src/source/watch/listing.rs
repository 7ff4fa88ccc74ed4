//! Polls one GPU: the cheap figure at every tick, and its processes when that moves.

use rustc_hash::FxHashMap;

use super::{Watch, counters, entry::Reason, pace::STEADY_AFTER, topic};
use crate::{
    model::{
        event::{EventKind, GpuProcess},
        record::Device,
        units::Time,
    },
    source::{
        gpu::{Figures, Gpu},
        host::{identity, mapping},
    },
};

const LIST_ANYWAY: Time = Time::millis(250);
const LIST_STEADY: Time = Time::seconds(1);
/// How often the graphics and MPS lists are asked for while they are empty.
const LIST_ALL_KINDS: Time = Time::seconds(3);
const ASK_BUSY: Time = Time::seconds(2);
const RETRY_FAULTY: Time = Time::seconds(1);
/// The driver goes on listing a process for a moment after it has exited.
const UNSEEN_AFTER: Time = Time::millis(500);

#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    /// Only what is due, or has moved.
    Routine,
    /// List the processes, whether or not the figure has moved.
    Relist,
    /// Read and send everything.
    Fresh,
}

/// How a PID was classified. It is remembered for as long as the driver lists the PID.
#[derive(Clone, Copy, PartialEq)]
enum PidKind {
    /// A process of ours, in the process table or about to be.
    Local,
    FilteredOut,
    /// Not found here, since this time.
    Missing(Time),
    /// The host's PID, which here belongs to a process that uses no GPU.
    Namesake,
}

pub struct Listing {
    gpu: Gpu,
    sent: Option<Device>,
    load: Option<(Option<Figures>, Option<u8>)>,
    /// The figure moved at the last poll. A process's own figure can lag it.
    moved: bool,
    last_moved: Time,
    thorough_due: Time,
    pub poll_due: Time,
    list_due: Time,
    busy_due: Time,
    pid_kinds: FxHashMap<u32, PidKind>,
}

impl Listing {
    pub fn new(gpu: Gpu) -> Self {
        let (sent, load, moved, last_moved, thorough_due, poll_due, list_due, busy_due, pid_kinds) = Default::default();
        Self { gpu, sent, load, moved, last_moved, thorough_due, poll_due, list_due, busy_due, pid_kinds }
    }

    pub fn read(&mut self, watch: &Watch, effort: Effort) {
        let (now, device) = (watch.clock.now(), self.gpu.device.index);
        let soon = watch.pace.soon(now);
        if effort == Effort::Routine && soon < self.poll_due {
            return;
        }
        let figures = self.gpu.figures();
        if self.sent.as_ref() != Some(&self.gpu.device) {
            self.announce(watch, figures);
        }
        let mut busy = self.load.and_then(|(_, busy)| busy);
        if soon >= self.busy_due || self.gpu.device.problem.is_some() {
            (busy, self.busy_due) = (self.gpu.busy(), now + ASK_BUSY);
        }
        let before = self.load.replace((figures, busy));
        if before != self.load || effort == Effort::Fresh {
            let (used, reserved) = (figures.map(|all| all.used), figures.and_then(|all| all.reserved));
            watch.sink.send([EventKind::Load { device, used, reserved, busy }]);
        }
        if self.gpu.device.problem.is_some() {
            self.poll_due = now + RETRY_FAULTY;
            return;
        }
        let moved = before.map(|(figures, _)| figures) != Some(figures);
        if moved {
            self.last_moved = now;
        }
        let is_steady = now > self.last_moved + STEADY_AFTER && watch.table().has_counters_for_all(device);
        let thorough = effort == Effort::Fresh || soon >= self.thorough_due;
        if thorough {
            self.thorough_due = now + LIST_ALL_KINDS;
        }
        let is_due = thorough || effort == Effort::Relist || soon >= self.list_due;
        if std::mem::replace(&mut self.moved, moved) || moved || is_due {
            self.list_due = now + if is_steady { LIST_STEADY } else { LIST_ANYWAY };
            self.list(watch, thorough);
        }
        let is_idle = self.pid_kinds.is_empty() && !moved;
        self.poll_due = if is_idle || is_steady { watch.pace.next_slow_poll(now) } else { now };
    }

    fn announce(&mut self, watch: &Watch, figures: Option<Figures>) {
        let (device, index) = (&self.gpu.device, self.gpu.device.index);
        self.sent = Some(device.clone());
        watch.table().devices.insert(index, device.clone());
        watch.sink.send([EventKind::Device(device.clone())]);
        let text = match &device.problem {
            Some(problem) => format!("GPU {index} is {problem}."),
            None if figures.is_none() => format!("GPU {index} gives no memory total."),
            None if self.gpu.is_partitioned() => {
                format!("GPU {index} is split by MIG: its figures are sums over the instances that this user may see.")
            }
            None => String::new(),
        };
        self.notice(watch, "state", &text);
    }

    fn list(&mut self, watch: &Watch, thorough: bool) {
        let device = self.gpu.device.index;
        let mut began = watch.clock.now();
        let mut listed = self.gpu.gpu_processes(thorough);
        // A single reading has no later listing to tell a process that has just exited from one that we cannot see.
        if watch.pace.interval == Time::ZERO
            && listed.as_ref().is_ok_and(|gpu_processes| self.meet(watch, gpu_processes, began))
        {
            began = watch.clock.now();
            listed = self.gpu.gpu_processes(thorough);
        }
        let mut gpu_processes = match listed {
            Ok(gpu_processes) => gpu_processes,
            Err(error) => {
                let text =
                    format!("GPU {device} does not list its processes ({error}), so their memory is missing or stale.");
                return self.notice(watch, "figures", &text);
            }
        };
        let unseen = self.meet(watch, &gpu_processes, began) && self.show_unseen(watch, began);
        // Counters that came later than a process's first total would leave that one, perhaps its peak, unattributed.
        let newcomers = if watch.pace.interval > Time::ZERO {
            counters::search_newcomers(watch, device, &gpu_processes)
        } else {
            Vec::new()
        };
        let listed = gpu_processes.len();
        gpu_processes.retain(|gpu_process| self.pid_kinds.get(&gpu_process.pid) != Some(&PidKind::Namesake));
        self.explain(watch, &gpu_processes, unseen || gpu_processes.len() < listed);
        let mut table = watch.table();
        if self.gpu.quirks.foreign_pids && self.pid_kinds.values().any(|kind| *kind != PidKind::Local) {
            // A traced process may be on the list under its host's PID. To leave it out would say that it holds 0.
            let traced = table.entries.values().filter(|entry| entry.reason == Reason::Followed);
            let absent =
                traced.map(|entry| entry.process.pid).filter(|pid| self.pid_kinds.get(pid) != Some(&PidKind::Local));
            gpu_processes.extend(absent.map(|pid| GpuProcess { pid, bytes: None }));
        }
        table.hold(device, began, gpu_processes, &watch.sink);
        drop(table);
        for pid in newcomers {
            counters::read(watch, pid);
        }
    }

    /// Classifies each new PID, and adds those that the filter takes to the table. Says whether any is missing here.
    fn meet(&mut self, watch: &Watch, gpu_processes: &[GpuProcess], now: Time) -> bool {
        let shown: Vec<bool> = {
            let table = watch.table();
            gpu_processes.iter().map(|gpu_process| table.entries.contains_key(&gpu_process.pid)).collect()
        };
        let kind = |(&GpuProcess { pid, .. }, shown): (&GpuProcess, bool)| {
            let before = self.pid_kinds.get(&pid).copied();
            let kind = match before {
                Some(settled @ (PidKind::FilteredOut | PidKind::Namesake)) => settled,
                Some(known) if shown => known,
                _ => match identity::describe(pid) {
                    None => {
                        before.filter(|before| matches!(before, PidKind::Missing(_))).unwrap_or(PidKind::Missing(now))
                    }
                    Some(_) if self.gpu.quirks.sandboxed => PidKind::Namesake,
                    Some(_) if self.gpu.quirks.foreign_pids && !mapping::uses_a_gpu(pid) => PidKind::Namesake,
                    Some(identity) if shown || watch.filter.takes(&identity.process) => {
                        watch.table().admit(identity, Reason::Chosen, &watch.sink);
                        PidKind::Local
                    }
                    Some(_) => PidKind::FilteredOut,
                },
            };
            (pid, kind)
        };
        self.pid_kinds = gpu_processes.iter().zip(shown).map(kind).collect();
        self.pid_kinds.values().any(|kind| matches!(kind, PidKind::Missing(_)))
    }

    /// Gives a row to each PID that has stayed missing. Says whether there is any.
    fn show_unseen(&self, watch: &Watch, now: Time) -> bool {
        let wait = if watch.pace.interval == Time::ZERO { Time(1) } else { UNSEEN_AFTER };
        let mut any = false;
        for (&pid, kind) in &self.pid_kinds {
            if matches!(kind, PidKind::Missing(since) if now >= *since + wait) {
                any = true;
                if !watch.table().entries.contains_key(&pid) {
                    let process = identity::unseen(pid);
                    if watch.filter.takes(&process) {
                        watch.table().admit_unseen(process, &watch.sink);
                    }
                }
            }
        }
        any
    }

    fn explain(&self, watch: &Watch, gpu_processes: &[GpuProcess], unseen: bool) {
        let index = self.gpu.device.index;
        let figures = gpu_processes.iter().any(|gpu_process| gpu_process.bytes.is_none()).then(|| {
            format!(
                "GPU {index} gives no memory figure for some processes, as under WSL, on Jetson boards \
                 and in containers on drivers up to 560."
            )
        });
        self.notice(watch, "figures", &figures.unwrap_or_default());
        let why = if self.gpu.quirks.sandboxed {
            "under gVisor the driver sees the whole sandbox as one. `vramscope run` measures a job from inside"
        } else if self.gpu.quirks.foreign_pids {
            "this driver reports the host's PIDs. Start the container with `--pid=host`, or upgrade the driver"
        } else {
            "they are in another container, hidden by `hidepid`, or dead with a child still alive. Try as root on the host"
        };
        let unseen = unseen.then(|| format!("GPU {index} is used by processes that cannot be seen from here: {why}."));
        self.notice(watch, "unseen", &unseen.unwrap_or_default());
    }

    fn notice(&self, watch: &Watch, about: &str, text: &str) {
        watch.sink.notice(&format!("{}{} {about}", topic::GPU, self.gpu.device.index), text);
    }
}
