//! PyTorch's counters, read from outside a process that has the stand-in allocator loaded.

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::{
    rig::*,
    support::{Gpu, MIB, Sandbox, wait_for},
};

fn torch(sandbox: &Sandbox, devices: u32, variables: &[(&str, &str)], flags: &[&str]) -> Python {
    sandbox.install("c10_cuda.c", "libc10_cuda.so", flags);
    let mut python = Python::start(sandbox, variables);
    python.run(&format!("c10 = ctypes.CDLL('libc10_cuda.so'); c10.standin_init({devices}); pool = c10.standin_set"));
    python
}

/// Allocated and cached MiB, on each of the process's GPUs.
fn pools(report: &Value, pid: u32) -> Vec<(u64, u64)> {
    let band = |usage: &Value, name| mib(&usage["bands"][name]).unwrap();
    let pool = |usage| (band(usage, "model") + band(usage, "workspace"), band(usage, "cached"));
    list(&row(report, pid)["gpu"]).iter().map(pool).collect()
}

#[test]
fn cached_is_exact_and_the_findings_tell_what_would_come_back() {
    let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
    let mut job = torch(&sandbox, 1, &[], &[]);
    job.run("pool(0, 1500, 2000, 0); pool(0, 1200, 2000, 300)");
    sandbox.hold(0, job.pid(), 2700 * MIB);
    let report = once(&sandbox, &[]);
    assert_eq!(pools(&report, job.pid()), [(1200, 800)]);
    let [cache, pinned] = ["allocator-cache", "fragmentation"].map(|kind| finding(row(&report, job.pid()), kind));
    assert_eq!([mib(&cache["bytes"]), mib(&pinned["bytes"])], [Some(500), Some(300)]);
    assert!(cache["text"].as_str().unwrap().starts_with("~500 MiB"));
}

#[test]
fn a_pool_is_found_untouched_emptied_or_with_its_statistics_reset() {
    // The second layout is PyTorch 2.16's.
    for flags in [&[][..], &["-DGAP=3", "-DBETWEEN=4"]] {
        let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
        let mut job = torch(&sandbox, 1, &[], flags);
        sandbox.hold(0, job.pid(), 2700 * MIB);
        for (code, expected) in [
            ("pool(0, 1024, 1024, 0)", (1024, 0)),
            ("pool(0, 0, 0, 0)", (0, 0)),
            ("pool(0, 600, 800, 0); c10.standin_reset_accumulated(0); pool(0, 100, 800, 0)", (100, 700)),
        ] {
            job.run(code);
            assert_eq!(pools(&once(&sandbox, &[]), job.pid()), [expected], "{flags:?}: {code}");
        }
    }
}

#[test]
fn counters_at_another_offset_are_found_by_their_shape() {
    let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
    let mut job = torch(&sandbox, 1, &[], &["-DGAP=7"]);
    job.run("pool(0, 1500, 2000, 10); pool(0, 1200, 2000, 0)");
    sandbox.hold(0, job.pid(), 2700 * MIB);
    assert_eq!(pools(&once(&sandbox, &[]), job.pid()), [(1200, 800)]);
}

#[test]
fn the_later_counters_are_found_past_a_hash_map() {
    for between in [1, 4, 5, 8] {
        let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
        let mut job = torch(&sandbox, 1, &[], &[&format!("-DBETWEEN={between}")]);
        sandbox.hold(0, job.pid(), 2700 * MIB);
        for code in ["pool(0, 1500, 2000, 0); pool(0, 1200, 2000, 300)", "c10.standin_reset_accumulated(0)"] {
            job.run(code);
            let report = once(&sandbox, &[]);
            let found = ["allocator-cache", "fragmentation"].map(|kind| finding(row(&report, job.pid()), kind));
            assert_eq!(found.map(|it| mib(&it["bytes"])), [Some(500), Some(300)], "{between}: {code}");
            assert!(!has_notice(&report, "lays out"));
        }
    }
}

#[test]
fn an_unknown_layout_has_a_notice_for_as_long_as_its_job_is_there() {
    for (flag, expected) in [("-DBETWEEN=40", (1200, 800)), ("-DGAP=100", (0, 0))] {
        let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
        let mut job = torch(&sandbox, 1, &[], &[flag]);
        sandbox.hold(0, job.pid(), 2700 * MIB);
        assert!(!has_notice(&once(&sandbox, &[]), "lays out"), "nothing is allocated yet");
        job.run("pool(0, 1500, 2000, 0); pool(0, 1200, 2000, 300)");
        let report = once(&sandbox, &[]);
        assert_notices(&report, "lays out its counters");
        assert_eq!(pools(&report, job.pid()), [expected]);
        assert!(finding(row(&report, job.pid()), "allocator-cache").is_null());
        let recorder = Recorder::start(&sandbox, &[]);
        recorder.until("the notice", |report| has_notice(report, "lays out"));
        drop(job);
        sandbox.set_gpu(0, &Gpu::default());
        recorder.until("its withdrawal", |report| !has_notice(report, "lays out"));
    }
}

#[test]
fn counters_larger_than_the_total_are_discarded() {
    let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
    let mut job = torch(&sandbox, 1, &[], &[]);
    job.run("pool(0, 1500, 2000, 0)");
    sandbox.hold(0, job.pid(), 700 * MIB);
    assert_eq!(mib(&row(&once(&sandbox, &[]), job.pid())["gpu"][0]["bands"]["unattributed"]), Some(700));
}

#[test]
fn pools_go_to_the_right_gpu_when_cuda_numbers_them_otherwise() {
    let sandbox = Sandbox::with_gpus(&[Gpu::default(), Gpu::default(), Gpu::default()]);
    let mut job = torch(&sandbox, 2, &[("CUDA_VISIBLE_DEVICES", "2,0")], &[]);
    job.run("pool(0, 10, 20, 0); pool(1, 30, 100, 0)");
    for gpu in [0, 2] {
        sandbox.hold(gpu, job.pid(), 700 * MIB);
    }
    assert_eq!(pools(&once(&sandbox, &[]), job.pid()), [(30, 70), (10, 10)]);
    assert_eq!(pools(&once(&sandbox, &["-o", "2"]), job.pid()), [(10, 10)]);
}

#[test]
fn an_unused_ordinal_is_not_given_its_neighbours_pool() {
    let sandbox = Sandbox::with_gpus(&[Gpu::default(), Gpu::default()]);
    let mut job = torch(&sandbox, 2, &[], &[]);
    job.run("pool(1, 50, 100, 0); pool(1, 30, 100, 0)");
    sandbox.hold(0, job.pid(), 600 * MIB);
    sandbox.hold(1, job.pid(), 700 * MIB);
    assert_eq!(pools(&once(&sandbox, &[]), job.pid()), [(0, 0), (30, 70)]);
}

#[test]
fn a_pool_that_starts_late_is_followed_and_one_lost_to_an_exec_is_dropped() {
    let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
    let mut job = torch(&sandbox, 1, &[], &[]);
    let pid = job.pid();
    sandbox.hold(0, pid, 3000 * MIB);
    let recorder = Recorder::start(&sandbox, &[]);
    recorder.until("the process", |report| held(report, pid) == Some(3000));
    job.run("pool(0, 1500, 2000, 0)");
    recorder.until("the pool", |report| pools(report, pid) == [(1500, 500)]);
    job.run("pool(0, 100, 2400, 0)");
    recorder.until("the change", |report| pools(report, pid) == [(100, 2300)]);
    job.run("print('null', flush=True); os.execvp('sleep', ['sleep', '600'])");
    recorder.until("the exec", |report| pools(report, pid) == [(0, 0)] && row(report, pid)["command"] == "sleep 600");
}

#[test]
fn a_job_whose_rss_only_wavers_is_read_25_times_a_second_which_sees_50_ms_of_use() {
    let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
    let mut job = torch(&sandbox, 1, &[], &[]);
    let pid = job.pid();
    job.run("pool(0, 100, 2000, 0)");
    sandbox.hold(0, pid, 3000 * MIB);
    let recorder = Recorder::start(&sandbox, &[]);
    recorder.until("the pool", |report| pools(report, pid) == [(100, 1900)]);
    // The stand-in logs each poll of the device as `m`.
    sandbox.script("calls", "");
    job.run(
        "import mmap\n\
         def polls(): return open('standin/calls').read().count('m')\n\
         def spike(size): pool(0, size, 2000, 0); time.sleep(0.05); pool(0, 100, 2000, 0)\n\
         def waver():\n \
          before, began = polls(), time.monotonic()\n \
          for size in range(1, 100): held = mmap.mmap(-1, size << 12); held.write(bytes(size << 12)); time.sleep(0.02)\n \
          return (polls() - before) / (time.monotonic() - began)",
    );
    wait_for("25 polls a second", || (20.0..30.0).contains(&job.run("answer = waver()").as_f64()?).then_some(()));
    let in_use = || mib(&row(&sandbox.json(&["report", "--json", &recorder.file]), pid)["gpu"][0]["peak_in_use"]);
    let mut size = 1000;
    let mut next_is_seen = || {
        size += 1;
        job.run(&format!("spike({size})"));
        let began = Instant::now();
        wait_for("a verdict", || match in_use() {
            seen if seen == Some(1000 + size) => Some(true),
            _ => (began.elapsed() > Duration::from_secs(2)).then_some(false),
        })
    };
    // On a busy machine one can be missed.
    wait_for("four spikes in a row", || (0..4).all(|_| next_is_seen()).then_some(()));
}

#[test]
fn a_pool_that_is_always_being_resized_costs_one_listing_in_40_ms() {
    let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
    let mut job = torch(&sandbox, 1, &[], &[]);
    let pid = job.pid();
    job.run("pool(0, 100, 2000, 0)");
    sandbox.hold(0, pid, 3000 * MIB);
    let recorder = Recorder::start(&sandbox, &[]);
    recorder.until("the pool", |report| pools(report, pid) == [(100, 1900)]);
    // The stand-in logs each list as `l`.
    sandbox.script("calls", "");
    job.run(&format!(
        "def lists(): return open('standin/calls').read().count('l')\n\
         def churn(seconds):\n \
          before, began, size = lists(), time.monotonic(), 0\n \
          while time.monotonic() < began + seconds:\n  \
           size = (size + 2) % 500\n  \
           open('next', 'w').write(str((3000 + size) << 20)); os.rename('next', 'standin/usage/0/{pid}')\n  \
           pool(0, 100, 2000 + size, 0); time.sleep(0.01)\n \
          return (lists() - before) / (time.monotonic() - began)\n\
         churn(2.5)"
    ));
    // A pause on a busy machine brings the quick pace back for a while. Asking twice in a tick would make it 50.
    wait_for("25 lists a second", || {
        (20.0..33.0).contains(&job.run("answer = churn(3)").as_f64().unwrap()).then_some(())
    });
}

#[test]
fn what_a_job_held_is_still_attributed_after_it_has_exited() {
    let sandbox = Sandbox::with_gpus(&[]);
    let mut job = torch(&sandbox, 1, &[], &[]);
    let pid = job.pid();
    job.run("pool(0, 1500, 2000, 0)");
    sandbox.set_gpu(0, &Gpu::default().holding(pid, 3000 * MIB));
    let recorder = Recorder::start(&sandbox, &[]);
    recorder.until("the pool", |report| pools(report, pid) == [(1500, 500)]);
    // Freeing a large heap makes the exit slow, as a GPU's context does.
    job.run("kept = b'x' * (400 << 20)");
    drop(job);
    let report = recorder.until("the exit", |report| list(&report["processes"]).iter().any(|it| !it["exit"].is_null()));
    let exited = rows(&report, pid).into_iter().find(|row| !row["exit"].is_null()).unwrap();
    assert_eq!(mib(&exited["gpu"][0]["bands"]["cached"]), Some(500));
}
