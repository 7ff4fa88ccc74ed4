//! The table of pools: all that vramscope knows about each framework's allocator, in one row each.

use super::{event::Action, record::Allocator};

pub struct PoolRow {
    pub allocator: Allocator,
    /// As the user knows it.
    pub name: &'static str,
    /// The owners of its free bytes, and of bytes in use that no known block accounts for.
    pub free_owner: &'static str,
    pub used_owner: &'static str,
    /// Tells its calls to the driver from everyone else's.
    pub libraries: Libraries,
    pub usage: Usage,
    /// What returns its free bytes, as the subject of "… returns it".
    pub release: &'static str,
    /// How `vramscope release` makes that call, if there is one that gives memory back while the job runs.
    pub release_action: Option<Action>,
    /// For a pool that can take most of the GPU up front: how to stop that.
    pub preallocation_remedy: Option<&'static str>,
    /// A setting that keeps its segments from fragmenting.
    pub fragmentation_setting: Option<&'static str>,
}

pub enum Libraries {
    /// The object that calls the CUDA runtime starts with `caller`, and some object on the stack with `above`.
    /// The objects that hold the framework's own kernels start with `kernels`.
    Named { caller: &'static str, above: &'static str, kernels: &'static str },
    /// Whoever calls the driver's stream-ordered allocator.
    Any,
}

/// How the bytes in use are known.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Usage {
    /// Each block is reported as it is taken and freed.
    Blocks,
    /// The agent reads the pool's counters, and reports them under `key`.
    Counters { key: &'static str, growth: Growth },
}

/// What a new segment is taken to be until the counters are read again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Growth {
    /// In use: the pool grows only for the array at hand.
    OnDemand,
    /// Free: the pool grows far ahead of need, and if refused asks for less and less until it is granted.
    AheadOfNeed,
}

/// In the order of `Allocator`'s variants.
pub const POOLS: [PoolRow; 4] = [
    PoolRow {
        allocator: Allocator::PyTorch,
        name: "PyTorch",
        free_owner: "PyTorch pool",
        used_owner: "PyTorch, blocks not seen",
        libraries: Libraries::Named { caller: "libc10_cuda", above: "", kernels: "libtorch" },
        usage: Usage::Blocks,
        release: "torch.cuda.empty_cache()",
        release_action: Some(Action::EmptyPyTorch),
        preallocation_remedy: None,
        fragmentation_setting: Some("PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"),
    },
    PoolRow {
        allocator: Allocator::CuPy,
        name: "CuPy",
        free_owner: "CuPy pool",
        used_owner: "CuPy arrays",
        // CuPy's modules go by their package, since their own file names say nothing.
        libraries: Libraries::Named { caller: "cupy", above: "cupy/cuda/memory.", kernels: "cupy" },
        usage: Usage::Counters { key: "cupy", growth: Growth::OnDemand },
        release: "cupy.get_default_memory_pool().free_all_blocks()",
        release_action: Some(Action::EmptyCuPy),
        preallocation_remedy: None,
        fragmentation_setting: None,
    },
    PoolRow {
        allocator: Allocator::Jax,
        name: "JAX",
        free_owner: "JAX pool",
        used_owner: "JAX arrays",
        libraries: Libraries::Named { caller: "xla_cuda_plugin", above: "", kernels: "xla_" },
        usage: Usage::Counters { key: "jax", growth: Growth::AheadOfNeed },
        release: "Starting with XLA_PYTHON_CLIENT_ALLOCATOR=platform",
        release_action: None,
        preallocation_remedy: Some(
            "Start with XLA_PYTHON_CLIENT_PREALLOCATE=false, or a lower XLA_PYTHON_CLIENT_MEM_FRACTION.",
        ),
        fragmentation_setting: None,
    },
    PoolRow {
        allocator: Allocator::Driver,
        name: "cudaMallocAsync",
        free_owner: "cudaMallocAsync pool",
        used_owner: "cudaMallocAsync",
        libraries: Libraries::Any,
        usage: Usage::Blocks,
        release: "cudaMemPoolTrimTo(pool, 0), or torch.cuda.empty_cache(),",
        release_action: Some(Action::TrimDriverPools),
        preallocation_remedy: None,
        fragmentation_setting: None,
    },
];

impl PoolRow {
    pub const fn can_release(&self) -> bool {
        self.release_action.is_some()
    }
}

impl Allocator {
    pub const fn row(self) -> &'static PoolRow {
        &POOLS[self as usize]
    }

    pub const fn name(self) -> &'static str {
        self.row().name
    }

    /// The pool whose counters the agent reports under this key.
    pub fn with_key(wanted: &str) -> Option<Self> {
        let has_key = |row: &&PoolRow| matches!(row.usage, Usage::Counters { key, .. } if key == wanted);
        POOLS.iter().find(has_key).map(|row| row.allocator)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_allocator_finds_its_own_row() {
        assert!(POOLS.iter().all(|row| row.allocator.row().name == row.name));
    }
}
