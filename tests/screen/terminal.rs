//! Odd terminals, and every way of leaving one.

use std::{
    fs,
    os::unix::process::ExitStatusExt,
    thread,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;

use crate::{
    support::{BINARY, GIB, Gpu, Job, Sandbox, wait_for},
    tty::Tty,
};

/// One GPU, of which a sleeping process holds 2 GiB.
pub fn machine() -> (Sandbox, Job) {
    let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
    let job = sandbox.sleeper();
    sandbox.hold(0, job.pid(), 2 * GIB);
    (sandbox, job)
}

pub const DRAWN: &[&str] = &["live", "peak 2.00 GiB", "total 2.00 2.00", "q quit"];

fn watching(sandbox: &Sandbox) -> Tty {
    let mut tty = Tty::vramscope(sandbox, &[]);
    tty.expect(DRAWN);
    assert!(!tty.is_restored());
    tty
}

fn is_stopped(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains("(stopped)")
}

#[test]
fn q_and_ctrl_c_restore_the_terminal() {
    let (sandbox, _job) = machine();
    for key in ["q", "\x03"] {
        let mut tty = watching(&sandbox);
        tty.press(key);
        assert!(tty.exit().success() && tty.is_restored());
    }
}

#[test]
fn a_signal_restores_the_terminal_and_is_the_cause_of_death() {
    let (sandbox, _job) = machine();
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let mut tty = watching(&sandbox);
        tty.signal(signal);
        assert_eq!(tty.exit().signal(), Some(signal as i32));
        assert!(tty.is_restored());
    }
}

#[test]
fn ctrl_z_restores_the_terminal_and_continuing_redraws_it() {
    let (sandbox, _job) = machine();
    let mut tty = watching(&sandbox);
    for by_key in [true, false] {
        if by_key {
            tty.press("\x1a");
        } else {
            tty.signal(Signal::SIGTSTP);
        }
        tty.wait_until("it to stop", |tty| is_stopped(tty.pid()) && tty.is_restored());
        tty.signal(Signal::SIGCONT);
        tty.expect(DRAWN);
    }
    tty.quit();
}

#[test]
fn a_watcher_exits_when_its_terminal_goes_even_with_no_sighup() {
    let (sandbox, _job) = machine();
    // Only the session's leader is sent SIGHUP, and in the second case that is a shell which ignores it.
    for script in ["exec $V", "trap '' HUP; $V; exit"] {
        let mut tty = Tty::script(&sandbox, script);
        tty.expect(DRAWN);
        tty.hang_up();
        // The fallback for a program that is stuck would end it with a signal.
        assert!(tty.exit().success());
    }
}

#[test]
fn it_starts_at_any_size_and_follows_resizes() {
    let (sandbox, _job) = machine();
    let mut tty = Tty::start(&sandbox, &[BINARY], (1, 1));
    tty.wait_until("the first frame", |tty| tty.screen().alternate_screen());
    for (columns, rows) in [(2, 2), (400, 1), (1, 120), (20, 5), (400, 120), (79, 23), (160, 48), (80, 24)] {
        tty.resize(columns, rows);
        let drawn = |tty: &Tty| {
            let text = tty.text();
            let row = |index| text.split('\n').nth(index).unwrap_or_default();
            row(usize::from(rows) - 1).contains("q quit") && row(0).chars().count() == usize::from(columns) - 1
        };
        if columns >= 70 && rows >= 20 {
            tty.wait_until(&format!("{columns}x{rows}"), drawn);
        }
    }
    tty.expect(DRAWN);
    tty.quit();
}

#[test]
fn a_terminal_with_no_size_is_taken_for_80_by_24() {
    let (sandbox, _job) = machine();
    Tty::start(&sandbox, &[BINARY], (0, 0)).expect(DRAWN);
}

#[test]
fn a_dumb_terminal_and_a_closed_pipe_get_plain_text() {
    let (sandbox, _job) = machine();
    for script in [
        "TERM=dumb $V",
        "($V; echo $? > status) | head -1; exit $(cat status)",
        "($V; echo $? > status) | true; exit $(cat status)",
    ] {
        let mut tty = Tty::script(&sandbox, script);
        assert!(tty.exit().success(), "{script}");
        assert!(!tty.bytes.contains(&0x1b) && !tty.has("panicked"), "{script}");
        assert!(tty.has("sleep 600") || script.contains('|'), "{script}");
    }
}

/// The parameters of every colour that was set.
fn colours(tty: &Tty) -> Vec<String> {
    let output = String::from_utf8_lossy(&tty.bytes).into_owned();
    let codes = output.split("\x1b[").filter_map(|code| code.split_once('m')).map(|(parameters, _)| parameters);
    codes.filter(|code| code.starts_with("38;") || code.contains("48;")).map(String::from).collect()
}

#[test]
fn each_terminal_gets_only_the_colours_and_glyphs_that_it_has() {
    let (sandbox, _job) = machine();
    let drawn = |settings: &str| {
        let mut tty = Tty::script(&sandbox, &format!("exec env {settings}"));
        tty.expect(DRAWN);
        tty
    };
    assert!(colours(&drawn("COLORTERM=truecolor $V")).iter().any(|code| code.contains("38;2;0;114;178")));
    assert!(colours(&drawn("$V")).iter().all(|code| !code.contains("8;2;")));
    assert_eq!(colours(&drawn("NO_COLOR=1 $V")), [""; 0]);
    for term in ["linux", "screen"] {
        let tty = drawn(&format!("TERM={term} $V"));
        let basic = |code: &String| code.split(';').nth(2).unwrap().parse::<u8>().unwrap() < 16;
        assert!(!colours(&tty).is_empty() && colours(&tty).iter().all(basic), "{term}");
        assert!(!tty.text().contains(|glyph| ('▁'..='▇').contains(&glyph)), "{term}");
    }
    for settings in ["$V --ascii", "LC_ALL=C $V", "LANG=en_US.ISO-8859-1 $V"] {
        let tty = drawn(settings);
        assert!(tty.bytes.is_ascii() && tty.has("## model") && tty.has("== context"), "{settings}");
    }
}

#[test]
fn wide_characters_and_escape_codes_in_a_name_keep_the_layout() {
    let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
    let mut command = sandbox.command("sleep");
    let job = Job::start(std::os::unix::process::CommandExt::arg0(command.arg("600"), "学習\x1b[2J"));
    let name = format!("/proc/{}/cmdline", job.pid());
    wait_for("the job to start", || fs::read(&name).ok().filter(|words| words.starts_with("学".as_bytes())));
    sandbox.hold(0, job.pid(), 2 * GIB);
    let mut tty = Tty::start(&sandbox, &[BINARY], (120, 24));
    tty.expect(&["学習", "[2J", "total 2.00 2.00"]);
    let row = tty.text().lines().position(|row| row.contains("学習")).unwrap() as u16;
    assert_eq!(tty.screen().contents_between(row, 112, row, 119), "watched");
    tty.quit();
}

#[test]
fn while_nothing_changes_it_writes_at_most_200_bytes_a_second() {
    let (sandbox, job) = machine();
    let mut tty = Tty::start(&sandbox, &[BINARY], (160, 48));
    tty.expect(DRAWN);
    // A step in the timeline, which moves across the screen as time passes.
    sandbox.hold(0, job.pid(), GIB);
    tty.expect(&["total 1.00 2.00"]);
    let settled = Instant::now() + Duration::from_secs(2);
    tty.wait_until("the details that follow a change", |_| Instant::now() > settled);
    let before = tty.bytes.len();
    // The axis never stands still: it tells the time more often than the whole chart can be paid for.
    let clock = |tty: &Tty| tty.text().split(" now ").find_map(|rest| rest.split('s').next()?.parse::<u32>().ok());
    let mut times = std::collections::BTreeSet::new();
    while settled.elapsed() < Duration::from_secs(6) {
        thread::sleep(Duration::from_millis(100));
        tty.read();
        times.extend(clock(&tty));
    }
    assert!(times.len() >= 4, "{times:?}");
    let rate = (tty.bytes.len() - before) as f64 / settled.elapsed().as_secs_f64();
    assert!(rate <= 200.0, "{rate} B/s");
}
