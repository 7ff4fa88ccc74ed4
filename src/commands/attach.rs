//! `vramscope attach`: traces a job that is already running.

use std::{
    ffi::{OsStr, OsString},
    fs,
    io::{self, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::{ExitCode, Stdio},
};

use anyhow::{Context, bail, ensure};

use super::{
    filters::Filters,
    screen::{self, Looks},
};
use crate::{
    attach::{self, Enter},
    collector::{
        Options,
        attached::Order,
        control::{self, Launch, Reply},
        requests::{Collector, Request},
    },
    model::{text::printable, units::Time},
    os::signals::Inherited,
    recording::runs,
};

const INTERVAL: Time = Time::millis(10);

#[derive(Default, clap::Args)]
struct Recording {
    /// Record to this file, instead of the state folder
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// Also save the raw events, for a bug report (JSON lines, compressed with zstd)
    #[arg(long, value_name = "FILE")]
    events: Option<PathBuf>,
    /// Replace files that exist
    #[arg(long)]
    force: bool,
    /// Detach after this long, such as 30s or 2h
    #[arg(long, value_name = "TIME")]
    duration: Option<Time>,
}

#[derive(clap::Args)]
pub struct Args {
    /// The job's process. Its ranks and workers come along
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    pid: u32,
    /// Return once the job's memory is listed; the recording goes on
    #[arg(long)]
    no_tui: bool,
    #[command(flatten)]
    recording: Recording,
    #[command(flatten)]
    looks: Looks,
}

struct Traced {
    /// `None` if the process or its collector ended at once.
    collector: Option<Collector>,
    /// This command started the collector, so its options apply.
    is_new: bool,
}

impl Traced {
    fn already(collector: Collector) -> Self {
        Self { collector: Some(collector), is_new: false }
    }
}

pub fn run(&Args { pid, no_tui, ref recording, ref looks }: &Args) -> anyhow::Result<ExitCode> {
    let Recording { record, events, duration, .. } = recording;
    ensure!(record.as_deref() != Some(Path::new("-")), "an attached job cannot be recorded to a pipe; name a file");
    let known = Collector::of(pid).map_err(|error| attach::check(pid).err().map_or(error, Into::into))?;
    let Traced { collector, is_new } =
        known.map_or_else(|| start(pid, recording), |known| Ok(Traced::already(known)))?;
    ensure!(
        is_new || record.is_none() && events.is_none() && duration.is_none(),
        "process {pid} is traced already, so --record, --events and --duration cannot apply"
    );
    let answer = collector.with_context(|| gone(pid))?.ask(&Request::Inspect { pid })?;
    ensure!(answer.is_traced, answer.failures.join("; "));
    for failure in &answer.failures {
        writeln!(io::stderr(), "vramscope: {}", printable(failure))?;
    }
    if !no_tui && screen::usable() {
        screen::watch(
            &Filters { pids: vec![pid], users: Vec::new(), gpus: Vec::new(), interval: INTERVAL },
            None,
            looks,
        )?;
    }
    let state = match (is_new, duration) {
        _ if Collector::of(pid).ok().flatten().is_none() => format!("Process {pid} is no longer traced."),
        (false, _) => format!("Process {pid} is traced already."),
        (true, None) => format!("Attached to process {pid}, until it exits or `vramscope detach {pid}`."),
        (true, Some(duration)) => {
            format!("Attached to process {pid}, for {duration} or until `vramscope detach {pid}`.")
        }
    };
    writeln!(io::stdout(), "{state}\nRecording: {}", printable(&answer.recording.to_string_lossy()))?;
    Ok(ExitCode::SUCCESS)
}

/// The collector of a process, which is attached to first unless it is traced, and then stays so. `None` if the
/// process or its collector ended at once. The collector holds each request until the inventory is in.
pub fn ensure_attached(pid: u32) -> anyhow::Result<Option<Collector>> {
    match Collector::of(pid) {
        Ok(Some(collector)) => Ok(Some(collector)),
        // The refusal says more than why the memory map cannot be read.
        _ => start(pid, &Recording::default()).map(|traced| traced.collector),
    }
}

pub fn gone(pid: u32) -> String {
    format!("process {pid} has ended, or has been detached from")
}

fn start(pid: u32, recording: &Recording) -> anyhow::Result<Traced> {
    // The collector checks too, but here a refusal can quote the user's own command.
    attach::check(pid)?;
    start_collector(Order { pid, duration: recording.duration, is_invited: false, is_listed: true }, recording, None)
}

/// For a process that has asked to be traced, and loads the tracer itself when `enter` tells it to. False if
/// another command has attached first.
pub fn invite(
    pid: u32,
    record: Option<PathBuf>,
    force: bool,
    is_listed: bool,
    enter: &mut Enter,
) -> anyhow::Result<bool> {
    let order = Order { pid, duration: None, is_invited: true, is_listed };
    start_collector(order, &Recording { record, force, ..Recording::default() }, Some(enter))
        .map(|traced| traced.is_new)
}

fn start_collector(order: Order, recording: &Recording, mut enter: Option<&mut Enter>) -> anyhow::Result<Traced> {
    let (pid, Recording { record, events, force, .. }) = (order.pid, recording);
    crate::park::ensure_not_parked(pid)?;
    let (record, events, command) = (record.clone(), events.clone(), command_line(pid));
    let launch = Launch {
        options: Options { record, events, force: *force, interval: INTERVAL, command },
        is_parent: false,
        attach: Some(order),
        budget: None,
        signals: Inherited::default(),
        crash_file: runs::crash_file_name(),
    };
    let mut control =
        control::start_collector(&launch, Stdio::null()).context("cannot start the collector; check `ulimit -u`")?;
    loop {
        match control.receive() {
            Some(Reply::Listening { socket, .. }) => {
                return Ok(Traced { collector: Collector::at(&socket), is_new: true });
            }
            // Another command may have attached in the meantime.
            Some(Reply::Failed { text, .. }) => {
                return Collector::of(pid).ok().flatten().context(text).map(Traced::already);
            }
            Some(Reply::Load(argument)) if let Some(enter) = &mut enter => {
                control.send(&enter(c"vramscope_attach", &argument)?)?;
            }
            Some(_) => {}
            None => bail!("the collector ended before it had attached; `vramscope doctor` may say why"),
        }
    }
}

fn command_line(pid: u32) -> Vec<OsString> {
    let words = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    words.split(|&byte| byte == 0).filter(|word| !word.is_empty()).map(|word| OsStr::from_bytes(word).into()).collect()
}
