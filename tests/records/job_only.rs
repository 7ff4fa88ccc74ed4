//! `report --job-only`.

use serde_json::json;

use crate::{
    story::{Story, assert_says, gpu, host},
    support::GIB,
};

/// A job with an untraced child is refused 4 GiB, while someone else holds 12 of the GPU's 16.
fn shared_gpu() -> Story {
    let mut story = Story::of("python train.py");
    story.process(101, json!({ "parent": 100, "command": "static-loader", "traced": false }));
    story.process(7001, json!({ "user": "mallory", "command": "python SECRET.py", "traced": false }));
    story.at(100).holds(100, &gpu(0), [600, 0, 1024, 0, 0, 0], json!({}));
    story.holds(101, &host(), [0, 0, 0, 50, 0, 0], json!({}));
    story.holds(7001, &gpu(0), [0, 0, 0, 0, 0, 12 << 10], json!({}));
    story.moment(7001, json!({ "Label": { "memory": gpu(0), "text": "SECRET" } }));
    story.moment(7001, json!({ "Mark": "SECRET" }));
    story.load(14 << 10).at(200).mark("loaded").at(300).refused(4096).exit(1);
    story
}

#[test]
fn no_form_of_the_report_names_anyone_else() {
    let sandbox = shared_gpu().sandbox();
    for form in [&[][..], &["--json"], &["--html", "-"]] {
        let report = |flags: &[&str]| sandbox.stdout(&[&["report", "a.vrs"], form, flags].concat());
        let (whole, shared) = (report(&[]), report(&["--job-only"]));
        assert!(whole.contains("SECRET") && whole.contains("7001"));
        assert!(["SECRET", "7001", "mallory"].iter().all(|word| !shared.contains(word)), "{shared}");
        assert_says(&shared, &["train.py", "static-loader", "1 process outside the job is left out"]);
    }
}

#[test]
fn a_failure_is_still_put_down_to_the_others() {
    let report = shared_gpu().sandbox().json(&["report", "a.vrs", "--json", "--job-only"]);
    assert!(report["failures"][0]["unlisted"].as_u64().unwrap() >= 12 * GIB);
    assert_says(report["processes"][0]["findings"][0]["remedy"].as_str().unwrap(), &["other processes hold 12.0 GiB"]);
}

#[test]
fn in_a_recording_of_a_machine_the_job_must_be_named() {
    let mut story = shared_gpu();
    story.snapshots[0]["Start"]["job"].take();
    let sandbox = story.sandbox();
    assert_says(&sandbox.failure(&["report", "a.vrs", "--job-only"]).1, &["--job-only=PID"]);
    assert_says(&sandbox.failure(&["report", "a.vrs", "--job-only=5"]).1, &["no PID 5"]);
    let report = sandbox.json(&["report", "a.vrs", "--json", "--job-only=100"]);
    let pids: Vec<_> = report["processes"].as_array().unwrap().iter().map(|process| &process["pid"]).collect();
    assert_eq!(pids, [100, 101]);
}
