//! Two servers scraped by a real Prometheus, with the manual's own configuration and queries.

use std::{
    fmt::Write as _,
    fs::{self, File},
    net::{TcpListener, TcpStream},
    os::unix::process::CommandExt,
    process::Stdio,
};

use serde_json::Value;

use crate::{
    server::{Server, ask},
    story::HOSTILE,
    support::{GIB, Gpu, Job, Sandbox, succeeded, wait_for},
};

const MANUAL: &str = include_str!("../../assets/manual/fleets.md");

fn blocks(language: &str) -> Vec<&'static str> {
    MANUAL.split("```").filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

/// A machine with one job, which has a hostile name.
fn machine(rank: u64, busy: u32) -> (Server, Job, Sandbox) {
    let sandbox = Sandbox::with_gpus(&[Gpu { busy, reserved: 0, ..Gpu::default() }]);
    let mut sleep = sandbox.command("sleep");
    let job = Job::start(
        sleep.arg0(HOSTILE.replace('/', "")).arg("600").env("SLURM_JOB_ID", "77").env("RANK", rank.to_string()),
    );
    sandbox.hold(0, job.pid(), (rank + 1) * 20 * GIB);
    let server = Server::start(&sandbox, &[]);
    server.scrape_until("vramscope_process_gpu_memory_bytes");
    server.scrape_until("vramscope_gpu_busy_ratio");
    (server, job, sandbox)
}

/// The values that a query gives, in order, less any zeros.
fn query(address: &str, query: &str) -> Option<Vec<f64>> {
    TcpStream::connect(address).ok()?;
    let encoded = query.bytes().fold(String::new(), |mut text, byte| (write!(text, "%{byte:02x}"), text).1);
    let response = ask(address, format!("GET /api/v1/query?query={encoded} HTTP/1.0\r\n\r\n").as_bytes());
    let answer: Value = serde_json::from_str(response.split_once("\r\n\r\n")?.1).ok()?;
    let results = answer["data"]["result"].as_array()?.iter();
    let mut values: Vec<f64> = results.map(|series| series["value"][1].as_str().unwrap().parse().unwrap()).collect();
    values.retain(|&value| value > 0.0);
    values.sort_by(f64::total_cmp);
    Some(values)
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_metrics_and_the_manual_names_them_all() {
    let (server, _job, sandbox) = machine(0, 50);
    let metrics = server.scrape_until("vramscope_process_host_memory_bytes");
    fs::write(sandbox.path("metrics"), &metrics).unwrap();
    let mut promtool = sandbox.command("promtool");
    promtool.args(["check", "metrics"]).stdin(File::open(sandbox.path("metrics")).unwrap());
    succeeded(&promtool.output().expect("this test needs promtool"));
    for name in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(MANUAL.contains(&format!("`{name}`")) || name.starts_with("vramscope_process_host_memory_"), "{name}");
    }
}

#[test]
#[ignore = "needs Prometheus"]
fn the_manuals_queries_answer_for_two_machines() {
    let (machines, sandbox) = ([machine(0, 90), machine(1, 0)], Sandbox::new());
    let config =
        blocks("yaml")[0].replace("gpu-01:9835", &machines[0].0.address).replace("gpu-02:9835", &machines[1].0.address);
    fs::write(sandbox.path("prometheus.yml"), config).unwrap();
    succeeded(
        &sandbox
            .command("promtool")
            .args(["check", "config", "prometheus.yml"])
            .output()
            .expect("this test needs promtool"),
    );

    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let mut prometheus = sandbox.command("prometheus");
    prometheus.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address", &address]);
    let _prometheus = Job::start(prometheus.stderr(Stdio::null()));
    wait_for("both machines to be scraped", || query(&address, "up").filter(|up| *up == [1.0, 1.0]));

    let gib = GIB as f64;
    let expected = [vec![0.25, 0.5], vec![60.0 * gib], vec![60.0 * gib], vec![40.0 * gib], vec![40.0 * gib], vec![]];
    let answers: Vec<_> = blocks("promql").iter().map(|text| query(&address, text).unwrap()).collect();
    assert_eq!(answers, expected);
}
