//! Who holds the memory: on its own page, under the charts, and in the comparison. Also a job's host memory.

use super::{
    Rig,
    script::{GPU, Script, process},
};
use crate::{
    model::{
        record::{Memory, Name, Place, Pool, Process, Record, Reference, ReferenceKind, References, Suspicion},
        units::Bytes,
    },
    tui::{ScreenRequest, Source, state::Reply},
};

fn entry(size: u64, names: &[&str]) -> Reference {
    let name = |name: &&str| Name { expression: (*name).into(), kind: ReferenceKind::Variable, ..Name::default() };
    Reference {
        names: names.iter().map(name).collect(),
        kind: ReferenceKind::Variable,
        bytes: Bytes::mib(size),
        tensors: 8,
        shape: Some("float32[8192, 8192]".into()),
        uniform: true,
        place: Some(Place::new("/home/dev/train.py", 12, "main")),
        ..Reference::default()
    }
}

fn inspect(script: &mut Script, entries: Vec<Reference>, ran_on: bool) -> &mut Script {
    let mut detail = script.detail(5, GPU, [518, 0, 2048, 700, 0, 0]);
    detail.pools = vec![Pool::default()];
    detail.references = Some(References { time: detail.sample.time, entries, ran_on, ..References::default() });
    script.add(Record::Detail(detail))
}

/// A model with an optimizer at 1 s, and the optimizer alone at 2 s.
fn deleted_model(ran_on: bool) -> Script {
    let mut script = Script::machine(1);
    script.start(Process { traced: true, ..process(5, "python") }).holds(5, GPU, [518, 0, 0, 0, 0, 0]);
    let parameters =
        |names| Reference { owner: "parameters".into(), module: Some("Sequential".into()), ..entry(2048, names) };
    let pair = || entry(700, &["first", "second"]);
    inspect(script.at(1_000), vec![parameters(&["model", "adam"]), pair()], false).mark("made");
    let orphaned = Reference { suspicion: Some(Suspicion::ModuleGone), ..parameters(&["adam"]) };
    inspect(script.at(2_000), vec![orphaned, pair()], ran_on).mark("deleted").at(2_500);
    script
}

#[test]
fn the_holder_and_its_remedy_lead_the_findings_at_80_by_24() {
    for source in [Source::Watch, Source::Run] {
        let rig = Rig::new(source, deleted_model(false));
        rig.shows(&[
            "2.0 GiB is held by adam: parameters of a deleted Sequential",
            "→ del adam; then torch.cuda.empty_cache()",
        ]);
        let text = rig.text();
        assert!(
            text.find("CUDA context").is_none_or(|context| context > text.find("first and second").unwrap()),
            "{text}"
        );
    }
}

#[test]
fn a_long_finding_is_cut_before_its_remedy_is() {
    let mut script = deleted_model(false);
    let suspect = |name| Reference { suspicion: Some(Suspicion::OutlivedFunction), ..entry(900, &[name]) };
    inspect(&mut script, ["logits", "hidden_states", "attention"].map(suspect).into(), false);
    let rig = Rig::new(Source::Run, script);
    rig.shows(&["900 MiB is held by logits", "torch.cuda.empty_cache()."]);
    rig.sized(80, 18).shows(&["900 MiB is held by logits", "torch.cuda.empty_cache()."]);
}

#[test]
fn the_page_gives_each_entry_and_asks_a_live_traced_job_again() {
    let mut rig = Rig::new(Source::Run, deleted_model(false));
    assert_eq!(rig.press("i"), Some(Reply::Request(ScreenRequest::Inspect(5))));
    rig.shows(&[
        "Who holds it on GPU 0?",
        "inspecting",
        "2048 adam",
        "→ del adam",
        "8 × float32[8192, 8192], from train.py:12",
    ]);
    rig.shows(&["700 first and second", "→ del first, second", "until torch.cuda.empty_cache()"]);
    assert_eq!(rig.press("i"), Some(Reply::Request(ScreenRequest::Inspect(5))));
    assert_eq!(rig.press("ni"), None);
    rig.shows(&["2048 model and adam", "parameters of Sequential"]);
}

#[test]
fn a_replay_or_a_watched_process_is_not_asked_and_the_page_says_why() {
    assert_eq!(Rig::new(Source::Replay, deleted_model(false)).press("i"), None);
    let mut rig = Rig::new(Source::Watch, Script::ranks());
    assert_eq!(rig.press("i"), None);
    rig.shows(&["Only a traced job"]);
}

#[test]
fn stale_names_show_their_age_and_no_statement() {
    let mut script = deleted_model(true);
    script.at(62_000);
    let mut rig = Rig::new(Source::Watch, script);
    rig.hides("del adam");
    rig.hides("del first");
    rig.press("i");
    rig.shows(&["2048 adam", "ran on for 1m 00s", "inspect again"]);
    rig.hides("del adam");
    rig.hides("del first");
}

#[test]
fn a_comparison_shows_bytes_passing_from_one_set_of_names_to_another() {
    let mut rig = Rig::new(Source::Watch, deleted_model(false));
    rig.press("ncnc");
    rig.shows(&["by who holds it", "model and adam 2048 0 -2048", "adam 0 2048 +2048"]);
}

#[test]
fn a_parent_charts_its_whole_job_by_pss_against_the_limit() {
    let mut script = Script::machine(0);
    let host_limit = Some(Bytes::gib(2));
    script.start(Process { host_limit, ..process(5, "python") });
    for pid in [6, 7] {
        script.start(Process { parent: Some(5), ..process(pid, "loader") });
    }
    script.at(5_000);
    let mut detail = script.detail(7, Memory::Host, [90, 400, 0, 300, 20, 0]);
    (detail.pss, detail.pss_estimated) = (Some(Bytes::mib(700)), true);
    script.add(Record::Detail(detail)).at(6_000);
    Rig::new(Source::Watch, script).shows(&[
        "limit 2.0 GiB",
        "job's PSS ~900 ~900",
        "7 loader ~700 ~700",
        "5 python 100 100",
    ]);
}

#[test]
fn attaching_is_asked_about_first_and_only_in_the_live_view() {
    let mut rig = Rig::new(Source::Watch, Script::ranks());
    for key in ["a", "i"] {
        assert_eq!(rig.press(key), None);
        rig.shows(&["Load the tracer into process"]);
        assert_eq!(rig.press("ny"), None);
        assert!(matches!(
            rig.press(&format!("{key}y")),
            Some(Reply::Request(ScreenRequest::Control(crate::tui::Control::Attach, _)))
        ));
    }
    let mut asked = Rig::new(Source::Watch, Script::ranks());
    asked.press("i");
    asked.shows(&["Press y to attach."]);
    asked.press("n");
    asked.shows(&["Press a to attach."]);
    assert_eq!(Rig::new(Source::Replay, Script::ranks()).press("ay"), None);
    let mut traced = Rig::new(Source::Watch, deleted_model(false));
    assert_eq!(traced.press("a"), None);
    traced.shows(&["traced already"]);
}

#[test]
fn without_rights_no_attach_is_offered_but_the_command_that_has_them() {
    let rig = |uid| {
        let mut script = Script::machine(1);
        script.start(Process { unreadable: true, ..process(5, "job") }).holds(5, GPU, [0, 0, 0, 0, 0, 2_048]).at(1_000);
        let mut rig = Rig::new(Source::Watch, script).sized(160, 48);
        rig.state.uid = uid;
        rig
    };
    rig(1_000).hides("a attach");
    for (key, command) in [("a", "attach"), ("i", "inspect"), ("M", "attach")] {
        for (uid, advice) in [(1_000, &*format!("`sudo $(which vramscope) {command} 5`")), (0, "SYS_PTRACE")] {
            let mut rig = rig(uid);
            assert_eq!(rig.press(key), None);
            rig.shows(&["No right to attach", advice]);
            assert_eq!(rig.press("y"), None);
        }
    }
}

#[test]
fn a_jobs_legend_says_when_it_leaves_processes_out() {
    let mut script = Script::machine(1);
    script.start(process(5, "python")).holds(5, GPU, [0, 0, 0, 0, 0, 2_048]);
    for pid in 6..=10 {
        script.start(Process { parent: Some(5), ..process(pid, &format!("helper{pid}")) });
    }
    script.at(5_000);
    let rig = Rig::new(Source::Watch, script);
    rig.shows(&["job's PSS 600 600", "MiB, top "]);
    rig.sized(160, 48).hides("MiB, top ");
}

#[test]
fn an_answer_about_the_host_brings_its_line_and_its_page() {
    let mut script = deleted_model(false);
    inspect(script.at(3_000), vec![entry(700, &["batch"])], false);
    let place = Place { source: "rows = read(path)".into(), ..Place::new("/home/dev/load.py", 7, "main") };
    let cache = Reference { suspicion: Some(Suspicion::Cache), place: Some(place), ..entry(900, &["lookup"]) };
    let mut detail = script.detail(5, Memory::Host, [90, 400, 0, 1000, 0, 0]);
    detail.references = Some(References { time: detail.sample.time, entries: vec![cache], ..References::default() });
    script.add(Record::Detail(detail));
    let mut rig = Rig::new(Source::Run, script);
    rig.shows(&["Host: 900 MiB is held by lookup", "from load.py:7.", "! host still-referenced"]);
    rig = rig.sized(120, 35);
    rig.shows(&["load.py:7 | rows = read(path)"]);
    rig.press("i");
    rig.shows(&["Who holds it on the host?", "900 lookup", "load.py:7 | rows = read(path)"]);
    rig.press("\t");
    rig.shows(&["Who holds it on GPU 0?", "700 batch"]);
}
