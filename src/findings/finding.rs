//! What a finding says.

use super::input::figure;
use crate::model::{record::Memory, units::Bytes};

/// Why some bytes are held, and how to get them back.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub kind: Kind,
    pub level: Level,
    /// Where it spans several GPUs, the one with the most bytes.
    pub memory: Memory,
    pub bytes: Bytes,
    pub estimated: bool,
    /// A person should act on it: it is an alarm, or a note that a healthy job does not have.
    pub needs_attention: bool,
    /// May quote names from the job: show it through `text::printable`.
    pub text: String,
    pub remedy: String,
}

impl Finding {
    /// Its bytes, with `~` if they are an estimate.
    pub fn figure(&self) -> String {
        figure(self.bytes, self.estimated)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Level {
    Note,
    Alarm,
}

impl Level {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Kind {
    Context,
    LibraryState,
    AllocatorCache,
    Fragmentation,
    CublasWorkspace,
    StackReservation,
    PreallocatedPool,
    PrivatePool,
    AutocastCopies,
    AlgorithmSearch,
    KvCache,
    Builder,
    StillReferenced,
    HostHolder,
    Growth,
    FailedAllocation,
    EagerLoading,
    PinnedCache,
    MallocRetained,
    MappedWeights,
    CopyOnWrite,
    SharedMemory,
    IdleContext,
    OrphanHolder,
    Imbalance,
}

impl Kind {
    /// As the JSON and the metrics spell it: `still-referenced`.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// For a row of a table.
    pub fn label(self) -> &'static str {
        if self == Self::FailedAllocation { "out of memory" } else { self.name() }
    }

    pub const fn level(self) -> Level {
        match self {
            Self::Growth | Self::FailedAllocation | Self::OrphanHolder => Level::Alarm,
            _ => Level::Note,
        }
    }
}
