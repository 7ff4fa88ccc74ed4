//! The devices, processes and notices, repeated at the start of each segment, so that damage cannot hide a process for good.

use std::collections::{BTreeMap, VecDeque};

use super::entries::Entry;
use crate::model::{
    record::{Moment, MomentKind, ProcessId, Record, Sample, Series},
    units::Time,
};

const MOST_EXITS: usize = 64;

#[derive(Default)]
pub struct Checkpoint {
    start: Option<Entry>,
    devices: BTreeMap<u32, Entry>,
    processes: BTreeMap<ProcessId, Entry>,
    notices: BTreeMap<String, Entry>,
    exits: VecDeque<Entry>,
    samples: BTreeMap<Series, Sample>,
}

impl Checkpoint {
    /// Gives the sample that the record adds to its timeline. A detail adds its own when that is news.
    pub fn add(&mut self, record: &Record, entry: &Entry) -> Option<Sample> {
        match record {
            Record::Start(_) => self.start = Some(entry.clone()),
            Record::Device(device) => drop(self.devices.insert(device.index, entry.clone())),
            Record::Process(id, _) => drop(self.processes.insert(*id, entry.clone())),
            Record::Notice { topic, text } if text.is_empty() => drop(self.notices.remove(topic)),
            Record::Notice { topic, .. } => drop(self.notices.insert(topic.clone(), entry.clone())),
            Record::Sample(sample) => return Some(self.note(*sample)),
            Record::Detail(detail) => {
                let (sample, last) = (detail.sample, self.samples.get(&detail.sample.series));
                let is_new = last.is_none_or(|last| last.time <= sample.time && last.bands != sample.bands);
                return is_new.then(|| self.note(sample));
            }
            Record::Moment(Moment { process: Some(id), kind: MomentKind::Exit(_), .. }) => {
                self.processes.remove(id);
                if self.exits.len() == MOST_EXITS {
                    self.exits.pop_front();
                }
                self.exits.push_back(entry.clone());
            }
            _ => {}
        }
        None
    }

    fn note(&mut self, sample: Sample) -> Sample {
        let last = self.samples.entry(sample.series).or_insert(sample);
        *last = Sample { time: sample.time.max(last.time), ..sample };
        sample
    }

    /// The entries that start a segment. The last is a tick, which tells a reader that it has had them all.
    pub fn restate(&mut self, now: Time) -> Vec<Entry> {
        self.samples.retain(|series, _| self.processes.contains_key(&series.process));
        let named = self.start.iter().chain(self.devices.values()).chain(self.processes.values());
        let named = named.chain(self.notices.values()).chain(&self.exits).cloned();
        named.chain(self.samples.values().copied().map(Entry::Sample)).chain([Entry::of(&Record::Tick(now))]).collect()
    }
}
