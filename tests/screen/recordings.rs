//! The screen over recordings: finished, piped, and of a run that is going on.

use std::fs;

use nix::sys::signal::Signal;

use crate::{
    support::{GIB, Job, MIB, Sandbox, wait_for},
    terminal::{DRAWN, machine},
    tty::Tty,
};

#[test]
fn a_piped_recording_is_a_live_view_with_keys_from_the_terminal() {
    let (sandbox, job) = machine();
    let mut tty = Tty::script(&sandbox, "$V record - | $V replay -");
    tty.expect(DRAWN);
    sandbox.hold(0, job.pid(), 3 * GIB);
    tty.expect(&["total 3072 3072"]);
    tty.press("\r");
    tty.expect(&["GPU 0 as of"]);
    tty.quit();
}

#[test]
fn a_growing_file_is_followed_and_silence_and_a_sudden_end_are_said() {
    let (sandbox, job) = machine();
    let recorder = Job::start(&mut sandbox.vramscope(&["record", "live.vrs"]));
    wait_for("the recording", || fs::metadata(sandbox.path("live.vrs")).ok().filter(|file| file.len() > 0));
    let mut tty = Tty::vramscope(&sandbox, &["replay", "live.vrs"]);
    tty.expect(DRAWN);
    sandbox.hold(0, job.pid(), 512 * MIB);
    tty.expect(&["total 512 2048"]);
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(recorder.pid() as i32), Signal::SIGSTOP).unwrap();
    tty.expect(&["stale: no data for"]);
    drop(recorder);
    tty.expect(&["cut short after", "total 512 2048"]);
    tty.quit();
}

#[test]
fn what_is_no_recording_gets_a_plain_error_and_leaves_the_terminal_alone() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("notes.txt"), "not a recording\n".repeat(50)).unwrap();
    for script in
        ["$V replay missing.vrs", "$V replay notes.txt", "$V replay - < notes.txt", "$V replay -", "$V replay ."]
    {
        let mut tty = Tty::script(&sandbox, script);
        assert_eq!(tty.exit().code(), Some(1), "{script}");
        assert!(tty.has("vramscope: cannot read") && !tty.bytes.contains(&0x1b), "{script}");
    }
}
