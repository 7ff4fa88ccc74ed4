//! `vramscope park`: moves a process's GPU state to host memory.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Context;

use crate::{
    client::{CollectorClient, Request},
    park::{self, Parked, Transition},
};

#[derive(clap::Args)]
pub struct Args {
    /// The process, which must be yours
    #[arg(value_parser = super::pid_parser())]
    pub pid: u32,
    #[arg(long, hide = true)]
    pub worker: bool,
}

pub fn run(&Args { pid, worker }: &Args) -> anyhow::Result<ExitCode> {
    if worker {
        return work(Transition::Park, pid);
    }
    let done = match park::park(pid, None).with_context(|| format!("cannot park process {pid}"))? {
        Parked::Now(bytes) => format!("Parked process {pid}: its {bytes} of GPU memory are in host memory."),
        Parked::Already => format!("Process {pid} is parked already."),
    };
    bring_recording_up_to_date(pid);
    writeln!(io::stdout(), "{done}\nIts CUDA and NVML calls will wait, silently, until `vramscope resume {pid}`.")?;
    Ok(ExitCode::SUCCESS)
}

/// Other commands know a traced job by its recording, which is otherwise up to a second behind.
pub fn bring_recording_up_to_date(pid: u32) {
    if let Err(error) = CollectorClient::of(pid).and_then(|known| known.map(|it| it.ask(&Request::Flush)).transpose()) {
        log::debug!("the recording of process {pid} may lag: {error:#}");
    }
}

/// The worker's error goes to standard output, for the command that started it to show.
pub fn work(transition: Transition, pid: u32) -> anyhow::Result<ExitCode> {
    let Err(error) = transition.run(pid) else { return Ok(ExitCode::SUCCESS) };
    writeln!(io::stdout(), "{error:#}")?;
    Ok(ExitCode::FAILURE)
}
