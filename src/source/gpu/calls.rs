//! The calls that nvml-wrapper makes in their newest form only, or twice where once will do.

use nvml_wrapper::{
    Device,
    error::{NvmlError, nvml_sym, nvml_try},
};
use nvml_wrapper_sys::bindings::nvmlMemory_t;

use super::Quirks;
use crate::model::{event::GpuProcess, units::Bytes};

/// The largest process record of any driver, in 8-byte words. All begin with the PID and then the bytes.
const WIDEST_RECORD: usize = 4;
const MOST_PROCESSES: usize = 1 << 20;
const NOT_AVAILABLE: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Figures {
    pub total: Bytes,
    pub used: Bytes,
    /// Drivers before 510 count it as used.
    pub reserved: Option<Bytes>,
}

impl Figures {
    pub(super) fn join(self, other: Self) -> Self {
        let reserved = self.reserved.zip(other.reserved).map(|(a, b)| a + b);
        Self { total: self.total + other.total, used: self.used + other.used, reserved }
    }
}

pub fn figures(device: &Device) -> Result<Figures, NvmlError> {
    match device.memory_info() {
        Ok(info) => {
            Ok(Figures { total: Bytes(info.total), used: Bytes(info.used), reserved: Some(Bytes(info.reserved)) })
        }
        Err(NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound) => {
            let call = nvml_sym(device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
            let mut info = nvmlMemory_t { total: 0, free: 0, used: 0 };
            // SAFETY: the handle came from this library, which is still loaded, and `info` is the type that it fills.
            nvml_try(unsafe { call(device.handle(), &raw mut info) })?;
            Ok(Figures { total: Bytes(info.total), used: Bytes(info.used), reserved: None })
        }
        Err(error) => Err(error),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum List {
    Compute,
    Graphics,
    Mps,
}

impl List {
    pub const ALL: [Self; 3] = [Self::Compute, Self::Graphics, Self::Mps];
}

pub fn processes(device: &Device, list: List, quirks: Quirks) -> Result<Vec<GpuProcess>, NvmlError> {
    let lib = device.nvml().lib();
    let (v3, v2, v1) = match list {
        List::Compute => (
            &lib.nvmlDeviceGetComputeRunningProcesses_v3,
            &lib.nvmlDeviceGetComputeRunningProcesses_v2,
            &lib.nvmlDeviceGetComputeRunningProcesses,
        ),
        List::Graphics => (
            &lib.nvmlDeviceGetGraphicsRunningProcesses_v3,
            &lib.nvmlDeviceGetGraphicsRunningProcesses_v2,
            &lib.nvmlDeviceGetGraphicsRunningProcesses,
        ),
        List::Mps => (
            &lib.nvmlDeviceGetMPSComputeRunningProcesses_v3,
            &lib.nvmlDeviceGetMPSComputeRunningProcesses_v2,
            &lib.nvmlDeviceGetMPSComputeRunningProcesses,
        ),
    };
    let mut room = 64;
    for _ in 0..8 {
        let mut words = vec![0_u64; room * WIDEST_RECORD];
        let (buffer, mut count) = (words.as_mut_ptr(), room as u32);
        // SAFETY: the handle came from this library, and the buffer holds `count` records of any version.
        let (status, width) = unsafe {
            let handle = device.handle();
            match (v3, v2, v1) {
                (Ok(call), ..) => {
                    (call(handle, &raw mut count, buffer.cast()), if quirks.wide_records { 4 } else { 3 })
                }
                (_, Ok(call), _) => (call(handle, &raw mut count, buffer.cast()), 3),
                (.., Ok(call)) => (call(handle, &raw mut count, buffer.cast()), 2),
                _ => return Err(NvmlError::FunctionNotFound),
            }
        };
        match nvml_try(status) {
            Ok(()) => {
                let gpu_process = |record: &[u64]| {
                    let absent = record[1] == NOT_AVAILABLE || (record[1] == 0 && quirks.false_zeros);
                    GpuProcess { pid: record[0] as u32, bytes: (!absent).then_some(Bytes(record[1])) }
                };
                return Ok(words.chunks_exact(width).take(room.min(count as usize)).map(gpu_process).collect());
            }
            // It can grow again before the next call.
            Err(NvmlError::InsufficientSize(_)) => room = (2 * room.max(count as usize)).min(MOST_PROCESSES),
            Err(error) => return Err(error),
        }
    }
    Err(NvmlError::InsufficientSize(None))
}
