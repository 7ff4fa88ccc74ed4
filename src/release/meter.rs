//! Measures a process from outside, as `nvidia-smi` and `top` would, so that what a step returned is not our own claim.

use crate::{
    model::units::Bytes,
    source::{
        gpu::{self, Gpu},
        host::resident,
    },
};

pub struct Meter {
    pid: u32,
    gpus: Vec<Gpu>,
}

impl Meter {
    pub fn new(pid: u32) -> Self {
        Self { pid, gpus: gpu::open().inspect_err(|reason| log::debug!("no NVML: {reason}")).unwrap_or_default() }
    }

    /// `None` where the driver does not list the process with a figure, as in some containers.
    pub fn read(&mut self, on_host: bool) -> Option<Bytes> {
        if on_host {
            return resident::read(self.pid).map(|resident| resident.total);
        }
        let list = |gpu: &mut Gpu| {
            // The first reading also connects to the device.
            gpu.figures();
            gpu.gpu_processes(false).inspect_err(|error| log::debug!("no list of processes: {error}")).ok()
        };
        let own = self.gpus.iter_mut().filter_map(list).flatten().filter(|listed| listed.pid == self.pid);
        own.map(|listed| listed.bytes).reduce(|sum, more| Some(sum? + more?))?
    }
}
