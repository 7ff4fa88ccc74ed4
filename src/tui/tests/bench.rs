//! `cargo test --release --lib bench_key -- --ignored --nocapture`

use std::time::Instant;

use ratatui::backend::{Backend, CrosstermBackend};

use super::{
    Rig,
    script::{GPU, Script, process},
};
use crate::{
    model::record::{Memory, Record},
    tui::Source,
};

/// From the key to the bytes for the terminal.
fn time_keys(rig: &mut Rig, name: &str, keys: &str) {
    let mut times = Vec::new();
    for key in keys.chars().cycle().take(keys.chars().count() * 20) {
        let (before, began) = (rig.buffer.clone(), Instant::now());
        rig.press(&key.to_string());
        CrosstermBackend::new(Vec::new()).draw(before.diff_iter(&rig.buffer)).unwrap();
        times.push(began.elapsed());
    }
    times.sort();
    println!("{name:<28} median {:>9.2?}  worst {:>9.2?}", times[times.len() / 2], times[times.len() - 1]);
}

#[test]
#[ignore = "a benchmark"]
fn bench_key_to_redraw_with_a_day_of_history() {
    let mut rig = Rig::new(Source::Watch, Script::training()).sized(160, 48);
    let mut script = Script::machine(0);
    for millis in (60_000..86_400_000).step_by(10) {
        let workspace = millis * 7 % 1_900;
        let sizes = [610, 198, 2_048, workspace, 2_000 - workspace + millis / 3_000_000, 0];
        let sample = script.at(millis).sample(4121, GPU, sizes);
        script.add(Record::Sample(sample));
        if millis % 1_000 == 0 {
            script.holds(4121, GPU, sizes).holds(4121, Memory::Host, sizes).load(0, 5_000 + workspace);
        }
        if millis % 600_000 == 0 {
            script.mark("epoch");
        }
        rig.feed.push(script.records.drain(..));
    }
    rig.press("0");
    println!("key to redraw at 160x48, one job sampled every 10 ms for a day:");
    for (name, keys) in [
        ("  scrub", "←←←→"),
        ("  zoom", "+++---"),
        ("  details", "\n↓\x1b"),
        ("  GPU by process", "\t"),
        ("  next peak and mark", "tn"),
        ("  next finding", "f"),
    ] {
        time_keys(&mut rig, name, keys);
    }
    rig.shows(&["4121"]);
}

#[test]
#[ignore = "a benchmark"]
fn bench_key_to_redraw_by_number_of_processes() {
    for count in [10, 100, 1_000] {
        let mut script = Script::machine(16);
        for pid in 1..=count {
            script.start(process(pid, "python job.py")).holds(
                pid,
                Memory::Gpu(pid % 16),
                [500, 0, pid.into(), 0, 0, 0],
            );
        }
        script.at(60_000);
        let mut rig = Rig::new(Source::Watch, script).sized(160, 48);
        time_keys(&mut rig, &format!("select, {count} processes"), "↓↓↑↑");
        rig.shows(&["python job.py"]);
    }
}
