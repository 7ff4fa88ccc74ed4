//! Marks and requests that wait for processes to answer.

use std::fs;

use super::requests::Caller;
use crate::{
    model::units::Time,
    source::rings::{PendingMark, RequestState, Rings},
    wire::{Outcome, Request},
};

/// How long a process may take to begin, and then in all. The second is within `wire::MARK_WAIT`.
const TO_BEGIN: Time = Time::seconds(1);
const TO_FINISH: Time = Time::seconds(3);

pub enum Waiter {
    Mark(PendingMark),
    /// With the processes that its request covers.
    Caller(Caller, Vec<u32>),
}

pub struct Waiting {
    pub waiter: Waiter,
    since: Time,
    /// Each process that was asked, with its request's sequence number.
    asked: Vec<(u32, u64)>,
}

impl Waiting {
    /// Asks those of `pids` that have a thread to answer with.
    pub fn ask(waiter: Waiter, request: Request, pids: impl Iterator<Item = u32>, rings: &Rings, now: Time) -> Self {
        Self { waiter, since: now, asked: pids.filter_map(|pid| Some((pid, rings.ask(pid, request)?))).collect() }
    }

    pub fn is_mark_of(&self, pid: u32) -> bool {
        matches!(&self.waiter, Waiter::Mark(mark) if mark.pid == pid)
    }

    pub fn is_over(&self, rings: &Rings, now: Time) -> bool {
        self.asked.iter().all(|&(pid, sequence)| match rings.request_state(pid, sequence) {
            RequestState::Waiting => now - self.since > TO_BEGIN,
            RequestState::Inspecting => now - self.since > TO_FINISH,
            RequestState::Answered(_) | RequestState::Gone => true,
        })
    }

    /// The processes that have not taken the request up, with its sequence number.
    pub fn unanswered(&self, rings: &Rings) -> impl Iterator<Item = (u32, u64)> {
        self.asked
            .iter()
            .copied()
            .filter(|&(pid, sequence)| rings.request_state(pid, sequence) == RequestState::Waiting)
    }

    pub fn failures(&self, rings: &Rings) -> Vec<String> {
        let failure = |&(pid, sequence): &(u32, u64)| {
            let reason = match rings.request_state(pid, sequence) {
                RequestState::Answered(Outcome::Done | Outcome::NoPython) => return None,
                RequestState::Answered(Outcome::UnknownPython) => {
                    "its build of Python is not one whose objects can be read"
                }
                RequestState::Answered(Outcome::Exiting) | RequestState::Gone => "it is exiting",
                RequestState::Answered(Outcome::Failed) => "the agent in it failed, as its notices say",
                RequestState::Inspecting => {
                    "it is too slow, perhaps from swapping; its answer will be in the recording"
                }
                RequestState::Waiting if is_stopped(pid) => "it is stopped; it will answer when it goes on",
                RequestState::Waiting => {
                    "one of its threads has kept Python's lock for over a second; it will answer when that lets go"
                }
            };
            Some(format!("process {pid} was not inspected: {reason}"))
        };
        self.asked.iter().filter_map(failure).collect()
    }
}

fn is_stopped(pid: u32) -> bool {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    String::from_utf8_lossy(&status).lines().any(|line| line.starts_with("State:") && line.contains("stop"))
}
