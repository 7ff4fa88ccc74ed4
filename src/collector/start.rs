//! The collector's start: its files, its socket, and the job that it either starts or is told of.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, RawFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::Stdio,
    sync::{Arc, mpsc},
    thread,
};

use anyhow::Context;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::{
    Options,
    control::{Channel, Order, Reply},
    event_loop::{Collector, Message},
    job,
    recorder::Recorder,
};
use crate::{
    model::record::{Job, Origin},
    os::{clock::Clock, private_file::create_private},
    recording::runs,
    source::{self, rings::Rings},
};

/// Runs the collector of a job, speaking to `run` over standard input. With `parent`, it starts the job itself.
pub fn serve(options: &Options, parent: bool) -> anyhow::Result<()> {
    let inherited = open_descriptors();
    // A handler, not SIG_IGN, which the job would inherit. A write past `ulimit -f` then fails and kills no one.
    signal_hook::flag::register(libc::SIGXFSZ, Arc::default())?;
    let mut control = Channel::new(UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?))?;
    if let Err(error) = collect(options, parent, &mut control, &inherited) {
        let _ = control.send(&Reply::Failed { text: format!("{error:#}"), status: job::status_of(&error) });
    }
    Ok(())
}

fn collect(options: &Options, parent: bool, control: &mut Channel, inherited: &[RawFd]) -> anyhow::Result<()> {
    let clock = Clock::start();
    let origin = source::origin(clock, options.interval);
    let mut rings = Rings::open(clock).context("cannot open the collector's socket")?;
    let mut recorder = Recorder::create(options, &origin)?;
    let (sender, messages) = mpsc::channel();
    let mut described = Job { command: job::shown(&options.command), ..Job::default() };
    let started = if parent {
        start_job(options, &recorder.path, rings.name(), &mut described, sender.clone())
    } else {
        control.send(&Reply::Listening { socket: rings.name().into() })?;
        await_job(control, &mut described, sender.clone())
    };
    let notices = started.inspect_err(|_| recorder.discard())?;
    for &descriptor in inherited {
        // SAFETY: these were open before this program opened anything, so nothing in it owns them.
        unsafe { libc::close(descriptor) };
    }
    // Each traced process takes a few descriptors here.
    let _ = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
    runs::remember(&recorder.path);
    rings.expect(described.pid);
    recorder.begin(Origin { job: Some(described.clone()), ..origin }, notices);
    let _ = control.send(&Reply::Recording { path: recorder.path.clone().into() });
    Collector::new(clock, options.interval, described, rings, recorder, sender).run(&messages, control);
    Ok(())
}

/// With the screen, the collector is the job's parent, so that the job outlives the terminal.
fn start_job(
    options: &Options,
    recording: &Path,
    socket: &str,
    described: &mut Job,
    sender: mpsc::Sender<Message>,
) -> anyhow::Result<Vec<String>> {
    let (log_path, log) = create_log(options, recording)?;
    let (mut command, notices) = job::command(&options.command, socket);
    if std::env::var_os("PYTHONUNBUFFERED").is_none() {
        // The pane is to show lines as a terminal would: when they are printed.
        command.env("PYTHONUNBUFFERED", "1");
    }
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(0);
    let mut child = job::spawn(&mut command).inspect_err(|_| drop(fs::remove_file(&log_path)))?;
    described.pid = child.id();
    described.log = Some(log_path.to_string_lossy().into_owned());
    thread::spawn(move || sender.send(Message::JobEnded(job::wait(&mut child))));
    Ok(notices)
}

fn create_log(options: &Options, recording: &Path) -> anyhow::Result<(PathBuf, File)> {
    // Beside `train.vrs`, `train.log` is likely to be the user's own.
    let path =
        if options.record.is_some() { recording.with_added_extension("log") } else { recording.with_extension("log") };
    Ok((path.clone(), create_private(&path, options.force)?))
}

fn await_job(control: &mut Channel, described: &mut Job, sender: mpsc::Sender<Message>) -> anyhow::Result<Vec<String>> {
    let Some(Order::Started { pid, notices }) = control.receive() else { anyhow::bail!("the job did not start") };
    described.pid = pid;
    let mut orders = control.take_reader()?;
    thread::spawn(move || {
        let ending = if let Some(Order::Ended(ending)) = orders.receive() { ending } else { None };
        sender.send(Message::JobEnded(ending))
    });
    Ok(notices)
}

/// Those of the caller's beyond the standard three: a pipe that we kept open would never reach its end.
fn open_descriptors() -> Vec<RawFd> {
    let listed = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let mut descriptors: Vec<RawFd> = listed.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    // The listing's own descriptor is closed by now.
    descriptors
        .retain(|&descriptor| descriptor > 2 && fs::symlink_metadata(format!("/proc/self/fd/{descriptor}")).is_ok());
    descriptors
}
