//! The course of a probe: check, ask if anyone could be disturbed, run, conclude.

use crossterm::event::KeyCode;

use super::{Page, Reply, ScreenRequest, Source, State, View};
use crate::{
    model::units::Time,
    probe::{Concerns, Step},
    tui::{feed::Data, wakeups::ProbeUpdate},
};

pub enum Stage {
    Checking,
    Asking(Concerns),
    Running,
    Cancelling,
    Over(Result<Vec<String>, String>),
}

pub struct Probe {
    pub device: u32,
    /// The process whose libraries it measures.
    pub mapped_by: Option<u32>,
    pub stage: Stage,
    pub steps: Vec<Step>,
    pub began: Time,
    pub ended: Option<Time>,
}

impl Probe {
    fn start(&mut self, device: u32) -> Reply {
        (self.device, self.stage) = (device, Stage::Running);
        Reply::Request(ScreenRequest::RunProbe { device, mapped_by: self.mapped_by })
    }
}

impl State {
    pub fn is_probing(&self) -> bool {
        self.probe.as_ref().is_some_and(|probe| matches!(probe.stage, Stage::Running | Stage::Cancelling))
    }

    pub(super) fn ask_for_probe(&mut self, data: &Data) -> Option<Reply> {
        if self.source != Source::Watch || self.is_of_many {
            return self
                .show_message("The probe needs the live view of this machine: run `vramscope` or `vramscope probe`.");
        }
        if self.is_probing() {
            self.open_page(Page::Probe);
            return None;
        }
        let view = View::new(self, data);
        let healthy = data.history.devices.values().find(|listed| listed.device.problem.is_none());
        let Some(device) = view.device().or(healthy.map(|listed| listed.device.index)) else {
            return self.show_message("There is no GPU to probe.");
        };
        let mapped_by =
            view.process().filter(|(_, listed)| listed.exit.is_none()).map(|(_, listed)| listed.process.pid);
        let (mapped_by, began) = (mapped_by.filter(|&pid| pid != self.pid), data.history.now);
        self.probe = Some(Probe { device, mapped_by, stage: Stage::Checking, steps: Vec::new(), began, ended: None });
        self.playhead.go_to_now();
        self.open_page(Page::Probe);
        Some(Reply::Request(ScreenRequest::CheckProbe(device)))
    }

    pub fn hear_probe(&mut self, update: ProbeUpdate, now: Time) -> Option<Reply> {
        let probe = self.probe.as_mut()?;
        match update {
            ProbeUpdate::Concerns { device, concerns } => {
                if device == probe.device && matches!(probe.stage, Stage::Checking) {
                    if concerns.reasons.is_empty() {
                        return Some(probe.start(device));
                    }
                    probe.stage = Stage::Asking(concerns);
                    self.open_page(Page::Probe);
                }
            }
            ProbeUpdate::Step(step) => probe.steps.push(*step),
            ProbeUpdate::Over(result) => (probe.stage, probe.ended) = (Stage::Over(result), Some(now)),
        }
        None
    }

    pub(super) fn probe_is_asking(&self) -> bool {
        self.probe.as_ref().is_some_and(|probe| matches!(probe.stage, Stage::Asking(_)))
    }

    /// Any key but the two offered is a no.
    pub(super) fn answer_probe(&mut self, key: KeyCode, now: Time) -> Option<Reply> {
        let probe = self.probe.as_mut()?;
        probe.began = now;
        match (&probe.stage, key) {
            (_, KeyCode::Char('y')) => Some(probe.start(probe.device)),
            (&Stage::Asking(Concerns { idle_twin: Some(twin), .. }), KeyCode::Char('i')) => Some(probe.start(twin)),
            _ => self.leave_probe(),
        }
    }

    pub(super) fn leave_probe(&mut self) -> Option<Reply> {
        match self.probe.as_mut() {
            Some(probe) if matches!(probe.stage, Stage::Running) => {
                probe.stage = Stage::Cancelling;
                return Some(Reply::Request(ScreenRequest::CancelProbe));
            }
            Some(Probe { stage: Stage::Cancelling, .. }) => {}
            _ => self.probe = None,
        }
        self.open_page(Page::Charts);
        None
    }
}
