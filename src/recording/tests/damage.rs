//! Recordings that were cut, damaged or made to mislead.

use std::sync::LazyLock;

use proptest::{prelude::*, sample::Index};

use super::{Disk, Job, essentials, history_of, job, read_back, record, seeded};
use crate::{
    model::{
        record::{Process, ProcessId, Record},
        units::Time,
    },
    recording::{
        Writer,
        frame::{self, Frame, Piece, Scanner},
        reader::read_within,
    },
};

/// Five seconds over three segments, with small details so that every byte can be tried.
static SMALL: LazyLock<Vec<Record>> = LazyLock::new(|| {
    let mut records = Job::eventful(5).lasting(Time::seconds(5));
    let mut samples = 0;
    records.retain_mut(|record| match record {
        Record::Detail(detail) | Record::Peak(detail) => {
            detail.lines.truncate(1);
            detail.owners.truncate(1);
            true
        }
        Record::Sample(_) | Record::Load(_) => (samples += 1, samples % 8 == 0).1,
        _ => true,
    });
    records
});

fn frames(bytes: &[u8]) -> Vec<Frame> {
    let mut scanner = Scanner::default();
    scanner.feed(bytes).unwrap();
    std::iter::from_fn(|| scanner.next(true))
        .filter_map(|piece| if let Piece::Frame(it) = piece { Some(it) } else { None })
        .collect()
}

fn file_of(frames: &[Frame]) -> Vec<u8> {
    let mut bytes = frame::file_header();
    for frame in frames {
        frame.encode(&mut bytes);
    }
    bytes
}

fn says_damaged(records: &[Record]) -> bool {
    records.iter().any(|it| matches!(it, Record::Notice { text, .. } if text.contains("damaged")))
}

#[test]
fn a_recording_cut_at_any_byte_opens_with_what_came_before() {
    let bytes = record(&SMALL);
    let mut longest = 0;
    for length in 0..=bytes.len() {
        let read = read_back(&bytes[..length]);
        assert!(SMALL.starts_with(&read) && read.len() >= longest, "cut at {length}");
        longest = read.len();
    }
    assert_eq!(longest, SMALL.len());
}

#[test]
fn a_writer_that_is_killed_leaves_all_but_its_last_quarter_second() {
    let (disk, mut written) = (Disk::new(), Job::eventful(1).lasting(Time::seconds(4)));
    written.retain(|record| record.time() < Some(Time::millis(3_900)));
    let mut writer = Writer::new(disk.clone());
    for record in &written {
        writer.write(record).unwrap();
    }
    assert!(history_of(read_back(&disk.bytes())).now >= Time::millis(3_630));
}

#[test]
fn damage_to_entries_is_told_and_costs_no_peak_or_mark() {
    let written = Job::eventful(2).lasting(Time::seconds(50));
    let (all, whole) = (frames(&record(&written)), essentials(&history_of(written)));
    for victim in (0..all.len()).step_by(23).filter(|&index| all[index].kind == frame::ENTRIES) {
        let mut bytes = file_of(&all);
        bytes[file_of(&all[..=victim]).len() - 2] ^= 0x10;
        let read = read_back(&bytes);
        assert!(says_damaged(&read), "frame {victim}");
        let (history, expected) = (history_of(read), history_of(read_back(&file_of(&all))));
        assert!(
            history.ended && essentials(&history)[..history.marks.len()] == whole[..expected.marks.len()],
            "frame {victim}"
        );
        assert_eq!(history.track(job::GPU).unwrap().now().peak, expected.track(job::GPU).unwrap().now().peak);
    }
}

#[test]
fn a_process_that_began_in_a_lost_segment_is_seen_again() {
    let mut all = frames(&record(&SMALL));
    all.retain(|frame| frame.segment > 0);
    let mut bytes = file_of(&all);
    bytes.splice(16..16, [0; 4096]);
    let history = history_of(read_back(&bytes));
    assert_eq!((history.origin.host.as_str(), history.devices.len(), history.notices.len()), ("simulated", 1, 1));
    assert!(history.track(job::GPU).is_some() && history.ended);
}

#[test]
fn frames_that_vanish_whole_are_noticed() {
    let mut all = frames(&record(&SMALL));
    all.remove(3);
    assert!(says_damaged(&read_back(&file_of(&all))));
}

#[test]
fn a_full_disk_loses_nothing_written_and_recording_resumes_when_there_is_room() {
    let (disk, written) = (Disk::new(), Job::eventful(1).lasting(Time::seconds(12)));
    let mut writer = Writer::new(disk.clone());
    let parts: Vec<_> = written.chunks(written.len().div_ceil(3)).collect();
    assert!(parts[0].iter().all(|record| writer.write(record).is_ok()));
    writer.flush().unwrap();

    disk.resize(disk.bytes().len() + 40);
    assert!(parts[1].iter().filter(|record| writer.write(record).is_err()).count() > 0);
    writer.write(&Record::Process(ProcessId(99), Box::new(Process { pid: 9, ..Process::default() }))).ok();
    assert!(writer.flush().is_err());
    assert!(read_back(&disk.bytes()) == parts[0]);

    disk.resize(usize::MAX);
    assert!(parts[2].iter().all(|record| writer.write(record).is_ok()));
    writer.finish().unwrap();
    let read = read_back(&disk.bytes());
    assert!(read.starts_with(parts[0]) && says_damaged(&read) && read.ends_with(&parts[2][100..]));
    assert_eq!(history_of(read).processes[&ProcessId(99)].process.pid, 9);
}

/// What each frame holds, unpacked.
fn contents(frames: &[Frame]) -> Vec<Vec<u8>> {
    let mut stream = zstd::stream::write::Decoder::new(Vec::new()).unwrap();
    let unpack = |frame: &Frame| {
        if frame.kind != frame::ENTRIES || frame.index == 0 {
            stream = zstd::stream::write::Decoder::new(Vec::new()).unwrap();
        }
        std::io::Write::write_all(&mut stream, &frame.payload)
            .and_then(|()| std::io::Write::flush(&mut stream))
            .unwrap();
        std::mem::take(stream.get_mut())
    };
    frames.iter().map(unpack).collect()
}

static PARTS: LazyLock<(Vec<Frame>, Vec<Vec<u8>>)> = LazyLock::new(|| {
    let frames = frames(&record(&SMALL));
    let contents = contents(&frames);
    (frames, contents)
});

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn changed_bytes_never_give_a_record_that_was_not_written(
        edits in prop::collection::vec((any::<Index>(), 0..300usize, prop::collection::vec(any::<u8>(), 0..40)), 1..4),
    ) {
        let mut bytes = file_of(&PARTS.0);
        for (at, removed, added) in edits {
            let start = 16 + at.index(bytes.len() - 16);
            bytes.splice(start..bytes.len().min(start + removed), added);
        }
        let written_sample = |sample| SMALL.iter().any(|it| matches!(it, Record::Detail(detail) if detail.sample == sample));
        for record in read_back(&bytes) {
            let was_written = SMALL.contains(&record) || match record {
                Record::Sample(sample) => written_sample(sample),
                Record::Notice { .. } | Record::Tick(_) => true,
                _ => false,
            };
            prop_assert!(was_written);
        }
    }

    /// Checksums keep chance damage from the inner decoders, so this gives them nonsense under sound checksums.
    #[test]
    fn nonsense_under_sound_checksums_is_survived(
        edits in prop::collection::vec((any::<Index>(), any::<Index>(), any::<u8>(), 0..8u8), 1..12),
        in_full in prop::sample::select(&[0, 9_000, usize::MAX][..]),
    ) {
        let (mut frames, mut contents) = PARTS.clone();
        for &(which, at, byte, how) in &edits {
            let (frame, content) = (which.get_mut(&mut frames), which.get_mut(&mut contents));
            match how {
                0 => frame.kind = byte % 5,
                1 => frame.index = u16::from(byte % 4),
                2 => frame.segment = u16::from(byte % 4),
                3 => content.insert(at.index(content.len()), byte),
                _ => *at.get_mut(content) = byte,
            }
        }
        for (frame, content) in frames.iter_mut().zip(contents) {
            (frame.unpacked, frame.payload) = (content.len(), zstd::bulk::compress(&content, 1).unwrap());
        }
        let (which, at, byte, _) = edits[0];
        *at.get_mut(&mut which.get_mut(&mut frames).payload) ^= byte & 0x81;
        let mut read = Vec::new();
        prop_assert!(read_within(in_full, &file_of(&frames)[..], &mut |record| read.push(record)).is_ok());
        history_of(read);
    }
}
