//! Reads the figures that the probe takes differences of.

use std::sync::OnceLock;

use anyhow::{Context, anyhow};
use nvml_wrapper::{Device, Nvml, enum_wrappers::device::ComputeMode, error::NvmlError};
use serde::Serialize;

use crate::{
    model::{event::GpuProcess, units::Bytes},
    source::gpu::{
        Figures, Quirks,
        calls::{self, List},
    },
};

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Gpu {
    pub index: u32,
    pub uuid: String,
    pub name: String,
    pub driver: String,
}

#[derive(Clone, Copy, Debug)]
pub struct Memory {
    pub total: Bytes,
    pub used: Bytes,
    pub free: Bytes,
}

/// One process, and its device, at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    pub own: Option<Bytes>,
    pub device: Option<Bytes>,
    pub host: Option<Bytes>,
}

pub struct Meter {
    pub gpu: Gpu,
    device: Device<'static>,
}

/// Every GPU that answers.
pub fn gpus() -> anyhow::Result<Vec<Gpu>> {
    Ok(Meter::all()?.into_iter().map(|meter| meter.gpu).collect())
}

/// Never shut down: the screen's watcher may be using the same library.
fn nvml() -> anyhow::Result<&'static Nvml> {
    static NVML: OnceLock<Nvml> = OnceLock::new();
    if let Some(nvml) = NVML.get() {
        return Ok(nvml);
    }
    let nvml = Nvml::init().map_err(|error| match error {
        NvmlError::LibloadingError(_) => {
            anyhow!("no NVIDIA driver: libnvidia-ml.so.1 is not there; `vramscope doctor` says what to do")
        }
        other => anyhow!("the NVIDIA driver does not answer ({other}); `vramscope doctor` says what to do"),
    })?;
    Ok(NVML.get_or_init(|| nvml))
}

impl Meter {
    pub fn all() -> anyhow::Result<Vec<Self>> {
        Ok((0..nvml()?.device_count()?).filter_map(|index| Self::open(index).ok()).collect())
    }

    pub fn open(index: u32) -> anyhow::Result<Self> {
        let nvml = nvml()?;
        let count = nvml.device_count().context("cannot count the GPUs")?;
        anyhow::ensure!(index < count, "there is no GPU {index}: this machine has {count}, numbered from 0");
        let describe = || {
            let device = nvml.device_by_index(index)?;
            let gpu = Gpu { index, uuid: device.uuid()?, name: device.name()?, driver: nvml.sys_driver_version()? };
            Ok(Self { gpu, device })
        };
        describe().map_err(|error: NvmlError| anyhow!("cannot read GPU {index}: {error}"))
    }

    pub fn memory(&self) -> Option<Memory> {
        let Figures { total, used, reserved } = calls::figures(&self.device).ok()?;
        (total > Bytes::ZERO).then(|| Memory { total, used, free: total - used - reserved.unwrap_or_default() })
    }

    /// The compute processes on the device, where the driver lists them.
    pub fn gpu_processes(&self) -> Option<Vec<GpuProcess>> {
        calls::processes(&self.device, List::Compute, Quirks::here(&self.gpu.driver)).ok()
    }

    pub fn is_exclusive(&self) -> bool {
        self.device.compute_mode().is_ok_and(|mode| mode != ComputeMode::Default)
    }

    pub fn read(&self, pid: u32) -> Reading {
        let held = |gpu_processes: Vec<GpuProcess>| {
            gpu_processes.iter().find(|it| it.pid == pid).map_or(Some(Bytes::ZERO), |it| it.bytes)
        };
        Reading {
            own: self.gpu_processes().and_then(held),
            device: self.memory().map(|it| it.used),
            host: resident(pid),
        }
    }
}

pub fn resident(pid: u32) -> Option<Bytes> {
    let statm = procfs::process::Process::new(pid as i32).ok()?.statm().ok()?;
    Some(Bytes(statm.resident * procfs::page_size()))
}

/// How far a figure rose, where both ends are known.
pub fn rise(from: Option<Bytes>, to: Option<Bytes>) -> Option<Bytes> {
    Some(to? - from?)
}
