//! Doctor's checks of the NVIDIA driver. None makes a context.

use std::{fs, sync::mpsc, thread, time::Duration};

use nvml_wrapper::{Nvml, error::NvmlError};

use super::Check;
use crate::{
    model::{event::GpuProcess, units::Bytes},
    probe::{self, Meter, baseline},
};

const DRIVER_TIMEOUT: Duration = Duration::from_secs(15);
const GPU_VIEW: &str = "every GPU figure; host memory, recordings and `vramscope demo` still work";
/// An idle device shows less than this.
const IDLE_USE: Bytes = Bytes::gib(1);

/// Also gives the processes that the driver lists.
pub fn checks() -> (Vec<Check>, Vec<GpuProcess>) {
    let (send, receive) = mpsc::channel();
    if let Err(error) = thread::Builder::new().spawn(move || send.send(ask()).is_ok()) {
        let found = format!("no thread could be started to ask it: {error}");
        return (vec![Check::fail("driver", found, GPU_VIEW, "raise `ulimit -u`, or end some processes")], Vec::new());
    }
    receive.recv_timeout(DRIVER_TIMEOUT).unwrap_or_else(|_| {
        let fix = "look for Xid errors in `dmesg`; a hung driver needs a GPU reset or a reboot";
        (vec![Check::fail("driver", format!("no answer in {} s", DRIVER_TIMEOUT.as_secs()), GPU_VIEW, fix)], Vec::new())
    })
}

fn ask() -> (Vec<Check>, Vec<GpuProcess>) {
    let nvml = match Nvml::init() {
        Ok(nvml) => nvml,
        Err(error) => return (vec![unusable(&error), Check::skip("per-process", "needs the driver")], Vec::new()),
    };
    let (version, count) = (nvml.sys_driver_version().unwrap_or_default(), nvml.device_count().unwrap_or(0));
    let mut checks = vec![Check::ok("driver", format!("{version}; its library and kernel module match"))];
    if count == 0 {
        let fix = "give the container GPUs (`--gpus all`), or the Slurm job (`--gres=gpu:1`)";
        checks.push(Check::fail("GPU", "the driver lists none", GPU_VIEW, fix));
    }
    let mut meters = Vec::new();
    for index in 0..count {
        match Meter::open(index) {
            Ok(meter) => {
                checks.push(device(&meter));
                meters.push(meter);
            }
            Err(error) => {
                let fix = "if it is lost, see `dmesg` and reboot; if forbidden, ask for access to its /dev/nvidia file";
                checks.push(Check::warn("GPU", error.to_string(), "every figure of that GPU", fix));
            }
        }
    }
    let lists: Option<Vec<_>> = meters.iter().map(Meter::gpu_processes).collect();
    let gpu_processes = lists.as_deref().map(<[_]>::concat);
    let in_use = meters.iter().filter_map(Meter::memory).any(|memory| memory.used > IDLE_USE);
    checks.push(per_process(gpu_processes.as_deref(), in_use));
    checks.push(match probe::driver_loads() {
        Ok(()) => Check::ok("CUDA", "libcuda.so.1 loads"),
        Err(error) => {
            let fix = "have the driver's own libcuda.so.1 load: install its compute package; in a container, set \
                       NVIDIA_DRIVER_CAPABILITIES=compute,utility";
            Check::warn("CUDA", error.to_string(), "`vramscope probe`", fix)
        }
    });
    checks.extend((!meters.is_empty()).then(|| baselines(&meters)));
    (checks, gpu_processes.unwrap_or_default())
}

fn unusable(error: &NvmlError) -> Check {
    let (found, fix) = match error {
        NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound => (
            "libnvidia-ml.so.1 is not there".into(),
            "install the NVIDIA driver; start a container with `--gpus all` (Docker) or `--nv` (Apptainer)",
        ),
        NvmlError::LibRmVersionMismatch => (
            format!("the library does not match the kernel module{}", module_version().unwrap_or_default()),
            "reboot if the driver was upgraded while loaded; in a container, remove the image's own libnvidia-ml",
        ),
        NvmlError::DriverNotLoaded => (
            "the kernel module is not loaded".into(),
            "run `sudo modprobe nvidia`; after a kernel upgrade, rebuild the module",
        ),
        NvmlError::NoPermission => (
            "this user may not open /dev/nvidiactl".into(),
            "join the group that owns it, often `video`, and log in again",
        ),
        other => (format!("it does not start: {other}"), "see what `nvidia-smi` and `dmesg` say"),
    };
    Check::fail("driver", found, GPU_VIEW, fix)
}

fn module_version() -> Option<String> {
    fs::read_to_string("/sys/module/nvidia/version").ok().map(|version| format!(" ({})", version.trim()))
}

fn device(meter: &Meter) -> Check {
    let name = format!("{}: {}", meter.gpu.index, meter.gpu.name);
    let Some(memory) = meter.memory() else {
        return Check::ok("GPU", format!("{name}, which shares the host's memory"));
    };
    Check::ok("GPU", format!("{name}, {}", memory.total))
}

fn per_process(gpu_processes: Option<&[GpuProcess]>, in_use: bool) -> Check {
    let (name, lost) = ("per-process", "each watched process's GPU total and bands");
    let fix = "WSL and Jetson boards have none; in a container, use `--pid=host` or driver 565 or later";
    let has_figure = |gpu_process: &GpuProcess| gpu_process.bytes.is_some_and(|bytes| bytes > Bytes::ZERO);
    match gpu_processes {
        None => Check::warn(name, "the driver does not list processes", lost, fix),
        Some([]) if in_use => Check::warn(name, "memory is in use, but the driver lists no process", lost, fix),
        Some([]) => Check::skip(name, "no job is on a GPU; `vramscope probe` would try it"),
        Some(all) if all.iter().any(has_figure) => {
            Check::ok(name, format!("the driver gives figures ({} listed)", all.len()))
        }
        Some(_) => Check::warn(name, "the driver lists processes, but not their memory", lost, fix),
    }
}

fn baselines(meters: &[Meter]) -> Check {
    match meters.iter().map(|meter| &meter.gpu).find(|gpu| baseline::load(&gpu.name, &gpu.driver).is_none()) {
        None => Check::ok("baseline", "a context's cost is known for every GPU"),
        Some(gpu) => Check::warn(
            "baseline",
            format!("none yet for {}", gpu.name),
            "the context and libraries bands of watched processes",
            &format!("run `vramscope probe -o {} --context-only` once", gpu.index),
        ),
    }
}
