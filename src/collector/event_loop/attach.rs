//! What the collector's loop does only for a job that it attached to.

use std::{fs, mem};

use super::{Collector, JobState};
use crate::{
    collector::{
        attached::Attached,
        requests::{Answer, Caller, Request},
        waiting::Waiter,
    },
    model::{
        event::{Event, EventKind},
        record::Exit,
        units::Time,
    },
    source::rings::Listing,
};

/// How long a request waits for inventories. One takes a second at most, unless the driver holds it up.
const FOR_INVENTORIES: Time = Time::seconds(5);

impl Collector {
    pub fn set_attached(&mut self, attached: Attached) {
        // Only the job's parent learns its status.
        (self.attached, self.ended) = (Some(attached), Some(Exit::default()));
    }

    /// The requests that can be passed on to the job now. A detach is left for `tend_attached`.
    pub(super) fn take_ready_callers(&mut self) -> Vec<Caller> {
        let is_listing = self.rings.pids().any(|pid| self.rings.listing(pid) == Listing::UnderWay);
        if is_listing && self.clock.now() < FOR_INVENTORIES || self.failure().is_some() {
            return Vec::new();
        }
        self.callers.extract_if(.., |caller| !matches!(caller.request, Request::Detach)).collect()
    }

    pub(super) fn listing_failures(&self, pids: &[u32]) -> Vec<String> {
        let waits = pids.iter().filter(|&&pid| self.rings.listing(pid) == Listing::UnderWay);
        waits
            .map(|pid| format!("process {pid} has not listed its memory yet: it is stopped, or its driver is busy"))
            .collect()
    }

    /// Why the job's own process has taken the tracer out again.
    fn failure(&self) -> Option<String> {
        let Listing::Failed(reason) = self.rings.listing(self.job.pid) else { return None };
        let (pid, remedy) =
            (self.job.pid, "It was left as it was; `vramscope run -- COMMAND` traces a job from its start");
        Some(format!("cannot attach to process {pid}: {reason}. {remedy}"))
    }

    pub(super) fn tend_attached(&mut self, now: Time) {
        let is_detach = |caller: &Caller| matches!(caller.request, Request::Detach);
        let Some(attached) = &self.attached else {
            for caller in self.callers.extract_if(.., |caller| is_detach(caller)).collect::<Vec<_>>() {
                let failure = "`vramscope run` started this job, and traces it until it exits";
                caller.answer(&self.answer(vec![failure.into()], true));
            }
            return;
        };
        let is_awaited = !self.callers.is_empty() || !self.waiting.is_empty();
        let is_over = attached.duration.is_some_and(|duration| now >= duration) && !is_awaited;
        // The command that attached is about to ask, and is to hear why.
        let has_failed = self.failure().is_some() && (is_awaited || now >= FOR_INVENTORIES);
        for (topic, text) in attached.take_notices() {
            self.apply(Event { time: now, kind: EventKind::Notice { topic, text } });
        }
        if is_over || has_failed || self.callers.iter().any(is_detach) {
            self.state = JobState::Detached;
        }
    }

    /// Call it once the recording is finished.
    pub(super) fn answer_after_detach(&mut self) {
        let Some(attached) = self.attached.as_ref().filter(|_| matches!(self.state, JobState::Detached)) else {
            return;
        };
        let mut failures = Vec::from_iter(self.failure());
        failures.extend(attached.detach(self.rings.pids()));
        let waiting = mem::take(&mut self.waiting).into_iter().filter_map(|waiting| match waiting.waiter {
            Waiter::Caller(caller, ..) => Some(caller),
            Waiter::Mark(_) => None,
        });
        for caller in mem::take(&mut self.callers).into_iter().chain(waiting) {
            let is_cut_off = !matches!(caller.request, Request::Detach) && failures.is_empty();
            let said = if is_cut_off { vec!["the job has just been detached from".into()] } else { failures.clone() };
            caller.answer(&self.answer(said, false));
        }
    }

    fn answer(&self, failures: Vec<String>, is_traced: bool) -> Answer {
        let length = fs::metadata(&self.recorder.path).map_or(0, |file| file.len());
        Answer { pids: Vec::new(), failures, is_traced, recording: self.recorder.path.clone().into(), length }
    }
}
