//! `vramscope diff`.

use serde_json::{Value, json};

use crate::{
    stepped::steps,
    story::{Story, assert_says, gpu, training},
    support::MIB,
};

fn mib(value: &Value) -> i64 {
    value["change"].as_i64().unwrap() / MIB as i64
}

#[test]
fn two_marks_differ_by_band_owner_and_line() {
    let sandbox = training(2_048).exit(0).sandbox();
    let process = &sandbox.json(&["diff", "a.vrs:trained", "a.vrs:deleted", "--json"])["processes"][0];
    let gpu = &process["gpu"][0];
    let changes =
        [&gpu["total"], &gpu["bands"]["context"], &gpu["bands"]["cached"], &gpu["owners"][0], &gpu["lines"][0]];
    assert_eq!(changes.map(mib), [-2_856, 0, -808, -2_048, -2_048]);
    assert_eq!((&gpu["owners"][0]["name"], &gpu["lines"][0]["line"]), (&json!("parameters"), &json!(12)));
    assert_eq!((gpu["lines"].as_array().unwrap().len(), mib(&process["host"]["total"])), (1, 0));
    insta::assert_snapshot!(sandbox.stdout(&["diff", "a.vrs:trained", "a.vrs:deleted"]));
}

#[test]
fn two_recordings_differ_at_their_peaks_too() {
    let sandbox = training(2_048).exit(0).sandbox();
    training(1_024).exit(0).save(&sandbox, "b:c.vrs");
    let gpu = &sandbox.json(&["diff", "a.vrs", "b:c.vrs", "--json"])["processes"][0]["gpu"][0];
    assert_eq!([&gpu["total"], &gpu["peak"]["total"], &gpu["peak"]["lines"][0]].map(mib), [0, -1_024, -1_024]);
    assert_says(
        &sandbox.stdout(&["diff", "a.vrs", "b:c.vrs"]),
        &["peak 5.0 GiB 4.0 GiB -1.0 GiB model 2.0 GiB 1.0 GiB -1.0 GiB"],
    );
    assert_says(&sandbox.stdout(&["diff", "b:c.vrs:loaded", "b:c.vrs:peak"]), &["at train.py:30 0 B 2.2 GiB +2.2 GiB"]);
}

#[test]
fn ranks_pair_up_across_runs_whatever_their_pids_and_devices() {
    let run = |ranks: [(u32, u32, u32, u64); 2]| {
        let mut story = Story::of("torchrun");
        for (pid, rank, device, model) in ranks {
            story.process(pid, json!({ "rank": rank })).holds(pid, &gpu(device), [0, 0, model, 0, 0, 0], Value::Null);
        }
        story
    };
    let sandbox = run([(1, 0, 0, 100), (2, 1, 1, 200)]).sandbox();
    run([(8, 1, 5, 201), (9, 0, 4, 300)]).save(&sandbox, "b.vrs");
    let diff = sandbox.json(&["diff", "a.vrs", "b.vrs", "--json"]);
    let pair = |it: &Value| (it["before"]["pid"].as_u64(), it["after"]["pid"].as_u64(), mib(&it["gpu"][0]["total"]));
    assert_eq!([0, 1].map(|index| pair(&diff["processes"][index])), [(Some(2), Some(8), 1), (Some(1), Some(9), 200)]);
}

#[test]
fn a_repeated_mark_is_the_last_unless_numbered_and_a_missing_one_lists_the_rest() {
    let mut story = Story::of("job");
    for step in 1..4 {
        story.at(step).holds(100, &gpu(0), [0, 0, 0, step * 10, 0, 0], Value::Null).mark("step: done");
    }
    let sandbox = story.sandbox();
    let diff = sandbox.json(&["diff", "a.vrs:step: done#1", "a.vrs:step: done", "--json"]);
    assert_eq!(mib(&diff["processes"][0]["gpu"][0]["total"]), 20);
    let (status, message) = sandbox.failure(&["diff", "a.vrs", "a.vrs:stop"]);
    assert_eq!(status, 1);
    assert_says(&message, &[r#"no mark "stop"; choose from "step: done", "peak", "peak-in-use" and "end""#]);
}

#[test]
fn the_verdict_says_which_run_finished_the_two_peaks_and_the_cause_as_text_and_as_a_page() {
    let sandbox = training(2_048).exit(1).sandbox();
    training(1_024).exit(0).save(&sandbox, "b.vrs");
    let verdict = ["The first run exited with status 1", "The second finished", "from 5.0 GiB to 4.0 GiB (-1.0 GiB)"];
    let text = sandbox.stdout(&["diff", "a.vrs", "b.vrs"]);
    let (lead, page) = (text.split("==").next().unwrap(), sandbox.stdout(&["diff", "a.vrs", "b.vrs", "--html", "-"]));
    for output in [lead, &page] {
        assert_says(output, &verdict);
        assert_says(output, &["model: parameters, at train.py:12"]);
    }
    assert_eq!(page.matches("<figure").count(), 2);
}

#[test]
fn the_verdict_says_out_of_memory_only_of_a_failure_that_the_run_ended_on() {
    let sandbox = training(2_048).exit(0).sandbox();
    let series = json!({ "process": 100, "memory": gpu(0) });
    let went_on =
        json!({ "time": 410_000, "series": series, "runs": [steps([2, 40], [2_000; 2], [64; 2])], "insides": [] });
    let mut story = Story::of("python train.py");
    story.holds(100, &gpu(0), [600, 0, 1_000, 0, 0, 0], Value::Null).at(5).refused(4_096);
    story.add(json!({ "Steps": went_on })).at(500).exit(1).save(&sandbox, "caught.vrs");
    training(2_048).refused(4_096).exit(1).save(&sandbox, "failed.vrs");
    let says_so = |file| sandbox.stdout(&["diff", "a.vrs", file]).contains("ran out of memory on GPU 0");
    assert_eq!([says_so("caught.vrs"), says_so("failed.vrs")], [false, true]);
}
