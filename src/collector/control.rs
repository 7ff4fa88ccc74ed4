//! What `run` and its collector say to each other: a line of JSON each time.

use std::{
    ffi::OsString,
    io::{self, BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    time::Duration,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::job::Ending;

/// From `run`, when it is the job's parent.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Started { pid: u32, notices: Vec<String> },
    Ended(Option<Ending>),
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Listening {
        socket: String,
    },
    Recording {
        path: OsString,
    },
    /// The job's exit is in the recording. `lingering` says that traced processes of its have outlived it.
    Flushed {
        lingering: bool,
        trouble: Option<String>,
    },
    Failed {
        text: String,
        status: u8,
    },
}

pub struct Channel {
    reader: BufReader<UnixStream>,
    writer: UnixStream,
}

impl Channel {
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        Ok(Self { reader: BufReader::new(stream.try_clone()?), writer: stream })
    }

    /// A second channel, with whatever this one has read ahead.
    pub fn take_reader(&mut self) -> io::Result<Self> {
        let mut other = Self::new(self.writer.try_clone()?)?;
        std::mem::swap(&mut self.reader, &mut other.reader);
        Ok(other)
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.writer.write_all((serde_json::to_string(message)? + "\n").as_bytes())
    }

    /// `None` once the other end is gone, or has been silent past the limit.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        let mut line = String::new();
        self.reader.read_line(&mut line).ok()?;
        serde_json::from_str(&line).ok()
    }

    pub fn wait_at_most(&self, limit: Duration) -> io::Result<()> {
        self.writer.set_read_timeout(Some(limit))
    }
}
