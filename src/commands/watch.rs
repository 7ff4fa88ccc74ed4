//! `vramscope` with no command: the live view, or one reading where there is no terminal for it.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::ensure;

use super::{
    filters::Filters,
    many, once,
    record::discard_if_mistaken,
    screen::{self, Looks},
};
use crate::{nodes::NodeArgs, recording::Writer};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    filters: Filters,
    /// Print one reading and exit, as happens when the output is piped
    #[arg(short = '1', long)]
    once: bool,
    /// Print one reading as JSON
    #[arg(long)]
    json: bool,
    /// Also record what is seen into this file
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// Let --record replace a file that exists
    #[arg(long, requires = "record")]
    force: bool,
    #[command(flatten)]
    looks: Looks,
    #[command(flatten)]
    nodes: NodeArgs,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    if let Some(launcher) = args.nodes.launcher()? {
        ensure!(
            args.record.is_none(),
            "--record is for one machine; record a job with `vramscope run --record FOLDER/`"
        );
        if args.once || args.json || !screen::usable() {
            many::once(&launcher, &args.filters, args.json)?;
        } else {
            many::watch(&launcher, &args.filters, &args.looks)?;
        }
        return Ok(ExitCode::SUCCESS);
    }
    // Before the recording is made, so that a mistyped PID leaves no file behind.
    args.filters.checked()?;
    ensure!(
        args.record.as_deref() != Some(Path::new("-")),
        "--record needs a file; `vramscope record -` writes to a pipe"
    );
    let record = args.record.as_ref().map(|path| Writer::create(path, args.force)).transpose()?;
    if args.once || args.json || !screen::usable() {
        let tidy = |error: &_| args.record.iter().for_each(|file| discard_if_mistaken(file, error));
        once::run(&args.filters, args.json, record).inspect_err(tidy)?;
    } else {
        screen::watch(&args.filters, record, &args.looks)?;
    }
    Ok(ExitCode::SUCCESS)
}
