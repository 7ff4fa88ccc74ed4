//! Odd drivers and odd GPUs: each ends in a right figure, or a sentence on what is missing.

use std::fs;

use serde_json::Value;

use crate::{
    rig::*,
    support::{GIB, Gpu, Holder, MIB, NOT_AVAILABLE, Sandbox, status, wait_for},
};

#[test]
fn a_reading_has_the_devices_figures_and_each_process() {
    let sandbox = Sandbox::with_gpus(&[]);
    let job = sandbox.sleeper();
    sandbox.set_gpu(0, &Gpu { busy: 87, unlisted: 300 * MIB, ..Gpu::default() }.holding(job.pid(), 700 * MIB));
    let report = once(&sandbox, &[]);
    let device = &report["devices"][0];
    let figures = ["total", "reserved", "used", "unlisted"].map(|key| mib(&device[key]).unwrap());
    assert_eq!(
        (figures, &device["busy"], &device["uuid"]),
        ([80 << 10, 512, 1000, 300], &87.into(), &Gpu::uuid(0).into())
    );
    assert_eq!(row(&report, job.pid())["command"], "sleep 600");
    assert_eq!(mib(&row(&report, job.pid())["gpu"][0]["bands"]["unattributed"]), Some(700));
    assert_notices(&report, "vramscope probe");
}

#[test]
fn with_no_library_it_says_so_and_shows_the_largest_processes() {
    let sandbox = Sandbox::new();
    let report = once(&sandbox, &[]);
    assert_notices(&report, "libnvidia-ml.so.1 was not found");
    assert_eq!(list(&report["devices"]).len(), 0);
    assert!((1..=12).contains(&pids(&report).len()));
    assert!(list(&report["processes"]).iter().any(|process| process["host"]["total"].as_u64() > Some(MIB)));
    Recorder::start(&sandbox, &[]).until("the largest processes", |report| !pids(report).is_empty());
}

#[test]
fn a_driver_that_does_not_start_says_why() {
    let sandbox = Sandbox::with_gpus(&[]);
    let job = sandbox.sleeper();
    for (error, words) in [
        (status::VERSION_MISMATCH, "do not match"),
        (status::DRIVER_NOT_LOADED, "is not loaded"),
        (status::NO_PERMISSION, "refuses this user"),
        (0, "finds no GPU"),
    ] {
        sandbox.set_driver("580.1", error);
        let report = once(&sandbox, &["-p", &job.pid().to_string()]);
        assert_notices(&report, words);
        assert_eq!(pids(&report), [job.pid()]);
    }
}

#[test]
fn driver_470_is_read_through_the_older_entry_points() {
    let sandbox = Sandbox::with_gpus(&[]);
    sandbox.install("nvml.c", "libnvidia-ml.so.1", &["-DLEGACY"]);
    sandbox.set_driver("470.256.02", 0);
    let jobs = [holder_of_a_device_file(&sandbox), holder_of_a_device_file(&sandbox)];
    sandbox.set_gpu(0, &Gpu::default().holding(jobs[0].pid(), 700 * MIB).holding(jobs[1].pid(), 100 * MIB));
    let report = once(&sandbox, &[]);
    assert_eq!(jobs.each_ref().map(|job| held(&report, job.pid())), [Some(700), Some(100)]);
    assert_eq!((mib(&report["devices"][0]["used"]), &report["devices"][0]["reserved"]), (Some(1312), &Value::Null));
}

#[test]
fn the_wider_records_of_driver_535_are_read_right() {
    let sandbox = Sandbox::with_gpus(&[]);
    sandbox.set_driver("535.54.03", 0);
    let jobs = [holder_of_a_device_file(&sandbox), holder_of_a_device_file(&sandbox)];
    sandbox.set_gpu(0, &Gpu::default().holding(jobs[0].pid(), 700 * MIB).holding(jobs[1].pid(), 100 * MIB));
    let report = once(&sandbox, &[]);
    assert_eq!(jobs.each_ref().map(|job| held(&report, job.pid())), [Some(700), Some(100)]);
}

/// In a container, an old driver's PID is believed only of a process that has the driver mapped.
fn holder_of_a_device_file(sandbox: &Sandbox) -> Python {
    let mut python = Python::start(sandbox, &[]);
    python.run(
        "file = open(f'libcuda.so.{os.getpid()}', 'w+b'); file.truncate(4096); kept = mmap.mmap(file.fileno(), 0)",
    );
    python
}

#[test]
fn a_lost_or_forbidden_gpu_hides_no_other_and_gives_no_false_zero() {
    let faulty = |error| Gpu { error, ..Gpu::default() };
    let sandbox = Sandbox::with_gpus(&[faulty(status::GPU_IS_LOST), faulty(status::NO_PERMISSION), Gpu::default()]);
    let job = sandbox.sleeper();
    sandbox.hold(2, job.pid(), GIB);
    let report = once(&sandbox, &[]);
    assert_eq!(held(&report, job.pid()), Some(1024));
    assert_eq!([0, 1, 2].map(|index| mib(&report["devices"][index]["used"])), [None, None, Some(1024)]);
    assert_notices(&report, "GPU 0 is lost");
    assert_notices(&report, "GPU 1 is forbidden");
}

#[test]
fn a_gpu_that_is_lost_while_watched_comes_back_after_a_reset() {
    let sandbox = Sandbox::with_gpus(&[Gpu { unlisted: GIB, ..Gpu::default() }]);
    let recorder = Recorder::start(&sandbox, &[]);
    recorder.until("a reading", |report| report["devices"][0]["used"] == GIB);
    sandbox.set_gpu(0, &Gpu { error: status::GPU_IS_LOST, ..Gpu::default() });
    recorder.until("the loss", |report| has_notice(report, "GPU 0 is lost") && report["devices"][0]["used"].is_null());
    sandbox.set_gpu(0, &Gpu::default());
    recorder.until("its return", |report| !has_notice(report, "lost") && report["devices"][0]["used"] == 0);
}

#[test]
fn a_hung_call_makes_one_gpu_stale_and_holds_up_nothing_else() {
    let sandbox = Sandbox::with_gpus(&[Gpu::default(), Gpu::default()]);
    let mut python = Python::start(&sandbox, &[]);
    let pid = python.pid();
    sandbox.hold(1, pid, GIB);
    let recorder = Recorder::start(&sandbox, &[]);
    recorder.until("a reading", |report| held(report, pid) == Some(1024));

    sandbox.set_gpu(0, &Gpu { hangs: true, ..Gpu::default() });
    recorder.until("the notice", |report| has_notice(report, "GPU 0 is not answering, so its data is stale"));
    sandbox.hold(1, pid, 2 * GIB);
    python.run("kept = b'x' * (100 << 20)");
    recorder.until("the other GPU and the host", |report| {
        held(report, pid) == Some(2048) && mib(&row(report, pid)["host"]["total"]) > Some(100)
    });

    sandbox.set_gpu(0, &Gpu { unlisted: GIB, ..Gpu::default() });
    recorder.until("the recovery", |report| !has_notice(report, "stale") && report["devices"][0]["used"] == GIB);
    sandbox.set_gpu(0, &Gpu { hangs: true, ..Gpu::default() });
    recorder.until("the notice again", |report| has_notice(report, "stale"));
    assert_eq!(recorder.stop()["complete"], true);
}

#[test]
fn one_reading_returns_though_a_gpu_hangs() {
    let sandbox = Sandbox::with_gpus(&[Gpu { hangs: true, ..Gpu::default() }, Gpu::default()]);
    let job = sandbox.sleeper();
    sandbox.hold(1, job.pid(), GIB);
    let report = once(&sandbox, &[]);
    assert_eq!(held(&report, job.pid()), Some(1024));
    assert_notices(&report, "GPU 0 is not answering");
}

#[test]
fn the_host_is_watched_while_the_driver_hangs_at_its_start() {
    let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
    sandbox.script("driver", "version 580.1\nhangs 1\n");
    let job = sandbox.sleeper();
    let recorder = Recorder::start(&sandbox, &["-p", &job.pid().to_string()]);
    recorder.until("the notice", |report| has_notice(report, "has not answered yet") && pids(report) == [job.pid()]);
    sandbox.set_driver("580.1", 0);
    recorder.until("the device", |report| !has_notice(report, "answered") && report["devices"][0]["used"] == 0);
}

#[test]
fn a_figure_that_the_driver_lacks_is_null_with_a_reason() {
    let sandbox = Sandbox::with_gpus(&[]);
    let job = sandbox.sleeper();
    let wsl = Gpu { unlisted: GIB, ..Gpu::default() }.holding(job.pid(), NOT_AVAILABLE);
    sandbox.set_gpu(0, &wsl);
    let report = once(&sandbox, &[]);
    let process = row(&report, job.pid());
    assert_eq!((&process["gpu"][0]["device"], &process["gpu"][0]["total"]), (&0.into(), &Value::Null));
    assert!(process["host"]["total"].as_u64() > Some(0) && report["devices"][0]["unlisted"].is_null());
    assert_notices(&report, "as under WSL");

    sandbox.set_gpu(0, &Gpu { memory_error: status::NOT_SUPPORTED, ..Gpu::default() }.holding(job.pid(), GIB));
    let report = once(&sandbox, &[]);
    let ram = procfs::Current::current().map(|it: procfs::Meminfo| it.mem_total).unwrap();
    assert!(report["devices"][0]["total"] == ram && report["devices"][0]["shares_host_memory"] == true);
    assert_eq!(held(&report, job.pid()), Some(1024));

    sandbox.set_gpu(0, &Gpu { list_error: status::NOT_SUPPORTED, ..wsl });
    let report = once(&sandbox, &[]);
    assert_eq!(report["devices"][0]["used"], GIB);
    assert_notices(&report, "does not list its processes");
}

#[test]
fn mig_instances_are_summed_past_empty_slots() {
    let sandbox = Sandbox::with_gpus(&[]);
    let jobs = [sandbox.sleeper(), sandbox.sleeper()];
    let holder = |job: usize, slot| Holder { list: "compute", pid: jobs[job].pid(), bytes: GIB, mig_slot: Some(slot) };
    let holders = vec![holder(0, 0), holder(0, 3), holder(1, 3)];
    sandbox.set_gpu(0, &Gpu { total: 10 * GIB, mig_slots: 0b1001, holders, ..Gpu::default() });
    let report = once(&sandbox, &[]);
    assert_eq!(jobs.each_ref().map(|job| held(&report, job.pid())), [Some(2048), Some(1024)]);
    assert_eq!(["total", "used"].map(|key| mib(&report["devices"][0][key])), [Some(20 << 10), Some(3 << 10)]);
    assert_notices(&report, "MIG");
}

#[test]
fn graphics_and_mps_clients_are_shown_and_a_pid_in_two_lists_counts_once() {
    let sandbox = Sandbox::with_gpus(&[]);
    let jobs = [sandbox.sleeper(), sandbox.sleeper(), sandbox.sleeper()];
    let [both, drawing, client] = jobs.each_ref().map(crate::support::Job::pid);
    let gpu = Gpu::default().holding(both, GIB).listing("graphics", both, GIB);
    sandbox.set_gpu(0, &gpu.listing("graphics", drawing, 64 * MIB).listing("mps", client, 200 * MIB));
    let report = once(&sandbox, &[]);
    assert_eq!([both, drawing, client].map(|pid| held(&report, pid)), [Some(1024), Some(64), Some(200)]);
    assert_eq!(report["devices"][0]["unlisted"], 0);
}

#[test]
fn a_list_that_grows_between_calls_is_asked_for_again() {
    let sandbox = Sandbox::with_gpus(&[Gpu { outgrows: 3, ..Gpu::default() }]);
    let job = sandbox.sleeper();
    sandbox.hold(0, job.pid(), GIB);
    assert_eq!(held(&once(&sandbox, &[]), job.pid()), Some(1024));
}

#[test]
fn a_steady_gpu_is_polled_far_more_often_than_it_is_listed() {
    let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
    let job = sandbox.sleeper();
    sandbox.hold(0, job.pid(), GIB);
    sandbox.script("calls", "");
    let _recorder = Recorder::start(&sandbox, &[]);
    let calls =
        wait_for("polls", || fs::read_to_string(sandbox.path("standin/calls")).ok().filter(|calls| calls.len() > 120));
    assert!(calls.contains("mmmm") && calls.matches("ml").count() > 1, "{calls}");
}
