//! The job of a run with a screen keeps its input, its output, its signals and its status.

use std::{fs, os::unix::process::ExitStatusExt};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{
    support::{Sandbox, skip_unsupported, wait_for},
    tty::Tty,
};

/// Writes its parent's PID, and waits for a file `go` or for the sandbox to go.
const WAIT: &str = "echo $PPID > parent; echo waiting; while [ ! -e go ] && [ -e home ]; do sleep 0.05; done";
/// 48 MB.
const FLOOD: &str = "yes 'step 1 loss 0.123456789' | head -n 2000000 && echo last line && touch finished";

fn start(sandbox: &Sandbox, job: &str) -> Tty {
    fs::write(sandbox.path("job.sh"), job).unwrap();
    Tty::vramscope(sandbox, &["run", "--record", "job.vrs", "--", "sh", "job.sh"])
}

fn read(sandbox: &Sandbox, name: &str) -> String {
    wait_for(name, || fs::read_to_string(sandbox.path(name)).ok().filter(|text| text.ends_with('\n'))).trim().into()
}

fn go(sandbox: &Sandbox) {
    fs::write(sandbox.path("go"), "").unwrap();
}

#[test]
fn piped_input_reaches_the_job_and_keys_reach_the_screen() {
    let sandbox = Sandbox::new();
    let mut tty = Tty::script(&sandbox, "seq 3 | $V run -- sh -c 'echo read $(wc -l) lines'");
    tty.expect(&["read 3 lines", "job ended with status 0"]);
    tty.quit();
}

#[test]
fn the_log_is_bounded_and_keeps_its_end() {
    let sandbox = Sandbox::new();
    let mut tty = start(&sandbox, FLOOD);
    tty.expect(&["job ended with status 0", "last line"]);
    assert!(fs::metadata(sandbox.path("job.vrs.log")).unwrap().len() <= 32 << 20);
}

#[test]
fn a_full_disk_fails_no_print() {
    let sandbox = Sandbox::new();
    let mount = "mount -t tmpfs -o size=5m,mode=700 none state";
    if !sandbox.command("unshare").args(["-rm", "sh", "-c", mount]).status().is_ok_and(|status| status.success()) {
        return skip_unsupported("no mount namespace can be made here");
    }
    fs::write(sandbox.path("job.sh"), format!("cat /dev/zero > state/filler; {FLOOD}")).unwrap();
    let mut tty = Tty::script(&sandbox, &format!("exec unshare -rm sh -c '{mount}; exec $V run -- sh job.sh'"));
    wait_for("the job's end", || {
        tty.read();
        sandbox.path("finished").exists().then_some(())
    });
    tty.signal(Signal::SIGTERM);
    tty.exit();
}

#[test]
fn a_stopped_or_killed_collector_costs_neither_output_nor_status() {
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        let sandbox = Sandbox::new();
        let mut tty = start(&sandbox, &format!("{WAIT}; {FLOOD}; echo $$ > job; exit 7"));
        tty.expect(&["waiting"]);
        let collector = Pid::from_raw(read(&sandbox, "parent").parse().unwrap());
        kill(collector, signal).unwrap();
        go(&sandbox);
        let job = read(&sandbox, "job");
        assert!(sandbox.path("finished").exists());
        if signal == Signal::SIGSTOP {
            kill(collector, Signal::SIGCONT).unwrap();
        }
        wait_for("the job to be reaped", || fs::metadata(format!("/proc/{job}")).err());
        tty.signal(Signal::SIGTERM);
        assert_eq!(tty.exit().code(), Some(7), "{signal}");
    }
}

#[test]
fn signals_to_run_reach_the_job_whose_end_then_closes_the_screen() {
    let sandbox = Sandbox::new();
    let mut tty = start(&sandbox, &format!("trap 'echo got USR1' USR1; trap 'exit 23' TERM; {WAIT}"));
    tty.expect(&["waiting"]);
    tty.signal(Signal::SIGUSR1);
    tty.expect(&["got USR1", "live"]);
    tty.signal(Signal::SIGTERM);
    assert_eq!(tty.exit().code(), Some(23));
    assert!(tty.is_restored());
}

#[test]
fn an_ended_job_gives_its_status_however_the_screen_ends() {
    for signal in [Some(Signal::SIGTERM), Some(Signal::SIGINT), Some(Signal::SIGHUP), None] {
        let sandbox = Sandbox::new();
        let mut tty = start(&sandbox, "exit 7");
        tty.expect(&["job ended with status 7"]);
        match signal {
            Some(signal) => tty.signal(signal),
            None => tty.hang_up(),
        }
        assert_eq!(tty.exit().code(), Some(7), "{signal:?}");
    }
}

#[test]
fn a_recording_that_cannot_be_written_is_said_and_leaves_the_status_alone() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("job.sh"), WAIT).unwrap();
    let mut tty = Tty::script(&sandbox, "ulimit -f 1; exec $V run -- sh job.sh");
    tty.expect(&["The recording cannot be written"]);
    go(&sandbox);
    tty.expect(&["cut short"]);
    tty.press("q");
    assert_eq!(tty.exit().code(), Some(0));
    assert!(tty.has("could not be written"));
}

#[test]
fn ctrl_c_stops_a_shells_loop() {
    for (flag, keys) in [("--no-tui", "\x03"), ("--ascii", "\x03y")] {
        let sandbox = Sandbox::new();
        let line =
            format!("for i in 1 2; do touch started$i; $V run {flag} -- sh -c 'echo up now; exec sleep 60'; done");
        let mut tty = Tty::start(&sandbox, &["bash", "-c", &line], (80, 24));
        tty.wait_until("the job", |tty| tty.text().lines().any(|line| line.trim() == "up now"));
        tty.press(keys);
        if flag != "--no-tui" {
            tty.expect(&["job ended with status 130"]);
            tty.press("q");
        }
        assert_eq!(tty.exit().signal(), Some(libc::SIGINT));
        assert!(!sandbox.path("started2").exists());
    }
}
