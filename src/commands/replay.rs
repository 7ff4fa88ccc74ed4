//! `vramscope replay`: the screen over a snapshot, or a recording that is finished or still coming.

use std::{
    ffi::OsString,
    io::{self, Write},
    path::Path,
    process::ExitCode,
    sync::mpsc,
    thread,
};

use anyhow::{Context, ensure};

use super::{
    NO_THREAD,
    input::Input,
    screen::{self, Looks},
    tasks::Tasks,
};
use crate::{
    history::History,
    model::record::Record,
    recording,
    report::{self, Overview},
    tui::{ScreenRequest, Source},
};

#[derive(clap::Args)]
pub struct Args {
    /// A recording or a PyTorch snapshot; - is standard input. That of a run still going returns to its screen. Several files, or a folder, are one job [default: the last job]
    #[arg(value_name = "FILE")]
    files: Vec<OsString>,
    #[command(flatten)]
    looks: Looks,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let tasks = Tasks::of(&args.files)?;
    ensure!(tasks.moment.is_none(), "there is no such file; `replay` takes no mark or rank after a file's name");
    let Some(path) = tasks.only() else {
        return show_job(tasks, &args.looks).map(|()| ExitCode::SUCCESS);
    };
    let input = Input::open(path)?;
    let still_coming = || path == Path::new("-") || !path.is_file() || recording::is_live(path);
    if screen::usable() && input.can_grow() && still_coming() {
        screen::follow_recording(input, path, &args.looks)?;
    } else {
        show(Source::Replay, &args.looks, |each| input.read(each))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Only the task that is selected is in memory. It is read on a thread, so that keys do not wait for it.
fn show_job(tasks: Tasks, looks: &Looks) -> anyhow::Result<()> {
    let cluster = tasks.cluster()?;
    if !screen::usable() {
        let history = tasks.load(&cluster, cluster.focus().context("no process was recorded")?.0)?;
        let overview = Overview { cluster: &cluster, gaps: tasks.gaps(&cluster) };
        return Ok(write!(io::stdout(), "{}", overview.text(&history, &[]))?);
    }
    let mut screen = looks.screen();
    let (sources, (sender, wanted)) = (screen.sources(), mpsc::channel());
    let feeds: Vec<_> = cluster.outlines.iter().map(|_| sources.add()).collect();
    feeds.iter().for_each(crate::tui::Feed::close);
    sources.show(cluster);
    let load = move || {
        let mut shown: Option<usize> = None;
        while let Ok(first) = wanted.recv() {
            let source = wanted.try_iter().last().unwrap_or(first);
            shown.replace(source).inspect(|&former| feeds[former].replace(History::default(), true));
            feeds[source].replace(tasks.load(&sources.cluster(), source).unwrap_or_default(), true);
        }
    };
    thread::Builder::new().name("load".into()).spawn(load).context(NO_THREAD)?;
    screen::pass_on_signal(screen.run_with_sources(Source::Replay, |source, request| {
        let _ = (request == ScreenRequest::Load).then(|| sender.send(source));
    })?);
    Ok(())
}

/// Shows what `read` gives: on the screen, or as the text report where there is no terminal.
pub fn show(
    source: Source,
    looks: &Looks,
    read: impl FnOnce(&mut dyn FnMut(Record)) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    if !screen::usable() {
        let mut history = History::default();
        read(&mut |record| history.apply(record))?;
        let label = if source == Source::Demo { "Demo: a recording of a real job.\n" } else { "" };
        return Ok(write!(io::stdout(), "{label}{}", report::text(&history, &[]))?);
    }
    let screen = looks.screen();
    let feed = screen.feed();
    read(&mut |record| feed.push([record]))?;
    feed.close();
    screen::pass_on_signal(screen.run(source, drop)?);
    Ok(())
}
