//! What is known of parking by both the command that does it and the stages that show or advise it.

use serde::{Deserialize, Serialize};

use super::units::Bytes;

/// The first driver that has the checkpoint calls.
pub const FIRST_DRIVER: [u32; 2] = [570, 0];
/// NVIDIA's cuda-checkpoint lists Arm from this one. Earlier ones have the calls, but are not known to work there.
pub const FIRST_DRIVER_ON_ARM: [u32; 2] = [595, 0];
/// An earlier driver can checkpoint a process whose container has only some of the machine's GPUs, and then fail to
/// restore it.
pub const FIRST_DRIVER_FOR_PARTIAL_CONTAINERS: [u32; 2] = [575, 57];
/// What must stay free where the memory is going.
pub const MARGIN: Bytes = Bytes::mib(512);

/// What to tell the user of a process whose restore has failed in a way that the driver may not recover from.
pub const MAY_BE_LOST: &str = "Free GPU memory and resume it once more. If that gives error 304, the driver cannot \
    restore it, and the job must be restarted to use the GPU";

/// The host memory that parking a process with this much GPU memory calls for.
pub fn host_room_needed(held: Bytes) -> Bytes {
    held + Bytes(held.0 / 10) + MARGIN
}

/// What a parked process held. The driver neither lists such a process nor says that, so `park` writes it down.
#[derive(Default, Serialize, Deserialize)]
pub struct ParkingNote {
    pub shares: Vec<GpuShare>,
    /// The driver's error from the last restore, if it is one that can leave the process parked for good.
    #[serde(default)]
    pub restore_error: Option<u32>,
}

/// A process's part of one GPU.
#[derive(Serialize, Deserialize)]
pub struct GpuShare {
    pub uuid: String,
    pub bytes: Bytes,
    /// What was free beside it.
    pub free: Bytes,
}

pub fn total(shares: &[GpuShare]) -> Bytes {
    shares.iter().map(|share| share.bytes).sum()
}
