//! The table, and the pages that keys open.

use super::{
    OWN_PID, Rig,
    script::{GPU, Script, UID, process},
};
use crate::{
    model::{
        record::{Exit, Job, Memory, Origin, Process, Record},
        units::{Bytes, Time},
    },
    probe::{Concerns, Step},
    tui::{ProbeUpdate, ScreenRequest, Source, state::Reply},
};

#[test]
fn eight_gpus_their_ranks_and_the_heaviest_ones_chart_fit_80_by_24() {
    let rig = Rig::new(Source::Watch, Script::ranks());
    (0..8).for_each(|index| rig.shows(&[&format!("{index} H100")]));
    rig.shows(&["58.1/80G", "► 203 3 58.1G", "of 9", "workspace 29.30 29.30", "Rank 3 needs 9.8 GiB more"]);
}

#[test]
fn workers_fold_under_their_parent_until_asked_for() {
    let mut rig = Rig::new(Source::Watch, Script::ranks()).sized(160, 48);
    rig.shows(&["└ python train.py rank 3 · +2 workers, 200 MiB PSS"]);
    rig.hides("└ python loader");
    rig.press("x");
    rig.shows(&["303 dev - - - 0.8G", "└ python loader"]);
}

#[test]
fn a_jobs_sum_counts_the_workers_that_are_no_longer_kept() {
    let mut script = Script::machine(0);
    script.start(process(5, "pool")).at(1_000);
    for pid in 100..500 {
        script.start(Process { parent: Some(5), ..process(pid, "worker") });
    }
    script.at(10_000);
    for pid in 100..500 {
        script.exit(pid, Exit::default());
    }
    script.at(10_001).end();
    let mut rig = Rig::new(Source::Replay, script).sized(160, 48);
    rig.press("←");
    rig.shows(&["+400 workers, ~39.1 GiB PSS", "400 workers ~39.06"]);
}

#[test]
fn a_launcher_compares_its_ranks_and_so_does_any_rank_on_request() {
    for keys in ["↑↑↑↑", "r"] {
        let mut rig = Rig::new(Source::Watch, Script::ranks());
        rig.press(keys);
        rig.shows(&["8 ranks", "rank 2 600 900 24000 20000 0 45500 49500 49500", "24000 30000* 0 55500* 59500"]);
    }
}

#[test]
fn a_gpu_is_stacked_by_process_and_highs_of_different_moments_are_not_added() {
    let mut script = Script::machine(1);
    script.start(process(5, "first")).start(process(6, "second"));
    script.holds(5, GPU, [0, 0, 0, 4_000, 0, 0]).holds(6, GPU, [0, 0, 0, 1_000, 0, 0]).load(0, 5_100);
    script.at(1).holds(5, GPU, [0, 0, 0, 500, 0, 0]).holds(6, GPU, [0, 0, 0, 3_000, 0, 0]).load(0, 3_600).at(60_000);
    let rig = Rig::new(Source::Watch, script);
    rig.shows(&["by process", "total 3.52 4.98", "5 first 0.49 3.91", "6 second 2.93 0.98", "unlisted 0.10 0.10"]);
}

#[test]
fn a_process_on_several_gpus_sums_them_and_charts_each() {
    let mut script = Script::machine(2);
    script.start(process(5, "job")).holds(5, GPU, [512, 0, 0, 0, 0, 0]).holds(
        5,
        Memory::Gpu(1),
        [512, 0, 1024, 0, 0, 0],
    );
    script.at(1_000);
    let mut rig = Rig::new(Source::Watch, script);
    rig.shows(&["5 1+1 2.0G ≥2.0G", "total 1.50 1.50"]);
    rig.press("g");
    rig.shows(&["total 512 512"]);
}

#[test]
fn it_opens_on_a_shared_gpu_and_goes_to_ones_own_process_when_that_dies() {
    let mut script = Script::machine(1);
    script.start(Process { uid: Some(UID + 1), ..process(4, "theirs") }).holds(4, GPU, [0, 0, 9_000, 0, 0, 0]);
    script.start(process(5, "small")).holds(5, GPU, [500, 0, 0, 0, 0, 0]);
    script.start(process(6, "large")).holds(6, GPU, [500, 0, 2_000, 0, 0, 0]).at(1_000);
    let mut rig = Rig::new(Source::Watch, script);
    rig.shows(&["►GPU 0", "Nothing needs attention so far", "4 theirs holds 8.8 GiB."]);

    let mut later = Script::machine(0);
    later.at(2_000).exit(6, Exit { status: None, oom_killed: true }).at(3_000);
    rig.feed.push(std::mem::take(&mut later.records));
    rig.draw();
    rig.shows(&["► 6 0 - 2.4G -", "OOM-killed", "killed: out of memory", "model 1.95 1.95"]);

    later.at(4_000).start(process(7, "again")).holds(7, GPU, [600, 0, 0, 0, 0, 0]);
    rig.feed.push(later.records);
    rig.draw();
    rig.press("\n");
    rig.shows(&["► 7 0"]);
}

#[test]
fn a_runs_own_job_is_listed_first_and_folders_give_way_to_file_names() {
    let mut script = Script::machine(1);
    script.add(Record::Start(Origin { job: Some(Job::default()), ..Origin::default() }));
    script.start(process(4, "bystander")).holds(4, GPU, [0, 0, 9_000, 0, 0, 0]);
    script.start(Process { traced: true, ..process(5, "python /home/dev/projects/vision/fit.py") });
    script.holds(5, GPU, [500, 0, 0, 0, 0, 0]).at(1_000);
    let text = Rig::new(Source::Replay, script).text();
    assert!(text.find("python …/fit.py").unwrap() < text.find("bystander").unwrap(), "{text}");
}

#[test]
fn a_failure_beside_the_peak_keeps_both_captions() {
    let mut script = Script::machine(1);
    script.start(process(5, "job")).at(4_800).holds(5, GPU, [0, 0, 1_024, 0, 0, 0]);
    script.at(4_950).refuse(5, 4_096).at(5_000);
    let mut rig = Rig::new(Source::Watch, script);
    rig.press("0");
    rig.shows(&["peak 1.00 GiB 4.0 GiB refused ▼×"]);
}

#[test]
fn a_figure_that_the_driver_does_not_give_is_not_zero() {
    let mut script = Script::machine(1);
    script.start(Process { unmeasured: vec![0], ..process(5, "job") }).at(1_000);
    Rig::new(Source::Watch, script).shows(&["5 0 n/a n/a 810M", "gives no figure for it"]);
}

#[test]
fn the_filter_narrows_the_table_and_takes_every_letter() {
    let mut rig = Rig::new(Source::Watch, Script::ranks());
    assert_eq!(rig.press("/q"), None);
    rig.shows(&["No process matches"]);
    rig.press("\x1b/TORCH\n");
    rig.shows(&["► 100 -", "/TORCH"]);
    rig.hides("python train.py");
    rig.press("\x1b");
    rig.shows(&["└ python"]);
}

#[test]
fn unattributed_bytes_come_with_every_way_to_place_them() {
    let mut script = Script::machine(1);
    script.start(Process { unreadable: true, ..process(5, "job") }).holds(5, GPU, [0, 0, 0, 0, 0, 2_048]).at(1_000);
    let mut rig = Rig::new(Source::Watch, script);
    rig.shows(&["2.0 GiB is unattributed: no right to read", "p to probe", "sudo", "vramscope run", "model ? ?"]);
    rig.shows(&["To place it: sudo $(which vramscope) attach 5;"]);
    rig.press("w");
    rig.shows(&[
        "import ctypes; ctypes.CDLL(None).prctl(0x59616d61, 777, 0, 0, 0)",
        "It permits",
        "Press p.",
        "sudo $(which vramscope)",
    ]);
    assert!(!rig.state.wants_mouse());
}

#[test]
fn details_give_owners_and_lines_and_a_line_opens() {
    let mut rig = Rig::new(Source::Watch, Script::training());
    rig.press("nn←←\n");
    rig.shows(&["GPU 0 as of 25.0 s", "activations 64 1112", "PyTorch pool 640 128", "+ train.py:30 main 64 1112"]);
    rig.hides("linear.py");
    rig.press("\n");
    rig.shows(&["Enter opens a source line."]);
    rig.press("↓↓↓↓\n");
    rig.shows(&["/home/dev/train.py", "linear.py:125 forward 64 1112", "block of activations 25.0 s old 556"]);
    rig.press("\t");
    rig.shows(&["Host as of", "Resident memory by line", "train.py:30 main ~300 ~300"]);
}

#[test]
fn two_marks_are_compared_earlier_first_whichever_was_picked_first() {
    for keys in ["ncnc", "NcNc"] {
        let mut rig = Rig::new(Source::Watch, Script::training());
        rig.press(keys);
        rig.shows(&[
            "GPU 0 from loaded to freed",
            "total 2856 808 -2048",
            "parameters 2048 0 -2048",
            "context 610 610 0",
        ]);
        rig.shows(&["train.py:12 main 2048 0 -2048"]);
    }
}

fn hear(rig: &mut Rig, update: ProbeUpdate) -> Option<Reply> {
    let reply = rig.state.hear_probe(update, Time::seconds(62));
    rig.draw();
    reply
}

#[test]
fn the_probe_asks_first_and_only_a_yes_or_the_twin_starts_it() {
    for (key, device) in [("y", Some(0)), ("i", Some(5)), ("n", None), ("\n", None), ("p", None)] {
        let mut rig = Rig::new(Source::Watch, Script::training());
        assert_eq!(rig.press("p"), Some(Reply::Request(ScreenRequest::CheckProbe(0))));
        let concerns = Concerns { reasons: vec!["another user's job is on it".into()], idle_twin: Some(5) };
        assert_eq!(hear(&mut rig, ProbeUpdate::Concerns { device: 0, concerns }), None);
        rig.shows(&["another user's job is on it", "i probe GPU 5"]);
        let run = |device| Reply::Request(ScreenRequest::RunProbe { device, mapped_by: Some(4121) });
        assert_eq!(rig.press(key), device.map(run));
    }
}

#[test]
fn a_probe_shows_our_own_memory_and_its_steps_and_can_be_cancelled() {
    let mut rig = Rig::new(Source::Watch, Script::training());
    rig.press("p");
    let concerns = Concerns { reasons: Vec::new(), idle_twin: None };
    assert!(hear(&mut rig, ProbeUpdate::Concerns { device: 0, concerns }).is_some());
    let mut own = Script::machine(0);
    own.at(60_100).start(process(OWN_PID, "vramscope")).holds(OWN_PID, GPU, [518, 0, 0, 0, 0, 0]);
    own.at(60_300).holds(OWN_PID, GPU, [0; 6]).at(61_000);
    rig.feed.push(own.records);
    let step = Step { name: "context".into(), gpu: Some(Bytes::mib(518)), stacks: true, ..Step::default() };
    hear(&mut rig, ProbeUpdate::Step(Box::new(step)));
    rig.shows(&["peak 518 MiB", "own memory", "context 518 MiB n/a n/a ▆▆▆"]);
    assert_eq!(rig.press("\x1b"), Some(Reply::Request(ScreenRequest::CancelProbe)));
    hear(&mut rig, ProbeUpdate::Over(Ok(vec!["Cancelled before the end.".into()])));
    rig.shows(&["Cancelled before the end."]);
    rig.press("\x1b");
    rig.shows(&["► 4121"]);
}

#[test]
fn a_run_shows_its_output_and_asks_before_it_interrupts() {
    let mut rig = Rig::new(Source::Run, Script::training());
    rig.feed.output(b"step 1\n\x1b[31mstep 2\x1b[0m\n");
    assert_eq!(rig.press("\x03"), None);
    rig.shows(&["step 2", "Interrupt the job?"]);
    assert_eq!(rig.press("n"), None);
    assert_eq!(rig.press("\x03y"), Some(Reply::Request(ScreenRequest::InterruptJob)));
    rig.feed.push([Record::End(Time::seconds(61))]);
    assert_eq!(rig.press("\x03"), Some(Reply::Quit));
}

#[test]
fn the_first_page_of_help_has_every_key() {
    let mut rig = Rig::new(Source::Watch, Script::training());
    rig.press("?");
    for binding in crate::tui::keys::GROUPS.into_iter().flat_map(|(_, bindings)| bindings) {
        rig.shows(&[&format!("{} {}", binding.names(), binding.help)]);
    }
}
