//! Files from other versions, and files that were cut short or made to mislead.

use std::{fs, process::Stdio};

use serde_json::{Value, json};

use crate::{
    story::{HEADER, assert_says, frame, training},
    support::{BINARY, GIB, Gpu, Job, MIB, Sandbox, succeeded, wait_for},
};

/// GPT-2 trained and then sampled on an H200, with the machine's other processes left out and its paths shortened.
/// Never write this file again: it shows that format 1 still opens.
const VERSION_1: &[u8] = include_bytes!("version-1.vrs");

#[test]
fn a_version_1_recording_from_a_real_gpu_gives_its_report() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("a.vrs"), VERSION_1).unwrap();
    let text = sandbox.stdout(&["report", "a.vrs"]);
    let (figures, findings) = text.split_once("Why is it still here?").unwrap();
    insta::assert_snapshot!(figures);
    assert_says(findings, &["still-referenced (GPU 0): 785 MiB", "fragmentation (GPU 0): 758 MiB"]);
    assert_eq!(sandbox.json(&["report", "--json", "a.vrs"])["notices"], json!([]));
}

#[test]
fn a_damaged_stretch_is_told_and_costs_no_mark_or_peak() {
    let sandbox = Sandbox::new();
    let peaks = |bytes: &[u8]| {
        fs::write(sandbox.path("a.vrs"), bytes).unwrap();
        let report = sandbox.json(&["report", "--json", "a.vrs"]);
        let marks = report["marks"].as_array().unwrap().iter();
        marks.map(|mark| mark["processes"][0]["gpu"][0]["peak_since_mark"].clone()).collect::<Vec<_>>()
    };
    let (whole, mut damaged) = (peaks(VERSION_1), VERSION_1.to_vec());
    damaged[VERSION_1.len() / 2..][..2_000].fill(0);
    assert_eq!(peaks(&damaged), whole);
    assert_says(&sandbox.stdout(&["report", "a.vrs"]), &["The recording is damaged after"]);
}

#[test]
fn a_newer_format_gets_a_clear_message() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("a.vrs"), [&HEADER[..14], b"\x03\x00more"].concat()).unwrap();
    let (status, message) = sandbox.failure(&["report", "a.vrs"]);
    assert_eq!(status, 1);
    assert_says(&message, &["format 3 is newer than this build supports (1); upgrade vramscope"]);
}

#[test]
fn fields_snapshots_and_frames_that_a_later_version_adds_are_skipped() {
    let mut story = training(64);
    let sandbox = story.exit(0).sandbox();
    story.snapshots[1]["Device"]["temperature"] = json!({ "celsius": [40, 41] });
    story.snapshots.insert(5, json!({ "Weather": { "rain": true } }));
    let later = [HEADER, &frame(9, 0, [3, 3], b"new"), &story.bytes()[HEADER.len()..]].concat();
    fs::write(sandbox.path("later.vrs"), later).unwrap();

    let mut report = sandbox.json(&["report", "--json", "later.vrs"]);
    assert_says(&std::mem::replace(&mut report["notices"], json!([])).to_string(), &["Upgrade vramscope to see them"]);
    assert_eq!(report, sandbox.json(&["report", "--json", "a.vrs"]));
}

#[test]
fn a_declared_size_past_the_limit_is_refused_under_a_memory_cap() {
    let bomb = zstd::encode_all(std::io::Read::take(std::io::repeat(0), 300 * MIB), 1).unwrap();
    let huge_entry = zstd::bulk::compress(b"\xfc\xff\xff\xff\xff\x7f", 1).unwrap();
    let huge_list = zstd::bulk::compress(b"\x50\x81\xa6Detail\x81\xa5lines\xdd\xff\xff\xff\xff", 1).unwrap();
    for (forged, notice) in [
        (frame(2, 0, [4 * GIB as usize - 1, 9], b"x"), "more than the limit of 2.0 MiB"),
        (frame(2, 0, [bomb.len(), 300 * MIB as usize], &bomb), "more than the limit of 2.0 MiB"),
        (frame(2, 0, [bomb.len(), 100], &bomb), "damaged"),
        (frame(2, 0, [huge_entry.len(), 6], &huge_entry), "damaged"),
        (frame(2, 0, [huge_list.len(), 21], &huge_list), "does not know"),
    ] {
        let sandbox = Sandbox::new();
        fs::write(sandbox.path("a.vrs"), [HEADER, &forged].concat()).unwrap();
        let capped = sandbox.command("sh").args(["-c", "ulimit -v 262144; exec \"$0\" report a.vrs", BINARY]).output();
        assert_says(&succeeded(&capped.unwrap()), &[notice]);
    }
}

#[test]
fn a_recorder_killed_outright_leaves_a_recording_that_opens() {
    let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
    let job = sandbox.sleeper();
    sandbox.hold(0, job.pid(), 3 * GIB);
    let recorder = Job::start(sandbox.vramscope(&["record", "a.vrs"]).stderr(Stdio::null()));
    let peak = || {
        let output = sandbox.vramscope(&["report", "--json", "a.vrs"]).output().unwrap();
        serde_json::from_slice::<Value>(&output.stdout).ok()?["processes"][0]["gpu"][0]["peak"]["total"].as_u64()
    };
    wait_for("the job to be recorded", peak);
    drop(recorder);
    assert_eq!(peak(), Some(3 * GIB));
    assert_says(&sandbox.stdout(&["report", "a.vrs"]), &["it was cut short"]);
}
