//! Follows the live stream, and keeps the notices on unattributed bytes up to date. The advice is in `findings`.

use std::collections::BTreeSet;

use nix::unistd::Uid;
use rustc_hash::FxHashMap;

use crate::{
    findings::unattributed,
    model::{
        record::{Memory, Moment, MomentKind, Process, ProcessId, Record},
        topic,
    },
};

#[derive(Default)]
struct Watched {
    process: Process,
    /// The memories of which a notable part is unattributed.
    unplaced: BTreeSet<Memory>,
}

#[derive(Default)]
pub struct Hints {
    watched: FxHashMap<ProcessId, Watched>,
    with_baseline: BTreeSet<u32>,
    /// The text last sent for each topic of `topic::OFFERS`.
    told: [String; 2],
    changed: bool,
}

impl Hints {
    pub fn note_baseline(&mut self, device: u32) {
        self.changed |= self.with_baseline.insert(device);
    }

    pub fn observe(&mut self, records: &[Record]) {
        for record in records {
            match record {
                // Nothing here would help with a process that we cannot see.
                Record::Process(id, process) if process.traced || process.uid.is_none() => {
                    self.watched.remove(id);
                }
                Record::Process(id, process) => {
                    self.watched.entry(*id).or_default().process.clone_from(process);
                }
                Record::Detail(detail) => {
                    let (series, bands) = (detail.sample.series, detail.sample.bands);
                    let Some(Watched { unplaced, .. }) = self.watched.get_mut(&series.process) else { continue };
                    if unattributed::is_notable(bands) {
                        unplaced.insert(series.memory);
                    } else {
                        unplaced.remove(&series.memory);
                    }
                }
                Record::Moment(Moment { process: Some(id), kind: MomentKind::Exit(_), .. }) => {
                    self.watched.remove(id);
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
        let own_uid = Uid::current().as_raw();
        let mut ways = BTreeSet::new();
        for Watched { process, unplaced } in self.watched.values() {
            for &memory in unplaced {
                let has_baseline = matches!(memory, Memory::Gpu(device) if self.with_baseline.contains(&device));
                ways.extend(unattributed::ways(process, memory, has_baseline, own_uid));
            }
        }
        unattributed::notices(&ways)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        bands::{Band, Bands},
        record::{Detail, Sample, Series},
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
        assert!(["probe", "read a job", "run --"].iter().all(|way| advice.contains(way)) && line.contains("prctl"));

        let [advice, line] = texts(Process { uid: Some(u32::MAX), ..ours.clone() }, Band::Unattributed, true);
        assert!(advice.contains("read a job") && !advice.contains("probe") && line.is_empty());

        assert_eq!(texts(ours.clone(), Band::Model, false), ["", ""]);
        assert_eq!(texts(Process { traced: true, ..ours }, Band::Unattributed, false), ["", ""]);
    }
}
