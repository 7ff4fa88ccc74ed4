//! What the user has chosen, and what follows from it. Nothing here draws.

mod actions;
pub mod advice;
mod attention;
mod controls;
pub mod detail_table;
mod landmarks;
mod modules;
pub mod nodes;
mod playhead;
mod probe;
mod release;
mod selection;
mod steps;
mod tree;
mod view;

use std::collections::BTreeSet;

pub use self::{
    controls::Control,
    modules::{ModuleChoices, Modules, When},
    playhead::{Playhead, Window},
    probe::{Probe, Stage},
    release::{ReleaseProgress, Releasing},
    selection::{Selection, Target},
    tree::{Row, Tree, brief_title, idle_for, is_ours, is_present},
    view::{View, main_gpu},
};
use super::{draw::Area, feed::Data, keys::Action};
use crate::{
    history::Scene,
    model::{
        record::{Place, ProcessId},
        units::Time,
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// This machine, as it is now.
    Watch,
    /// A job on this machine that has no terminal of its own.
    Run,
    Replay,
    Demo,
}

/// What only the command around the screen can do.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum ScreenRequest {
    /// One of many sources has been selected, and is about to be drawn.
    Load,
    Mark(String),
    /// Find out whether a probe of this device could disturb anyone.
    CheckProbe(u32),
    RunProbe {
        device: u32,
        mapped_by: Option<u32>,
    },
    CancelProbe,
    InterruptJob,
    /// Ask the traced process with this PID who holds its memory. The answer comes as records.
    Inspect(u32),
    /// With the process's PID. An attach is followed by an inspection.
    Control(Control, u32),
    /// Apply the steps that were agreed to, or with none make a plan. The answer comes through `Feed::release`.
    Release {
        pid: u32,
        agreed: Option<Vec<String>>,
    },
}

#[derive(Debug, PartialEq, Eq)]
pub enum Reply {
    Quit,
    Suspend,
    Repaint,
    Request(ScreenRequest),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Page {
    Charts,
    Details,
    Compare,
    Modules,
    Steps,
    Inside,
    Ranks,
    Why,
    References,
    Release,
    Output,
    Probe,
    Help,
}

pub const TABS: [(Page, &str); 8] = [
    (Page::Charts, "Charts"),
    (Page::Why, "Findings"),
    (Page::References, "Holders"),
    (Page::Details, "Details"),
    (Page::Steps, "Steps"),
    (Page::Modules, "Modules"),
    (Page::Ranks, "Ranks"),
    (Page::Output, "Output"),
];

/// A question in the footer, which takes the next keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prompt {
    Filter,
    Interrupt,
    /// For the process with this id and PID.
    Control(Control, ProcessId, u32),
}

/// The first of two moments to compare.
pub struct Pin {
    pub time: Time,
    pub scene: Scene,
}

/// Where the last frame put things, for the keys and clicks that depend on it.
#[derive(Default)]
pub struct Drawn {
    pub plot: Option<Area>,
    /// The time now, at the end of a live axis.
    pub clock: Option<Area>,
    pub targets: Vec<(Area, Target)>,
    pub buttons: Vec<(Area, Action)>,
    /// On a chart of steps: the bar or the point that each column shows.
    pub shown: Vec<usize>,
    pub last_scroll: i32,
    /// The source line on the highlighted row.
    pub line: Option<Place>,
    /// The module on the highlighted row, if it has children, and whether they are listed.
    pub branch: Option<(String, bool)>,
}

pub struct State {
    pub source: Source,
    /// It is one of many nodes or tasks, and may be another machine.
    pub is_of_many: bool,
    /// Our own.
    pub uid: u32,
    pub pid: u32,
    pub selection: Selection,
    pub playhead: Playhead,
    pub page: Page,
    /// The page's highlighted or first row. The output counts from its end.
    pub scroll: i32,
    /// Details and comparisons show the host, not the GPU.
    pub on_host: Option<bool>,
    /// The lines that the user has opened, or closed: an entry point starts open.
    pub toggled: BTreeSet<Place>,
    pub modules: ModuleChoices,
    pub steps: steps::StepChoices,
    pub pin: Option<Pin>,
    /// Marks that only this screen knows of.
    pub marks: Vec<(Time, String)>,
    marks_dropped: u32,
    pub probe: Option<Probe>,
    pub releasing: Option<Releasing>,
    /// The process that was last asked for an inspection, and when.
    pub inspection_asked: Option<(ProcessId, Time)>,
    pub prompt: Option<Prompt>,
    /// The answer to the last key.
    pub message: Option<String>,
    pub drawn: Drawn,
    begun: bool,
}

impl State {
    pub fn new(source: Source, uid: u32, pid: u32) -> Self {
        Self {
            source,
            is_of_many: false,
            uid,
            pid,
            selection: Selection::default(),
            playhead: Playhead::default(),
            page: Page::Charts,
            scroll: 0,
            on_host: None,
            toggled: BTreeSet::new(),
            modules: ModuleChoices::default(),
            steps: steps::StepChoices::default(),
            pin: None,
            marks: Vec::new(),
            marks_dropped: 0,
            probe: None,
            releasing: None,
            inspection_asked: None,
            prompt: None,
            message: None,
            drawn: Drawn::default(),
            begun: false,
        }
    }

    /// Brings the choices up to date with the data, before a frame.
    pub fn settle(&mut self, data: &Data) {
        let own = (self.source == Source::Watch).then_some((self.uid, self.pid));
        self.selection.attention.refresh(&data.history, self.playhead.cursor);
        self.selection.settle(&data.history, own);
        if !std::mem::replace(&mut self.begun, true) && !data.is_live() {
            self.playhead.cursor = landmarks::opening(&View::new(self, data));
            self.playhead.playing = self.source == Source::Demo && self.playhead.cursor.is_some();
        }
        if !data.is_live() {
            self.playhead.frozen = None;
        }
        let view = View::new(self, data);
        let life = view.life();
        let until = self.playhead.frozen.map_or(life.end, |frozen| life.end.min(frozen + Time(1)));
        self.playhead.start = view.process().map_or(Time::ZERO, |(_, listed)| listed.chart_start(&(life.start..until)));
        self.playhead.follow_cursor(life, data.is_live());
    }

    /// On pages with text worth copying, the mouse is left to the terminal.
    pub fn wants_mouse(&self) -> bool {
        !matches!(self.page, Page::Why | Page::References | Page::Release | Page::Output)
    }
}
