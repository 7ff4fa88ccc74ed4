//! The live view, against the stand-in driver.

use std::{
    fs,
    time::{Duration, Instant},
};

use crate::{
    support::{BINARY, GIB, Gpu, Job, MIB, NOT_AVAILABLE, Sandbox, proc_text, python, status, succeeded, wait_for},
    terminal::{DRAWN, machine},
    tty::Tty,
};

/// The rows of devices and processes. The charts under them move with time.
fn top(tty: &Tty) -> String {
    let text = tty.text();
    let rows = text.lines().skip(1).take_while(|row| !row.contains("▼ peak"));
    let (mut kept, mut in_notice) = (Vec::new(), false);
    for row in rows {
        in_notice = row.starts_with(" !") || in_notice && !row.contains("PID");
        kept.extend((!in_notice).then_some(row));
    }
    kept.join("\n")
}

#[test]
fn eight_gpus_and_their_processes_look_as_they_did() {
    // PIDs above the kernel's limit are those of another namespace, and so have no figures that vary.
    let gpu = |index: u32| {
        let gpu = Gpu { name: "NVIDIA H100 80GB HBM3".into(), busy: 12 * index, ..Gpu::default() };
        gpu.holding(5_000_000 + index, u64::from(index + 1) * 9 * GIB)
    };
    let sandbox = Sandbox::with_gpus(&(0..8).map(gpu).collect::<Vec<_>>());
    for (columns, rows) in [(80, 24), (160, 48)] {
        let mut tty = Tty::start(&sandbox, &[BINARY], (columns, rows));
        tty.expect(&["total 72.00 72.00", "GPU 0 (and 7 more)"]);
        tty.wait_until("every process", |tty| tty.has("1-2 of 8") || (0..8).all(|n| tty.has(&format!("500000{n} "))));
        insta::assert_snapshot!(format!("eight_gpus_{columns}x{rows}"), top(&tty));
        tty.quit();
    }
}

#[test]
fn a_change_shows_with_no_key_and_the_peak_stays() {
    let (sandbox, job) = machine();
    let mut tty = Tty::vramscope(&sandbox, &[]);
    tty.expect(DRAWN);
    sandbox.hold(0, job.pid(), 512 * MIB);
    tty.expect(&["total 0.50 2.00", "peak 2.00 GiB", "512 MiB is unattributed", "p to probe"]);
    drop(job);
    tty.expect(&["exited", "last at peak", "total 0.50 2.00"]);
    tty.quit();
}

#[test]
fn with_no_driver_it_says_why_shows_the_host_and_offers_the_demo() {
    let sandbox = Sandbox::new();
    let mut tty = Tty::vramscope(&sandbox, &[]);
    tty.expect(&["driver", "vramscope demo", "Host", "▼ peak"]);
    tty.press("p");
    tty.expect(&["There is no GPU to probe."]);
    tty.quit();
}

#[test]
fn a_driver_that_hangs_leaves_the_screen_and_q_live() {
    let sandbox = Sandbox::with_gpus(&[Gpu { hangs: true, ..Gpu::default() }]);
    let mut tty = Tty::vramscope(&sandbox, &[]);
    tty.expect(&["vramscope", "q quit"]);
    tty.expect(&["stale"]);
    tty.press("?");
    tty.expect(&["move the cursor"]);
    tty.press("?");
    tty.quit();
}

#[test]
fn a_lost_gpu_and_a_missing_figure_are_said_and_hide_nothing() {
    let sandbox = Sandbox::with_gpus(&[Gpu { error: status::GPU_IS_LOST, ..Gpu::default() }]);
    let job = sandbox.sleeper();
    sandbox.set_gpu(1, &Gpu { unlisted: 3 * GIB, ..Gpu::default() }.holding(job.pid(), NOT_AVAILABLE));
    let mut tty = Tty::vramscope(&sandbox, &[]);
    tty.expect(&["lost", "3.0 / 80.0 GiB", "1 n/a n/a", "sleep 600"]);
    tty.quit();
}

#[test]
fn a_mark_dropped_on_the_screen_is_in_its_recording() {
    let (sandbox, _job) = machine();
    let mut tty = Tty::vramscope(&sandbox, &["--record", "seen.vrs"]);
    tty.expect(DRAWN);
    tty.press("m");
    tty.expect(&["┴"]);
    tty.quit();
    let report = sandbox.json(&["report", "seen.vrs", "--json"]);
    assert_eq!(report["marks"][0]["name"], "mark 1");
    assert_eq!(report["marks"][0]["processes"][0]["gpu"][0]["total"], 2 * GIB);
}

#[test]
fn the_wheel_and_arrows_are_understood() {
    let (sandbox, _job) = machine();
    let mut tty = Tty::vramscope(&sandbox, &[]);
    tty.expect(DRAWN);
    tty.press("\x1b[<64;10;5M");
    tty.expect(&["by process"]);
    tty.press("\x1b[B\x1b[D");
    tty.expect(&["paused", "cursor at peak", "Host"]);
    tty.quit();
}

#[test]
fn pasted_text_goes_into_the_filter_and_is_never_taken_for_keys() {
    let (sandbox, _job) = machine();
    let mut tty = Tty::vramscope(&sandbox, &[]);
    tty.expect(DRAWN);
    assert!(tty.screen().bracketed_paste());
    tty.press("\x1b[200~q\x1b[201~/\x1b[200~sleep\n\x1b[201~");
    tty.expect(&["/sleep_"]);
    tty.press("\r");
    tty.quit();
}

/// With no PATH, the Python that runs here lends the probe no real libraries.
fn with_cuda(sandbox: &Sandbox, gpus: u32) -> Tty {
    let driver = sandbox.install("cuda_driver.c", "libcuda.so.1", &[]);
    std::os::unix::fs::symlink(driver, sandbox.path("lib/libcuda.so")).unwrap();
    let devices: Vec<_> = (0..gpus).map(|index| format!("{index}={}", Gpu::uuid(index))).collect();
    Tty::start(sandbox, &["env", "PATH=", &format!("STANDIN_CUDA_DEVICES={}", devices.join(" ")), BINARY], (120, 40))
}

#[test]
fn the_probe_runs_on_p_and_its_result_places_the_context_of_watched_jobs() {
    let (sandbox, _job) = machine();
    let mut tty = with_cuda(&sandbox, 1);
    tty.expect(DRAWN);
    tty.press("p");
    tty.expect(&["Probe of GPU 0", "context 400 MiB", "peak 400 MiB", "Kept as the baseline"]);
    tty.press("\r");
    tty.expect(&["context ~0.39"]);
    tty.quit();
}

#[test]
fn the_probe_asks_before_it_takes_scarce_memory() {
    let (sandbox, job) = machine();
    sandbox.set_gpu(1, &Gpu::default());
    sandbox.hold(0, job.pid(), 79 * GIB);
    let mut tty = with_cuda(&sandbox, 2);
    tty.expect(&["peak 79.00 GiB"]);
    tty.press("p");
    tty.expect(&["could disturb a job", "probe GPU 1, which is idle"]);
    tty.press("i");
    tty.expect(&["Probe of GPU 1", "Kept as the baseline"]);
    assert!(!fs::exists(sandbox.path(&format!("standin/usage/0/{}", tty.pid()))).unwrap());
    tty.quit();
}

#[test]
fn a_job_that_takes_no_processor_time_is_idle() {
    let (sandbox, _job) = machine();
    let mut tty = Tty::vramscope(&sandbox, &[]);
    tty.expect(&["idle 10s"]);
    tty.quit();
}

#[test]
fn a_attaches_after_asking_and_the_row_keeps_its_history() {
    let (sandbox, job) = machine();
    let mut tty = Tty::vramscope(&sandbox, &[]);
    tty.expect(DRAWN);
    sandbox.hold(0, job.pid(), 512 * MIB);
    tty.expect(&["total 0.50 2.00", "a to attach"]);
    tty.press("a");
    tty.expect(&[&format!("Load the tracer into process {}", job.pid())]);
    tty.press("y");
    tty.expect(&["no traced call accounts for it", "total 0.50 2.00"]);
    tty.press("Dy");
    tty.expect(&["a to attach", "total 0.50 2.00"]);
    tty.press("ay");
    tty.expect(&["traced"]);
    tty.quit();
    assert!(tty.has(&format!("Process {} (sleep) stays attached", job.pid())));
}

#[test]
fn a_temporary_attach_lasts_while_a_screen_is_on_it() {
    let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
    let source = "import ctypes; ctypes.CDLL(None).prctl(0x59616d61, ctypes.c_long(-1), 0, 0, 0); input('ready\\n')";
    let mut job = Job::start_piped(sandbox.command(python()).args(["-c", source]));
    assert_eq!(job.read_line().unwrap(), "ready");
    let (pid, is_traced) = (job.pid().to_string(), || proc_text(job.pid(), "maps").contains("vramscope-ring"));
    let mut tty = Tty::vramscope(&sandbox, &["-p", &pid]);
    tty.expect(&["q quit"]);
    succeeded(&sandbox.vramscope(&["inspect", &pid]).env("VRAMSCOPE_IDLE_DETACH", "8s").output().unwrap());
    let inspected = Instant::now();
    tty.wait_until("the attach's time to pass", |_| inspected.elapsed() > Duration::from_secs(10));
    assert!(is_traced());
    tty.quit();
    wait_for("the attach to lapse", || (!is_traced()).then_some(()));
}
