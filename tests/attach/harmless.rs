//! A job goes on as it would have, whatever it was doing and whatever becomes of the loader.

use std::{
    env, fs,
    io::Write,
    path::Path,
    process::{Command, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;

use crate::{
    LIBRARY, LIBRARY_FILE, LIBRARY_FLAGS, PROGRAM, Running, as_loader,
    attach::{self, Reason},
    has_library, load, proc_text, signal,
    support::{compile, skip, wait_for},
};

/// Each round is a new process, so that each is a real `dlopen`.
const ROUNDS: u32 = 50;

fn load_into_each(rounds: u32, start: impl Fn() -> Running, end: impl Fn(Running)) {
    let mut pauses = Vec::new();
    for _ in 0..rounds {
        let job = start();
        let loaded = load(job.pid()).unwrap();
        assert!(loaded.status == 1007 && has_library(job.pid()));
        pauses.push(loaded.longest_pause);
        end(job);
    }
    pauses.sort();
    println!("pauses: median {:?}, longest {:?}", pauses[pauses.len() / 2], pauses[pauses.len() - 1]);
}

fn python(source: &str) -> Running {
    Running::start(Command::new("python3").args(["-S", "-u", "-c", source]))
}

#[test]
fn threads_that_live_in_malloc() {
    load_into_each(ROUNDS, || Running::mode(&["malloc", "3"]), Running::finish);
    load_into_each(ROUNDS / 2, || Running::mode(&["malloc", "1"]), Running::finish);
}

#[test]
fn other_allocators() {
    for name in ["libjemalloc.so.2", "libtcmalloc_minimal.so.4"] {
        let library = Path::new(&format!("/usr/lib/{}-linux-gnu", env::consts::ARCH)).join(name);
        if !library.exists() {
            return skip(&format!("{name} is not installed"));
        }
        let start = || Running::start(Command::new(&*PROGRAM).args(["malloc", "2"]).env("LD_PRELOAD", &library));
        load_into_each(ROUNDS / 5, start, Running::finish);
    }
}

#[test]
fn a_dlopen_loop() {
    load_into_each(ROUNDS, || Running::mode(&["dlopen"]), Running::finish);
}

#[test]
fn no_thread_forks_while_the_library_is_half_loaded() {
    let slow = fs::read(compile("attach_library.c", &[&LIBRARY_FLAGS[..], &["-DSLOW"]].concat())).unwrap();
    for _ in 0..ROUNDS / 10 {
        let job = Running::mode(&["fork", "3"]);
        assert_eq!(attach::check(job.pid()).unwrap().load(&slow, c"entry", b"7").unwrap().status, 1007);
        job.finish();
    }
}

#[test]
fn a_loader_that_becomes_busy_after_it_was_seen_idle_is_not_waited_for() {
    load_into_each(ROUNDS / 2, || Running::mode(&["contest", "2"]), Running::finish);
}

#[test]
fn a_prompt() {
    let start = || {
        let source = "import sys; sys.ps1 = ''; print('ready')";
        Running::start(Command::new("python3").args(["-S", "-u", "-i", "-c", source]).stderr(Stdio::null()))
    };
    load_into_each(ROUNDS, start, |mut job| {
        job.job.0.stdin.as_mut().unwrap().write_all(b"6 * 7\n").unwrap();
        assert_eq!(job.output(), "42\n");
    });
}

#[test]
fn a_join() {
    let source = "import sys, threading\n\
        reader = threading.Thread(target=sys.stdin.read); reader.start(); print('ready'); reader.join(); print('done')";
    load_into_each(ROUNDS, || python(source), |job| assert_eq!(job.output(), "done\n"));
}

#[test]
fn an_event_loop() {
    let source = "import asyncio\n\
        loop = asyncio.new_event_loop(); loop.add_reader(0, loop.stop); loop.call_later(60, print, 'late')\n\
        loop.call_soon(print, 'ready'); loop.run_forever(); print('done')";
    load_into_each(ROUNDS / 5, || python(source), |job| assert_eq!(job.output(), "done\n"));
}

#[test]
fn a_process_about_to_exit() {
    // From exiting at once to exiting well after the time that a load takes.
    let began = Instant::now();
    load(Running::mode(&["doze"]).pid()).unwrap();
    let (span, mut loaded) = (began.elapsed() * 3, 0);
    for round in 0..ROUNDS {
        let delay = (span * round / ROUNDS).as_secs_f64();
        let job = python(&format!("import time; print('ready'); time.sleep({delay}); print('done')"));
        match load(job.pid()) {
            Ok(_) => loaded += 1,
            Err(refusal) => assert_eq!(refusal.reason, Reason::Gone),
        }
        assert_eq!(job.output(), "done\n");
    }
    assert!(loaded > 0);
}

#[test]
fn a_process_about_to_exec() {
    for round in 0..ROUNDS / 2 {
        let mut job = Running::start(Command::new(&*PROGRAM).arg("exec").env("DELAY", (round * 2000).to_string()));
        assert_eq!(load(job.pid()).unwrap().status, 1007);
        job.wait_until_ready();
        job.finish();
    }
}

#[test]
fn registers_the_red_zone_and_errno_are_kept() {
    load_into_each(ROUNDS / 5, || Running::mode(&["registers"]), Running::finish);
}

#[test]
fn a_sleep_goes_on_for_the_time_that_it_had_left() {
    let jobs = [Running::mode(&["sleep"]), Running::mode(&["poll"])];
    thread::sleep(Duration::from_secs(1));
    for job in jobs.iter().chain(&jobs) {
        load(job.pid()).unwrap();
    }
    assert_eq!(jobs.map(Running::output), ["done\n"; 2]);
}

#[test]
fn a_wait_with_no_timeout_is_not_interrupted() {
    for mode in ["epoll", "signal"] {
        load_into_each(3, || Running::mode(&[mode]), Running::finish);
    }
}

#[test]
fn every_signal_arrives() {
    let job = Running::mode(&["doze"]);
    let pid = job.pid();
    let loader = thread::spawn(move || (0..10).for_each(|_| drop(load(pid))));
    let mut sent = 0;
    while !loader.is_finished() && sent < 5000 {
        // SAFETY: a signal to our own child, which counts them.
        assert_eq!(unsafe { libc::kill(pid as i32, libc::SIGRTMIN()) }, 0);
        sent += 1;
        thread::sleep(Duration::from_micros(300));
    }
    loader.join().unwrap();
    assert!(has_library(pid));
    signal(pid, Signal::SIGUSR1);
    assert_eq!(job.output(), format!("{sent} signals\ndone\n"));
}

#[test]
fn another_thread_is_used_when_the_main_one_is_never_safe() {
    let job = Running::mode(&["locked", "2"]);
    assert_eq!(load(job.pid()).unwrap().status, 1007);
}

#[test]
fn loading_again_or_twice_at_once_uses_the_same_copy_and_leaves_nothing_else() {
    let job = Running::mode(&["doze"]);
    let pid = job.pid();
    let descriptors = || fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
    let mappings = || proc_text(pid, "maps").matches("libvramscope-").count();
    let before = descriptors();
    let loaders = [(); 3].map(|()| thread::spawn(move || load(pid).unwrap().status));
    let mut statuses = loaders.map(|loader| loader.join().unwrap());
    statuses.sort_unstable();
    let mapped = mappings();
    assert_eq!((statuses, load(pid).unwrap().status), ([1007, 2007, 3007], 4007));
    assert_eq!((descriptors(), mappings()), (before, mapped));
    job.finish();
}

#[test]
fn a_preloaded_copy_is_used() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join(format!("libvramscope-{:08x}.so", crc32fast::hash(&LIBRARY)));
    fs::write(&file, &*LIBRARY).unwrap();
    let job = Running::start(Command::new(&*PROGRAM).arg("doze").env("LD_PRELOAD", &file));
    assert_eq!(load(job.pid()).unwrap().status, 1007);
    assert!(!has_library(job.pid()));
    job.finish();
}

/// How long two threads take to wake each other about as often as the loader and the job do. That is well under a
/// millisecond on an idle machine, and shows how much of a pause on a busy one is spent waiting for a processor.
fn time_handovers() -> Duration {
    let ((ask, asked), (answer, answered)) = (mpsc::sync_channel(1), mpsc::sync_channel(1));
    let began = Instant::now();
    thread::spawn(move || asked.iter().try_for_each(|()| answer.send(())));
    for _ in 0..50 {
        ask.send(()).unwrap();
        answered.recv().unwrap();
    }
    began.elapsed()
}

#[test]
fn the_usual_pause_is_under_ten_milliseconds() {
    let (mut pauses, mut handovers) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let job = Running::mode(&["doze"]);
        pauses.push(load(job.pid()).unwrap().longest_pause);
        handovers.push(time_handovers());
    }
    let [pause, waiting] = [pauses, handovers].map(|mut times| *times.select_nth_unstable(ROUNDS as usize / 2).1);
    println!("medians: a pause {pause:?}, the handovers {waiting:?}");
    assert!(!pause.is_zero() && pause < Duration::from_millis(10) + waiting);
}

#[test]
fn killing_the_loader_at_any_moment_leaves_the_job_running() {
    let mut interrupted = 0;
    for round in 0..2 * ROUNDS {
        let job = Running::mode(&[["registers", "malloc", "signal", "doze"][round as usize % 4]]);
        let pid = job.pid();
        let mut loader = Running::start(as_loader(&mut Command::new(env::current_exe().unwrap()), &LIBRARY_FILE, pid));
        // Signals are blocked for exactly as long as the thread makes calls for the loader.
        let is_borrowed = || proc_text(pid, "status").contains("SigBlk:\tffff");
        let is_traced = || !proc_text(pid, "status").contains("TracerPid:\t0\n");
        let has_begun = || if round % 3 == 0 { is_traced() } else { is_borrowed() };
        while !has_begun() && loader.job.0.try_wait().unwrap().is_none() {
            thread::sleep(Duration::from_micros(50));
        }
        let (began, delay) = (Instant::now(), Duration::from_micros(u64::from(round) * 7919 % 600));
        while began.elapsed() < delay {}
        interrupted += u32::from(is_borrowed());
        drop(loader);
        wait_for("the thread to restore itself", || (!is_borrowed()).then_some(()));
        if round % 5 == 0 {
            assert!(matches!(load(pid).unwrap().status, 1007 | 2007));
        }
        job.finish();
    }
    println!("killed in mid-call: {interrupted}");
    assert!(interrupted > 0);
}
