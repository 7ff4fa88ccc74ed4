//! Records, gathered so that any moment can be looked up. Pure, and bounded in memory.

mod ageing;
pub mod change;
mod exited;
pub mod family;
mod job;
pub mod module_tree;
mod peak_in_use;
pub mod ranks;
mod restated;
pub mod step_charts;
mod steps;
mod timeline;
mod track;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

pub use self::{
    exited::{Dropped, HostSums},
    peak_in_use::PeakInUse,
    steps::StepHistory,
    timeline::{Span, Timeline, parts},
    track::{Track, Usage},
};
use crate::model::{
    bands::{Band, Bands},
    record::{
        Detail, Device, Exit, Failure, HostLoad, HostSum, Line, Load, Memory, Moment, MomentKind, Origin, Process,
        ProcessId, Record, Sample, Series,
    },
    units::{Bytes, Time},
};

const MOST_LABELS: usize = 2_000;
/// From a traced process's last call of the driver until it is gone.
const LONGEST_EXIT: Time = Time::seconds(10);
const MOST_MARKS: usize = 10_000;
const FULL_MARKS: usize = 100;
const MOST_HOST_LOADS: usize = 2_000;
const MOST_FAILURES: usize = 200;

#[derive(Clone, Debug, Default)]
pub struct History {
    pub origin: Origin,
    pub devices: BTreeMap<u32, DeviceHistory>,
    pub processes: BTreeMap<ProcessId, ProcessHistory>,
    pub marks: VecDeque<Mark>,
    pub labels: VecDeque<Label>,
    pub failures: VecDeque<Refusal>,
    /// The most that the job's processes held together. Older recordings do not have it.
    pub host_peak: Option<HostSum>,
    /// By topic.
    pub notices: BTreeMap<String, String>,
    /// The latest time of any record.
    pub now: Time,
    /// The recording was closed in good order.
    pub ended: bool,
    /// The records after its last mark were left unread, to explain that mark.
    pub stops_at_mark: bool,
    /// For the ranks of a job that goes beyond this history: the medians of the whole job.
    pub medians: BTreeMap<ProcessId, Arc<ranks::Medians>>,
    /// In order of time, and thinned when there are too many.
    host_loads: Vec<HostLoad>,
    /// When `age` last did its work.
    aged: Time,
}

#[derive(Clone, Debug, Default)]
pub struct DeviceHistory {
    pub device: Device,
    pub load: Load,
    /// The device's used figure, all in `unattributed`.
    pub used: Timeline,
    /// The same for the part of it that no listed process holds.
    pub unlisted: Timeline,
}

#[derive(Clone, Debug, Default)]
pub struct ProcessHistory {
    pub process: Process,
    /// GPUs in order, then the host.
    pub tracks: BTreeMap<Memory, Track>,
    pub exit: Option<(Time, Exit)>,
    /// Its descendants that have exited and are no longer kept.
    dropped: Dropped,
    /// It would have been dropped, but a mark or a failure lists it.
    is_thinned: bool,
}

/// Every live series at one moment.
pub type Scene = BTreeMap<Series, Usage>;

#[derive(Clone, Debug)]
pub struct Mark {
    pub name: String,
    pub time: Time,
    /// A process of the job that made it. `None` if it is for the whole machine.
    pub process: Option<ProcessId>,
    pub scene: Scene,
}

#[derive(Clone, Debug)]
pub struct Label {
    pub time: Time,
    pub series: Series,
    pub text: String,
}

/// A failed allocation, and who held what at that moment.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub time: Time,
    pub process: ProcessId,
    pub failure: Failure,
    pub scene: Scene,
    /// The device's figures, if it was a GPU's memory.
    pub load: Option<Load>,
    /// When the same request was granted after all.
    pub retried: Option<Time>,
}

impl ProcessHistory {
    pub fn gpus(&self) -> impl Iterator<Item = (u32, &Track)> {
        self.tracks.iter().filter_map(|(memory, track)| match memory {
            Memory::Gpu(device) => Some((*device, track)),
            Memory::Host => None,
        })
    }

    pub fn alive_at(&self, time: Time) -> bool {
        self.exit.is_none_or(|(exited, _)| time < exited)
    }
}

impl History {
    pub fn apply(&mut self, record: Record) {
        self.now = self.now.max(record.time().unwrap_or_default());
        match record {
            Record::Start(origin) => self.origin = origin,
            Record::Device(device) => self.devices.entry(device.index).or_default().device.clone_from(&device),
            Record::Load(load) => self.add_load(load),
            Record::HostLoad(load) => self.add_host_load(load),
            Record::HostPeak(peak) => self.host_peak = Some(peak),
            Record::Process(id, process) => self.processes.entry(id).or_default().process = *process,
            Record::Sample(sample) => self.with_track(sample.series, |track| track.add_sample(sample)),
            Record::Detail(detail) => self.with_track(detail.sample.series, |track| track.add_detail(*detail)),
            Record::Peak(detail) => {
                let last_mark = self.marks.back().map_or(Time::ZERO, |mark| mark.time);
                self.with_track(detail.sample.series, |track| track.amend_peak(*detail, last_mark));
            }
            Record::Steps(steps) => self.with_track(steps.series, |track| track.steps.add(*steps)),
            Record::Moment(moment) => self.add_moment(moment),
            Record::Notice { topic, text } if text.is_empty() => drop(self.notices.remove(&topic)),
            Record::Notice { topic, text } => drop(self.notices.insert(topic, text)),
            Record::Tick(_) => {}
            Record::End(_) => self.ended = true,
        }
    }

    pub fn track(&self, series: Series) -> Option<&Track> {
        self.processes.get(&series.process)?.tracks.get(&series.memory)
    }

    /// Whether the job had gone on by `at`, as it does after a search for the largest batch. One more step proves
    /// nothing in a job that then died: another thread's may have been under way.
    pub fn has_survived(&self, refusal: &Refusal, at: Time) -> bool {
        let Some(life) = self.processes.get(&refusal.process) else { return false };
        let runs = life.tracks.get(&refusal.failure.memory).map_or(&[][..], |track| track.steps.runs_until(at));
        let has_died = life.exit.is_some_and(|(time, exit)| time <= at && exit.status != Some(0));
        runs.iter().filter(|run| run.end > refusal.time).map(|run| run.count).sum::<u64>() > has_died.into()
    }

    /// The refusals that the job saw and had not gone on from by `at`, the earliest first.
    pub fn unsurvived(&self, at: Time) -> impl Iterator<Item = &Refusal> {
        self.failures.iter().filter(move |it| it.retried.is_none() && !self.has_survived(it, at))
    }

    /// The last mark with this name, or the Nth for `NAME#N`.
    pub fn find_mark(&self, name: &str) -> Option<&Mark> {
        self.marks.iter().rfind(|mark| mark.name == name).or_else(|| {
            let (name, ordinal) = name.rsplit_once('#')?;
            self.marks.iter().filter(|mark| mark.name == name).nth(ordinal.parse::<usize>().ok()?.checked_sub(1)?)
        })
    }

    /// The machine's memory at `time`. `None` in recordings from before it was recorded.
    pub fn host_load_at(&self, time: Time) -> Option<&HostLoad> {
        self.host_loads[..self.host_loads.partition_point(|load| load.time <= time)].last()
    }

    /// Whether the live process with this PID is parked now.
    pub fn is_parked(&self, pid: u32) -> bool {
        let live = self.processes.values().filter(|known| known.process.pid == pid && known.exit.is_none());
        live.filter_map(|known| known.tracks.get(&Memory::Host)).any(|host| host.now().detail.parked > Bytes::ZERO)
    }

    /// Every process that is alive now.
    pub fn scene_now(&self) -> Scene {
        self.scene(|process, track| process.exit.is_none().then(|| track.now().clone()))
    }

    /// Every process that was alive at `time`, from the details kept nearest before it.
    pub fn scene_at(&self, time: Time) -> Scene {
        self.scene(|process, track| track.at(time).filter(|_| process.alive_at(time)).cloned())
    }

    /// Every process, dead or alive, as last seen with its memory held.
    pub fn scene_last_held(&self) -> Scene {
        self.scene(|_, track| Some(track.last_held()))
    }

    fn scene(&self, usage: impl Fn(&ProcessHistory, &Track) -> Option<Usage>) -> Scene {
        let mut scene = Scene::new();
        for (&id, process) in &self.processes {
            for (&memory, track) in &process.tracks {
                scene.extend(usage(process, track).map(|usage| (Series { process: id, memory }, usage)));
            }
        }
        scene
    }

    fn with_track(&mut self, series: Series, change: impl FnOnce(&mut Track)) {
        if let Some(process) = self.processes.get_mut(&series.process) {
            change(process.tracks.entry(series.memory).or_default());
        }
    }

    fn add_host_load(&mut self, load: HostLoad) {
        if self.host_loads.len() >= MOST_HOST_LOADS {
            self.host_loads = self.host_loads.iter().copied().step_by(2).collect();
        }
        self.host_loads.push(load);
    }

    fn add_load(&mut self, load: Load) {
        let Some(device) = self.devices.get_mut(&load.device) else { return };
        let figures = [
            (&mut device.used, load.used, device.load.used),
            (&mut device.unlisted, load.unlisted, device.load.unlisted),
        ];
        for (timeline, new, _) in figures.into_iter().filter(|(_, new, old)| new != old) {
            if let Some(bytes) = new {
                timeline.push(Sample {
                    time: load.time,
                    bands: Bands::only(Band::Unattributed, bytes),
                    ..Sample::default()
                });
            }
        }
        device.load = load;
    }

    fn add_moment(&mut self, Moment { time, process, kind }: Moment) {
        if matches!(kind, MomentKind::Mark(_) | MomentKind::Failure(_)) {
            let tracks = self.processes.values_mut().flat_map(|process| process.tracks.values_mut());
            tracks.for_each(|track| track.steps.note_moment());
        }
        match (kind, process) {
            (MomentKind::Mark(name), process) => {
                let mark = Mark { name, time, process, scene: self.scene_now() };
                self.make_room_for_a_mark();
                push_bounded(&mut self.marks, mark, MOST_MARKS);
                let alive = self.processes.values_mut().filter(|process| process.exit.is_none());
                alive.flat_map(|process| process.tracks.values_mut()).for_each(|track| track.start_stretch(time));
            }
            (MomentKind::Label { memory, text }, Some(process)) => {
                push_bounded(&mut self.labels, Label { time, series: Series { process, memory }, text }, MOST_LABELS);
            }
            (MomentKind::Failure(failure), Some(process)) => {
                let load = match failure.memory {
                    Memory::Gpu(index) => self.devices.get(&index).map(|device| device.load),
                    Memory::Host => None,
                };
                let retried = failure.handled.then_some(time);
                let refusal = Refusal { time, process, failure, scene: self.scene_now(), load, retried };
                // A framework that gives up does so right after the driver has refused it: that is one failure.
                self.failures.retain(|earlier| {
                    earlier.process != process || earlier.retried.is_some() || time - earlier.time > Time::seconds(1)
                });
                push_bounded(&mut self.failures, refusal, MOST_FAILURES);
            }
            (MomentKind::Retried, Some(process)) => {
                if let Some(refusal) = self.failures.iter_mut().rfind(|refusal| refusal.process == process) {
                    refusal.retried = Some(time);
                }
            }
            (MomentKind::Amended(failure, amended), Some(process)) => {
                let is_same =
                    |refusal: &&mut Refusal| refusal.process == process && refusal.failure.asked == failure.asked;
                if let Some(refusal) = self.failures.iter_mut().rfind(is_same) {
                    let series = Series { process, memory: failure.memory };
                    refusal.failure = *failure;
                    if let Some(usage) = refusal.scene.get_mut(&series) {
                        let Detail { sample, owners, modules, cap, references, pools, .. } = *amended;
                        let (sample, known) = (Sample { series, ..sample }, (*usage.detail).clone());
                        let references = references.or(known.references);
                        let pools = if pools.is_empty() { known.pools } else { pools };
                        usage.detail = Detail { sample, owners, references, modules, cap, pools, ..known }.into();
                    }
                }
            }
            (MomentKind::Exit(exit), Some(id)) => {
                if let Some(process) = self.processes.get_mut(&id) {
                    process.exit = Some((time, exit));
                    // Another process may take far longer to exit, and NVML drops it at the start of that.
                    let tracks = process.tracks.values_mut().filter(|_| process.process.traced);
                    tracks.for_each(|track| track.note_alive(time - LONGEST_EXIT));
                }
                self.limit_exited();
            }
            (_, None) => {}
        }
    }

    /// Old marks keep their owners and lines, but not what is inside each line, nor the make-up of their peaks in use.
    /// Those are most of their size.
    fn make_room_for_a_mark(&mut self) {
        if self.marks.len() >= MOST_MARKS {
            self.notices.insert("marks".into(), format!("Only the last {MOST_MARKS} marks are shown."));
        }
        let old = self.marks.len().checked_sub(FULL_MARKS).and_then(|index| self.marks.get_mut(index));
        for usage in old.into_iter().flat_map(|mark| mark.scene.values_mut()) {
            let bare = |line: &Line| {
                let inner = if line.is_entry_point { line.inner.clone() } else { Vec::new() };
                Line { place: line.place.clone(), inner, blocks: Vec::new(), ..*line }
            };
            usage.detail =
                Arc::new(Detail { lines: usage.detail.lines.iter().map(bare).collect(), ..(*usage.detail).clone() });
            usage.forget_make_up_of_peaks();
        }
    }
}

fn push_bounded<T>(list: &mut VecDeque<T>, item: T, most: usize) {
    if list.len() >= most {
        list.pop_front();
    }
    list.push_back(item);
}
