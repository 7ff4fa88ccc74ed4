//! Recordings written and read back, whole and otherwise.

mod bench;
mod cluster;
mod damage;
mod files;
mod job;

use std::{
    io::{self, Write},
    sync::{Arc, Mutex},
};

use proptest::{prelude::*, test_runner::RngSeed};

use self::job::Job;
use super::{Writer, reader::read_within};
use crate::{
    history::{History, Scene},
    model::{
        bands::{BandSet, Bands},
        record::{Memory, Process, ProcessId, Record, Sample, Series},
        units::{Bytes, Time},
    },
};

/// `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make a fuzzing run of these tests.
fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

/// Holds what is written to it, up to its size.
#[derive(Clone)]
struct Disk(Arc<Mutex<(Vec<u8>, usize)>>);

impl Disk {
    fn new() -> Self {
        Self(Arc::new(Mutex::new((Vec::new(), usize::MAX))))
    }

    fn bytes(&self) -> Vec<u8> {
        self.0.lock().unwrap().0.clone()
    }

    fn resize(&self, size: usize) {
        self.0.lock().unwrap().1 = size;
    }
}

impl Write for Disk {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (held, size) = &mut *self.0.lock().unwrap();
        match bytes.len().min(*size - held.len()) {
            0 => Err(io::ErrorKind::StorageFull.into()),
            fits => held.write(&bytes[..fits]),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn record(records: &[Record]) -> Vec<u8> {
    let disk = Disk::new();
    let mut writer = Writer::new(disk.clone());
    for record in records {
        writer.write(record).unwrap();
    }
    writer.finish().unwrap();
    disk.bytes()
}

fn read_back(bytes: &[u8]) -> Vec<Record> {
    let mut records = Vec::new();
    super::read_from(bytes, |record| records.push(record)).unwrap();
    records
}

fn history_of(records: impl IntoIterator<Item = Record>) -> History {
    let mut history = History::default();
    records.into_iter().for_each(|record| history.apply(record));
    history
}

/// All that must outlast summaries and damage, in a form that can be compared.
fn essentials(history: &History) -> Vec<String> {
    let scene = |scene: &Scene| format!("{scene:?}");
    let marks = history.marks.iter().map(|mark| format!("{} {:?} {}", mark.name, mark.time, scene(&mark.scene)));
    let failures = history.failures.iter().map(|refusal| format!("{refusal:?}"));
    let processes = history.processes.values().map(|past| {
        let peaks: Vec<_> = past.tracks.values().map(|track| (&track.peak_detail, track.timeline.last())).collect();
        format!("{:?} {:?} {peaks:?}", past.process, past.exit)
    });
    let whole =
        [scene(&history.scene_last_held()), format!("{:?} {:?} {:?}", history.origin, history.now, history.labels)];
    marks.chain(failures).chain(processes).chain(whole).collect()
}

#[test]
fn every_record_comes_back_as_it_was_written() {
    let written = Job::eventful(3).lasting(Time::seconds(40));
    assert!(read_back(&record(&written)) == written);
}

#[test]
fn summaries_keep_every_peak_mark_failure_and_exit() {
    for seed in 1..3 {
        let written = Job::eventful(seed).lasting(Time::seconds(300));
        let mut thinned = Vec::new();
        read_within(2_000_000, &record(&written)[..], &mut |record| thinned.push(record)).unwrap();
        assert!(thinned.len() < written.len() / 2, "{} of {} were read", thinned.len(), written.len());

        let (whole, thinned) = (history_of(written), history_of(thinned));
        assert!(whole.marks.len() > 3 && !whole.failures.is_empty());
        assert!(essentials(&thinned) == essentials(&whole));
        let highs = |history: &History| {
            let timeline = &history.track(job::GPU).unwrap().timeline;
            timeline.span(Time::ZERO, Time::MAX).map(|span| (span.high, span.low, span.floor))
        };
        assert_eq!(highs(&thinned), highs(&whole));
    }
}

#[test]
fn a_huge_command_line_is_shortened_and_its_process_kept() {
    let process = Process { pid: 7, command: "é".repeat(1 << 20), ..Process::default() };
    let history = history_of(read_back(&record(&[Record::Process(ProcessId(1), Box::new(process))])));
    assert_eq!(history.processes[&ProcessId(1)].process.command, "é".repeat(32 << 10));
}

#[test]
fn a_burst_larger_than_a_frame_is_split() {
    let process = Box::new(Process { command: "x".repeat(100_000), ..Process::default() });
    let mut written: Vec<_> = (0..60).map(|id| Record::Process(ProcessId(id), process.clone())).collect();
    written.push(Record::End(Time::seconds(5)));
    assert!(read_back(&record(&written)) == written);
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn samples_of_any_size_come_back_exactly(
        drawn in prop::collection::vec((any::<u64>(), 0..3u32, any::<Option<u32>>(), any::<[(u64, u8); 6]>(), any::<u8>()), 0..40),
    ) {
        let written: Vec<_> = drawn.into_iter().map(|(time, process, gpu, sizes, estimated)| Record::Sample(Sample {
            time: Time(time),
            series: Series { process: ProcessId(process), memory: gpu.map_or(Memory::Host, Memory::Gpu) },
            bands: Bands::new(sizes.map(|(size, shift)| Bytes(size.unbounded_shl(u32::from(shift % 80))))),
            estimated: BandSet(estimated),
        })).collect();
        prop_assert_eq!(read_back(&record(&written)), written);
    }
}
