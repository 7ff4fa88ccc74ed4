//! The key `R`, and the row of a parked process.

use super::{
    Rig,
    script::{GPU, Script, process},
};
use crate::{
    model::{
        record::{Memory, Process, Record},
        units::Bytes,
    },
    tui::{ReleaseProgress, ScreenRequest, Source, state::Reply},
};

fn job(traced: bool) -> Script {
    let mut script = Script::machine(1);
    script.start(Process { traced, ..process(5, "python") }).holds(5, GPU, [518, 0, 0, 0, 2048, 0]);
    script
}

fn request(agreed: Option<&[&'static str]>) -> Reply {
    Reply::Request(ScreenRequest::Release {
        pid: 5,
        agreed: agreed.map(|names| names.iter().map(|&name| name.into()).collect()),
    })
}

#[test]
fn nothing_is_released_until_the_plan_has_been_shown_and_agreed_to() {
    let mut rig = Rig::new(Source::Watch, job(true));
    assert_eq!(rig.press("R"), Some(request(None)));
    rig.feed.release(ReleaseProgress::Working);
    assert_eq!(rig.press("y"), None);
    rig.feed.release(ReleaseProgress::Planned {
        pid: 5,
        text: "  PyTorch pool  2.0 GiB".into(),
        steps: vec!["PyTorch pool".into()],
    });
    rig.draw();
    rig.shows(&["PyTorch pool 2.0 GiB", "Release this memory? y releases it"]);
    assert_eq!(rig.press("ny"), None);
    assert_eq!(rig.press("Ry"), Some(request(Some(&["PyTorch pool"]))));
    rig.feed.release(ReleaseProgress::Over { text: String::new(), failure: Some("it is exiting".into()) });
    assert_eq!(rig.press("y"), None);
    rig.shows(&["! it is exiting"]);
}

#[test]
fn another_processs_plan_is_neither_shown_nor_agreed_to() {
    let mut rig = Rig::new(Source::Watch, job(true));
    rig.feed.release(ReleaseProgress::Planned { pid: 6, text: String::new(), steps: vec!["PyTorch pool".into()] });
    assert_eq!(rig.press("R"), Some(request(None)));
    assert_eq!(rig.press("y"), None);
    rig.shows(&["Asking the job"]);
}

#[test]
fn a_watched_process_is_attached_to_only_after_a_yes_and_a_recording_never() {
    let mut rig = Rig::new(Source::Watch, job(false));
    assert_eq!(rig.press("R"), None);
    rig.shows(&["Process 5 is not traced", "y attaches"]);
    assert_eq!(rig.press("y"), Some(request(None)));
    assert_eq!(Rig::new(Source::Replay, job(true)).press("Ry"), None);
}

#[test]
fn a_parked_process_is_labelled() {
    let mut script = job(false);
    let mut detail = script.at(1_000).holds(5, GPU, [0; 6]).detail(5, Memory::Host, [0, 0, 0, 2600, 0, 0]);
    detail.parked = Bytes::mib(2566);
    script.add(Record::Detail(detail)).at(1_500);
    Rig::new(Source::Watch, script).shows(&["python parked", "vramscope resume 5"]);
}
