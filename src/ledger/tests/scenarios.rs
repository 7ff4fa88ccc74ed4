//! Hand-made jobs, for what the captures do not show.

use std::{sync::Arc, time::Instant};

use super::{in_mib, records};
use crate::{
    history::History,
    ledger::Ledger,
    model::{
        event::{
            Agent, Baseline, Callers, Counters, Driver, Event, EventKind, Found, GpuProcess, Holding, Inspection,
            Operation, Resident, Role, Share, Shares, Storages, Trace, Via, Within,
        },
        record::{Allocator, Detail, Exit, Memory, Moment, MomentKind, Name, Place, Process, Record, Suspicion},
        units::{Bytes, Time},
    },
};

pub const POOL: u64 = 1 << 40;

#[derive(Default)]
pub struct Script(pub Vec<Event>, Time);

impl Script {
    pub fn watched() -> Self {
        let mut script = Self::default();
        script.add(EventKind::Process(Box::new(Process { pid: 1, ..Process::default() })));
        script
    }

    /// With one segment of PyTorch's.
    pub fn traced(mib: u64) -> Self {
        let mut script = Self::watched();
        script.trace(Trace::Attached).segment(3, mib);
        script
    }

    /// The first, with handle 3, is at `POOL`.
    pub fn segment(&mut self, handle: u32, mib: u64) -> &mut Self {
        let (address, size) = (POOL * u64::from(handle - 2), Bytes::mib(mib));
        let callers = Arc::new(Callers {
            entry: "cuMemAlloc_v2".into(),
            objects: vec!["libc10_cuda.so".into()],
            ..Callers::default()
        });
        let allocate =
            Driver::Allocate { root: 1, parent: 2, handle, size, pinned: false, stack: 0, callers: callers.clone() };
        self.trace(Trace::Driver(allocate));
        self.trace(Trace::Buffer { via: Via::Plain, address, size, ordinal: 0, stack: 0, callers })
    }

    pub fn add(&mut self, kind: EventKind) -> &mut Self {
        self.1 += Time(10);
        self.0.push(Event { time: self.1, kind });
        self
    }

    pub fn wait(&mut self, millis: u64) -> &mut Self {
        self.1 += Time::millis(millis);
        self
    }

    pub fn trace(&mut self, trace: Trace) -> &mut Self {
        self.add(EventKind::Trace { pid: 1, thread: 1, trace })
    }

    pub fn take(&mut self, at: u64, mib: u64, allocated: u64) -> &mut Self {
        let (address, size, allocated) = (POOL + (at << 20), Bytes::mib(mib), Bytes::mib(allocated));
        self.trace(Trace::Take {
            address,
            size,
            allocated,
            ordinal: 0,
            stack: 0,
            backward: false,
            within: Within::default(),
        })
    }

    pub fn give(&mut self, at: u64) -> &mut Self {
        self.trace(Trace::Give { address: POOL + (at << 20), allocated: Bytes::ZERO, ordinal: 0 })
    }

    pub fn reading(&mut self, total: u64, counters: Option<(u64, u64)>) -> &mut Self {
        let gpu_processes = vec![GpuProcess { pid: 1, bytes: Some(Bytes::mib(total)) }];
        self.add(EventKind::GpuProcesses { device: 0, began: self.1, gpu_processes });
        let pool = |(allocated, reserved)| Counters {
            ordinal: None,
            device: 0,
            allocated: Bytes::mib(allocated),
            reserved: Bytes::mib(reserved),
            fragmented: None,
        };
        self.add(EventKind::Counters { pid: 1, pools: counters.map(pool).into_iter().collect() })
    }

    /// The last detail of the GPU, and of its peak.
    fn outcome(&self) -> (Detail, Detail) {
        let (mut now, mut peak) = (Detail::default(), Detail::default());
        for record in records(self.0.clone()) {
            match record {
                Record::Detail(detail) if detail.sample.series.memory != Memory::Host => now = *detail,
                Record::Peak(detail) if detail.sample.bands.total() >= peak.sample.bands.total() => peak = *detail,
                _ => {}
            }
        }
        (now, peak)
    }
}

#[test]
fn a_watched_process_is_placed_as_far_as_the_evidence_goes() {
    let mut script = Script::watched();
    assert_eq!(in_mib(&script.reading(2000, None).outcome().0), [0, 0, 0, 0, 0, 2000]);
    assert_eq!(in_mib(&script.wait(10).reading(2000, Some((300, 1000))).outcome().0), [0, 0, 300, 0, 700, 1000]);
    script.add(EventKind::Baseline { device: 0, baseline: Baseline { gpu: Bytes::mib(518), host: Bytes::ZERO } });
    assert_eq!(in_mib(&script.wait(10).reading(2000, Some((900, 1000))).outcome().0), [518, 482, 300, 600, 100, 0]);
    assert_eq!(in_mib(&script.wait(6000).reading(1100, Some((900, 1000))).outcome().0), [100, 0, 900, 0, 100, 0]);
    assert_eq!(in_mib(&script.wait(10).reading(800, Some((900, 1000))).outcome().0), [518, 0, 0, 0, 0, 282]);
}

#[test]
fn an_exited_process_keeps_its_last_total_however_late_its_exit_is_seen() {
    // Details are written once a second, so the fall to 512 MiB has none of its own when the driver drops the process.
    for (held_for, exit_seen_after) in [(1, 0), (100, 0), (100, 50), (100, 2000), (2000, 50)] {
        let mut script = Script::watched();
        script.reading(2048, None).wait(100).reading(512, None).wait(held_for);
        script.add(EventKind::GpuProcesses { device: 0, began: script.1, gpu_processes: Vec::new() });
        script.wait(exit_seen_after).add(EventKind::Exit { pid: 1, exit: Exit::default() });
        let mut history = History::default();
        for record in records(script.0) {
            history.apply(record);
        }
        let usage = history.scene_last_held().into_values().next().unwrap();
        let totals = [usage.detail.sample, usage.peak].map(|sample| sample.bands.total());
        assert_eq!(totals, [512, 2048].map(Bytes::mib), "held for {held_for} ms, exit seen {exit_seen_after} ms later");
    }
}

#[test]
fn blocks_that_claim_more_than_the_total_are_a_notice() {
    let has_notice = |mib: u64| {
        let mut script = Script::traced(1000);
        script.take(0, 600, 600).take(600, mib, 600 + mib);
        records(script.0)
            .iter()
            .any(|record| matches!(record, Record::Notice { text, .. } if text.contains("more than the total")))
    };
    assert_eq!([400, 500].map(has_notice), [false, true]);
}

#[test]
fn a_peak_seen_by_watching_does_not_amend_a_traced_one() {
    let mut script = Script::watched();
    script.reading(1000, None).wait(5).0.extend(Script::traced(1000).0.into_iter().skip(1));
    assert_eq!(in_mib(&script.take(0, 200, 200).outcome().1), [0, 0, 0, 200, 800, 0]);
}

#[test]
fn a_role_learnt_late_amends_the_peak_but_not_for_a_later_block() {
    let mut script = Script::traced(1000);
    script.take(0, 200, 200).take(200, 700, 900).give(200).take(200, 50, 250);
    script.trace(Trace::Agent(Agent::Role { role: Role::Parameters, addresses: vec![POOL + 5, POOL + (200 << 20)] }));
    let (now, peak) = script.outcome();
    assert_eq!((in_mib(&now), in_mib(&peak)), ([0, 0, 250, 0, 750, 0], [0, 0, 200, 700, 100, 0]));
}

#[test]
fn after_drops_the_pool_is_an_estimate_until_the_agent_lists_it() {
    let mut script = Script::traced(1000);
    script.take(0, 200, 200).trace(Trace::Agent(Agent::Role { role: Role::Parameters, addresses: vec![POOL] }));
    script.take(200, 100, 300).trace(Trace::Dropped { plentiful: 9, vital: 0 }).take(500, 10, 250);
    let lost = script.outcome().0;
    assert_eq!((in_mib(&lost), lost.sample.estimated.iter().count()), ([0, 0, 0, 250, 750, 0], 2));
    let blocks = vec![(POOL, Bytes::mib(200)), (POOL + (400 << 20), Bytes::mib(40))];
    script.trace(Trace::Agent(Agent::Blocks { ordinal: 0, blocks })).trace(Trace::Agent(Agent::BlocksEnd));
    let found = script.outcome().0;
    assert_eq!((in_mib(&found), found.sample.estimated.iter().count()), ([0, 0, 200, 50, 750, 0], 0));
}

#[test]
fn a_pool_whose_blocks_are_never_reported_is_not_called_cached() {
    let mut script = Script::traced(1000);
    let detail = script.wait(2000).trace(Trace::Mark("late".into())).outcome().0;
    assert_eq!((in_mib(&detail), detail.pools[0].releasable), ([0, 0, 0, 1000, 0, 0], None));
}

#[test]
fn a_request_granted_at_the_second_try_cancels_its_failure() {
    let mut script = Script::traced(1000);
    script.trace(Trace::Refused {
        size: Bytes::mib(600),
        ordinal: 0,
        stack: 0,
        by_pytorch: true,
        backward: false,
        within: Within::default(),
        operation: Operation::default(),
    });
    let retried = |script: &Script| {
        records(script.0.clone())
            .iter()
            .any(|it| matches!(it, Record::Moment(Moment { kind: MomentKind::Retried, .. })))
    };
    assert!(!retried(script.take(0, 100, 100)));
    assert!(retried(script.take(100, 600, 700)));
}

#[test]
fn a_refusal_that_repeats_is_recorded_ten_times_a_second_also_if_a_library_does_without() {
    for can_do_without in [false, true] {
        let mut script = Script::traced(1000);
        for _ in 0..30 {
            script.wait(10).trace(Trace::Refused {
                size: Bytes::mib(600),
                ordinal: 0,
                stack: 0,
                by_pytorch: true,
                backward: false,
                within: Within::default(),
                operation: Operation { can_do_without, ..Operation::default() },
            });
        }
        let is_failure = |it: &&Record| matches!(it, Record::Moment(Moment { kind: MomentKind::Failure(_), .. }));
        assert_eq!(records(script.0).iter().filter(is_failure).count(), 3);
    }
}

#[test]
fn each_large_move_of_pss_is_written_at_once_with_the_time_of_its_reading() {
    let resident = Resident { total: Bytes::mib(900), anonymous: Bytes::mib(900) };
    let mut script = Script::watched();
    script.add(EventKind::Resident { pid: 1, resident });
    for pss in [900, 450, 300, 301] {
        let each = vec![Share { pid: 1, resident, pss: Bytes::mib(pss), ..Share::default() }];
        script.add(EventKind::Shares(Box::new(Shares { each, ..Shares::default() }))).wait(100);
    }
    script.wait(2000).add(EventKind::Mark("end".into()));
    let delay = |record| match record {
        Record::Detail(detail) => Some((detail.pss?.0 >> 20, detail.sample.time - detail.pss_time?)),
        _ => None,
    };
    let delays = records(script.0).into_iter().filter_map(delay);
    let prompt: Vec<_> = delays.map(|(pss, delay)| (pss, delay < Time::millis(100))).collect();
    assert_eq!(prompt, [(900, true), (450, true), (300, true), (301, false)]);
}

#[test]
#[ignore = "a benchmark"]
fn bench_ledger_by_live_blocks() {
    let resident = || procfs::process::Process::myself().unwrap().status().unwrap().rssanon.unwrap() as f64 * 1024e-6;
    let scripts = [100_000, 1_000_000].map(|count| {
        let mut script = Script::traced(count);
        (0..count).fold(&mut script, |script, at| script.take(at, 1, at + 1));
        (count, script.0.len(), (0..count).fold(&mut script, Script::give).0.clone())
    });
    for (count, taken, events) in &scripts {
        // SAFETY: takes no pointer. Without it the ledger would fit into memory that was freed before.
        unsafe { libc::malloc_trim(0) };
        let (mut ledger, mut out, before, start) = (Ledger::default(), Vec::new(), resident(), Instant::now());
        events[..*taken].iter().for_each(|event| ledger.apply(event.clone(), &mut out));
        let held = resident() - before;
        events[*taken..].iter().for_each(|event| ledger.apply(event.clone(), &mut out));
        println!("{count} live blocks, taken and given back: {:.1?}, {held:.1} MB", start.elapsed());
        assert!(!out.is_empty());
    }
}

#[test]
fn a_pool_that_gives_only_its_totals_after_an_attach_is_not_called_cached() {
    let mut script = Script::watched();
    script.trace(Trace::Attached).trace(Trace::Found(Found::Begin));
    for (handle, mib) in [(3, 500), (4, 1000)] {
        script.trace(Trace::Found(Found::Allocation { root: 1, parent: 2, handle, size: Bytes::mib(mib) }));
    }
    let (size, used) = (Bytes::mib(1000), Bytes::mib(300));
    script.trace(Trace::Found(Found::Mapping { address: POOL, size, ordinal: 0 }));
    script.trace(Trace::Found(Found::Pool { allocator: Allocator::PyTorch, ordinal: 0, size, used }));
    let weights =
        Storages { role: Some(Role::Parameters), ranges: vec![(POOL, Bytes::mib(200))], ..Storages::default() };
    let holdings = vec![Holding { storages: vec![weights], ..Holding::default() }];
    script
        .trace(Trace::Agent(Agent::BlocksEnd))
        .trace(Trace::Agent(Agent::Loaded(Allocator::PyTorch)))
        .trace(Trace::Inspection(Box::new(Inspection { holdings, ..Inspection::default() })));
    assert_eq!(in_mib(&script.trace(Trace::Found(Found::Answered)).outcome().0), [500, 0, 200, 100, 700, 0]);
    assert_eq!(in_mib(&script.take(400, 50, 350).outcome().0), [500, 0, 200, 150, 650, 0]);
}

#[test]
fn a_job_that_allocates_more_than_a_few_blocks_after_trying_to_free_is_not_suspected() {
    let suspicion = |blocks: u64| {
        let mut script = Script::traced(1000);
        let frames = vec![Place::new("job.py", 3, "evaluate")];
        let (size, within) = (Bytes::mib(100), Within::default());
        script.trace(Trace::Stack { id: 1, frames });
        script.trace(Trace::Take {
            address: POOL,
            size,
            allocated: size,
            ordinal: 0,
            stack: 1,
            backward: false,
            within,
        });
        script.trace(Trace::TriedToFree);
        (0..blocks).for_each(|_| _ = script.take(500, 1, 101).give(500));
        let storages = vec![Storages { ranges: vec![(POOL, size)], ..Storages::default() }];
        let holdings = vec![Holding { names: vec![Name::default()], storages, ..Holding::default() }];
        script.trace(Trace::Inspection(Box::new(Inspection { holdings, ..Inspection::default() })));
        script.outcome().0.references.unwrap().entries[0].suspicion
    };
    assert_eq!([4, 5].map(suspicion), [Some(Suspicion::OutlivedFunction), None]);
}

#[test]
fn a_span_waits_for_the_older_pools_however_slow_the_attach() {
    let begins = |script: &Script| {
        let (mut ledger, mut out) = (Ledger::default(), Vec::new());
        script.0.iter().for_each(|event| ledger.apply(event.clone(), &mut out));
        ledger.tick(Time::seconds(8), &mut out);
        ledger.begin_span(1, 1)
    };
    let mut script = Script::watched();
    assert!(!begins(script.trace(Trace::Attached).trace(Trace::Found(Found::Begin))));
    assert!(begins(script.trace(Trace::Found(Found::Answered))));
}

#[test]
fn a_mark_in_the_trough_between_two_steps_is_no_release() {
    let labels = |trough| {
        let mut script = Script::traced(1_000);
        script.take(0, 800, 800).wait(100).give(0).add(EventKind::Mark("step".into()));
        script.wait(trough).take(0, 800, 800).wait(3_000).reading(1_000, None);
        releases_of_800_mib(script)
    };
    assert_eq!([100, 3_000].map(labels), [0, 1]);
}

#[test]
fn the_end_of_one_large_step_among_small_ones_is_no_release() {
    let labels = |steps| {
        let mut script = Script::traced(1_000);
        script.take(0, 800, 800).wait(100).give(0);
        (0..steps).for_each(|_| _ = script.wait(200).take(0, 300, 300).wait(200).give(0));
        script.wait(3_000).reading(1_000, None);
        releases_of_800_mib(script)
    };
    assert_eq!([10, 0].map(labels), [0, 1]);
}

fn releases_of_800_mib(script: Script) -> usize {
    let is_it = |kind: &MomentKind| matches!(kind, MomentKind::Label { text, .. } if text == "released 800 MiB");
    records(script.0)
        .iter()
        .filter(|record| matches!(record, Record::Moment(Moment { kind, .. }) if is_it(kind)))
        .count()
}
