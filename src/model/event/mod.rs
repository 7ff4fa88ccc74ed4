//! What sources tell the ledger: raw readings, with nothing yet attributed.

mod heap;
mod inspection;
mod release;
mod trace;

use serde::{Deserialize, Serialize};

pub use self::{heap::*, inspection::*, release::*, trace::*};
use crate::model::{
    record::{Device, Exit, HostLoad, Process},
    shared_files::SharedFiles,
    units::{Bytes, Time},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// When the reading was complete.
    pub time: Time,
    pub kind: EventKind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum EventKind {
    /// A device is known, or its description changed.
    Device(Device),
    /// A device's own figures, when they change.
    Load {
        device: u32,
        used: Option<Bytes>,
        reserved: Option<Bytes>,
        busy: Option<u8>,
    },
    /// Every process that the driver lists on a device, each once, filtered or not. One that is left out holds 0.
    GpuProcesses {
        device: u32,
        began: Time,
        gpu_processes: Vec<GpuProcess>,
    },
    /// What a context costs on this device, from a probe or an earlier run.
    Baseline {
        device: u32,
        baseline: Baseline,
    },
    /// A process to show is known, or its description changed. Events about any other PID are ignored.
    Process(Box<Process>),
    /// It is gone. The PID may come again, as a new process.
    Exit {
        pid: u32,
        exit: Exit,
    },
    /// Its resident set, when that changes.
    Resident {
        pid: u32,
        resident: Resident,
    },
    Mappings {
        pid: u32,
        mappings: Box<Mappings>,
    },
    /// The PSS of related processes, all of one moment.
    Shares(Box<Shares>),
    /// The files in /dev/shm of the job whose main process this is.
    SharedFiles {
        pid: u32,
        files: Option<SharedFiles>,
    },
    /// The machine's memory, when it has moved.
    HostLoad(HostLoad),
    /// PyTorch's counters, read from outside, when they change. Empty once they can no longer be read.
    Counters {
        pid: u32,
        pools: Vec<Counters>,
    },
    /// The kernel's high-water mark of RSS, as the parent of a dead process learns it.
    HighWater {
        pid: u32,
        bytes: Bytes,
    },
    /// `vramscope park` has moved this much of its GPU memory to the host. It is 0 once the process is back.
    Parked {
        pid: u32,
        bytes: Bytes,
    },
    /// From inside a traced process.
    Trace {
        pid: u32,
        thread: u32,
        trace: Trace,
    },
    /// A mark from the screen.
    Mark(String),
    /// See `Record::Notice`.
    Notice {
        topic: String,
        text: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuProcess {
    pub pid: u32,
    pub bytes: Option<Bytes>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    pub gpu: Bytes,
    pub host: Bytes,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Resident {
    pub total: Bytes,
    /// The part that no file or shared memory backs.
    pub anonymous: Bytes,
}

impl Resident {
    /// The part that files and shared memory back.
    pub fn mapped(self) -> Bytes {
        self.total - self.anonymous
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Shares {
    pub each: Vec<Share>,
    pub basis: Basis,
    /// What the processes mapped while they were being read. As much as this may have been counted twice.
    pub overlap: Bytes,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Basis {
    /// From `smaps`.
    #[default]
    Reading,
    /// From a sample of pages.
    Estimate,
    /// An estimate that is over the job's budget. A reading follows at once.
    EstimateToCheck,
}

/// One process's part of the pages that it has in common with others. See `Detail` for the figures.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub pid: u32,
    /// The resident set that the figures belong to.
    pub resident: Resident,
    pub pss: Bytes,
    pub private: Bytes,
    pub copied: Option<Bytes>,
}

impl Share {
    pub fn pss_at(&self, now: Resident) -> Bytes {
        self.carry(self.pss, now)
    }

    pub fn private_at(&self, now: Resident) -> Bytes {
        self.carry(self.private, now)
    }

    /// Carries a figure forward to a later resident set, erring low. New anonymous pages are private, and count in
    /// full. New mapped pages may be in another process's figure already, and are left out. Lost pages are taken off.
    fn carry(&self, figure: Bytes, now: Resident) -> Bytes {
        (figure + now.anonymous - self.resident.anonymous - (self.resident.mapped() - now.mapped())).min(now.total)
    }
}

/// A process's resident pages by what is mapped. The parts add up to `resident.total`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Mappings {
    pub resident: Resident,
    pub pss: Option<Bytes>,
    /// The pages that no other process maps.
    pub private: Option<Bytes>,
    /// The anonymous pages that another process does map, as after a fork.
    pub shared_anonymous: Bytes,
    pub high_water: Option<Bytes>,
    pub aliases: Aliases,
    /// The resident pages that are also counted as GPU memory, where the two are one.
    pub in_gpu: Bytes,
    /// One entry for each kind and file name.
    pub parts: Vec<Mapped>,
}

impl Mappings {
    /// For a GPU that shares the host's memory: what is mapped from its device files is in the GPU's figure already.
    pub fn set_gpu_memory_apart(&mut self) {
        let is_device = |it: &&Mapped| it.name.strip_prefix("nvidia").is_some_and(|rest| !rest.starts_with('-'));
        self.in_gpu = self.parts.iter().filter(is_device).map(|part| part.bytes).sum();
        self.aliases.resident += self.in_gpu;
        self.aliases.mapped += self.in_gpu;
    }
}

/// The parts of files that a process has mapped more than once. Each figure leaves out the first mapping.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Aliases {
    /// Their size in the address space.
    pub mapped: Bytes,
    /// The resident pages that RSS counts again because of them.
    pub resident: Bytes,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mapped {
    pub kind: MappingKind,
    /// The file's name, for `Driver`, `Library` and `Weights`; otherwise empty.
    pub name: String,
    pub bytes: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum MappingKind {
    /// The driver's shared objects and device files.
    Driver,
    /// Any other shared object, or the program.
    Library,
    Weights,
    /// `[heap]` and the other arenas of glibc's `malloc`.
    Arena,
    /// Other private memory with no file, stacks included.
    Anonymous,
    /// `/dev/zero (deleted)`: how pinned memory shows, and shared anonymous memory too.
    Pinned,
    /// `/dev/shm`, System V segments and memfds.
    Shared,
    /// Any other file.
    File,
    /// The tracer and its ring.
    Tracer,
}

/// One device's counters in PyTorch's caching allocator.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    /// By NVML's index.
    pub device: u32,
    /// CUDA's number for it in this process, if the process has a pool there.
    #[serde(default)]
    pub ordinal: Option<u32>,
    pub allocated: Bytes,
    pub reserved: Bytes,
    /// Free bytes in segments that a live block pins.
    pub fragmented: Option<Bytes>,
}
