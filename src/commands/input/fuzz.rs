//! Fuzzes the way from a pickle's bytes to its reports. `PROPTEST_CASES` makes it go on for longer.

use std::{process::Command, sync::LazyLock};

use proptest::{prelude::*, sample::Index, test_runner::RngSeed};

use crate::{
    history::History,
    ledger,
    model::{
        snapshot::{Action, Snapshot},
        units::{Bytes, Time},
    },
    report,
    source::snapshot,
};

/// One snapshot in each of the pickle's protocols.
static SEEDS: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/records/made_up_snapshot.py");
    let code = "import pickle, runpy, sys; print([list(pickle.dumps(runpy.run_path(sys.argv[1])['snapshot'], n)) for n in range(6)])";
    serde_json::from_slice(&Command::new("python3").args(["-c", code, source]).output().unwrap().stdout).unwrap()
});

const ACTIONS: [Action; 8] = {
    use Action::{Alloc, Free, FreeRequested, Map, OutOfMemory, SegmentAlloc, SegmentFree, Unmap};
    [Alloc, FreeRequested, Free, SegmentAlloc, SegmentFree, Map, Unmap, OutOfMemory]
};

/// It may be refused. If it is not, its reports are whole and its figures add up.
fn explain(snapshot: Snapshot) {
    let mut history = History::default();
    if ledger::snapshot::records(snapshot, "a.pickle", &mut |record| history.apply(record)).is_err() {
        return;
    }
    let scene = history.scene_last_held();
    for usage in scene.values() {
        let peak = usage.peak.bands.total();
        assert!(usage.detail.sample.bands.total() <= peak && usage.in_use.bytes() <= peak);
    }
    assert!(report::text(&history, &[]).starts_with("vramscope report"));
    assert!(report::json_text(&report::json(&history, &scene)).ends_with("}\n"));
}

fn number() -> impl Strategy<Value = u64> {
    let near_the_pool = (0..500_u64).prop_map(|mib| 0x7f00_0000_0000 + (mib << 20));
    let edges = prop::sample::select(&[0, 1, 511, 1 << 32, 1 << 63, u64::MAX - 511, u64::MAX][..]);
    prop_oneof![edges, near_the_pool, (0..500_u64).prop_map(|mib| mib << 20)]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn damaged_bytes_are_read_or_refused(seed: Index, edits in prop::collection::vec(any::<(u8, u8, [Index; 2])>(), 1..5)) {
        let mut bytes = seed.get(&SEEDS).clone();
        for (how, byte, places) in edits {
            let [at, from] = places.map(|place| place.index(bytes.len()));
            let piece = from..bytes.len().min(from + usize::from(byte % 64));
            match how % 5 {
                0 => bytes[at] = byte,
                1 => bytes[at] ^= 1 << (byte % 8),
                2 => bytes.insert(at, byte),
                3 => drop(bytes.splice(at..at, bytes[piece].to_vec())),
                _ => drop(bytes.drain(piece)),
            }
        }
        snapshot::read(&bytes[..]).into_iter().for_each(explain);
    }

    #[test]
    fn instructions_in_any_order_are_read_or_refused(
        codes in prop::collection::vec(prop::sample::select(&b"((]]}})\x94\x94h\0\x01Kqaesutld012N\x85\x86\x87\x88\x8f\x90\x91"[..]), 0..40),
    ) {
        snapshot::read(&[b"\x80\x04}\x94\x8c\x08segments]\x94(", &codes[..], b"es."].concat()[..]).into_iter().for_each(explain);
    }

    #[test]
    fn absurd_figures_and_events_are_read_or_refused(edits in prop::collection::vec((0..10, any::<[Index; 2]>(), number()), 1..8)) {
        let mut snapshot = snapshot::read(&SEEDS[4][..]).unwrap();
        let pool = snapshot.devices.get_mut(&0).unwrap();
        for (field, [which, other], number) in edits {
            let (entry, count) = (which.get_mut(&mut pool.history), ACTIONS.len());
            let (segment, block) = (which.get_mut(&mut pool.segments), which.get_mut(&mut pool.blocks));
            match field {
                0 => entry.address = number,
                1 => entry.size = Bytes(number),
                2 => entry.time = Time(number),
                3 => entry.action = ACTIONS[other.index(count)],
                4 => segment.address = number,
                5 => segment.size = Bytes(number),
                6 => segment.page = Some(Bytes(number)),
                7 => block.address = number,
                8 => block.size = Bytes(number),
                _ => block.requested = Bytes(number),
            }
        }
        explain(snapshot);
    }
}
