//! Takes every signal that this process gets, and tells which of them the job has had too.

use std::{
    collections::VecDeque,
    io,
    os::fd::{AsFd, BorrowedFd},
    process,
    time::{Duration, Instant},
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        signal::{SigSet, Signal},
        signalfd::{SfdFlags, SignalFd},
    },
};

use super::witness::{Group, Report, Witness};

/// A scheduler signals a job's processes one by one. Ours and the witness's count as one signal if they come this
/// close together, so each is held back this long.
const TOGETHER: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub struct Received {
    pub number: i32,
    /// It was sent to every process, or to a group that we share with the job.
    pub is_broadcast: bool,
    /// Zero for the kernel.
    sender: u32,
    /// The value that came with it, from `sigqueue`.
    value: Option<u64>,
    time: Instant,
}

impl Received {
    pub fn send_to(self, pid: u32) {
        log::debug!("passing signal {} from process {} on to process {pid}", self.number, self.sender);
        // SAFETY: both calls only send a signal. The value is never used as a pointer here.
        unsafe {
            match self.value {
                Some(value) => libc::sigqueue(pid as i32, self.number, libc::sigval { sival_ptr: value as _ }),
                None => libc::kill(pid as i32, self.number),
            }
        };
    }
}

pub struct Relay {
    signals: SignalFd,
    group: Group,
    witness: Option<Witness>,
    /// Ours, until `TOGETHER` has passed.
    held: VecDeque<Received>,
    /// The witness's, as number, sender and time, until one of ours is matched with it.
    witnessed: Vec<(i32, u32, Instant)>,
    /// The stop signal that came last, unless a SIGCONT has come since.
    pub stop_asked: Option<i32>,
    /// A SIGINT has come.
    pub interrupted: bool,
}

impl Relay {
    /// Blocks every signal but those `left`, for good. Call it before any thread starts, so that all inherit that.
    pub fn start(group: Group, left: &[Signal]) -> io::Result<Self> {
        let mut taken = SigSet::all();
        for &signal in left {
            taken.remove(signal);
        }
        let signals = SignalFd::with_flags(&taken, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        taken.thread_block()?;
        let (witness, held, witnessed, stop_asked, interrupted) = Default::default();
        Ok(Self { signals, group, witness, held, witnessed, stop_asked, interrupted })
    }

    /// Call it once the job has started, and while this process has one thread.
    pub fn start_witness(&mut self) {
        let started = Witness::start(&self.signals, self.group);
        self.witness = started.inspect_err(|error| log::warn!("cannot start the signal witness: {error}")).ok();
    }

    /// Sleeps until a signal comes or is due, `other` can be read, or `limit` passes. Says whether `other` can be read.
    pub fn wait(&mut self, limit: Option<Duration>, other: Option<BorrowedFd>) -> bool {
        let due = self.held.front().map(|first| TOGETHER.saturating_sub(first.time.elapsed()));
        let timeout = due.into_iter().chain(limit).min().map(|time| time.as_millis() as u16 + 1);
        let sources = [self.witness.as_ref().map(Witness::descriptor), other, Some(self.signals.as_fd())];
        let mut polled: Vec<_> = sources.iter().flatten().map(|&fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        // An interruption by one of the signals that are left to handlers is only an early return.
        let _ = poll(&mut polled, PollTimeout::from(timeout));
        let mut ready = polled.iter().map(|source| source.any() == Some(true));
        let [has_report, is_readable, _] = sources.map(|source| source.is_some() && ready.next() == Some(true));
        self.take_signals();
        if has_report {
            self.read_report();
        }
        is_readable
    }

    pub fn take_signals(&mut self) {
        while let Ok(Some(signal)) = self.signals.read_signal() {
            let (number, sender) = (signal.ssi_signo as i32, signal.ssi_pid);
            // A change in a child's state, or SIGPIPE from a write of our own, is not meant for the job.
            if (number == libc::SIGCHLD && signal.ssi_code > 0) || sender == process::id() {
                continue;
            }
            match number {
                libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU => self.stop_asked = Some(number),
                libc::SIGCONT => self.stop_asked = None,
                libc::SIGINT => self.interrupted = true,
                _ => {}
            }
            // The terminal signals its whole foreground group, except that a hang-up goes to the session's leader.
            let from_terminal = self.group == Group::Shared
                && signal.ssi_code == libc::SI_KERNEL
                && matches!(number, libc::SIGINT | libc::SIGQUIT | libc::SIGTSTP | libc::SIGWINCH);
            let value = (signal.ssi_code == libc::SI_QUEUE).then_some(signal.ssi_ptr);
            self.held.push_back(Received { number, is_broadcast: from_terminal, sender, value, time: Instant::now() });
        }
    }

    /// Whether any signal is still held back.
    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// The next signal that has been held long enough to tell whether it was a broadcast.
    pub fn next_due(&mut self) -> Option<Received> {
        let mut received = self.held.pop_front_if(|first| first.time.elapsed() >= TOGETHER)?;
        if self.witness.as_mut().is_some_and(|witness| witness.ask().is_ok()) {
            while self.read_report() {}
        }
        self.witnessed.retain(|&(.., time)| time + TOGETHER >= received.time);
        let same = |&(number, sender, _): &(i32, u32, Instant)| (number, sender) == (received.number, received.sender);
        if let Some(index) = self.witnessed.iter().position(same) {
            self.witnessed.remove(index);
            received.is_broadcast = true;
        }
        Some(received)
    }

    /// Says whether the report was of a signal.
    fn read_report(&mut self) -> bool {
        match self.witness.as_mut().map(Witness::read) {
            Some(Ok(Report::Signal { number, sender })) => {
                let oldest = self.held.front().map_or_else(Instant::now, |first| first.time);
                self.witnessed.retain(|&(.., time)| time + 20 * TOGETHER >= oldest);
                self.witnessed.push((number, sender, Instant::now()));
                return true;
            }
            Some(Err(error)) => {
                log::warn!("the signal witness is lost, so a signal to the group may reach the job twice: {error}");
                self.witness = None;
            }
            Some(Ok(Report::UpToDate)) | None => {}
        }
        false
    }
}
