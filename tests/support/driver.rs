//! What the stand-in NVML (`tests/doubles/nvml.c`) is told to say.

use std::fmt::Write;

use super::{GIB, MIB};

/// NVML's status codes.
pub mod status {
    pub const NOT_SUPPORTED: u32 = 3;
    pub const NO_PERMISSION: u32 = 4;
    pub const DRIVER_NOT_LOADED: u32 = 9;
    pub const GPU_IS_LOST: u32 = 15;
    pub const VERSION_MISMATCH: u32 = 18;
}

/// A process's figure, where the driver has none.
pub const NOT_AVAILABLE: u64 = u64::MAX;

#[derive(Clone, Debug)]
pub struct Holder {
    /// `compute`, `graphics` or `mps`.
    pub list: &'static str,
    pub pid: u32,
    pub bytes: u64,
    pub mig_slot: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct Gpu {
    pub name: String,
    /// With MIG, of each instance.
    pub total: u64,
    pub reserved: u64,
    /// Used, beyond what `holders` and the stand-in libcuda's processes hold.
    pub unlisted: u64,
    pub busy: u32,
    /// 3 is exclusive to one process.
    pub compute_mode: u32,
    /// The status of every call, of the memory calls, and of the process lists; 0 is success.
    pub error: u32,
    pub memory_error: u32,
    pub list_error: u32,
    /// Calls do not return while this is set.
    pub hangs: bool,
    /// How many times in a row a list turns out longer than the room for it.
    pub outgrows: u32,
    /// A bit for each MIG slot in use. If any is, the whole device refuses to give its memory or its processes.
    pub mig_slots: u32,
    /// Listed whether or not they exist.
    pub holders: Vec<Holder>,
}

impl Default for Gpu {
    fn default() -> Self {
        Self {
            name: "Stand-in GPU".into(),
            total: 80 * GIB,
            reserved: 512 * MIB,
            unlisted: 0,
            busy: 0,
            compute_mode: 0,
            error: 0,
            memory_error: 0,
            list_error: 0,
            hangs: false,
            outgrows: 0,
            mig_slots: 0,
            holders: Vec::new(),
        }
    }
}

impl Gpu {
    pub fn uuid(index: u32) -> String {
        format!("GPU-{index:08x}-0000-0000-0000-000000000000")
    }

    /// Adds a compute process.
    #[must_use]
    pub fn holding(self, pid: u32, bytes: u64) -> Self {
        self.listing("compute", pid, bytes)
    }

    #[must_use]
    pub fn listing(mut self, list: &'static str, pid: u32, bytes: u64) -> Self {
        self.holders.push(Holder { list, pid, bytes, mig_slot: None });
        self
    }

    pub(super) fn script(&self, index: u32) -> String {
        let mut script = format!("name {}\nuuid {}\n", self.name, Self::uuid(index));
        for (key, value) in [
            ("total", self.total),
            ("reserved", self.reserved),
            ("unlisted", self.unlisted),
            ("busy", self.busy.into()),
            ("compute_mode", self.compute_mode.into()),
            ("error", self.error.into()),
            ("memory_error", self.memory_error.into()),
            ("list_error", self.list_error.into()),
            ("hangs", self.hangs.into()),
            ("outgrows", self.outgrows.into()),
            ("mig_slots", self.mig_slots.into()),
        ] {
            writeln!(script, "{key} {value}").unwrap();
        }
        for Holder { list, pid, bytes, mig_slot } in &self.holders {
            writeln!(script, "process {list} {pid} {bytes} {}", mig_slot.map_or(-1, i64::from)).unwrap();
        }
        script
    }
}
