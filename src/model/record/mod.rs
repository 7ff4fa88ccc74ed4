//! What the ledger says, and all that a recording holds. Screens, reports and findings read nothing else.
//!
//! These types are the stored format: a field may be added, with a default, but never renamed or
//! given a new meaning. Text in them comes from jobs: show it through `text::printable`.

mod detail;
mod machine;
mod modules;
mod references;
mod steps;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::{detail::*, machine::*, modules::*, references::*, steps::*};
use crate::model::{
    bands::{Band, BandSet, Bands},
    units::{Bytes, Time},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Record {
    /// Always first.
    Start(Origin),
    /// A device is known, or its description changed.
    Device(Device),
    Load(Load),
    HostLoad(HostLoad),
    /// The most that the job's processes have held together so far.
    HostPeak(HostSum),
    /// A process is known, or its description changed. Comes before its samples.
    Process(ProcessId, Box<Process>),
    /// Holds until the next one of its series: none is written while nothing changes.
    Sample(Sample),
    /// On change, about once a second at most; also before each mark, failure and exit.
    Detail(Box<Detail>),
    /// What a peak at `Detail::time` was made of: of the total or of the bytes in use, in the whole life or since the
    /// last mark. Comes later than that time, and comes again when a role learnt late amends it.
    Peak(Box<Detail>),
    /// Every one to five seconds while steps finish; also before each mark, failure and exit.
    Steps(Box<NewSteps>),
    Moment(Moment),
    /// A sentence on what is missing and why. One with the same `topic` replaces it; empty text withdraws it.
    Notice {
        topic: String,
        text: String,
    },
    /// Time passed. About once a second, so that a quiet recording has a length.
    Tick(Time),
    /// The recording was closed in good order.
    End(Time),
}

impl Record {
    pub fn time(&self) -> Option<Time> {
        match self {
            Self::Load(Load { time, .. })
            | Self::HostLoad(HostLoad { time, .. })
            | Self::HostPeak(HostSum { time, .. })
            | Self::Sample(Sample { time, .. })
            | Self::Moment(Moment { time, .. })
            | Self::Tick(time)
            | Self::End(time) => Some(*time),
            Self::Detail(detail) | Self::Peak(detail) => Some(detail.sample.time),
            Self::Steps(steps) => Some(steps.time),
            Self::Start(_) | Self::Device(_) | Self::Process(..) | Self::Notice { .. } => None,
        }
    }
}

/// Numbers the processes of one recording. Unlike a PID, it is never reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ProcessId(pub u32);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Memory {
    /// By NVML's index.
    Gpu(u32),
    #[default]
    Host,
}

impl Memory {
    /// `GPU 0` or `the host`.
    pub fn in_a_sentence(self) -> String {
        if self == Self::Host { "the host".into() } else { self.to_string() }
    }
}

/// `GPU 0` or `Host`.
impl fmt::Display for Memory {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Gpu(index) => out.pad(&format!("GPU {index}")),
            Self::Host => out.pad("Host"),
        }
    }
}

/// One process's use of one memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Series {
    pub process: ProcessId,
    pub memory: Memory,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub time: Time,
    pub series: Series,
    pub bands: Bands,
    pub estimated: BandSet,
}

impl Sample {
    /// `context 610 MiB, model ~2.0 GiB`
    pub fn make_up(&self) -> String {
        let held = Band::ALL.into_iter().filter(|&band| self.bands.get(band) > Bytes::ZERO);
        let about = |band| if self.estimated.contains(band) { "~" } else { "" };
        let parts: Vec<_> =
            held.map(|band| format!("{} {}{}", band.name(), about(band), self.bands.get(band))).collect();
        if parts.is_empty() { "nothing".into() } else { parts.join(", ") }
    }
}

/// A device's own figures. `None` is a figure that the driver did not give.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Load {
    pub time: Time,
    pub device: u32,
    pub used: Option<Bytes>,
    pub reserved: Option<Bytes>,
    /// Used, but by no process that the driver lists to us.
    pub unlisted: Option<Bytes>,
    /// Percent.
    pub busy: Option<u8>,
}

/// The machine's memory and swap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostLoad {
    pub time: Time,
    pub total: Bytes,
    /// What a new program could not have: the page cache that the kernel would give up is not in it.
    pub used: Bytes,
    pub swap_total: Bytes,
    pub swap_used: Bytes,
}

/// What some processes held on the host together, from `time` on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostSum {
    pub time: Time,
    pub processes: usize,
    pub pss: Bytes,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Moment {
    pub time: Time,
    /// `None` for a mark dropped from the screen.
    pub process: Option<ProcessId>,
    pub kind: MomentKind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(clippy::large_enum_variant, reason = "moments are few")]
pub enum MomentKind {
    Mark(String),
    /// Explains a step in the timeline: "context made", "cuBLAS started", "cache emptied".
    Label {
        memory: Memory,
        text: String,
    },
    Failure(Failure),
    /// The request of the process's latest failure was made again and granted.
    Retried,
    Exit(Exit),
    /// The process's latest failure again, and the owners, modules and holders then, by the roles and names learnt since.
    Amended(Box<Failure>, Box<Detail>),
}

/// An allocation that was refused.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Failure {
    pub memory: Memory,
    pub asked: Bytes,
    /// Who refused: "the driver", "PyTorch".
    pub by: String,
    /// The same, where that is a pool other than PyTorch's, or an engine.
    pub refuser: Option<Refuser>,
    /// The owner that the block would have had, if that is known.
    pub owner: String,
    pub place: Option<Place>,
    /// The frame inside a package, where `place` is only an entry point.
    pub inner: Option<Box<Place>>,
    /// The framework went on without it, and the job saw no error.
    pub handled: bool,
    /// The framework's operator, as in `linear`.
    pub operation: Option<String>,
    pub step: Option<Box<FailedStep>>,
    /// What was in use but for the passes under way, to compare with the floors of the steps before.
    pub floor: Option<Bytes>,
    /// The holders of the part of that which was allocated after the first step, the largest first.
    pub gained: Vec<Reference>,
    /// What was still alive of the blocks of the latest pass that had failed.
    pub left_by_error: Bytes,
    /// What the device had free, where only the one who refused can say: in a snapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device_free: Option<Bytes>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Exit {
    /// As a shell gives it: 128 + N for signal N. Known for the job's first process only.
    pub status: Option<i32>,
    /// Killed by the kernel's out-of-memory killer, as confirmed by the cgroup's count of its kills.
    pub oom_killed: bool,
}

/// What has refused a request without asking the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refuser {
    Pool(Allocator),
    /// An engine has no room for the least KV cache that would do.
    KvCache(Engine),
    /// An engine's share of the GPU is not free.
    Share(Engine),
}
