//! The peak in use, from events through records to what a report would read.

use proptest::prelude::*;

use super::{
    in_mib, records,
    scenarios::{POOL, Script},
};
use crate::{
    history::{History, PeakInUse, Usage},
    model::{
        event::{Agent, Baseline, EventKind, Role, Trace},
        record::{Memory, ProcessId, Record, Series},
        units::Bytes,
    },
};

const GPU: Series = Series { process: ProcessId(0), memory: Memory::Gpu(0) };

/// The GPU at each mark, and then at the end.
fn usages(script: &Script) -> Vec<Usage> {
    let mut history = History::default();
    for record in records(script.0.clone()) {
        history.apply(record);
    }
    let end = history.track(GPU).unwrap().now();
    history.marks.iter().map(|mark| &mark.scene[&GPU]).chain([end]).cloned().collect()
}

fn make_up(peak: Option<&PeakInUse>) -> [u64; 6] {
    let (peak, detail) = (peak.unwrap(), peak.unwrap().latest_detail.as_ref().unwrap());
    assert_eq!(detail.sample.bands, peak.sample.bands);
    in_mib(detail)
}

fn mark(script: &mut Script) -> &mut Script {
    script.add(EventKind::Mark(String::new()))
}

#[test]
fn each_stretch_has_its_own_peak_in_use_under_one_total() {
    let mut script = Script::traced(1000);
    mark(script.take(0, 100, 100).take(100, 800, 900).give(100));
    mark(script.take(100, 50, 150).give(100));
    let [large, small, idle] = &usages(&script)[..] else { panic!() };
    assert_eq!(make_up(large.peak_in_use_since_mark()), [0, 0, 0, 900, 100, 0]);
    assert_eq!(make_up(small.peak_in_use_since_mark()), [0, 0, 0, 150, 850, 0]);
    assert_eq!(make_up(idle.peak_in_use_since_mark()), [0, 0, 0, 100, 900, 0]);
    assert_eq!(make_up(idle.peak_in_use()), [0, 0, 0, 900, 100, 0]);
}

#[test]
fn the_peak_in_use_is_kept_and_amended_apart_from_a_higher_total() {
    let mut script = Script::traced(1000);
    script.take(0, 200, 200).take(200, 700, 900).give(200).segment(4, 2000).take(1000, 300, 500).wait(2000);
    script.trace(Trace::Agent(Agent::Role { role: Role::Parameters, addresses: vec![POOL] }));
    let end = usages(&script).pop().unwrap();
    assert_eq!((end.peak.bands.total(), end.peak.bands.in_use()), (Bytes::mib(3000), Bytes::mib(500)));
    assert_eq!(make_up(end.peak_in_use()), [0, 0, 200, 700, 100, 0]);
}

#[test]
fn a_steady_loop_writes_no_more_peaks() {
    let peaks = |steps: u32| {
        let mut script = Script::traced(1000);
        (0..steps).for_each(|_| _ = script.take(0, 200, 200).give(0).wait(500));
        records(script.0).iter().filter(|record| matches!(record, Record::Peak(_))).count()
    };
    assert_eq!((peaks(2), peaks(40)), (1, 1));
}

#[test]
fn a_watched_process_has_a_peak_in_use_only_by_its_counters() {
    let mut script = Script::watched();
    script.add(EventKind::Baseline { device: 0, baseline: Baseline { gpu: Bytes::mib(500), host: Bytes::ZERO } });
    mark(script.reading(400, None).wait(10).reading(2000, None).wait(10));
    assert!(usages(&script).iter().all(|it| it.peak_in_use().is_none() && it.peak_in_use_since_mark().is_none()));

    for (total, allocated, reserved) in [(2000, 100, 1500), (2000, 1200, 1500), (3000, 100, 2500)] {
        script.reading(total, Some((allocated, reserved))).wait(10);
    }
    mark(&mut script).reading(3000, Some((400, 2500))).wait(10).reading(3000, Some((100, 2500))).wait(10);
    let end = usages(&script).pop().unwrap();
    assert_eq!(make_up(end.peak_in_use()), [500, 0, 100, 1100, 300, 0]);
    assert_eq!(make_up(end.peak_in_use_since_mark()), [500, 0, 100, 300, 2100, 0]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_block_is_too_brief_to_count(steps in prop::collection::vec((0..10usize, 1..100u64, 0..40u64), 1..80)) {
        let (mut script, mut live, mut peaks) = (Script::traced(1000), [0; 8], vec![1]);
        script.take(999, 1, 1).give(999);
        for (index, (slot, mib, wait)) in (0..).zip(steps) {
            match slot {
                8 => _ = script.segment(4 + index, mib),
                9 => {
                    mark(&mut script);
                    peaks.push(0);
                }
                _ if live[slot] > 0 => {
                    script.give(100 * slot as u64);
                    live[slot] = 0;
                }
                _ => {
                    script.take(100 * slot as u64, mib, 0);
                    live[slot] = mib;
                }
            }
            script.wait(wait.saturating_sub(20));
            let peak = peaks.last_mut().unwrap();
            *peak = live.iter().sum::<u64>().max(*peak);
        }
        let usages = usages(&script);
        prop_assert_eq!(usages.iter().map(|it| make_up(it.peak_in_use_since_mark())[3]).collect::<Vec<_>>(), &peaks[..]);
        prop_assert_eq!(Some(make_up(usages.last().unwrap().peak_in_use())[3]), peaks.into_iter().max());
    }
}
