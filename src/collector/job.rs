//! Starting the job, with the tracer in it, and reading how it ended as a shell would.

use std::{
    ffi::OsString,
    fmt, io,
    os::unix::process::ExitStatusExt,
    process::{Child, Command},
};

use nix::sys::resource::{UsageWho, getrusage};
use serde::{Deserialize, Serialize};

use crate::{
    model::{text::file_name, units::Bytes},
    source::rings::Preload,
};

/// The job, and a notice for each reason why it will not be traced as the user expects.
pub fn command(words: &[OsString], socket: &str) -> (Command, Vec<String>) {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    let mut notices = Vec::from_iter(only_a_client(words));
    match Preload::install() {
        // A container's own loader would complain of a file that it cannot see.
        Ok(_) if !notices.is_empty() => {}
        Ok(preload) => preload.apply(&mut command, socket),
        Err(error) => notices.push(format!("The job is watched, not traced: {error:#}.")),
    }
    (command, notices)
}

/// These hand the work to another process, out of the tracer's reach.
fn only_a_client(words: &[OsString]) -> Option<String> {
    let mut names = words.iter().map(|word| file_name(&word.to_string_lossy()).to_owned());
    let client = names.find(|name| !matches!(name.as_str(), "sudo" | "env" | "nice" | "time"))?;
    let inside = "vramscope run -- CMD";
    let recipe = match client.as_str() {
        "docker" | "podman" | "nerdctl" => {
            format!("{client} run --gpus all -v \"$(command -v vramscope)\":/usr/local/bin/vramscope IMAGE {inside}")
        }
        "apptainer" | "singularity" => {
            format!("{client} exec --nv -B \"$(command -v vramscope)\":/usr/local/bin/vramscope IMAGE {inside}")
        }
        "srun" => format!("srun {inside}"),
        "sbatch" => format!("put `{inside}` in the batch script"),
        "ssh" => format!("ssh -t HOST {inside}"),
        "kubectl" => format!("kubectl exec -it POD -- {inside}"),
        _ => return None,
    };
    Some(format!("This would trace only the {client} client, not the job. Run vramscope on the job's side: {recipe}"))
}

/// The command as one line.
pub fn shown(words: &[OsString]) -> String {
    words.iter().map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}

#[derive(Debug)]
struct CannotStart {
    program: String,
    cause: io::Error,
}

impl fmt::Display for CannotStart {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.cause.kind() {
            io::ErrorKind::NotFound => write!(out, "cannot run {}: not found; check its name and PATH", self.program),
            _ => write!(out, "cannot run {}: {}", self.program, self.cause),
        }
    }
}

impl std::error::Error for CannotStart {}

pub fn spawn(command: &mut Command) -> anyhow::Result<Child> {
    command
        .spawn()
        .map_err(|cause| CannotStart { program: command.get_program().to_string_lossy().into(), cause }.into())
}

/// 127 for a program that was not found, 126 for one that cannot be run, and 1 for our own errors.
pub fn status_of(error: &anyhow::Error) -> u8 {
    match error.downcast_ref::<CannotStart>() {
        Some(failed) if failed.cause.kind() == io::ErrorKind::NotFound => 127,
        Some(_) => 126,
        None => 1,
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Ending {
    /// As a shell gives it: 128 + N for signal N.
    pub status: i32,
    /// The largest resident set that the process, or any that it waited for, ever had.
    pub high_water: Bytes,
}

/// The job is the only child that either of its possible parents waits for.
pub fn wait(child: &mut Child) -> Option<Ending> {
    let status = child.wait().ok()?;
    let kibibytes = getrusage(UsageWho::RUSAGE_CHILDREN).map_or(0, |usage| usage.max_rss() as u64);
    let status = status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0));
    Some(Ending { status, high_water: Bytes(kibibytes << 10) })
}
