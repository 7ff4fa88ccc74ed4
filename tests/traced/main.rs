//! `vramscope run` on the real binary, over a stand-in driver that makes the real one's calls.

mod agent;
mod answer;
mod attribution;
mod engines;
mod failures;
mod files;
mod growth;
mod harmless;
mod host_limits;
mod host_lines;
mod host_memory;
mod host_references;
mod lifecycle;
mod names;
mod one_pool;
mod paused;
mod plain_python;
mod python;
mod references;
mod signals;
mod source_text;
#[path = "../support/mod.rs"]
mod support;
mod tensorrt;
mod walk_safety;

use std::{fs, path::PathBuf, process::Command};

use serde_json::Value;
use support::{
    Gpu, Sandbox, python,
    report::{at, bands, everyone_at, finding, has_notice, items, lines, mib},
    stderr,
};

/// What every Python job starts with, as its first line.
const PRELUDE: &str = include_str!("prelude.py");

struct Rig {
    sandbox: Sandbox,
    kernel: PathBuf,
}

impl Rig {
    fn new() -> Self {
        Self::with(1)
    }

    fn with(gpus: usize) -> Self {
        let sandbox = Sandbox::with_gpus(&vec![Gpu::default(); gpus]);
        let kernel = sandbox.install_cuda(&[]);
        fs::write(sandbox.path("prelude.py"), PRELUDE).unwrap();
        Self { sandbox, kernel }
    }

    /// `vramscope run --no-tui FLAGS --`, to which the job is added.
    fn run(&self, flags: &[&str]) -> Command {
        let mut command = self.sandbox.vramscope(&[&["run", "--no-tui"], flags, &["--"]].concat());
        command.env("LD_PRELOAD", &self.kernel);
        command
    }

    /// Saves `job.py`, whose own lines start at 2.
    fn script(&self, source: &str) -> &'static str {
        let text = format!("from prelude import *\n{}", textwrap::dedent(source).trim_start());
        fs::write(self.sandbox.path("job.py"), text).unwrap();
        "job.py"
    }

    fn python(&self, source: &str) -> Value {
        support::succeeded(&self.run(&[]).args([python(), self.script(source)]).output().unwrap());
        self.report()
    }

    fn report(&self) -> Value {
        self.sandbox.json(&["report", "--json"])
    }
}
