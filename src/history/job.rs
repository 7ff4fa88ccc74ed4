//! Figures that span a process's GPUs, or a process and its children.

use std::ops::Range;

use super::{History, ProcessHistory, Track};
use crate::model::{
    record::{Memory, ProcessId},
    units::{Bytes, Time},
};

impl ProcessHistory {
    /// The most that it has held on any one GPU. The peaks of several GPUs are not added: they need not coincide.
    pub fn gpu_peak(&self) -> Bytes {
        self.gpus().map(|(_, track)| track.peak_total()).max().unwrap_or_default()
    }

    /// `None` if its host memory was never read.
    pub fn host_peak(&self) -> Option<Bytes> {
        self.tracks.get(&Memory::Host).map(Track::peak_total)
    }

    /// It has held GPU memory, or a driver lists it and gives no figure.
    pub fn uses_gpu(&self) -> bool {
        self.gpu_peak() > Bytes::ZERO || !self.process.unmeasured.is_empty()
    }

    /// When it was first read on any GPU.
    pub fn gpu_start(&self) -> Option<Time> {
        self.gpus().filter_map(|(_, track)| track.timeline.start()).min()
    }

    /// The job's own number for a GPU, where that is another than NVML's or the job uses several.
    pub fn ordinal_to_show(&self, memory: Memory) -> Option<u32> {
        let ordinal = self.tracks.get(&memory)?.last_held().detail.ordinal?;
        (memory != Memory::Gpu(ordinal) || self.gpus().nth(1).is_some()).then_some(ordinal)
    }

    /// `GPU 2`, or `GPU 2 (cuda:0)`.
    pub fn name_of(&self, memory: Memory) -> String {
        self.ordinal_to_show(memory).map_or_else(|| memory.to_string(), |ordinal| format!("{memory} (cuda:{ordinal})"))
    }

    /// Where a chart of `life` starts: shortly before the first use of a GPU, if imports and the like took up much of it.
    pub fn chart_start(&self, life: &Range<Time>) -> Time {
        let late = self
            .gpu_start()
            .filter(|&time| life.contains(&time) && (time - life.start).0 > (life.end - life.start).0 / 5);
        late.map_or(life.start, |time| (time - Time((life.end - time).0 / 12).max(Time::millis(20))).max(life.start))
    }
}

impl History {
    /// Whether it is a compiler or the like: a small child of a run's job that soon ended, and never used a GPU.
    pub fn is_brief_helper(&self, listed: &ProcessHistory) -> bool {
        let Some((job, (exited, exit))) = self.origin.job.as_ref().zip(listed.exit) else { return false };
        let host = listed.tracks.get(&Memory::Host);
        let lasted = exited - host.and_then(|track| track.timeline.start()).unwrap_or(exited);
        let is_brief = lasted < Time::seconds(30) && lasted.0 < self.now.0 / 4;
        let is_small = listed.host_peak().unwrap_or_default() < Bytes::mib(512);
        is_brief && is_small && !listed.uses_gpu() && !exit.oom_killed && listed.process.pid != job.pid
    }

    /// The processes that `parent` started, alive or not.
    pub fn children(&self, parent: ProcessId) -> impl Iterator<Item = &ProcessHistory> {
        let listed = self.processes.get(&parent);
        self.processes.values().filter(move |child| {
            // A process that began after the parent's exit belongs to a later holder of the same PID.
            let began = || child.start().unwrap_or_default();
            listed.is_some_and(|it| child.process.parent == Some(it.process.pid) && it.alive_at(began()))
        })
    }
}
