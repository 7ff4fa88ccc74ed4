//! `vramscope serve` against the stand-in driver.

use std::{io::Write, net::TcpStream};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{
    server::{Server, ask, sum},
    story::assert_says,
    support::{GIB, Gpu, Job, NOT_AVAILABLE, Sandbox, status, wait_for},
};

const BANDS: &str = "process_gpu_memory_bytes";
const RECENT: &str = "process_gpu_memory_recent_peak_bytes";

fn settle(server: &Server, name: &str, value: Option<u64>) -> String {
    wait_for(name, || Some(server.scrape()).filter(|metrics| sum(metrics, name, &[]) == value))
}

#[test]
fn devices_and_bands_are_served_on_loopback_with_their_labels_and_no_arguments() {
    let sandbox = Sandbox::with_gpus(&[Gpu { busy: 87, ..Gpu::default() }]);
    let job = Job::start(sandbox.command("sleep").arg("600.4242").envs([("SLURM_JOB_ID", "77"), ("RANK", "3")]));
    sandbox.hold(0, job.pid(), 2 * GIB);
    let server = Server::start(&sandbox, &[]);
    let metrics = settle(&server, BANDS, Some(2 * GIB));
    assert!(
        server.address.starts_with("127.0.0.1:") && sandbox.stdout(&["serve", "--help"]).contains("127.0.0.1:9835")
    );

    let (pid, uuid) = (format!("pid=\"{}\"", job.pid()), format!("gpu_uuid=\"{}\"", Gpu::uuid(0)));
    assert_eq!(sum(&metrics, BANDS, &[&pid, &uuid, "user=\"", "slurm_job=\"77\"", "rank=\"3\""]), Some(2 * GIB));
    assert_eq!(sum(&metrics, "gpu_memory_capacity_bytes", &[&uuid]), Some(80 * GIB));
    assert_eq!(sum(&metrics, "process_info", &["program=\"sleep\""]), Some(1));
    assert!(!metrics.contains("600.4242"));
    server.scrape_until("} 0.87\n");
}

#[test]
fn a_spike_between_two_scrapes_is_in_the_second_however_short_the_window() {
    let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
    let job = sandbox.sleeper();
    sandbox.hold(0, job.pid(), GIB);
    let server = Server::start(&sandbox, &["--window", "1ms"]);
    settle(&server, BANDS, Some(GIB));
    for bytes in [5 * GIB, GIB] {
        sandbox.hold(0, job.pid(), bytes);
        // A scrape would reset the peak, so this waits on the stand-in, which logs each list of processes as `l`.
        sandbox.script("calls", "");
        let lists = || std::fs::read_to_string(sandbox.path("standin/calls")).unwrap().matches('l').count();
        wait_for("the server to list the processes", || (lists() >= 3).then_some(()));
    }
    // The spike is recorded. This time only makes it much older than the window.
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert_eq!(sum(&server.scrape(), RECENT, &[]), Some(5 * GIB));
    let later = settle(&server, RECENT, Some(GIB));
    assert_eq!(sum(&later, "process_gpu_memory_peak_bytes", &[]), Some(5 * GIB));
}

#[test]
fn a_dead_process_keeps_its_peak_for_the_window_and_then_expires() {
    let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
    let job = sandbox.sleeper();
    let pid = format!("pid=\"{}\"", job.pid());
    sandbox.hold(0, job.pid(), GIB);
    let [patient, hasty] = ["1h", "1ms"].map(|window| Server::start(&sandbox, &["--window", window]));
    settle(&patient, BANDS, Some(GIB));
    settle(&hasty, BANDS, Some(GIB));
    drop(job);
    assert_eq!(sum(&settle(&patient, BANDS, None), RECENT, &[]), Some(GIB));
    wait_for("its series to expire", || (!hasty.scrape().contains(&pid)).then_some(()));
}

#[test]
fn a_figure_that_the_driver_does_not_give_has_no_series() {
    let sandbox = Sandbox::with_gpus(&[Gpu::default(), Gpu { error: status::GPU_IS_LOST, ..Gpu::default() }]);
    let job = sandbox.sleeper();
    sandbox.set_gpu(0, &Gpu::default().holding(job.pid(), NOT_AVAILABLE));
    let server = Server::start(&sandbox, &[]);
    server.scrape_until("gpu_up{gpu=\"1\"");
    let metrics = server.scrape_until("process_host_memory_bytes");
    assert_eq!((sum(&metrics, BANDS, &[]), sum(&metrics, "gpu_up", &["gpu=\"1\""])), (None, Some(0)));
    assert_eq!(sum(&metrics, "gpu_memory_used_bytes", &["gpu=\"1\""]), None);
}

#[test]
fn idle_slow_and_rude_clients_do_not_stall_a_scrape() {
    let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
    let server = Server::start(&sandbox, &[]);
    let connect = |index: usize| {
        let mut stream = TcpStream::connect(&server.address).unwrap();
        let _ = stream.write_all([&b""[..], b"GET /met", b"GET /metrics HTTP/1.1\r\n\r\n"][index % 3]);
        stream
    };
    let _held: Vec<_> = (0..200).map(connect).collect();
    for (request, status) in [
        (&b"\x16\x03\x01\0"[..], 400),
        (b"POST /metrics HTTP/1.1\r\n\r\n", 405),
        (b"GET /other HTTP/1.0\r\n\r\n", 404),
        (b"HEAD /metrics?x=1 HTTP/1.1\r\n\r\n", 200),
        (&[b"GET /", &b"a".repeat(20_000)[..]].concat(), 431),
    ] {
        assert!(ask(&server.address, request).starts_with(&format!("HTTP/1.1 {status} ")), "{status}");
    }
    server.scrape_until("vramscope_gpu_up");
}

#[test]
fn a_port_in_use_is_explained_and_sigterm_ends_it_well() {
    let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
    let mut server = Server::start(&sandbox, &[]);
    assert_says(&sandbox.failure(&["serve", "--listen", &server.address]).1, &["Address already in use", "--listen"]);
    kill(Pid::from_raw(server.job.pid() as i32), Signal::SIGTERM).unwrap();
    assert!(server.job.0.wait().unwrap().success());
}

#[test]
fn a_process_in_a_pod_has_the_pod_and_its_namespace() {
    let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
    let pod = [("KUBERNETES_SERVICE_HOST", "x"), ("HOSTNAME", "train-0"), ("POD_NAMESPACE", "vision")];
    let job = Job::start(sandbox.command("sleep").arg("600").envs(pod));
    sandbox.hold(0, job.pid(), GIB);
    let metrics = settle(&Server::start(&sandbox, &[]), BANDS, Some(GIB));
    assert_eq!(sum(&metrics, BANDS, &["pod=\"train-0\"", "namespace=\"vision\""]), Some(GIB));
}
