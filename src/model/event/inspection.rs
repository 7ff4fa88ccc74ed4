//! What an inspection found inside a job: sets of names, and the storages that each set keeps alive.

use serde::{Deserialize, Serialize};

use super::{Role, StackId};
use crate::model::{
    record::{CutShort, Name, Place},
    units::Bytes,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inspection {
    pub holdings: Vec<Holding>,
    /// The functions that some thread was in. Their lines are 0.
    pub running: Vec<Place>,
    pub cut_short: Option<CutShort>,
    /// The bytes of parameters that are on the host.
    pub host_parameters: Bytes,
    /// The bytes of page-locked tensors, as their pool rounds them.
    pub pinned: Bytes,
    /// The part of those that only garbage holds.
    #[serde(default)]
    pub pinned_garbage: Bytes,
    /// For arrays of pools that report no blocks: an address on the GPU, and the stack that made the array.
    #[serde(default)]
    pub origins: Vec<(u64, StackId)>,
    #[serde(default)]
    pub modules: Vec<FoundModule>,
    #[serde(default)]
    pub has_optimizer: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FoundModule {
    pub address: u64,
    /// Zero for a root.
    pub parent: u64,
    /// As its parent has it.
    pub name: String,
    pub class: String,
    /// The bytes of its own parameters that want a gradient.
    pub trained: Bytes,
    /// The addresses of its own weights, of their gradients and of their optimizer state.
    pub storages: Vec<u64>,
}

/// One set of names. The fields are those of `Reference`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(clippy::struct_excessive_bools, reason = "independent facts")]
pub struct Holding {
    pub names: Vec<Name>,
    /// Something that has no name holds the storages too.
    pub native: bool,
    pub needs_collect: bool,
    pub frozen: bool,
    pub in_forward: bool,
    pub objects: u32,
    pub storages: Vec<Storages>,
}

/// Storages that are alike in all but address and size.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Storages {
    pub role: Option<Role>,
    /// They did not allocate their memory, so it may outlive them.
    pub borrowed: bool,
    pub shape: Option<String>,
    /// The class of the outermost module that has them.
    pub module: Option<String>,
    pub ranges: Vec<(u64, Bytes)>,
}
