//! `vramscope run` on the real binary, over a stand-in driver that makes the real one's calls.

mod attribution;
mod engines;
mod files;
mod harmless;
mod host_memory;
mod lifecycle;
mod python;
mod references;
mod signals;
#[path = "../support/mod.rs"]
mod support;

use std::{
    fs,
    path::PathBuf,
    process::{Command, Output},
};

use serde_json::Value;
use support::{Gpu, Sandbox};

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
        let kernel = sandbox.install("traced_kernel.c", "libkernel.so", &[]);
        sandbox.install("traced_cuda.c", "libcuda.so.1", &["-Wl,-Bsymbolic"]);
        sandbox.install("traced_pool.c", "libc10.so", &["-DCORE"]);
        sandbox.install("traced_pool.c", "libc10_cuda.so", &[]);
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

/// The interpreter itself, not a version manager's script.
fn python() -> &'static str {
    static FOUND: std::sync::OnceLock<String> = std::sync::OnceLock::new();
    FOUND.get_or_init(|| {
        let asked = Command::new("python3").args(["-c", "import sys; print(sys.executable)"]).output().unwrap();
        support::succeeded(&asked).trim().to_owned()
    })
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

/// The processes at a mark.
fn everyone_at<'a>(report: &'a Value, name: &str) -> &'a [Value] {
    let mark = items(&report["marks"]).iter().find(|mark| mark["name"] == name);
    items(&mark.unwrap_or_else(|| panic!("no mark {name} in {report:#}"))["processes"])
}

fn at<'a>(report: &'a Value, name: &str) -> &'a Value {
    &everyone_at(report, name)[0]
}

fn mib(bytes: &Value) -> u64 {
    (bytes.as_u64().unwrap() + (1 << 19)) >> 20
}

/// In MiB, bottom to top.
fn bands(usage: &Value) -> [u64; 6] {
    ["context", "libraries", "model", "workspace", "cached", "unattributed"].map(|band| mib(&usage["bands"][band]))
}

/// `file:line` and MiB, largest first.
fn lines(usage: &Value) -> Vec<(String, u64)> {
    let place =
        |line: &Value| format!("{}:{}", line["file"].as_str().unwrap().rsplit('/').next().unwrap(), line["line"]);
    items(&usage["lines"]).iter().map(|line| (place(line), mib(&line["bytes"]))).collect()
}

fn finding<'a>(process: &'a Value, kind: &str) -> Option<&'a Value> {
    items(&process["findings"]).iter().find(|finding| finding["kind"] == kind)
}

fn has_notice(report: &Value, words: &str) -> bool {
    items(&report["notices"]).iter().any(|notice| notice.as_str().unwrap().contains(words))
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}
