//! Which device or process is selected, and which are listed.

use crate::{
    history::{History, ProcessHistory},
    model::{
        record::{Memory, ProcessId},
        units::{Bytes, Time},
    },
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
}

impl Selection {
    pub fn choose(&mut self, target: Target) {
        (self.target, self.chosen, self.gpu) = (Some(target), true, None);
    }

    pub fn process(&self) -> Option<ProcessId> {
        match self.target? {
            Target::Process(id) => Some(id),
            Target::Device(_) => None,
        }
    }

    pub fn admits(&self, listed: &ProcessHistory) -> bool {
        if self.filter.is_empty() {
            return true;
        }
        let (process, wanted) = (&listed.process, self.filter.to_lowercase());
        let optional = [&process.notebook, &process.container, &process.slurm_job].into_iter().flatten();
        let pid = process.pid.to_string();
        let mut texts = [&process.user, &process.command].into_iter().chain(optional);
        pid.contains(&wanted) || texts.any(|text| text.to_lowercase().contains(&wanted))
    }

    /// Until the user chooses, the selection is their own largest process. `own` is our UID and PID.
    pub fn settle(&mut self, history: &History, own: Option<(u32, u32)>) {
        let current = self.process().and_then(|id| history.processes.get(&id)).filter(|process| self.admits(process));
        if self.chosen && (current.is_some() || matches!(self.target, Some(Target::Device(_)))) {
            return;
        }
        let priority = |listed: &ProcessHistory| {
            let (gpu, process) = (listed.gpu_peak(), &listed.process);
            let host = listed.tracks.get(&Memory::Host).map(|track| track.now().peak.bands.total());
            let class = (
                own.is_none_or(|(_, pid)| process.pid != pid),
                gpu > Bytes::ZERO,
                process.traced || own.is_some_and(|(uid, _)| process.uid == Some(uid)),
            );
            (class, if gpu > Bytes::ZERO { gpu } else { host.unwrap_or_default() })
        };
        // A process that has died stays selected until one starts on a GPU after it, as a rerun of the job does.
        let successor = |listed: &ProcessHistory| {
            let died = current.and_then(|process| process.exit).filter(|_| own.is_some());
            let began = listed.gpus().filter_map(|(_, track)| track.timeline.start()).min().unwrap_or(Time::ZERO);
            listed.exit.is_none() && died.is_some_and(|(died, _)| began > died)
        };
        let candidates =
            history.processes.iter().rev().filter(|(_, listed)| {
                self.admits(listed) && (own.is_none() || current.is_none() || listed.exit.is_none())
            });
        let Some((&id, best)) = candidates.max_by_key(|(_, listed)| priority(listed)) else {
            if current.is_none() {
                self.target = history.devices.keys().next().copied().map(Target::Device);
                self.chosen = false;
            }
            return;
        };
        // Another process must be a quarter larger to take the selection, or it would jump between ranks of one size.
        let clearly_better = current.map(priority).is_none_or(|(class, size)| {
            priority(best) > (class, size + Bytes(size.0 / 4)) || priority(best).0 >= class && successor(best)
        });
        if clearly_better {
            (self.target, self.gpu) = (Some(Target::Process(id)), None);
        }
    }
}
