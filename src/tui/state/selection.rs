//! Which device or process is selected, and which are listed.

use super::{attention::Attention, tree::is_ours, view::main_gpu};
use crate::{
    history::{History, ProcessHistory},
    model::{
        record::{Memory, ProcessId},
        units::{Bytes, Time},
    },
    tui::keys::Order,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Device(u32),
    Process(ProcessId),
}

#[derive(Default)]
pub struct Selection {
    pub target: Option<Target>,
    /// The user has acted on it, so it stays.
    pub chosen: bool,
    /// Which of the process's GPUs to chart, if not its largest.
    pub gpu: Option<u32>,
    pub filter: String,
    pub unfolded: bool,
    pub order: Order,
    pub attention: Attention,
    /// The process that is or was last selected, or would be if its GPU were not. Keys that need a process go to it.
    pub favourite: Option<ProcessId>,
}

impl Selection {
    pub fn choose(&mut self, target: Target) {
        (self.target, self.chosen, self.gpu) = (Some(target), true, None);
        self.favourite = self.process().or(self.favourite);
    }

    pub fn process(&self) -> Option<ProcessId> {
        match self.target? {
            Target::Process(id) => Some(id),
            Target::Device(_) => None,
        }
    }

    pub fn admits(&self, listed: &ProcessHistory) -> bool {
        if self.filter.is_empty() || is_ours(listed) {
            return !is_ours(listed);
        }
        let (process, wanted) = (&listed.process, self.filter.to_lowercase());
        let optional = [&process.notebook, &process.container, &process.slurm_job].into_iter().flatten();
        let pid = process.pid.to_string();
        let mut texts = [&process.user, &process.command].into_iter().chain(optional);
        pid.contains(&wanted) || texts.any(|text| text.to_lowercase().contains(&wanted))
    }

    /// Until the user chooses, the selection is a process with an alarm, or else their own largest. If that shares its GPU,
    /// and is not the job of a run, the GPU is shown instead. `own` is our UID and PID.
    pub fn settle(&mut self, history: &History, own: Option<(u32, u32)>) {
        let current =
            self.favourite.and_then(|id| Some((id, history.processes.get(&id)?))).filter(|(_, it)| self.admits(it));
        if self.chosen && (current.is_some() || matches!(self.target, Some(Target::Device(_)))) {
            return;
        }
        let is_run = history.origin.job.is_some();
        let priority = |(id, listed): (ProcessId, &ProcessHistory)| {
            let (gpu, process) = (listed.gpu_peak(), &listed.process);
            let class = (
                own.is_none_or(|(_, pid)| process.pid != pid),
                self.attention.has_alarm(id) && (!is_run || process.traced),
                gpu > Bytes::ZERO,
                process.traced || own.is_some_and(|(uid, _)| process.uid == Some(uid)),
            );
            (class, if gpu > Bytes::ZERO { gpu } else { listed.host_peak().unwrap_or_default() })
        };
        // A process that has died stays selected until one starts on a GPU after it, as a rerun of the job does.
        let successor = |listed: &ProcessHistory| {
            let died = current.and_then(|(_, process)| process.exit).filter(|_| own.is_some());
            let began = listed.gpu_start().unwrap_or(Time::ZERO);
            listed.exit.is_none() && died.is_some_and(|(died, _)| began > died)
        };
        let candidates =
            history.processes.iter().rev().filter(|(_, listed)| {
                self.admits(listed) && (own.is_none() || current.is_none() || listed.exit.is_none())
            });
        let Some((&id, best)) = candidates.max_by_key(|&(&id, listed)| priority((id, listed))) else {
            if current.is_none() {
                self.target = history.devices.keys().next().copied().map(Target::Device);
                self.chosen = false;
            }
            return;
        };
        // Another process must be a quarter larger to take the selection, or it would jump between ranks of one size.
        let clearly_better = current.map(priority).is_none_or(|(class, size)| {
            let offer = priority((id, best));
            offer > (class, size + Bytes(size.0 / 4)) || offer.0.2 >= class.2 && offer.0.3 >= class.3 && successor(best)
        });
        let (id, listed) = current.filter(|_| !clearly_better).unwrap_or((id, best));
        let is_on = |device, it: &ProcessHistory| {
            let now = it.tracks.get(&Memory::Gpu(device)).and_then(|track| track.timeline.last());
            it.exit.is_none() && self.admits(it) && now.is_some_and(|sample| sample.bands.total() > Bytes::ZERO)
        };
        let is_shared = |&device: &u32| {
            is_on(device, listed) && history.processes.values().filter(|it| is_on(device, it)).count() > 1
        };
        let device = main_gpu(listed).filter(|_| !is_run && !self.attention.has_alarm(id)).filter(is_shared);
        self.gpu = self.gpu.filter(|_| self.favourite == Some(id));
        (self.target, self.favourite) = (Some(device.map_or(Target::Process(id), Target::Device)), Some(id));
    }
}
