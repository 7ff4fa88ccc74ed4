//! How `run` starts its collector, and what the two say to each other: a line of JSON each time.

use std::{
    env,
    ffi::OsString,
    io::{self, BufRead, BufReader, Write},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Command, Stdio},
    sync::{Arc, Mutex},
    time::Duration,
};

use nix::sys::signal::SigSet;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Options, attached, job::Ending};
use crate::{
    os::{lock::lock, signals::Inherited},
    report::{Budget, Verdict},
    wire::SOCKET_VARIABLE,
};

/// For a collector that has been stopped: one that is only busy answers in a second or two.
pub const PATIENCE: Duration = Duration::from_secs(20);

/// The first message. None of it is on the collector's command line, where `pkill -f train.py` would match it.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub options: Options,
    /// The collector is to start the job, with its output in a log.
    pub is_parent: bool,
    /// The job is already running.
    pub attach: Option<attached::Order>,
    pub budget: Option<Budget>,
    pub signals: Inherited,
    /// The name of the file in the state folder that a panic is written to.
    pub crash_file: String,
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
pub fn start_collector(launch: &Launch, input: Stdio) -> io::Result<Channel> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut collector = Command::new(env::current_exe()?);
    collector.arg("collect").env_remove(SOCKET_VARIABLE);
    collector.stdin(input).stdout(OwnedFd::from(theirs)).stderr(Stdio::null());
    // SAFETY: `setsid` and `pthread_sigmask` are safe to call between fork and exec.
    unsafe { collector.pre_exec(|| Ok(nix::unistd::setsid().and_then(|_| SigSet::all().thread_block())?)) };
    collector.spawn()?;
    drop(collector);
    let mut channel = Channel::new(ours)?;
    channel.wait_at_most(PATIENCE)?;
    channel.send(launch)?;
    Ok(channel)
}

pub struct Channel {
    reader: BufReader<UnixStream>,
    /// Locked, so that the lines of different threads do not mix.
    writer: Arc<Mutex<UnixStream>>,
}

impl Channel {
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        Ok(Self { reader: BufReader::new(stream.try_clone()?), writer: Arc::new(Mutex::new(stream)) })
    }

    /// A second channel, for another thread. It has nothing of what this one has read ahead.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { reader: BufReader::new(self.reader.get_ref().try_clone()?), writer: Arc::clone(&self.writer) })
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        lock(&self.writer).write_all(line.as_bytes()).inspect_err(|error| log::debug!("nobody listens: {error}"))
    }

    /// `None` once the other end is gone, or has been silent past the limit.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        let mut line = String::new();
        let read = self.reader.read_line(&mut line).inspect_err(|error| log::warn!("no answer: {error}"));
        read.ok().filter(|&length| length > 0)?;
        serde_json::from_str(&line).inspect_err(|error| log::warn!("cannot read {line:?}: {error}")).ok()
    }

    pub fn wait_at_most(&self, limit: Duration) -> io::Result<()> {
        self.reader.get_ref().set_read_timeout(Some(limit))
    }

    /// What to poll for the next message. `None` if one has been read ahead, so that there is no need to wait.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.reader.buffer().is_empty().then(|| self.reader.get_ref().as_fd())
    }
}
