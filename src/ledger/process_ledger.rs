//! One process: its description, and each of its series, watched or traced.

use std::collections::BTreeMap;

use super::{
    downsampler::{Downsampler, Urgency},
    host::{Host, Inside},
    machine::Machine,
    shutdown::Shutdown,
    traced::{Scope, Traced},
    watched::Watched,
};
use crate::model::{
    event::{Agent, Baseline, EventKind, GpuProcess, MappingKind, Resident, Share, Trace},
    record::{Detail, Exit, Memory, Moment, MomentKind, Process, ProcessId, Record, Series},
    units::{Bytes, Time},
};

/// Readings this close together are combined into one sample.
const ONE_LOOK: Time = Time::millis(3);

#[derive(Default)]
pub struct ProcessLedger {
    pub(super) id: ProcessId,
    process: Process,
    host: Host,
    shutdown: Shutdown,
    /// What its note says that it held, while it is parked. The ledger of a traced process knows by itself.
    parked: Bytes,
    watched: BTreeMap<u32, Watched>,
    pub(super) traced: Option<Box<Traced>>,
    /// They outlive an `exec`, since the process keeps its series.
    downsamplers: BTreeMap<Memory, Downsampler>,
    /// Series with readings that have not been made into a sample yet, and when the first came.
    unseen: BTreeMap<Memory, Time>,
}

impl ProcessLedger {
    pub fn new(id: ProcessId) -> Self {
        Self { id, ..Self::default() }
    }

    pub fn describe(&mut self, process: Process, out: &mut Vec<Record>) {
        let mut process = Process { traced: self.traced.is_some(), ..process };
        // The tracer's ledger needs no figure from the driver.
        process.unmeasured.retain(|_| !process.traced);
        process.unreadable &= !process.traced;
        self.traced.iter().for_each(|traced| traced.describe(&mut process));
        if process != self.process {
            self.process = process;
            out.push(Record::Process(self.id, Box::new(self.process.clone())));
        }
    }

    pub fn uses(&self, device: u32) -> bool {
        self.downsamplers.contains_key(&Memory::Gpu(device)) || self.watched.contains_key(&device)
    }

    /// Takes the driver's list for a device, in which `gpu_process` is this process's entry.
    pub fn listed(
        &mut self,
        device: u32,
        gpu_process: Option<&GpuProcess>,
        began: Time,
        time: Time,
        machine: &Machine,
        out: &mut Vec<Record>,
    ) {
        if gpu_process.is_none() && !self.uses(device) {
            return;
        }
        if let Some(traced) = &mut self.traced {
            traced.note_nvml_reading(device, gpu_process, began, time);
        } else if let Some(total) = gpu_process.map_or(Some(Bytes::ZERO), |gpu_process| gpu_process.bytes) {
            if total == Bytes::ZERO && self.watched.get(&device).is_some_and(Watched::holds_memory) {
                // The driver can drop a process before its exit is seen. Details are written only once a second, so
                // the last one may be out of date, and this is the last chance to record what the process held.
                self.write(time, Urgency::Now, machine, out);
            } else {
                self.look(time, Urgency::WhenDue, machine, out);
            }
            if self.watched.entry(device).or_default().set_total(total) {
                self.unseen.entry(Memory::Gpu(device)).or_insert(time);
            }
        }
    }

    /// Returns a mark or a failure, which the caller records after every process's details.
    pub fn apply(&mut self, time: Time, event: EventKind, machine: &Machine, out: &mut Vec<Record>) -> Option<Moment> {
        if let EventKind::Trace { thread, trace, .. } = event {
            return self.trace(time, thread, trace, machine, out);
        }
        self.look(time, Urgency::WhenDue, machine, out);
        let is_exiting = self.traced.as_ref().is_some_and(|traced| traced.has_ended_details());
        match event {
            EventKind::Resident { resident, .. } if !self.shutdown.admits(resident, is_exiting) => {}
            EventKind::Mappings { mappings, .. } if is_exiting && !self.shutdown.admits(mappings.resident, true) => {}
            EventKind::Resident { resident, .. } => {
                self.host.set_resident(resident);
                self.unseen.entry(Memory::Host).or_insert(time);
            }
            EventKind::Mappings { mappings, .. } => {
                self.host.set_mappings(time, *mappings);
                self.unseen.entry(Memory::Host).or_insert(time);
            }
            EventKind::SharedFiles { files, .. } => {
                self.host.set_shared_files(files);
                self.unseen.entry(Memory::Host).or_insert(time);
            }
            EventKind::Parked { bytes, .. } => {
                self.parked = bytes;
                self.unseen.entry(Memory::Host).or_insert(time);
            }
            EventKind::HighWater { bytes, .. } => {
                if !self.downsamplers.contains_key(&Memory::Host) && !self.unseen.contains_key(&Memory::Host) {
                    // It was gone before the first reading, so this is the only one.
                    self.host.set_resident(Resident { total: bytes, anonymous: Bytes::ZERO });
                    self.unseen.insert(Memory::Host, time);
                }
                self.write(time, Urgency::Now, machine, out);
                self.downsamplers
                    .get_mut(&Memory::Host)
                    .into_iter()
                    .for_each(|downsampler| downsampler.write_high_water(time, bytes, self.shutdown.highest, out));
            }
            EventKind::Counters { pools, .. } if self.traced.is_none() => {
                for pool in pools.iter().filter(|pool| pool.reserved > Bytes::ZERO) {
                    self.watched.entry(pool.device).or_default();
                }
                for (&device, watched) in &mut self.watched {
                    let with_total = self.unseen.contains_key(&Memory::Gpu(device));
                    watched.set_counters(time, pools.iter().find(|pool| pool.device == device).copied(), with_total);
                    if watched.holds_memory() {
                        self.unseen.entry(Memory::Gpu(device)).or_insert(time);
                    }
                }
            }
            _ => {}
        }
        None
    }

    fn trace(
        &mut self,
        time: Time,
        thread: u32,
        trace: Trace,
        machine: &Machine,
        out: &mut Vec<Record>,
    ) -> Option<Moment> {
        if matches!(trace, Trace::Attached | Trace::Detached) {
            // A peak seen by watching must be out before any that tracing finds, or readers would take it for an amendment.
            self.write(time, Urgency::Now, machine, out);
            if self.traced.is_some() {
                self.downsamplers.range_mut(..Memory::Host).for_each(|(_, downsampler)| downsampler.close(time, out));
                self.host.forget_mappings();
            }
            self.watched.clear();
            self.traced = (trace == Trace::Attached).then(Box::default);
            self.describe(self.process.clone(), out);
            return None;
        }
        let traced = self.traced.as_mut()?;
        if Traced::concerns_host(&trace) {
            self.unseen.entry(Memory::Host).or_insert(time);
        }
        let mut scope =
            Scope { id: self.id, pid: self.process.pid, time, machine, downsamplers: &mut self.downsamplers, out };
        let describes = matches!(trace, Trace::Agent(Agent::Loaded(_) | Agent::Setting { .. } | Agent::Engine(_)));
        let is_inspection = matches!(trace, Trace::Inspection(_));
        let kind = traced.apply(thread, trace, &mut scope);
        if describes {
            self.describe(self.process.clone(), out);
        } else if traced.is_ending() {
            self.write(time, Urgency::Now, machine, out);
            self.traced.iter_mut().for_each(|traced| traced.end_details());
        } else if is_inspection {
            self.write(time, Urgency::Now, machine, out);
        }
        kind.map(|kind| Moment { time, process: Some(self.id), kind })
    }

    pub fn set_share(&mut self, time: Time, share: Share, estimated: bool) {
        self.host.set_share(time, share, estimated);
        self.unseen.entry(Memory::Host).or_insert(time);
    }

    /// Something outside the process that its estimates rest on has changed.
    pub fn reconsider(&mut self, time: Time) {
        for memory in self.watched.keys().map(|&device| Memory::Gpu(device)).chain([Memory::Host]) {
            self.unseen.entry(memory).or_insert(time);
        }
    }

    pub fn write(&mut self, now: Time, urgency: Urgency, machine: &Machine, out: &mut Vec<Record>) {
        for (&device, watched) in &mut self.watched {
            if watched.age(now) {
                self.unseen.entry(Memory::Gpu(device)).or_insert(now);
            }
        }
        self.look(now, urgency, machine, out);
        let mut shutting_down = false;
        if let Some(traced) = &mut self.traced {
            let mut scope = Scope {
                id: self.id,
                pid: self.process.pid,
                time: now,
                machine,
                downsamplers: &mut self.downsamplers,
                out,
            };
            traced.write(urgency, &mut scope);
            shutting_down = traced.has_ended_details();
        }
        let mut downsamplers = std::mem::take(&mut self.downsamplers);
        for (&memory, downsampler) in &mut downsamplers {
            downsampler.write_samples(now, urgency, out);
            if let Some(mut detail) = (!shutting_down && downsampler.wants_detail(now, urgency))
                .then(|| self.detail(memory, now, machine))
                .flatten()
            {
                self.traced.iter_mut().for_each(|traced| traced.add_host_references(&mut detail));
                downsampler.write_detail(detail, out);
            }
        }
        self.downsamplers = downsamplers;
    }

    pub fn start_stretch(&mut self, time: Time) {
        self.traced.iter_mut().for_each(|traced| traced.start_stretch(time));
        self.downsamplers.values_mut().for_each(Downsampler::start_stretch);
    }

    pub fn end(mut self, time: Time, exit: Exit, machine: &Machine, out: &mut Vec<Record>) {
        self.write(time, Urgency::Now, machine, out);
        self.downsamplers.values_mut().for_each(|downsampler| downsampler.close(time, out));
        out.push(Record::Moment(Moment { time, process: Some(self.id), kind: MomentKind::Exit(exit) }));
    }

    pub fn measured_baselines(&self) -> Vec<(u32, Baseline)> {
        // Eager loading puts every kernel in the context, which no other process would pay.
        let traced = self.traced.as_ref().filter(|_| !self.process.eager_loading);
        traced.map(|traced| traced.baselines(self.host.mapped(MappingKind::Driver))).unwrap_or_default()
    }

    /// Makes a sample of each series whose readings are complete: `ONE_LOOK` has passed since the first.
    fn look(&mut self, now: Time, urgency: Urgency, machine: &Machine, out: &mut Vec<Record>) {
        let ready = |&(memory, &time): &(&Memory, &Time)| {
            let whole = match memory {
                Memory::Gpu(device) => self.watched.get(device).is_none_or(Watched::is_consistent),
                Memory::Host => true,
            };
            urgency == Urgency::Now || whole && now - time > ONE_LOOK
        };
        while let Some((&memory, &time)) = self.unseen.iter().find(ready) {
            self.unseen.remove(&memory);
            if let Some(detail) = self.detail(memory, time, machine) {
                self.downsamplers.entry(memory).or_default().observe_detail(detail, out);
            }
        }
    }

    /// `None` for a traced process's GPUs, which write their own.
    pub(super) fn detail(&self, memory: Memory, time: Time, machine: &Machine) -> Option<Detail> {
        let series = Series { process: self.id, memory };
        match (memory, &self.traced) {
            (Memory::Gpu(device), _) => Some(self.watched.get(&device)?.detail(time, series, machine.baseline(device))),
            (Memory::Host, Some(traced)) => {
                let (inside, lines) = (traced.host_inside(), traced.host_lines());
                Some(Detail {
                    lines,
                    parked: inside.parked,
                    pinned_garbage: inside.pinned_garbage,
                    ..self.host.detail(time, series, &inside)?
                })
            }
            (Memory::Host, None) => {
                let in_use = self.watched.iter().filter(|(_, watched)| watched.holds_memory());
                let expected_context =
                    in_use.filter_map(|(&device, _)| machine.baseline(device)).map(|cost| cost.host).sum();
                let inside = Inside { expected_context, parked: self.parked, ..Inside::default() };
                Some(Detail { parked: self.parked, ..self.host.detail(time, series, &inside)? })
            }
        }
    }
}
