//! The parent's side of one child: starts it, measures it after each call, and ends it whatever happens.

use std::{
    env,
    fs::File,
    io::{BufRead, BufReader, ErrorKind, Write},
    os::{
        fd::OwnedFd,
        unix::{
            fs::FileExt,
            net::UnixStream,
            process::{CommandExt, ExitStatusExt},
        },
    },
    path::PathBuf,
    process::{self, Command, ExitStatus, Stdio},
    sync::atomic::{AtomicBool, Ordering},
    thread::sleep,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;

use super::{
    headroom::Headroom,
    meter::{Meter, Reading},
    outcome::Status,
    worker::Request,
};
use crate::model::units::Time;

const POLL: Duration = Duration::from_millis(10);
/// A process stuck in the driver outlives SIGKILL.
const LONGEST_EXIT: Duration = Duration::from_secs(5);

/// Why a step has no figure.
#[derive(Clone, Debug)]
pub struct Stop(pub Status, pub String);

/// The limits and settings that apply to every call in a child.
#[derive(Clone, Copy)]
pub struct Rules<'a> {
    pub meter: &'a Meter,
    pub headroom: &'a Headroom,
    pub limit: Time,
    pub cancel: &'a AtomicBool,
}

pub struct Child<'a> {
    process: process::Child,
    socket: BufReader<UnixStream>,
    errors: Option<File>,
    rules: Rules<'a>,
}

impl<'a> Child<'a> {
    /// `title` is for whoever sees the child in a process list; `loading` is `CUDA_MODULE_LOADING`.
    pub fn spawn(rules: Rules<'a>, title: &str, loading: &str, mut lib_dirs: Vec<PathBuf>) -> Result<Self, Stop> {
        let start = || -> anyhow::Result<Self> {
            let (ours, theirs) = UnixStream::pair()?;
            ours.set_read_timeout(Some(POLL))?;
            let errors = tempfile::tempfile().ok();
            lib_dirs.retain(|dir| env::join_paths([dir]).is_ok());
            lib_dirs
                .extend(env::var_os("LD_LIBRARY_PATH").iter().filter(|it| !it.is_empty()).flat_map(env::split_paths));
            // This path names the running binary, even if an upgrade has replaced its file.
            let process = Command::new("/proc/self/exe")
                .arg0("vramscope")
                .args(["probe", "--child", title])
                .env("LD_LIBRARY_PATH", env::join_paths(lib_dirs)?)
                .env("CUDA_MODULE_LOADING", loading)
                // NCCL stays on this machine, and off the ports and log files of real jobs.
                .envs([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_NET", "Socket"), ("NCCL_NET_PLUGIN", "none")])
                .env("NCCL_RAS_ENABLE", "0")
                .env_remove("NCCL_COMM_ID")
                .env_remove("NCCL_DEBUG_FILE")
                .stdin(OwnedFd::from(theirs))
                .stdout(Stdio::null())
                .stderr(errors.as_ref().and_then(|file| file.try_clone().ok()).map_or_else(Stdio::null, Stdio::from))
                // Ctrl-C is for the parent, which would take the child's death for a crash.
                .process_group(0)
                .spawn()?;
            Ok(Self { process, socket: BufReader::new(ours), errors, rules })
        };
        start().map_err(|error| Stop(Status::Failed, format!("cannot start a child: {error}")))
    }

    /// Has the child make one call, and reads what it then holds.
    pub fn ask(&mut self, request: &Request) -> Result<Reading, Stop> {
        let line = serde_json::to_string(request).unwrap_or_default() + "\n";
        if self.socket.get_mut().write_all(line.as_bytes()).is_err() {
            return Err(self.death());
        }
        let Rules { meter, headroom, limit, cancel } = self.rules;
        let (began, mut reply) = (Instant::now(), Vec::new());
        loop {
            match self.socket.read_until(b'\n', &mut reply) {
                Ok(_) if reply.ends_with(b"\n") => {}
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {}
                _ => return Err(self.death()),
            }
            if cancel.load(Ordering::Relaxed) {
                return Err(Stop(Status::Cancelled, "cancelled".into()));
            }
            if headroom.is_crowded(meter) {
                return Err(Stop(Status::Skipped, "stopped, to leave memory for running jobs".into()));
            }
            if reply.ends_with(b"\n") {
                break;
            }
            if began.elapsed() > limit.into() {
                return Err(Stop(Status::Failed, format!("no answer in {limit}; --step-limit allows more")));
            }
        }
        let reply: Result<(), String> = serde_json::from_slice(&reply).unwrap_or_else(|error| Err(error.to_string()));
        reply.map(|()| meter.read(self.process.id())).map_err(|why| Stop(Status::Failed, why))
    }

    fn death(&mut self) -> Stop {
        let how = match self.wait().map(|status| (status.signal().map(Signal::try_from), status.code())) {
            Some((Some(Ok(signal)), _)) => format!("crashed with {signal}"),
            Some((_, Some(code))) => format!("exited with status {code}"),
            _ => "stopped answering".into(),
        };
        Stop(Status::Failed, self.last_words().map_or_else(|| how.clone(), |words| format!("{how}: {words}")))
    }

    fn last_words(&self) -> Option<String> {
        let (file, mut tail) = (self.errors.as_ref()?, [0; 200]);
        let count = file.read_at(&mut tail, file.metadata().ok()?.len().saturating_sub(200)).ok()?;
        String::from_utf8_lossy(&tail[..count]).trim().lines().next_back().map(str::to_owned)
    }

    fn wait(&mut self) -> Option<ExitStatus> {
        let began = Instant::now();
        while began.elapsed() < LONGEST_EXIT {
            if let Some(status) = self.process.try_wait().ok()? {
                return Some(status);
            }
            sleep(POLL);
        }
        None
    }
}

impl Drop for Child<'_> {
    fn drop(&mut self) {
        let _ = self.process.kill();
        self.wait();
    }
}
