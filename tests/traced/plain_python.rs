//! Python with no CUDA, on a machine with no driver: it answers requests, and keeps no thread for them.

use std::fs;

use serde_json::Value;

use super::{
    items,
    support::{self, Job, Sandbox, proc_text, python, wait_for},
};

/// `serve()` prints the PID, and then runs each line of its input. `rss()` is in MiB.
const START: &str = "
import os, sys, time
MiB = 1 << 20
def rss(): return int(open('/proc/self/statm').read().split()[1]) * os.sysconf('SC_PAGE_SIZE') >> 20
def serve():
    print(os.getpid(), flush=True)
    for line in sys.stdin: print(eval(line), flush=True)
";

pub struct Plain {
    pub sandbox: Sandbox,
    pub job: Job,
    /// The process that calls `serve()`.
    pub pid: String,
}

impl Plain {
    pub fn start(is_traced: bool, interpreter: &str, source: &str) -> Self {
        let sandbox = Sandbox::new();
        fs::write(sandbox.path("job.py"), format!("{START}{}", textwrap::dedent(source))).unwrap();
        let run = ["run", "--no-tui", "--", interpreter];
        let mut command = if is_traced { sandbox.vramscope(&run) } else { sandbox.command(interpreter) };
        let mut job = Job::start_piped(command.arg("job.py").stderr(fs::File::create(sandbox.path("errors")).unwrap()));
        let pid = job.read_line().unwrap();
        Self { sandbox, job, pid }
    }

    /// The process, as `inspect` gives it.
    pub fn inspect(&self) -> Value {
        let processes = self.sandbox.json(&["inspect", "--json", &self.pid])["processes"].take();
        items(&processes).iter().find(|process| process["pid"].as_u64() == self.pid.parse().ok()).unwrap().clone()
    }

    pub fn number(&mut self, expression: &str) -> u64 {
        self.job.ask(expression).parse().unwrap()
    }

    fn wait_for_one_thread(&self) {
        let status = || proc_text(self.pid.parse().unwrap(), "status");
        wait_for("our thread to go", || status().contains("Threads:\t1\n").then_some(()));
    }
}

#[test]
fn a_worker_is_inspected_and_its_heap_is_trimmed_and_no_thread_stays() {
    let source = "
        if os.fork(): sys.exit(os.wait()[1])
        blocks = [b'x' * 60_000 for _ in range(2_000)]
        rows = b'r' * (30 * MiB + 9_000)
        del blocks[:-1]
        serve()
    ";
    for is_traced in [true, false] {
        let mut worker = Plain::start(is_traced, python(), source);
        let held = worker.inspect()["host"]["references"].take();
        assert!(items(&held).iter().any(|it| it["paths"][0] == "rows" && super::mib(&it["bytes"]) == 30), "{held}");
        let before = worker.number("rss()");
        let step = worker.sandbox.json(&["release", "--json", &worker.pid])["steps"][0].take();
        let returned = before - worker.number("rss()");
        assert!(returned > 100 && returned.abs_diff(super::mib(&step["promised"])) < 12, "{returned} MiB, {step}");
        worker.wait_for_one_thread();
    }
}

#[test]
fn a_job_that_forks_all_the_time_is_never_warned_of_threads() {
    let source = "
        import select, warnings
        print(os.getpid(), flush=True)
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter('always')
            while not select.select([0], [], [], 0)[0]:
                child = os.fork()
                if not child: os._exit(0)
                sum(range(50_000)); os.waitpid(child, 0)
        print([str(warning.message) for warning in warned], flush=True)
    ";
    for (interpreter, is_traced) in support::pythons().flat_map(|it| [(it, true), (it, false)]) {
        let mut forking = Plain::start(is_traced, interpreter, source);
        for _ in 0..4 {
            assert!(forking.inspect()["host"]["references"].is_array());
        }
        assert_eq!(forking.job.ask(""), "[]", "{interpreter}, traced: {is_traced}");
    }
}

#[test]
fn a_job_that_only_computes_is_inspected() {
    let source = "
        import signal
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit()); signal.alarm(60)
        print(os.getpid(), flush=True)
        while True: pass
    ";
    for interpreter in support::pythons() {
        let mut busy = Plain::start(true, interpreter, source);
        busy.inspect();
        busy.wait_for_one_thread();
        support::signal(busy.pid.parse().unwrap(), nix::sys::signal::Signal::SIGUSR1);
        assert!(busy.job.0.wait().unwrap().success());
    }
}

fn retained(process: &Value) -> u64 {
    super::finding(process, "malloc-retained").map_or(0, |found| super::mib(&found["bytes"]))
}

#[test]
fn what_threads_have_freed_is_returned_by_the_advice_though_madvise_has_split_their_arenas() {
    // The first free raises the size up to which blocks come from arenas. NumPy makes the same `madvise` call.
    let source = "
        import ctypes, threading
        libc, kept, all_done = ctypes.CDLL(None), [], threading.Barrier(4)
        bytes(8 * MiB)
        def work():
            frames = []
            for _ in range(16):
                frames.append(b'x' * (5 * MiB)); kept.append(b'x' * 50_000)
                libc.madvise(ctypes.c_void_p(id(frames[-1]) + 4096 & ~4095), 4 * MiB, 14)
            all_done.wait()
        threads = [threading.Thread(target=work) for _ in range(4)]
        [thread.start() for thread in threads]; [thread.join() for thread in threads]
        serve()
    ";
    let mut job = Plain::start(true, python(), source);
    let process = job.inspect();
    let remedy = super::finding(&process, "malloc-retained").unwrap()["remedy"].as_str().unwrap();
    let before = job.number("rss()");
    job.job.ask(remedy.split(' ').next().unwrap());
    let (promised, returned) = (retained(&process), before - job.number("rss()"));
    assert!(returned > 200 && promised.abs_diff(returned) * 20 < returned, "{promised} promised, {returned} returned");
    assert_eq!(retained(&job.inspect()), 0);
}

#[test]
fn a_heap_that_has_grown_since_malloc_was_last_asked_is_not_taken_for_free() {
    let source = "
        import ctypes, threading
        def keep(): global kept; kept = [b'x' * 60_000 for _ in range(2_000)]; serve()
        ctypes.CDLL(None).vramscope_mark(b'small')
        threading.Thread(target=keep).start()
    ";
    let job = Plain::start(true, python(), source);
    let cached = wait_for("a survey of the grown heap", || {
        let host = job.sandbox.json(&["report", "--json"])["processes"][0]["host"].take();
        (host["private"].as_u64() > Some(110 * support::MIB) && host["pss_estimated"] == false)
            .then(|| super::bands(&host)[4])
    });
    assert!(cached < 4, "{cached} MiB");
}

#[test]
fn free_heap_that_a_thread_has_used_again_is_no_longer_counted() {
    let source = "
        import ctypes, threading
        def work():
            blocks = [b'x' * 60_000 for _ in range(2_000)]; del blocks[:-1]
            ctypes.CDLL(None).vramscope_mark(b'free'); serve()
        thread = threading.Thread(target=work); thread.start(); thread.join()
    ";
    let mut job = Plain::start(true, python(), source);
    let cached = |job: &Plain| super::bands(&job.sandbox.json(&["report", "--json"])["processes"][0]["host"])[4];
    wait_for("the free heap", || (cached(&job) > 90).then_some(()));
    job.job.ask("len(again := globals().setdefault('again', [b'y' * 60_000 for _ in range(2_000)]))");
    wait_for("it to be seen in use", || (cached(&job) < 30).then_some(()));
}

#[test]
fn a_release_returns_what_it_promises_of_garbage_on_the_host() {
    let source = "
        import gc; gc.disable()
        class Node:
            def __init__(self): self.me, self.data = self, [b'x' * 50_000 for _ in range(1_000)]
            def __del__(self): threads.append(threading.get_ident())
        import threading; threads = []
        Node(); Node()
        serve()
    ";
    for (is_traced, source) in [(true, source.replace("__del__", "unused")), (false, source.into())] {
        let mut job = Plain::start(is_traced, python(), &source);
        let before = job.number("rss()");
        // Only the main thread may run a finaliser, so it must be awake.
        job.job.write_line(if is_traced { "0" } else { "any(time.sleep(0.01) or threads for _ in range(6_000))" });
        let steps = job.sandbox.json(&["release", "--json", &job.pid])["steps"].take();
        let step = items(&steps).iter().find(|step| step["name"] == "garbage").unwrap();
        job.job.read_line();
        let returned = before - job.number("rss()");
        assert!(returned > 85 && returned.abs_diff(super::mib(&step["promised"])) < 10, "{returned} MiB, {steps}");
        assert_eq!(job.job.ask("set(threads) <= {threading.get_ident()}"), "True");
    }
}

#[test]
fn an_object_that_the_job_drops_while_we_read_it_dies_on_the_main_thread_though_pythons_queue_is_full() {
    // After an attach, a release asks each of CuPy's streams whether it is capturing.
    let source = "
        import ctypes, threading, types
        threads = []
        class Stream:
            ptr = 1
            def is_capturing(self):
                while ctypes.pythonapi.Py_AddPendingCall(ctypes.CDLL(None).sched_yield, None) == 0: pass
                streams.clear()
            def __del__(self): threads.append(threading.get_ident())
        sys.modules['cupy.cuda'], streams = types.SimpleNamespace(Stream=Stream), [Stream()]
        serve()
    ";
    let mut job = Plain::start(false, python(), source);
    job.sandbox.stdout(&["release", "--dry-run", &job.pid]);
    wait_for("the stream to go", || {
        (job.number("len(threads)") == 1).then_some(()).or_else(|| job.inspect().as_null())
    });
    assert_eq!(job.job.ask("threads == [threading.get_ident()]"), "True");
}

#[test]
fn a_report_has_the_jobs_peak_by_pss_and_one_row_for_workers_that_are_alike() {
    // The peak is over by the time that the most processes are alive.
    let source = "
        shared, (end, _end) = b'x' * (100 * MiB), os.pipe()
        def start(count):
            for _ in range(count):
                if not os.fork(): os.close(_end); os.read(end, 1); os._exit(0)
        def hold(size): global held; held = b'y' * (size * MiB)
        def pss():
            pids = [os.getpid(), *open(f'/proc/self/task/{os.getpid()}/children').read().split()]
            return sum(int(l.split()[1]) for p in pids for l in open(f'/proc/{p}/smaps_rollup') if l[:4] == 'Pss:') >> 10
        start(2); serve()
    ";
    for is_traced in [true, false] {
        let mut job = Plain::start(is_traced, python(), source);
        job.inspect();
        let truth = job.number("hold(200) or time.sleep(0.2) or pss()");
        job.inspect();
        job.job.ask("hold(0) or start(3) or time.sleep(0.2)");
        job.inspect();
        let peak = job.sandbox.json(&["report", "--json"])["host_together"].take();
        assert!(super::mib(&peak["pss"]).abs_diff(truth) < 20 && peak["processes"] == 3, "{peak}, not {truth} MiB");
        support::assert_has(&job.sandbox.stdout(&["report"]), &["At its peak", "[5 alike]"]);
    }
}

#[test]
fn an_object_that_the_job_drops_while_we_read_it_does_not_die_in_a_capture() {
    // If it were an older graph, its end would make the capture fail.
    let source = "
        import ctypes, types
        deaths, driver = [], []
        class Stream:
            ptr = 1
            def is_capturing(self):
                streams.clear()
                driver[0].cuStreamBeginCapture_v2(None, 0)
            def __del__(self): deaths.append(1)
        sys.modules['cupy.cuda'], streams = types.SimpleNamespace(Stream=Stream), [Stream()]
        serve()
    ";
    let mut job = Plain::start(false, python(), source);
    let driver = job.sandbox.install_cuda(&[]).with_file_name("libcuda.so.1");
    job.job.ask(&format!("driver.append(ctypes.CDLL('{}'))", driver.display()));
    job.sandbox.vramscope(&["release", "--dry-run", &job.pid]).output().unwrap();
    job.inspect();
    assert_eq!([job.number("len(streams)"), job.number("len(deaths)")], [0, 0]);
    job.job.ask("driver[0].cuStreamEndCapture(None, None)");
    wait_for("the stream to go", || (job.number("len(deaths)") == 1).then_some(()).or_else(|| job.inspect().as_null()));
}
