//! How a traced process and its collector talk: typed messages one way through a shared ring, and requests the other
//! way through the ring's control words. Standard library only, since the tracer shares it.

mod message;
pub mod parking;
mod ring;

pub use self::{
    message::{AttachStatus, HolderKind, Inventory, Message, Outcome, Request, Stage, Stop, StorageRole, Via},
    ring::{Control, RING_WORDS, Ring, Stamp, decode_all},
};

/// Names the collector's socket, in the abstract namespace.
pub const SOCKET_VARIABLE: &str = "VRAMSCOPE_COLLECTOR";
/// A ring's file is named by this and the collector's socket, so that `/proc/PID/maps` leads to a job's collector.
pub const RING_FILE_PREFIX: &str = "vramscope-ring:";
/// The longest that the caller of a mark waits for the collector to record it, in nanoseconds.
pub const MARK_WAIT: u64 = 5_000_000_000;
