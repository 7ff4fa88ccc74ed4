//! A job that runs out of host memory, or of /dev/shm.

use std::{fs, path::PathBuf, process::Output};

use serde_json::Value;

use super::{
    finding, items, mib,
    plain_python::Plain,
    python, stderr,
    support::{self, Sandbox, assert_has},
};

/// A memory cgroup of the test's own.
struct Cgroup(PathBuf);

impl Cgroup {
    fn new(name: &str, limit: &str) -> Option<Self> {
        let versions = [("/sys/fs/cgroup/memory", "memory.limit_in_bytes"), ("/sys/fs/cgroup", "memory.max")];
        versions.into_iter().find_map(|(mount, file)| {
            let folder = PathBuf::from(format!("{mount}/vramscope-test-{}-{name}", std::process::id()));
            let group = fs::create_dir(&folder).ok().map(|()| Self(folder))?;
            let _ = fs::write(group.0.join("memory.swap.max"), "0");
            (group.0.join(file).exists() && fs::write(group.0.join(file), limit).is_ok()).then_some(group)
        })
    }

    fn run(&self, sandbox: &Sandbox, source: &str) -> Output {
        fs::write(sandbox.path("job.py"), textwrap::dedent(source).trim_start()).unwrap();
        let job = format!("echo $$ > {}/cgroup.procs; exec {} job.py", self.0.display(), python());
        sandbox.vramscope(&["run", "--no-tui", "--", "sh", "-c", &job]).output().unwrap()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

/// The summary of a job that is killed at 400 MiB, and the finding on the process that was.
fn killed(name: &str, source: &str) -> Option<(String, Value)> {
    let Some(group) = Cgroup::new(name, "400M") else {
        support::skip_unsupported("no memory cgroup can be made here");
        return None;
    };
    let sandbox = Sandbox::new();
    let summary = stderr(&group.run(&sandbox, source));
    assert_has(&sandbox.stdout(&["report"]), &["out-of-memory killer"]);
    let report = sandbox.json(&["report", "--json"]);
    let victim = items(&report["processes"]).iter().find(|process| process["exit"]["oom_killed"] == true).unwrap();
    Some((summary, finding(victim, "failed-allocation").unwrap().clone()))
}

#[test]
fn a_killed_job_is_told_what_was_growing_before_what_is_larger() {
    let source = "
        import time
        table = [b't' * (1 << 20) for _ in range(220)]; time.sleep(1)
        seen = []
        for _ in range(1_000): seen.append(b's' * (1 << 20)); time.sleep(0.01)
    ";
    let Some((summary, found)) = killed("growing", source) else { return };
    assert_has(
        &summary,
        &["out-of-memory killer", "Its cgroup allows 400 MiB", "is held by seen", "job.py:4", "Keep less in seen"],
    );
    let text = found["text"].as_str().unwrap();
    assert!(text.find("seen").unwrap() < text.find("table").unwrap(), "{text}");
}

#[test]
fn a_job_that_one_allocation_kills_is_told_its_line() {
    let Some((summary, _)) = killed("at-once", "import time; time.sleep(0.5)\nballast = b'x' * (1 << 30)") else {
        return;
    };
    assert_has(&summary, &["is from job.py:2", "Take less at once"]);
}

#[test]
fn the_worker_that_was_growing_is_named_though_its_parent_is_killed() {
    let source = "
        import os, time
        parent = os.getpid()
        if not os.fork():
            cache = {}; time.sleep(1.5)
            while os.getppid() == parent and len(cache) < 1_000: cache[len(cache)] = b'c' * (1 << 20); time.sleep(0.01)
            os._exit(0)
        weights = b'w' * (240 << 20); os.wait()
    ";
    let Some((summary, _)) = killed("worker", source) else { return };
    assert_has(&summary, &["was growing most", "is held by cache", "job.py:5"]);
}

#[test]
fn an_inspection_with_little_room_left_does_not_kill_the_job() {
    let Some(group) = Cgroup::new("tight", "300M") else {
        return support::skip_unsupported("no memory cgroup can be made here");
    };
    // A whole walk of these lists would take more than the 20 MiB that are left.
    let source = "
        import ctypes, time
        def rss(): return int(open('/proc/self/statm').read().split()[1]) >> 8
        rows = []
        while rss() < 280: rows += [[] for _ in range(20_000)]; time.sleep(0.002)
        time.sleep(0.2); ctypes.CDLL(None).vramscope_mark(b'full'); print('alive')
    ";
    assert_eq!(
        support::succeeded(&group.run(&Sandbox::new(), &format!("\n        import gc; gc.disable(){source}"))),
        "alive\n"
    );
}

#[test]
fn an_inspection_does_not_take_a_job_over_its_budget() {
    let sandbox = Sandbox::new();
    let job = "import gc, time; gc.disable(); rows = []\n\
        while int(open('/proc/self/statm').read().split()[1]) >> 8 < 280: rows += [[] for _ in range(20_000)]\n\
        time.sleep(0.5)";
    sandbox.stdout(&["run", "--no-tui", "--budget", "host=305MiB", "--", python(), "-c", job]);
}

/// Three deleted files of 48 MiB: one open in both processes, one open in the child, and one only mapped.
const SHARED: &str = "
    import ctypes, tempfile
    def made():
        file = tempfile.TemporaryFile(dir='/dev/shm'); os.posix_fallocate(file.fileno(), 0, 48 * MiB); return file
    both, (ready, tell), (end, _end) = made(), os.pipe(), os.pipe()
    if not os.fork():
        own = made(); os.close(_end); os.write(tell, b'x'); os.read(end, 1); os._exit(0)
    with made() as closed: ctypes.CDLL(None).mmap(None, ctypes.c_size_t(48 * MiB), 1, 1, closed.fileno(), None)
    os.read(ready, 1); serve()
";

#[test]
fn each_of_a_jobs_files_in_dev_shm_counts_once_traced_or_watched() {
    let (traced, watched) = (Plain::start(true, python(), SHARED), Plain::start(false, python(), SHARED));
    let once = watched.sandbox.json(&["--once", "--json", "-p", &watched.pid]);
    let parent =
        items(&once["processes"]).iter().find(|process| process["pid"].as_u64() == watched.pid.parse().ok()).unwrap();
    for process in [&traced.inspect(), parent] {
        let found = finding(process, "shared-memory").unwrap();
        assert_eq!(mib(&found["bytes"]), 144);
        assert_has(found["text"].as_str().unwrap(), &["/dev/shm (3, of up to 48 MiB)", "No RSS shows 96 MiB"]);
    }
}

#[test]
fn a_small_dev_shm_that_the_job_nearly_filled_leads_its_summary() {
    let sandbox = Sandbox::new();
    let job = format!(
        "import os, subprocess; file = open('/dev/shm/torch_1', 'wb'); os.posix_fallocate(file.fileno(), 0, 56 << 20)\n\
         subprocess.run(['{}', 'inspect', str(os.getpid())]); file.close(); os.remove(file.name)",
        support::BINARY
    );
    fs::write(sandbox.path("job.py"), job).unwrap();
    let mounted = |then: &str| {
        let line = format!("mount -t tmpfs -o size=64m none /dev/shm && {then}");
        sandbox.command("unshare").args(["-m", "sh", "-c", &line]).output().unwrap()
    };
    if !mounted("true").status.success() {
        return support::skip_unsupported("no mount namespace can be made here");
    }
    let summary = stderr(&mounted(&format!("{} run --no-tui -- {} job.py", support::BINARY, python())));
    assert_has(&summary, &["had up to 56 MiB of tensors", "8.0 MiB of 64 MiB free", "--shm-size=2g"]);
}
