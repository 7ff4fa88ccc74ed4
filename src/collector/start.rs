//! The collector's start: its files, its socket, and the job that it either starts or is told of.

use std::{
    fs::File,
    io,
    os::{
        fd::AsFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    path::Path,
    sync::mpsc,
    thread,
};

use anyhow::Context;
use nix::{
    sys::resource::{Resource, getrlimit, setrlimit},
    unistd::{dup2_stdin, dup2_stdout},
};

use super::{
    attached::Attached,
    crash,
    event_loop::{Collector, Message},
    job, job_log,
    listener::Listener,
    recorder::Recorder,
};
use crate::{
    client::{
        Channel,
        launch::{Launch, Order, Reply},
    },
    model::{
        masking::command_line,
        record::{Job, Origin},
    },
    os::{
        clock::Clock,
        close_inherited_descriptors,
        private_file::{Provisional, create_private},
    },
    recording::runs,
    source::{self, rings::Rings},
};

const NO_THREAD: &str = "the collector cannot start a thread; check `ulimit -u`";

/// Runs a collector. Its standard output is the socket to the command that started it, and its input is the job's.
pub fn serve() -> anyhow::Result<()> {
    let mut control = Channel::new(UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?))?;
    dup2_stdout(File::options().write(true).open("/dev/null")?)?;
    let launch: Launch = control.receive().context("this command is for `vramscope run` to start")?;
    crash::report_panics_to(launch.crash_file.clone());
    if let Err(error) = collect(&launch, &mut control) {
        log::error!("{error:#}");
        let _ = control.send(&Reply::Failed { text: format!("{error:#}"), status: job::status_of(&error) });
    }
    Ok(())
}

fn collect(launch: &Launch, control: &mut Channel) -> anyhow::Result<()> {
    let (options, clock) = (&launch.options, Clock::start());
    let origin = source::origin(clock, options.interval);
    let mut rings = Rings::open(clock).context("cannot open the collector's socket")?;
    let mut listener = Listener::open(rings.name()).context("cannot open the collector's socket for requests")?;
    let mut recorder = Recorder::create(launch, &origin, control.try_clone()?)?;
    let (sender, messages) = mpsc::channel();
    let admission = launch.attach.map(|_| rings.admission());
    let start = if launch.is_parent { start_job } else { await_job };
    let attached = launch
        .attach
        .zip(admission.clone())
        .map(|(order, admission)| Attached::start(order, rings.name(), admission, control))
        .transpose()?;
    let (described, notices) = match launch.attach {
        Some(order) => (describe(launch, order.pid, None), Vec::new()),
        None => start(launch, &recorder.path, rings.name(), control, sender.clone())?,
    };
    // A pipe that we kept open would never reach its end, nor tell its writer that the job has gone.
    close_inherited_descriptors();
    let _ = File::open("/dev/null").map(dup2_stdin);
    // Each traced process takes a few descriptors here.
    let _ = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
    rings.expect(described.pid);
    recorder.begin(Origin { job: Some(described.clone()), ..origin }, notices);
    if let Some(category) = launch.category() {
        runs::remember(&recorder.path, category);
    }
    if launch.is_parent {
        let _ = control.send(&Reply::Started { pid: described.pid, recording: recorder.path.clone().into() });
    }
    // Not before now, since the users of an attached job become known as it is attached to.
    if let Some(Err(error)) = launch.attach.map(|order| listener.open_beside(order.pid)) {
        log::warn!("the job itself cannot ask for anything: {error}");
    }
    let forward = sender.clone();
    if let Err(error) = listener.serve(admission.as_ref(), &move |caller| drop(forward.send(Message::Request(caller))))
    {
        log::warn!("this run cannot be asked for anything: {error}");
    }
    let listening = Reply::Listening { socket: rings.name().into(), recording: recorder.path.clone().into() };
    let mut collector = Collector::new(clock, options.interval, described, rings, listener, recorder, sender);
    if let Some(attached) = attached {
        collector.set_attached(attached);
        let _ = control.send(&listening);
    }
    collector.run(&messages, control);
    Ok(())
}

fn describe(launch: &Launch, pid: u32, log: Option<String>) -> Job {
    Job { command: command_line(&launch.options.command), pid, log, task: launch.task() }
}

/// With the screen, the collector is the job's parent, so that the job outlives the terminal.
fn start_job(
    launch: &Launch,
    recording: &Path,
    socket: &str,
    control: &mut Channel,
    sender: mpsc::Sender<Message>,
) -> anyhow::Result<(Job, Vec<String>)> {
    let options = &launch.options;
    // Beside `train.vrs`, `train.log` is likely to be the user's own.
    let log_path =
        if options.record.is_some() { recording.with_added_extension("log") } else { recording.with_extension("log") };
    let (log, provisional) = Provisional::create(&log_path, options.force, create_private)?;
    let output = job_log::start(log).context("cannot start the process that keeps the job's log; check `ulimit -u`")?;
    let (mut command, mut notices) = job::command(launch, socket, recording);
    if std::env::var_os("PYTHONUNBUFFERED").is_none() {
        // The pane is to show lines as a terminal would: when they are printed.
        command.env("PYTHONUNBUFFERED", "1");
    }
    command.stdout(output.try_clone()?).stderr(output).process_group(0);

    // The thread comes first: nothing may fail once the job has started.
    let ((started, pids), mut control) = (mpsc::channel(), control.try_clone()?);
    let wait = move || {
        let ending = pids.recv().ok().and_then(job::wait);
        let _ = ending.map(|ending| control.send(&Reply::Ended(ending)));
        let _ = sender.send(Message::JobEnded(ending));
    };
    thread::Builder::new().name("wait".into()).spawn(wait).context(NO_THREAD)?;
    let pid = job::spawn(&mut command)?;
    let _ = started.send(pid);
    notices.extend(provisional.keep().err().map(|error| format!("{error:#}")));
    Ok((describe(launch, pid, Some(log_path.to_string_lossy().into())), notices))
}

/// With no screen, `run` is the job's parent, and reports its start and its end.
fn await_job(
    launch: &Launch,
    recording: &Path,
    socket: &str,
    control: &mut Channel,
    sender: mpsc::Sender<Message>,
) -> anyhow::Result<(Job, Vec<String>)> {
    let ((started, starts), mut orders) = (mpsc::channel(), control.try_clone()?);
    let listen = move || {
        let _ = started.send(orders.receive());
        let ending = if let Some(Order::Ended(ending)) = orders.receive() { ending } else { None };
        let _ = sender.send(Message::JobEnded(ending));
    };
    thread::Builder::new().name("orders".into()).spawn(listen).context(NO_THREAD)?;
    control.send(&Reply::Listening { socket: socket.into(), recording: recording.into() })?;
    let Ok(Some(Order::Started { pid, notices })) = starts.recv() else { anyhow::bail!("the job did not start") };
    Ok((describe(launch, pid, None), notices))
}
