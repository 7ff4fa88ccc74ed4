//! The ranks of a job, each cut down to what it takes to compare them.

use std::{collections::BTreeMap, sync::Arc};

use super::{History, ProcessHistory, Scene, Usage};
use crate::model::{
    record::{Detail, Exit, Memory, ProcessId, Series, Shape},
    units::{Bytes, Time},
};

/// How the commands of GPU workers begin or end whose launcher gives them no number.
const WORKER_COMMANDS: [&str; 2] = ["--multiprocessing-fork", "VLLM::Worker"];

/// What the ranks of one job have in common: their user, and their launch or else their parent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum JobKey {
    Launch(Option<u32>, u32),
    Parent(Option<u32>, Option<u32>),
}

/// How far a process had got. Unlike a time of day, it can be compared between nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub steps: u64,
    pub marks: usize,
    pub age: Time,
}

/// What one rank has needed of one memory.
#[derive(Clone, Debug)]
pub struct Demand {
    pub memory: Memory,
    /// Its latest detail, and its peaks.
    pub usage: Usage,
    /// The largest input of its steps.
    pub input: Option<Shape>,
    /// At its peak in use.
    pub peak_came: Progress,
}

#[derive(Clone, Debug)]
pub struct Rank {
    pub id: ProcessId,
    pub pid: u32,
    /// As its launcher numbers it.
    pub number: Option<u32>,
    /// `rank 2`, or else `PID 4121`.
    pub name: String,
    /// The GPU on which it needed most, and the host.
    pub demands: [Option<Demand>; 2],
    pub progress: Progress,
    pub exit: Option<Exit>,
}

/// The median rank of a job by its peak in use: on a GPU, and on the host.
pub type Medians = [Option<Rank>; 2];

impl Demand {
    /// The peak in use, where that is known.
    pub fn bytes(&self) -> Option<Bytes> {
        Some(self.usage.peak_in_use()?.bytes())
    }

    pub fn make_up(&self) -> Option<&Detail> {
        self.usage.in_use.latest_detail.as_deref()
    }
}

impl Rank {
    pub fn of(history: &History, scene: &Scene, id: ProcessId, at: Time) -> Option<Self> {
        let life = history.processes.get(&id)?;
        let demand = |on_host| {
            let (memory, usage) = fullest(scene, id, on_host)?;
            let runs = life.tracks.get(&memory)?.steps.runs_until(at);
            Some(Demand {
                memory,
                input: runs.iter().filter_map(|run| run.input.as_ref()).max_by_key(|it| it.elements()).cloned(),
                peak_came: history.progress(id, usage.in_use.sample.time),
                usage: Usage { in_use_since_mark: super::PeakInUse::default(), ..usage.clone() },
            })
        };
        let process = &life.process;
        let name = match (process.rank, process.known_pid()) {
            (Some(rank), _) => format!("rank {rank}"),
            (None, Some(pid)) => format!("PID {pid}"),
            (None, None) => process.title().into(),
        };
        let exit = life.exit.filter(|&(time, _)| time <= at);
        Some(Self {
            id,
            pid: process.pid,
            number: process.rank,
            name,
            demands: [false, true].map(demand),
            progress: history.progress(id, exit.map_or(at, |(time, _)| time)),
            exit: exit.map(|(_, exit)| exit),
        })
    }

    pub fn demand(&self, on_host: bool) -> Option<&Demand> {
        self.demands[usize::from(on_host)].as_ref()
    }

    pub fn in_use(&self, on_host: bool) -> Option<Bytes> {
        self.demand(on_host)?.bytes()
    }
}

/// The process's use of the host, or else of the GPU on which it has had most in use.
pub fn fullest(scene: &Scene, process: ProcessId, on_host: bool) -> Option<(Memory, &Usage)> {
    let own = scene.range(Series { process, memory: Memory::Gpu(0) }..=Series { process, memory: Memory::Host });
    let used = own.filter(|(it, usage)| (it.memory == Memory::Host) == on_host && usage.peak.bands.total().0 > 0);
    let fullest = used.max_by_key(|(_, usage)| (usage.in_use.bytes(), usage.peak.bands.total()));
    fullest.map(|(series, usage)| (series.memory, usage))
}

/// The lower of the two in the middle, so that of two ranks the lighter is the measure.
pub fn median<T>(items: impl Iterator<Item = (Bytes, T)>) -> Option<T> {
    let mut items: Vec<_> = items.collect();
    items.sort_by_key(|(bytes, _)| *bytes);
    let middle = items.len().checked_sub(1)? / 2;
    Some(items.swap_remove(middle).1)
}

impl ProcessHistory {
    /// `None` for a process that is no rank, and no child of one.
    pub fn job_key(&self) -> Option<JobKey> {
        let process = &self.process;
        let is_worker = || WORKER_COMMANDS.iter().any(|it| process.command.contains(it)) && self.gpu_peak().0 > 0;
        let by_parent =
            || (process.rank.is_some() || is_worker()).then_some(JobKey::Parent(process.uid, process.parent));
        process.launch.map(|launch| JobKey::Launch(process.uid, launch)).or_else(by_parent)
    }

    /// When it was first read.
    pub fn start(&self) -> Option<Time> {
        self.tracks.values().filter_map(|track| track.timeline.start()).min()
    }

    /// For choosing the process that does a job's work.
    pub fn weight(&self) -> (Bytes, Option<Bytes>) {
        (self.gpu_peak(), self.host_peak())
    }
}

impl History {
    /// The ranks in this history of the job that `id` belongs to, in order. A rank's wrappers and data loaders inherit
    /// its number, so the largest process with each number stands for it.
    pub fn ranks_beside(&self, id: ProcessId) -> Vec<ProcessId> {
        let Some((own, key)) = self.processes.get(&id).and_then(|own| Some((own, own.job_key()?))) else {
            return Vec::new();
        };
        let (mut ranks, start) = (BTreeMap::new(), own.start().unwrap_or_default());
        for (&id, other) in self.processes.iter().filter(|(_, other)| other.job_key() == Some(key)) {
            // An earlier launch may have had the same key.
            if other.alive_at(start) && own.alive_at(other.start().unwrap_or_default()) {
                let chosen = ranks.entry(other.process.rank.ok_or(id)).or_insert((other.weight(), id));
                *chosen = (other.weight(), id).max(*chosen);
            }
        }
        ranks.into_values().map(|(_, id)| id).collect()
    }

    #[must_use]
    pub fn with_medians(self, medians: impl Iterator<Item = (ProcessId, Arc<Medians>)>) -> Self {
        Self { medians: medians.collect(), ..self }
    }

    pub fn progress(&self, id: ProcessId, time: Time) -> Progress {
        let Some(life) = self.processes.get(&id) else { return Progress::default() };
        let runs = life.gpus().filter_map(|(_, track)| track.steps.runs_until(time).last());
        Progress {
            steps: runs
                .map(|run| if run.end <= time { run.last } else { run.first.saturating_sub(1) })
                .max()
                .unwrap_or(0),
            marks: self.marks.partition_point(|mark| mark.time <= time),
            age: time - life.start().unwrap_or(time),
        }
    }
}
