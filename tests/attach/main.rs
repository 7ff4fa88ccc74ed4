//! Loading a library into a running process. Every job here is one that the test has started.

#[allow(dead_code, reason = "only the collector gives some of the refusals")]
#[path = "../../src/attach/mod.rs"]
mod attach;
mod commands;
mod harmless;
mod namespaces;
mod refusals;
#[path = "../support/mod.rs"]
mod support;
mod system_calls;
mod tracer;
#[allow(dead_code, unused_imports, reason = "the tests use the reading half")]
#[path = "../../src/wire/mod.rs"]
mod wire;

use std::{
    env, fs,
    io::{BufRead, BufReader, Read},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{ChildStdout, Command},
    sync::LazyLock,
};

use attach::{Loaded, Refusal};
use nix::sys::signal::Signal;
use support::{Job, compile, proc_text, signal, wait_for};

const LIBRARY_FLAGS: [&str; 3] = ["-shared", "-fPIC", "-pthread"];
static LIBRARY_FILE: LazyLock<PathBuf> = LazyLock::new(|| compile("attach_library.c", &LIBRARY_FLAGS));
static LIBRARY: LazyLock<Vec<u8>> = LazyLock::new(|| fs::read(&*LIBRARY_FILE).unwrap());
static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| compile("attach_job.c", &["-pthread", "-ldl", "-rdynamic"]));

fn load(pid: u32) -> Result<Loaded, Refusal> {
    attach::check(pid)?.load(&LIBRARY, c"entry", b"7")
}

/// A job that has printed "ready".
struct Running {
    job: Job,
    output: BufReader<ChildStdout>,
}

impl Running {
    fn start(command: &mut Command) -> Self {
        let mut job = Job::start_piped(command);
        let mut running = Self { output: BufReader::new(job.0.stdout.take().unwrap()), job };
        running.wait_until_ready();
        running
    }

    /// One of the modes of `attach_job.c`.
    fn mode(arguments: &[&str]) -> Self {
        // Under Yama, this lets a loader that is another child of ours attach.
        Self::start(Command::new(&*PROGRAM).args(arguments).env("PTRACER", std::process::id().to_string()))
    }

    fn wait_until_ready(&mut self) {
        let mut line = String::new();
        while line != "ready\n" {
            line.clear();
            assert_ne!(self.output.read_line(&mut line).unwrap(), 0, "it ended before it was ready");
        }
    }

    fn pid(&self) -> u32 {
        self.job.pid()
    }

    /// Closes its input, and gives the rest of its output once it has exited with status 0.
    #[track_caller]
    fn output(mut self) -> String {
        drop(self.job.0.stdin.take());
        let status = wait_for("the job to end", || self.job.0.try_wait().unwrap());
        let mut output = String::new();
        self.output.read_to_string(&mut output).unwrap();
        assert!(status.success(), "{status}: {output}");
        output
    }

    /// Ends a mode of `attach_job.c`, whose own checks must have held.
    #[track_caller]
    fn finish(self) {
        signal(self.pid(), Signal::SIGUSR1);
        assert_eq!(self.output(), "done\n");
    }
}

fn has_library(pid: u32) -> bool {
    proc_text(pid, "maps").contains("/memfd:libvramscope-")
}

/// Copies of the programs, in a folder that every user can read.
struct Public(tempfile::TempDir);

impl Public {
    fn new() -> Self {
        let public = Self(tempfile::tempdir().unwrap());
        fs::set_permissions(public.0.path(), fs::Permissions::from_mode(0o755)).unwrap();
        for (file, name) in [(&env::current_exe().unwrap(), "loader"), (&PROGRAM, "job"), (&LIBRARY_FILE, "library")] {
            // A descriptor open for writing here would leak into other tests' children, and make the file busy.
            support::succeeded(&Command::new("cp").arg(file).arg(public.path(name)).output().unwrap());
        }
        public
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }
}

/// Makes a command that runs this test program into a process that loads `library` into `pid`.
fn as_loader<'a>(command: &'a mut Command, library: &Path, pid: u32) -> &'a mut Command {
    command.args(["--ignored", "--exact", "loader", "--nocapture", "--quiet"]);
    command.env("LOAD_INTO", pid.to_string()).env("LOAD_LIBRARY", library)
}

/// Prints "ready", loads `LOAD_LIBRARY` into `LOAD_INTO`, and prints the entry point's status or the refusal.
#[test]
#[ignore = "not a test: other tests and tests/tools/check-yama.sh run it as a process of its own"]
fn loader() {
    let (Ok(pid), Ok(library)) = (env::var("LOAD_INTO"), env::var("LOAD_LIBRARY")) else { return };
    let library = fs::read(library).unwrap();
    println!("ready");
    match attach::check(pid.parse().unwrap()).and_then(|target| target.load(&library, c"entry", b"7")) {
        Ok(loaded) => println!("loaded: {}", loaded.status),
        Err(refusal) => println!("{refusal}"),
    }
}
