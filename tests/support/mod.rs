//! What the behaviour tests have in common: a sandbox for the real binary, and a stand-in driver.
//!
//! Use it as `#[path = "../support/mod.rs"] mod support;`.
#![allow(dead_code, unused_imports, reason = "each test program uses a part")]

mod driver;
mod process;
pub mod report;

use std::{
    ffi::{OsStr, OsString},
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Write},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use serde_json::Value;
use tempfile::TempDir;

pub use self::{
    driver::{Gpu, Holder, NOT_AVAILABLE, status},
    process::{Job, proc_text, python, pythons, signal, stderr, succeeded},
};

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
pub const BINARY: &str = env!("CARGO_BIN_EXE_vramscope");
pub const DRIVER_VERSION: &str = if cfg!(target_arch = "aarch64") { "595.58.03" } else { "580.178.04" };
const NVML: &str = "libnvidia-ml.so.1";

/// A home, XDG folders and a library path of their own.
pub struct Sandbox {
    root: TempDir,
}

impl Sandbox {
    /// A machine with no driver, even where there is one.
    pub fn new() -> Self {
        let sandbox = Self { root: tempfile::Builder::new().prefix("vramscope-test").tempdir().unwrap() };
        for folder in ["home", "state", "cache", "data", "run", "tmp", "lib", "standin/gpu", "standin/usage"] {
            fs::create_dir_all(sandbox.path(folder)).unwrap();
        }
        // The loader gives up at a file that is no library.
        for library in [NVML, "libcuda.so.1"] {
            fs::write(sandbox.path("lib").join(library), "").unwrap();
        }
        sandbox
    }

    /// A machine with the stand-in driver and these GPUs.
    pub fn with_gpus(gpus: &[Gpu]) -> Self {
        let sandbox = Self::new();
        sandbox.install("nvml.c", NVML, &[]);
        sandbox.set_driver(DRIVER_VERSION, 0);
        (0..).zip(gpus).for_each(|(index, gpu)| sandbox.set_gpu(index, gpu));
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// Builds a file of `tests/doubles` as the shared library `name`, on the sandbox's library path.
    pub fn install(&self, source: &str, name: &str, flags: &[&str]) -> PathBuf {
        let soname = format!("-Wl,-soname,{name}");
        let built = compile(source, &[&["-shared", "-fPIC", &soname], flags].concat());
        let installed = self.path("lib").join(name);
        fs::copy(built, &installed).unwrap();
        installed
    }

    /// Installs the stand-ins that a traced job calls: `libcuda.so.1`, built with these further flags, and PyTorch's pool.
    /// Returns the stand-in for the kernel module, which the job needs in `LD_PRELOAD`.
    pub fn install_cuda(&self, flags: &[&str]) -> PathBuf {
        self.install("traced_cuda.c", "libcuda.so.1", &[&["-Wl,-Bsymbolic"], flags].concat());
        self.install("traced_pool.c", "libc10.so", &["-DCORE"]);
        self.install("traced_pool.c", "libc10_cuda.so", &[]);
        self.install("traced_kernel.c", "libkernel.so", &[])
    }

    /// `init_error` is the status of starting the driver.
    pub fn set_driver(&self, version: &str, init_error: u32) {
        self.script("driver", &format!("version {version}\ninit_error {init_error}\n"));
    }

    /// Takes effect at once, also in a vramscope that is running.
    pub fn set_gpu(&self, index: u32, gpu: &Gpu) {
        fs::create_dir_all(self.path(&format!("standin/usage/{index}"))).unwrap();
        self.script(&format!("gpu/{index}"), &gpu.script(index));
    }

    /// Has a process listed for as long as it lives, as the stand-in libcuda does.
    pub fn hold(&self, index: u32, pid: u32, bytes: u64) {
        self.script(&format!("usage/{index}/{pid}"), &bytes.to_string());
    }

    /// Replaces one of the stand-in's files in one step.
    pub fn script(&self, name: &str, text: &str) {
        fs::write(self.path("standin/next"), text).unwrap();
        fs::rename(self.path("standin/next"), self.path("standin").join(name)).unwrap();
    }

    /// The whole environment of a program in the sandbox.
    pub fn environment(&self) -> Vec<(&'static str, OsString)> {
        let folders = [
            ("HOME", "home"),
            ("XDG_STATE_HOME", "state"),
            ("XDG_CACHE_HOME", "cache"),
            ("XDG_DATA_HOME", "data"),
            ("XDG_RUNTIME_DIR", "run"),
            ("TMPDIR", "tmp"),
            ("LD_LIBRARY_PATH", "lib"),
            ("STANDIN_DIR", "standin"),
        ];
        let fixed = [("LANG", "C.UTF-8"), ("TERM", "xterm-256color"), ("TZ", "UTC")];
        let folders = folders.into_iter().map(|(name, folder)| (name, self.path(folder).into()));
        let path = std::env::var_os("PATH").map(|path| ("PATH", path));
        folders.chain(fixed.map(|(name, value)| (name, value.into()))).chain(path).collect()
    }

    /// Any program, to run in the sandbox's folder with no input.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(self.environment()).current_dir(self.root.path()).stdin(Stdio::null());
        // Tests that run in the background, or under `nohup`, have these ignored, and their children would too.
        let restore_signals = || {
            for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGHUP] {
                // SAFETY: sets a disposition, with no handler.
                unsafe { libc::signal(signal, libc::SIG_DFL) };
            }
            Ok(())
        };
        // SAFETY: `signal` is safe to call between fork and exec.
        unsafe { command.pre_exec(restore_signals) };
        command
    }

    pub fn vramscope(&self, args: &[&str]) -> Command {
        let mut command = self.command(BINARY);
        command.args(args);
        command
    }

    /// The standard output of a vramscope command that must succeed.
    pub fn stdout(&self, args: &[&str]) -> String {
        succeeded(&self.vramscope(args).output().unwrap())
    }

    pub fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.stdout(args)).unwrap()
    }

    /// Reports on a recording that is still being written, until `check` holds of the report. Returns that report.
    #[track_caller]
    pub fn report_when(&self, file: &str, what: &str, check: impl Fn(&Value) -> bool) -> Value {
        wait_for(what, || {
            let output = self.vramscope(&["report", "--json", file]).output().unwrap();
            serde_json::from_slice(&output.stdout).ok().filter(&check)
        })
    }

    /// The exit status and standard error of a vramscope command that must fail.
    pub fn failure(&self, args: &[&str]) -> (i32, String) {
        let output = self.vramscope(args).output().unwrap();
        assert!(!output.status.success(), "it succeeded: {}", String::from_utf8_lossy(&output.stdout));
        (output.status.code().unwrap(), stderr(&output))
    }

    /// A process that does nothing, to stand for a job.
    pub fn sleeper(&self) -> Job {
        let job = Job::start(self.command("sleep").arg("600"));
        let command = format!("/proc/{}/cmdline", job.pid());
        wait_for("the sleeper to start", || fs::read(&command).ok().filter(|words| words.starts_with(b"sleep")));
        job
    }
}

/// Checks that the text has each phrase, however its words are spaced or wrapped.
#[track_caller]
pub fn assert_has(text: &str, phrases: &[&str]) {
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for phrase in phrases {
        assert!(words.contains(phrase), "no {phrase:?} in:\n{text}");
    }
}

/// Use as `return skip("...")` where a test lacks something that `.ci/run` provides. Under `CI=true` it fails instead.
#[track_caller]
pub fn skip(reason: &str) {
    assert!(std::env::var_os("CI").is_none_or(|ci| ci != "true"), "CI must not skip this test: {reason}");
    skip_unsupported(reason);
}

/// Like [`skip`], where no installation would help: the test needs root, a kernel feature or another processor.
/// It prints a line past the test harness's capture of output. `.ci/run` lists those lines, and fails on any reason that
/// it does not expect.
pub fn skip_unsupported(reason: &str) {
    let line = format!("skipped {}: {reason}\n", thread::current().name().unwrap_or("a test"));
    io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Polls until `check` gives something; panics after a minute.
#[track_caller]
pub fn wait_for<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_mins(1);
    let mut pause = Duration::from_millis(2);
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}

/// Builds a C file of `tests/doubles`, once for each content and set of flags. A flag may be another such file.
pub fn compile(source: &str, flags: &[&str]) -> PathBuf {
    let doubles = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/doubles");
    let path = doubles.join(source);
    let is_source = |flag: &&&str| Path::new(flag).extension().is_some_and(|extension| extension == "c");
    let others: Vec<_> = flags.iter().filter(is_source).map(|name| fs::read(doubles.join(name)).unwrap()).collect();
    let mut hasher = DefaultHasher::new();
    (fs::read(&path).unwrap(), others, flags).hash(&mut hasher);
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let built = folder.join(format!("{}-{:016x}", source.replace('/', "-"), hasher.finish()));
    if !built.exists() {
        let scratch = tempfile::tempdir_in(folder).unwrap();
        let output = scratch.path().join("built");
        succeeded(
            &Command::new("cc")
                .args(["-O1", "-o"])
                .args([&output, &path])
                .args(flags)
                .current_dir(&doubles)
                .output()
                .unwrap(),
        );
        // A link never replaces a file that another test is already using.
        let _ = fs::hard_link(output, &built);
    }
    built
}
