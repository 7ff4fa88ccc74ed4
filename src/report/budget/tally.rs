//! From records: the peak of a job's processes together on each GPU, and the peak of any one of them on the host.
//!
//! Their own peaks do not add up to the job's, because they come at different moments.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{
    history::History,
    model::{
        record::{Detail, Memory, Moment, MomentKind, ProcessId, Record, Sample, Series},
        units::{Bytes, Time},
    },
    report::view::in_job,
};

/// Each series is written in order of time, but one may lag behind another by this much.
const LAG: Time = Time::seconds(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Measure {
    Gpu,
    GpuInUse,
    Host,
}

#[derive(Clone, Debug, Default)]
pub struct Together {
    pub sum: Bytes,
    pub time: Time,
    pub parts: Vec<Sample>,
    /// It is one process's high-water mark, which no sample reached.
    pub between_samples: bool,
}

#[derive(Clone)]
enum Update {
    Sample(Sample),
    HighWater(Sample, Bytes),
    Exit(ProcessId),
}

#[derive(Clone, Default)]
pub struct PeakTally {
    /// The job's live processes.
    members: BTreeSet<ProcessId>,
    waiting: BTreeMap<(Time, u64), Update>,
    arrivals: u64,
    held: BTreeMap<Series, Sample>,
    peaks: BTreeMap<(Measure, Memory), Together>,
}

impl PeakTally {
    /// `history` has every record before this one.
    pub fn apply(&mut self, history: &History, record: &Record) {
        let is_member = |id: &ProcessId| self.members.contains(id);
        match record {
            Record::Process(id, process) if !is_member(id) && in_job(history, process) => {
                self.members.insert(*id);
                // It may have been watched for a moment before it was known to be the job's.
                let tracks = history.processes.get(id).into_iter().flat_map(|known| known.tracks.values());
                for sample in tracks.filter_map(|track| track.timeline.last()) {
                    self.wait(sample.time, Update::Sample(sample));
                }
            }
            Record::Sample(sample) if is_member(&sample.series.process) => {
                self.wait(sample.time, Update::Sample(*sample));
            }
            Record::Detail(detail) if is_member(&detail.sample.series.process) => self.add_detail(detail),
            // It comes late, and can be higher than any sample that was written.
            Record::Peak(detail) if is_member(&detail.sample.series.process) => self.add_peak(detail.sample),
            Record::Moment(Moment { time, process: Some(id), kind: MomentKind::Exit(_) }) => {
                self.members.remove(id);
                self.wait(*time, Update::Exit(*id));
            }
            _ => {}
        }
        self.run_until(history.now - LAG);
    }

    pub fn finish(mut self) -> BTreeMap<(Measure, Memory), Together> {
        self.run_until(Time::MAX);
        self.peaks
    }

    fn add_detail(&mut self, detail: &Detail) {
        let sample = detail.sample;
        self.wait(sample.time, Update::Sample(sample));
        if let Some(mark) = detail.high_water {
            self.wait(sample.time, Update::HighWater(sample, mark));
        }
    }

    fn add_peak(&mut self, sample: Sample) {
        let memory = sample.series.memory;
        let alone =
            Together { sum: sample.bands.total(), time: sample.time, parts: vec![sample], between_samples: false };
        self.offer(if memory == Memory::Host { Measure::Host } else { Measure::Gpu }, memory, alone);
    }

    fn wait(&mut self, time: Time, update: Update) {
        self.arrivals += 1;
        self.waiting.insert((time, self.arrivals), update);
    }

    fn run_until(&mut self, time: Time) {
        while let Some(first) = self.waiting.first_entry().filter(|first| first.key().0 < time || time == Time::MAX) {
            match first.remove() {
                Update::Sample(sample) => self.add_sample(sample),
                Update::HighWater(sample, mark) => {
                    let alone = Together { sum: mark, time: sample.time, parts: vec![sample], between_samples: true };
                    self.offer(Measure::Host, Memory::Host, alone);
                }
                Update::Exit(id) => {
                    self.held.retain(|series, _| series.process != id);
                }
            }
        }
    }

    fn add_sample(&mut self, sample: Sample) {
        let memory = sample.series.memory;
        let together = |sum, parts| Together { sum, time: sample.time, parts, between_samples: false };
        if memory == Memory::Host {
            return self.offer(Measure::Host, memory, together(sample.bands.total(), vec![sample]));
        }
        self.held.insert(sample.series, sample);
        let holders = self.held.values().filter(|it| it.series.memory == memory && it.bands.total() > Bytes::ZERO);
        let parts: Vec<_> = holders.copied().collect();
        let (total, in_use) =
            (parts.iter().map(|it| it.bands.total()).sum(), parts.iter().map(|it| it.bands.in_use()).sum());
        self.offer(Measure::Gpu, memory, together(total, parts.clone()));
        self.offer(Measure::GpuInUse, memory, together(in_use, parts));
    }

    fn offer(&mut self, measure: Measure, memory: Memory, candidate: Together) {
        let rank = |it: &Together| {
            (it.sum, !it.between_samples, it.parts.iter().map(|part| part.bands.in_use()).sum::<Bytes>())
        };
        if self.peaks.get(&(measure, memory)).map_or(candidate.sum > Bytes::ZERO, |peak| rank(&candidate) > rank(peak))
        {
            self.peaks.insert((measure, memory), candidate);
        }
    }
}
