//! The ring and its decoder, against writers that are killed, too fast or hostile.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use proptest::prelude::*;

use super::{agent, decode::Decoder, symbols::Files};
use crate::wire::{Control, Kind, RING_WORDS, RawMessage, Ring};

const FIRST_RECORD: usize = 512;

fn memory() -> Box<[AtomicU64; RING_WORDS]> {
    (0..RING_WORDS).map(|_| AtomicU64::new(0)).collect::<Box<_>>().try_into().unwrap()
}

fn write(ring: Ring, kind: Kind, numbers: &[u64], text: &[u8]) -> bool {
    ring.write(&RawMessage { kind, time: 1, thread: 2, numbers, text })
}

fn first_numbers(ring: Ring, writers_gone: bool) -> Vec<u64> {
    let mut seen = Vec::new();
    ring.drain(writers_gone, |record| seen.push(record.numbers[0]));
    seen
}

#[test]
fn records_of_many_threads_arrive_whole_and_in_order_across_the_wrap() {
    let memory = memory();
    let (ring, mut next) = (Ring(&memory), [0; 3]);
    std::thread::scope(|scope| {
        for thread in 0..3 {
            scope.spawn(move || {
                for count in 0..30_000u64 {
                    while !write(ring, Kind::Mark, &[thread, count], count.to_string().as_bytes()) {
                        std::thread::yield_now();
                    }
                }
            });
        }
        while next != [30_000; 3] {
            ring.drain(false, |record| {
                let expected = &mut next[record.numbers[0] as usize];
                assert_eq!((record.numbers[1], record.text), (*expected, expected.to_string().as_bytes()));
                *expected += 1;
            });
        }
    });
}

#[test]
fn a_flood_of_blocks_leaves_room_for_the_driver() {
    let memory = memory();
    let ring = Ring(&memory);
    while write(ring, Kind::Block, &[0; 6], &[]) {}
    assert!(write(ring, Kind::Allocate, &[0; 100], &[]));
    assert_eq!([Control::DroppedPlentiful, Control::DroppedVital].map(|word| ring.control(word).load(Relaxed)), [1, 0]);
}

#[test]
fn an_unfinished_record_is_awaited_and_then_stepped_over() {
    let memory = memory();
    let ring = Ring(&memory);
    for number in 1..=3 {
        write(ring, Kind::Release, &[number], &[]);
    }
    memory[FIRST_RECORD + 4].fetch_and(u64::MAX >> 1, Relaxed);
    assert_eq!((first_numbers(ring, false), first_numbers(ring, true)), (vec![1], vec![3]));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn whatever_a_job_writes_is_read_to_its_end(
        records in prop::collection::vec(
            (0..25u64, prop::collection::vec(prop_oneof![0..16u64, any::<u64>()], 0..9), ".{0,24}"),
            0..40,
        ),
        damage in prop::collection::vec((0..400usize, any::<u64>()), 0..4),
    ) {
        thread_local!(static MEMORY: Box<[AtomicU64; RING_WORDS]> = memory());
        MEMORY.with(|memory| {
            let ring = Ring(memory);
            ring.control(Control::Head).store(0, Relaxed);
            ring.control(Control::Tail).store(0, Relaxed);
            for (kind, numbers, text) in &records {
                write(ring, Kind::from_number(*kind).unwrap(), numbers, text.as_bytes());
            }
            for &(offset, word) in &damage {
                memory[FIRST_RECORD + offset].store(word, Relaxed);
            }
            let (mut decoder, mut files, mut count) = (Decoder::new(0), Files::default(), 0);
            ring.drain(true, |record| {
                decoder.decode(record, &mut files, &mut Vec::new());
                count += 1;
            });
            assert_eq!(ring.control(Control::Tail).load(Relaxed), ring.control(Control::Head).load(Relaxed));
            assert!(!damage.is_empty() || count == records.len());
        });
    }

    #[test]
    fn an_agents_message_with_a_bad_number_is_skipped(word in "(role kv|pool jax|blocks 0|graph-pools)", rest in "[0-9 ]{0,30}x") {
        let message = format!("{word} {rest}");
        prop_assert_eq!(agent::parse(&message), None);
    }
}
