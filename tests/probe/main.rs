//! The probe, TensorRT logs and doctor, on the real binary with a stand-in driver.

mod context;
mod doctor;
mod ladder;
mod logs;
#[path = "../support/mod.rs"]
mod support;

use std::{fs, process::Command};

use serde_json::Value;
use support::{Gpu, Sandbox, compile, succeeded};

const LIBRARY_FILES: [&str; 8] = [
    "libcublas.so.13",
    "libcublasLt.so.13",
    "libcudnn.so.9",
    "libcufft.so.12",
    "libcusolver.so.12",
    "libcusparse.so.12",
    "libcurand.so.10",
    "libnccl.so.2",
];

/// A machine whose stand-in CUDA numbers these GPUs in the reverse of NVML's order.
struct Machine {
    sandbox: Sandbox,
    devices: String,
}

impl Machine {
    fn new(gpus: &[Gpu]) -> Self {
        let sandbox = Sandbox::with_gpus(gpus);
        sandbox.install("cuda_driver.c", "libcuda.so.1", &[]);
        // As with the toolkit's stubs on the loader's path.
        sandbox.install("cuda_stub.c", "libcuda.so", &[]);
        let devices: Vec<_> =
            (0..gpus.len() as u32).rev().map(|index| format!("{index}={}", Gpu::uuid(index))).collect();
        Self { sandbox, devices: devices.join(" ") }
    }

    /// One GPU, and every library on the loader's path.
    fn with_libraries(gpu: Gpu) -> Self {
        let machine = Self::new(&[gpu]);
        for file in LIBRARY_FILES {
            machine.add_library(&format!("lib/{file}"));
        }
        machine
    }

    fn add_library(&self, path: &str) {
        let driver = compile("cuda_driver.c", &["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]);
        let path = self.sandbox.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::copy(compile("cuda_library.c", &["-shared", "-fPIC", driver.to_str().unwrap()]), path).unwrap();
    }

    fn probe(&self, args: &[&str]) -> Command {
        let mut command = self.sandbox.vramscope(&["probe"]);
        // With no PATH, the Python that runs here lends no real libraries.
        command.args(args).env("STANDIN_CUDA_DEVICES", &self.devices).env_remove("PATH");
        command
    }

    fn quick_probe(&self) -> Command {
        self.probe(&["--json", "--rounds", "1"])
    }
}

fn json(command: &mut Command) -> Value {
    serde_json::from_str(&succeeded(&command.output().unwrap())).unwrap()
}

/// The standard error of a command that must exit with 1.
fn refusal(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(1), "{said}");
    said
}

#[track_caller]
fn assert_says(text: &str, words: &str) {
    assert!(text.split_whitespace().collect::<Vec<_>>().join(" ").contains(words), "no {words:?} in:\n{text}");
}
