//! A second vramscope sees a traced run in full.

use crate::{
    rig::*,
    support::{Gpu, Sandbox, wait_for},
};

fn traced(sandbox: &Sandbox) -> (Python, u32) {
    let mut run =
        Python::from(sandbox.vramscope(&["run", "--no-tui", "--", "python3"]).stderr(std::process::Stdio::null()));
    let pid = number(&run.run("mark = ctypes.CDLL(None).vramscope_mark; answer = os.getpid()"));
    (run, pid)
}

#[test]
fn a_run_that_began_earlier_is_shown_once_with_its_marks_and_its_peak() {
    let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
    let (mut run, pid) = traced(&sandbox);
    run.run("spike = b'x' * (100 << 20); mark(b'high'); del spike; mark(b'low')");
    let watched = pid.to_string();
    let is_whole = |report: &serde_json::Value| list(&report["marks"]).len() == 2;
    let recorder = Recorder::start(&sandbox, &["-p", &watched]);
    let reading = wait_for("the run", || Some(once(&sandbox, &["-p", &watched])).filter(is_whole));
    for report in [reading, recorder.until("the run", is_whole)] {
        let (process, high) = (row(&report, pid), &report["marks"][0]);
        assert_eq!(process["traced"], true);
        assert!(
            mib(&process["host"]["peak"]["total"]) > Some(100) && mib(&row(high, pid)["host"]["total"]) > Some(100)
        );
        let times =
            [&high["time"], &report["marks"][1]["time"], &report["duration"]].map(|time| time.as_f64().unwrap());
        assert!(times[0] > 0.0 && times.is_sorted(), "{times:?}");
    }
    let other = sandbox.sleeper();
    assert_eq!(pids(&once(&sandbox, &["-p", &other.pid().to_string()])), [other.pid()]);
}

#[test]
fn a_run_that_begins_later_joins_and_leaves() {
    let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
    let recorder = Recorder::start(&sandbox, &[]);
    recorder.until("a reading", |report| report["devices"][0]["used"] == 0);
    let (mut run, pid) = traced(&sandbox);
    sandbox.hold(0, pid, 1 << 30);
    run.run("mark(b'ready')");
    recorder.until("the run", |report| row(report, pid)["traced"] == true && report["marks"][0]["name"] == "ready");
    drop(run.job.0.stdin.take());
    let report = recorder.until("its exit", |report| !row(report, pid)["exit"].is_null());
    assert_eq!(row(&report, pid)["exit"]["status"], 0);
    assert_eq!(report["complete"], false);
}
