//! Timelines, and moving along them.

use crossterm::event::{KeyModifiers, MouseButton, MouseEvent, MouseEventKind};

use super::{
    Rig,
    script::{GPU, Script, process},
};
use crate::{
    model::{
        bands::Band,
        record::{Exit, Process, Record},
        units::{Bytes, Time},
    },
    tui::{ScreenRequest, Source, state::Reply, wakeups::RedrawReason},
};

#[test]
fn with_no_key_pressed_it_gives_each_band_now_and_at_the_peak() {
    let rig = Rig::new(Source::Watch, Script::training());
    rig.shows(&["● live", "4121 0 0.8G 4.0G 0.8G", "python train.py traced", "▼ peak 4.00 GiB"]);
    rig.shows(&["total 0.79 4.00", "cached 0 0.12", "workspace 0 1.09", "model 0 2.00", "context 0.60 0.60"]);
    rig.shows(&["┴loaded", "freed┴", "now 1m", "808 MiB on GPU 0: context 610 MiB", "Host"]);
    rig.sized(160, 48).shows(&["parameters 0 2.00", "cuBLAS 0.19 0.19", "train.py:30 main 0 1.09", "cache emptied"]);
}

#[test]
fn only_a_total_that_moves_or_an_event_is_worth_an_early_frame() {
    let rig = Rig::new(Source::Watch, Script::training());
    let mut script = Script::machine(0);
    let reason = |record: Record| {
        rig.feed.lock().take_reason();
        rig.feed.push([record]);
        rig.feed.lock().take_reason()
    };
    let mut sample = |sizes| Record::Sample(script.at(61_000).sample(4121, GPU, sizes));
    assert_eq!(reason(sample([610, 198, 0, 1_000, 0, 0])), RedrawReason::Change);
    assert_eq!(reason(sample([610, 198, 0, 0, 1_002, 0])), RedrawReason::Churn);
    assert_eq!(reason(sample([610, 198, 0, 0, 0, 0])), RedrawReason::Change);
    assert_eq!(reason(Record::Tick(Time::seconds(62))), RedrawReason::TimePassed);
    assert_eq!(reason(Record::Notice { topic: "driver".into(), text: "Gone.".into() }), RedrawReason::Change);
}

#[test]
fn a_spike_of_one_millisecond_is_the_tallest_column_at_every_zoom() {
    let mut rig = Rig::new(Source::Watch, Script::training()).sized(160, 48);
    rig.press("t");
    for _ in 0..8 {
        let (plot, text) = (rig.state.drawn.plot.unwrap(), rig.text());
        let rows: Vec<Vec<char>> = text.lines().skip(plot.y as usize).map(|row| row.chars().collect()).collect();
        let marked = rows[0].iter().position(|&glyph| glyph == '▼').unwrap();
        let filled = |x: usize, y: i32| {
            let cell = &rig.buffer[(x as u16, (plot.y + y) as u16)];
            cell.bg != ratatui::style::Color::Reset || ('▁'..='█').contains(&cell.symbol().chars().next().unwrap())
        };
        let top = |x: usize| (1..plot.height).find(|&y| filled(x, y));
        assert!(top(marked) < top(marked - 2) && top(marked) < top(marked + 12), "{text}");
        rig.press("+");
    }
}

#[test]
fn the_legend_follows_the_cursor_and_scrubbing_lands_on_the_spike() {
    let mut rig = Rig::new(Source::Watch, Script::training());
    let mut totals = Vec::new();
    for _ in 0..60 {
        rig.press("←");
        totals.extend(
            [808, 3560, 4096, 3456, 2856, 610]
                .into_iter()
                .filter(|total| rig.has(&format!("total {:.2} 4.00", f64::from(*total) / 1024.0))),
        );
    }
    totals.dedup();
    assert_eq!(totals, [808, 3560, 4096, 3456, 2856, 610]);
    rig.shows(&["paused", "cursor at peak"]);
    rig.press("⇲");
    rig.shows(&["● live", "total 0.79 4.00"]);
}

#[test]
fn a_paused_screen_keeps_its_figures_while_data_comes() {
    let mut rig = Rig::new(Source::Watch, Script::training());
    rig.press(" ");
    let mut later = Script::machine(0);
    later.at(70_000).holds(4121, GPU, [610, 198, 0, 100, 0, 0]);
    rig.feed.push(later.records);
    rig.draw();
    rig.shows(&["paused, 10.0 s ago", "total 0.79 4.00"]);
    rig.press(" ");
    rig.shows(&["● live", "total 0.89 4.00"]);
}

#[test]
fn zoomed_away_from_the_peak_it_points_to_it_and_keeps_its_figures() {
    let mut rig = Rig::new(Source::Watch, Script::training());
    rig.press("++");
    rig.shows(&["← peak 4096 MiB", "total 808 4096"]);
    rig.press("0");
    rig.shows(&["▼ peak 4.00 GiB"]);
}

#[test]
fn jumps_go_to_marks_peaks_and_findings_and_wrap_round() {
    let mut rig = Rig::new(Source::Replay, Script::training());
    for (key, said) in [
        ("n", "Mark: loaded, at 14.0 s"),
        ("n", "Mark: freed, at 45.0 s"),
        ("N", "Mark: loaded"),
        ("t", "Peak: 4.0 GiB, with 3.9 GiB in use, at 25.0 s"),
        ("⇱f", "New finding:"),
    ] {
        rig.press(key);
        rig.shows(&[said]);
    }
}

#[test]
fn a_recording_plays_at_its_speed_and_stops_at_its_end() {
    let mut script = Script::training();
    script.end();
    let mut rig = Rig::new(Source::Replay, script);
    rig.press(" >>");
    rig.state.playhead.advance(Time::seconds(4), Time::seconds(60));
    rig.draw();
    rig.shows(&["playing ×4 16.0 s of 1m 00s", "total 2.79 4.00"]);
    rig.state.playhead.advance(Time::seconds(20), Time::seconds(60));
    rig.draw();
    rig.shows(&["ended after 1m 00s", "total 0.79 4.00"]);
}

#[test]
fn a_recording_of_a_failure_opens_at_the_failure() {
    let mut script = Script::training();
    script.at(70_000).holds(4121, GPU, [610, 198, 0, 3_000, 0, 0]).refuse(4121, 81_920);
    script
        .at(71_000)
        .holds(4121, GPU, [610, 0, 0, 0, 0, 0])
        .exit(4121, Exit { status: Some(1), oom_killed: false })
        .end();
    let mut rig = Rig::new(Source::Replay, script);
    rig.shows(&["paused at 1m 10s", "80.0 GiB refused", "peak 4.00G", "workspace 2.93 1.09"]);
    rig.press("⇲");
    rig.shows(&["! out of memory", "last at peak", "total 0.60 4.00"]);
}

#[test]
fn a_mark_goes_to_the_source_when_live_and_stays_on_the_screen_otherwise() {
    let mut rig = Rig::new(Source::Watch, Script::training());
    assert_eq!(rig.press("m"), Some(Reply::Request(ScreenRequest::Mark("mark 1".into()))));
    assert_eq!(rig.press("tm"), None);
    rig.press("⇲");
    rig.shows(&["┴mark 2"]);
}

#[test]
fn estimates_carry_a_tilde_and_the_host_has_its_limit() {
    let mut script = Script::machine(1);
    script.start(Process { host_limit: Some(Bytes::gib(1)), ..process(5, "job") }).at(1_000);
    let mut sample = script.sample(5, GPU, [500, 0, 0, 0, 64, 0]);
    sample.estimated.insert(Band::Context);
    script.add(Record::Sample(sample)).at(2_000);
    Rig::new(Source::Watch, script).sized(80, 30).shows(&[
        "context ~500 ~500",
        "cached 64 64",
        "cgroup limit 1.0 GiB",
        "╌╌╌╌",
    ]);
}

#[test]
fn a_findings_heading_carries_its_tilde() {
    let mut script = Script::machine(1);
    script.start(process(5, "job")).at(1_000);
    let mut detail = script.detail(5, GPU, [500, 0, 0, 0, 0, 0]);
    detail.sample.estimated.insert(Band::Context);
    script.add(Record::Sample(detail.sample)).add(Record::Detail(detail)).at(2_000);
    let mut rig = Rig::new(Source::Watch, script);
    rig.press("w");
    rig.shows(&["context: ~500 MiB on GPU 0"]);
}

#[test]
fn the_wheel_zooms_a_chart_and_a_click_places_the_cursor_or_selects() {
    let mut rig = Rig::new(Source::Watch, Script::training());
    let mut point = |kind, column, row| {
        rig.state.point(MouseEvent { kind, column, row, modifiers: KeyModifiers::NONE }, &rig.feed.lock());
        rig.draw();
        rig.text()
    };
    assert!(point(MouseEventKind::ScrollUp, 30, 8).contains("← peak 4"));
    assert!(!point(MouseEventKind::ScrollDown, 30, 8).contains("← peak 4"));
    assert!(point(MouseEventKind::Down(MouseButton::Left), 30, 8).contains("3.48"));
    assert!(point(MouseEventKind::Down(MouseButton::Left), 30, 2).contains("by process"));
}
