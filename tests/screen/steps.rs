//! The page of steps, and the inside of a step.

use std::time::{Duration, Instant};

use crate::{
    stepped::{evaluation, inside, job, step, steps, uneven},
    story::{HOSTILE, Story, assert_says, training},
    support::{BINARY, Sandbox},
    terminal::{DRAWN, machine},
    tty::Tty,
};

const LEFT: &str = "\x1b[D";
const RIGHT: &str = "\x1b[C";

fn replay(story: &mut Story) -> (Sandbox, Tty) {
    let sandbox = story.exit(0).sandbox();
    let mut tty = Tty::vramscope(&sandbox, &["replay", "a.vrs"]);
    tty.expect(&["q quit"]);
    (sandbox, tty)
}

#[test]
fn the_footer_leads_to_the_steps_and_keys_to_the_unusual_and_the_highest() {
    let (_sandbox, mut tty) = replay(&mut uneven("Net.layers.*.mlp"));
    tty.expect(&["5 Steps"]);
    tty.press("s");
    tty.expect(&["40 steps and 3 batches of evaluation", "u next unusual t highest"]);
    insta::assert_snapshot!("steps_80x24", tty.text());
    tty.press("u");
    tty.expect(&["▲ step 31 peak 11.56 GiB floor 1.56 GiB input [32, 2560]"]);
    tty.press(RIGHT);
    tty.expect(&["▲ step 32 peak"]);
    tty.press("u");
    tty.expect(&["▲ step 41 peak 14.06 GiB refused 3.00 GiB"]);
    tty.press("t");
    tty.expect(&["▲ evaluation after step 20 batches 3 peak 13.00 GiB"]);
    // The cursor is the timeline's own.
    tty.press("s");
    tty.expect(&["paused at 209 ms", "5 Steps"]);
    tty.quit();
}

#[test]
fn the_inside_of_a_step_has_its_phases_and_what_is_alive_at_the_cursor() {
    let (_sandbox, mut tty) = replay(&mut uneven("Net.layers.*.mlp"));
    tty.press("su\r");
    tty.expect(&["Inside step 31, input [32, 2560]", "[highest]", "Tab other step"]);
    insta::assert_snapshot!("inside_80x24", tty.text());
    tty.press(&RIGHT.repeat(2));
    tty.expect(&["backward in layers.*.mlp"]);
    tty.press("\x1b[H");
    tty.expect(&["0.25 ▆▆ forward in layers.*.mlp train.py:28 loss = model(ids)"]);
    tty.press("\t");
    tty.expect(&["Inside step 40", "[latest]"]);
    tty.press("\t");
    tty.expect(&["Inside step 41", "[failed]", "3.00 GiB refused", "GPU 16.00 GiB"]);
    tty.press(&format!("\r{LEFT}\r"));
    tty.expect(&["The inside of step 30 was not kept", "Inside step 40"]);
    tty.quit();
}

#[test]
fn one_unusual_step_among_half_a_million_is_drawn_and_can_be_reached() {
    let usual = |range| steps(range, [3_000, 3_400], [400, 500]);
    let runs = [usual([1, 311_110]), step(311_111, 2_560), usual([311_112, 500_000])];
    let (_sandbox, mut tty) = replay(&mut job(&runs, &[]));
    tty.press("s");
    tty.expect(&["500000 steps", "peak of some", "▲ steps 311112 to 500000 peak 2.93 to 3.32 GiB"]);
    let bars = |row: &str| row.matches(|glyph| ('▁'..='█').contains(&glyph)).count();
    assert_eq!(tty.text().lines().map(bars).find(|&count| count > 0), Some(1));
    tty.press(&format!("u{}", "+".repeat(20)));
    tty.expect(&["▲ step 311111 peak 11.56 GiB", "15 in view", "311115"]);
    tty.press("\r");
    tty.expect(&["The inside of no step has been recorded."]);
    tty.quit();
}

#[test]
fn both_pages_outlive_any_size_of_terminal() {
    let (_sandbox, mut tty) = replay(&mut uneven(HOSTILE));
    for (key, words) in [("s", "What differs"), ("S", "u{1b}[2J")] {
        tty.press(key);
        tty.expect(&[words]);
        for (columns, rows) in [(1, 1), (8, 3), (9, 30), (20, 8), (40, 12), (200, 5), (80, 24)] {
            let before = tty.bytes.len();
            tty.resize(columns, rows);
            tty.wait_until("a frame", |tty| tty.bytes.len() > before);
        }
        tty.expect(&[words, "Esc back"]);
    }
    tty.quit();
}

#[test]
fn a_page_with_no_steps_says_why() {
    let (_sandbox, mut tty) = replay(&mut training(2_048));
    tty.press(&format!("s{LEFT}+t\t"));
    tty.expect(&["No step was recorded. A step ends when"]);
    tty.quit();
    let (sandbox, _job) = machine();
    let mut tty = Tty::vramscope(&sandbox, &[]);
    tty.expect(DRAWN);
    tty.press("s");
    tty.expect(&["only watched", "Press a to attach."]);
    tty.quit();
}

#[test]
fn the_text_report_speaks_of_steps_only_where_they_differ() {
    let report = |mut story: Story| story.exit(0).sandbox().stdout(&["report", "a.vrs"]);
    assert_says(&report(uneven("Net")), &["! step 31: input [32, 2560], not [32, ~450]"]);
    let runs = [steps([1, 20], [3_000; 2], [450; 2]), evaluation(20, 3, 9_216)];
    assert!(report(job(&runs, &[])).contains("evaluation peaks at 9.0 GiB, and training at 2.9 GiB"));
    // A short last batch and a lighter evaluation need nobody's attention.
    let runs = [steps([1, 20], [3_000; 2], [450; 2]), step(21, 30), evaluation(21, 3, 2_000)];
    assert!(!report(job(&runs, &[])).contains("\n  ! "));
}

/// `cargo test --release --test screen bench_key -- --ignored --nocapture`
#[test]
#[ignore = "a benchmark"]
fn bench_key_to_redraw_with_half_a_million_steps() {
    // As many runs as the history keeps, every other one unusual.
    let pair = |index: u64| {
        let first = index * 2_500 + 1;
        [steps([first, first + 2_498], [3_000, 3_400], [400, 500]), step(first + 2_499, 2_000 + index)]
    };
    let runs: Vec<_> = (0..200).flat_map(pair).collect();
    let sandbox = job(&runs, &[inside(&runs[399], "Net.layers.*.mlp", None)]).exit(0).sandbox();
    let mut tty = Tty::start(&sandbox, &[BINARY, "replay", "a.vrs"], (160, 48));
    for (page, words, keys) in
        [("s", "500000 steps", [LEFT, "U", "+", "-"]), ("S", "Alive at", [LEFT, LEFT, RIGHT, LEFT])]
    {
        tty.press(page);
        tty.expect(&[words]);
        let time = |key: &&str| {
            let (before, began) = (tty.bytes.len(), Instant::now());
            tty.press(key);
            while tty.bytes.len() == before {
                tty.read();
            }
            // Reading ends after this much silence.
            began.elapsed().saturating_sub(Duration::from_millis(20))
        };
        let mut times: Vec<_> = keys.iter().cycle().take(40).map(time).collect();
        times.sort();
        println!("key to redraw on `{page}`: median {:.2?}, worst {:.2?}", times[20], times[39]);
    }
    tty.quit();
}
