//! What was looked at: the machine, its devices and its processes.

use serde::{Deserialize, Serialize};

use crate::model::units::{Bytes, Time};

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
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    pub command: String,
    /// The first process. When the job's output is logged, it also leads a process group.
    pub pid: u32,
    /// The file that takes the job's output, where that is not the caller's terminal.
    pub log: Option<String>,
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
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[allow(clippy::struct_excessive_bools, reason = "independent facts, each a stored field")]
pub struct Process {
    pub pid: u32,
    pub parent: Option<u32>,
    pub uid: Option<u32>,
    pub user: String,
    pub command: String,
    /// The notebook that a Jupyter kernel serves.
    pub notebook: Option<String>,
    pub container: Option<String>,
    pub slurm_job: Option<String>,
    pub rank: Option<u32>,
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
    /// Devices that list it but give no figure for it.
    pub unmeasured: Vec<u32>,
}

impl Device {
    /// The first driver that has the checkpoint calls.
    pub const FIRST_DRIVER_TO_PARK: u32 = 570;

    pub fn can_park(&self) -> bool {
        let major = self.driver.split('.').next().and_then(|major| major.parse::<u32>().ok());
        major.is_some_and(|major| major >= Self::FIRST_DRIVER_TO_PARK)
    }
}

impl Process {
    /// What to call it in a list.
    pub fn title(&self) -> &str {
        self.notebook.as_deref().unwrap_or(&self.command)
    }
}
