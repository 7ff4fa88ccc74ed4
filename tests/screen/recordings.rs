//! The screen over recordings: finished, piped, and of a run that is going on.

use std::fs;

use nix::sys::signal::Signal;

use crate::{
    support::{BINARY, GIB, Job, MIB, Sandbox, wait_for},
    terminal::{DRAWN, machine},
    tty::Tty,
};

/// A made-up minute of one process, with two marks and a spike of one millisecond.
const RECORDING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/screen/made_up.vrs");

/// Less the findings, whose wording has tests of its own.
fn picture(tty: &Tty) -> String {
    let text = tty.text();
    text.lines().take_while(|row| !row.starts_with(" • ") && !row.starts_with(" ! ")).collect::<Vec<_>>().join("\n")
}

#[test]
fn a_recording_looks_as_it_did() {
    let sandbox = Sandbox::new();
    for (columns, rows) in [(80, 24), (160, 48)] {
        let mut tty = Tty::start(&sandbox, &[BINARY, "replay", RECORDING], (columns, rows));
        for (name, keys, last_words) in [
            ("end", "", "O sort t peak"),
            ("peak", "t", "Peak: 4.0 GiB, with 3.9 GiB in use, at 25.0 s."),
            ("details", "\r", "t peak ? help q quit"),
            ("comparison", "cnc", "train.py:30 main 1112 0 -1112"),
        ] {
            tty.press(keys);
            // The footer is painted last.
            tty.expect(&[last_words, if name == "comparison" { "t peak ? help q quit" } else { "" }]);
            insta::assert_snapshot!(format!("{name}_{columns}x{rows}"), picture(&tty));
        }
        tty.quit();
    }
}

#[test]
fn space_plays_a_recording_to_its_end() {
    let sandbox = Sandbox::new();
    let mut tty = Tty::vramscope(&sandbox, &["replay", RECORDING]);
    tty.expect(&["ended after"]);
    tty.press(" ");
    tty.expect(&["playing ×1"]);
    tty.press(">>>>>>>");
    tty.expect(&["ended after"]);
    tty.quit();
}

#[test]
fn piped_replay_prints_the_report() {
    let sandbox = Sandbox::new();
    let report = sandbox.stdout(&["report", RECORDING]);
    assert!(report.contains("4.0 GiB"));
    assert_eq!(sandbox.stdout(&["replay", RECORDING]), report);
}

#[test]
fn a_piped_recording_is_a_live_view_with_keys_from_the_terminal() {
    let (sandbox, job) = machine();
    let mut tty = Tty::script(&sandbox, "$V record - | $V replay -");
    tty.expect(DRAWN);
    sandbox.hold(0, job.pid(), 3 * GIB);
    tty.expect(&["total 3.00 3.00"]);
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
    tty.expect(&["total 0.50 2.00"]);
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(recorder.pid() as i32), Signal::SIGSTOP).unwrap();
    tty.expect(&["stale: no data for"]);
    drop(recorder);
    tty.expect(&["cut short after", "total 0.50 2.00"]);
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
