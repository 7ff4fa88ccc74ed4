//! What sources tell the ledger: raw readings, with nothing yet attributed.

mod inspection;
mod trace;

use serde::{Deserialize, Serialize};

pub use self::{inspection::*, trace::*};
use crate::model::{
    record::{Device, Exit, Process},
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

/// A process's resident pages by what is mapped. The parts add up to `resident.total`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Mappings {
    pub resident: Resident,
    pub pss: Option<Bytes>,
    pub high_water: Option<Bytes>,
    /// One entry for each kind and file name.
    pub parts: Vec<Mapped>,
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
    pub allocated: Bytes,
    pub reserved: Bytes,
    /// Free bytes in segments that a live block pins.
    pub fragmented: Option<Bytes>,
}
