//! What `vramscope release` can ask of a job, and what the job answers.

use serde::{Deserialize, Serialize};

/// One fixed call inside the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    /// Frees nothing: it answers, and reports what `malloc` could give back.
    Check,
    CollectGarbage,
    /// Frees the tensors that were sent to other processes, and that those have dropped.
    CollectShared,
    EmptyPyTorch,
    EmptyCuPy,
    TrimDriverPools,
    EmptyPinned,
    TrimHeap,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Released {
    /// Why the call was not made.
    pub refusal: Option<ReleaseRefusal>,
    /// It has a `torch.cuda.CUDAGraph`. Only `Check` and `EmptyPinned` look for one.
    pub pytorch_graph: bool,
    /// It has captured a graph at some time, or may have before it was attached to.
    pub other_graph: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReleaseRefusal {
    Capturing,
    Exiting,
    UnknownPython,
    AgentFailed,
    /// It has no thread that answers requests.
    NotListening,
    TimedOut,
}
