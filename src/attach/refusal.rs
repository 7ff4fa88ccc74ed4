//! Why a process cannot be attached to, and what to do about it.

use std::{env, error::Error, fmt, io};

use nix::unistd::{getpid, getppid, getsid};

#[derive(Debug)]
pub struct Refusal {
    pub pid: u32,
    pub reason: Reason,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reason {
    Gone,
    /// The number is that of a thread of this process.
    Thread(u32),
    Ours,
    Stopped,
    Debugged {
        pid: u32,
        name: String,
    },
    /// Another vramscope has been loading into it for too long.
    Busy,
    OtherUser(String),
    /// It runs as this user, but with more privileges, or has asked not to be debugged.
    Protected,
    /// The value of `kernel.yama.ptrace_scope`.
    Yama(u8),
    /// We are root, without `CAP_SYS_PTRACE`.
    NoCapability,
    /// By a security module, or by a seccomp filter of our own.
    Forbidden,
    /// It is in a network namespace that we may not enter, and so cannot reach our socket.
    OtherNetwork,
    Seccomp,
    ShadowStack,
    Architecture,
    Static,
    NotGlibc,
    /// Minor versions: 17 is glibc 2.17.
    OldGlibc {
        has: u32,
        needs: u32,
    },
    /// The dynamic loader has not mapped libc yet.
    Starting,
    OtherTracer,
    NoSafeMoment,
    /// A thread could have been used, but only by disturbing its system call.
    InSystemCall,
    /// The thread was left to finish the loading by itself.
    Stalled,
    Failed(String),
}

impl Reason {
    pub(super) fn failed(what: &str, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        if error.raw_os_error() == Some(libc::ESRCH) { Self::Gone } else { Self::Failed(format!("{what}: {error}")) }
    }
}

const USE_RUN: &str = "Start the job with `vramscope run -- COMMAND`";
const JUST_WATCH: &str = "Plain `vramscope` still shows its totals";

impl Refusal {
    pub fn cause(&self) -> String {
        self.explain().0
    }

    /// The cause, and the next step.
    fn explain(&self) -> (String, String) {
        let pid = self.pid;
        let plain = |cause: &str, remedy: &str| (cause.to_owned(), remedy.to_owned());
        let sudo = format!("Run `{}`", sudo_line(pid));
        match &self.reason {
            Reason::Gone => plain("there is no such process, or it has ended", "`vramscope --once` lists the others"),
            Reason::Thread(process) => ("that is a thread".into(), format!("Name its process, {process}")),
            Reason::Ours => plain("it is one of vramscope's own", "Name the job's process"),
            Reason::Stopped => ("it is stopped".into(), format!("Continue it first, with `kill -CONT {pid}`")),
            Reason::Debugged { pid, name } => {
                (format!("{name} (PID {pid}) is debugging it already"), "Detach that first".into())
            }
            Reason::Busy => plain("another vramscope is attaching to it", "Try again"),
            Reason::OtherUser(user) => (format!("it belongs to {user}"), sudo),
            Reason::Protected => ("it has privileges that you lack, or has asked not to be debugged".into(), sudo),
            Reason::Yama(1) => (
                "kernel.yama.ptrace_scope is 1, which lets only a process's ancestors attach to it".into(),
                format!(
                    "{sudo}; or paste `{}` into the job, which lets programs started from this shell debug it",
                    ptracer_line()
                ),
            ),
            Reason::Yama(2) => ("kernel.yama.ptrace_scope is 2, which lets only root attach".into(), sudo),
            Reason::Yama(scope) => {
                (format!("kernel.yama.ptrace_scope is {scope}, which lets nobody attach"), USE_RUN.into())
            }
            Reason::NoCapability => plain(
                "root lacks CAP_SYS_PTRACE here, as it does in a Docker container",
                "Attach from the host, or start the container with `--cap-add SYS_PTRACE`",
            ),
            Reason::Forbidden => plain(
                "a security policy (AppArmor, SELinux or seccomp) forbids ptrace",
                "Attach from the host, or start the job with `vramscope run -- COMMAND`",
            ),
            Reason::OtherNetwork => (
                "it is in a container whose network only root may enter".into(),
                format!("{sudo}, or attach from inside the container"),
            ),
            Reason::Seccomp => plain("it has a seccomp filter of its own, which might kill it for our calls", USE_RUN),
            Reason::ShadowStack => plain("it runs with a shadow stack, which forbids a call from outside", USE_RUN),
            Reason::Architecture => plain("it is a 32-bit program", USE_RUN),
            Reason::Static => plain("it is linked statically, so it cannot load the tracer", JUST_WATCH),
            Reason::NotGlibc => plain("its C library is musl or another that is not glibc", JUST_WATCH),
            Reason::OldGlibc { has, needs } => (
                format!("it has glibc 2.{has}, and this build of vramscope needs 2.{needs}"),
                "Use vramscope's wheel, which works from glibc 2.17".into(),
            ),
            Reason::Starting => plain("it has not finished starting", "Try again"),
            Reason::OtherTracer => {
                plain("it holds the tracer of another build of vramscope", "Use that build, or restart the job")
            }
            Reason::NoSafeMoment => plain(
                "none of its threads came to a point where a library can safely be loaded, so it was left as it was",
                "Try again when it is doing something else",
            ),
            Reason::InSystemCall => plain(
                "it is waiting in a system call that an attach would cut short or prolong, so it was left as it was",
                "Try again when that wait is over, or start the job with `vramscope run -- COMMAND`",
            ),
            Reason::Stalled => plain(
                "the loading is waiting for another of its threads, and will finish by itself when that one goes on",
                "Try again then",
            ),
            Reason::Failed(what) => plain(what, USE_RUN),
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (cause, remedy) = self.explain();
        write!(formatter, "cannot attach to process {}: {cause}. {remedy}", self.pid)
    }
}

impl Error for Refusal {}

/// This command again if it names the process, and else `attach`. The path is whole because sudo resets `PATH`.
fn sudo_line(pid: u32) -> String {
    let program = env::current_exe().map_or_else(|_| "vramscope".into(), |path| path.display().to_string());
    let mut arguments: Vec<_> = env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    if !arguments.contains(&pid.to_string()) {
        arguments = vec!["attach".into(), pid.to_string()];
    }
    let quoted = |word: String| {
        let is_plain = !word.is_empty() && word.chars().all(|it| it.is_alphanumeric() || "/._-=+:,".contains(it));
        if is_plain { word } else { format!("'{}'", word.replace('\'', r"'\''")) }
    };
    ["sudo".into(), program].into_iter().chain(arguments).map(quoted).collect::<Vec<_>>().join(" ")
}

/// Python for `prctl(PR_SET_PTRACER)`. It names the terminal's shell, since the next vramscope has another PID.
fn ptracer_line() -> String {
    let shell = getsid(None).ok().filter(|&leader| leader.as_raw() > 0 && leader != getpid()).unwrap_or_else(getppid);
    format!("import ctypes; ctypes.CDLL(None).prctl({:#x}, {shell}, 0, 0, 0)", libc::PR_SET_PTRACER)
}
