//! GB10, whose GPU has no memory but the host's.

use super::*;

fn gb10() -> Rig {
    let rig = Rig::new();
    let gpu = Gpu { name: "NVIDIA GB10".into(), memory_error: support::status::NOT_SUPPORTED, ..Gpu::default() };
    rig.sandbox.set_gpu(0, &gpu);
    rig
}

fn run(rig: &Rig, flags: &[&str], source: &str) -> std::process::Output {
    rig.run(flags).args([python(), rig.script(source)]).env("STANDIN_GB10", "1").output().unwrap()
}

#[test]
fn a_traced_job_has_its_bands_and_the_gpu_has_the_hosts_total() {
    let rig = gb10();
    support::succeeded(&run(&rig, &[], "context(); kept = alloc(64 * MiB); mark('held')"));
    let report = rig.report();
    assert_eq!(bands(&at(&report, "held")["gpu"][0]), [500, 0, 0, 64, 0, 0]);
    assert_eq!(report["notices"], serde_json::json!([]));
    let ram = procfs::Current::current().map(|it: procfs::Meminfo| it.mem_total).unwrap();
    assert_eq!(report["devices"][0]["total"], ram);
}

#[test]
fn gpu_memory_that_the_job_has_mapped_is_not_in_its_host_sum_or_budget() {
    // A file with the driver's name, in a /dev of the job's own.
    let source = "
        import mmap
        context(); kept = alloc(256 * MiB)
        file = open('/dev/nvidiactl', 'w+b'); file.truncate(256 << 20)
        pages = mmap.mmap(file.fileno(), 256 << 20)
        for at in range(0, len(pages), 4096): pages[at] = 1
        mark('mapped'); time.sleep(1); os._exit(0)";
    for (rig, status) in [(gb10(), 0), (Rig::new(), 3)] {
        let own_devices = ["unshare", "--mount", "sh", "-c", "mount -t tmpfs none /dev && exec \"$@\"", "sh"];
        let mut command = rig.run(&["--budget", "host=200MiB"]);
        command
            .args(own_devices)
            .args([python(), rig.script(source)])
            .envs((status == 0).then_some(("STANDIN_GB10", "1")));
        let output = command.output().unwrap();
        if stderr(&output).contains("unshare") && output.status.code() == Some(1) {
            return support::skip_unsupported("no mount namespace can be made here");
        }
        assert_eq!(output.status.code(), Some(status), "{}", stderr(&output));
        let report = rig.report();
        let host = &at(&report, "mapped")["host"];
        assert!(mib(&host["total"]) > 256 && (mib(&host["pss"]) < 100) == (status == 0), "{host}");
    }
}
