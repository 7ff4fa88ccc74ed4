//! Inspections, in each Python, and the requests for them. `tests/pytorch` has those of PyTorch's own objects.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Child, Output, Stdio},
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;

use super::{
    Rig, at, everyone_at, has_notice, items, mib, paused::Paused, python, python::each_python, stderr, support,
};

/// Saves a job that has `Array`, of 16 MiB.
fn script(rig: &Rig, source: &str) -> &'static str {
    fs::write(rig.sandbox.path("arrays.py"), include_str!("arrays.py")).unwrap();
    rig.script(&format!("from arrays import Array\n{}", textwrap::dedent(source)))
}

pub fn report_of(rig: &Rig, interpreter: &str, source: &str) -> Value {
    support::succeeded(&rig.run(&[]).args([interpreter, script(rig, source)]).output().unwrap());
    rig.report()
}

/// Each entry as `MiB kind: path and path`, sorted.
pub fn entries(process: &Value) -> Vec<String> {
    let describe = |entry: &Value| {
        let paths: Vec<_> = items(&entry["paths"]).iter().map(|path| path.as_str().unwrap()).collect();
        format!("{} {}: {}", mib(&entry["bytes"]), entry["kind"].as_str().unwrap(), paths.join(" and "))
    };
    let mut entries: Vec<_> = items(&process["gpu"][0]["references"]).iter().map(describe).collect();
    entries.sort();
    entries
}

/// A traced job that has printed its PID.
struct Running {
    run: Child,
    pid: i32,
}

impl Running {
    fn start(rig: &Rig, source: &str) -> Self {
        let mut command = rig.run(&[]);
        command
            .args([python(), script(rig, source)])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let (mut run, mut line) = (command.spawn().unwrap(), String::new());
        BufReader::new(run.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        Self { run, pid: line.trim().parse().unwrap() }
    }

    fn inspect(&self, rig: &Rig, flags: &[&str]) -> Output {
        rig.sandbox.vramscope(&[&["inspect", &self.pid.to_string()], flags].concat()).output().unwrap()
    }

    fn inspected(&self, rig: &Rig) -> Value {
        serde_json::from_str::<Value>(&support::succeeded(&self.inspect(rig, &["--json"]))).unwrap()["processes"][0]
            .take()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = kill(Pid::from_raw(self.pid), Signal::SIGKILL);
        let _ = self.run.wait();
    }
}

#[test]
fn every_python_gives_the_same_names() {
    let source = "
        import asyncio, functools, gc, threading
        gc.disable()
        class Box: shared = Array()
        class Slotted: __slots__ = ('first',)
        inline, spilled, slotted = Box(), Box(), Slotted()
        inline.größe = Array(); vars(spilled)['field'] = Array(); slotted.first = Array()
        one = other = Array()
        nested = {'key': [Array(), Array()], 7: (Array(),)}
        closure = (lambda held: lambda: held)(Array())
        def steps():
            held = Array(); yield
        generator = steps(); next(generator)
        async def handle():
            request = Array(); await asyncio.sleep(0)
        coroutine = handle(); coroutine.send(None)
        table = functools.lru_cache(lambda key: Array()); table(1)
        def fail():
            held = Array(); raise ValueError
        try: fail()
        except ValueError as error: saved = error
        loop = Box(); loop.me, loop.held = loop, Array(); del loop
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(Array()))
        mine = threading.local(); mine.held = Array()
        ready = threading.Semaphore(0)
        def serve(argument):
            shared = Array(); reader = lambda: shared; ready.release(); time.sleep(60)
        def retry():
            try: fail()
            except ValueError: ready.release(); time.sleep(60)
        def work():
            for _ in steps(): ready.release(); time.sleep(60)
        for target in (lambda: serve(Array()), retry, work):
            threading.Thread(target=target, daemon=True).start(); ready.acquire()
        time.sleep(0.1); gc.freeze(); mark('held')
    ";
    each_python(|rig, interpreter| {
        let report = report_of(rig, interpreter, source);
        if has_notice(&report, "so there are no lines or references") {
            return assert_eq!(at(&report, "held")["gpu"][0]["references"], Value::Null);
        }
        let mut wanted = [
            "16 variable: Box.shared",
            "16 variable: inline.größe",
            "16 variable: spilled.field",
            "16 variable: slotted.first",
            "16 variable: one and other",
            "32 variable: nested['key'][*]",
            "16 variable: nested[*]",
            "16 variable: closure",
            "16 variable: generator",
            "16 local: request, in handle()",
            "16 cache: table",
            "16 traceback: saved",
            "16 garbage: Box",
            "16 native: ",
            "16 variable: mine",
            "16 local: argument, in serve()",
            "16 local: shared, in serve()",
            "16 traceback: sys.exception()",
            "16 local: <loop>, in work()",
        ];
        wanted.sort_unstable();
        assert_eq!(entries(at(&report, "held")), wanted);
        assert!(at(&report, "held").to_string().contains("gc.unfreeze(); gc.collect()"));
    });
}

#[test]
fn a_prompt_keeps_its_last_result_and_its_last_error() {
    each_python(|rig, interpreter| {
        let typed = "from job import *\nArray()\n(lambda held: 1 / 0)(Array())\nmark('held')\n";
        script(rig, "");
        fs::write(rig.sandbox.path("typed"), typed).unwrap();
        let input = fs::File::open(rig.sandbox.path("typed")).unwrap();
        support::succeeded(&rig.run(&[]).args([interpreter, "-i"]).stdin(input).output().unwrap());
        let report = rig.report();
        if !has_notice(&report, "no lines") {
            let found = entries(at(&report, "held"));
            assert!(
                found[0].starts_with("16 traceback: sys.last_") && found[1..] == ["16 variable: builtins._"],
                "{found:?}"
            );
        }
    });
}

#[test]
#[ignore = "needs IPython"]
fn each_cells_output_is_named_once_and_its_remedy_frees_it() {
    let rig = Rig::new();
    script(&rig, "");
    let shell = "import sys, IPython; shell = IPython.InteractiveShell.instance()\nfor c in sys.argv[1:]: shell.run_cell(c, True)";
    let remedy =
        ["get_ipython().run_line_magic('reset', '-f out')", "get_ipython().user_ns_hidden.update(_='', __='', ___='')"];
    let cells = ["from job import *", "Array()", "[Array()]", "kept = Array(); kept", &remedy.join("; ")];
    support::succeeded(&rig.run(&[]).args([python(), "-c", shell]).args(cells).output().unwrap());
    let report = rig.report();
    assert_eq!(
        entries(at(&report, "In[4]")),
        ["16 cache: Out[2]", "16 cache: Out[3][*]", "16 variable: kept and Out[4]"]
    );
    let advised = at(&report, "In[4]")["gpu"][0]["references"].to_string();
    assert!(remedy.iter().all(|line| advised.contains(line)), "{advised}");
    assert_eq!(entries(at(&report, "In[5]")), ["16 variable: kept"]);
}

#[test]
fn an_inspection_runs_none_of_the_jobs_code_and_keeps_nothing_alive() {
    let source = "
        import weakref
        class Trap(dict):
            def fire(self, *_): os._exit(3)
            __getattribute__ = __iter__ = __len__ = __repr__ = __eq__ = __bool__ = items = fire
        trap = Trap(held=Array()); alive = weakref.ref(dict.get(trap, 'held'))
        counts = lambda: (sys.getrefcount(trap), sys.getrefcount(alive()))
        before = counts(); mark('held'); assert counts() == before
        del trap; assert alive() is None
    ";
    each_python(|rig, interpreter| {
        let report = report_of(rig, interpreter, source);
        assert!(has_notice(&report, "no lines") || entries(at(&report, "held")) == ["16 variable: trap['held']"]);
    });
}

#[test]
fn a_job_answers_whatever_its_main_thread_waits_in() {
    let rig = Rig::new();
    let join =
        "import threading; worker = threading.Thread(target=time.sleep, args=(60,)); worker.start(); worker.join()";
    for wait in ["time.sleep(60)", "input()", join, "while True: pass"] {
        let job = Running::start(&rig, &format!("kept = Array()\nprint(os.getpid(), flush=True)\n{wait}"));
        assert_eq!(entries(&job.inspected(&rig)), ["16 variable: kept"], "{wait}");
        assert!(support::succeeded(&job.inspect(&rig, &[])).contains("del kept"));
    }
}

#[test]
fn a_job_that_cannot_answer_says_why_within_seconds() {
    let rig = Rig::new();
    let hog = "kept = Array()\nos.write(1, b'%d\\n' % os.getpid())\nwhile True: ctypes.PyDLL(None).sleep(60)";
    let job = Running::start(&rig, hog);
    let is_asleep =
        || support::proc_text(job.pid as u32, "syscall").starts_with(&format!("{} ", libc::SYS_clock_nanosleep));
    support::wait_for("the job to sleep with Python's lock held", || is_asleep().then_some(()));
    for reason in ["has kept Python's lock", "it is stopped"] {
        let start = Instant::now();
        let answer = job.inspect(&rig, &[]);
        assert!(!answer.status.success() && stderr(&answer).contains(reason), "{}", stderr(&answer));
        assert!(start.elapsed() < Duration::from_secs(5));
        kill(Pid::from_raw(job.pid), Signal::SIGSTOP).unwrap();
    }
}

#[test]
fn a_job_with_no_framework_is_listed_with_no_references() {
    let rig = Rig::new();
    let job = Running::start(&rig, "del sys.modules['cupy']; kept = Array(); print(os.getpid(), flush=True); input()");
    let process = job.inspected(&rig);
    assert!(process["pid"] == job.pid && mib(&process["gpu"][0]["bands"]["workspace"]) == 16, "{process}");
}

#[test]
fn the_pid_of_run_stands_for_its_job() {
    let rig = Rig::new();
    let job = Running::start(&rig, "kept = Array(); print(os.getpid(), flush=True); input()");
    let said = support::succeeded(&rig.sandbox.vramscope(&["inspect", &job.run.id().to_string()]).output().unwrap());
    assert!(said.contains("del kept"), "{said}");
}

#[test]
fn trying_to_free_memory_is_answered_with_no_mark() {
    let rig = Rig::new();
    let source = "
        import gc
        from arrays import Array
        old = Array(); mark('old'); new = old; del old
        gc.collect(); pause(); os._exit(0)
    ";
    script(&rig, "");
    let mut job = Paused::start(&rig, &[], python(), source);
    job.resume_when("the new name", |report| report["processes"][0]["gpu"][0]["references"][0]["paths"][0] == "new");
    assert_eq!(entries(&job.finish(0)["processes"][0]), ["16 variable: new"]);
}

#[test]
fn a_mark_refreshes_every_process_of_the_run() {
    let source = "
        import subprocess
        if sys.argv[1:]:
            while name := sys.stdin.readline().strip(): globals()[name] = Array(); print(flush=True)
            sys.exit()
        rank = subprocess.Popen([sys.executable, __file__, 'rank'], stdin=-1, stdout=-1, text=True, bufsize=1)
        for name in ('first', 'second'):
            print(name, file=rank.stdin); rank.stdout.readline(); mark(name)
    ";
    let report = report_of(&Rig::new(), python(), source);
    let of_rank = |mark| everyone_at(&report, mark).iter().map(entries).max().unwrap();
    assert_eq!(of_rank("first"), ["16 variable: first"]);
    assert_eq!(of_rank("second"), ["16 variable: first", "16 variable: second"]);
}

#[test]
fn an_inspection_with_no_room_stops_and_says_so() {
    let source = "
        import resource
        kept = Array(); mark('whole')
        size = int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + 48 * MiB, resource.RLIM_INFINITY)); mark('short')
    ";
    let report = report_of(&Rig::new(), python(), source);
    assert_eq!(entries(at(&report, "whole")), ["16 variable: kept"]);
    assert_eq!(entries(at(&report, "short")), ["16 uninspected: "]);
    assert_eq!(at(&report, "short")["gpu"][0]["inspection"]["cut_short"], "memory-cap");
}

#[test]
fn an_agent_that_cannot_be_loaded_is_a_notice() {
    let rig = Rig::new();
    let report = rig.python(
        "
        def forbid(event, arguments):
            if event == 'compile' and 'vramscope' in str(arguments[1]): raise RuntimeError
        sys.addaudithook(forbid); sys.modules['cupy'] = None
        context(); mark('m')
        ",
    );
    assert!(has_notice(&report, "agent's start failed with RuntimeError"), "{}", report["notices"]);
}

#[test]
fn a_slow_mark_makes_no_other_process_drop_events() {
    let report = Rig::new().python(
        "
        import mmap
        if (child := os.fork()) == 0:
            context(); pool = segment(64 * MiB); open('churning', 'w')
            # Many rings' worth, but no more than the collector keeps for later, however slow the machine.
            for _ in range(2000): os.path.exists('marked') or (churn(pool, MiB, 100), time.sleep(0.002))
            os._exit(0)
        regions = [mmap.mmap(-1, 4096) for _ in range(50_000)]
        wait_for('churning')
        for _ in range(3): mark('slow')
        open('marked', 'w'); os.wait()
        ",
    );
    assert_eq!(items(&report["marks"]).len(), 3);
    assert!(!has_notice(&report, "dropped"), "{}", report["notices"]);
}
