//! The last row: a question, an answer, or the keys that matter on this page.

use crate::tui::{
    draw::{Canvas, Theme, width_of},
    keys::{Action, Landmark, Way, name_of},
    state::{Drawn, Page, Prompt, Source, Stage, View},
};

pub fn draw(canvas: &mut Canvas, view: &View, drawn: &Drawn) {
    let (state, warning) = (view.state, canvas.theme.warning());
    let (text, style) = match (state.prompt, &state.message, &state.pin) {
        (Some(Prompt::Filter), ..) => {
            let x = canvas.text(1, 0, &format!("/{}_", state.selection.filter), Theme::STRONG);
            canvas.text(x + 2, 0, "PID, user or command. Enter keeps it, Esc clears it.", Theme::FAINT);
            return;
        }
        (Some(Prompt::Interrupt), ..) => {
            ("Interrupt the job? y sends it SIGINT, n goes back, q detaches.".into(), warning)
        }
        (Some(Prompt::Control(control, _, pid)), ..) => (control.question(pid), warning),
        (None, Some(message), _) => (message.clone(), Theme::STRONG),
        (None, None, _) if let Some(question) = state.release_question(view.data) => (question.into(), warning),
        (None, None, Some(pin)) if state.page == Page::Charts => {
            (format!("Comparing from {}: go to another moment (← → n t), then c.", view.name_of(pin.time)), warning)
        }
        (None, None, _) => return draw_hints(canvas, &hints(view, drawn)),
    };
    canvas.text(1, 0, &canvas.theme.spell(&text), style);
}

pub fn draw_hints(canvas: &mut Canvas, hints: &[(String, &str)]) {
    let mut x = 1;
    for (keys, what) in hints {
        let keys = &canvas.theme.spell(keys);
        if x + width_of(keys) + 1 + width_of(what) > canvas.width() {
            break;
        }
        x = canvas.text(x, 0, keys, Theme::STRONG);
        x = canvas.text(x + 1, 0, what, Theme::FAINT) + 2;
    }
}

/// The most useful first, since a narrow screen drops the last.
fn hints(view: &View, drawn: &Drawn) -> Vec<(String, &'static str)> {
    let state = view.state;
    let one = |action, what| (name_of(action), what);
    let two = |first, second, what| (name_of(first) + &name_of(second), what);
    let jump = |landmark, what| one(Action::Jump(landmark, Way::Next), what);
    let (back, help) = (one(Action::Back, "back"), one(Action::Help, "help"));
    let up_down = |what| two(Action::Move(-1), Action::Move(1), what);
    let scrub = two(Action::Scrub(-1), Action::Scrub(1), "scrub");
    let quit = one(Action::Quit, if view.job_is_running() { "detach" } else { "quit" });
    match state.page {
        Page::Details | Page::Compare => {
            let mut hints = vec![back, up_down("move"), one(Action::Switch, "GPU/host")];
            hints.extend(drawn.line.is_some().then(|| one(Action::Open, "open")));
            hints.extend([scrub, jump(Landmark::Mark, "mark"), jump(Landmark::Peak, "peak"), help, quit]);
            hints
        }
        Page::Modules => {
            let mut hints = vec![back, up_down("move")];
            hints.extend(
                drawn.branch.as_ref().map(|(_, is_open)| one(Action::Open, if *is_open { "close" } else { "open" })),
            );
            hints.extend([one(Action::Switch, "next moment"), scrub, jump(Landmark::Mark, "mark"), help, quit]);
            hints
        }
        Page::Steps => vec![
            back,
            two(Action::Scrub(-1), Action::Scrub(1), "step"),
            one(Action::Open, "inside"),
            jump(Landmark::UnusualStep, "next unusual"),
            jump(Landmark::Peak, "highest"),
            two(Action::ZoomIn, Action::ZoomOut, "zoom"),
            help,
            quit,
        ],
        Page::Inside => {
            vec![
                back,
                scrub,
                one(Action::Switch, "other step"),
                jump(Landmark::Peak, "peak"),
                up_down("scroll"),
                help,
                quit,
            ]
        }
        Page::Probe => match state.probe.as_ref().map(|probe| &probe.stage) {
            Some(Stage::Asking(_)) => vec![back],
            Some(Stage::Running) => vec![one(Action::Back, "cancel"), one(Action::Open, "hide"), quit],
            _ => vec![back, up_down("scroll"), one(Action::Probe, "probe again"), quit],
        },
        Page::Help => vec![back, up_down("scroll")],
        Page::References => {
            let mut hints = vec![back, up_down("scroll"), one(Action::Switch, "GPU/host")];
            hints.extend((view.data.is_live() && view.is_following()).then(|| one(Action::Inspect, "inspect again")));
            hints.extend([scrub, jump(Landmark::Mark, "mark"), help, quit]);
            hints
        }
        Page::Why | Page::Output | Page::Release => vec![back, up_down("scroll"), help, quit],
        Page::Charts | Page::Ranks => {
            let pause = one(
                Action::Pause,
                match (state.playhead.playing, view.data.is_live(), view.is_following()) {
                    (true, ..) | (_, true, true) => "pause",
                    (_, true, false) => "resume",
                    (_, false, _) => "play",
                },
            );
            let mut hints = vec![if state.page == Page::Ranks { back } else { quit }, help];
            hints.extend((state.is_of_many && state.page == Page::Charts).then(|| one(Action::Back, "nodes")));
            hints.extend((!view.data.is_live() || !view.is_following()).then(|| pause.clone()));
            hints.push(up_down("select"));
            let listed = view.process().map(|(_, listed)| listed).filter(|it| it.exit.is_none());
            let is_here = view.can_act();
            hints.extend(view.attachable().map(|_| one(Action::Attach, "attach")));
            hints.extend(listed.filter(|_| is_here).map(|_| one(Action::Release, "release")));
            hints.extend((state.source == Source::Watch && !state.is_of_many).then(|| one(Action::Probe, "probe")));
            hints.extend([scrub, two(Action::ZoomIn, Action::ZoomOut, "zoom"), one(Action::Sort(None), "sort")]);
            if view.data.is_live() {
                hints.extend(
                    listed
                        .filter(|_| is_here)
                        .map(|it| one(Action::Park, if view.is_parked(it) { "resume" } else { "park" })),
                );
                let is_attached = listed.is_some_and(|it| it.process.traced) && state.source == Source::Watch;
                hints.extend(is_attached.then(|| one(Action::Detach, "detach")));
                hints.extend(view.is_following().then_some(pause));
            } else {
                hints.extend([jump(Landmark::Peak, "peak"), jump(Landmark::Mark, "next mark")]);
                hints.push(two(Action::Slower, Action::Faster, "speed"));
            }
            hints.extend([one(Action::Mark, "mark"), one(Action::Compare, "compare")]);
            hints.push(one(Action::Filter, "filter"));
            hints
        }
    }
}
