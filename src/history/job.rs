//! Figures that span a process's GPUs, or a process and its children.

use super::{History, ProcessHistory};
use crate::model::{record::ProcessId, units::Bytes};

impl ProcessHistory {
    /// The most that it has held on any one GPU. The peaks of several GPUs are not added: they need not coincide.
    pub fn gpu_peak(&self) -> Bytes {
        self.gpus().map(|(_, track)| track.now().peak.bands.total()).max().unwrap_or_default()
    }
}

impl History {
    /// The processes that `parent` started, alive or not.
    pub fn children(&self, parent: ProcessId) -> impl Iterator<Item = &ProcessHistory> {
        let listed = self.processes.get(&parent);
        self.processes.values().filter(move |child| {
            // A process that began after the parent's exit belongs to a later holder of the same PID.
            let began = || child.tracks.values().filter_map(|track| track.timeline.start()).min().unwrap_or_default();
            listed.is_some_and(|it| child.process.parent == Some(it.process.pid) && it.alive_at(began()))
        })
    }
}
