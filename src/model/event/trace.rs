//! What the tracer and its agent see inside a job.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{HeapChange, Inspection};
pub use crate::model::record::Refuser;
use crate::model::{
    record::{Allocator, Engine, Keeper, Place, Shape},
    units::{Bytes, Time},
};

/// Names a `Trace::Stack`. Zero is no stack.
pub type StackId = u64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Trace {
    /// A new program runs under this PID, with the tracer in it.
    Attached,
    /// A new program runs under this PID, without it.
    Detached,
    /// Frames of Python or of native code, innermost first.
    Stack {
        id: StackId,
        frames: Vec<Place>,
    },
    Driver(Driver),
    Found(Found),
    /// An allocation, made or found, that the driver has in the host's RAM.
    InHost(Box<Trace>),
    /// The UUID of the device that CUDA calls by this number.
    Ordinal {
        ordinal: u32,
        uuid: String,
    },
    /// A successful call of the driver's allocation functions.
    Buffer {
        via: Via,
        address: u64,
        size: Bytes,
        ordinal: u32,
        stack: StackId,
        callers: Arc<Callers>,
    },
    Release {
        address: u64,
    },
    Map {
        address: u64,
        size: Bytes,
        handle: u64,
    },
    Unmap {
        address: u64,
        size: Bytes,
    },
    /// A copy to the device. It has a `source` where that may be on a device too.
    Upload {
        address: u64,
        size: Bytes,
        source: Option<u64>,
        /// The caller waited for it: it was on no stream.
        #[serde(default)]
        waits: bool,
        #[serde(default)]
        stack: StackId,
    },
    Refused {
        size: Bytes,
        ordinal: u32,
        stack: StackId,
        by_pytorch: bool,
        #[serde(default)]
        backward: bool,
        #[serde(default)]
        within: Within,
        #[serde(default)]
        operation: Operation,
    },
    /// A pool other than PyTorch's, or an engine, has refused a request by itself.
    PoolOutOfMemory {
        by: Refuser,
        size: Bytes,
        ordinal: u32,
        stack: StackId,
    },
    /// The job is giving the GPU work.
    Working,
    /// PyTorch gave out a block of its pool. `allocated` is its own total.
    Take {
        address: u64,
        size: Bytes,
        allocated: Bytes,
        ordinal: u32,
        stack: StackId,
        backward: bool,
        #[serde(default)]
        within: Within,
    },
    /// Modules that were running, the outermost first: the address of each, and its class.
    Modules {
        id: u64,
        chain: Vec<(u64, String)>,
    },
    Called(ModuleCall),
    /// The outermost module has returned.
    Returned,
    Give {
        address: u64,
        allocated: Bytes,
        ordinal: u32,
    },
    /// The block at this address was lent to cuBLAS.
    Workspace {
        address: u64,
    },
    /// PyTorch keeps the block at this address for a purpose of its own.
    Kept {
        address: u64,
        purpose: Purpose,
    },
    /// The heap moved by this much inside the driver: while it started, or else while it loaded kernels.
    HostCost {
        start_up: bool,
        change: i64,
        #[serde(default)]
        lasted: Time,
        /// What the calling line keeps: the move of the whole resident set, less what other lines took meanwhile.
        #[serde(default)]
        own: i64,
        #[serde(default)]
        stack: StackId,
    },
    Heap(Box<HeapChange>),
    /// What `malloc`'s arenas would keep after a trim.
    Malloc {
        kept: Bytes,
        /// The anonymous part of the resident set at that moment.
        anonymous: Option<Bytes>,
    },
    /// The block at this address was shared with another process.
    Sent {
        address: u64,
    },
    /// The job called `gc.collect()`, or emptied a cache.
    TriedToFree,
    /// The main thread has run since the last inspection, so names may have changed though no memory has.
    RanOn,
    /// The job is paused for an inspection.
    InspectionBegin,
    Inspection(Box<Inspection>),
    /// The answer to one action of `vramscope release`.
    Released(super::Action, super::Released),
    Agent(Agent),
    Mark(String),
    /// The ring was full. `vital` messages are the driver's; the others are pool blocks and their stacks.
    Dropped {
        plentiful: u64,
        vital: u64,
    },
}

impl Trace {
    pub fn in_host_if(self, in_host: bool) -> Self {
        if in_host { Self::InHost(Box::new(self)) } else { self }
    }

    /// What it comes to on a machine. The driver counts its part of the host's RAM as GPU memory if the GPU has no other.
    pub fn placed(self, shares_host_memory: bool) -> Option<Self> {
        let Self::InHost(mut inner) = self else { return Some(self) };
        match &mut *inner {
            Self::Driver(Driver::Allocate { pinned, .. }) if shares_host_memory => *pinned = false,
            Self::Driver(Driver::Allocate { pinned: false, .. }) => return Some(Self::Driver(Driver::Leave)),
            Self::Found(_) if !shares_host_memory => return None,
            _ => {}
        }
        Some(*inner)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// cuDNN is trying several algorithms in it.
    AlgorithmSearch,
    /// A weight, in the lower precision.
    AutocastCopy,
}

/// The start of a call of an outermost module.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModuleCall {
    /// The address of the Python object.
    pub module: u64,
    pub in_eval_mode: bool,
    pub no_grad: bool,
    /// It has no parameters and no children, like most losses, metrics and transforms.
    pub is_bare: bool,
    /// Of the largest tensor among its arguments.
    pub input: Option<Shape>,
}

/// Where in a network a block was asked for. Each is zero where there is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Within {
    /// Names a `Trace::Modules`.
    pub modules: u64,
    /// The autograd node that is running, in a backward pass outside modules; or else the latest that was made.
    /// One thread's nodes share their top 16 bits, and the rest rises.
    pub node: u64,
}

/// What PyTorch was doing when its pool refused it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Operation {
    /// As in `linear`.
    pub name: Option<String>,
    /// It wanted scratch space for one of several algorithms, and goes on to another.
    pub can_do_without: bool,
}

/// What a process had before it was attached to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Found {
    Begin,
    /// As `Driver::Allocate`, which may have told of it already.
    Allocation {
        root: u32,
        parent: u32,
        handle: u32,
        size: Bytes,
    },
    /// Device addresses that were mapped a moment ago.
    Mapping {
        address: u64,
        size: Bytes,
        ordinal: u32,
    },
    /// Of PyTorch's pool. `mapped` ones are expandable.
    Segments {
        ordinal: u32,
        mapped: bool,
        segments: Vec<(u64, Bytes)>,
    },
    /// A pool that does not list its segments.
    Pool {
        allocator: Allocator,
        ordinal: u32,
        size: Bytes,
        used: Bytes,
    },
    /// The agent has said all that it can, or there is none.
    Answered,
}

/// The driver's own bookkeeping, from its `ioctl` calls. A handle is unique under its root.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Driver {
    /// A call that may change the total is under way on this thread, until the thread's next `Driver` event.
    Enter,
    Leave,
    Allocate {
        root: u32,
        parent: u32,
        handle: u32,
        size: Bytes,
        pinned: bool,
        stack: StackId,
        callers: Arc<Callers>,
    },
    /// Frees the handle's children too.
    Free {
        root: u32,
        handle: u32,
    },
    DeviceHandle {
        root: u32,
        handle: u32,
        instance: u32,
    },
    GpuUuid {
        instance: u32,
        uuid: String,
    },
    UnknownLayout {
        request: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Via {
    /// `cuMemAlloc`.
    Plain,
    /// `cuMemAllocAsync`.
    Pooled,
    /// `cuMemCreate`: the address is a handle, to be mapped.
    Handle,
}

/// Who was on the native stack.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Callers {
    /// The outermost function of the driver, if it has a name.
    pub entry: String,
    /// The file names of the objects outside the driver, innermost first. The program's own is empty.
    pub objects: Vec<String>,
    /// The outermost function of a CUDA library, if it has a name: `cublasCreate_v2`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub call: String,
    /// The line that called it, if that is in native code that has its lines and is not installed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub place: Option<Place>,
    /// With a number that is the same for the same stack.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub called_for: Option<(CalledFor, u64)>,
}

impl Callers {
    pub fn is_for(&self, wanted: CalledFor) -> bool {
        self.called_for.is_some_and(|(purpose, _)| purpose == wanted)
    }
}

/// What the program called a library for, where the library's name does not say enough. The first three are TensorRT's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CalledFor {
    Build,
    Engine,
    ExecutionContext,
    /// A tensor of PyTorch's that is outside its pool.
    SymmetricMemory,
}

/// What the agent sees of TensorRT's Python bindings, on the thread that calls them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum TensorRt {
    /// A call begins that makes an object, which the agent knows by this number.
    Call(CalledFor, u64),
    Return,
    /// An execution context was given the block at this address to work in.
    Given(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Parameters,
    Buffers,
    Gradients,
    OptimizerState,
    KvCache,
    /// A whole copy of a sharded parameter.
    Gathered,
    /// These two are TensorRT's. Their buffers have had their owner since they were made.
    Engine,
    ExecutionContext,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Agent {
    /// The blocks that hold these addresses have this role. Gradients are listed only as an optimizer is about to step.
    Role {
        role: Role,
        addresses: Vec<u64>,
    },
    /// An optimizer is about to step, and there was no time to list its gradients.
    Step,
    /// An optimizer has stepped.
    Stepped,
    /// The most that the job lets PyTorch's pool take.
    Cap {
        ordinal: u32,
        bytes: Option<Bytes>,
    },
    /// The size of PyTorch's pool of page-locked memory, where its count of the bytes in use cannot be believed.
    PinnedPool(Bytes),
    Pool {
        allocator: Allocator,
        ordinal: u32,
        size: Bytes,
        used: Bytes,
    },
    /// PyTorch has no counters for its page-locked memory.
    PinnedUncounted {
        can_be_emptied: bool,
    },
    /// The free part of a framework's pool of page-locked memory.
    PinnedFree(Allocator, Bytes),
    /// The segments of PyTorch's private pools that something keeps alive.
    PrivatePools(Vec<(Keeper, u64, Bytes)>),
    /// Buffers that the job has freed, and that wait in a framework's queue.
    Queued(Allocator, Vec<u64>),
    /// The most that a pool has had in use, by its own count.
    PoolPeak {
        allocator: Allocator,
        ordinal: u32,
        used: Bytes,
    },
    /// The job has loaded the framework of this pool.
    Loaded(Allocator),
    /// A variable of the environment that a pool reads.
    Setting {
        name: String,
        value: String,
    },
    Engine(Engine),
    TensorRt(TensorRt),
    /// This version of a library lacks a function that the agent hooks.
    Unhooked(String),
    /// The page-locked memory in which a sleeping engine keeps its weights.
    Offloaded(Bytes),
    /// An engine is about to free all that it holds.
    Teardown,
    /// Live blocks of PyTorch's pool, after drops.
    Blocks {
        ordinal: u32,
        blocks: Vec<(u64, Bytes)>,
    },
    BlocksEnd,
    /// The file name under which IPython compiled a cell.
    Cell {
        number: u32,
        file: String,
    },
    /// The interpreter is about to take the job's objects apart.
    Ending,
    /// A part of the agent failed with this exception.
    Trouble {
        part: String,
        error: String,
    },
    /// The interpreter's frames are laid out in a way that we do not know.
    UnknownPython {
        minor: u32,
    },
}
