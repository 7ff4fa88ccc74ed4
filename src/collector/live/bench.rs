//! A week of the watcher's readings, through the ledger into the history. Run each alone, for its RSS:
//!
//! `cargo test --release --lib bench_a_week_of_one_job -- --ignored --nocapture`

use procfs::process::Process as Ourselves;

use super::live_stream::LiveStream;
use crate::{
    history::History,
    model::{
        event::{Counters, Event, EventKind, GpuProcess, Resident},
        record::{Device, Exit, Origin, Process},
        units::{Bytes, Time},
    },
    source::Filter,
};

const TICK: Time = Time::millis(10);
const TICKS_AN_HOUR: u64 = 360_000;
const TICKS_A_BATCH: u64 = 25;

#[test]
#[ignore = "a benchmark"]
fn bench_a_week_of_one_job() {
    assert_eq!(watch_for_a_week(u64::MAX).processes.len(), 1);
}

#[test]
#[ignore = "a benchmark"]
fn bench_a_week_of_half_hour_jobs() {
    assert_eq!(watch_for_a_week(TICKS_AN_HOUR / 2).processes.len(), 257);
}

/// A training job's pool moves at every tick, and its resident set five times a second.
fn readings(tick: u64, ticks_a_job: u64) -> Vec<EventKind> {
    let (pid, random) = (1 + (tick / ticks_a_job) as u32, tick.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32);
    let (reserved, mut kinds) = (Bytes::gib(8), Vec::new());
    if tick.is_multiple_of(ticks_a_job) {
        kinds.push(EventKind::Exit { pid: pid - 1, exit: Exit::default() });
        let command = "python train.py --config configs/large.yaml".into();
        kinds.push(EventKind::Process(Box::new(Process { pid, command, ..Process::default() })));
    }
    if tick.is_multiple_of(100) {
        let (used, began) = (Some(reserved + Bytes::mib(808)), Time(tick * TICK.0));
        kinds.push(EventKind::Load { device: 0, used, reserved: None, busy: Some((random % 100) as u8) });
        kinds.push(EventKind::GpuProcesses { device: 0, began, gpu_processes: vec![GpuProcess { pid, bytes: used }] });
    }
    if tick.is_multiple_of(20) {
        let anonymous = Bytes::mib(900 + random % 80);
        kinds.push(EventKind::Resident { pid, resident: Resident { total: anonymous + Bytes::gib(1), anonymous } });
    }
    let allocated = Bytes::mib(2_048 + random % 6_000);
    kinds.push(EventKind::Counters {
        pid,
        pools: vec![Counters { device: 0, ordinal: None, allocated, reserved, fragmented: None }],
    });
    kinds
}

fn watch_for_a_week(ticks_a_job: u64) -> History {
    let resident = || Ourselves::myself().unwrap().status().unwrap().vmrss.unwrap() as f64 * 1024e-6;
    let (mut history, mut records) = (History::default(), Vec::new());
    let mut live_stream = LiveStream::new(Filter::default(), Origin::default(), &[], &mut records);
    let device = EventKind::Device(Device { name: "simulated".into(), ..Device::default() });
    live_stream.add_events([Event { time: Time::ZERO, kind: device }], &mut records);
    let mut at_first = 0.0;
    for tick in 0..=168 * TICKS_AN_HOUR {
        let time = Time(tick * TICK.0);
        live_stream.add_events(readings(tick, ticks_a_job).into_iter().map(|kind| Event { time, kind }), &mut records);
        if tick.is_multiple_of(TICKS_A_BATCH) {
            live_stream.tick(time, &mut records);
            records.drain(..).for_each(|record| history.apply(record));
            history.age();
        }
        if tick == 1_000 {
            at_first = resident();
        } else if [1, 6, 24, 72, 144, 168].map(|hours| hours * TICKS_AN_HOUR).contains(&tick) {
            println!("{time:>7}: {:+.1} MB since the first 10 s", resident() - at_first);
        }
    }
    history
}
