//! Parking: the driver moves all of a process's GPU state, its context included, to host memory, and later back.
//!
//! Everything is checked first, since the driver may leave a process unusable when it fails halfway. The driver's calls
//! are then made by a process of their own, which finishes them whatever becomes of the command.

mod driver;
mod note;
mod room;
mod sharing;
mod transition;

use std::{os::unix::fs::MetadataExt, thread, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use nix::unistd::geteuid;

pub use self::transition::Transition;
use self::{
    driver::{Driver, State},
    note::NoteFile,
};
use crate::{
    attach::Enter,
    model::{record::Device, units::Bytes},
    source::{
        gpu::{self, Gpu},
        parked::{Note, Share},
    },
};

pub enum Parked {
    /// The GPU memory that it gave up.
    Now(Bytes),
    Already,
}

pub enum Resumed {
    /// The GPU memory that it has again, if the driver says.
    Now(Option<Bytes>),
    /// It was locked and still on the GPU, as another tool can leave it.
    Unlocked,
    Already,
}

/// Whether its CUDA calls would wait.
pub fn is_parked(pid: u32) -> bool {
    matches!(Driver::load().and_then(|driver| driver.state(pid)), Ok(State::Parked | State::Locked))
}

/// With `enter`, the process calls the tracer itself, and need not be stopped by ptrace.
pub fn park(pid: u32, enter: Option<&mut Enter>) -> anyhow::Result<Parked> {
    let (mut gpus, driver, file) = prepare(pid)?;
    match driver.state(pid)? {
        State::Running => {}
        State::Parked => return Ok(Parked::Already),
        State::Locked => bail!("something else has locked its CUDA calls; `vramscope resume {pid}` unlocks them"),
        State::Failed => bail!(FAILED),
    }
    let before = held(&mut gpus, pid)?;
    ensure!(!before.is_empty(), "the driver lists no GPU memory for it");
    let sharing = sharing::look(pid, total(&before), enter)?;
    // The job may have been allocating meanwhile.
    let shares = held(&mut gpus, pid)?;
    sharing.check(total(&before), total(&shares))?;
    room::check_host(pid, total(&shares))?;
    let note = Note { shares };
    file.write(&note)?;
    Transition::Park.run_apart(&driver, &file)?;
    Ok(Parked::Now(total(&note.shares)))
}

/// With `wait`, a lack of room is told to it once, and waited out.
pub fn resume(pid: u32, mut wait: Option<impl FnMut(&str)>) -> anyhow::Result<Resumed> {
    let (mut gpus, driver, mut file) = prepare(pid)?;
    let mut has_said = false;
    loop {
        match driver.state(pid)? {
            State::Running => return file.remove().map(|()| Resumed::Already),
            State::Locked => return Transition::Resume.run_apart(&driver, &file).map(|()| Resumed::Unlocked),
            State::Failed => bail!(FAILED),
            State::Parked => {}
        }
        let Some(lack) = room::lack_on_gpus(pid, file.read().as_ref(), &mut gpus)? else { break };
        let Some(say) = &mut wait else { bail!("{lack}. It stays parked; `--wait` waits for the room") };
        if !std::mem::replace(&mut has_said, true) {
            say(&lack);
        }
        file = file.released_during(|| thread::sleep(Duration::from_millis(250)))?;
    }
    Transition::Resume.run_apart(&driver, &file)?;
    Ok(Resumed::Now(held(&mut gpus, pid).ok().map(|shares| total(&shares))))
}

/// For whatever would call CUDA inside the process.
pub fn ensure_not_parked(pid: u32) -> anyhow::Result<()> {
    ensure!(!crate::source::parked::noted().contains_key(&pid), parked_error(pid));
    Ok(())
}

pub fn parked_error(pid: u32) -> String {
    format!("process {pid} is parked, and its CUDA calls wait for `vramscope resume {pid}`")
}

const FAILED: &str = "an earlier checkpoint or restore failed, and the driver cannot recover it. The job's host side \
    still runs, but must be restarted to use the GPU";

fn prepare(pid: u32) -> anyhow::Result<(Vec<Gpu>, Driver, NoteFile)> {
    let folder = std::fs::metadata(format!("/proc/{pid}")).ok().context("there is no such process")?;
    ensure!(geteuid().is_root() || geteuid().as_raw() == folder.uid(), "it is another user's; run this as that user");
    let gpus = gpu::open().map_err(|reason| anyhow!(reason))?;
    let driver = Driver::load().with_context(|| {
        format!(
            "this needs driver {} or later, and this machine has {}",
            Device::FIRST_DRIVER_TO_PARK,
            gpus[0].device.driver
        )
    })?;
    Ok((gpus, driver, NoteFile::lock(pid)?))
}

/// What the process holds on each GPU that it uses.
fn held(gpus: &mut [Gpu], pid: u32) -> anyhow::Result<Vec<Share>> {
    let mut shares = Vec::new();
    for gpu in gpus {
        let (index, free) = (gpu.device.index, room::free_on(gpu));
        let listed = gpu.gpu_processes(true).with_context(|| format!("GPU {index} does not list its processes"))?;
        let Some(process) = listed.into_iter().find(|process| process.pid == pid) else { continue };
        ensure!(!gpu.is_partitioned(), "GPU {index} is split by MIG, where the room for a resume cannot be checked");
        let (bytes, free) = process.bytes.zip(free).context("the driver does not say how much GPU memory it holds")?;
        shares.push(Share { uuid: gpu.device.uuid.clone(), bytes, free });
    }
    Ok(shares)
}

fn total(shares: &[Share]) -> Bytes {
    shares.iter().map(|share| share.bytes).sum()
}
