//! What the collector's loop does only for a job that it attached to.

use std::mem;

use super::{Collector, JobState};
use crate::{
    client::Request,
    collector::{attached::Attached, queue::Waiting},
    model::{
        event::{Event, EventKind, Found, Trace},
        record::Exit,
        units::Time,
    },
    recording::runs,
    source::rings::Listing,
};

/// How long a request waits for inventories. One takes a second at most, unless the driver holds it up.
const INVENTORY_TIMEOUT: Time = Time::seconds(5);

impl Collector {
    pub fn set_attached(&mut self, attached: Attached) {
        // Only the job's parent learns its status.
        (self.attached, self.ended) = (Some(attached), Some(Exit::default()));
    }

    /// NVML can take longer to start than an inventory to finish, and only its figures tell imported memory apart.
    pub(super) fn put_lists_before_inventories(&mut self) {
        let is_begin =
            |event: &&Event| matches!(event.kind, EventKind::Trace { trace: Trace::Found(Found::Begin), .. });
        let Some(first) = self.drained.events.iter().filter(is_begin).map(|event| event.time).min() else { return };
        for event in self.drained.events.iter_mut().filter(|event| matches!(event.kind, EventKind::GpuProcesses { .. }))
        {
            event.time = event.time.min(first);
        }
    }

    /// False while the job's older memory is being listed, and after the attach has failed.
    pub(super) fn is_ready_for_requests(&self) -> bool {
        let is_listing = self.rings.pids().any(|pid| self.rings.listing(pid) == Listing::UnderWay);
        (!is_listing || self.clock.now() >= INVENTORY_TIMEOUT) && self.failure().is_none()
    }

    pub(super) fn is_temporary(&self) -> bool {
        self.attached.as_ref().is_some_and(|attached| attached.idle_timeout.is_some())
    }

    /// Returns whether the attach was temporary. Its recording is from now on kept as that of an `attach` is.
    pub(super) fn make_permanent(&mut self) -> bool {
        let was_temporary = self.attached.as_mut().and_then(|attached| attached.idle_timeout.take()).is_some();
        if was_temporary {
            runs::count_as_run(&self.recorder.path);
        }
        was_temporary
    }

    /// Puts off the end of a temporary attach if anything is using it now.
    pub(super) fn note_use(&mut self, now: Time) {
        if let Some(attached) = &mut self.attached
            && (!self.queue.is_empty() || self.measures.has_open_spans())
        {
            attached.last_used = now;
        }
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

    /// Decides whether the attach ends now.
    pub(super) fn update_attached(&mut self, now: Time) {
        let Some(attached) = &self.attached else { return };
        let is_awaited = self.queue.iter().any(|waiting| !matches!(waiting, Waiting::Screen(_)));
        let is_idle = attached.idle_timeout.is_some_and(|timeout| now - attached.last_used >= timeout);
        let is_over = (is_idle || attached.duration.is_some_and(|duration| now >= duration)) && !is_awaited;
        // After a failure the collector stays until the command that attached has asked, so that it can be told why.
        let has_failed = self.failure().is_some() && (is_awaited || now >= INVENTORY_TIMEOUT);
        for (topic, text) in attached.take_notices() {
            self.apply(Event { time: now, kind: EventKind::Notice { topic, text } });
        }
        if is_over || has_failed || self.queue.iter().any(Waiting::is_detach) {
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
        self.listener.close();
        for waiting in mem::take(&mut self.queue) {
            let (Waiting::New(caller) | Waiting::Inspection { caller, .. } | Waiting::Span(caller)) = waiting else {
                continue;
            };
            let is_cut_off = !matches!(caller.request, Request::Detach) && failures.is_empty();
            let reasons =
                if is_cut_off { vec!["the job has just been detached from".into()] } else { failures.clone() };
            caller.reply(&self.answer(Vec::new(), reasons));
        }
    }
}
