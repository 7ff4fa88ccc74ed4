//! `cargo test --release --test watch bench_ -- --ignored --nocapture`

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use nix::{time::ClockId, unistd::Pid};
use procfs::process::Process;

use crate::{
    rig::{Recorder, list, once},
    support::{GIB, Gpu, Sandbox},
};

const WINDOW: Duration = Duration::from_secs(10);

/// The figures include the stand-in driver's own work, which is to read files.
#[test]
#[ignore = "a benchmark"]
fn bench_watching_by_number_of_processes() {
    for count in [10, 100, 1_000] {
        let sandbox = Sandbox::with_gpus(&[]);
        let jobs: Vec<_> = (0..count).map(|_| sandbox.sleeper()).collect();
        sandbox.set_gpu(0, &jobs.iter().fold(Gpu::default(), |gpu, job| gpu.holding(job.pid(), GIB / 32)));
        let began = Instant::now();
        sandbox.stdout(&["--once"]);
        let reading = began.elapsed();
        assert_eq!(list(&once(&sandbox, &[])["processes"]).len(), count);

        let recorder = Recorder::start(&sandbox, &[]);
        let pid = recorder.job.pid() as i32;
        let cpu = || Duration::from(ClockId::pid_cpu_clock_id(Pid::from_raw(pid)).unwrap().now().unwrap());
        sleep(WINDOW);
        let before = cpu();
        sleep(WINDOW);
        let share = cpu().saturating_sub(before).div_duration_f64(WINDOW) * 100.0;
        let resident = Process::new(pid).unwrap().status().unwrap().vmrss.unwrap() as f64 * 1024e-6;
        println!("{count} processes: one reading {reading:.0?}; recording {share:.1}% of a core, {resident:.0} MB");
    }
}
