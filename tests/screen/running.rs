//! The screen of `vramscope run`.

use std::fs;

use crate::{
    support::{Sandbox, wait_for},
    tty::Tty,
};

/// Prints, and then waits for a file `stop`, or for the sandbox to go.
const JOB: &str = r"trap 'echo interrupted; exit 130' INT; printf '\033]0;title\007\033[31mstep one\033[0m\n'
while [ ! -e stop ] && [ -e home ]; do sleep 0.1; done; echo step two; exit 7";

fn running(sandbox: &Sandbox) -> Tty {
    fs::write(sandbox.path("job.sh"), JOB).unwrap();
    let mut tty = Tty::vramscope(sandbox, &["run", "--record", "job.vrs", "--", "sh", "job.sh"]);
    tty.expect(&["live", "traced", "Output", "step one", "q detach"]);
    tty
}

fn stop(sandbox: &Sandbox) {
    fs::write(sandbox.path("stop"), "").unwrap();
}

#[test]
fn the_output_is_shown_harmless_and_the_screen_stays_when_the_job_has_ended() {
    let sandbox = Sandbox::new();
    let mut tty = running(&sandbox);
    assert!(!String::from_utf8_lossy(&tty.bytes).contains("]0;title"));
    stop(&sandbox);
    tty.expect(&["job ended with status 7", "step two", "q quit"]);
    tty.press("q");
    assert_eq!(tty.exit().code(), Some(7));
    assert!(tty.is_restored());
}

#[test]
fn a_python_with_no_cuda_is_woken_though_the_collector_waits_for_it_as_its_parent() {
    let sandbox = Sandbox::new();
    let job = "import os, time\nkept = b'x' * (40 << 20); print('HOLDING'.lower())\n\
        while os.path.exists('home') and not os.path.exists('stop'): time.sleep(0.1)\nexit(7)";
    let mut tty = Tty::vramscope(&sandbox, &["run", "--record", "job.vrs", "--", crate::support::python(), "-c", job]);
    tty.expect(&["live", "holding"]);
    let pid = sandbox.report_when("job.vrs", "the job", |report| report["job"].is_object())["job"]["pid"].to_string();
    for _ in 0..3 {
        assert!(sandbox.stdout(&["inspect", &pid]).contains("40 MiB  kept"));
    }
    stop(&sandbox);
    tty.expect(&["job ended with status 7"]);
}

#[test]
fn ctrl_c_asks_and_only_a_yes_interrupts_the_job() {
    let sandbox = Sandbox::new();
    let mut tty = running(&sandbox);
    tty.press("\x03");
    tty.expect(&["Interrupt the job?"]);
    tty.press("n");
    tty.expect(&["live", "q detach"]);
    tty.press("\x03y");
    tty.expect(&["interrupted", "job ended with status 130"]);
}

#[test]
fn a_mark_dropped_from_the_screen_is_in_the_recording() {
    let sandbox = Sandbox::new();
    let mut tty = running(&sandbox);
    tty.press("m");
    tty.expect(&["┴"]);
    stop(&sandbox);
    tty.expect(&["job ended with status 7"]);
    assert_eq!(sandbox.json(&["report", "--json", "job.vrs"])["marks"][0]["name"], "mark 1");
}

#[test]
fn q_detaches_and_replay_returns_to_the_run() {
    let sandbox = Sandbox::new();
    let mut tty = running(&sandbox);
    tty.press("q");
    assert!(tty.exit().success() && tty.is_restored() && tty.has("To return"));

    let mut tty = Tty::vramscope(&sandbox, &["replay", "job.vrs"]);
    tty.expect(&["live", "step one", "q detach"]);
    stop(&sandbox);
    tty.expect(&["job ended with status 7"]);
    tty.quit();
}

#[test]
fn a_run_goes_on_recording_when_its_terminal_goes() {
    let sandbox = Sandbox::new();
    let mut tty = running(&sandbox);
    tty.hang_up();
    tty.exit();
    stop(&sandbox);
    wait_for("the end of the job", || {
        let mut tty = Tty::vramscope(&sandbox, &["replay", "job.vrs"]);
        tty.expect(&["? help"]);
        tty.press("\x1b[F");
        tty.wait_until("the latest moment", |tty| !tty.has("paused"));
        tty.has("job ended with status 7").then_some(())
    });
}
