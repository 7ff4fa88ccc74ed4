//! A whole job's host memory: shared and copied pages, budgets, and growth by thread.

use std::process::Output;

use serde_json::Value;

use super::{
    Rig, at, everyone_at, items, lines, mib, python, stderr,
    support::{self, BINARY},
};

/// `workers(work)` forks three that do `work` when told to by `go()`, and stay until the job ends.
/// `truth()` is the job's PSS in MiB, by the kernel.
const FAMILY: &str = "
import mmap
pids = [os.getpid()]; (start, started), (finished, finish), (end, _end) = os.pipe(), os.pipe(), os.pipe()
def workers(work):
    for _ in range(3):
        pids.append(os.fork())
        if not pids[-1]:
            os.close(_end); os.read(start, 1); kept = work(); os.write(finish, b'x'); os.read(end, 1); os._exit(0)
    time.sleep(1)
def go():
    os.write(started, b'xxx')
    for _ in range(3): os.read(finished, 1)
def truth():
    return sum(int(l.split()[1]) for p in pids for l in open(f'/proc/{p}/smaps_rollup') if l[:4] == 'Pss:') >> 10
def write(pages):
    for at in range(0, len(pages), 4096): pages[at] = 1
def read(pages):
    for at in range(0, len(pages), 4096): pages[at]
";
const COPY: &str = "heap = bytearray(b'x') * (100 * MiB); workers(lambda: write(heap))";
const MAP: &str = "segment = mmap.mmap(-1, 200 * MiB); write(segment); workers(lambda: read(segment))";
const ALLOCATE: &str = "heap = bytearray(b'x') * (100 * MiB); workers(lambda: b'y' * (100 * MiB))";
/// So many mappings that `smaps` cannot be read again for seconds.
const SLOW_SMAPS: &str = "many = [mmap.mmap(-1, 4096, mmap.MAP_PRIVATE, 1 + n % 2 * 2) for n in range(8_000)]";

fn run(rig: &Rig, flags: &[&str], job: &str) -> Output {
    rig.run(flags).args([python(), rig.script(&format!("{FAMILY}{job}"))]).output().unwrap()
}

fn sum(processes: &[Value], key: &str) -> u64 {
    processes.iter().filter(|it| it["exit"].is_null() && it["host"][key].is_u64()).map(|it| mib(&it["host"][key])).sum()
}

#[track_caller]
fn assert_near(found: u64, truth: u64, percent: u64) {
    assert!(found.abs_diff(truth) * 100 <= truth * percent, "{found} MiB, where the kernel has {truth}");
}

fn copied(processes: &[Value]) -> Option<u64> {
    processes.iter().find_map(|process| super::finding(process, "copy-on-write")).map(|found| mib(&found["bytes"]))
}

#[test]
fn a_mark_reads_every_process_afresh() {
    for (job, copies) in [(COPY, true), (MAP, false), (ALLOCATE, false)] {
        let rig = Rig::new();
        let truth = support::succeeded(&run(&rig, &[], &format!("{job}; go(); mark('now'); print(truth())")));
        let report = rig.report();
        assert_near(sum(everyone_at(&report, "now"), "pss"), truth.trim().parse().unwrap(), 5);
        let copied = copied(everyone_at(&report, "now"));
        assert_eq!(copied.is_some(), copies, "{job}: {copied:?}");
        copied.inspect(|&copied| assert_near(copied, 300, 5));
    }
}

#[test]
fn pss_follows_a_change_that_no_rss_shows_even_where_smaps_is_slow() {
    for (before, job) in [("", COPY), ("", MAP), (SLOW_SMAPS, COPY)] {
        let rig = Rig::new();
        // The recording is copied, so that nothing later is in it. It has two seconds, and one for a busy machine.
        let job = format!(
            "{before}\n{job}; go(); time.sleep(3); print(truth())
open('then.vrs', 'wb').write(open(os.environ['VRAMSCOPE_RECORDING'], 'rb').read())"
        );
        let truth = support::succeeded(&run(&rig, &[], &job));
        let report = rig.sandbox.json(&["report", "--json", "then.vrs"]);
        assert_near(sum(items(&report["processes"]), "pss"), truth.trim().parse().unwrap(), 10);
        if !before.is_empty() {
            assert!(items(&report["processes"]).iter().any(|it| it["host"]["pss_estimated"] == true));
        }
    }
}

#[test]
fn a_budget_counts_copied_pages_and_shared_ones_once() {
    let slow = format!("{SLOW_SMAPS}\n{COPY}");
    for (job, limit, status) in [(COPY, 350, 3), (COPY, 480, 0), (MAP, 280, 0), (ALLOCATE, 350, 3), (&slow, 350, 3)] {
        let held = if job == slow { 6 } else { 2 };
        let output =
            run(&Rig::new(), &["--budget", &format!("host={limit}MiB")], &format!("{job}; go(); time.sleep({held})"));
        assert_eq!(output.status.code(), Some(status), "{job}: {}", stderr(&output));
    }
}

#[test]
fn a_budget_needs_no_disk() {
    let (rig, job) = (Rig::new(), format!("{ALLOCATE}; go(); time.sleep(1)"));
    let output = run(&rig, &["--record", "/dev/null", "--budget", "host=350MiB"], &job);
    assert_eq!(output.status.code(), Some(3), "{}", stderr(&output));
    let line = format!("ulimit -f 1; exec {BINARY} run --no-tui --budget host=350MiB -- {} job.py", python());
    let output = rig.sandbox.command("sh").args(["-c", &line]).output().unwrap();
    assert_eq!(output.status.code(), Some(3), "{}", stderr(&output));
    assert!(stderr(&output).contains("could not be written"));
}

#[test]
fn a_budget_does_not_pass_over_a_stopped_collector() {
    let job =
        "mark('start'); it = collector(); os.kill(it, signal.SIGSTOP); time.sleep(0.5); os.kill(it, signal.SIGCONT)";
    let output = run(&Rig::new(), &["--budget", "host=1GiB"], job);
    assert_eq!(output.status.code(), Some(1));
    assert!(stderr(&output).contains("not measured") && !stderr(&output).contains("Within"), "{}", stderr(&output));
}

#[test]
fn a_budget_leaves_out_what_the_caller_ran_before() {
    let line =
        format!("{} -c 'b\"x\" * (200 << 20)'; exec {BINARY} run --no-tui --budget host=100MiB -- true", python());
    support::succeeded(&Rig::new().sandbox.command("sh").args(["-c", &line]).output().unwrap());
}

#[test]
fn growth_goes_to_the_line_of_the_thread_that_caused_it() {
    let versions = std::env::var("TEST_PYTHONS").unwrap_or_default();
    for interpreter in versions.split_whitespace().chain([python()]) {
        let rig = Rig::new();
        // Line 4 leaks on a thread of Python's. At line 10 a native thread reads 60 MiB while the main one sleeps.
        let script = rig.script(
            "
            import threading; kept = []; libc = ctypes.CDLL(None)
            def leak():
                for _ in range(20): kept.append(b'x' * (5 * MiB)); time.sleep(0.05)
                time.sleep(0.3)
            thread = threading.Thread(target=leak); time.sleep(0.3); thread.start()
            thread.join()
            file = open('text', 'w+b'); file.writelines([b'x' * 4096] * 15_360); file.write(bytes(1)); file.flush()
            import mmap; text = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE); start = ctypes.c_char.from_buffer(text)
            libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, libc.strlen, ctypes.byref(start)); time.sleep(0.5)
            mark('end')
            ",
        );
        support::succeeded(&rig.run(&[]).args([interpreter, script]).output().unwrap());
        let report = rig.report();
        let host = &at(&report, "end")["host"];
        let of = |line: &str| lines(host).into_iter().find(|(place, _)| place == line).map_or(0, |(_, bytes)| bytes);
        assert!(of("job.py:4") >= 80 && of("job.py:7") < 10, "{interpreter}: {:?}", lines(host));
        assert!(
            mib(&host["total"]) > 160 && of("job.py:10") + of("job.py:11") < 10,
            "{interpreter}: {:?}",
            lines(host)
        );
    }
}
