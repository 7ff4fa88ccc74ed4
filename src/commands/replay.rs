//! `vramscope replay`: the screen over a snapshot, or a recording that is finished or still coming.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use super::{
    input::Input,
    screen::{self, Looks},
};
use crate::{history::History, model::record::Record, recording, report, tui::Source};

#[derive(clap::Args)]
pub struct Args {
    /// A recording or a PyTorch snapshot; - is standard input. That of a run still going returns to its screen
    #[arg(value_name = "FILE")]
    recording: PathBuf,
    #[command(flatten)]
    looks: Looks,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let path = &args.recording;
    let input = Input::open(path)?;
    let still_coming = || path == Path::new("-") || !path.is_file() || recording::is_live(path);
    if screen::usable() && input.can_grow() && still_coming() {
        screen::follow_recording(input, path, &args.looks)?;
    } else {
        show(Source::Replay, &args.looks, |each| input.read(each))?;
    }
    Ok(ExitCode::SUCCESS)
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
