//! The ring and its decoder, against writers that are killed, too fast or hostile.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use proptest::prelude::*;

use super::{agent, decode::Decoder, symbols::Files};
use crate::wire::{Control, Message, RING_WORDS, Ring, Stamp, StorageRole, decode_all};

const FIRST_RECORD: usize = 512;

fn memory() -> Box<[AtomicU64; RING_WORDS]> {
    (0..RING_WORDS).map(|_| AtomicU64::new(0)).collect::<Box<_>>().try_into().unwrap()
}

const STAMP: Stamp = Stamp { time: 1, thread: 2 };

fn drained(ring: Ring, writers_gone: bool) -> Vec<u64> {
    let mut words = Vec::new();
    ring.drain_into(writers_gone, &mut words);
    words
}

fn messages(words: &[u64]) -> Vec<Option<Message<'_>>> {
    decode_all(words).map(|(_, message)| message).collect()
}

#[test]
fn a_message_comes_back_as_it_was_sent() {
    let memory = memory();
    let sent = [
        Message::Enter {},
        Message::Block {
            address: 1 << 47,
            size: 512,
            allocated: 9,
            ordinal: 3,
            stack: u64::MAX,
            backward: true,
            modules: 5,
            node: 1 << 48,
        },
        Message::Storages {
            role: StorageRole::Gradient,
            borrowed: false,
            used: 0,
            ranges: &[7, 8],
            description: b"int8[3]\0Net",
        },
    ];
    assert!(sent.iter().all(|&message| Ring(&memory).write(STAMP, message)));
    assert_eq!(messages(&drained(Ring(&memory), false)), sent.map(Some));
}

#[test]
fn a_field_out_of_range_or_an_unknown_kind_is_undecodable() {
    let memory = memory();
    let free = Message::Free { root: 1, handle: 2 };
    assert!((0..3).all(|_| Ring(&memory).write(STAMP, free)));
    memory[FIRST_RECORD + 3].store(1 << 40, Relaxed);
    memory[FIRST_RECORD + 5].fetch_or(0xf0 << 40, Relaxed);
    assert_eq!(messages(&drained(Ring(&memory), false)), [None, None, Some(free)]);
}

#[test]
fn records_of_many_threads_arrive_whole_and_in_order_across_the_wrap() {
    let memory = memory();
    let (ring, mut next) = (Ring(&memory), [0; 3]);
    std::thread::scope(|scope| {
        for thread in 0..3 {
            scope.spawn(move || {
                for count in 0..30_000u64 {
                    let text = count.to_string();
                    while !ring
                        .write(Stamp { time: 1, thread }, Message::Mark { sequence: count, name: text.as_bytes() })
                    {
                        std::thread::yield_now();
                    }
                }
            });
        }
        while next != [30_000; 3] {
            for (stamp, message) in decode_all(&drained(ring, false)) {
                let expected = &mut next[stamp.thread as usize];
                assert_eq!(message, Some(Message::Mark { sequence: *expected, name: expected.to_string().as_bytes() }));
                *expected += 1;
            }
        }
    });
}

#[test]
fn a_flood_of_blocks_leaves_room_for_the_driver() {
    let memory = memory();
    let ring = Ring(&memory);
    while ring.write(STAMP, Message::Workspace { address: 0 }) {}
    assert!(ring.write(STAMP, Message::Object { start: 0, end: 0, bias: 0, path: &[b'x'; 800] }));
    assert_eq!([Control::DroppedPlentiful, Control::DroppedVital].map(|word| ring.control(word).load(Relaxed)), [1, 0]);
}

#[test]
fn an_unfinished_record_is_awaited_and_then_stepped_over() {
    let memory = memory();
    let ring = Ring(&memory);
    for address in 1..=3 {
        ring.write(STAMP, Message::Release { address });
    }
    memory[FIRST_RECORD + 4].fetch_and(u64::MAX >> 1, Relaxed);
    assert_eq!(messages(&drained(ring, false)), [Some(Message::Release { address: 1 })]);
    assert_eq!(messages(&drained(ring, true)), [Some(Message::Release { address: 3 })]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn whatever_a_job_writes_is_read_to_its_end(
        records in prop::collection::vec(
            (0..36u64, prop::collection::vec(prop_oneof![0..16u64, any::<u64>()], 0..9), ".{0,24}"),
            0..40,
        ),
        damage in prop::collection::vec((0..400usize, any::<u64>()), 0..4),
    ) {
        thread_local!(static MEMORY: Box<[AtomicU64; RING_WORDS]> = memory());
        MEMORY.with(|memory| {
            let ring = Ring(memory);
            let mut words = Vec::new();
            for (kind, numbers, text) in &records {
                words.extend([1 << 63 | kind << 40 | (numbers.len() as u64) << 32 | text.len() as u64, 1, 2]);
                words.extend(numbers);
                words.extend(text.as_bytes().chunks(8).map(|chunk| chunk.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte))));
            }
            memory[FIRST_RECORD..].iter().zip(&words).for_each(|(slot, &word)| slot.store(word, Relaxed));
            ring.control(Control::Head).store(words.len() as u64, Relaxed);
            ring.control(Control::Tail).store(0, Relaxed);
            for &(offset, word) in &damage {
                memory[FIRST_RECORD + offset].store(word, Relaxed);
            }
            let (mut decoder, mut files, mut count) = (Decoder::new(0), Files::default(), 0);
            for message in messages(&drained(ring, true)) {
                message.map(|message| decoder.decode(message, &mut files, &mut Vec::new()));
                count += 1;
            }
            assert_eq!(ring.control(Control::Tail).load(Relaxed), ring.control(Control::Head).load(Relaxed));
            assert!(!damage.is_empty() || count == records.len());
        });
    }

    #[test]
    fn an_agents_message_with_a_bad_number_is_skipped(word in "(role gradients|pool jax|blocks 0|queued numba)", rest in "[0-9 ]{0,30}x") {
        let message = format!("{word} {rest}");
        prop_assert_eq!(agent::parse(&message), None);
    }
}
