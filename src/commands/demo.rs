//! `vramscope demo`: the screen over the bundled recording of a real job.

use std::process::ExitCode;

use super::{replay, screen::Looks};
use crate::{recording, tui::Source};

const RECORDING: &[u8] = include_bytes!("../../assets/demo.vrs");

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    looks: Looks,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    replay::show(Source::Demo, &args.looks, |each| recording::read_from(RECORDING, each))?;
    Ok(ExitCode::SUCCESS)
}
