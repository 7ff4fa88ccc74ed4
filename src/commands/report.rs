//! `vramscope report`: explains a recording, a PyTorch snapshot or a TensorRT log.

use std::{
    ffi::OsString,
    fs::{self, OpenOptions},
    io::{self, ErrorKind, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, bail, ensure};

use super::{
    input::{Input, Kind},
    tasks::{Tasks, find_rank, rank_in},
};
use crate::{
    history::History,
    model::text::printable,
    probe::{self, baseline},
    recording::{self, runs},
    report::{self, Budget, JsonPart, Listed, Overview, Verdict},
    tensorrt,
};

const NO_LOG: &str = "--contexts is for a TensorRT log, and this is not one; leave it out";

#[derive(clap::Args)]
#[allow(clippy::struct_excessive_bools, reason = "each is a flag")]
pub struct Args {
    /// A recording, a PyTorch snapshot or a TensorRT log, perhaps gzip'd; `-` is standard input. Several files, or a folder, are one job. `FILE:MARK` explains it as it was at a mark, and `FILE:rank2` one rank [default: the last job, or inside a job its own run]
    #[arg(value_name = "FILE")]
    files: Vec<OsString>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Write one self-contained web page; `-` is standard output
    #[arg(long, value_name = "OUT", conflicts_with = "json")]
    html: Option<PathBuf>,
    /// Print the peak in use as folded stacks, for flame-graph tools
    #[arg(long, conflicts_with_all = ["json", "html", "list"])]
    folded: bool,
    /// What the frames of --folded are
    #[arg(long, requires = "folded", default_value = "stack")]
    by: report::By,
    /// Replace OUT if it exists
    #[arg(long, requires = "html")]
    force: bool,
    /// Explain these processes in depth, and not the largest
    #[arg(short, long = "pid", value_name = "PID", value_delimiter = ',', conflicts_with = "json")]
    pids: Vec<u32>,
    /// Leave out every process that is not the job's, for sharing. In a recording of a machine, give the job's first PID
    #[arg(long, value_name = "PID", require_equals = true)]
    #[allow(clippy::option_option, reason = "how clap spells a flag whose value may be left out")]
    job_only: Option<Option<u32>>,
    /// List your recorded runs, the newest last
    #[arg(long, conflicts_with_all = ["files", "html", "pids", "contexts", "job_only"])]
    list: bool,
    /// For a TensorRT log: how many execution contexts each engine will have [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    contexts: Option<u32>,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    if args.list {
        return list(args.json).map(|()| ExitCode::SUCCESS);
    }
    let mut tasks = Tasks::of(&args.files)?;
    tasks.job_only = args.job_only;
    let Some(path) = tasks.only().map(Path::to_owned) else {
        return explain_job(args, tasks).map(|()| ExitCode::SUCCESS);
    };
    let input = Input::open(&path)?;
    if matches!(input.kind, Kind::Recording | Kind::Snapshot) || tasks.moment.is_some() {
        let whole = input.into_history()?;
        let rank = tasks.take_rank(Some(&whole));
        tasks.mark = tasks.moment.take();
        let mut history = tasks.narrow(&path, whole)?;
        tasks.note_gaps(&mut history);
        let rank = rank.map(|rank| rank_in(&history, rank)).transpose()?.map(|id| history.processes[&id].process.pid);
        explain_recording(args, &history, &[&args.pids, rank.as_slice()].concat(), None)?;
    } else {
        let name = input.name.clone();
        let log = read_log(input).with_context(|| format!("cannot read {name}"))?;
        let for_recordings = args.html.is_some() || args.folded || !args.pids.is_empty();
        ensure!(!for_recordings, "{name} is a TensorRT log; --html, --folded and -p need a recording");
        writeln!(io::stdout(), "{}", explain_log(&log, args.contexts.unwrap_or(1), args.json).trim_end())?;
    }
    Ok(ExitCode::SUCCESS)
}

pub fn load(path: &Path) -> anyhow::Result<History> {
    Input::open(path)?.into_history()
}

pub fn check_budget(budget: &Budget, recording: &Path) -> anyhow::Result<Verdict> {
    budget.check(|each| recording::read_in_full(recording, each))
}

fn read_log(input: Input) -> anyhow::Result<tensorrt::Log> {
    ensure!(input.kind != Kind::Empty, "it is empty, and so neither a recording nor a TensorRT log");
    tensorrt::read(input.into_bytes())?.context(
        "it is neither a recording nor a TensorRT log, nor a PyTorch snapshot; `vramscope run` and `vramscope record` \
         make recordings",
    )
}

/// The whole job first, and then one task in depth: that of the rank or PID that was named, or else the one that matters.
fn explain_job(args: &Args, mut tasks: Tasks) -> anyhow::Result<()> {
    let rank = tasks.take_rank(None);
    ensure!(args.contexts.is_none(), NO_LOG);
    ensure!(args.pids.len() + usize::from(rank.is_some()) <= 1, "of several files, only one rank or PID can be named");
    tasks.mark = tasks.moment.take();
    let cluster = tasks.cluster()?;
    let rank = rank.map(|rank| find_rank(&cluster, rank)).transpose()?;
    let overview = Overview { cluster: &cluster, gaps: tasks.gaps(&cluster) };
    if args.json {
        let parts = tasks.map(|source, history| {
            let history = history.map(|it| it.with_medians(cluster.medians_in(source)));
            history.map(|history| JsonPart::of(&history, &history.scene_last_held())).unwrap_or_default()
        });
        return Ok(report::write_json(io::stdout().lock(), &report::cluster_json(&overview, &parts))?);
    }
    let has_pid = |pid| cluster.members().find(|(_, it)| it.rank.pid == pid).map(|(source, it)| (source, it.rank.id));
    let (source, id) = match (rank, args.pids.first()) {
        (Some(rank), _) => rank,
        (None, Some(&pid)) => {
            has_pid(pid).with_context(|| format!("no rank has the PID {pid}; name one as FOLDER:rank2"))?
        }
        (None, None) => cluster.focus().context("no process was recorded")?,
    };
    let history = tasks.load(&cluster, source)?;
    let pids = Vec::from_iter(history.processes.get(&id).map(|past| past.process.pid));
    explain_recording(args, &history, &pids, Some(&overview))
}

fn explain_recording(args: &Args, history: &History, pids: &[u32], job: Option<&Overview>) -> anyhow::Result<()> {
    ensure!(args.contexts.is_none(), NO_LOG);
    if let Some(pid) = pids.iter().find(|&&pid| history.processes.values().all(|past| past.process.pid != pid)) {
        bail!("the recording has no PID {pid}; the report without -p lists its processes");
    }
    let mut out = io::stdout().lock();
    match args.html.as_ref().map(|path| (path, report::html(history, pids, job))) {
        Some((path, page)) => write_page(path, &page, args.force)?,
        // With thousands of marks it runs to hundreds of megabytes, so it is never whole in memory.
        None if args.json => report::write_json(out, &report::json(history, &history.scene_last_held()))?,
        None if args.folded => out.write_all(report::folded(history, pids, args.by)?.as_bytes())?,
        None => {
            out.write_all(job.map_or_else(|| report::text(history, pids), |job| job.text(history, pids)).as_bytes())?;
        }
    }
    Ok(())
}

/// This machine's stored probe gives the overhead.
fn explain_log(log: &tensorrt::Log, contexts: u32, json: bool) -> String {
    let mut probed: Vec<_> = (probe::gpus().unwrap_or_default().into_iter())
        .filter_map(|gpu| {
            let stored = baseline::stored(&gpu.name, &gpu.driver)?;
            Some(tensorrt::Overhead { gpu: gpu.name, context: stored.context.gpu, libraries: stored.libraries })
        })
        .collect();
    // Of several models, the one that the log names.
    probed.sort_by_key(|overhead| log.device.as_ref() != Some(&overhead.gpu));
    let explanation = tensorrt::Explanation { log, contexts, overhead: probed.first() };
    if json { report::json_text(&explanation.json()) } else { explanation.text() }
}

/// Private, as the recording is: the page shows the same paths, users and names.
/// `-` is standard output.
pub fn write_page(path: &Path, page: &str, force: bool) -> anyhow::Result<()> {
    if path == Path::new("-") {
        return Ok(io::stdout().write_all(page.as_bytes())?);
    }
    save(path, page, force).with_context(|| format!("cannot write {}", path.display()))
}

fn save(path: &Path, page: &str, force: bool) -> anyhow::Result<()> {
    let is_device = fs::metadata(path).is_ok_and(|it| !it.is_file());
    let mut options = OpenOptions::new();
    match options.write(true).create(true).truncate(true).create_new(!force && !is_device).mode(0o600).open(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("it exists; choose another name, or pass --force to replace it")
        }
        Err(error) => Err(error.into()),
        Ok(mut file) => {
            if !is_device {
                file.set_permissions(fs::Permissions::from_mode(0o600))?;
            }
            Ok(file.write_all(page.as_bytes())?)
        }
    }
}

fn list(json: bool) -> anyhow::Result<()> {
    let (mut out, mut listed) = (io::stdout().lock(), Vec::new());
    for path in runs::list() {
        match load(&path) {
            Ok(history) => listed.push(Listed::of(path.clone(), &history, recording::is_live(&path))),
            Err(error) => writeln!(io::stderr(), "vramscope: {}", printable(&format!("{error:#}")))?,
        }
    }
    if json {
        report::write_json(out, &listed.iter().map(Listed::json).collect::<Vec<_>>())?;
    } else if listed.is_empty() {
        writeln!(out, "No run has been recorded yet. `vramscope run -- CMD` records one.")?;
    } else {
        listed.iter().try_for_each(|run| write!(out, "{}", run.text()))?;
    }
    Ok(())
}
