//! The child's side of the ladder: does what it is asked, one call at a time, while its parent measures it.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    io::{self, BufRead, BufReader, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    path::Path,
};

use anyhow::Context;
use nix::sys::{
    prctl,
    resource::{Resource, setrlimit},
    signal::Signal,
};
use serde::{Deserialize, Serialize};

use super::{
    Library,
    calls::{BUFFER, Bench, Loaded},
    driver::{CudaContext, Device, Driver},
};

/// One line of JSON each way. The reply is a `Result<(), String>`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Request {
    /// Only answer: the process has started and holds nothing yet.
    Nothing,
    /// Make the primary context on the device with this UUID.
    Start(String),
    /// Allocate what the libraries' calls work on.
    Buffer,
    AddContext,
    DestroyContext,
    Load(Library, OsString),
    AddHandle(Library),
    DestroyHandle(Library),
}

#[derive(Default)]
struct Worker {
    primary: Option<(Device, CudaContext)>,
    second: Option<CudaContext>,
    buffer: Option<u64>,
    libraries: BTreeMap<Library, Loaded>,
}

/// Serves the socket that is standard input. Libraries print to the other two streams.
pub fn serve() -> anyhow::Result<()> {
    // A call that hangs must not hold the GPU after the parent has gone, nor a crash leave a core of gigabytes.
    let _ = prctl::set_pdeathsig(Signal::SIGKILL);
    let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.peer_addr().context("this flag is for the probe's own children; run `vramscope probe`")?;
    // The exit frees everything. The libraries are not unloaded, since they are apt to crash when they are.
    let mut worker = std::mem::ManuallyDrop::new(Worker::default());
    for line in BufReader::new(&socket).lines() {
        let reply = worker.handle(serde_json::from_str(&line?)?).map_err(|error| format!("{error:#}"));
        (&socket).write_all(format!("{}\n", serde_json::to_string(&reply)?).as_bytes())?;
    }
    Ok(())
}

impl Worker {
    fn handle(&mut self, request: Request) -> anyhow::Result<()> {
        let Some((device, context)) = &self.primary else {
            if let Request::Start(uuid) = &request {
                let device = Driver::start()?.device(uuid)?;
                self.primary.insert((device, device.primary_context()?)).1.enter()?;
            }
            return Ok(());
        };
        match request {
            Request::Nothing | Request::Start(_) => {}
            Request::Buffer => self.buffer = Some(context.zeroed(BUFFER)?),
            Request::AddContext => self.second = Some(device.further_context()?),
            Request::DestroyContext => self.second = None,
            Request::Load(library, file) => {
                self.libraries.insert(library, Loaded::open(library, Path::new(&file))?);
            }
            Request::AddHandle(library) => {
                let bench = Bench { ordinal: device.ordinal, buffer: self.buffer.context("there is no buffer")? };
                self.libraries.get_mut(&library).context("it is not loaded")?.add_handle(bench)?;
            }
            Request::DestroyHandle(library) => {
                self.libraries.get_mut(&library).context("it is not loaded")?.destroy_handle()?;
            }
        }
        context.enter()
    }
}
