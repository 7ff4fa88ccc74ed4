//! How a command starts a collector, and what the two say to each other afterwards.

use std::{
    env,
    ffi::OsString,
    io,
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::Context;
use nix::sys::signal::SigSet;
use serde::{Deserialize, Serialize};

use super::{channel::Channel, options::Options};
use crate::{
    model::task::Task,
    model::units::{Bytes, Time},
    os::signals::Inherited,
    recording::runs::Category,
    report::{Budget, Verdict},
    wire::SOCKET_VARIABLE,
};

/// Only a collector that has been stopped takes this long. One that is busy answers in a second or two.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(20);

/// The first message. None of it is on the collector's command line, where `pkill -f train.py` would match it.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub options: Options,
    /// The collector is to start the job, with its output in a log.
    pub is_parent: bool,
    /// The job is already running.
    pub attach: Option<AttachOrder>,
    pub budget: Option<Budget>,
    pub signals: Inherited,
    /// The name of the file in the state folder that a panic is written to.
    pub crash_file: String,
}

impl Launch {
    /// The job's place among the tasks of its launcher. Another process's is not in our environment.
    pub fn task(&self) -> Option<Task> {
        Task::own().filter(|_| self.attach.is_none_or(|order| order.is_invited))
    }

    /// Which of the user's recordings this one is counted with. `None` keeps it off their list.
    pub fn category(&self) -> Option<Category> {
        self.attach.map_or(Some(Category::Run), |order| order.category)
    }
}

/// What an attach asks of its collector.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct AttachOrder {
    pub pid: u32,
    pub duration: Option<Time>,
    /// The attach is temporary, and ends after this long with no request and no screen on it.
    pub idle_timeout: Option<Time>,
    /// The job asked for it, and loads the tracer itself. Of its descendants, only forked ones come along.
    pub is_invited: bool,
    pub category: Option<Category>,
}

/// How a job ended.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Ending {
    /// As a shell gives it: 128 + N for signal N.
    pub status: i32,
    /// The signal that killed it, if one did.
    pub signal: Option<i32>,
    /// The largest resident set that the process, or any that it waited for, ever had.
    pub high_water: Bytes,
}

/// From `run`, when it is the job's parent.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Started { pid: u32, notices: Vec<String> },
    Ended(Option<Ending>),
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// `run` may start the job, or the job has been attached to.
    Listening {
        socket: String,
        recording: OsString,
    },
    /// The job invited us, and is to call `vramscope_attach` with this argument. The answer is the status.
    Load(String),
    /// The collector has started the job.
    Started {
        pid: u32,
        recording: OsString,
    },
    /// The job that the collector started has ended.
    Ended(Ending),
    /// The first write to the recording that failed.
    Trouble(String),
    /// The job's exit is in the recording.
    Finished(Outcome),
    Failed {
        text: String,
        status: u8,
    },
}

/// How the job went. The collector works it out from what it saw, so it holds even if the disk was full.
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub summary: String,
    pub verdict: Option<Verdict>,
    /// Traced processes of the job have outlived it.
    pub lingering: bool,
    /// Why a part of the recording could not be written.
    pub trouble: Option<String>,
}

/// Starts a collector in a session of its own. `input` is for a job that the collector starts.
///
/// It has every signal blocked: it must outlive the SIGTERM that a scheduler sends to all of a job's processes, to
/// record their shutdown. It ends by itself after the last of them.
pub fn start_collector(launch: &Launch, input: Stdio) -> anyhow::Result<Channel> {
    spawn(launch, input).context("cannot start the collector; check `ulimit -u`")
}

fn spawn(launch: &Launch, input: Stdio) -> io::Result<Channel> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut collector = Command::new(env::current_exe()?);
    collector.arg("collect").env_remove(SOCKET_VARIABLE);
    collector.stdin(input).stdout(OwnedFd::from(theirs)).stderr(Stdio::null());
    // SAFETY: `setsid` and `pthread_sigmask` are safe to call between fork and exec.
    unsafe { collector.pre_exec(|| Ok(nix::unistd::setsid().and_then(|_| SigSet::all().thread_block())?)) };
    collector.spawn()?;
    drop(collector);
    let mut channel = Channel::new(ours)?;
    channel.set_timeout(REPLY_TIMEOUT)?;
    channel.send(launch)?;
    Ok(channel)
}
