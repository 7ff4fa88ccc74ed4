use std::{fs, process::Stdio};

use crate::{
    Machine, assert_says, json, refusal,
    support::{GIB, Gpu, Job, MIB, Sandbox, status, succeeded},
};

const ONLY: [&str; 4] = ["--context-only", "--json", "--rounds", "1"];

#[test]
fn a_context_is_measured_and_given_back() {
    let machine = Machine::new(&[Gpu { unlisted: 10 * GIB, ..Gpu::default() }]);
    let probe = json(&mut machine.probe(&["--context-only", "--json"]));
    let context = &probe["context"];
    assert_eq!((&context["gpu"], &context["spread"]["gpu"]), (&(400 * MIB).into(), &0.into()));
    assert_eq!(context["rounds"].as_array().unwrap().len(), 5);
    assert_eq!(probe["after_destroy"]["gpu"], 0);
    // The stand-in takes 16 MiB to start, which stays, and 48 for a context.
    assert!((63..72).contains(&(context["host"].as_u64().unwrap() / MIB)), "{context}");
    assert!((15..24).contains(&(probe["after_destroy"]["host"].as_u64().unwrap() / MIB)), "{probe}");
    assert_eq!(probe["fit"]["context"], (70 * 1024 - 512) / 400);
    assert_eq!(probe["libraries"], serde_json::json!([]));
}

#[test]
fn the_device_is_matched_by_uuid() {
    let machine = Machine::new(&[Gpu::default(), Gpu::default()]);
    let probe = json(machine.probe(&ONLY).args(["-o", "1"]));
    assert_eq!((&probe["device"]["index"], &probe["context"]["gpu"]), (&1.into(), &(400 * MIB).into()));
}

#[test]
fn visible_devices_choose_the_default_and_are_named_when_they_hide_the_gpu() {
    let mut machine = Machine::new(&[Gpu::default(), Gpu::default()]);
    machine.devices = format!("1={}", Gpu::uuid(1));
    assert_eq!(json(machine.probe(&ONLY).env("CUDA_VISIBLE_DEVICES", "1"))["device"]["index"], 1);
    let said = refusal(machine.probe(&["-o", "0"]).env("CUDA_VISIBLE_DEVICES", "1"));
    assert_says(&said, "CUDA_VISIBLE_DEVICES=1 hides that GPU");
}

#[test]
fn the_result_becomes_the_context_band_of_watched_processes() {
    let machine = Machine::new(&[Gpu::default()]);
    let job = machine.sandbox.sleeper();
    machine.sandbox.hold(0, job.pid(), GIB);
    let context = || machine.sandbox.json(&["--once", "--json"])["processes"][0]["gpu"][0]["bands"]["context"].clone();
    assert_eq!(context(), 0);
    assert_eq!(json(machine.probe(&ONLY).env("CUDA_MODULE_LOADING", "EAGER"))["stored"], false);
    assert_eq!(context(), 0);
    assert_eq!(json(&mut machine.probe(&ONLY))["stored"], true);
    assert_eq!(context(), 400 * MIB);
}

#[test]
fn a_watcher_sees_the_probe_rise_and_fall() {
    let machine = Machine::new(&[Gpu::default()]);
    let probe = Job::start(machine.probe(&["--context-only", "--rounds", "100"]).stdout(Stdio::null()));
    machine.sandbox.stdout(&["record", "-p", &probe.pid().to_string(), "--duration", "2s", "seen.vrs"]);
    let report = machine.sandbox.json(&["report", "seen.vrs", "--json"]);
    assert_eq!(report["processes"][0]["gpu"][0]["peak"]["total"], 400 * MIB);
}

#[test]
fn an_unwritable_cache_costs_only_the_baseline() {
    let machine = Machine::new(&[Gpu::default()]);
    fs::write(machine.sandbox.path("cache/vramscope"), "").unwrap();
    let text = succeeded(&machine.probe(&["--context-only", "--rounds", "1"]).output().unwrap());
    assert_says(&text, "A context costs 400 MiB on the GPU");
    assert_says(&text, "Not kept as the baseline: cannot write in");
}

#[test]
fn each_concern_refuses_offers_an_idle_twin_and_yields_to_force() {
    let busy = [
        (Gpu { unlisted: 79 * GIB, ..Gpu::default() }, "only 512 MiB is free"),
        (Gpu { compute_mode: 3, ..Gpu::default() }, "exclusive mode"),
        (Gpu::default().holding(0x7fff_fff0, GIB), "cannot be seen from here"),
    ];
    for (gpu, reason) in busy {
        let other_model = Gpu { name: "Other".into(), ..Gpu::default() };
        let machine = Machine::new(&[gpu, other_model, Gpu { unlisted: 8 * GIB, ..Gpu::default() }, Gpu::default()]);
        let said = refusal(&mut machine.probe(&ONLY));
        for words in [reason, "use -o 3", "--force"] {
            assert_says(&said, words);
        }
        assert_eq!(json(machine.probe(&ONLY).arg("--force"))["context"]["gpu"], 400 * MIB);
    }
}

#[test]
fn another_users_job_is_a_concern() {
    use std::os::unix::{fs::MetadataExt, process::CommandExt};
    let machine = Machine::new(&[Gpu::default()]);
    let uid = |path| fs::metadata(path).unwrap().uid();
    let nobodys =
        (uid("/proc/self") == 0).then(|| Job::start(std::process::Command::new("sleep").arg("600").uid(65534)));
    if nobodys.is_none() && uid("/proc/1") == uid("/proc/self") {
        return crate::support::skip_unsupported("every process here is this user's");
    }
    machine.sandbox.hold(0, nobodys.as_ref().map_or(1, Job::pid), GIB);
    assert_says(&refusal(&mut machine.probe(&ONLY)), "another user's job is on it");
}

#[test]
fn with_no_process_list_the_figure_is_an_estimate_and_with_no_total_it_is_absent() {
    let unlisted = Gpu { list_error: status::NOT_SUPPORTED, ..Gpu::default() };
    let machine = Machine::new(std::slice::from_ref(&unlisted));
    let context = &json(&mut machine.probe(&ONLY))["context"];
    assert_eq!((&context["gpu"], &context["estimated"]), (&(400 * MIB).into(), &true.into()));

    machine.sandbox.set_gpu(0, &Gpu { memory_error: status::NOT_SUPPORTED, ..unlisted });
    let probe = json(&mut machine.probe(&ONLY));
    assert!(probe["context"]["gpu"].is_null() && probe["fit"]["context"].is_null(), "{probe}");
    assert_eq!(probe["stored"], false);
}

#[test]
fn old_and_odd_drivers_give_the_same_figure() {
    for (version, flags) in [("470.82.01", &["-DLEGACY"][..]), ("535.54.03", &[])] {
        let machine = Machine::new(&[Gpu::default().holding(std::process::id(), GIB)]);
        machine.sandbox.install("nvml.c", "libnvidia-ml.so.1", flags);
        machine.sandbox.set_driver(version, 0);
        let context = &json(&mut machine.probe(&ONLY))["context"];
        assert_eq!((&context["gpu"], &context["estimated"]), (&(400 * MIB).into(), &false.into()), "{version}");
    }
}

#[test]
fn whatever_stops_the_probe_is_named() {
    assert_says(&refusal(&mut Sandbox::new().vramscope(&["probe"])), "no NVIDIA driver");
    let machine = Machine::new(&[Gpu::default()]);
    assert_says(&refusal(&mut machine.probe(&["-o", "4"])), "there is no GPU 4");
    assert_says(&refusal(&mut machine.probe(&["--lib-dir", "nowhere"])), "nowhere is not a folder");
    assert_says(&refusal(&mut machine.probe(&["-p", "2147483632"])), "PID 2147483632");
    assert_says(&refusal(&mut machine.probe(&["--child", "x"])), "for the probe's own children");
    assert_says(&refusal(machine.probe(&[]).env("STANDIN_CUDA_FULL", "1")), "CUDA_ERROR_OUT_OF_MEMORY");
    assert_says(&refusal(machine.probe(&[]).env("STANDIN_CUDA_DEVICES", "")), "CUDA_ERROR_NO_DEVICE");
    machine.sandbox.install("cuda_driver.c", "libcuda.so.1", &["-DWITHOUT_UUID"]);
    assert_says(&refusal(&mut machine.probe(&[])), "has no cuDeviceGetUuid");
}
