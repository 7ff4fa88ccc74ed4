//! The history as seen through the user's choices: one process or device, at one moment.

use std::{
    cell::{Cell, OnceCell},
    ops::Range,
};

use super::{Control, Prompt, Row, Source, State, Target, Tree, Window, tree::is_present};
use crate::{
    findings::{self, Finding, Holders, Lead},
    history::{History, Mark, PeakInUse, ProcessHistory, Scene, StepHistory, Timeline, Usage},
    model::{
        record::{Detail, Memory, Process, ProcessId, Sample, Series},
        units::{Bytes, Time},
    },
    tui::{draw::Area, feed::Data},
};

pub struct View<'a> {
    pub state: &'a State,
    pub data: &'a Data,
    pub history: &'a History,
    /// The cursor, or else the latest moment.
    pub at: Time,
    /// Where an axis has written the time now, for `Drawn::clock`.
    pub clock: Cell<Option<Area>>,
    tree: OnceCell<Tree<'a>>,
    scene: OnceCell<Scene>,
    answer: OnceCell<Vec<Lead>>,
}

impl<'a> View<'a> {
    pub fn new(state: &'a State, data: &'a Data) -> Self {
        let (history, at) = (&data.history, state.playhead.cursor.unwrap_or(data.history.now));
        Self {
            state,
            data,
            history,
            at,
            clock: Cell::new(None),
            tree: OnceCell::new(),
            scene: OnceCell::new(),
            answer: OnceCell::new(),
        }
    }

    pub fn tree(&self) -> &Tree<'a> {
        self.tree.get_or_init(|| Tree::new(self.history))
    }

    pub fn rows(&self) -> Vec<Row> {
        self.tree().rows(&self.state.selection, self.at)
    }

    pub fn process(&self) -> Option<(ProcessId, &'a ProcessHistory)> {
        let id = self.state.selection.process()?;
        Some((id, self.history.processes.get(&id)?))
    }

    /// The selected device, or the one charted for the selected process.
    pub fn device(&self) -> Option<u32> {
        match self.state.selection.target? {
            Target::Device(index) => Some(index),
            Target::Process(_) => self.state.selection.gpu.or_else(|| main_gpu(self.process()?.1)),
        }
    }

    /// The selected process's charted GPU, if it has one, and its host memory.
    pub fn memories(&self) -> Vec<Series> {
        let Some((process, listed)) = self.process() else { return Vec::new() };
        let memories = self.device().map(Memory::Gpu).into_iter().chain([Memory::Host]);
        memories.filter(|memory| listed.tracks.contains_key(memory)).map(|memory| Series { process, memory }).collect()
    }

    /// The timeline that the cursor steps along.
    pub fn timeline(&self) -> Option<&'a Timeline> {
        match self.state.selection.target? {
            Target::Device(index) => Some(&self.history.devices.get(&index)?.used),
            Target::Process(_) => Some(&self.history.track(*self.memories().first()?)?.timeline),
        }
    }

    /// All the time that there is to chart of the selection.
    pub fn life(&self) -> Range<Time> {
        let end = self.history.now + Time(1);
        let (start, end) = match self.process() {
            Some((_, process)) => (process.start(), process.exit.map_or(end, |(exited, _)| exited)),
            None => (self.timeline().and_then(Timeline::start), end),
        };
        let start = start.unwrap_or(self.history.now).min(Time::MAX - Time(1));
        start..end.max(start + Time(1))
    }

    pub fn window(&self, columns: i32) -> Window {
        self.state.playhead.window(self.life(), self.data.is_live(), columns)
    }

    pub fn is_following(&self) -> bool {
        self.state.playhead.cursor.is_none()
    }

    /// What a timeline holds at this moment.
    pub fn reading(&self, timeline: &Timeline) -> Option<Sample> {
        match timeline.last() {
            Some(last) if self.is_following() || last.time < self.at => Some(last),
            _ => timeline.at(self.at),
        }
    }

    /// What a series holds at this moment; for a process that has gone, what it last held.
    pub fn sample(&self, series: Series) -> Option<Sample> {
        let (process, track) = (self.history.processes.get(&series.process)?, self.history.track(series)?);
        if !process.alive_at(self.at) {
            return Some(track.last_held().detail.sample)
                .filter(|held| held.series == series)
                .or(track.timeline.last());
        }
        // When the agent reclassifies blocks later, the recorded peak is corrected but the timeline is not. So with
        // the cursor on a peak, show the corrected figures.
        let in_use = || Some(peak_in_use_at(self.history, series, self.at)?.latest_detail.as_ref()?.sample);
        let peak = Some(track.now().peak).filter(|peak| peak.time == self.at).or_else(in_use);
        self.reading(&track.timeline).map(|sample| peak.filter(|_| !self.is_following()).unwrap_or(sample))
    }

    /// The heading of `sample`'s figures.
    pub fn moment_name(&self, process: Option<&ProcessHistory>) -> &'static str {
        match process {
            Some(process) if !process.alive_at(self.at) => "last",
            _ if !self.is_following() => "cursor",
            _ if self.data.is_live() => "now",
            _ => "end",
        }
    }

    /// Every series at this moment, and the selected process as last seen if it has gone.
    pub fn scene(&self) -> &Scene {
        self.scene.get_or_init(|| {
            let mut scene =
                if self.is_following() { self.history.scene_now() } else { scene_at(self.history, self.at) };
            if let Some((id, listed)) = self.process() {
                add_if_gone(&mut scene, id, listed, self.at);
            }
            scene
        })
    }

    pub fn detail(&self, series: Series) -> Option<&Detail> {
        self.scene().get(&series).map(|usage| &*usage.detail).filter(|detail| detail.sample.series == series)
    }

    pub fn findings(&self) -> Vec<Finding> {
        let Some((id, process)) = self.process() else { return Vec::new() };
        findings::of(self.history, self.scene(), id, self.at_or_exit(process))
    }

    /// What needs attention in the selected process's job: in a run all of it, and otherwise it and its descendants.
    pub fn answer(&self) -> &[Lead] {
        self.answer.get_or_init(|| self.find_answer())
    }

    fn find_answer(&self) -> Vec<Lead> {
        let Some((selected, listed)) = self.process() else { return Vec::new() };
        let of_job = self.history.processes.iter().filter(|(_, it)| it.process.of_job).map(|(&id, _)| id);
        let is_of_run = self.history.origin.job.is_some() && listed.process.of_job;
        let mut job: Vec<_> = if is_of_run { of_job.collect() } else { self.tree().family(selected) };
        let mut scene = self.scene().clone();
        // A worker that died of a failure is still the answer, while the rest of its job runs on.
        job.retain(|id| {
            let (process, has_failed) =
                (&self.history.processes[id], self.history.failures.iter().any(|it| it.process == *id));
            *id == selected || is_present(process, self.at) || has_failed || self.is_following() && !self.data.is_live()
        });
        for &id in &job {
            add_if_gone(&mut scene, id, &self.history.processes[&id], self.at);
        }
        findings::answer(self.history, &scene, job, self.at)
    }

    /// How many steps the selected process has finished, and what batch would fit.
    pub fn steps(&self) -> Option<String> {
        let (id, process) = self.process()?;
        let series = Series { process: id, memory: Memory::Gpu(self.device()?) };
        findings::steps::sentence(self.history, self.scene(), series, self.at_or_exit(process))
    }

    pub fn step_history(&self) -> Option<&'a StepHistory> {
        Some(&self.process()?.1.tracks.get(&Memory::Gpu(self.device()?))?.steps)
    }

    fn at_or_exit(&self, process: &ProcessHistory) -> Time {
        process.exit.map_or(self.at, |(exited, _)| self.at.min(exited))
    }

    /// The one of `memories` that is shown where there is room for only one: that of the answer, until Tab is pressed.
    pub fn memory_in_focus(&self) -> Option<Series> {
        let is_about_host = || self.answer().first().is_some_and(|lead| lead.finding.memory == Memory::Host);
        let memories = self.memories();
        if self.state.on_host.unwrap_or_else(is_about_host) { memories.last() } else { memories.first() }.copied()
    }

    /// Who holds one of the selected process's memories, if it had been inspected by this moment.
    pub fn holders(&self, series: Series) -> Option<Holders<'_>> {
        Holders::of(self.process()?.1, self.detail(series)?, self.at)
    }

    pub fn is_parked(&self, listed: &ProcessHistory) -> bool {
        let host = listed.tracks.get(&Memory::Host).and_then(|track| track.at(self.at));
        listed.alive_at(self.at) && host.is_some_and(|usage| usage.detail.parked > Bytes::ZERO)
    }

    /// The recording's marks and this screen's own. On a whole machine, one job's marks are not on another's charts.
    pub fn marks(&self) -> impl DoubleEndedIterator<Item = (Time, &'a str)> + use<'a> {
        let own = self.state.marks.iter().map(|(time, name)| (*time, name.as_str()));
        let history = self.history;
        let (is_run, selected) = (self.history.origin.job.is_some(), self.state.selection.process());
        let job = selected.filter(|_| !is_run && !self.history.marks.is_empty()).map(|id| self.tree().job_of(id));
        let applies = move |mark: &&Mark| {
            is_run
                || mark
                    .process
                    .filter(|id| history.processes.contains_key(id))
                    .is_none_or(|id| job.iter().flatten().any(|&it| it == id))
        };
        self.history.marks.iter().filter(applies).map(|mark| (mark.time, mark.name.as_str())).chain(own)
    }

    /// A mark's name, or else the time.
    pub fn name_of(&self, time: Time) -> String {
        self.marks().rfind(|&(marked, _)| marked == time).map_or_else(|| time.to_string(), |(_, name)| name.into())
    }

    /// The selected process, if it is alive on this machine and only watched.
    fn watched_here(&self) -> Option<(ProcessId, &Process)> {
        let (id, listed) = self.process().filter(|_| self.state.source == Source::Watch && self.data.is_live())?;
        (listed.exit.is_none() && !listed.process.traced && listed.process.uid.is_some())
            .then_some((id, &listed.process))
    }

    /// The selected process and its PID, if this screen can attach to it. That takes the same rights as reading it.
    pub fn attachable(&self) -> Option<(ProcessId, u32)> {
        self.watched_here().filter(|(_, process)| !process.unreadable).map(|(id, process)| (id, process.pid))
    }

    /// What to do, if only rights are missing for an attach. `command` is what root is to run on the process.
    pub fn missing_rights(&self, command: &str) -> Option<String> {
        let pid = self.watched_here().filter(|(_, process)| process.unreadable)?.1.pid;
        Some(if self.state.uid == 0 {
            "No right to attach: a container needs `--cap-add SYS_PTRACE`.".into()
        } else {
            format!("No right to attach: run `sudo $(which vramscope) {command} {pid}`.")
        })
    }

    /// The next step for a page that needs the selected process to be traced.
    pub fn way_to_trace(&self, command: &str) -> String {
        let other = match (self.attachable(), &self.state.prompt) {
            (Some(_), Some(Prompt::Control(Control::Attach, ..))) => "Press y to attach.",
            (Some(_), _) => "Press a to attach.",
            (None, _) => "Start it as `vramscope run -- COMMAND`.",
        };
        self.missing_rights(command).unwrap_or_else(|| other.into())
    }

    /// It shows a machine or a run that is still going, so its processes can be asked and acted on.
    pub fn can_act(&self) -> bool {
        matches!(self.state.source, Source::Watch | Source::Run) && self.data.is_live()
    }

    pub fn job_is_running(&self) -> bool {
        self.state.source == Source::Run && self.data.is_live()
    }
}

/// The GPU on which it has held most.
pub fn main_gpu(process: &ProcessHistory) -> Option<u32> {
    let used = process.gpus().filter(|(_, track)| track.peak_total() > Bytes::ZERO);
    used.min_by_key(|(_, track)| std::cmp::Reverse(track.peak_total())).map(|(device, _)| device)
}

/// Adds a process that had exited by `at`, as last seen with its memory held.
pub fn add_if_gone(scene: &mut Scene, process: ProcessId, listed: &ProcessHistory, at: Time) {
    if !listed.alive_at(at) {
        scene.extend(listed.tracks.iter().map(|(&memory, track)| (Series { process, memory }, track.last_held())));
    }
}

/// Marks, failures and peaks keep details of their own, which are exact where the history's are thinned.
pub fn scene_at(history: &History, time: Time) -> Scene {
    let marked = history.marks.iter().rfind(|mark| mark.time == time).map(|mark| &mark.scene);
    let refused = || history.failures.iter().rfind(|refusal| refusal.time == time).map(|refusal| &refusal.scene);
    if let Some(scene) = marked.or_else(refused) {
        return scene.clone();
    }
    let mut scene = history.scene_at(time);
    for (&series, usage) in &mut scene {
        let peak = history.track(series).and_then(|track| track.peak_detail.clone());
        if let Some(detail) = peak.filter(|detail| detail.sample.time == time) {
            *usage = Usage { peak: detail.sample, detail, ..usage.clone() };
        } else if let Some(detail) = peak_in_use_at(history, series, time).and_then(|it| it.latest_detail.clone()) {
            usage.detail = detail;
        }
    }
    scene
}

/// The peak in use of the whole life, or of the stretch that `time` is in, if its make-up is from that very moment.
fn peak_in_use_at(history: &History, series: Series, time: Time) -> Option<&PeakInUse> {
    let now = history.track(series)?.now();
    let next_mark = history.marks.get(history.marks.partition_point(|mark| mark.time < time));
    let stretch = next_mark.and_then(|mark| mark.scene.get(&series)).unwrap_or(now);
    let mut peaks = now.peak_in_use().into_iter().chain(stretch.peak_in_use_since_mark());
    peaks.find(|peak| peak.latest_detail.as_ref().is_some_and(|detail| detail.sample.time == time))
}
