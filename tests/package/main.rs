//! The Python package, in jobs that `run` did not start and that may not use ptrace, over the stand-in driver.
//!
//! The jobs make their own assertions.

mod commands;
mod harmless;
mod measure;
mod notebooks;
mod outside;
mod plugin;
#[path = "../support/mod.rs"]
mod support;

use std::{fs, path::Path, process::Command};

use support::{BINARY, Gpu, Sandbox, assert_has, succeeded};

/// A job's first line, so that its own start at 2.
const ON_A_GPU: &str = "import vramscope; from prelude import *; from helpers import *";

struct Rig {
    sandbox: Sandbox,
    has_gpu: bool,
}

impl Rig {
    fn new() -> Self {
        Self::with(1)
    }

    fn with(gpus: usize) -> Self {
        let sandbox = if gpus == 0 { Sandbox::new() } else { Sandbox::with_gpus(&vec![Gpu::default(); gpus]) };
        if gpus > 0 {
            sandbox.install_cuda(&["cuda_checkpoint.c"]);
        }
        let modules =
            [include_str!("../traced/prelude.py"), include_str!("../traced/arrays.py"), include_str!("helpers.py")];
        for (name, source) in ["prelude.py", "arrays.py", "helpers.py"].into_iter().zip(modules) {
            fs::write(sandbox.path(name), source).unwrap();
        }
        Self { sandbox, has_gpu: gpus > 0 }
    }

    fn write(&self, name: &str, source: &str) {
        let first = if self.has_gpu { ON_A_GPU } else { "import vramscope; from helpers import *" };
        fs::write(self.sandbox.path(name), format!("{first}\n{}", textwrap::dedent(source).trim_start())).unwrap();
    }

    /// A program that can import the package, and cannot use ptrace.
    fn command(&self, words: &[&str]) -> Command {
        let mut command = self.sandbox.command(support::compile("no_ptrace.c", &[]));
        command.args(words).env("PYTHONPATH", Path::new(env!("CARGO_MANIFEST_DIR")).join("src/python"));
        command.env("VRAMSCOPE_BINARY", BINARY).env("PYTHONDONTWRITEBYTECODE", "1");
        command.envs(self.has_gpu.then(|| ("LD_PRELOAD", self.sandbox.path("lib/libkernel.so"))));
        command
    }

    /// The output of a job that must succeed, with nothing on its standard error.
    #[track_caller]
    fn python(&self, source: &str) -> String {
        self.job(&mut self.command(&["python3"]), source)
    }

    /// As `python`, for a job that is to be attached to from outside.
    #[track_caller]
    fn python_that_allows_ptrace(&self, source: &str) -> String {
        self.job(&mut self.allowing_ptrace(support::python()), source)
    }

    fn allowing_ptrace(&self, program: &str) -> Command {
        let mut command = self.sandbox.command(program);
        command.envs(self.command(&[]).get_envs().filter_map(|(name, value)| Some((name, value?))));
        command
    }

    #[track_caller]
    fn job(&self, interpreter: &mut Command, source: &str) -> String {
        self.write("job.py", source);
        let output = interpreter.arg("job.py").output().unwrap();
        let said = succeeded(&output);
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
        said
    }

    /// If not, the test is to return.
    fn has(&self, module: &str) -> bool {
        let found = self.command(&["python3", "-c", &format!("import {module}")]).output().unwrap().status.success();
        if !found {
            support::skip(&format!("python3 has no {module}"));
        }
        found
    }
}
