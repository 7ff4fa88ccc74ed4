//! What gets the room on the first screen, and what its figures claim.

use super::{
    Rig,
    script::{GPU, Script, process},
};
use crate::{
    model::{
        bands::Band,
        record::{Exit, Job, Origin, Process, Record, owner},
    },
    tui::{
        ScreenRequest, Source,
        state::{Reply, View, advice},
    },
};

/// A run of PID 5 that imports for 20 s, beside larger neighbours.
fn run(neighbours: u32) -> Script {
    let mut script = Script::machine(1);
    script.add(Record::Start(Origin { job: Some(Job { pid: 5, ..Job::default() }), ..Origin::default() }));
    script.start(Process { traced: true, ..process(5, "python train.py") });
    for pid in 100..100 + neighbours {
        script.start(process(pid, "neighbour")).holds(pid, GPU, [0, 0, 0, 0, 0, 9_000]);
    }
    script.at(20_000).holds(5, GPU, [600, 200, 1_000, 2_000, 0, 0]).load(0, 3_800 + 9_000 * u64::from(neighbours));
    script.at(30_000);
    script
}

fn first_charted(rig: &Rig) -> u64 {
    View::new(&rig.state, &rig.feed.lock()).window(40).from.0 / 1_000_000
}

#[test]
fn the_chart_starts_with_the_gpu_until_more_is_asked_for() {
    for keys in ["0", "-", "⇱"] {
        let mut rig = Rig::new(Source::Run, run(0));
        assert_eq!(first_charted(&rig), 19);
        rig.press(keys);
        assert_eq!(first_charted(&rig), 0, "{keys}");
    }
}

#[test]
fn a_tall_screen_lists_the_neighbours_and_the_gpus_chart_names_the_own_job() {
    let mut rig = Rig::new(Source::Run, run(6)).sized(160, 48);
    rig.shows(&["100 dev", "105 dev"]);
    rig.press("\t");
    rig.shows(&["5 train.py 3.71", "2 more, rest"]);
}

#[test]
fn a_failure_has_its_headline_and_remedy_at_80_by_24_beside_any_neighbours() {
    for (source, neighbours) in [(Source::Run, 0), (Source::Run, 8), (Source::Replay, 8)] {
        let mut script = run(neighbours);
        script.refuse(5, 70_000).at(31_000).exit(5, Exit { status: Some(1), oom_killed: false }).end();
        let rig = Rig::new(source, script);
        let failure = advice::in_brief(&View::new(&rig.state, &rig.feed.lock())).remove(0);
        let shown = rig.text().split_whitespace().collect::<String>();
        let remedy = format!("→{}", failure.remedy).split_whitespace().collect::<String>();
        assert!(shown.contains(&remedy), "{}", rig.text());
        rig.shows(&["! 68.4 GiB was refused by PyTorch", "! out of memory"]);
    }
}

#[test]
fn a_healthy_job_gets_its_make_up_and_its_notes_are_on_the_full_page() {
    let mut rig = Rig::new(Source::Run, run(0));
    rig.shows(&["on GPU 0: context 600 MiB, libraries 200 MiB"]);
    rig.hides("→ A framework");
    rig.press("w");
    rig.shows(&["context: 600 MiB on GPU 0", "library-state: 200 MiB on GPU 0"]);
}

#[test]
fn a_run_records_a_mark_of_now_under_a_new_number() {
    let mut script = run(0);
    script.mark("mark 3");
    let mut rig = Rig::new(Source::Run, script);
    assert_eq!(rig.press("m"), Some(Reply::Request(ScreenRequest::Mark("mark 4".into()))));
    assert_eq!(rig.press("←m"), None);
}

/// PyTorch's counters are read, and from `probed` on there is an estimate of the context.
fn watched(probed: bool) -> Rig {
    let mut script = Script::machine(1);
    script.start(process(5, "python serve.py"));
    let mut hold = |millis, sizes: [u64; 6]| {
        let mut detail = script.at(millis).detail(5, GPU, sizes);
        detail.owners.iter_mut().filter(|it| it.band == Band::Model).for_each(|it| it.name = owner::LONG_LIVED.into());
        if sizes[0] > 0 {
            detail.sample.estimated.insert(Band::Context);
        }
        script.add(Record::Detail(detail));
    };
    hold(0, [0, 0, 9_000, 0, 0, 800]);
    if probed {
        hold(5_000, [600, 200, 9_000, 0, 0, 0]);
    }
    script.at(10_000);
    Rig::new(Source::Watch, script).sized(120, 35)
}

#[test]
fn only_what_cannot_be_seen_is_unknown() {
    let rig = watched(false);
    rig.shows(&[
        "~context and libraries ~0.78 ~0.78",
        "unattributed 0 0",
        "workspace 0 0",
        "cached 0 0",
        "model or KV 8.79",
        "model ? ?",
    ]);
    rig.shows(&["~8.8 GiB of model is all that is long-lived: weights, but also a KV cache or a leak."]);
}

#[test]
fn a_probes_estimate_applies_to_the_time_before_it_too() {
    let mut rig = watched(true);
    let plot = rig.state.drawn.plot.unwrap();
    let column =
        |x: i32| (1..8).map(|y| rig.buffer[((plot.x + x) as u16, (plot.y + y) as u16)].clone()).collect::<Vec<_>>();
    assert_eq!(column(2), column(plot.width - 3));
    rig.press("⇱");
    rig.shows(&["context ~0.59 ~0.59", "libraries ~0.20", "unattributed 0 0"]);
}
