//! Reads the counters of PyTorch's caching allocator out of a running job, which is never stopped or written to.

mod layout;
mod ordinals;

use std::{collections::BTreeMap, fs::File};

use self::layout::{Reading, Stats};
pub use self::{layout::Absent, ordinals::Placing};
use crate::model::{
    event::Counters,
    units::{Bytes, Time},
};

/// How often to look at the devices on which the job has not allocated yet.
const LOOK_AT_UNUSED: Time = Time::millis(250);
/// A reading can catch an update half done. This many in a row mean that the counters are no longer there.
const MOST_TORN: u32 = 20;

/// The allocator's pools in one process.
pub struct Pools {
    memory: File,
    /// By CUDA's ordinal: where its counters are, and their last values if it has been used.
    ordinals: Vec<(u64, Option<Stats>)>,
    unused_due: Time,
    torn: u32,
    has_been_whole: bool,
    /// NVML's index for each used ordinal, and the devices that the process was on when that was worked out.
    matched: (BTreeMap<usize, u32>, Vec<u32>),
}

impl Stats {
    fn on(self, device: u32, ordinal: Option<usize>) -> Counters {
        let ordinal = ordinal.map(|ordinal| ordinal as u32);
        Counters { device, ordinal, allocated: self.allocated, reserved: self.reserved, fragmented: self.fragmented }
    }
}

impl Pools {
    pub fn find(pid: u32) -> Result<Self, Absent> {
        let memory = File::open(format!("/proc/{pid}/mem")).or(Err(Absent::NoCounters))?;
        let ordinals = layout::find(pid, &memory)?.into_iter().map(|address| (address, None)).collect();
        Ok(Self {
            memory,
            ordinals,
            unused_due: Time::ZERO,
            torn: 0,
            has_been_whole: false,
            matched: Default::default(),
        })
    }

    /// Reads the counters again. False once they are gone, as after an `exec`.
    pub fn refresh(&mut self, now: Time) -> bool {
        let all = now >= self.unused_due;
        if all {
            self.unused_due = now + LOOK_AT_UNUSED;
        }
        let mut torn = false;
        for (address, last) in self.ordinals.iter_mut().filter(|(_, last)| all || last.is_some()) {
            match layout::read(&self.memory, *address) {
                Reading::Sound(stats) => *last = Some(stats).filter(|stats| stats.used || last.is_some()),
                Reading::Torn => torn = true,
                Reading::Gone => return false,
            }
        }
        self.has_been_whole |= self.ordinals.iter().any(|(_, last)| last.is_some_and(|it| it.fragmented.is_some()));
        self.torn = if torn { self.torn + 1 } else { 0 };
        self.torn < MOST_TORN
    }

    /// Whether the later counters have never made sense, though the first ones do.
    pub fn has_unknown_layout(&self) -> bool {
        !self.has_been_whole && self.ordinals.iter().any(|(_, last)| last.is_some())
    }

    /// One entry for each device that the process is on; none while it is not certain which pool is on which.
    pub fn counters(&mut self, placing: &Placing) -> Vec<Counters> {
        let used = self.ordinals.iter().enumerate().filter_map(|(ordinal, (_, stats))| Some((ordinal, (*stats)?)));
        let used: BTreeMap<usize, Stats> = used.collect();
        if !used.keys().eq(self.matched.0.keys()) || !placing.held.keys().eq(&self.matched.1) {
            let reserved: Vec<_> = used.iter().map(|(&ordinal, stats)| (ordinal, stats.reserved)).collect();
            let Some(devices) = placing.devices_of(&reserved, self.ordinals.len()) else { return Vec::new() };
            self.matched = (devices, placing.held.keys().copied().collect());
        }
        let counters = |&device: &u32| {
            let ordinal = self.matched.0.iter().find(|(_, on)| **on == device).map(|(&ordinal, _)| ordinal);
            let none =
                Stats { allocated: Bytes::ZERO, reserved: Bytes::ZERO, fragmented: Some(Bytes::ZERO), used: false };
            ordinal.and_then(|ordinal| used.get(&ordinal)).unwrap_or(&none).on(device, ordinal)
        };
        if used.is_empty() { Vec::new() } else { placing.held.keys().map(counters).collect() }
    }
}
