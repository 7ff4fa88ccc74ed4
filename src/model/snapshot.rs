//! A memory snapshot of PyTorch's: its pool at one moment, and the latest of the events that led there.

use std::collections::BTreeMap;

use super::{
    record::Place,
    units::{Bytes, Time},
};

#[derive(Debug, Default, PartialEq)]
pub struct Snapshot {
    /// By the number that the job knew each device under. Only those that have something.
    pub devices: BTreeMap<u32, DevicePool>,
    /// Frames of Python, each once.
    pub frames: Vec<Place>,
    pub stacks: Vec<Stack>,
}

#[derive(Debug, Default, PartialEq)]
pub struct DevicePool {
    pub segments: Vec<Segment>,
    /// The live ones.
    pub blocks: Vec<Block>,
    /// Oldest first.
    pub history: Vec<Entry>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stack {
    /// Indexes into `Snapshot::frames`, innermost first.
    pub frames: Vec<u32>,
    /// Its C++ frames show the autograd engine at work.
    pub backward: bool,
}

/// An index into `Snapshot::stacks`. `None` where no frame was recorded.
pub type StackIndex = Option<u32>;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Segment {
    pub address: u64,
    pub size: Bytes,
    /// For a mapped range of an expandable segment: the unit in which it is given back.
    pub page: Option<Bytes>,
    /// In the pool of a CUDA graph or a `MemPool`.
    pub private: bool,
}

impl Segment {
    /// The pages of the expandable segments that hold small blocks, and of those that hold large ones.
    pub const SMALL_PAGE: Bytes = Bytes::mib(2);
    pub const LARGE_PAGE: Bytes = Bytes::mib(20);

    pub fn end(&self) -> u64 {
        self.address.saturating_add(self.size.0)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Block {
    pub address: u64,
    pub requested: Bytes,
    /// What PyTorch rounded the request up to.
    pub size: Bytes,
    pub stack: StackIndex,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    pub action: Action,
    /// For `OutOfMemory`, the bytes that the device had free.
    pub address: u64,
    /// Of a block, as it was requested.
    pub size: Bytes,
    /// Since the Unix epoch. Zero where PyTorch records no times.
    pub time: Time,
    pub stack: StackIndex,
    pub private: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Alloc,
    /// The block stays in use until other streams are done with it.
    FreeRequested,
    Free,
    SegmentAlloc,
    SegmentFree,
    Map,
    Unmap,
    OutOfMemory,
}
