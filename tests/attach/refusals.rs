//! Where it cannot be safe it refuses, says why and what to do, and changes nothing.

use std::{
    env, fs,
    os::unix::process::CommandExt,
    path::Path,
    process::{self, Command},
};

use nix::{
    sys::{ptrace, signal::Signal},
    unistd::{Pid, geteuid},
};

use crate::{
    LIBRARY, LIBRARY_FLAGS, Public, Running, as_loader,
    attach::{self, Reason},
    has_library, load, proc_text, signal,
    support::{BINARY, Job, Sandbox, compile, skip, skip_unsupported, succeeded, wait_for},
};

pub const NOBODY: u32 = 65534;

#[track_caller]
fn assert_refused(pid: u32, reason: &Reason, words: &str) {
    let refusal = load(pid).unwrap_err();
    assert_eq!(&refusal.reason, reason);
    assert!(refusal.to_string().contains(words), "{refusal}");
    assert!(*reason == Reason::Gone || !has_library(pid));
}

#[test]
fn a_process_that_has_ended() {
    let mut job = Running::mode(&["doze"]);
    let (pid, target) = (job.pid(), attach::check(job.pid()).unwrap());
    job.job.0.kill().unwrap();
    wait_for("a zombie", || proc_text(pid, "status").contains("zombie").then_some(()));
    assert_refused(pid, &Reason::Gone, "has ended");
    drop(job);
    assert_eq!(target.load(&LIBRARY, c"entry", b"").unwrap_err().reason, Reason::Gone);
}

#[test]
fn a_thread() {
    let job = Running::mode(&["doze", "2"]);
    let thread = fs::read_dir(format!("/proc/{}/task", job.pid())).unwrap().last().unwrap().unwrap().file_name();
    assert_refused(thread.to_str().unwrap().parse().unwrap(), &Reason::Thread(job.pid()), &job.pid().to_string());
}

#[test]
fn our_own_processes() {
    assert_refused(process::id(), &Reason::Ours, "vramscope's own");
    let sandbox = Sandbox::new();
    let recorder = Job::start(sandbox.vramscope(&["run", "--no-tui", "--", "cat"]).stdin(process::Stdio::piped()));
    assert_eq!(fs::read_link(format!("/proc/{}/exe", recorder.pid())).unwrap(), Path::new(BINARY));
    assert_refused(recorder.pid(), &Reason::Ours, "vramscope's own");
}

#[test]
fn a_stopped_process_stays_stopped() {
    let job = Running::mode(&["doze"]);
    let is_stopped = || proc_text(job.pid(), "status").contains("T (stopped)");
    signal(job.pid(), Signal::SIGSTOP);
    wait_for("the stop", || is_stopped().then_some(()));
    assert_refused(job.pid(), &Reason::Stopped, &format!("kill -CONT {}", job.pid()));
    assert!(is_stopped());
    signal(job.pid(), Signal::SIGCONT);
    job.finish();
}

#[test]
fn a_debugger_is_named() {
    let job = Running::mode(&["doze"]);
    ptrace::seize(Pid::from_raw(job.pid() as i32), ptrace::Options::empty()).unwrap();
    let name = fs::read_to_string("/proc/thread-self/comm").unwrap().trim().to_owned();
    assert_refused(job.pid(), &Reason::Debugged { pid: process::id(), name }, "Detach that first");
}

#[test]
fn a_static_program() {
    let job = Running::start(Command::new(compile("attach_job.c", &["-static", "-pthread", "-ldl"])).arg("doze"));
    assert_refused(job.pid(), &Reason::Static, "statically");
    job.finish();
}

/// Builds a small program with these words, and starts it.
fn start_built(folder: &Path, source: &str, command: &[&str]) -> Option<Running> {
    fs::write(folder.join("job.c"), source).unwrap();
    let built = Command::new(command[0]).args(&command[1..]).args(["job.c", "-o", "job"]).current_dir(folder).output();
    succeeded(&built.ok()?);
    Some(Running::start(&mut Command::new(folder.join("job"))))
}

#[test]
fn a_musl_program() {
    let folder = tempfile::tempdir().unwrap();
    let source = "#include <unistd.h>\nint main(void) { return write(1, \"ready\\n\", 6), pause(); }";
    let Some(job) = start_built(folder.path(), source, &["musl-gcc"]) else { return skip("musl-gcc is not installed") };
    assert_refused(job.pid(), &Reason::NotGlibc, "musl");
}

#[test]
fn a_32_bit_program() {
    // Its ELF machine and flags, and a call of `pause`.
    let (machine, flags, code): (u32, u32, &[u8]) = match env::consts::ARCH {
        "x86_64" => (3, 0, b"\xb8\x1d\0\0\0\xcd\x80"),
        _ => (40, 5 << 24, b"\x1d\x70\xa0\xe3\0\0\0\xef"),
    };
    let (base, headers) = (0x10_0000, 84);
    let header =
        [0x464c_457f, 0x01_0101, 0, 0, 2 | machine << 16, 1, base + headers, 52, 0, flags, 52 + (32 << 16), 1, 0];
    let segment = [1, 0, base, base, headers + code.len() as u32, headers + code.len() as u32, 5, 0x1_0000];
    let bytes: Vec<_> = header.into_iter().chain(segment).flat_map(u32::to_le_bytes).chain(code.to_vec()).collect();
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("bytes"), bytes).unwrap();
    // A descriptor open for writing here would leak into other tests' children, and make the program busy.
    succeeded(&Command::new("install").args(["bytes", "job"]).current_dir(folder.path()).output().unwrap());
    let Ok(job) = Command::new(folder.path().join("job")).spawn().map(Job) else {
        return skip_unsupported("this kernel runs no 32-bit programs");
    };
    wait_for("its pause", || proc_text(job.pid(), "syscall").starts_with("29 ").then_some(()));
    assert_refused(job.pid(), &Reason::Architecture, "32-bit");
}

#[test]
fn a_glibc_older_than_the_library_needs() {
    let job = Running::mode(&["doze"]);
    let mut library = LIBRARY.clone();
    let version = memchr::memmem::find(&library, b"GLIBC_2.").unwrap();
    library[version..][..10].copy_from_slice(b"GLIBC_2.99");
    let refusal = attach::check(job.pid()).unwrap().load(&library, c"entry", b"").unwrap_err();
    assert!(matches!(refusal.reason, Reason::OldGlibc { has: 17..99, needs: 99.. }), "{refusal}");
    assert!(refusal.to_string().contains("wheel") && !has_library(job.pid()));
    job.finish();
}

#[test]
fn a_library_that_cannot_load_gives_the_loaders_message_and_leaves_nothing() {
    let job = Running::mode(&["registers"]);
    let descriptors = || fs::read_dir(format!("/proc/{}/fd", job.pid())).unwrap().count();
    let (before, target) = (descriptors(), attach::check(job.pid()).unwrap());
    let library = fs::read(compile("attach_library.c", &[&LIBRARY_FLAGS[..], &["-DUNLOADABLE"]].concat())).unwrap();
    let message = |library, entry, argument| target.load(library, entry, argument).unwrap_err().to_string();
    assert!(message(&library, c"entry", b"").contains("its dynamic loader refused the tracer"));
    assert!(message(&LIBRARY, c"absent", b"").contains("no absent"));
    assert!(message(&LIBRARY, c"entry", &[b'x'; 1024]).contains("too long"));
    assert!(descriptors() == before && !has_library(job.pid()));
    job.finish();
}

#[test]
fn a_job_with_no_descriptor_left() {
    let job = Running::mode(&["registers"]);
    let none = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: sets a limit of our own child.
    let status = unsafe { libc::prlimit(job.pid() as i32, libc::RLIMIT_NOFILE, &raw const none, std::ptr::null_mut()) };
    assert_eq!(status, 0);
    assert!(load(job.pid()).unwrap_err().to_string().contains("cannot make a memfd: Too many open files"));
    job.finish();
}

#[test]
fn a_tracer_of_another_build() {
    let job = Running::mode(&["doze"]);
    attach::check(job.pid()).unwrap().load(&[&LIBRARY[..], b"other"].concat(), c"entry", b"").unwrap();
    assert_eq!(load(job.pid()).unwrap_err().reason, Reason::OtherTracer);
    job.finish();
}

#[test]
fn a_seccomp_filter_of_the_jobs_own() {
    let job = Running::mode(&["seccomp"]);
    assert_refused(job.pid(), &Reason::Seccomp, "vramscope run");
    job.finish();
}

#[test]
fn no_safe_moment() {
    std::thread::scope(|scope| {
        for mode in ["locked", "callback", "handler", "coroutine"] {
            scope.spawn(move || {
                let job = Running::mode(&[mode]);
                assert_refused(job.pid(), &Reason::NoSafeMoment, "left as it was");
                if mode != "locked" {
                    job.finish();
                }
            });
        }
    });
}

#[test]
fn missing_rights_are_told_apart() {
    if !geteuid().is_root() {
        return skip_unsupported("it takes root to be two users");
    }
    let public = Public::new();
    let (loader, library) = (public.path("loader"), public.path("library"));
    let said =
        |command: &mut Command, job: &Running| succeeded(&as_loader(command, &library, job.pid()).output().unwrap());
    let as_nobody = |program: &Path| {
        let mut command = Command::new(program);
        command.uid(NOBODY).gid(NOBODY);
        command
    };

    let roots = Running::mode(&["doze"]);
    let text = said(&mut as_nobody(&loader), &roots);
    let line = format!("it belongs to root. Run `sudo {} attach {}`", loader.display(), roots.pid());
    assert!(text.contains(&line), "{text}");

    let protected = Running::start(as_nobody(&public.path("job")).arg("protected"));
    let text = said(&mut as_nobody(&loader), &protected);
    assert!(text.contains("has asked not to be debugged. Run `sudo "), "{text}");

    let text = said(Command::new("setpriv").arg("--bounding-set=-sys_ptrace").arg(&loader), &protected);
    assert!(text.contains("--cap-add SYS_PTRACE"), "{text}");
    assert!(!has_library(roots.pid()) && !has_library(protected.pid()));
}
