//! The collector's one queue of callers and marks that wait, with what each is waiting for.

use std::{cell::Cell, fs};

use super::{listener::Caller, waker::Waker};
use crate::{
    client::Request,
    model::{event::Action, units::Time},
    source::rings::{PendingMark, RequestState, Rings},
    wire::{self, Outcome},
};

/// How long a process may take to begin an inspection, and to finish it. The second is within `wire::MARK_WAIT`.
const BEGIN_TIMEOUT: Time = Time::seconds(1);
pub const FINISH_TIMEOUT: Time = Time::seconds(3);
/// `vramscope inspect` is not bound by that, so it waits longer for an inspection that has begun.
const CALLERS_TIMEOUT: Time = Time::seconds(10);

pub enum Waiting {
    /// The request has not been taken up yet.
    New(Caller),
    /// A mark waits for the inspections of the job's other processes.
    Mark(PendingMark, Asked),
    /// A caller waits for inspections. `pids` are the processes that its request covers.
    Inspection { caller: Caller, pids: Vec<u32>, asked: Asked },
    /// A caller waits for a process to make one of the calls of a release.
    Release { caller: Caller, pid: u32, action: Action, since: Time },
    /// A caller waits until the ledger can answer for a span.
    Span(Caller),
    /// A screen is open on the job. It waits for nothing, and stays here until it closes its connection.
    Screen(Caller),
}

impl Waiting {
    pub fn is_mark_of(&self, pid: u32) -> bool {
        matches!(self, Self::Mark(mark, _) if mark.pid == pid)
    }

    pub fn is_detach(&self) -> bool {
        matches!(self, Self::New(Caller { request: Request::Detach, .. }))
    }

    /// Whether it waits for an answer from this process.
    pub fn awaits(&self, process: u32) -> bool {
        matches!(*self, Self::Release { pid, .. } if pid == process)
            || self.asked().is_some_and(|asked| asked.sequences.iter().any(|&(pid, _)| pid == process))
    }

    pub fn asked(&self) -> Option<&Asked> {
        match self {
            Self::Mark(_, asked) | Self::Inspection { asked, .. } => Some(asked),
            _ => None,
        }
    }
}

/// Inspections that processes have been asked for together.
pub struct Asked {
    since: Time,
    /// When one of them was last seen in a walk. A request can take several, or wait behind another, with pauses between.
    last_busy: Cell<Time>,
    /// Each process that was asked, with its request's sequence number.
    sequences: Vec<(u32, u64)>,
    /// Those with no CUDA that were not asked for by name. Workers come and go, so it is no failure if one does not answer.
    optional: Vec<u32>,
    is_by_name: bool,
}

impl Asked {
    /// Asks those of `pids` that have Python in them.
    pub fn inspect(pids: impl Iterator<Item = u32>, named: Option<u32>, rings: &Rings, now: Time) -> Self {
        let sequences: Vec<_> = pids.filter_map(|pid| Some((pid, rings.ask(pid, wire::Request::Inspect)?))).collect();
        let optional =
            sequences.iter().map(|&(pid, _)| pid).filter(|&pid| Some(pid) != named && !rings.is_listening(pid));
        Self { since: now, last_busy: now.into(), optional: optional.collect(), sequences, is_by_name: named.is_some() }
    }

    pub fn is_over(&self, rings: &Rings, waker: &Waker, now: Time) -> bool {
        let states = || self.sequences.iter().map(|&(pid, sequence)| (pid, rings.request_state(pid, sequence)));
        if states().any(|(_, state)| matches!(state, RequestState::Inspecting)) {
            self.last_busy.set(now);
        }
        let is_late = now - self.since > if self.is_by_name { CALLERS_TIMEOUT } else { FINISH_TIMEOUT };
        states().all(|(pid, state)| match state {
            RequestState::Waiting => is_late || now - self.last_busy.get() > BEGIN_TIMEOUT,
            RequestState::Waking if self.optional.contains(&pid) && waker.refusal(pid).is_some() => true,
            RequestState::Waking => now - self.since > FINISH_TIMEOUT,
            RequestState::Inspecting => is_late,
            RequestState::Answered(_) | RequestState::Gone => true,
        })
    }

    /// The processes that have not taken the request up, with its sequence number.
    pub fn unanswered(&self, rings: &Rings) -> impl Iterator<Item = (u32, u64)> {
        self.sequences.iter().copied().filter(|&(pid, sequence)| rings.request_state(pid, sequence).is_pending())
    }

    pub fn failures(&self, rings: &Rings, waker: &Waker) -> Vec<String> {
        let failure = |&(pid, sequence): &(u32, u64)| {
            let reason = match rings.request_state(pid, sequence) {
                RequestState::Answered(Outcome::Done | Outcome::NoPython) => return None,
                RequestState::Answered(Outcome::UnknownPython) => {
                    "its build of Python is not one whose objects can be read"
                }
                RequestState::Answered(Outcome::Exiting) | RequestState::Gone => "it is exiting",
                RequestState::Answered(Outcome::Failed) => "the agent in it failed, as its notices say",
                RequestState::Answered(Outcome::NoMemory) => "it has too little host memory left to run the request",
                RequestState::Inspecting => {
                    "it is too slow, perhaps from swapping; its answer will be in the recording"
                }
                _ if is_stopped(pid) => "it is stopped; it will answer when it goes on",
                RequestState::Waking if let Some(refusal) = waker.refusal(pid) => refusal,
                RequestState::Waiting | RequestState::Waking => {
                    "one of its threads has kept Python's lock for over a second; it will answer when that lets go"
                }
            };
            Some(format!("process {pid} was not inspected: {reason}"))
        };
        self.sequences.iter().filter(|(pid, _)| !self.optional.contains(pid)).filter_map(failure).collect()
    }
}

fn is_stopped(pid: u32) -> bool {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    String::from_utf8_lossy(&status).lines().any(|line| line.starts_with("State:") && line.contains("stop"))
}
