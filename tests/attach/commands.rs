//! `vramscope attach`, `detach` and `inspect` on the real binary, over the stand-in driver.

use std::{
    fs,
    os::unix::process::CommandExt,
    process::{Command, Output, Stdio},
    thread,
};

use nix::{sys::signal::Signal, unistd::geteuid};
use serde_json::Value;

use crate::{
    proc_text,
    refusals::NOBODY,
    signal,
    support::{BINARY, MIB, skip_unsupported, succeeded, wait_for},
    tracer::Job,
};

impl Job {
    fn pid(&self) -> String {
        self.running.pid().to_string()
    }

    fn vramscope(&self, command: &str, flags: &[&str]) -> String {
        self.sandbox.stdout(&[&[command, &self.pid()], flags].concat())
    }

    fn inspect(&self) -> Vec<Value> {
        let report: Value = serde_json::from_str(&self.vramscope("inspect", &["--json"])).unwrap();
        report["processes"].as_array().unwrap().clone()
    }

    fn threads(&self) -> usize {
        fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().count()
    }
}

/// In MiB, bottom to top, on the one GPU that it uses.
fn bands(process: &Value) -> [u64; 6] {
    crate::support::report::bands(&process["gpu"][0])
}

fn has_ring(pid: u32) -> bool {
    proc_text(pid, "maps").contains("vramscope-ring")
}

fn children(pid: u32) -> Vec<u32> {
    proc_text(pid, &format!("task/{pid}/children")).split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

#[test]
fn host_memory_has_lines_from_an_attach_on_and_again_after_a_detach() {
    let mut job = Job::new("start(); allocate(1); old = b'x' * (50 << 20)");
    for _ in 0..2 {
        job.inspect();
        job.exec("exec('large = b\"x\" * (30 << 20)\\nsmall = [b\"x\" * (100 + n % 28) for n in range(300_000)]\\nb\"x\" * (9 << 20)')");
        let lines = crate::support::report::lines(&job.inspect()[0]["host"]);
        let [(small, kept @ 40..=52), (large, 30)] = &lines[..] else { panic!("{lines:?}") };
        assert_eq!([small, large], ["<string>:2", "<string>:1"], "{kept}");
        job.vramscope("detach", &[]);
        job.wait_until_detached();
        job.exec("del large, small");
    }
}

#[test]
fn older_memory_has_an_exact_total_and_an_estimated_split() {
    let mut job = Job::new("start(); old = allocate(64); allocate(10)");
    let before = &job.inspect()[0];
    assert_eq!((bands(before), &before["traced"]), ([500, 0, 0, 74, 0, 0], &true.into()));
    assert_eq!(before["gpu"][0]["estimated"], serde_json::json!(["context", "workspace"]));
    assert!(before["gpu"][0]["references"][0]["paths"][0].is_null());

    job.exec("runtime.cudaFree(old); allocate(20)");
    let after = &job.inspect()[0];
    assert_eq!(bands(after), [500, 0, 0, 30, 0, 0]);
    assert_eq!(after["gpu"][0]["peak"]["total"], 574 * MIB);
    assert_eq!(after["gpu"][0]["lines"][0]["bytes"], 20 * MIB);

    job.exec("C.CDLL('libcuda.so.1').cuLaunchKernel(C.c_uint64(700), *[0] * 9, C.c_long(11))");
    let grown = &job.inspect()[0];
    assert_eq!(bands(grown), [800, 0, 0, 30, 0, 0]);
    let findings = grown["findings"].as_array().unwrap();
    assert!(findings.iter().any(|it| it["kind"] == "stack-reservation" && it["bytes"] == 300 * MIB), "{findings:?}");

    job.exec("C.CDLL('libcuda.so.1').cuDevicePrimaryCtxRelease_v2(0)");
    assert!(job.inspect()[0]["gpu"].as_array().unwrap().iter().all(|gpu| gpu["total"] == 0));
}

#[test]
fn a_process_with_no_cuda_is_listed_and_its_later_memory_is_measured() {
    let mut job = Job::new("");
    let before = &job.inspect()[0];
    assert_eq!((&before["pid"], &before["gpu"]), (&job.running.pid().into(), &serde_json::json!([])));
    wait_for("the tracer's thread to end", || (job.threads() == 1).then_some(()));
    job.exec("start(); allocate(64)");
    let after = &job.inspect()[0];
    assert_eq!(bands(after), [500, 0, 0, 64, 0, 0]);
    assert!(!after["gpu"][0]["estimated"].as_array().unwrap().contains(&"context".into()));

    let sleeper = job.sandbox.sleeper();
    let report = job.sandbox.json(&["inspect", "--json", &sleeper.pid().to_string()]);
    assert_eq!(report["processes"][0]["pid"], sleeper.pid());
}

#[test]
fn a_job_whose_name_was_cut_inside_a_character_is_inspected() {
    let job = Job::new("start(); allocate(64); C.CDLL(None).prctl(15, 'обучение-модели'.encode())");
    assert_eq!(job.inspect()[0]["traced"], true);
}

#[test]
fn attaching_twice_and_again_after_a_detach_is_harmless() {
    let mut job = Job::new("start(); allocate(64)");
    for round in 0..3 {
        let file = format!("{round}.vrs");
        assert!(job.vramscope("attach", &["--no-tui", "--record", &file]).starts_with("Attached to"));
        assert!(job.vramscope("attach", &[]).contains("traced already"));
        job.exec("allocate(2); C.CDLL(None).vramscope_mark(b'more')");
        assert!(job.vramscope("detach", &[]).starts_with("Detached from"));
        assert_eq!((has_ring(job.running.pid()), job.pointers_to_tracer()), (false, 0));
        wait_for("the tracer's threads to end", || (job.threads() == 1).then_some(()));
        let report = job.sandbox.json(&["report", "--json", &file]);
        assert_eq!(bands(&report["marks"][0]["processes"][0]), [500, 0, 0, 66 + 2 * round, 0, 0]);
    }
    assert!(job.vramscope("detach", &[]).starts_with("No vramscope"));
    assert_eq!(job.running.output(), "");
}

#[test]
fn a_job_under_run_is_left_to_its_own_collector() {
    let sandbox = &Job::new("").sandbox;
    let script = r#""$0" attach $$ && ! "$0" detach $$ && "$0" inspect $$"#;
    let run = || sandbox.vramscope(&["run", "--no-tui", "--", "sh", "-c", script, BINARY]).output().unwrap();
    // On a crowded machine, a job may ask before its collector has heard that it started.
    for output in (0..4).flat_map(|_| at_once(6, |_| run())) {
        assert!(succeeded(&output).contains("traced already"), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains("traces it until it exits"), "{output:?}");
    }
}

fn at_once(count: usize, run: impl Fn(usize) -> Output + Sync) -> Vec<Output> {
    thread::scope(|scope| {
        let run = &run;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || run(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn of_attaches_at_once_only_the_one_that_records_succeeds() {
    let job = Job::new("start(); allocate(64)");
    let (pid, sandbox) = (job.pid(), &job.sandbox);
    let file = |index: usize| format!("{index}.vrs");
    let outputs = at_once(6, |index| sandbox.vramscope(&["attach", &pid, "--record", &file(index)]).output().unwrap());
    assert_eq!(outputs.iter().filter(|output| output.status.success()).count(), 1, "{outputs:#?}");
    for (index, output) in outputs.iter().enumerate() {
        assert_eq!(sandbox.path(&file(index)).exists(), output.status.success(), "{outputs:#?}");
    }
    job.vramscope("detach", &[]);
    assert_eq!(job.running.output(), "");
}

#[test]
fn the_recording_ends_after_its_duration_or_with_the_job() {
    let job = Job::new("start(); allocate(64)");
    let is_finished = |file: &std::path::Path| fs::File::open(file).unwrap().try_lock().ok();
    job.vramscope("attach", &["--record", "timed.vrs", "--duration", "500ms"]);
    job.wait_until_detached();
    wait_for("the timed recording", || is_finished(&job.sandbox.path("timed.vrs")));
    job.vramscope("attach", &["--record", "whole.vrs"]);
    let Job { running, sandbox } = job;
    running.output();
    wait_for("the whole recording", || is_finished(&sandbox.path("whole.vrs")));
    assert_eq!(sandbox.json(&["report", "--json", "whole.vrs"])["processes"][0]["gpu"][0]["peak"]["total"], 564 * MIB);
}

#[test]
fn ranks_come_along_whenever_they_start_but_not_our_own_processes() {
    let mut job = Job::new("import subprocess as sp; ranks = []");
    let rank = "ranks.append(sp.Popen(sys.orig_argv, stdin=sp.PIPE, stdout=sp.PIPE, text=True, bufsize=1)); \
        print('start(); allocate(8)', file=ranks[-1].stdin); [ranks[-1].stdout.readline() for _ in 'ab']";
    job.exec(rank);
    // `check_output` returns only once nothing holds the pipe.
    job.exec(&format!("sp.check_output(['{BINARY}', 'attach', str(os.getpid())], stderr=sp.STDOUT, timeout=60)"));
    assert!(has_ring(children(job.running.pid())[0]));
    job.exec(rank);
    let ranks = children(job.running.pid());
    wait_for("the later rank", || has_ring(ranks[1]).then_some(()));
    let totals = || job.inspect().iter().map(|it| it["gpu"][0]["total"].as_u64().unwrap_or(0) / MIB).sum::<u64>();
    wait_for("both ranks' memory", || (totals() == 2 * 508).then_some(()));
    assert_eq!(job.inspect().iter().filter(|it| it["traced"] == true).count(), 3);
    job.sandbox.stdout(&["detach", &ranks[1].to_string()]);
    assert!(!has_ring(job.running.pid()) && !has_ring(ranks[0]) && !has_ring(ranks[1]));
}

#[test]
fn a_killed_collector_leaves_the_job_running_and_open_to_another() {
    let mut job = Job::new("start(); allocate(64)");
    job.vramscope("attach", &["--record", "first.vrs"]);
    let recording = fs::canonicalize(job.sandbox.path("first.vrs")).unwrap();
    let writes = |pid: &u32| {
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        descriptors.filter_map(|it| fs::read_link(it.path()).ok()).any(|file| file == recording)
    };
    let pids = fs::read_dir("/proc").unwrap().filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
    signal({ pids }.find(writes).unwrap(), Signal::SIGKILL);
    job.exec("allocate(2)");
    assert_eq!(bands(&job.inspect()[0]), [500, 0, 0, 66, 0, 0]);
    assert_eq!(job.running.output(), "");
}

#[test]
fn imported_memory_is_not_counted_under_its_own_gpu_or_a_peers() {
    for ordinal in [0, 1] {
        let mut job = Job::new("start(); old = allocate(64); cuda = C.CDLL('libcuda.so.1'); imported = C.c_uint64()");
        job.exec(
            "Handle = type('Handle', (C.Structure,), {'_fields_': [('words', C.c_uint64 * 8)]}); handle = Handle()",
        );
        // The stand-in takes the size from the handle, and the handle's parent from its fourth word.
        job.exec(&format!("handle.words[0], handle.words[3] = 768 << 20, {ordinal}"));
        job.exec("cuda.cuIpcOpenMemHandle_v2(C.byref(imported), handle, 0)");
        for then in ["cuda.cuIpcCloseMemHandle(imported)", ""] {
            let report: Value = serde_json::from_str(&job.vramscope("inspect", &["--json"])).unwrap();
            let (process, gpus) = (&report["processes"][0], report["processes"][0]["gpu"].as_array().unwrap());
            assert_eq!((gpus.len(), bands(process)), (1, [500, 0, 0, 64, 0, 0]), "under cuda:{ordinal}, before {then}");
            assert_eq!((&gpus[0]["peak"]["total"], &report["notices"]), (&(564 * MIB).into(), &serde_json::json!([])));
            job.exec(then);
        }
    }
}

#[test]
fn a_gpu_has_the_jobs_own_number_beside_its_index() {
    let job = Job::new("start(); allocate(64)");
    let gpu = &job.inspect()[0]["gpu"][0];
    assert_eq!((&gpu["device"], &gpu["ordinal"]), (&1.into(), &0.into()));
    assert!(job.vramscope("inspect", &[]).contains("GPU 1 (cuda:0) 564 MiB"));
}

#[test]
fn refusals_say_why_and_change_nothing() {
    let job = Job::new("start(); allocate(64); os.environ['STANDIN_ODD_LAYOUT'] = '1'");
    let (status, said) = job.sandbox.failure(&["attach", &job.pid()]);
    assert!(status == 1 && said.contains("not known") && said.contains("vramscope run"), "{said}");
    assert_eq!((has_ring(job.running.pid()), job.pointers_to_tracer()), (false, 0));

    let sleeper = job.sandbox.sleeper();
    signal(sleeper.pid(), Signal::SIGSTOP);
    wait_for("it to stop", || proc_text(sleeper.pid(), "status").contains("stopped").then_some(()));
    let (_, said) = job.sandbox.failure(&["attach", &sleeper.pid().to_string(), "--record", "refused.vrs"]);
    assert!(said.contains("kill -CONT") && !job.sandbox.path("refused.vrs").exists(), "{said}");
}

#[test]
fn root_attaches_to_a_users_job_in_a_container() {
    let flags = ["--pid", "--fork", "--kill-child", "--mount-proc", "--net"];
    if !geteuid().is_root() || !Command::new("unshare").args(flags).arg("true").status().is_ok_and(|it| it.success()) {
        return skip_unsupported("it takes root to make namespaces and be two users");
    }
    let (job, public) = (Job::new(""), crate::Public::new());
    let mut contained = Command::new("unshare");
    contained.args(flags).args(["--setuid", &NOBODY.to_string(), "--setgid", &NOBODY.to_string()]);
    let running = crate::Running::start(contained.arg(public.path("job")).arg("doze"));
    let pid = children(running.pid())[0];
    let report = job.sandbox.json(&["inspect", "--json", &pid.to_string()]);
    assert_eq!((&report["processes"][0]["pid"], &report["processes"][0]["traced"]), (&pid.into(), &true.into()));
    job.sandbox.stdout(&["detach", &pid.to_string()]);
    assert!(!has_ring(pid));
    signal(pid, Signal::SIGUSR1);
    assert_eq!(running.output(), "done\n");
}

#[test]
fn root_attaches_to_a_users_job() {
    if !geteuid().is_root() {
        return skip_unsupported("it takes root to be two users");
    }
    let (job, public) = (Job::new(""), crate::Public::new());
    let running = crate::Running::start(Command::new(public.path("job")).arg("doze").uid(NOBODY).gid(NOBODY));
    let descriptors = || fs::read_dir(format!("/proc/{}/fd", running.pid())).unwrap().count();
    let before = descriptors();
    let report = job.sandbox.json(&["inspect", "--json", &running.pid().to_string()]);
    assert_eq!((&report["processes"][0]["traced"], descriptors()), (&true.into(), before));
    running.finish();
}

#[test]
fn memory_beyond_a_long_gap_in_the_drivers_handles_is_found() {
    let job = Job::new("start(); [runtime.cudaFree(allocate(2)) for _ in range(1500)]; allocate(64)");
    assert_eq!(bands(&job.inspect()[0]), [500, 0, 0, 64, 0, 0]);
}

#[test]
fn a_gap_in_the_handles_is_crossed_though_other_jobs_keep_the_driver_busy() {
    let mut job = Job::new("start(); [runtime.cudaFree(allocate(2)) for _ in range(1500)]; allocate(64)");
    job.exec("os.environ['STANDIN_BUSY_DRIVER'] = '1'");
    // On a loaded machine the listing takes longer than one `inspect` waits.
    let mut inspect = job.sandbox.vramscope(&["inspect", &job.pid()]);
    crate::support::wait_for("the listing", || inspect.output().unwrap().status.success().then_some(()));
    assert_eq!(bands(&job.inspect()[0]), [500, 0, 0, 64, 0, 0]);
}

/// The agent starts in any Python that has a module of this name.
const WITH_AGENT: &str = "start(); allocate(2); sys.modules['IPython'] = type(sys)('IPython'); import asyncio, time";

#[test]
fn a_job_is_inspected_while_it_waits_in_join_or_asyncio() {
    for waits in ["thread.start(); thread.join()", "asyncio.run(asyncio.to_thread(sys.stdin.readline))"] {
        let mut job = Job::new(WITH_AGENT);
        job.exec("thread = threading.Thread(target=sys.stdin.readline)");
        job.exec(&format!("print('ready', flush=True); {waits}"));
        for _ in 0..5 {
            assert!(job.inspect()[0]["gpu"][0]["references"].is_array());
            job.vramscope("detach", &[]);
        }
        assert_eq!(job.running.output(), "ready\n");
    }
}

#[test]
fn a_job_that_exits_at_any_point_of_an_inspect_ends_as_it_would_have() {
    for delay in (0..200).step_by(10) {
        let mut job = Job::new(WITH_AGENT);
        job.exec("os.dup2(1, 2)");
        let mut inspect = job.sandbox.vramscope(&["inspect", &job.pid()]);
        let mut inspect = inspect.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        std::thread::sleep(std::time::Duration::from_millis(delay));
        assert_eq!(job.running.output(), "");
        assert!(matches!(inspect.wait().unwrap().code(), Some(0 | 1)));
    }
}

#[test]
fn on_gb10_older_memory_is_found_in_the_hosts_and_is_not_parked() {
    let job = Job::new("os.environ['STANDIN_GB10'] = '1'; start(); old = allocate(64)");
    let gb10 = crate::support::Gpu { memory_error: crate::support::status::NOT_SUPPORTED, ..Default::default() };
    (0..2).for_each(|index| job.sandbox.set_gpu(index, &gb10));
    let process = &job.inspect()[0];
    assert_eq!(bands(process), [500, 0, 0, 64, 0, 0]);
    assert!(!process["findings"].to_string().contains("vramscope park"));
}
