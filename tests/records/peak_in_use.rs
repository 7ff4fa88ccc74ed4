//! The peak in use beside the peak total, in each kind of report.

use serde_json::Value;

use crate::{
    story::{Story, assert_says, gpu, lines},
    support::MIB,
};

/// One function needs `large`, and the next 98 MiB, for which the pool grows. So the peak total has little in use.
fn two_functions(large: u64) -> Story {
    let mut story = Story::of("python two.py");
    story.holds(100, &gpu(0), [600, 0, 0, 0, 0, 0], Value::Null).mark("start");
    story.at(1_000).holds(100, &gpu(0), [600, 0, 0, large, 0, 0], lines(&[(7, large)])).is_peak();
    story.at(2_000).holds(100, &gpu(0), [600, 0, 0, 0, large, 0], Value::Null).mark("large");
    story.at(3_000).holds(100, &gpu(0), [600, 0, 0, 98, large, 0], lines(&[(12, 98)])).is_peak();
    story.at(4_000).holds(100, &gpu(0), [600, 0, 0, 0, large + 98, 0], Value::Null).mark("small").at(5_000).exit(0);
    story
}

#[test]
fn text_and_page_give_both_peaks_for_the_life_and_for_each_stretch() {
    let sandbox = two_functions(4_096).sandbox();
    let headline = "GPU 0: peak 4.7 GiB at 3.0 s, peak in use 4.6 GiB at 1.0 s";
    assert_says(
        &sandbox.stdout(&["report", "a.vrs"]),
        &[
            headline,
            "at peak at peak in use at end",
            "workspace 98 MiB 4.0 GiB 0 B",
            "train.py:7 in main 0 B 4.0 GiB 0 B",
            "large 2.0 s 4.6 GiB 4.6 GiB 4.6 GiB",
            "small 4.0 s 4.7 GiB 4.7 GiB 698 MiB",
        ],
    );
    assert_says(&sandbox.stdout(&["report", "a.vrs", "--html", "-"]), &[headline, "<td>698 MiB</td>", "flag in-use"]);
}

#[test]
fn a_diff_compares_what_was_needed_without_what_was_cached() {
    let sandbox = two_functions(4_096).sandbox();
    two_functions(1_024).save(&sandbox, "b.vrs");
    let diff = sandbox.json(&["diff", "a.vrs:large", "a.vrs:small", "--json"]);
    let in_use = &diff["processes"][0]["gpu"][0]["peak_in_use"];
    assert_eq!([&in_use["total"]["before"], &in_use["total"]["after"]], [4_696 * MIB, 698 * MIB]);
    assert_says(&sandbox.stdout(&["diff", "a.vrs", "b.vrs"]), &["peak in use 4.6 GiB 1.6 GiB -3.0 GiB workspace"]);
    assert_says(
        &sandbox.stdout(&["diff", "a.vrs:peak-in-use", "b.vrs:peak-in-use"]),
        &["at train.py:7 4.0 GiB 1.0 GiB -3.0 GiB"],
    );
}
