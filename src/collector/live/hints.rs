//! Says what would place the bytes that watching leaves unattributed.

use std::collections::BTreeSet;

use nix::unistd::Uid;
use rustc_hash::FxHashMap;

use crate::model::{
    bands::Band,
    record::{Memory, Moment, MomentKind, ProcessId, Record},
    topic,
};

const PTRACE: &str = "To let vramscope read a live Python job's counters, paste into it: \
    import ctypes; ctypes.CDLL(None).prctl(0x59616d61, ctypes.c_long(-1), 0, 0, 0) \
    (any process of yours may then read, change and debug it).";

/// A watched process.
#[derive(Default)]
struct Subject {
    unreadable: bool,
    ours: bool,
    /// The memories of which a tenth or more is unattributed.
    unplaced: BTreeSet<Memory>,
}

#[derive(Default)]
pub struct Hints {
    subjects: FxHashMap<ProcessId, Subject>,
    with_baseline: BTreeSet<u32>,
    told: [String; 2],
    changed: bool,
}

impl Hints {
    pub fn has_baseline(&mut self, device: u32) {
        self.changed |= self.with_baseline.insert(device);
    }

    pub fn observe(&mut self, records: &[Record]) {
        for record in records {
            match record {
                // Nothing here would help with a process that we cannot see.
                Record::Process(id, process) if process.traced || process.uid.is_none() => {
                    self.subjects.remove(id);
                }
                Record::Process(id, process) => {
                    let subject = self.subjects.entry(*id).or_default();
                    (subject.unreadable, subject.ours) =
                        (process.unreadable, process.uid == Some(Uid::current().as_raw()));
                }
                Record::Detail(detail) => {
                    let (series, bands) = (detail.sample.series, detail.sample.bands);
                    let Some(Subject { unplaced, .. }) = self.subjects.get_mut(&series.process) else { continue };
                    if bands.get(Band::Unattributed).0 > bands.total().0 / 10 {
                        unplaced.insert(series.memory);
                    } else {
                        unplaced.remove(&series.memory);
                    }
                }
                Record::Moment(Moment { process: Some(id), kind: MomentKind::Exit(_), .. }) => {
                    self.subjects.remove(id);
                }
                _ => continue,
            }
            self.changed = true;
        }
    }

    /// Adds the notices that have changed.
    pub fn tell(&mut self, out: &mut Vec<Record>) {
        if !std::mem::take(&mut self.changed) {
            return;
        }
        let texts = self.texts();
        for ((topic, told), text) in topic::OFFERS.into_iter().zip(&mut self.told).zip(texts) {
            if *told != text {
                told.clone_from(&text);
                out.push(Record::Notice { topic: topic.into(), text });
            }
        }
    }

    fn texts(&self) -> [String; 2] {
        let (mut probe, mut sudo, mut run, mut prctl) = (false, false, false, false);
        for subject in self.subjects.values() {
            for memory in &subject.unplaced {
                sudo |= subject.unreadable;
                if let Memory::Gpu(device) = memory {
                    run = true;
                    probe |= !self.with_baseline.contains(device);
                    prctl |= subject.unreadable && subject.ours;
                }
            }
        }
        let ways = [
            (probe, "`vramscope probe` (p) measures a context"),
            (sudo, "sudo gives the right to read a job's memory"),
            (run, "`vramscope run -- CMD` measures every band"),
        ];
        let ways: Vec<_> = ways.into_iter().filter_map(|(helps, way)| helps.then_some(way)).collect();
        let advice =
            if ways.is_empty() { String::new() } else { format!("To place unattributed bytes: {}.", ways.join("; ")) };
        [advice, if prctl { PTRACE.into() } else { String::new() }]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        bands::Bands,
        record::{Detail, Process, Sample, Series},
        units::Bytes,
    };

    fn texts(process: Process, band: Band, baseline: bool) -> [String; 2] {
        let series = Series { process: ProcessId(0), memory: Memory::Gpu(0) };
        let sample = Sample { series, bands: Bands::only(band, Bytes::gib(1)), ..Sample::default() };
        let mut hints = Hints::default();
        hints.with_baseline.extend(baseline.then_some(0));
        let detail = Detail { sample, ..Detail::default() };
        hints.observe(&[Record::Process(ProcessId(0), Box::new(process)), Record::Detail(Box::new(detail))]);
        hints.texts()
    }

    #[test]
    fn only_what_would_help_is_offered() {
        let ours = Process { uid: Some(Uid::current().as_raw()), unreadable: true, ..Process::default() };
        let [advice, line] = texts(ours.clone(), Band::Unattributed, false);
        assert!(["probe", "sudo", "run --"].iter().all(|way| advice.contains(way)) && line.contains("prctl"));

        let [advice, line] = texts(Process { uid: Some(u32::MAX), ..ours.clone() }, Band::Unattributed, true);
        assert!(advice.contains("sudo") && !advice.contains("probe") && line.is_empty());

        assert_eq!(texts(ours.clone(), Band::Model, false), ["", ""]);
        assert_eq!(texts(Process { traced: true, ..ours }, Band::Unattributed, false), ["", ""]);
    }
}
