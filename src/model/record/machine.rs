//! What was looked at: the machine, its devices and its processes.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Allocator, Engine};
use super::{Detail, Memory, Sample};
use crate::model::{
    bands::{Band, Bands},
    parking,
    task::Task,
    units::{Bytes, Time},
};

/// Where and how a recording was made.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    pub host: String,
    /// Since the Unix epoch.
    pub started: Time,
    pub interval: Time,
    /// The version of vramscope that made it.
    pub version: String,
    /// Set for `vramscope run`.
    pub job: Option<Job>,
    /// Set where the records were made from a snapshot of PyTorch's: the name of its file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    pub command: String,
    /// The first process. When the job's output is logged, it also leads a process group.
    pub pid: u32,
    /// The file that takes the job's output, where that is not the caller's terminal.
    pub log: Option<String>,
    /// Set where the run is one of many that a launcher started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<Task>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Device {
    pub index: u32,
    pub uuid: String,
    pub name: String,
    pub driver: String,
    pub total: Option<Bytes>,
    /// Why it cannot be read: lost, or forbidden.
    pub problem: Option<String>,
    /// It is split by MIG.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub partitioned: bool,
    /// It has no memory of its own, as on GB10. Its total and its use are those of the host's RAM.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub shares_host_memory: bool,
    /// The machine's processor is an Arm.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub on_arm: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[allow(clippy::struct_excessive_bools, reason = "independent facts, each a stored field")]
pub struct Process {
    pub pid: u32,
    pub parent: Option<u32>,
    pub uid: Option<u32>,
    pub user: String,
    /// Masked as [`crate::model::masking`] says, before it is stored or shared.
    pub command: String,
    /// It belongs to the job. Where there is no run, that is any process of the user's own, or one named by `-p`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub of_job: bool,
    /// The notebook that a Jupyter kernel serves.
    pub notebook: Option<String>,
    pub container: Option<String>,
    pub slurm_job: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<Pod>,
    pub rank: Option<u32>,
    /// For a rank: `Task::launch`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launch: Option<u32>,
    /// How many communicators of NCCL's it has, on all its GPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub communicators: Option<u32>,
    /// It has taken hardly any processor time since then, as far as we have seen.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_since: Option<Time>,
    /// The cgroup's memory limit, where there is one.
    pub host_limit: Option<Bytes>,
    /// The machine's RAM.
    pub host_total: Option<Bytes>,
    pub traced: bool,
    /// We may not read its memory, so its framework's counters are out of reach.
    pub unreadable: bool,
    /// A worker of a launcher (a rank, a `multiprocessing` child) whose parent is gone.
    pub orphan: bool,
    /// It runs with `CUDA_MODULE_LOADING=EAGER`.
    pub eager_loading: bool,
    /// It is in a container that has, or may have, only some of the machine's GPUs.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub may_lack_gpus: bool,
    /// `vramscope park` would refuse it: for lack of rights, or for what it shares or has allocated.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub cannot_park: bool,
    /// It is parked, and a restore has failed in a way that the driver may not recover from.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub restore_failed: bool,
    /// Devices that list it but give no figure for it.
    pub unmeasured: Vec<u32>,
    /// It stands for the one that dumped a snapshot. It has no PID, and its totals are of PyTorch's pool alone.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub in_snapshot: bool,
    /// It is of a snapshot that has no history. Its one sample says nothing of its peaks.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub peaks_unknown: bool,
    /// The variables of its environment that the table of pools names.
    pub settings: BTreeMap<String, String>,
    /// Traced: the frameworks that its agent has found loaded, by their pools.
    pub frameworks: BTreeSet<Allocator>,
    pub engine: Option<Engine>,
}

/// A pod of Kubernetes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub name: String,
    pub namespace: Option<String>,
}

impl Device {
    /// `version` is a driver's first two numbers.
    pub fn driver_is_at_least(&self, version: [u32; 2]) -> bool {
        let mut numbers = self.driver.split('.').map(|number| number.parse().unwrap_or(0));
        [(); 2].map(|()| numbers.next().unwrap_or(0)) >= version
    }

    pub fn first_driver_to_park(&self) -> [u32; 2] {
        if self.on_arm { parking::FIRST_DRIVER_ON_ARM } else { parking::FIRST_DRIVER }
    }

    /// What to call the memory that is in use, but not by any process that the driver lists.
    pub fn name_of_unlisted(&self) -> &'static str {
        if self.shares_host_memory { "host memory" } else { "unlisted" }
    }

    /// Whether a restore of this process on this device is known to be able to fail.
    pub fn may_fail_to_restore(&self, process: &Process) -> bool {
        process.may_lack_gpus && !self.driver_is_at_least(parking::FIRST_DRIVER_FOR_PARTIAL_CONTAINERS)
    }

    /// Whether nothing is known of the device or the process for which `vramscope park` would refuse.
    pub fn can_park(&self, process: &Process) -> bool {
        let is_refused = self.partitioned
            || self.shares_host_memory
            || process.cannot_park
            || process.unreadable
            || !process.unmeasured.is_empty();
        self.driver_is_at_least(self.first_driver_to_park()) && !is_refused && !self.may_fail_to_restore(process)
    }
}

impl Process {
    /// What to call it in a list.
    pub fn title(&self) -> &str {
        self.notebook.as_deref().unwrap_or(&self.command)
    }

    pub fn known_pid(&self) -> Option<u32> {
        (!self.in_snapshot).then_some(self.pid)
    }

    /// Where its figures come from, in a word.
    pub fn seen_how(&self) -> &'static str {
        match (self.in_snapshot, self.traced) {
            (true, _) => "snapshot",
            (_, true) => "traced",
            _ => "watched",
        }
    }

    /// Whether a band of this sample is empty only because what belongs in it cannot be seen. `detail` is the nearest.
    pub fn is_unknown(&self, band: Band, sample: &Sample, detail: Option<&Detail>) -> bool {
        let is_empty = |band| sample.bands.get(band) == Bytes::ZERO;
        if self.in_snapshot || !is_empty(band) || sample.bands.total() == Bytes::ZERO {
            return self.is_blind_to(band, sample.bands);
        }
        if sample.series.memory == Memory::Host {
            let is_surveyed = !is_empty(Band::Libraries) || is_empty(Band::Unattributed);
            // From outside, parameters and what malloc keeps look like the rest of the heap.
            return !is_surveyed || (!self.traced && matches!(band, Band::Model | Band::Cached));
        }
        let is_measured = !is_empty(Band::Context) && !sample.estimated.contains(Band::Context);
        let in_pool = [Band::Model, Band::Workspace, Band::Cached];
        let sees_pool = !in_pool.into_iter().all(is_empty) || detail.is_some_and(|it| !it.pools.is_empty());
        !(is_empty(Band::Unattributed) || is_measured || (sees_pool && in_pool.contains(&band)))
    }

    /// Whether a band is empty only because a snapshot cannot see what belongs in it.
    pub fn is_blind_to(&self, band: Band, bands: Bands) -> bool {
        self.in_snapshot
            && match band {
                Band::Context | Band::Libraries => true,
                Band::Model | Band::Workspace => bands.get(band) == Bytes::ZERO && bands.in_use() > Bytes::ZERO,
                Band::Cached | Band::Unattributed => false,
            }
    }
}
