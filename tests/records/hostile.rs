//! Names and figures that are out to do harm.

use std::{
    ffi::OsStr,
    os::unix::{ffi::OsStrExt, process::CommandExt},
};

use proptest::{prelude::*, sample::Index, test_runner::RngSeed};
use serde_json::Value;
use unicode_width::UnicodeWidthStr;

use crate::{
    server::Server,
    stepped::uneven,
    story::{HOSTILE, hostile, training},
    support::{GIB, Gpu, Job, Sandbox, wait_for},
};

#[track_caller]
fn assert_inert(output: &str) {
    assert!(!output.contains(|c: char| (c.is_control() && c != '\n') || c == '\u{202e}'), "{output:?}");
}

#[test]
fn hostile_names_stay_text_within_80_columns() {
    let sandbox = hostile().sandbox();
    for args in [
        &["report", "a.vrs"][..],
        &["report", "a.vrs", "-p", "101"],
        &["diff", "a.vrs:start", &format!("a.vrs:{HOSTILE}")],
    ] {
        let text = sandbox.stdout(args);
        assert_inert(&text);
        assert!(text.contains("a\\u{1b}[2J") && text.lines().all(|line| line.width() <= 80), "{text}");
    }
    assert_inert(&sandbox.failure(&["diff", "a.vrs", "a.vrs:none"]).1);
}

#[test]
fn hostile_names_come_through_json_unchanged_and_inert() {
    let text = hostile().sandbox().stdout(&["report", "--json", "a.vrs"]);
    assert_inert(&text);
    assert!(!text.contains('<'));
    let report: Value = serde_json::from_str(&text).unwrap();
    assert!(report["marks"][1]["name"] == HOSTILE && report["processes"][0]["command"] == HOSTILE);
}

#[test]
fn hostile_names_add_no_markup_to_the_page() {
    let (sandbox, mark) = (hostile().sandbox(), format!("a.vrs:{HOSTILE}"));
    for command in [&["report", "a.vrs"][..], &["diff", "a.vrs:start", &mark]] {
        let page = sandbox.stdout(&[command, &["--html", "-"]].concat());
        assert_inert(&page);
        assert!(page.matches("</script>").count() == 1 && !page.contains("<img") && page.contains("&#60;/script&#62;"));
    }
}

#[test]
fn a_live_process_with_a_hostile_name_and_invalid_utf8_is_harmless_everywhere() {
    let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
    let name = OsStr::from_bytes(b"x\xff\xfe\x1b[2J\"\\\n}<script>");
    let job = Job::start(sandbox.command("sleep").arg0(name).arg("600"));
    sandbox.hold(0, job.pid(), GIB);
    let once = wait_for("the name", || Some(sandbox.stdout(&["--once"])).filter(|text| text.contains("[2J")));
    sandbox.stdout(&["record", "--duration", "100ms", "a.vrs"]);
    let metrics = Server::start(&sandbox, &[]).scrape_until("vramscope_process_info");
    for output in [&once, &metrics, &sandbox.stdout(&["--once", "--json"]), &sandbox.stdout(&["report", "a.vrs"])] {
        assert_inert(output);
    }
    let info = metrics.lines().find(|line| line.starts_with("vramscope_process_info")).unwrap();
    assert!(info.contains(r#"[2J\"\\"#) && info.ends_with(r#"traced="false"} 1"#), "{info}");
}

fn numbers<'a>(value: &'a mut Value, found: &mut Vec<&'a mut Value>) {
    match value {
        Value::Number(_) => found.push(value),
        Value::Array(items) => items.iter_mut().for_each(|item| numbers(item, found)),
        Value::Object(fields) => fields.values_mut().for_each(|field| numbers(field, found)),
        _ => {}
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 16, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 0, ..ProptestConfig::default() })]

    #[test]
    fn absurd_figures_in_any_order_break_no_report(
        edits in prop::collection::vec((any::<Index>(), prop::sample::select(&[0, 1, 100, 1 << 31, 1 << 63, u64::MAX][..])), 1..200),
        swaps in prop::collection::vec(any::<[Index; 2]>(), 0..6),
    ) {
        let mut story = training(64);
        story.snapshots.drain(20..60);
        story.refused(9).snapshots.extend(hostile().snapshots.split_off(2));
        let (count, mut found) = (story.snapshots.len(), Vec::new());
        for [a, b] in swaps {
            story.snapshots.swap(a.index(count), b.index(count));
        }
        story.snapshots.iter_mut().for_each(|snapshot| numbers(snapshot, &mut found));
        for (which, number) in edits {
            **which.get_mut(&mut found) = number.into();
        }
        let sandbox = story.sandbox();
        prop_assert!(sandbox.stdout(&["report", "a.vrs"]).lines().all(|line| line.width() <= 80));
        prop_assert!(sandbox.stdout(&["report", "a.vrs", "--html", "-"]).ends_with("</html>\n"));
        prop_assert_eq!(&sandbox.json(&["report", "a.vrs", "--json"])["schema"], 1);
        prop_assert!(sandbox.stdout(&["diff", "a.vrs:peak", "a.vrs"]).starts_with("before"));
    }

    #[test]
    fn absurd_steps_break_no_chart(
        edits in prop::collection::vec((any::<Index>(), prop::sample::select(&[0, 1, 1 << 31, 1 << 62][..])), 1..300),
    ) {
        let (mut story, mut found) = (uneven(HOSTILE), Vec::new());
        let steps = story.snapshots.iter_mut().find_map(|snapshot| snapshot.get_mut("Steps")).unwrap();
        let lists = steps.as_object_mut().unwrap().values_mut().filter(|field| field.is_array());
        lists.for_each(|list| numbers(list, &mut found));
        // A line number has only 32 bits, and a record that cannot be read is passed over.
        found.retain(|number| **number != 28);
        for (which, number) in edits {
            **which.get_mut(&mut found) = u64::into(number);
        }
        let page = story.sandbox().stdout(&["report", "a.vrs", "--html", "-"]);
        assert_inert(&page);
        prop_assert!(page.contains("In use at each step") && page.matches("</script>").count() == 1);
    }
}
