//! Turns events into records: the one attribution behind watching and tracing. Pure: no I/O, no clock.

mod builder;
mod downsampler;
mod host;
mod machine;
mod process_ledger;
mod shutdown;
pub mod snapshot;
mod spans;
#[cfg(test)]
mod tests;
mod traced;
mod watched;

use std::collections::BTreeMap;

pub use self::spans::HostFacts;
use self::{
    downsampler::Urgency,
    machine::{DeviceLedger, Machine},
    process_ledger::ProcessLedger,
};
use crate::model::{
    event::{Baseline, Basis, Event, EventKind, GpuProcess},
    record::{HostLoad, Load, Moment, MomentKind, ProcessId, Record},
    units::Time,
};

#[derive(Default)]
pub struct Ledger {
    machine: Machine,
    processes: BTreeMap<u32, ProcessLedger>,
    next_id: u32,
    next_tick: Time,
}

impl Ledger {
    pub fn apply(&mut self, Event { time, kind }: Event, out: &mut Vec<Record>) {
        match kind {
            EventKind::Device(device) => {
                let card = self.card(device.index);
                (card.uuid, card.shares_host_memory) = (device.uuid.clone(), device.shares_host_memory);
                out.push(Record::Device(device));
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
            EventKind::GpuProcesses { device, began, gpu_processes } => {
                self.add_gpu_processes(device, began, time, gpu_processes, out);
            }
            EventKind::Baseline { device, baseline } => {
                self.card(device).baseline = Some(baseline);
                self.processes.values_mut().for_each(|process_ledger| process_ledger.reconsider(time));
            }
            EventKind::Process(process) => {
                let process_ledger = self.processes.entry(process.pid).or_insert_with(|| {
                    self.next_id += 1;
                    ProcessLedger::new(ProcessId(self.next_id - 1))
                });
                let pid = process.pid;
                process_ledger.describe(*process, out);
                for (&device, card) in &self.machine.0 {
                    let listed = card.gpu_processes.iter().flatten().find(|gpu_process| gpu_process.pid == pid);
                    if listed.is_some() && !process_ledger.uses(device) {
                        process_ledger.listed(device, listed, time, time, &self.machine, out);
                    }
                }
            }
            EventKind::Exit { pid, exit } => {
                if let Some(process_ledger) = self.processes.remove(&pid) {
                    process_ledger.end(time, exit, &self.machine, out);
                    self.machine.0.values_mut().flat_map(|card| &mut card.gpu_processes).for_each(|gpu_processes| {
                        gpu_processes.retain(|gpu_process| gpu_process.pid != pid);
                    });
                }
            }
            EventKind::Shares(shares) => {
                for share in shares.each {
                    if let Some(process_ledger) = self.processes.get_mut(&share.pid) {
                        process_ledger.set_share(time, share, shares.basis != Basis::Reading);
                    }
                }
            }
            EventKind::HostLoad(load) => out.push(Record::HostLoad(HostLoad { time, ..load })),
            EventKind::Mark(name) => self.add_moment(Moment { time, process: None, kind: MomentKind::Mark(name) }, out),
            EventKind::Notice { topic, text } => out.push(Record::Notice { topic, text }),
            EventKind::Resident { pid, .. }
            | EventKind::Mappings { pid, .. }
            | EventKind::Counters { pid, .. }
            | EventKind::Parked { pid, .. }
            | EventKind::SharedFiles { pid, .. }
            | EventKind::HighWater { pid, .. }
            | EventKind::Trace { pid, .. } => {
                let process_ledger = self.processes.get_mut(&pid);
                if let Some(moment) =
                    process_ledger.and_then(|process_ledger| process_ledger.apply(time, kind, &self.machine, out))
                {
                    self.add_moment(moment, out);
                }
            }
        }
    }

    /// Writes what is due. Call it at least ten times a second.
    pub fn tick(&mut self, now: Time, out: &mut Vec<Record>) {
        self.write(now, Urgency::WhenDue, out);
        if now >= self.next_tick {
            self.next_tick = now + Time::seconds(1);
            out.push(Record::Tick(now));
        }
    }

    /// Writes everything, due or not.
    pub fn flush(&mut self, now: Time, out: &mut Vec<Record>) {
        self.write(now, Urgency::Now, out);
    }

    fn write(&mut self, now: Time, urgency: Urgency, out: &mut Vec<Record>) {
        self.machine.0.values_mut().for_each(|card| card.write_load(out));
        self.processes.values_mut().for_each(|process_ledger| process_ledger.write(now, urgency, &self.machine, out));
    }

    /// What a context cost on each device. Where several live traced processes made one, the highest PID counts.
    pub fn measured_baselines(&self) -> BTreeMap<u32, Baseline> {
        self.processes.values().flat_map(ProcessLedger::measured_baselines).collect()
    }

    fn card(&mut self, device: u32) -> &mut DeviceLedger {
        self.machine.0.entry(device).or_default()
    }

    fn add_gpu_processes(
        &mut self,
        device: u32,
        began: Time,
        time: Time,
        gpu_processes: Vec<GpuProcess>,
        out: &mut Vec<Record>,
    ) {
        let by_pid: BTreeMap<u32, &GpuProcess> =
            gpu_processes.iter().map(|gpu_process| (gpu_process.pid, gpu_process)).collect();
        for (pid, process_ledger) in &mut self.processes {
            process_ledger.listed(device, by_pid.get(pid).copied(), began, time, &self.machine, out);
        }
        let card = self.card(device);
        card.gpu_processes = Some(gpu_processes);
        card.count_unlisted(time);
    }

    /// A mark or a failure captures the state of every process, so each one's details are written before it.
    fn add_moment(&mut self, moment: Moment, out: &mut Vec<Record>) {
        self.flush(moment.time, out);
        if matches!(moment.kind, MomentKind::Mark(_)) {
            self.processes.values_mut().for_each(|process_ledger| process_ledger.start_stretch(moment.time));
        }
        out.push(Record::Moment(moment));
    }
}
