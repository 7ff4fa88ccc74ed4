//! What a finding says.

use crate::model::{record::Memory, units::Bytes};

/// Why some bytes are held, and how to get them back.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub kind: Kind,
    pub level: Level,
    /// Where it spans several GPUs, the one with the most bytes.
    pub memory: Memory,
    pub bytes: Bytes,
    /// May quote names from the job: show it through `text::printable`.
    pub text: String,
    pub remedy: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Level {
    Note,
    Alarm,
}

impl Level {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Note => "note",
            Self::Alarm => "alarm",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Context,
    LibraryState,
    AllocatorCache,
    Fragmentation,
    CublasWorkspace,
    StackReservation,
    PreallocatedPool,
    StillReferenced,
    Growth,
    FailedAllocation,
    EagerLoading,
    PinnedCache,
    MallocRetained,
    MappedWeights,
    IdleContext,
    OrphanHolder,
}

impl Kind {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Context => "context",
            Self::LibraryState => "library-state",
            Self::AllocatorCache => "allocator-cache",
            Self::Fragmentation => "fragmentation",
            Self::CublasWorkspace => "cublas-workspace",
            Self::StackReservation => "stack-reservation",
            Self::PreallocatedPool => "preallocated-pool",
            Self::StillReferenced => "still-referenced",
            Self::Growth => "growth",
            Self::FailedAllocation => "failed-allocation",
            Self::EagerLoading => "eager-loading",
            Self::PinnedCache => "pinned-cache",
            Self::MallocRetained => "malloc-retained",
            Self::MappedWeights => "mapped-weights",
            Self::IdleContext => "idle-context",
            Self::OrphanHolder => "orphan-holder",
        }
    }

    pub const fn level(self) -> Level {
        match self {
            Self::Growth | Self::FailedAllocation | Self::OrphanHolder => Level::Alarm,
            _ => Level::Note,
        }
    }
}
