//! The tree of modules, the steps, and the job's own cap.

use super::{
    Rig,
    script::{GPU, Script, process},
};
use crate::{
    model::{
        record::{ModuleUse, Need, Process, Record, Steps},
        units::Bytes,
    },
    tui::Source,
};

/// The blocks' feeds hold `feed` MiB of activations, and their mixes a tenth of that.
fn step(script: &mut Script, feed: u64, compiled: bool) -> &mut Script {
    let module = |name: &str, weights: u64, activations: u64| ModuleUse {
        name: name.into(),
        weights: Bytes::mib(weights),
        gradients: Bytes::mib(weights),
        optimizer: Bytes::mib(2 * weights),
        activations: Bytes::mib(activations),
        compiled: compiled && name == "Net.blocks.*",
        ..ModuleUse::default()
    };
    let all = feed + feed / 10;
    let mut detail = script.detail(5, GPU, [500, 0, 400, all, 0, 0]);
    detail.modules = Some(vec![
        module("Net", 100, all),
        module("Net.blocks", 100, all),
        module("Net.blocks.*", 100, all),
        module("Net.blocks.*.feed", 80, feed),
        module("Net.blocks.*.feed.up", 80, feed / 4),
        module("Net.blocks.*.feed.act", 0, feed / 4 * 3),
        module("Net.blocks.*.mix", 20, feed / 10),
        module("Net.blocks.*.mix.left", 10, 0),
    ]);
    detail.lines[0].is_entry_point = true;
    detail.steps = Some(Steps {
        finished: 7,
        needs: vec![Need { fixed: Bytes::mib(900), scaling: Bytes::mib(2200) }],
        ..Steps::default()
    });
    detail.cap = Some(Bytes::mib(5_644));
    script.add(Record::Detail(detail.clone())).add(Record::Peak(detail))
}

fn training(compiled: bool) -> Script {
    let mut script = Script::machine(1);
    script.start(Process { traced: true, ..process(5, "python") }).holds(5, GPU, [500, 0, 0, 0, 0, 0]);
    step(step(script.at(5_000), 2_000, compiled).at(6_000), 40, compiled).at(7_000);
    script
}

#[test]
fn one_key_opens_the_tree_at_the_heaviest_branch_of_the_peak() {
    let mut rig = Rig::new(Source::Run, training(false));
    rig.shows(&["6 Modules", "7 steps finished. At this batch you need 3.0 GiB", "own cap 6.00 GiB"]);
    rig.press("M");
    rig.shows(&[
        "[peak in use, 5.0 s]",
        "- blocks.* 100 100 200 2200 2600",
        "act 0 0 0 1500 1500",
        "+ mix 20 20 40 200 280",
        "about 2.3 times the batch",
    ]);
    rig.hides("left");
    rig.press("↓↓\n");
    rig.shows(&["left 10 10 20 0 40", "(itself) 10 10 20 200 240"]);
    rig.press("\t");
    rig.shows(&["[now, 6.0 s]", "act 0 0 0 30 30", "left"]);
}

#[test]
fn the_tree_opens_at_a_failure_and_follows_the_cursor_once_that_moves() {
    let mut script = training(false);
    step(&mut script, 1_000, false).refuse(5, 9_000).at(8_000);
    let mut rig = Rig::new(Source::Run, script);
    rig.press("M");
    rig.shows(&["[failure, 7.0 s]", "act 0 0 0 750 750"]);
    rig.hides("batch fits");
    rig.press("t");
    rig.shows(&["[cursor, 5.0 s]", "act 0 0 0 1500 1500"]);
}

#[test]
fn a_compiled_unit_is_said_to_be_one() {
    let mut rig = Rig::new(Source::Run, training(true));
    rig.press("M");
    rig.shows(&["blocks.* compiled", "Net.blocks.* is compiled: activations are known by compiled unit"]);
}

#[test]
fn details_lead_with_the_modules_and_an_entry_point_starts_open() {
    let mut rig = Rig::new(Source::Run, training(false));
    rig.press("\n");
    rig.shows(&["feed.act 30 1500"]);
    let mut script = training(false);
    let mut detail = script.detail(5, GPU, [500, 0, 0, 9_000, 0, 0]);
    detail.lines[0].is_entry_point = true;
    script.add(Record::Detail(detail.clone())).add(Record::Peak(detail));
    let mut rig = Rig::new(Source::Replay, script).sized(160, 48);
    rig.shows(&["linear.py:125 forward 8.79 8.79"]);
    rig.press("\n");
    rig.shows(&["- train.py:30 main 9000", "linear.py:125 forward 9000"]);
}

#[test]
fn a_process_with_no_modules_says_why() {
    let mut rig = Rig::new(Source::Replay, Script::training());
    rig.press("M\t\n↓");
    rig.shows(&["No torch.nn.Module of this process"]);
}
