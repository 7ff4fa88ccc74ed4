//! `vramscope probe`: the probe as a table or JSON.

mod table;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::{bail, ensure};
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    flag,
};

use crate::{
    model::units::Time,
    probe::{self, Options},
    report::json_text,
};

const INTERRUPTED: u8 = 130;

#[derive(clap::Args)]
pub struct Args {
    /// The GPU, numbered as in nvidia-smi [default: the first that CUDA may use]
    #[arg(short = 'o', long = "only", value_name = "GPU")]
    gpu: Option<u32>,
    /// Print one JSON object, at the end
    #[arg(long)]
    json: bool,
    /// Measure the context and no library
    #[arg(long)]
    context_only: bool,
    /// Look for libraries here first: a folder of them, a toolkit or a Python environment
    #[arg(long, value_name = "DIR")]
    lib_dir: Vec<PathBuf>,
    /// Measure the very library files that this process has mapped
    #[arg(short, long)]
    pid: Option<u32>,
    /// How many contexts to make and destroy
    #[arg(long, value_name = "N", default_value_t = Options::default().rounds)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=100))]
    rounds: u32,
    /// How long one library call may take
    #[arg(long, value_name = "TIME", default_value = "30s")]
    step_limit: Time,
    /// Go ahead although memory is short, the GPU is exclusive or another user's job is on it
    #[arg(long)]
    force: bool,
    #[arg(long, hide = true)]
    child: Option<String>,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    if args.child.is_some() {
        return probe::worker::serve().map(|()| ExitCode::SUCCESS);
    }
    let options = options(args)?;
    let concerns = probe::concerns(options.device)?;
    if !args.force && !concerns.reasons.is_empty() {
        let twin = concerns.idle_twin.map(|twin| format!("GPU {twin} is the same model and idle: use -o {twin}. "));
        let (device, reasons) = (options.device, concerns.reasons.join("; "));
        bail!("not probing GPU {device}: {reasons}. {}--force goes ahead anyway", twin.unwrap_or_default());
    }

    let cancel = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        // A second signal ends a probe that is stuck in the driver.
        flag::register_conditional_default(signal, Arc::clone(&cancel))?;
        flag::register(signal, Arc::clone(&cancel))?;
    }
    let (mut out, mut written) = (io::stdout(), Ok(()));
    let mut heading = Some(table::heading(options.device)?);
    let outcome = probe::run(&options, &cancel, |step| {
        if !args.json && written.is_ok() {
            written = write!(out, "{}{}", heading.take().unwrap_or_default(), table::row(step));
            cancel.fetch_or(written.is_err(), Ordering::Relaxed);
        }
    })?;
    written?;
    if args.json {
        write!(out, "{}", json_text(&outcome.json()))?;
    } else {
        write!(out, "{}", table::ending(&outcome))?;
    }
    Ok(if outcome.cancelled { ExitCode::from(INTERRUPTED) } else { ExitCode::SUCCESS })
}

fn options(args: &Args) -> anyhow::Result<Options> {
    for dir in &args.lib_dir {
        ensure!(dir.is_dir(), "--lib-dir {} is not a folder; give the folder that holds the libraries", dir.display());
    }
    if let Some(pid) = args.pid {
        let maps = std::fs::File::open(format!("/proc/{pid}/maps"));
        ensure!(maps.is_ok(), "cannot see what PID {pid} has mapped: it has ended, or is another user's");
    }
    Ok(Options {
        device: args.gpu.unwrap_or_else(probe::default_device),
        lib_dirs: args.lib_dir.clone(),
        mapped_by: args.pid,
        context_only: args.context_only,
        rounds: args.rounds,
        step_limit: args.step_limit,
    })
}
