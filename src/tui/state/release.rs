//! The course of a release from the screen: ask before attaching, show the plan, ask again, show the result.

use crossterm::event::KeyCode;

use super::{Page, Reply, ScreenRequest, State, View};
use crate::tui::feed::Data;

/// How far the command around the screen has got. The text is that of `vramscope release`.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum ReleaseProgress {
    Working,
    Planned { pid: u32, text: String, steps: Vec<String> },
    Over { text: String, failure: Option<String> },
}

#[derive(Clone, Copy)]
pub struct Releasing {
    pub pid: u32,
    /// The process is not traced, and even a plan would attach to it.
    pub asks_to_attach: bool,
}

impl State {
    pub(super) fn ask_for_release(&mut self, data: &Data) -> Option<Reply> {
        if !View::new(self, data).can_act() {
            return self.show_message("Only a job that is running on this machine can release memory.");
        }
        if data.release == Some(ReleaseProgress::Working) {
            self.open_page(Page::Release);
            return None;
        }
        let selected = View::new(self, data).process().filter(|(_, listed)| listed.exit.is_none());
        let Some((pid, is_traced)) = selected.map(|(_, listed)| (listed.process.pid, listed.process.traced)) else {
            return self.show_message("Select a running process to release its unused memory.");
        };
        self.releasing = Some(Releasing { pid, asks_to_attach: !is_traced });
        self.playhead.go_to_now();
        self.open_page(Page::Release);
        is_traced.then_some(Reply::Request(ScreenRequest::Release { pid, agreed: None }))
    }

    /// Another node takes a moment to answer, and until then the plan at hand may be another process's.
    pub fn release_progress<'a>(&self, data: &'a Data) -> Option<&'a ReleaseProgress> {
        let asked = self.releasing?.pid;
        data.release.as_ref().filter(|it| !matches!(it, ReleaseProgress::Planned { pid, .. } if *pid != asked))
    }

    /// The question that `y` answers, if there is one.
    pub fn release_question(&self, data: &Data) -> Option<&'static str> {
        match (self.releasing.filter(|_| self.page == Page::Release)?.asks_to_attach, self.release_progress(data)) {
            (true, _) => Some("Attach to it, and show the plan? y attaches, n goes back."),
            (false, Some(ReleaseProgress::Planned { .. })) => Some("Release this memory? y releases it, n goes back."),
            (false, _) => None,
        }
    }

    pub(super) fn answers_release(&self, key: KeyCode, data: &Data) -> bool {
        matches!(key, KeyCode::Char('y' | 'n')) && self.release_question(data).is_some()
    }

    pub(super) fn answer_release(&mut self, key: KeyCode, data: &Data) -> Option<Reply> {
        if key != KeyCode::Char('y') {
            self.open_page(Page::Charts);
            return None;
        }
        let releasing = self.releasing.as_mut()?;
        let agreed = match (std::mem::take(&mut releasing.asks_to_attach), &data.release) {
            (false, Some(ReleaseProgress::Planned { steps, .. })) => Some(steps.clone()),
            _ => None,
        };
        Some(Reply::Request(ScreenRequest::Release { pid: releasing.pid, agreed }))
    }
}
