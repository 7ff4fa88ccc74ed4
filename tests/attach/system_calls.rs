//! An attach is invisible to the job's system calls. The jobs of `attach_calls.c` check each result themselves.

use std::{fs, path::PathBuf, process::Command, sync::LazyLock, thread, time::Duration};

use crate::{
    Running,
    attach::{Reason, Refusal},
    has_library, load, proc_text,
    support::{compile, wait_for},
};

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| compile("attach_calls.c", &["-pthread"]));

#[cfg(target_arch = "x86_64")]
const POLL: i64 = libc::SYS_poll;
#[cfg(target_arch = "aarch64")]
const POLL: i64 = libc::SYS_ppoll;

fn start(arguments: &[&str]) -> Running {
    Running::start(Command::new(&*PROGRAM).args(arguments))
}

/// Each of these jobs has one thread, which spends nearly all of its time inside the call.
fn load_into_busy(jobs: &[&[&str]]) {
    for arguments in jobs {
        println!("{arguments:?}");
        let job = start(arguments);
        for round in 1..=4 {
            // A thread that is slow to wake from its call is left alone, with the advice to try again.
            let again = |refusal: Refusal| match refusal.reason {
                Reason::InSystemCall => load(job.pid()),
                _ => Err(refusal),
            };
            match load(job.pid()).or_else(again) {
                Ok(loaded) => assert_eq!(loaded.status, round * 1000 + 7),
                Err(refusal) if refusal.reason == Reason::Gone => panic!("{}", job.output()),
                // These reads wait for a slow writer, and on a busy machine may never be found awake.
                Err(refusal) if refusal.reason == Reason::InSystemCall && arguments[0] == "read" => break,
                Err(refusal) => panic!("{refusal}"),
            }
        }
        job.finish();
    }
}

#[test]
fn writes_are_whole() {
    load_into_busy(&[
        &["write", "pipe"],
        &["write", "terminal"],
        &["write", "unix"],
        &["writev", "pipe"],
        &["send", "tcp"],
        &["sendmsg", "unix"],
        &["sendfile", "unix"],
        &["splice", "unix"],
    ]);
}

#[test]
fn reads_wait_for_all_that_they_ask_for() {
    load_into_busy(&[
        &["recv", "unix"],
        &["recvmsg", "tcp"],
        &["recvmmsg", "datagram"],
        &["read", "tcp"],
        &["read", "terminal"],
        &["generate", "/dev/zero"],
        &["generate", "/dev/urandom"],
        &["generate"],
    ]);
}

#[test]
fn timed_waits_neither_fail_nor_end_early_nor_start_over() {
    thread::scope(|scope| {
        for call in ["epoll_wait", "epoll_pwait", "recv", "send", "accept", "sigtimedwait", "io_getevents"] {
            let attach = move || {
                let job = start(&["timed", call]);
                // Halfway through the first wait, so that one which started over would be a second late.
                thread::sleep(Duration::from_secs(1));
                if let Err(refusal) = load(job.pid()) {
                    // A thread is never stopped while it sleeps in a write, and this one does nothing else.
                    assert_eq!((call, refusal.reason), ("send", Reason::InSystemCall));
                }
                let before = count_sleeps(job.pid(), job.pid());
                wait_for("the wait to end", || (count_sleeps(job.pid(), job.pid()) > before + 1).then_some(()));
                job.finish();
            };
            thread::Builder::new().name(call.into()).spawn_scoped(scope, attach).unwrap();
        }
    });
}

pub fn count_sleeps(pid: u32, thread: u32) -> u64 {
    let status = proc_text(pid, &format!("task/{thread}/status"));
    assert!(!status.contains("zombie"), "the job has failed");
    status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:")).unwrap().trim().parse().unwrap()
}

/// Waits until this many threads of the job are in `write` or `poll`, and gives them in the order of their start.
fn sleeping_threads(job: &Running, count: usize) -> Vec<u32> {
    wait_for("the threads to sleep", || {
        let tasks = fs::read_dir(format!("/proc/{}/task", job.pid())).unwrap();
        let threads = tasks.map(|task| task.unwrap().file_name().to_str().unwrap().parse().unwrap());
        let is_asleep = |thread: &u32| {
            let call = proc_text(job.pid(), &format!("task/{thread}/syscall"));
            [libc::SYS_write, POLL].iter().any(|number| call.starts_with(&format!("{number} ")))
        };
        Some(threads.filter(is_asleep).collect::<Vec<_>>()).filter(|threads| threads.len() == count)
    })
}

#[test]
fn a_job_that_only_sleeps_in_a_write_is_refused_and_never_stopped() {
    let job = start(&["blocked"]);
    let before = count_sleeps(job.pid(), sleeping_threads(&job, 1)[0]);
    let refusal = load(job.pid()).unwrap_err();
    assert_eq!(refusal.reason, Reason::InSystemCall);
    assert!(refusal.to_string().contains("would cut short") && !has_library(job.pid()), "{refusal}");
    assert_eq!(count_sleeps(job.pid(), job.pid()), before);
    job.finish();
}

#[test]
fn the_drivers_idle_thread_is_the_only_one_that_is_stopped() {
    let job = start(&["blocked", "with threads"]);
    let threads = sleeping_threads(&job, 3);
    let sleeps = || threads.iter().map(|&thread| count_sleeps(job.pid(), thread)).collect::<Vec<_>>();
    let before = sleeps();
    assert_eq!(load(job.pid()).unwrap().status, 1007);
    let was_stopped: Vec<_> = sleeps().iter().zip(before).map(|(&now, before)| now > before).collect();
    assert_eq!(was_stopped, [false, false, true]);
    job.finish();
}

#[test]
fn a_shell_in_read_and_a_busy_python_can_be_attached_to() {
    let mut shell = Running::start(Command::new("sh").args(["-c", "echo ready; read line; echo \"got $line\""]));
    assert_eq!(load(shell.pid()).unwrap().status, 1007);
    std::io::Write::write_all(shell.job.0.stdin.as_mut().unwrap(), b"this\n").unwrap();
    assert_eq!(shell.output(), "got this\n");

    let source = "import signal\nsignal.signal(signal.SIGUSR1, lambda *_: (print('done'), exit()))\n\
        print('ready')\nwhile True: sum(range(1000))";
    let python = Running::start(Command::new("python3").args(["-u", "-c", source]));
    assert_eq!(load(python.pid()).unwrap().status, 1007);
    python.finish();
}
