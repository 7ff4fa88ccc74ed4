//! The connection to one node: starts its launcher, reads its messages, and says why it ended.

use std::{
    io::{Read, Write},
    os::{fd::AsFd, unix::process::CommandExt},
    process::{Child, ChildStdin, Stdio},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, bail};
use nix::{
    poll::{PollFd, PollFlags, poll},
    sys::{
        prctl,
        signal::{Signal, killpg},
    },
    unistd::{Pid, setsid},
};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Launcher,
    lines::{Line, Receiver},
};
use crate::os::lock::lock;

/// Either end gives the other up after this long with nothing from it.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(20);
/// A node sends something every second, and we send it an empty line this often.
const HEARTBEAT: Duration = Duration::from_secs(2);
const SLOW_AFTER: Duration = Duration::from_secs(3);
const POLL_MS: u8 = 250;
const LONGEST_LINE: usize = 64 << 10;

pub enum Event<T> {
    /// A new stream begins, and what came before it is out of date.
    Connected,
    Message(T),
    /// Nothing has come for this long.
    Slow(Duration),
}

#[derive(Default)]
pub struct Link {
    /// Set while the node is connected.
    input: Mutex<Option<ChildStdin>>,
    is_closed: AtomicBool,
}

impl Link {
    /// False if the node is not connected. A request is never kept for later, when it might mean another process.
    pub fn send(&self, request: &impl Serialize) -> bool {
        let line = serde_json::to_string(request).unwrap_or_default() + "\n";
        lock(&self.input).as_mut().is_some_and(|input| input.write_all(line.as_bytes()).is_ok())
    }

    /// Has `connect` and `keep_connected` return soon.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
    }

    /// Connects again whenever the node is lost, until `close`. `each` gets the reason each time.
    pub fn keep_connected<T: DeserializeOwned>(
        &self,
        (launcher, node): (&Launcher, &str),
        order: &impl Serialize,
        mut each: impl FnMut(anyhow::Result<Event<T>>),
    ) {
        let mut last_well = Instant::now();
        while !self.is_closed.load(Ordering::Relaxed) {
            let began = Instant::now();
            let ended = self.connect((launcher, node), order, SILENCE_LIMIT, |event| {
                if matches!(event, Event::Message(_)) && began.elapsed() > SILENCE_LIMIT {
                    last_well = Instant::now();
                }
                each(Ok(event));
            });
            each(Err(ended.err().unwrap_or_else(|| anyhow!("lost: its stream ended"))));
            // Each try takes a step of a Slurm job, and a job may have only so many.
            let next =
                Instant::now() + (last_well.elapsed() / 4).clamp(Duration::from_secs(1), Duration::from_mins(15));
            while Instant::now() < next && !self.is_closed.load(Ordering::Relaxed) {
                thread::sleep(Duration::from_millis(POLL_MS.into()));
            }
        }
    }

    /// Sends `order`, and passes on what comes until the node has finished or has been silent for `patience`.
    pub fn connect<T: DeserializeOwned>(
        &self,
        (launcher, node): (&Launcher, &str),
        order: &impl Serialize,
        patience: Duration,
        mut each: impl FnMut(Event<T>),
    ) -> anyhow::Result<()> {
        let mut command = launcher.command(node)?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // In a session of its own it cannot write on the screen, nor take its keys.
        // SAFETY: both calls are safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(setsid().and_then(|_| prctl::set_pdeathsig(Signal::SIGTERM))?)) };
        let program = command.get_program().to_string_lossy().into_owned();
        let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
        let mut said = Said::default();
        let outcome = self.read(&mut child, order, patience, &mut said, &mut each);
        lock(&self.input).take();
        let status = end(&mut child);
        outcome.and_then(|()| if said.hello && status == Some(0) { Ok(()) } else { bail!(said.explain(status)) })
    }

    fn read<T: DeserializeOwned>(
        &self,
        child: &mut Child,
        order: &impl Serialize,
        patience: Duration,
        said: &mut Said,
        each: &mut impl FnMut(Event<T>),
    ) -> anyhow::Result<()> {
        let (mut out, mut errors) = (child.stdout.take().context("no output")?, child.stderr.take());
        let (mut receiver, mut pending, mut chunk) = (Receiver::new()?, Vec::new(), vec![0; 64 << 10]);
        let (mut heard, mut beat) = (Instant::now(), Instant::now());
        while !self.is_closed.load(Ordering::Relaxed) {
            let streams = [out.as_fd()].into_iter().chain(errors.as_ref().map(AsFd::as_fd));
            let mut polled: Vec<_> = streams.map(|stream| PollFd::new(stream, PollFlags::POLLIN)).collect();
            let _ = poll(&mut polled, POLL_MS);
            let ready: Vec<_> = polled.iter().map(|it| it.any() == Some(true)).collect();
            if let Some(stream) = errors.as_mut().filter(|_| ready[1]) {
                match stream.read(&mut chunk) {
                    Ok(count @ 1..) => keep_end(&mut said.errors, &String::from_utf8_lossy(&chunk[..count])),
                    _ => errors = None,
                }
            }
            let count = if ready[0] { out.read(&mut chunk)? } else { 0 };
            // Its last words may come after its output has ended.
            if ready[0] && count == 0 {
                if errors.is_none()
                    || heard.elapsed() > patience
                    || matches!(child.try_wait(), Ok(Some(_))) && !ready[1]
                {
                    break;
                }
                thread::sleep(Duration::from_millis(10));
            }
            pending.extend(&chunk[..count]);
            let whole = memchr::memrchr(b'\n', &pending).map_or(0, |last| last + 1);
            for line in String::from_utf8_lossy(&pending[..whole]).lines() {
                match receiver.read(line)? {
                    Line::Other => keep_end(&mut said.output, &format!("{line}\n")),
                    Line::Part => heard = Instant::now(),
                    Line::Hello => {
                        (*said, heard) = (Said { hello: true, ..Said::default() }, Instant::now());
                        *lock(&self.input) = child.stdin.take();
                        self.send(order);
                        each(Event::Connected);
                    }
                    Line::Message(message) => {
                        each(Event::Message(message));
                        heard = Instant::now();
                    }
                }
            }
            pending.drain(..whole.max(pending.len().saturating_sub(LONGEST_LINE)));
            if beat.elapsed() >= HEARTBEAT {
                beat = Instant::now();
                let _ = lock(&self.input).as_mut().map(|input| input.write_all(b"\n"));
            }
            match heard.elapsed() {
                silence if silence > patience => bail!("lost: no answer for {} s", silence.as_secs()),
                silence if silence > SLOW_AFTER => each(Event::Slow(silence)),
                _ => {}
            }
        }
        Ok(())
    }
}

/// What the launcher and the node have printed for people.
#[derive(Default)]
struct Said {
    hello: bool,
    output: String,
    /// Kept apart, because a line of it may come in several pieces.
    errors: String,
}

/// Appends `more`, and drops the start of a long text.
fn keep_end(text: &mut String, more: &str) {
    text.push_str(more);
    text.drain(..text.ceil_char_boundary(text.len().saturating_sub(2_000)));
}

impl Said {
    fn explain(&self, status: Option<i32>) -> String {
        let lines = || self.output.lines().chain(self.errors.lines()).map(str::trim).filter(|line| !line.is_empty());
        let is_missing =
            |line: &str| line.contains("vramscope") && ["not found", "No such file"].iter().any(|it| line.contains(it));
        let is_older =
            |line: &str| ["unrecognized subcommand", "unexpected argument"].iter().any(|it| line.contains(it));
        let own = env!("CARGO_PKG_VERSION");
        let last = lines().rfind(|line| line.starts_with("vramscope: ")).or(lines().next_back());
        match (self.hello, last) {
            (false, _) if status == Some(127) || lines().any(is_missing) => "has no vramscope on its PATH".into(),
            (false, _) if status == Some(0) || lines().any(is_older) => {
                format!("has another version of vramscope; install {own} there")
            }
            (true, Some(last)) if last.starts_with("vramscope: ") => last.into(),
            (_, Some(last)) => format!("lost: {last}"),
            (_, None) => "lost: the connection ended".into(),
        }
    }
}

/// The end of its input ends the node, and with it the launcher. One that lingers is told to go, and then made to.
fn end(child: &mut Child) -> Option<i32> {
    child.stdin.take();
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        for _ in 0..50 {
            if let Ok(Some(status)) = child.try_wait() {
                return status.code();
            }
            thread::sleep(Duration::from_millis(10));
        }
        let _ = killpg(Pid::from_raw(child.id() as i32), signal);
    }
    child.wait().ok()?.code()
}
