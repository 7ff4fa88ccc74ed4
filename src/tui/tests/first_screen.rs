//! With no key: who has the GPU and who needs attention. And the keys that the first screen offers.

use super::{
    OWN_PID, Rig,
    script::{GPU, Script, process},
};
use crate::{
    model::{
        bands::Band,
        record::{MomentKind, Process, Record},
        units::Time,
    },
    tui::{
        Control, ScreenRequest, Source,
        state::{Page, Reply},
    },
};

/// PID 5 is the largest, 6 is idle, and 7 may leak 10 MiB a second.
fn three_jobs(leaks: bool) -> Script {
    let mut script = Script::machine(1);
    script.start(process(5, "python train.py")).holds(5, GPU, [600, 200, 9_000, 0, 0, 0]);
    script.start(Process { idle_since: Some(Time::ZERO), ..process(6, "python notebook.py") });
    script.holds(6, GPU, [600, 200, 4_000, 0, 0, 0]).start(process(7, "python server.py"));
    script.start(process(OWN_PID, "/usr/bin/vramscope")).holds(OWN_PID, GPU, [500, 0, 0, 0, 0, 0]);
    for second in 0..=120 {
        let kept = if leaks { second * 10 } else { 0 };
        script.at(second * 1_000).holds(7, GPU, [600, 200, 100, kept + 50, 0, 0]);
        script.at(second * 1_000 + 100).holds(7, GPU, [600, 200, 100, kept, 50, 0]);
    }
    script
}

fn order(rig: &Rig) -> Vec<char> {
    let text = rig.text();
    text.lines()
        .filter(|row| row.contains("python "))
        .filter_map(|row| row.chars().find(char::is_ascii_digit))
        .collect()
}

#[test]
fn it_opens_on_the_gpu_until_a_process_has_an_alarm() {
    let rig = Rig::new(Source::Watch, three_jobs(false));
    rig.shows(&["►GPU 0", "by process", "idle 2m", "6 notebook.py holds 4.7 GiB, and has been idle for 2m"]);
    rig.hides(&OWN_PID.to_string());
    let mut rig = Rig::new(Source::Watch, three_jobs(true));
    rig.shows(&["► 7 0", "▅▆ python server.py ! growth", "idle 2m", "i inspect"]);
    rig.press("\t");
    rig.shows(&["! 1 process needs attention", "7 server.py:", "! growth"]);
}

#[test]
fn the_table_sorts_by_each_column_in_turn() {
    let mut rig = Rig::new(Source::Watch, three_jobs(true));
    assert_eq!(order(&rig), ['7', '5', '6']);
    rig.press("O");
    assert_eq!(order(&rig), ['5', '6', '7']);
    rig.press("OO");
    assert_eq!(order(&rig), ['6', '5', '7']);
}

#[test]
fn a_digit_opens_its_tab_also_from_a_gpu() {
    let mut rig = Rig::new(Source::Watch, three_jobs(false));
    for (key, page) in
        [("2", Page::Why), ("2", Page::Why), ("4", Page::Details), ("5", Page::Steps), ("1", Page::Charts)]
    {
        rig.press(key);
        assert_eq!(rig.state.page, page);
    }
    rig.shows(&["1 Charts 2 Findings 3 Holders", "► 5 0"]);
}

#[test]
fn nothing_is_done_to_a_job_without_a_yes() {
    let mut rig = Rig::new(Source::Watch, Script::training());
    for (key, control) in [("P", Control::Park), ("D", Control::Detach)] {
        assert_eq!((rig.press(key), rig.press("\n"), rig.press(key)), (None, None, None));
        rig.shows(&["4121", "y or n"]);
        assert_eq!(rig.press("y"), Some(Reply::Request(ScreenRequest::Control(control, 4121))));
    }
    assert_eq!(Rig::new(Source::Replay, Script::training()).press("Py"), None);
}

#[test]
fn one_jobs_mark_is_not_on_anothers_chart() {
    let mut script = three_jobs(false);
    script.at(121_000).moment(6, MomentKind::Mark("released".into())).at(140_000);
    let mut rig = Rig::new(Source::Watch, script).sized(120, 35);
    rig.press("\t");
    rig.hides("released");
    rig.press("↓");
    rig.shows(&["► 6", "released"]);
}

#[test]
fn a_leak_that_was_taken_for_the_model_has_one_colour_after_an_attach() {
    let mut script = Script::machine(1);
    script.start(process(5, "python server.py"));
    let mut watched = script.detail(5, GPU, [0, 0, 1_000, 0, 0, 800]);
    watched.sample.estimated.insert(Band::Model);
    script.add(Record::Detail(watched)).at(5_000).start(Process { traced: true, ..process(5, "python server.py") });
    let mut traced = script.detail(5, GPU, [600, 200, 300, 700, 0, 0]);
    traced.sample.estimated.insert(Band::Context);
    script.add(Record::Detail(traced)).at(10_000);
    let mut rig = Rig::new(Source::Watch, script);
    rig.press("⇱");
    rig.shows(&["workspace ~0.68", "model ~0.29", "context ~0.59", "unattributed 0 0"]);
}

#[test]
fn a_column_has_the_most_that_was_in_use_and_the_cursor_leaves_it_alone() {
    let mut script = Script::machine(1);
    script.start(process(5, "python train.py"));
    // In every other step the total is a little higher at its lowest point.
    for step in 0..600 {
        script.at(step * 100).holds(5, GPU, [500, 0, 0, 3_000, 0, 0]);
        script.at(step * 100 + 50).holds(5, GPU, [500, 0, 0, 0, 3_000 + step / 20 % 2, 0]);
    }
    let mut rig = Rig::new(Source::Watch, script);
    rig.press("←←←←");
    let plot = rig.state.drawn.plot.unwrap();
    let column =
        |x: i32| (2..7).map(|y| rig.buffer[((plot.x + x) as u16, (plot.y + y) as u16)].clone()).collect::<Vec<_>>();
    assert!((1..plot.width - 1).all(|x| column(x) == column(1)), "{}", rig.text());
}
