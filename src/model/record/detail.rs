//! What a total is made of, and the evidence that findings rest on.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{ModuleUse, References, Sample, Steps};
use crate::model::{
    bands::Band,
    shared_files::SharedFiles,
    text::file_name,
    units::{Bytes, Time},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Detail {
    pub sample: Sample,
    /// By band, then largest first. They add up to each band but `unattributed`.
    pub owners: Vec<Owner>,
    /// Largest first. GPU: live `model` and `workspace` bytes. Host: live resident bytes, estimated from
    /// samples; in older recordings, the net growth of RSS.
    pub lines: Vec<Line>,
    /// GPU, in the whole life's peak in use: PyTorch's part of `model` and `workspace`, by whole Python stack.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stacks: Vec<Frame>,
    /// Who holds `model` and `workspace`. `None` until the job has been inspected, and in a peak.
    pub references: Option<References>,
    /// GPU: `model` and `workspace` by module, each after its parent, the largest first. `None` where none is known.
    pub modules: Option<Vec<ModuleUse>>,
    /// GPU: `None` until a step has finished, and in a peak.
    pub steps: Option<Steps>,
    /// GPU: the number by which the job calls it, as in `cuda:0`. A peak does not have it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ordinal: Option<u32>,
    /// GPU: the most that the job lets its own pool take.
    pub cap: Option<Bytes>,
    pub pools: Vec<Pool>,
    /// GPU: the buffers that libraries hold outside any pool, by the line that called them. Largest first.
    pub library_calls: Vec<LibraryCall>,
    /// What libraries hold inside a framework's pool: part of the `libraries` band.
    pub cublas_workspaces: Bytes,
    pub stack_growth: Option<StackGrowth>,
    /// GPU: the line that made the context.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context_place: Option<Place>,
    /// GPU: if TensorRT has built an engine in this process.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub build: Option<Build>,
    /// The latest large release, while blocks from before it are still alive.
    pub release: Option<Release>,
    /// Host: this process's share of pages that it has in common with others, for sums over a tree.
    pub pss: Option<Bytes>,
    /// Host: when `pss` was last read or sampled. Since then it has only followed RSS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pss_time: Option<Time>,
    /// Host: `pss` and `private` were worked out from cheaper figures, not read.
    pub pss_estimated: bool,
    /// Host: the resident pages that no other process shares.
    pub private: Option<Bytes>,
    /// Host, for a forked process: the pages that it once shared with its parent, and has since copied.
    pub copied: Option<Bytes>,
    /// Host: the kernel's high-water mark of RSS.
    pub high_water: Option<Bytes>,
    /// Host: the highest RSS of Python's exit, where that only read libraries' pages. No sample has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub at_exit: Option<Bytes>,
    /// Host: the GPU memory that the process has given up, while it is parked.
    pub parked: Bytes,
    /// Host: page-locked memory that only garbage held at the last inspection.
    pub pinned_garbage: Bytes,
    /// Host, for a job's main process: the whole job's files in /dev/shm, now and when they were most.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shared_files: Option<SharedFiles>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub most_shared_files: Option<SharedFiles>,
}

impl Detail {
    /// Older recordings have no `pss_time`.
    pub fn time_of_pss(&self) -> Time {
        self.pss_time.unwrap_or(self.sample.time)
    }

    /// The part of its PSS that is in pages which others map too.
    pub fn shared_pss(&self) -> Bytes {
        self.pss.zip(self.private).map_or(Bytes::ZERO, |(pss, private)| pss - private)
    }

    /// The lines that its parts and its evidence name.
    pub fn places(&self) -> impl Iterator<Item = &Place> {
        let held = self.references.iter().flat_map(|references| &references.entries).map(|entry| &entry.place);
        let others = held
            .chain(self.pools.iter().map(|pool| &pool.fragmented_by))
            .chain(self.library_calls.iter().map(|call| &call.place))
            .chain(self.stack_growth.iter().map(|growth| &growth.place))
            .chain(self.release.iter().flat_map(|release| &release.survivors).map(|survivor| &survivor.place));
        self.lines.iter().map(|line| &line.place).chain(others.flatten())
    }

    /// The bytes of the owners that have this name.
    pub fn owned(&self, name: &str) -> Bytes {
        self.owners.iter().filter(|owner| owner.name == name).map(|owner| owner.bytes).sum()
    }

    pub fn owners_of(&self, band: Band) -> impl Iterator<Item = &Owner> {
        self.owners.iter().filter(move |owner| owner.band == band)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub band: Band,
    pub name: String,
    pub bytes: Bytes,
}

/// Owner names that findings look for.
pub mod owner {
    /// Host, `cached`.
    pub const PINNED_CACHE: &str = "pinned cache";
    /// Host, `cached`: the same, in a version of PyTorch that has no call for it.
    pub const PINNED_FOR_GOOD: &str = "pinned, kept for reuse";
    /// `model`, on a GPU or the host.
    pub const PARAMETERS: &str = "parameters";
    /// Host, `workspace`.
    pub const HEAP: &str = "heap";
    /// GPU, `model`.
    pub const GRADIENTS: &str = "gradients";
    pub const OPTIMIZER_STATE: &str = "optimizer state";
    /// Host, `workspace`.
    pub const MAPPED_FILES: &str = "mapped files";
    /// GPU, `workspace`.
    pub const FORWARD: &str = "forward";
    pub const OPTIMIZER_STEP: &str = "optimizer step";
    pub const KV_CACHE: &str = "KV cache";
    /// GPU, `workspace`: the program's own buffers, outside any framework.
    pub const SCRATCH: &str = "inputs and scratch";
    pub const GIVEN_TO_CONTEXTS: &str = "given to execution contexts";
    pub const GATHERED: &str = "FSDP's buffers";
    /// GPU, TensorRT's. An engine is in `model`, with a number and a line after this; its contexts have a count before it.
    pub const ENGINE: &str = "engine";
    pub const EXECUTION_CONTEXT: &str = "execution context";
    /// GPU: its buffers in `workspace`, and its kernels in `libraries`.
    pub const BUILDER: &str = "TensorRT's builder";
    pub const AUTOCAST_COPIES: &str = "autocast's copies of weights";
    /// GPU, `libraries`, in PyTorch's pool.
    pub const CUBLAS_WORKSPACES: &str = "cuBLAS workspaces";
    pub const ALGORITHM_SEARCH: &str = "cuDNN's search for algorithms";
    /// Host, `cached`: what `malloc_trim(0)` would return.
    pub const MALLOC_FREE: &str = "free in malloc";
    /// Host, `workspace`: the driver's copy of a parked process's GPU memory.
    pub const PARKED: &str = "parked GPU memory";
    /// Host, `model`: the start of each weight file's name, as in `weight file model.safetensors`.
    pub const WEIGHT_FILE: &str = "weight file ";
    /// Host, `libraries`: heap taken while kernels load. GPU, `libraries`: kernels of no known library.
    pub const KERNELS: &str = "loaded kernels";
    /// GPU, `model`, watched.
    pub const LONG_LIVED: &str = "long-lived: weights, KV cache or a leak";
    /// GPU, `libraries`, watched: what is left of the total.
    pub const OUTSIDE_POOL: &str = "outside the pool";
}

/// A place in source code. Native code without debugging information has its object for `file`, and line 0.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Place {
    pub file: String,
    pub line: u32,
    pub function: String,
    /// The text of a line of the user's, masked. It is empty where the file could not be read.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub source: String,
}

impl Place {
    pub fn new(file: impl Into<String>, line: u32, function: impl Into<String>) -> Self {
        Self { file: file.into(), line, function: function.into(), source: String::new() }
    }

    /// `train.py:12 | kept.append(batch)`, where the line's text is known.
    pub fn quote(&self) -> Option<String> {
        (!self.source.is_empty()).then(|| format!("{self} | {}", self.source))
    }

    /// A statement at Python's prompt, up to 3.12. Each is line 1, so its function has the names that it uses.
    pub fn is_at_prompt(&self) -> bool {
        self.file == "<stdin>" && self.function.starts_with('<') && self.function != "<module>"
    }
}

/// `train.py:12`, or `main in engine` where there is no line.
impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let file = file_name(&self.file);
        out.pad(&match self.line {
            0 if self.function.is_empty() => file.to_owned(),
            0 => format!("{} in {file}", self.function),
            line if self.is_at_prompt() => format!("{file}:{line} {}", self.function),
            line => format!("{file}:{line}"),
        })
    }
}

/// The user's line, and what it holds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Line {
    pub place: Place,
    pub bytes: Bytes,
    /// The frames inside packages that made the allocations, largest first.
    pub inner: Vec<(Place, Bytes)>,
    /// How many live blocks it has, or 0 where that is not known.
    pub count: u32,
    /// The largest of them.
    pub blocks: Vec<Block>,
    /// It only starts a package's own loop, as `trainer.train()` does, so its inner frames say more.
    pub is_entry_point: bool,
}

impl Line {
    /// The place that says most of its largest part.
    pub fn most_informative(&self) -> &Place {
        self.inner.first().filter(|_| self.is_entry_point).map_or(&self.place, |(place, _)| place)
    }
}

/// A frame with all that was taken under it. Those that it called follow it, one deeper.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Frame {
    pub depth: u32,
    pub place: Place,
    pub bytes: Bytes,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Block {
    pub bytes: Bytes,
    pub born: Time,
    pub owner: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Allocator {
    #[default]
    PyTorch,
    CuPy,
    Jax,
    /// The driver's own pool, behind `cudaMallocAsync`.
    Driver,
    OnnxRuntime,
    Numba,
}

/// What keeps one of PyTorch's private pools, which `empty_cache()` leaves alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Keeper {
    #[default]
    Graph,
    /// The graphs that `torch.compile` records.
    Compiler,
    MemPool,
}

/// An inference engine: a row of `model::engines`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Engine {
    Vllm,
    Sglang,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pool {
    pub allocator: Allocator,
    pub size: Bytes,
    /// Its part of the `cached` band.
    pub free: Bytes,
    /// What the pool's release call would return now. `None` where the evidence does not say.
    pub releasable: Option<Bytes>,
    /// Free, but in a segment that also holds a live block, so it cannot be released.
    #[serde(rename = "pinned")]
    pub fragmented: Bytes,
    /// The line whose blocks cause most of that.
    #[serde(rename = "pinned_by")]
    pub fragmented_by: Option<Place>,
    /// The part of `fragmented` in segments no larger than a page of an expandable one, which would not return it either.
    pub in_small_segments: Bytes,
    pub expandable: bool,
    /// Taken up front, in one piece.
    pub preallocated: bool,
    /// The most that it has had in use, where it counts that itself.
    pub most_used: Option<Bytes>,
    /// The parts of `free` that are in private pools. They are neither releasable nor fragmented.
    pub private: Vec<(Keeper, Bytes)>,
}

/// What one call of a library, from one line, has allocated and not freed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LibraryCall {
    /// As `Detail::owners` names it.
    pub library: String,
    /// `cublasCreate_v2`. It is empty for a function with no exported name.
    pub function: String,
    pub place: Option<Place>,
    /// As the library asked for them, before the driver's rounding.
    pub bytes: Bytes,
    /// For a function that makes a handle: how many are alive.
    pub handles: Option<u32>,
    /// The framework that made the call, if one did.
    pub by: Option<Allocator>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Build {
    /// The lines that called the builder.
    pub places: Vec<Place>,
    /// The highest total since it last allocated or freed memory.
    pub peak_since: Bytes,
}

/// How far the per-thread stack block has grown since the context was made.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StackGrowth {
    pub bytes: Bytes,
    /// The launch that made it grow last.
    pub place: Option<Place>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Release {
    pub time: Time,
    pub bytes: Bytes,
    /// All live bytes that were allocated before it.
    pub outlived: Bytes,
    /// The largest parts of `outlived`.
    pub survivors: Vec<Survivor>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Survivor {
    pub place: Option<Place>,
    pub bytes: Bytes,
    /// When the oldest of its blocks was allocated.
    pub born: Time,
    /// The Python name that reaches it, such as `history[3]`. The ledger leaves it empty, but a stored one is shown.
    pub holder: Option<String>,
}
