//! The keys that act on a job: attach, detach, park and resume. Each asks first.

use super::{Prompt, Reply, ScreenRequest, State, View};
use crate::{model::record::ProcessId, tui::feed::Data};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Control {
    Attach,
    Detach,
    Park,
    Resume,
}

impl Control {
    /// It fits in 80 columns.
    pub fn question(self, pid: u32) -> String {
        match self {
            Self::Attach => format!("Load the tracer into process {pid}, pausing it for a few ms? y or n"),
            Self::Detach => format!("Stop tracing the job of process {pid}? y or n"),
            Self::Park => format!("Move all of {pid} off its GPUs? Its CUDA calls wait for a resume. y or n"),
            Self::Resume => format!("Move process {pid} back to its GPUs? y or n"),
        }
    }
}

impl State {
    /// `Park` stands for `Resume` too.
    pub(super) fn ask_to(&mut self, control: Control, data: &Data) -> Option<Reply> {
        let view = View::new(self, data);
        let Some((id, listed)) = view.process() else { return self.show_message("Select a process first.") };
        let refusal = match control {
            Control::Attach if let Some(advice) = view.missing_rights("attach") => return self.show_message(&advice),
            _ if listed.exit.is_some() => "It has exited.",
            Control::Attach if listed.process.traced => "It is traced already.",
            _ if !view.can_act() => "Only the live view, plain `vramscope`, can do that.",
            _ if listed.process.uid.is_none() => "It is in another PID namespace. Do that from the host.",
            Control::Attach if view.attachable().is_none() => "Only the live view, plain `vramscope`, can attach.",
            Control::Detach if !listed.process.traced => "It is not traced.",
            _ => {
                let control =
                    if control == Control::Park && view.is_parked(listed) { Control::Resume } else { control };
                self.prompt = Some(Prompt::Control(control, id, listed.process.pid));
                return None;
            }
        };
        self.show_message(refusal)
    }

    pub(super) fn carry_out(&mut self, control: Control, id: ProcessId, pid: u32, data: &Data) -> Reply {
        if control == Control::Attach {
            self.inspection_asked = Some((id, data.history.now));
            self.show_message("An attach lasts until the job exits, or D detaches.");
        }
        Reply::Request(ScreenRequest::Control(control, pid))
    }
}
