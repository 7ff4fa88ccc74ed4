//! The driver's figures, through NVML. Any call here may hang, so callers make it from a thread that they can abandon.

pub mod calls;
mod quirks;

use std::collections::BTreeMap;

use nvml_wrapper::{Nvml, error::NvmlError};

use self::calls::List;
pub use self::{calls::Figures, quirks::Quirks};
use super::host::machine::HostMemory;
use crate::model::{
    event::GpuProcess,
    record::{Device, HostLoad},
    units::Bytes,
};

/// Opens every GPU. The error is a sentence on why there are none.
pub fn open() -> Result<Vec<Gpu>, String> {
    let nvml = Nvml::init().map_err(|error| why_no_driver(&error))?;
    let count = nvml.device_count().map_err(|error| why_no_driver(&error))?;
    if count == 0 {
        return Err("The NVIDIA driver finds no GPU. In a container, start it with `--gpus all`.".into());
    }
    // Never shut down: a thread may be stuck inside the library for good.
    let nvml: &'static Nvml = Box::leak(Box::new(nvml));
    let driver = nvml.sys_driver_version().unwrap_or_default();
    let quirks = Quirks::here(&driver);
    let gpu = |index| Gpu {
        nvml,
        quirks,
        device: Device { index, driver: driver.clone(), on_arm: cfg!(target_arch = "aarch64"), ..Device::default() },
        handle: None,
        instances: Vec::new(),
        quiet_lists: [false; 3],
    };
    Ok((0..count).map(gpu).collect())
}

fn why_no_driver(error: &NvmlError) -> String {
    match error {
        NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound => {
            "No NVIDIA driver: libnvidia-ml.so.1 was not found. In a container, start it with `--gpus all`.".into()
        }
        NvmlError::LibRmVersionMismatch => "The NVIDIA driver and its library do not match, as after an upgrade. \
            Reboot, or reload the nvidia kernel module."
            .into(),
        NvmlError::DriverNotLoaded => "The NVIDIA driver is not loaded. Try `sudo modprobe nvidia`.".into(),
        NvmlError::NoPermission | NvmlError::OperatingSystem => {
            "The NVIDIA driver refuses this user. Check the permissions of /dev/nvidia*.".into()
        }
        other => format!("The NVIDIA driver does not start ({other}). See `vramscope doctor`."),
    }
}

/// Why a device cannot be read at all. `None` if it works, and only lacks the figure that was asked for.
fn problem(error: &NvmlError) -> Option<String> {
    match error {
        NvmlError::GpuLost | NvmlError::ResetRequired => Some("lost: it needs a reset or a reboot".into()),
        NvmlError::NoPermission | NvmlError::OperatingSystem => Some("forbidden to this user or container".into()),
        NvmlError::NotSupported | NvmlError::FunctionNotFound | NvmlError::FailedToLoadSymbol(_) => None,
        other => Some(format!("not readable: {other}")),
    }
}

pub struct Gpu {
    nvml: &'static Nvml,
    pub quirks: Quirks,
    /// Kept current by `figures`.
    pub device: Device,
    handle: Option<nvml_wrapper::Device<'static>>,
    /// In MIG mode, the instances that we may see.
    instances: Vec<nvml_wrapper::Device<'static>>,
    /// The lists that were empty when last asked for, in the order of `List::ALL`.
    quiet_lists: [bool; 3],
}

impl Gpu {
    pub fn is_partitioned(&self) -> bool {
        !self.instances.is_empty()
    }

    /// The cheap reading. `None` where the driver gives none; `device.problem` then says if that is a fault.
    pub fn figures(&mut self) -> Option<Figures> {
        let reading = self.connect().and_then(|()| self.whole_or_parts(calls::figures));
        self.device.problem = reading.as_ref().err().and_then(problem);
        if self.device.problem.is_some() {
            // A reset, or a change of MIG layout, gives new handles.
            self.handle = None;
        }
        self.device.shares_host_memory = matches!(reading, Err(NvmlError::NotSupported)) && !self.is_partitioned();
        let figures = if self.device.shares_host_memory {
            figures_of_host()
        } else {
            reading.ok()?.into_iter().reduce(Figures::join)
        };
        let figures = figures.filter(|figures| figures.total > Bytes::ZERO)?;
        self.device.total = Some(figures.total);
        Some(figures)
    }

    pub fn busy(&self) -> Option<u8> {
        Some(self.handle.as_ref()?.utilization_rates().ok()?.gpu.min(100) as u8)
    }

    /// Every process on the device, each once. Unless `thorough`, the rarer lists are skipped while they are empty.
    pub fn gpu_processes(&mut self, thorough: bool) -> Result<Vec<GpuProcess>, NvmlError> {
        let mut found = BTreeMap::<u32, Option<Bytes>>::new();
        for (slot, list) in List::ALL.into_iter().enumerate() {
            if list != List::Compute && !thorough && self.quiet_lists[slot] {
                continue;
            }
            let parts = match self.whole_or_parts(|device| calls::processes(device, list, self.quirks)) {
                Ok(parts) => parts,
                // Leaving out a list that had processes would say that they hold nothing.
                Err(error) if list == List::Compute || (!self.quiet_lists[slot] && is_passing(&error)) => {
                    return Err(error);
                }
                Err(_) => Vec::new(),
            };
            // A PID's entries in one list are separate contexts or instances; in two lists, they are the same bytes.
            let mut listed = BTreeMap::<u32, Option<Bytes>>::new();
            for GpuProcess { pid, bytes } in parts.into_iter().flatten() {
                let sum = listed.entry(pid).or_default();
                *sum = [*sum, bytes].into_iter().flatten().reduce(|a, b| a + b);
            }
            self.quiet_lists[slot] = listed.is_empty();
            for (pid, bytes) in listed {
                let most = found.entry(pid).or_default();
                *most = bytes.max(*most);
            }
        }
        Ok(found.into_iter().map(|(pid, bytes)| GpuProcess { pid, bytes }).collect())
    }

    fn connect(&mut self) -> Result<(), NvmlError> {
        if self.handle.is_some() {
            return Ok(());
        }
        let handle = self.nvml.device_by_index(self.device.index)?;
        if let Ok(name) = handle.name() {
            self.device.name = name;
        }
        if let Ok(uuid) = handle.uuid() {
            self.device.uuid = uuid;
        }
        let partitioned = handle.mig_mode().is_ok_and(|mode| mode.current == 1);
        // The count is of slots, some of which are empty.
        let slots = if partitioned { handle.mig_device_count().unwrap_or(0) } else { 0 };
        self.instances = (0..slots).filter_map(|slot| handle.mig_device_by_index(slot).ok()).collect();
        self.device.partitioned = self.is_partitioned();
        self.handle = Some(handle);
        Ok(())
    }

    /// A partitioned GPU answers as a whole only to the privileged; others must ask each instance.
    fn whole_or_parts<T>(
        &self,
        ask: impl Fn(&nvml_wrapper::Device) -> Result<T, NvmlError>,
    ) -> Result<Vec<T>, NvmlError> {
        match ask(self.handle.as_ref().ok_or(NvmlError::Uninitialized)?) {
            Err(_) if self.is_partitioned() => self.instances.iter().map(ask).collect(),
            whole => whole.map(|whole| vec![whole]),
        }
    }
}

fn figures_of_host() -> Option<Figures> {
    // The host's use never stands still, and each move has the processes listed again.
    const STEP: u64 = 16 << 20;
    let HostLoad { total, used, .. } = HostMemory::default().read_if_moved()?;
    Some(Figures { total, used: Bytes(used.0.next_multiple_of(STEP)).min(total), reserved: None })
}

fn is_passing(error: &NvmlError) -> bool {
    matches!(error, NvmlError::InsufficientSize(_) | NvmlError::Timeout | NvmlError::GpuLost)
}
