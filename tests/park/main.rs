//! `park` and `resume` on the stand-in driver: every check before them, and every failure during them.

mod failures;
mod refusals;
#[path = "../support/mod.rs"]
mod support;

use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use support::{GIB, Gpu, Job, MIB, Sandbox, succeeded, wait_for};

const RUNNING: u32 = 0;
const LOCKED: u32 = 1;
const PARKED: u32 = 2;
const FAILED: u32 = 3;
const CHECKPOINTING: u32 = 4;
const RESTORING: u32 = 5;

/// It makes a context of 500 MiB and a buffer of 100, and then runs each line of its input.
/// For Yama, it names the test as a process whose children may debug it.
const JOB: &str = "
import ctypes as C, os, sys
cuda, out = C.CDLL('libcuda.so.1'), C.c_uint64()
def allocate(mib): cuda.cuMemAlloc_v2(C.byref(out), C.c_size_t(mib << 20))
cuda.cuInit(0); cuda.cuDevicePrimaryCtxRetain(C.byref(out), 0); allocate(100)
C.CDLL(None).prctl(0x59616d61, int(sys.argv[1]), 0, 0, 0)
print(os.getpid(), flush=True)
for line in sys.stdin: exec(line); print('done', flush=True)
";

/// A machine with one job on it.
struct Machine {
    job: Job,
    pid: String,
    sandbox: Sandbox,
}

impl Machine {
    fn new() -> Self {
        Self::with(&[Gpu::default()], |sandbox| sandbox.command("python3"))
    }

    fn traced() -> Self {
        Self::with(&[Gpu::default()], |sandbox| {
            let mut run = sandbox.vramscope(&["run", "--no-tui", "--", "python3"]);
            run.stderr(Stdio::null());
            run
        })
    }

    /// Whether a traced job's findings advise parking it now.
    fn advises_parking(&mut self) -> bool {
        self.exec("C.CDLL(None).vramscope_mark(b'now')");
        let report = self.sandbox.json(&["report", "--json"]);
        let context = support::report::finding(&report["processes"][0], "context").unwrap();
        context["remedy"].as_str().unwrap().contains("vramscope park")
    }

    /// `python` gives a command to which Python's arguments can be added.
    fn with(gpus: &[Gpu], python: impl FnOnce(&Sandbox) -> Command) -> Self {
        let sandbox = Sandbox::with_gpus(gpus);
        let kernel = sandbox.install_cuda(&["cuda_checkpoint.c"]);
        let mut command = python(&sandbox);
        command.args(["-c", JOB, &std::process::id().to_string()]);
        let mut job = Job::start_piped(command.env("LD_PRELOAD", kernel));
        let pid = job.read_line().unwrap_or_default();
        Self { job, pid, sandbox }
    }

    fn exec(&mut self, line: &str) {
        assert_eq!(self.job.ask(line), "done");
    }

    #[track_caller]
    fn does(&self, command: &str, words: &str) {
        let said = self.sandbox.stdout(&[command, &self.pid]);
        assert!(said.contains(words), "{said}");
    }

    #[track_caller]
    fn fails(&self, command: &str, words: &str) {
        let (status, said) = self.sandbox.failure(&[command, &self.pid]);
        let start = format!("vramscope: cannot {command} process {}: ", self.pid);
        assert!(status == 1 && said.starts_with(&start) && said.contains(words), "{said}");
    }

    /// As `fails`, and the driver was asked to change nothing.
    #[track_caller]
    fn refuses(&self, command: &str, words: &str) {
        let before = self.calls();
        self.fails(command, words);
        assert_eq!(self.calls(), before);
    }

    fn calls(&self) -> String {
        fs::read_to_string(self.sandbox.path("standin/checkpoint-calls")).unwrap_or_default().replace('\n', " ")
    }

    /// `None` while the stand-in is writing it.
    fn state(&self) -> Option<u32> {
        let text = fs::read_to_string(self.sandbox.path(&format!("standin/state-{}", self.pid)));
        text.map_or(Some(RUNNING), |text| text.trim().parse().ok())
    }

    fn set_state(&self, state: u32) {
        self.sandbox.script(&format!("state-{}", self.pid), &state.to_string());
    }

    fn unscript(&self, name: &str) {
        fs::remove_file(self.sandbox.path("standin").join(name)).unwrap();
    }

    fn notes(&self) -> usize {
        fs::read_dir(self.sandbox.path("state/vramscope/parked")).map_or(0, Iterator::count)
    }

    /// Leaves so much free on the first GPU, beside whatever the job holds.
    fn leave_free(&self, bytes: u64) {
        let gpu = Gpu::default();
        self.sandbox.set_gpu(0, &Gpu { unlisted: gpu.total - gpu.reserved - bytes, ..gpu });
    }
}

#[test]
fn a_job_is_parked_and_resumed_and_goes_on() {
    let mut machine = Machine::new();
    machine.does("resume", "is not parked");
    for round in 1..=2 {
        machine.does("park", "its 600 MiB of GPU memory are in host memory.\nIts CUDA and NVML calls will wait");
        assert_eq!((machine.state(), machine.notes()), (Some(PARKED), 1));
        machine.does("park", "is parked already");
        machine.does("resume", "it holds 600 MiB of GPU memory again");
        assert_eq!((machine.state(), machine.notes()), (Some(RUNNING), 0));
        assert_eq!(machine.calls(), "Lock Checkpoint Restore Unlock ".repeat(round));
    }
    machine.exec("allocate(2)");
    drop(machine.job.0.stdin.take());
    assert!(machine.job.0.wait().unwrap().success());
}

#[test]
fn a_traced_job_holds_nothing_while_parked_and_is_as_before_afterwards() {
    let mut machine = Machine::traced();
    machine.exec("mark = C.CDLL(None).vramscope_mark; first = out.value; mark(b'before')");
    for _ in 0..2 {
        machine.does("park", "600 MiB");
        assert_eq!(
            machine.sandbox.json(&["--once", "--json", "-p", &machine.pid])["processes"][0]["parked"],
            600 * MIB
        );
        machine.exec("mark(b'parked')");
        machine.does("resume", "600 MiB");
        machine.exec("mark(b'resumed')");
    }
    machine.exec("allocate(200); cuda.cuMemFree_v2(C.c_uint64(first)); mark(b'after')");
    drop(machine.job.0.stdin.take());
    assert!(machine.job.0.wait().unwrap().success());
    let report = machine.sandbox.json(&["report", "--json"]);
    let process = |mark: usize| &report["marks"][mark]["processes"][0];
    let gpu = |mark| &process(mark)["gpu"][0];
    for parked in [1, 3] {
        assert!(gpu(parked)["total"] == 0 && process(parked)["parked"] == 600 * MIB, "{}", process(parked));
        assert!(process(parked + 1)["parked"].is_null());
        for key in ["bands", "owners", "lines"] {
            assert_eq!(gpu(parked + 1)[key], gpu(0)[key]);
        }
    }
    assert!(gpu(5)["total"] == 700 * MIB && gpu(5)["bands"]["workspace"] == 200 * MIB, "{}", gpu(5));
}

#[test]
fn a_later_vramscope_shows_a_parked_job_and_its_host_copy() {
    let machine = Machine::with(&[Gpu::default()], |sandbox| {
        let mut python = sandbox.command("python3");
        python.env("STANDIN_HOST_COPY", "1");
        python
    });
    let row = || machine.sandbox.json(&["--once", "--json"])["processes"][0].clone();
    let copy = |row: &serde_json::Value| {
        let mut owners = row["host"]["owners"].as_array().unwrap().iter();
        owners.find(|owner| owner["name"] == "parked GPU memory").and_then(|owner| owner["bytes"].as_u64())
    };
    machine.does("park", "Parked");
    let parked = row();
    assert!(parked["parked"] == 600 * MIB && copy(&parked) == Some(600 * MIB), "{parked}");
    let text = machine.sandbox.stdout(&["--once"]);
    assert!(text.contains("(parked)") && text.contains(&format!("`vramscope resume {}`", machine.pid)), "{text}");
    machine.does("resume", "Resumed");
    let resumed = row();
    assert!(resumed["parked"].is_null() && copy(&resumed).is_none(), "{resumed}");
}

#[test]
fn a_note_that_the_state_folder_could_not_take_is_found_also_once_that_is_mended() {
    let machine = Machine::new();
    let (state, parked) = (machine.sandbox.path("state/vramscope"), || {
        machine.sandbox.json(&["--once", "--json"])["processes"][0]["parked"].as_u64()
    });
    fs::create_dir_all(&state).unwrap();
    fs::write(state.join("parked"), "not a folder").unwrap();
    machine.does("park", "Parked");
    assert_eq!(parked(), Some(600 * MIB));
    fs::remove_file(state.join("parked")).unwrap();
    machine.does("resume", "Resumed");
    assert_eq!(parked(), None);
}

#[test]
fn memory_behind_a_long_run_of_freed_handles_is_found() {
    let mut machine = Machine::new();
    machine.exec("[(allocate(2), cuda.cuMemFree_v2(out)) for _ in range(3000)]; allocate(50)");
    machine.does("park", "650 MiB");
}

#[test]
fn a_resume_needs_room_with_a_margin_and_can_wait_for_it() {
    let machine = Machine::new();
    machine.does("park", "Parked");
    machine.leave_free(1111 * MIB);
    machine.refuses("resume", "with a margin, and GPU 0 has only");
    let mut command = machine.sandbox.vramscope(&["resume", &machine.pid, "--wait"]);
    let mut waiting = Job::start(command.stderr(Stdio::piped()).stdout(Stdio::null()));
    let said = BufReader::new(waiting.0.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(said.contains("waiting to resume") && machine.state() == Some(PARKED), "{said}");
    machine.leave_free(1112 * MIB);
    assert!(wait_for("the resume", || waiting.0.try_wait().unwrap()).success());
    assert_eq!(machine.state(), Some(RUNNING));
}

#[test]
fn a_wait_ends_with_the_job() {
    let mut machine = Machine::new();
    machine.does("park", "Parked");
    machine.leave_free(MIB);
    let mut waiting = Job::start(machine.sandbox.vramscope(&["resume", &machine.pid, "--wait"]).stderr(Stdio::piped()));
    let mut lines = BufReader::new(waiting.0.stderr.take().unwrap()).lines();
    lines.next();
    machine.job.0.kill().unwrap();
    assert!(lines.next().unwrap().unwrap().contains("it has ended"));
    assert_eq!(machine.notes(), 0);
}

#[test]
fn a_job_that_had_nearly_filled_its_gpu_fits_again() {
    let machine = Machine::new();
    machine.leave_free(700 * MIB);
    machine.does("park", "Parked");
    machine.does("resume", "Resumed");
}

#[test]
fn only_the_gpus_that_it_used_need_room() {
    let full = Gpu { unlisted: 79 * GIB, ..Gpu::default() };
    let machine = Machine::with(&[full.clone(), Gpu::default()], |sandbox| {
        let mut python = sandbox.command("python3");
        python.env("CUDA_VISIBLE_DEVICES", "1");
        python
    });
    machine.does("park", "Parked");
    machine.sandbox.set_gpu(1, &full);
    machine.refuses("resume", "GPU 1 has only");
    machine.sandbox.set_gpu(1, &Gpu::default());
    machine.does("resume", "Resumed");
}

#[test]
fn a_job_parked_by_something_else_needs_room_for_all_of_its_host_memory() {
    let mut machine = Machine::new();
    machine.exec("copy = b'x' * (100 << 20)");
    machine.does("park", "Parked");
    succeeded(&machine.sandbox.command("rm").args(["-r", "state/vramscope/parked"]).output().unwrap());
    machine.leave_free(600 * MIB);
    machine.refuses("resume", "was not parked by this user's vramscope");
    machine.leave_free(GIB);
    machine.does("resume", "Resumed");
}
