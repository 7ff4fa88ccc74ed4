//! Puts the screen on a source: this machine, a run, or a recording.

pub mod actions;
mod job;
mod prober;

use std::{
    io::{self, IsTerminal},
    path::Path,
    sync::{Arc, Mutex, mpsc},
    thread,
};

use anyhow::Context;
use signal_hook::low_level::emulate_default_handler;

use self::prober::Prober;
use super::{NO_THREAD, filters::Filters, input::Input};
use crate::{
    collector::live::Live,
    history::History,
    os::{host_name, lock::lock},
    recording::Writer,
    tui::{Feed, Screen, ScreenExit, ScreenRequest, Source, Theme},
};

#[derive(Clone, Debug, clap::Args)]
pub struct Looks {
    /// Draw with ASCII characters only
    #[arg(long)]
    pub ascii: bool,
}

impl Looks {
    pub fn screen(&self) -> Screen {
        Screen::new(Theme::detect(self.ascii, |name| std::env::var(name).ok()))
    }
}

/// How things stood when the screen of a run closed.
#[derive(Clone, Copy, Debug)]
pub struct Left {
    pub is_recording: bool,
    /// The user had interrupted the job with Ctrl-C.
    pub interrupted: bool,
}

/// Whether standard output is a terminal that can be drawn on.
pub fn usable() -> bool {
    io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

pub fn watch(filters: &Filters, recorder: Option<Writer>, looks: &Looks) -> anyhow::Result<()> {
    let screen = looks.screen();
    let recorder = Arc::new(Mutex::new(recorder.map(Ok)));
    let (feed, shared) = (screen.feed(), Arc::clone(&recorder));
    let live = Arc::new(Live::start(filters.checked()?, filters.interval, move |records| {
        let mut recorder = lock(&shared);
        if let Some(Ok(writer)) = recorder.as_mut()
            && let Err(error) = records.iter().try_for_each(|record| writer.write(record))
        {
            feed.notice("record", format!("The recording has stopped: {error}. Watching goes on."));
            *recorder = Some(Err(error));
        }
        feed.push(records);
        feed.change(History::age);
    })?);

    let feed = screen.feed();
    hold_attaches(screen.feed());
    let mut prober = Prober::new(screen.feed(), Arc::clone(&live));
    let ending = screen.run(Source::Watch, |request| match request {
        ScreenRequest::CheckProbe(device) => prober.check(device),
        ScreenRequest::RunProbe { device, mapped_by } => prober.start(device, mapped_by),
        ScreenRequest::CancelProbe => prober.cancel(),
        request => actions::carry_out(request, Some(&live), actions::tell(feed.clone())),
    });
    prober.stop();
    live.stop();
    let recorder = lock(&recorder).take();
    recorder.map(|writer| writer?.finish()).transpose().context("the recording is incomplete")?;
    pass_on_signal(ending?);
    Ok(())
}

/// The screen of `vramscope run`. It stays after the job has ended, until the user leaves.
pub fn follow_run(screen: Screen, recording: &Path) -> anyhow::Result<Left> {
    let (feed, mut interrupted) = (screen.feed(), false);
    follow(Input::open(recording)?, &feed)?;
    show_run(screen, &mut interrupted)?;
    Ok(Left { is_recording: feed.is_live(), interrupted })
}

/// Shows a recording that is still being written. That of a run on this machine gets the run's own screen.
pub fn follow_recording(input: Input, path: &Path, looks: &Looks) -> anyhow::Result<()> {
    let screen = looks.screen();
    follow(input, &screen.feed())?;
    if screen.feed().with_history(|history| history.origin.host == host_name()) {
        hold_attaches(screen.feed());
    }
    let own_run = path.is_file() && job::is_ours(path, &screen.feed());
    pass_on_signal(if own_run { show_run(screen, &mut false)? } else { screen.run(Source::Replay, drop)? });
    Ok(())
}

/// Ends as a program that the signal killed, now that the terminal is restored, so that a shell sees why.
pub fn pass_on_signal(ending: ScreenExit) {
    if let ScreenExit::Signal(signal) = ending {
        let _ = emulate_default_handler(signal);
    }
}

fn hold_attaches(feed: Feed) {
    actions::hold_attaches(move || actions::traced_pids(&feed));
}

fn show_run(screen: Screen, interrupted: &mut bool) -> anyhow::Result<ScreenExit> {
    let feed = screen.feed();
    job::tail_output(&feed)?;
    screen.run(Source::Run, |request| match request {
        ScreenRequest::InterruptJob => {
            *interrupted = true;
            job::interrupt(&feed);
        }
        ScreenRequest::Mark(name) => job::mark(name, &feed),
        request => actions::carry_out(request, None, actions::tell(feed.clone())),
    })
}

/// Feeds a recording in from a thread, and returns once it has begun. Until then the terminal is left alone:
/// an error is best printed plainly, and an `ssh` at the other end of a pipe may be asking for a password.
fn follow(input: Input, feed: &Feed) -> anyhow::Result<()> {
    let (feed, (begun, beginning)) = (feed.clone(), mpsc::channel());
    let work = move || {
        let mut begun = Some(begun);
        let outcome = input.follow(|records| {
            if !records.is_empty() {
                feed.push(records);
                begun.take().map(|begun| begun.send(Ok(())));
            }
            true
        });
        feed.close();
        match (begun, outcome) {
            (Some(begun), outcome) => drop(begun.send(outcome)),
            (None, Err(error)) => feed.notice("follow", format!("{error:#}")),
            (None, Ok(())) => {}
        }
    };
    thread::Builder::new().name("follow".into()).spawn(work).context(NO_THREAD)?;
    beginning.recv()?
}
