//! The command line: parses it, runs a command, and turns its error into a message and a status.

use std::{
    io::{self, Write},
    os::fd::AsFd,
    process::ExitCode,
};

use clap::{Parser, Subcommand};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::{
    commands::{
        attach, collect, completions, demo, detach, diagnostics, diff, doctor, help, inspect, kernel, node, package,
        park, probe, record, release, replay, report, resume, run, serve, watch,
    },
    model::text::printable,
};

/// Shows what each process's GPU and host memory is made of, and why it is still held.
#[derive(Parser)]
#[command(name = "vramscope", version, args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
#[command(after_help = "With no command it opens the live view. `vramscope help` lists the manual's pages.")]
pub struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    watch: watch::Args,
}

#[derive(Subcommand)]
enum Command {
    /// Trace a job: every band measured, exact peaks, source lines
    Run(run::Args),
    /// Trace a job that is already running
    Attach(attach::Args),
    /// Stop tracing a job that was attached to
    Detach(detach::Args),
    /// Ask a job who holds its GPU memory, by name; attaches if need be
    Inspect(inspect::Args),
    /// Give back the memory that a job can no longer use: garbage and caches
    Release(release::Args),
    /// Move all of a process's GPU state, context included, to host memory
    Park(park::Args),
    /// Move a parked process back to its GPUs
    Resume(resume::Args),
    /// Measure what a context and each CUDA library cost
    Probe(probe::Args),
    /// Watch with no screen, into a recording
    Record(record::Args),
    /// Open the live view over a recording or a PyTorch snapshot
    Replay(replay::Args),
    /// Explain a recording (by default the last run), a PyTorch snapshot or a TensorRT log
    Report(report::Args),
    /// Show what changed between two recordings, snapshots or marks
    Diff(diff::Args),
    /// Replay the bundled recording of a real job
    Demo(demo::Args),
    /// Check what works on this machine, and say how to fix the rest
    Doctor(doctor::Args),
    /// Serve Prometheus metrics
    Serve(serve::Args),
    /// Install a traced Jupyter kernel
    Kernel(kernel::Args),
    /// Print shell completions or the man page
    Completions(completions::Args),
    /// Show a page of the manual, or a command's flags
    Help(help::Args),
    #[command(hide = true)]
    Collect,
    #[command(hide = true)]
    KeepLog,
    #[command(hide = true)]
    Node,
    #[command(hide = true)]
    Package(package::Args),
}

/// Runs the `vramscope` command with this process's arguments.
#[must_use]
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    if let Err(error) = diagnostics::start() {
        let _ = writeln!(io::stderr(), "vramscope: {}", printable(&format!("{error:#}")));
    }
    let outcome = match cli.command {
        None => watch::run(&cli.watch),
        Some(Command::Run(args)) => run::run(&args),
        Some(Command::Attach(args)) => attach::run(&args),
        Some(Command::Detach(args)) => detach::run(&args),
        Some(Command::Inspect(args)) => inspect::run(&args),
        Some(Command::Release(args)) => release::run(&args),
        Some(Command::Park(args)) => park::run(&args),
        Some(Command::Resume(args)) => resume::run(&args),
        Some(Command::Probe(args)) => probe::run(&args),
        Some(Command::Record(args)) => record::run(&args),
        Some(Command::Replay(args)) => replay::run(&args),
        Some(Command::Report(args)) => report::run(&args),
        Some(Command::Diff(args)) => diff::run(&args),
        Some(Command::Demo(args)) => demo::run(&args),
        Some(Command::Doctor(args)) => doctor::run(&args),
        Some(Command::Serve(args)) => serve::run(&args),
        Some(Command::Kernel(args)) => kernel::run(&args),
        Some(Command::Completions(args)) => completions::run(&args, <Cli as clap::CommandFactory>::command()),
        Some(Command::Help(args)) => help::run(&args, <Cli as clap::CommandFactory>::command()),
        Some(Command::Collect) => collect::run(),
        Some(Command::KeepLog) => collect::keep_log(),
        Some(Command::Node) => node::run(),
        Some(Command::Package(args)) => package::run(&args),
    };
    outcome.unwrap_or_else(|error| {
        log::error!("{error:#}");
        // A reader that has seen enough, as `head` has, is no failure.
        if error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>()).any(is_closed_pipe) && has_no_reader() {
            return ExitCode::SUCCESS;
        }
        let _ = writeln!(io::stderr(), "vramscope: {}", printable(&format!("{error:#}")));
        ExitCode::FAILURE
    })
}

/// Whether standard output is what closed, and not a connection to a collector.
fn has_no_reader() -> bool {
    poll(&mut [PollFd::new(io::stdout().as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(1)
}

fn is_closed_pipe(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::BrokenPipe
}
