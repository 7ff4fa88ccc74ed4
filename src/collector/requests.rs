//! How a command or a screen asks a job's collector for something: one line of JSON each way, over a socket that
//! only the job's user and root are heard on.

use std::{
    ffi::OsString,
    fs, io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use nix::{
    sys::socket::{getsockopt, sockopt::PeerCredentials},
    unistd::geteuid,
};
use serde::{Deserialize, Serialize};

use super::control::Channel;
use crate::{
    model::{
        measured::SpanId,
        units::{Bytes, Time},
    },
    wire::RING_FILE_PREFIX,
};

/// A collector answers well within this, if only to say that the job does not.
const PATIENCE: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Of this process and its descendants.
    Inspect {
        pid: u32,
    },
    /// An inspection of the whole job, and then a mark of this name.
    Mark {
        name: String,
    },
    /// An inspection as for `Inspect`, and then a mark named `release`.
    MarkRelease {
        pid: u32,
    },
    /// Of this process alone. The answer is a `Released`.
    Release {
        pid: u32,
        action: crate::model::event::Action,
    },
    /// Only brings the recording up to date, for whatever reads it next.
    Flush,
    /// The edges of a span that a process wants measured. `measures` has the answers.
    BeginSpan {
        pid: u32,
    },
    ReadSpan {
        pid: u32,
        span: SpanId,
        end: bool,
    },
    /// The host memory that has just been taken, in this much time, was a cost of first use.
    DiscountSpan {
        pid: u32,
        span: SpanId,
        bytes: Bytes,
        lasted: Time,
    },
    /// From the whole job.
    Detach,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Answer {
    /// The processes that the request covered.
    pub pids: Vec<u32>,
    /// A sentence for each that should have answered and did not.
    pub failures: Vec<String>,
    /// False once the collector has let go of the job, and is about to end.
    pub is_traced: bool,
    pub recording: OsString,
    /// The recording's length just after the answers were written to it.
    pub length: u64,
}

/// A request whose sender waits for the answer.
pub struct Caller {
    pub request: Request,
    pub heard: Instant,
    channel: Channel,
}

impl Caller {
    pub fn answer(mut self, answer: &impl Serialize) {
        if let Err(error) = self.channel.send(answer) {
            log::debug!("the sender of {:?} is gone: {error}", self.request);
        }
    }
}

fn name(rings_socket: &str) -> String {
    format!("{rings_socket}-requests")
}

fn address(rings_socket: &str) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(name(rings_socket))
}

/// A process counts as traced only while this is open, so it opens before any process has a ring.
pub struct Listener(UnixListener);

impl Listener {
    /// Requests queue until `serve`.
    pub fn open(rings_socket: &str) -> io::Result<Self> {
        UnixListener::bind_addr(&address(rings_socket)?).map(Self)
    }

    /// Hands over each request from a thread of its own, for as long as the process lives.
    pub fn serve(self, mut each: impl FnMut(Caller) + Send + 'static) -> io::Result<()> {
        let receive = |stream: UnixStream| {
            let user = getsockopt(&stream, PeerCredentials).ok()?.uid();
            let mut channel = Channel::new(Some(stream).filter(|_| user == 0 || user == geteuid().as_raw())?).ok()?;
            channel.wait_at_most(Duration::from_secs(1)).ok()?;
            Some(Caller { request: channel.receive()?, heard: Instant::now(), channel })
        };
        let accept = move || self.0.incoming().map_while(Result::ok).filter_map(receive).for_each(&mut each);
        thread::Builder::new().name("requests".into()).spawn(accept).map(drop)
    }
}

/// The collector of a traced process.
pub struct Collector(UnixStream);

impl Collector {
    /// `None` for a process that is not traced, or whose collector is gone.
    pub fn of(pid: u32) -> anyhow::Result<Option<Self>> {
        Ok(Self::find(pid)?.map(|(_, collector)| collector))
    }

    /// The abstract name at which that collector takes requests.
    pub fn socket_of(pid: u32) -> anyhow::Result<Option<String>> {
        Ok(Self::find(pid)?.map(|(socket, _)| name(&socket)))
    }

    fn find(pid: u32) -> anyhow::Result<Option<(String, Self)>> {
        let maps = match fs::read(format!("/proc/{pid}/maps")) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                bail!("process {pid} cannot be asked: it is another user's, or is not dumpable; run this as root")
            }
            maps => maps.with_context(|| format!("there is no process {pid}"))?,
        };
        let maps = String::from_utf8_lossy(&maps);
        let mut sockets = maps.split(RING_FILE_PREFIX).skip(1).filter_map(|rest| rest.split_whitespace().next());
        Ok(sockets.find_map(|socket| Some((socket.to_owned(), Self::at(socket)?))))
    }

    /// The collector whose rings are handed over at this socket.
    pub fn at(socket: &str) -> Option<Self> {
        UnixStream::connect_addr(&address(socket).ok()?).ok().map(Self)
    }

    pub fn ask(self, request: &Request) -> anyhow::Result<Answer> {
        self.ask_for(request)
    }

    pub fn ask_for<T: serde::de::DeserializeOwned>(self, request: &Request) -> anyhow::Result<T> {
        let mut channel = Channel::new(self.0)?;
        channel.wait_at_most(PATIENCE)?;
        let answer = channel.send(request).ok().and_then(|()| channel.receive());
        answer.context("the job's collector did not answer: it is stopped, is far behind the job's events, has just ended, or is another user's")
    }
}
