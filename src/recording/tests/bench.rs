//! `cargo test --release --lib bench_recording -- --ignored --nocapture`, and the same for `bench_history`.

use std::{
    fs,
    io::BufWriter,
    path::Path,
    time::{Duration, Instant},
};

use nix::time::{ClockId, clock_gettime};
use procfs::process::Process;

use super::{Job, job};
use crate::{
    history::History,
    model::{
        record::{Moment, MomentKind, Record},
        units::Time,
    },
    recording::{Writer, read},
};

const HOUR: u64 = 3_600;

/// This process's RSS and its high-water mark, in MB.
fn memory() -> (f64, f64) {
    let status = Process::myself().unwrap().status().unwrap();
    (status.vmrss.unwrap() as f64 * 1024e-6, status.vmhwm.unwrap() as f64 * 1024e-6)
}

/// Seconds of CPU time, which other work on the machine disturbs less than it does the clock.
fn cpu() -> f64 {
    Duration::from(clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap()).as_secs_f64()
}

fn write(path: &Path, length: Time) -> Job {
    let (mut job, mut writer) = (Job::steady(), Writer::new(BufWriter::new(fs::File::create(path).unwrap())));
    job.run(length, &mut |record| writer.write(&record).unwrap());
    writer.finish().unwrap();
    job
}

#[test]
#[ignore = "a benchmark"]
fn bench_recording_size_and_opening_time() {
    let folder = tempfile::tempdir().unwrap();
    for hours in [1.0 / 60.0, 1.0, 2.4, 24.0] {
        let path = folder.path().join("busy.vrs");
        let began = cpu();
        let job = write(&path, Time::seconds((hours * HOUR as f64) as u64));
        let core = (cpu() - began) / hours / HOUR as f64 * 100.0;
        let size = fs::metadata(&path).unwrap().len() as f64 / 1e6;

        let (began, cpu_before, mut history) = (Instant::now(), cpu(), History::default());
        read(&path, |record| history.apply(record)).unwrap();
        let busy = cpu() - cpu_before;
        let (opened, rate, (_, most)) = (began.elapsed().as_secs_f64(), size / hours, memory());
        println!(
            "{hours:5.2} h: {rate:.1} MB an hour, {core:.2}% of a core; opens in {opened:.2} s ({busy:.2} s of CPU) and {most:.0} MB"
        );
        assert_eq!((history.track(job::GPU).unwrap().now().peak, history.marks.len()), (job.peak, job.marks));
    }
}

#[test]
#[ignore = "a benchmark"]
fn bench_history_memory_over_a_week() {
    // The first is still held during the second, which would otherwise fit into the memory that it freed.
    let _histories = [false, true].map(history_of_a_week);
}

fn history_of_a_week(with_marks: bool) -> History {
    let (mut history, mut job, began) = (History::default(), Job::steady(), cpu());
    let mut stops = [1, 10, 24, 72, 168].map(|hours| Time::seconds(hours * HOUR)).into_iter().peekable();
    let (before, _) = memory();
    job.run(Time::seconds(168 * HOUR), &mut |record| {
        if with_marks || !matches!(record, Record::Moment(Moment { kind: MomentKind::Mark(_), .. })) {
            history.apply(record);
        }
        if let Some(stop) = stops.next_if(|&stop| history.now >= stop) {
            let (taken, held, marks) = (cpu() - began, memory().0 - before, history.marks.len());
            println!(
                "{stop:>7}: history holds {held:.1} MB, with {marks} marks; {taken:.1} s of CPU to simulate and take in"
            );
        }
    });
    assert_eq!(history.track(job::GPU).unwrap().now().peak, job.peak);
    history
}
