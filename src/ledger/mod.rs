//! Turns events into snapshots: the one attribution behind watching and tracing. Pure: no I/O, no clock.

mod host;
mod makeup;
mod pen;
mod subject;
#[cfg(test)]
mod tests;
mod traced;
mod watched;

use std::collections::BTreeMap;

use self::subject::Subject;
use crate::model::{
    event::{Baseline, Event, EventKind, Holder},
    record::{Load, Moment, MomentKind, ProcessId, Snapshot},
    units::{Bytes, Time},
};

/// What the driver uses for each process beyond what it charges to it: about 9 MiB, where measured.
const OVERHEAD_PER_PROCESS: Bytes = Bytes::mib(16);

#[derive(Default)]
pub struct Ledger {
    machine: Machine,
    subjects: BTreeMap<u32, Subject>,
    next_id: u32,
    next_tick: Time,
}

/// The devices, by NVML's index.
#[derive(Default)]
pub struct Machine(BTreeMap<u32, Card>);

#[derive(Default)]
struct Card {
    uuid: String,
    baseline: Option<Baseline>,
    holders: Option<Vec<Holder>>,
    load: Option<Load>,
    written: Option<Load>,
}

impl Machine {
    fn index_of(&self, uuid: &str) -> Option<u32> {
        self.0.iter().find(|(_, card)| card.uuid.eq_ignore_ascii_case(uuid)).map(|(&index, _)| index)
    }

    fn baseline(&self, device: u32) -> Option<Baseline> {
        self.0.get(&device)?.baseline
    }
}

impl Card {
    fn write_load(&mut self, out: &mut Vec<Snapshot>) {
        if let Some(load) =
            self.load.filter(|load| self.written.is_none_or(|old| *load != Load { time: load.time, ..old }))
        {
            self.written = Some(load);
            out.push(Snapshot::Load(load));
        }
    }

    /// Only a fresh list can be held against the device's figure.
    fn count_unlisted(&mut self, time: Time) {
        let (Some(load), Some(holders)) = (&mut self.load, &self.holders) else { return };
        let listed: Option<Bytes> = holders.iter().map(|holder| holder.bytes).sum();
        let noise = Bytes(OVERHEAD_PER_PROCESS.0 * (holders.len() as u64 + 1));
        let rest = load.used.zip(listed).map(|(used, listed)| used - listed);
        load.unlisted = rest.map(|rest| if rest > noise { rest } else { Bytes::ZERO });
        load.time = load.time.max(time);
    }
}

impl Ledger {
    pub fn apply(&mut self, Event { time, kind }: Event, out: &mut Vec<Snapshot>) {
        match kind {
            EventKind::Device(device) => {
                self.card(device.index).uuid.clone_from(&device.uuid);
                out.push(Snapshot::Device(device));
            }
            EventKind::Load { device, used, reserved, busy } => {
                let card = self.card(device);
                card.write_load(out);
                let unlisted = card.load.and_then(|load| load.unlisted).filter(|_| used.is_some());
                let first = card.load.replace(Load { time, device, used, reserved, unlisted, busy }).is_none();
                if first {
                    card.count_unlisted(time);
                }
            }
            EventKind::Holders { device, began, holders } => self.add_holders(device, began, time, holders, out),
            EventKind::Baseline { device, baseline } => {
                self.card(device).baseline = Some(baseline);
                self.subjects.values_mut().for_each(|subject| subject.reconsider(time));
            }
            EventKind::Process(process) => {
                let subject = self.subjects.entry(process.pid).or_insert_with(|| {
                    self.next_id += 1;
                    Subject::new(ProcessId(self.next_id - 1))
                });
                let pid = process.pid;
                subject.describe(*process, out);
                for (&device, card) in &self.machine.0 {
                    let listed = card.holders.iter().flatten().find(|holder| holder.pid == pid);
                    if listed.is_some() && !subject.uses(device) {
                        subject.listed(device, listed, time, time, &self.machine, out);
                    }
                }
            }
            EventKind::Exit { pid, exit } => {
                if let Some(subject) = self.subjects.remove(&pid) {
                    subject.end(time, exit, &self.machine, out);
                    self.machine.0.values_mut().flat_map(|card| &mut card.holders).for_each(|holders| {
                        holders.retain(|holder| holder.pid != pid);
                    });
                }
            }
            EventKind::Mark(name) => self.add_moment(Moment { time, process: None, kind: MomentKind::Mark(name) }, out),
            EventKind::Notice { topic, text } => out.push(Snapshot::Notice { topic, text }),
            EventKind::Resident { pid, .. }
            | EventKind::Mappings { pid, .. }
            | EventKind::Counters { pid, .. }
            | EventKind::HighWater { pid, .. }
            | EventKind::Trace { pid, .. } => {
                let subject = self.subjects.get_mut(&pid);
                if let Some(moment) = subject.and_then(|subject| subject.apply(time, kind, &self.machine, out)) {
                    self.add_moment(moment, out);
                }
            }
        }
    }

    /// Writes what is due. Call it at least ten times a second.
    pub fn tick(&mut self, now: Time, out: &mut Vec<Snapshot>) {
        self.machine.0.values_mut().for_each(|card| card.write_load(out));
        self.subjects.values_mut().for_each(|subject| subject.write(now, Urgency::WhenDue, &self.machine, out));
        if now >= self.next_tick {
            self.next_tick = now + Time::seconds(1);
            out.push(Snapshot::Tick(now));
        }
    }

    /// Writes everything, due or not.
    pub fn flush(&mut self, now: Time, out: &mut Vec<Snapshot>) {
        self.machine.0.values_mut().for_each(|card| card.write_load(out));
        self.subjects.values_mut().for_each(|subject| subject.write(now, Urgency::Now, &self.machine, out));
    }

    /// What a context cost the first traced process that made one on each device.
    pub fn measured_baselines(&self) -> BTreeMap<u32, Baseline> {
        self.subjects.values().flat_map(Subject::measured_baselines).collect()
    }

    fn card(&mut self, device: u32) -> &mut Card {
        self.machine.0.entry(device).or_default()
    }

    fn add_holders(&mut self, device: u32, began: Time, time: Time, holders: Vec<Holder>, out: &mut Vec<Snapshot>) {
        let by_pid: BTreeMap<u32, &Holder> = holders.iter().map(|holder| (holder.pid, holder)).collect();
        for (pid, subject) in &mut self.subjects {
            subject.listed(device, by_pid.get(pid).copied(), began, time, &self.machine, out);
        }
        let card = self.card(device);
        card.holders = Some(holders);
        card.count_unlisted(time);
    }

    /// A mark or a failure holds every process, so each one's details go before it.
    fn add_moment(&mut self, moment: Moment, out: &mut Vec<Snapshot>) {
        self.flush(moment.time, out);
        if matches!(moment.kind, MomentKind::Mark(_)) {
            self.subjects.values_mut().for_each(|subject| subject.start_stretch(moment.time));
        }
        out.push(Snapshot::Moment(moment));
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    WhenDue,
    Now,
}
