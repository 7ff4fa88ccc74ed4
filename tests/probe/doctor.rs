use std::fs;

use serde_json::Value;

use crate::{
    Machine, assert_says, json,
    support::{BINARY, DRIVER_VERSION, GIB, Gpu, NOT_AVAILABLE, Sandbox, status},
};

/// The worst check of that name. On the way, holds every line to the rule that a fault says what is lost and the fix.
fn check(sandbox: &Sandbox, name: &str) -> Value {
    let output = sandbox.vramscope(&["doctor", "--json"]).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let checks = report["checks"].as_array().unwrap();
    let is_fault = |check: &Value| check["level"] == "warn" || check["level"] == "fail";
    assert!(checks.iter().all(|it| is_fault(it) == (it["lost"].is_string() && it["fix"].is_string())), "{report}");
    assert_eq!(output.status.success(), checks.iter().all(|check| check["level"] != "fail"), "{report}");
    checks.iter().filter(|check| check["name"] == name).max_by_key(|check| is_fault(check)).unwrap().clone()
}

#[test]
fn a_healthy_machine_passes_once_it_is_probed() {
    let machine = Machine::new(&[Gpu::default()]);
    let job = machine.sandbox.sleeper();
    machine.sandbox.hold(0, job.pid(), GIB);
    assert_says(check(&machine.sandbox, "baseline")["fix"].as_str().unwrap(), "vramscope probe");
    json(machine.quick_probe().arg("--context-only"));
    let text = machine.sandbox.stdout(&["doctor"]);
    for name in ["driver", "GPU", "per-process", "CUDA", "baseline", "tracer", "state folder"] {
        assert_says(&text, &format!("ok {name} "));
    }
    assert_says(&text, "warn terminal standard output is not one lost: the live screen");
}

#[test]
fn the_toolkits_stub_in_the_drivers_place_is_named() {
    let machine = Machine::new(&[Gpu::default()]);
    fs::rename(machine.sandbox.path("lib/libcuda.so"), machine.sandbox.path("lib/libcuda.so.1")).unwrap();
    let cuda = check(&machine.sandbox, "CUDA");
    assert_eq!(cuda["level"], "warn");
    for said in [cuda.to_string(), crate::refusal(&mut machine.quick_probe())] {
        assert_says(&said, "the toolkit's stub; take its `stubs` folder out of LD_LIBRARY_PATH");
    }
}

#[test]
fn each_way_that_a_driver_fails_has_its_own_fix() {
    assert_says(check(&Sandbox::new(), "driver")["fix"].as_str().unwrap(), "install the NVIDIA driver");
    let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
    let faults = [
        (status::VERSION_MISMATCH, "reboot"),
        (status::DRIVER_NOT_LOADED, "modprobe"),
        (status::NO_PERMISSION, "group"),
    ];
    for (error, fix) in faults {
        sandbox.set_driver(DRIVER_VERSION, error);
        let driver = check(&sandbox, "driver");
        assert_eq!(driver["level"], "fail");
        assert_says(driver["fix"].as_str().unwrap(), fix);
    }
}

#[test]
fn a_lost_gpu_missing_figures_and_foreign_pids_are_each_a_warning() {
    let lost = Gpu { error: status::GPU_IS_LOST, ..Gpu::default() };
    let sandbox = Sandbox::with_gpus(&[lost, Gpu::default().holding(0x7fff_fff0, NOT_AVAILABLE)]);
    for (name, found) in [("GPU", "GPU 0"), ("per-process", "not their memory"), ("PID namespace", "not in /proc")] {
        let check = check(&sandbox, name);
        assert_eq!(check["level"], "warn");
        assert_says(check["found"].as_str().unwrap(), found);
    }
}

#[test]
fn an_idle_gpu_is_not_taken_for_proof_of_per_process_figures() {
    assert_eq!(check(&Sandbox::with_gpus(&[Gpu::default()]), "per-process")["level"], "skip");
}

#[test]
fn an_unusable_state_folder_names_where_runs_go() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("state/vramscope"), "").unwrap();
    assert_says(check(&sandbox, "state folder")["found"].as_str().unwrap(), "so runs go to");
}

#[test]
fn a_tracer_that_cannot_be_written_out_is_a_failure() {
    let output =
        Sandbox::new().command("sh").args(["-c", "ulimit -f 64; exec \"$0\" doctor", BINARY]).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    for words in ["FAIL tracer", "`ulimit -f`", "lost: tracing with `vramscope run`"] {
        assert_says(&text, words);
    }
}
