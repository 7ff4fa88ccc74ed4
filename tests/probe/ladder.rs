use std::{
    fs,
    io::{BufRead, BufReader, Read},
    process::Stdio,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;

use crate::{
    Machine, assert_says, json,
    support::{GIB, Gpu, Job, MIB, succeeded, wait_for},
};

fn library<'a>(probe: &'a Value, name: &str) -> &'a Value {
    probe["libraries"].as_array().unwrap().iter().find(|step| step["name"] == name).unwrap()
}

fn mib(figure: &Value) -> u64 {
    figure.as_u64().unwrap() / MIB
}

/// Starts a probe that hangs in cuDNN, and gives it with the PID of the child that hangs.
fn hanging(machine: &Machine, args: &[&str]) -> (Job, u32) {
    let mut command = machine.probe(&["--rounds", "1", "--step-limit", "5m"]);
    let probe = Job::start(command.args(args).env("STANDIN_HANG", "cudnnCreate").stdout(Stdio::piped()));
    let note = machine.sandbox.path("standin/hanging");
    (probe, wait_for("the child to hang", || fs::read_to_string(&note).ok()?.parse().ok()))
}

fn wait_until_dead(pid: u32) {
    let lives = || fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|words| !words.is_empty());
    wait_for("the child to end", || (!lives()).then_some(()));
}

#[test]
fn each_library_is_measured_part_by_part() {
    let probe = json(&mut Machine::with_libraries(Gpu::default()).quick_probe());
    let names = ["cuBLAS", "cuBLASLt", "cuDNN", "cuFFT", "cuSOLVER", "cuSPARSE", "cuRAND", "NCCL"];
    let handles = [60, 4, 8, 12, 90, 16, 20, 300];
    for (name, handle) in names.into_iter().zip(handles) {
        let step = library(&probe, name);
        let [load, first, further] = ["load", "first_handle", "further_handle"].map(|part| mib(&step[part]["gpu"]));
        assert_eq!([load, first, further], [2, handle + 10, handle], "{step}");
        assert_eq!([mib(&step["gpu"]), mib(&step["returned"])], [handle + 12, handle], "{step}");
        assert!((23..30).contains(&mib(&step["host"])), "{step}");
    }
    assert_eq!([mib(&probe["second_context"]["gpu"]), mib(&probe["second_context"]["returned"])], [400, 400]);
    let all = handles.iter().sum::<u64>() + 8 * 12;
    assert_eq!([mib(&probe["lazy"]["gpu"]), mib(&probe["eager"]["gpu"])], [400 + all, 900 + all]);
    assert_eq!(probe["fit"]["lazy"], (80 * 1024 - 512) / (400 + all));
}

#[test]
fn the_table_fits_80_columns_and_a_failure_is_one_harmless_row() {
    let machine = Machine::with_libraries(Gpu::default());
    let mut command = machine.probe(&["--rounds", "1"]);
    let text = succeeded(&command.env("STANDIN_CRASH", "cudnnCreate").output().unwrap());
    assert_says(&text, r"crashed with SIGABRT: cannot load a \u{1b}[31msublibrary");
    assert_says(&text, "CUDA_MODULE_LOADING=EAGER adds 500 MiB on the GPU");
    assert_says(&text, "holds 203 processes with a context, or 82 with these libraries too");
    let row: Vec<_> = text.lines().find(|line| line.starts_with("cuBLAS ")).unwrap().split_whitespace().collect();
    assert_eq!([1, 3, 5, 7, 9].map(|column| row[column]), ["72", "2", "70", "60", "60"]);
    assert!(text.lines().all(|line| line.len() <= 80 || line.contains("/lib/")), "{text}");
    assert!(!text.contains("chatter"));
}

#[test]
fn a_library_that_hangs_refuses_or_does_not_load_costs_only_its_row() {
    let machine = Machine::with_libraries(Gpu::default());
    fs::write(machine.sandbox.path("lib/libcurand.so.10"), "not a library").unwrap();
    let mut command = machine.quick_probe();
    command.args(["--step-limit", "3s"]).env("STANDIN_HANG", "cudnnCreate").env("STANDIN_REFUSE", "cufftPlan1d");
    let probe = json(&mut command);
    for (name, why) in
        [("cuDNN", "no answer in 3.0 s"), ("cuFFT", "cufftPlan1d gave status 3"), ("cuRAND", "too short")]
    {
        let step = library(&probe, name);
        assert!(step["status"] == "failed" && step["gpu"].is_null(), "{step}");
        assert_says(step["note"].as_str().unwrap(), why);
    }
    assert_eq!(mib(&library(&probe, "NCCL")["gpu"]), 312);
}

#[test]
fn libraries_are_found_where_users_have_them_and_a_missing_one_is_a_row() {
    let machine = Machine::new(&[Gpu::default()]);
    let places = [
        ("cuBLAS", "given dir/libcublas.so.12"),
        ("cuBLASLt", "venv/lib/python3.12/site-packages/nvidia/cu13/lib/libcublasLt.so.13"),
        ("cuDNN", "venv/lib/python3.12/site-packages/nvidia/cudnn/lib/libcudnn.so.9"),
        ("cuFFT", "conda/lib/libcufft.so.11"),
        ("cuSOLVER", "lib/libcusolver.so.11"),
        ("cuSPARSE", "home/.local/lib/python3.10/site-packages/torch/lib/libcusparse-0123abcd.so.11"),
        ("cuRAND", "toolkit/lib64/libcurand.so.10"),
    ];
    for path in places.map(|(_, path)| path).into_iter().chain(["lib/libcublas.so.13", "toolkit/lib64/libcudnn.so.9"]) {
        machine.add_library(path);
    }
    let mut command = machine.quick_probe();
    let folders = [("VIRTUAL_ENV", "venv"), ("CONDA_PREFIX", "conda"), ("CUDA_HOME", "toolkit")];
    command.args(["--lib-dir", "given dir"]).envs(folders.map(|(name, folder)| (name, machine.sandbox.path(folder))));
    let probe = json(&mut command);
    for (name, path) in places {
        let step = library(&probe, name);
        assert!(step["status"] == "measured" && step["file"].as_str().unwrap().ends_with(path), "{step}");
    }
    let nccl = library(&probe, "NCCL");
    // The machine that runs this may have a real one.
    if nccl["file"].is_null() {
        assert!(nccl["status"] == "missing" && nccl["gpu"].is_null(), "{nccl}");
        assert_says(nccl["note"].as_str().unwrap(), "--lib-dir");
    }
}

#[test]
fn rows_show_as_they_finish_and_ctrl_c_keeps_them() {
    let machine = Machine::with_libraries(Gpu::default());
    let (mut probe, child) = hanging(&machine, &[]);
    let mut out = BufReader::new(probe.0.stdout.take().unwrap());
    assert!(out.by_ref().lines().any(|line| line.unwrap().starts_with("cuBLASLt")));
    kill(Pid::from_raw(probe.pid() as i32), Signal::SIGINT).unwrap();
    let rest = std::io::read_to_string(out).unwrap();
    assert_says(&rest, "Cancelled before the end");
    assert!(!rest.contains("NCCL"), "{rest}");
    assert_eq!(probe.0.wait().unwrap().code(), Some(130));
    wait_until_dead(child);
}

#[test]
fn a_killed_probe_leaves_no_child_on_the_gpu() {
    let machine = Machine::with_libraries(Gpu::default());
    let (probe, child) = hanging(&machine, &[]);
    drop(probe);
    wait_until_dead(child);
}

#[test]
fn a_step_gives_way_when_a_job_grows_and_the_rest_are_skipped() {
    let machine = Machine::with_libraries(Gpu::default());
    let job = machine.sandbox.sleeper();
    machine.sandbox.hold(0, job.pid(), 10 * GIB);
    let (mut probe, _) = hanging(&machine, &["--json", "--force"]);
    machine.sandbox.hold(0, job.pid(), 77 * GIB);
    let probe: Value = serde_json::from_reader(probe.0.stdout.take().unwrap()).unwrap();
    assert_eq!(library(&probe, "cuBLAS")["status"], "measured");
    assert_says(library(&probe, "cuDNN")["note"].as_str().unwrap(), "stopped, to leave memory for running jobs");
    for step in [library(&probe, "NCCL"), &probe["second_context"], &probe["eager"]] {
        assert!(step["status"] == "skipped" && step["gpu"].is_null(), "{step}");
    }
}

#[test]
fn a_closed_pipe_ends_the_probe_quietly() {
    let machine = Machine::with_libraries(Gpu::default());
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = machine.probe(&["--rounds", "1"]).stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), output.stderr.as_slice()), (Some(0), &b""[..]));
}
