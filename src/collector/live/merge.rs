//! Gives each process one row, though both the watcher and a traced run may report it. The run's records win.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::{
    model::{
        record::{Detail, Exit, Memory, Moment, MomentKind, Process, ProcessId, Record, Sample},
        units::Time,
    },
    source::Filter,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Feed {
    Watcher,
    Run(u32),
}

struct Row {
    id: ProcessId,
    /// Whose records are passed on.
    active_source: Feed,
    /// The latest time passed on, and what that was when the active source last changed.
    latest: Time,
    handover: Time,
    /// What the watcher last said while a run was the active source, in case the run ends first.
    watched: Option<(Box<Process>, BTreeMap<Memory, Detail>)>,
}

pub struct Merge {
    filter: Filter,
    /// The live processes, by PID.
    rows: BTreeMap<u32, Row>,
    pids: FxHashMap<(Feed, ProcessId), u32>,
    next_id: u32,
}

impl Merge {
    pub fn new(filter: Filter) -> Self {
        Self { filter, rows: BTreeMap::new(), pids: FxHashMap::default(), next_id: 0 }
    }

    pub fn add(&mut self, feed: Feed, mut record: Record, out: &mut Vec<Record>) {
        let passes = match &mut record {
            Record::Process(id, process) => self.add_process(feed, id, process),
            Record::Sample(sample) => self.add_sample(feed, sample),
            Record::Detail(detail) => {
                if let Some((_, details)) =
                    self.row(feed, detail.sample.series.process).and_then(|row| row.watched.as_mut())
                    && feed == Feed::Watcher
                {
                    details.insert(detail.sample.series.memory, (**detail).clone());
                }
                self.add_sample(feed, &mut detail.sample)
            }
            // A peak keeps its own time, however early.
            Record::Peak(detail) => {
                let time = detail.sample.time;
                let passes = self.add_sample(feed, &mut detail.sample);
                detail.sample.time = time;
                passes
            }
            Record::Steps(steps) => {
                let mut sample = Sample { time: steps.time, series: steps.series, ..Sample::default() };
                let passes = self.add_sample(feed, &mut sample);
                steps.series = sample.series;
                passes
            }
            Record::Moment(Moment { process: Some(id), kind, .. }) => {
                self.add_moment(feed, id, matches!(kind, MomentKind::Exit(_)))
            }
            // A mark of one run is not the whole machine's.
            Record::Moment(Moment { process, .. }) if feed != Feed::Watcher => {
                *process = self.rows.values().filter(|row| row.active_source == feed).map(|row| row.id).min();
                true
            }
            Record::HostLoad(_) | Record::HostPeak(_) => feed == Feed::Watcher,
            _ => true,
        };
        out.extend(passes.then_some(record));
    }

    /// Gives a run's processes back to the watcher. `watch` is asked for those that it does not have.
    pub fn release(&mut self, run: u32, now: Time, watch: impl Fn(u32) -> bool, out: &mut Vec<Record>) {
        self.pids.retain(|(feed, _), _| *feed != Feed::Run(run));
        self.rows.retain(|&pid, row| {
            if row.active_source != Feed::Run(run) {
                return true;
            }
            (row.active_source, row.handover) = (Feed::Watcher, now);
            if let Some((process, details)) = &row.watched {
                out.push(Record::Process(row.id, process.clone()));
                for mut detail in details.values().cloned() {
                    (detail.sample.series.process, detail.sample.time) = (row.id, now);
                    out.push(Record::Detail(Box::new(detail)));
                }
            } else if !watch(pid) {
                let kind = MomentKind::Exit(Exit::default());
                out.push(Record::Moment(Moment { time: now, process: Some(row.id), kind }));
                return false;
            }
            true
        });
    }

    fn row(&mut self, feed: Feed, id: ProcessId) -> Option<&mut Row> {
        self.rows.get_mut(self.pids.get(&(feed, id))?)
    }

    fn add_process(&mut self, feed: Feed, id: &mut ProcessId, process: &mut Process) -> bool {
        // With `-p`, all that is shown was named, or descends from a process that was.
        process.of_job |= !self.filter.pids.is_empty();
        let is_known = |pid| self.rows.contains_key(&pid);
        let is_wanted = || {
            self.filter.takes(process)
                || is_known(process.pid)
                || process.parent.is_some_and(is_known)
                || self.filter.names_an_ancestor_of(process)
        };
        // A run also watches its neighbours, which we do for ourselves.
        if feed != Feed::Watcher && !self.pids.contains_key(&(feed, *id)) && !(process.traced && is_wanted()) {
            return false;
        }
        self.pids.insert((feed, *id), process.pid);
        let row = self.rows.entry(process.pid).or_insert_with(|| {
            self.next_id += 1;
            Row {
                id: ProcessId(self.next_id),
                active_source: feed,
                latest: Time::ZERO,
                handover: Time::ZERO,
                watched: None,
            }
        });
        if feed == Feed::Watcher {
            let details = row.watched.take().map(|(_, details)| details).unwrap_or_default();
            row.watched = Some((Box::new(process.clone()), details));
        } else if row.active_source == Feed::Watcher {
            (row.active_source, row.handover) = (feed, row.latest);
        }
        *id = row.id;
        row.active_source == feed
    }

    fn add_sample(&mut self, feed: Feed, sample: &mut Sample) -> bool {
        if matches!(sample.series.memory, Memory::Gpu(index) if !self.filter.takes_gpu(index)) {
            return false;
        }
        let Some(row) = self.row(feed, sample.series.process).filter(|row| row.active_source == feed) else {
            return false;
        };
        // Clamp timestamps to the handover: samples that were passed on are final.
        (sample.series.process, sample.time) = (row.id, sample.time.max(row.handover));
        row.latest = row.latest.max(sample.time);
        true
    }

    fn add_moment(&mut self, feed: Feed, id: &mut ProcessId, is_exit: bool) -> bool {
        let Some(&pid) = self.pids.get(&(feed, *id)) else { return false };
        if is_exit {
            self.pids.remove(&(feed, *id));
        }
        let Some(row) = self.rows.get_mut(&pid) else { return false };
        *id = row.id;
        let passes = row.active_source == feed;
        if is_exit && passes {
            self.rows.remove(&pid);
        } else if is_exit && feed == Feed::Watcher {
            row.watched = None;
        }
        passes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        history::History,
        model::{
            bands::{Band, Bands},
            record::Series,
            units::Bytes,
        },
    };

    struct Viewer(Merge, History);

    impl Viewer {
        fn new(filter: Filter) -> Self {
            Self(Merge::new(filter), History::default())
        }

        fn hear(&mut self, feed: Feed, record: Record) {
            let mut out = Vec::new();
            self.0.add(feed, record, &mut out);
            for record in out {
                self.1.apply(record);
            }
        }

        /// Each feed numbers processes in its own way.
        fn tell(&mut self, feed: Feed, id: u32, process: Process, second: u64, band: Band) {
            let series = Series { process: ProcessId(id), memory: Memory::Gpu(0) };
            let sample =
                Sample { time: Time::seconds(second), series, bands: Bands::only(band, Bytes(9)), ..Sample::default() };
            self.hear(feed, Record::Process(ProcessId(id), Box::new(process)));
            self.hear(feed, Record::Detail(Box::new(Detail { sample, ..Detail::default() })));
        }

        fn release(&mut self, alive: bool) {
            let mut out = Vec::new();
            self.0.release(0, Time::seconds(9), |_| alive, &mut out);
            for record in out {
                self.1.apply(record);
            }
        }

        /// Each row's PID, and the band that it holds now if it is alive.
        fn rows(&self) -> Vec<(u32, Option<Band>)> {
            let band = |row: &crate::history::ProcessHistory| {
                let bands = row.tracks.values().next()?.now().detail.sample.bands;
                Band::ALL.into_iter().find(|&band| bands.get(band) > Bytes::ZERO && row.exit.is_none())
            };
            self.1.processes.values().map(|row| (row.process.pid, band(row))).collect()
        }
    }

    fn process(pid: u32, traced: bool) -> Process {
        Process { pid, traced, ..Process::default() }
    }

    #[test]
    fn a_run_takes_over_a_watched_row_and_gives_it_back_when_it_breaks_off() {
        let mut viewer = Viewer::new(Filter::default());
        viewer.tell(Feed::Watcher, 0, process(40, false), 2, Band::Unattributed);
        viewer.tell(Feed::Run(0), 5, process(40, true), 1, Band::Model);
        viewer.tell(Feed::Watcher, 0, process(40, false), 3, Band::Unattributed);
        assert_eq!(viewer.rows(), [(40, Some(Band::Model))]);
        viewer.release(true);
        assert_eq!(viewer.rows(), [(40, Some(Band::Unattributed))]);
    }

    #[test]
    fn an_exit_is_told_once_and_frees_the_pid() {
        let mut viewer = Viewer::new(Filter::default());
        viewer.tell(Feed::Run(0), 0, process(40, true), 1, Band::Model);
        viewer.tell(Feed::Watcher, 0, process(40, false), 2, Band::Unattributed);
        let kind = MomentKind::Exit(Exit::default());
        viewer
            .hear(Feed::Watcher, Record::Moment(Moment { time: Time::seconds(3), process: Some(ProcessId(0)), kind }));
        assert_eq!(viewer.rows(), [(40, Some(Band::Model))]);
        viewer.release(false);
        viewer.tell(Feed::Watcher, 1, process(40, false), 10, Band::Cached);
        assert_eq!(viewer.rows(), [(40, None), (40, Some(Band::Cached))]);
    }

    #[test]
    fn a_run_brings_only_its_traced_processes_that_the_filter_takes() {
        let mut viewer = Viewer::new(Filter { pids: vec![40, 43], ..Filter::default() });
        viewer.tell(Feed::Run(0), 0, process(40, true), 1, Band::Model);
        viewer.tell(Feed::Run(0), 1, Process { parent: Some(40), ..process(41, true) }, 1, Band::Model);
        viewer.tell(Feed::Run(0), 2, process(42, true), 1, Band::Model);
        viewer.tell(Feed::Run(0), 3, process(43, false), 1, Band::Model);
        assert_eq!(viewer.rows(), [(40, Some(Band::Model)), (41, Some(Band::Model))]);
    }
}
