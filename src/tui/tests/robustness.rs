//! No size, key or text breaks the screen.

use proptest::prelude::*;

use super::{
    Rig,
    script::{GPU, Script, process},
};
use crate::{
    model::{
        record::{Exit, Process, Record, Sample},
        units::{Bytes, Time},
    },
    probe::{Concerns, Step},
    tui::{ProbeUpdate, Source, Theme},
};

const HOSTILE: &str = "名前\x1b[2J\n\u{202e}\u{9b}</script>e\u{301} 🦀";

/// Something of everything, with text that would drive a terminal.
fn eventful() -> Script {
    let mut script = Script::ranks();
    let (user, container) = (HOSTILE.into(), Some(HOSTILE.into()));
    script.start(Process { user, container, unreadable: true, host_limit: Some(Bytes::gib(1)), ..process(9, HOSTILE) });
    script.at(21_000).holds(9, GPU, [1, 2, 3, 80_000, 5, 600]).label(9, HOSTILE).mark(HOSTILE).refuse(9, 10);
    script.add(Record::Notice { topic: "test".into(), text: HOSTILE.repeat(9) });
    script.at(22_000).exit(204, Exit::default()).at(30_000);
    script
}

fn on_every_page(mut check: impl FnMut(Rig)) {
    for keys in ["", "←c", "\t", "↑r", "\n", "cnc", "M", "s", "S", "w", "?", "/名", "o", "p"] {
        let mut rig = Rig::new(if keys == "o" || keys == "←c" { Source::Run } else { Source::Watch }, eventful());
        rig.feed.output(HOSTILE.repeat(20).as_bytes());
        rig.press(keys);
        let step = Step { name: HOSTILE.into(), gpu: Some(Bytes::mib(5)), note: HOSTILE.into(), ..Step::default() };
        let concerns = Concerns { reasons: Vec::new(), idle_twin: None };
        for update in [ProbeUpdate::Concerns { device: 0, concerns }, ProbeUpdate::Step(Box::new(step))] {
            rig.state.hear_probe(update, Time::ZERO);
        }
        rig.draw();
        check(rig);
    }
}

/// The first page is drawn at every size, and each other page at one size in `one_in`.
fn sweep(sizes: &(impl Iterator<Item = (u16, u16)> + Clone), one_in: usize) {
    let mut page = 0;
    on_every_page(|mut rig| {
        for (columns, rows) in sizes.clone().skip(page % one_in).step_by(if page == 0 { 1 } else { one_in }) {
            rig = rig.sized(columns, rows);
            let start: String = rig.buffer.content.iter().take(10).map(ratatui::buffer::Cell::symbol).collect();
            assert!(columns < 10 || start == " vramscope", "{columns}x{rows}: {start}");
        }
        page += 1;
    });
}

#[test]
fn small_sizes_and_a_spread_of_large_ones_are_drawn() {
    let small = (1..=12).flat_map(|columns| (1..=6).map(move |rows| (columns, rows)));
    let spread = (1..=50).flat_map(|rows| [(rows * 37 % 140 + 1, rows), (rows * 3, rows * 7 % 30 + 1)]);
    sweep(&small.chain(spread).chain([(400, 1), (1, 120), (400, 120)]), 1);
}

#[test]
#[ignore = "takes minutes; run with --release"]
fn every_size_up_to_400_by_120_is_drawn() {
    sweep(&(1..=400).flat_map(|columns| (1..=120).map(move |rows| (columns, rows))), 11);
}

#[test]
fn text_from_a_job_reaches_no_page_with_its_control_characters() {
    on_every_page(|rig| {
        let text = rig.sized(160, 48).text();
        assert!(!text.contains(|glyph: char| glyph != '\n' && glyph.is_control() || glyph == '\u{202e}'), "{text}");
    });
    Rig::new(Source::Watch, eventful()).sized(160, 48).shows(&["名 前 \\u{1b}[2J\\n\\u{202e}"]);
}

#[test]
fn ascii_is_all_ascii_on_every_page() {
    on_every_page(|mut rig| {
        rig.theme = Theme::detect(true, |_| None);
        let text = rig.sized(160, 48).text();
        assert!(text.is_ascii(), "{text}");
    });
}

#[test]
fn parents_in_a_loop_are_all_listed() {
    let mut script = Script::machine(1);
    for (pid, parent) in [(5, 6), (6, 5), (7, 7)] {
        script.start(Process { parent: Some(parent), ..process(pid, "job") }).holds(pid, GPU, [500, 0, 0, 0, 0, 0]);
    }
    Rig::new(Source::Watch, script).shows(&["5 0 500M", "6 0 500M", "7 0 500M"]);
}

/// What a damaged or odd recording might hold.
fn extreme() -> Script {
    let mut script = Script::training();
    let sample = script.sample(4121, GPU, [u64::MAX >> 20; 6]);
    script.add(Record::Sample(Sample { time: Time::MAX, ..sample })).end();
    script
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_keys_leave_a_screen_that_can_be_quit(
        keys in "[↑↓←→⇱⇲\n\t\x1b xg+0<>tTnNfFuUsSwrmMcpo?/-]{1,40}",
        script in 0..4usize,
        columns in 1..140u16,
        rows in 1..40u16,
    ) {
        let script = [eventful, Script::training, || Script::machine(0), extreme][script]();
        let mut rig = Rig::new(Source::Watch, script).sized(columns, rows);
        rig.press(&keys);
        prop_assert_eq!(rig.press("\x1b\x1bq"), Some(crate::tui::state::Reply::Quit));
    }
}
