//! `vramscope run`: starts a collector and a traced job, and tells how it went.

use std::{
    env,
    ffi::OsString,
    io::{self, Write},
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    path::Path,
    process::{Child, Command, ExitCode, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, bail};
use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use super::{
    report::{check_budget, load},
    screen::{self, Left, Looks},
};
use crate::{
    collector::{
        Options,
        control::{Channel, Order, Reply},
        job,
    },
    model::text::printable,
    report::{self, Budget},
    wire::SOCKET_VARIABLE,
};

const OVER_BUDGET: u8 = 3;
/// For a collector that has been stopped: one that is only busy answers in a second or two.
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Args {
    /// Leave the terminal to the job, and print a summary when it ends
    #[arg(long)]
    no_tui: bool,
    /// Exit 3 if the job succeeds but its peak is over a limit: gpu=8GiB,gpu-in-use=6GiB,host=16GiB
    #[arg(long, value_name = "LIMITS")]
    budget: Option<Budget>,
    #[command(flatten)]
    looks: Looks,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    if args.options.record.as_deref() == Some(Path::new("-")) {
        bail!("a run cannot be recorded to standard output, which is the job's; name a file");
    }
    let with_screen = !args.no_tui && screen::usable();
    let mut control = start_collector(&args.options, with_screen).context("cannot start the collector")?;
    let status = match control.receive() {
        Some(Reply::Listening { socket }) => as_parent(args, &socket, &mut control),
        Some(Reply::Recording { path }) => on_screen(args, Path::new(&path))?,
        Some(Reply::Failed { text, status }) => {
            say(&text);
            status
        }
        _ => bail!("the collector ended before the job could start; `vramscope doctor` may say why"),
    };
    Ok(ExitCode::from(status))
}

/// A message that cannot be written must not change the job's status.
fn say(text: &str) {
    let _ = writeln!(io::stderr(), "vramscope: {}", printable(text));
}

fn start_collector(options: &Options, with_screen: bool) -> io::Result<Channel> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut collector = Command::new(env::current_exe()?);
    collector.args(["collect", &format!("--interval={}ms", options.interval.as_seconds() * 1e3)]);
    collector.args(with_screen.then_some("--parent")).args(options.force.then_some("--force"));
    for (flag, path) in [("--record=", &options.record), ("--events=", &options.events)] {
        collector.args(path.as_ref().map(|path| [flag.as_ref(), path.as_os_str()].into_iter().collect::<OsString>()));
    }
    collector.arg("--").args(&options.command).env_remove(SOCKET_VARIABLE);
    collector.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
    // SAFETY: `setsid` is safe to call between fork and exec.
    unsafe { collector.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
    collector.spawn()?;
    let control = Channel::new(ours)?;
    control.wait_at_most(PATIENCE)?;
    Ok(control)
}

/// As `time` is: the job has the terminal, the streams and the keyboard's signals.
fn as_parent(args: &Args, socket: &str, control: &mut Channel) -> u8 {
    let (mut command, notices) = job::command(&args.options.command, socket);
    for notice in &notices {
        say(notice);
    }
    let mut child = match job::spawn(&mut command) {
        Ok(child) => child,
        Err(error) => {
            say(&format!("{error:#}"));
            // Anything but `Started` has the collector remove its files; its answer says that it has.
            let _ = control.send(&Order::Ended(None)).map(|()| control.receive::<Reply>());
            return job::status_of(&error);
        }
    };
    let _ = control.send(&Order::Started { pid: child.id(), notices });
    let ending = wait_and_relay_signals(&mut child);
    let status = ending.map_or(1, |ending| ending.status);
    let _ = control.send(&Order::Ended(ending));
    let Some(Reply::Recording { path }) = control.receive() else {
        say("the collector was lost, so there is no recording");
        return status as u8;
    };
    match control.receive() {
        Some(Reply::Flushed { lingering, trouble }) => {
            trouble.inspect(|trouble| say(&format!("part of the recording could not be written: {trouble}")));
            if lingering {
                say("processes that the job started are still running, and still being recorded");
            }
        }
        _ => say("the collector was killed or stopped, so the recording ends early"),
    }
    conclude(args, Path::new(&path), Some(status))
}

/// The terminal sends Ctrl-C to the job itself. A signal that is sent to us by PID is meant for the job.
fn wait_and_relay_signals(child: &mut Child) -> Option<job::Ending> {
    let pid = child.id() as i32;
    // Only now, so that the job has inherited the dispositions that we were given, such as `nohup`'s.
    let relay = Signals::new([SIGINT, SIGQUIT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2]).map(|mut signals| {
        let handle = signals.handle();
        thread::spawn(move || {
            for signal in signals.forever().filter(|signal| ![SIGINT, SIGQUIT].contains(signal)) {
                // SAFETY: sends a signal to our own child.
                unsafe { libc::kill(pid, signal) };
            }
        });
        handle
    });
    let ending = job::wait(child);
    relay.iter().for_each(signal_hook::iterator::Handle::close);
    ending
}

fn on_screen(args: &Args, recording: &Path) -> anyhow::Result<u8> {
    let back =
        format!("the job goes on, and so does its recording. To return: vramscope replay {}", recording.display());
    match screen::follow_run(recording, &args.looks).with_context(|| back.clone())? {
        Left::JobEnded => return Ok(conclude(args, recording, None)),
        Left::Detached if args.budget.is_some() => say(&format!("the budget has not been checked; {back}")),
        Left::Detached => say(&back),
        Left::TerminalGone => {}
    }
    Ok(0)
}

/// Prints the summary, and gives the status to exit with.
fn conclude(args: &Args, recording: &Path, mut status: Option<i32>) -> u8 {
    let mut text = String::new();
    let mut whole = false;
    match load(recording) {
        Ok(history) => {
            let exits = || history.processes.values().filter_map(|process| process.exit?.1.status);
            whole = exits().next().is_some();
            status = status.or_else(|| exits().next());
            text += &report::summary(&history);
        }
        Err(error) => say(&format!("{error:#}")),
    }
    let mut status = status.map_or(1, |status| status as u8);
    if let Some(budget) = &args.budget {
        match check_budget(budget, recording) {
            Ok(verdict) if verdict.over || whole => {
                text += &verdict.text;
                status = if status == 0 && verdict.over { OVER_BUDGET } else { status };
            }
            // A budget that was not held against the whole job must not pass.
            _ => {
                say("the budget could not be checked: the recording does not reach the job's end");
                status = status.max(1);
            }
        }
    }
    let _ = writeln!(io::stderr(), "{}\nRecording: {}", text.trim_end(), printable(&recording.to_string_lossy()));
    status
}
