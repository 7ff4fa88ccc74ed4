//! What is known of the machine's devices, apart from any one process.

use std::collections::BTreeMap;

use crate::model::{
    event::{Baseline, GpuProcess},
    record::{Load, Record},
    units::{Bytes, Time},
};

/// What the driver uses for each process beyond what it charges to it: about 9 MiB, where measured.
const OVERHEAD_PER_PROCESS: Bytes = Bytes::mib(16);

/// The devices, by NVML's index.
#[derive(Default)]
pub struct Machine(pub BTreeMap<u32, DeviceLedger>);

#[derive(Default)]
pub struct DeviceLedger {
    pub uuid: String,
    pub shares_host_memory: bool,
    pub baseline: Option<Baseline>,
    pub gpu_processes: Option<Vec<GpuProcess>>,
    pub load: Option<Load>,
    written: Option<Load>,
}

impl Machine {
    pub fn index_of(&self, uuid: &str) -> Option<u32> {
        self.0.iter().find(|(_, card)| card.uuid.eq_ignore_ascii_case(uuid)).map(|(&index, _)| index)
    }

    pub fn shares_host_memory(&self) -> bool {
        self.0.values().any(|card| card.shares_host_memory)
    }

    pub fn baseline(&self, device: u32) -> Option<Baseline> {
        self.0.get(&device)?.baseline
    }
}

impl DeviceLedger {
    pub fn write_load(&mut self, out: &mut Vec<Record>) {
        if let Some(load) =
            self.load.filter(|load| self.written.is_none_or(|old| *load != Load { time: load.time, ..old }))
        {
            self.written = Some(load);
            out.push(Record::Load(load));
        }
    }

    /// Works out the memory that no listed process explains. Call it only when the list is fresh.
    pub fn count_unlisted(&mut self, time: Time) {
        let (Some(load), Some(gpu_processes)) = (&mut self.load, &self.gpu_processes) else { return };
        let listed: Option<Bytes> = gpu_processes.iter().map(|gpu_process| gpu_process.bytes).sum();
        let noise = Bytes(OVERHEAD_PER_PROCESS.0 * (gpu_processes.len() as u64 + 1));
        let rest = load.used.zip(listed).map(|(used, listed)| used - listed);
        load.unlisted = rest.map(|rest| if rest > noise { rest } else { Bytes::ZERO });
        load.time = load.time.max(time);
    }
}
