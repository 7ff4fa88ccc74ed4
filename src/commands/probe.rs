//! `vramscope probe`: the probe as a table or JSON. Also joins its stored result to a TensorRT log.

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
    probe::{self, Cost, Options, Outcome, Status, Step, baseline},
    report::json_text,
    tensorrt,
    text::printable,
    units::{Bytes, Time},
};

const WIDTH: usize = 80;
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
    let mut heading = Some(heading(options.device)?);
    let outcome = probe::run(&options, &cancel, |step| {
        if !args.json && written.is_ok() {
            written = write!(out, "{}{}", heading.take().unwrap_or_default(), row(step));
            cancel.fetch_or(written.is_err(), Ordering::Relaxed);
        }
    })?;
    written?;
    if args.json {
        write!(out, "{}", json_text(&outcome.json()))?;
    } else {
        write!(out, "{}", ending(&outcome))?;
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

fn heading(device: u32) -> anyhow::Result<String> {
    let gpu = probe::gpus()?.into_iter().find(|gpu| gpu.index == device).unwrap_or_default();
    Ok(format!(
        "GPU {device}: {}, driver {}. Sizes in MiB.\n\n{:14}{:>14}{:>14}{:>14}{:>14}{:>10}\n{:14}{}{:>10}\n",
        printable(&gpu.name),
        printable(&gpu.driver),
        "",
        "cost",
        "of it, load",
        "first handle",
        "next handle",
        "destroy",
        "step",
        "    GPU   host".repeat(4),
        "returns"
    ))
}

fn row(step: &Step) -> String {
    let cell = |bytes: Option<Bytes>, mark: &str| bytes.map_or("n/a".into(), |it| format!("{mark}{:.0}", it.as_mib()));
    let mark = if step.estimated { "~" } else { "" };
    let pair = |cost: Option<Cost>| {
        cost.map_or(" ".repeat(14), |cost| format!("{:>7}{:>7}", cell(cost.gpu, mark), cell(cost.host, "")))
    };
    let cost = step.gpu.or(step.host).map(|_| Cost { gpu: step.gpu, host: step.host });
    let returned = step.returned.map(|bytes| cell(Some(bytes), mark)).unwrap_or_default();
    let cells =
        [cost, step.load, step.first_handle, step.further_handle].map(pair).concat() + &format!("{returned:>10}");
    let mut text = format!("{:14}{cells}", step.name).trim_end().to_owned();
    if step.status != Status::Measured {
        let start = if cells.trim().is_empty() { format!("{:16}", step.name) } else { " ".repeat(16) };
        let indent = " ".repeat(16);
        let wrap = textwrap::Options::new(WIDTH).initial_indent(&start).subsequent_indent(&indent).break_words(false);
        let why = textwrap::fill(&printable(&step.note), wrap.word_separator(textwrap::WordSeparator::AsciiSpace));
        text = if cells.trim().is_empty() { why } else { format!("{text}\n{why}") };
    }
    text + "\n"
}

fn ending(outcome: &Outcome) -> String {
    let files =
        outcome.steps.iter().filter_map(|step| Some(format!("{:10}{}", step.name, printable(step.file.as_ref()?))));
    let sentences = outcome.conclusion().into_iter().map(|sentence| textwrap::fill(&printable(&sentence), WIDTH));
    let took = format!("The probe took {}.", outcome.took);
    let parts = [files.collect::<Vec<_>>(), sentences.chain([took]).collect()];
    parts
        .iter()
        .filter(|lines| !lines.is_empty())
        .flat_map(|lines| ["\n".into(), lines.join("\n"), "\n".into()])
        .collect()
}

/// What `vramscope report` prints for a TensorRT log, with this machine's stored probe as the overhead.
pub fn explain_log(log: &tensorrt::Log, contexts: u32, json: bool) -> anyhow::Result<String> {
    ensure!(contexts > 0, "an engine needs an execution context; give --contexts 1 or more");
    let mut probed: Vec<_> = (probe::gpus().unwrap_or_default().into_iter())
        .filter_map(|gpu| {
            let stored = baseline::stored(&gpu.name, &gpu.driver)?;
            Some(tensorrt::Overhead { gpu: gpu.name, context: stored.context.gpu, libraries: stored.libraries })
        })
        .collect();
    // Of several models, the one that the log names.
    probed.sort_by_key(|overhead| log.device.as_ref() != Some(&overhead.gpu));
    let explanation = tensorrt::Explanation { log, contexts, overhead: probed.first() };
    Ok(if json { json_text(&explanation.json()) } else { explanation.text() })
}
