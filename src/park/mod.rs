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
    driver::{CheckpointApi, CheckpointState},
    note::NoteFile,
};
use crate::{
    attach::Enter,
    model::{
        parking::{self, GpuShare, MAY_BE_LOST, ParkingNote, total},
        units::Bytes,
    },
    source::{
        gpu::{self, Gpu},
        host::identity,
        parked,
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
    matches!(
        CheckpointApi::load().and_then(|driver| driver.state(pid)),
        Ok(CheckpointState::Parked
            | CheckpointState::Locked
            | CheckpointState::Checkpointing
            | CheckpointState::Restoring)
    )
}

/// With `enter`, the process calls the tracer itself, and need not be stopped by ptrace.
pub fn park(pid: u32, enter: Option<&mut Enter>) -> anyhow::Result<Parked> {
    let (mut gpus, driver, file) = prepare(pid)?;
    match reachable_state(&driver, pid)? {
        CheckpointState::Parked if file.read().is_some_and(|note| note.restore_error.is_some()) => {
            bail!("it is parked already, and a restore has failed. {MAY_BE_LOST}")
        }
        CheckpointState::Parked => return Ok(Parked::Already),
        CheckpointState::Locked => {
            bail!("something else has locked its CUDA calls; `vramscope resume {pid}` unlocks them")
        }
        _ => {}
    }
    let before = held(&mut gpus, pid)?;
    ensure_restorable(&gpus[0], pid)?;
    ensure!(!before.is_empty(), "the driver lists no GPU memory for it");
    let sharing = sharing::look(pid, total(&before), enter)?;
    // The job may have been allocating meanwhile.
    let shares = held(&mut gpus, pid)?;
    sharing.check(total(&before), total(&shares))?;
    room::check_host(pid, total(&shares))?;
    let note = ParkingNote { shares, restore_error: None };
    file.write(&note)?;
    Transition::Park.run_apart(&driver, &file)?;
    Ok(Parked::Now(total(&note.shares)))
}

/// With `wait`, a lack of room is reported to it once, and waited out.
pub fn resume(pid: u32, mut wait: Option<impl FnMut(&str)>) -> anyhow::Result<Resumed> {
    let (mut gpus, driver, mut file) = prepare(pid)?;
    let mut has_reported = false;
    loop {
        match reachable_state(&driver, pid)? {
            CheckpointState::Running => return file.remove().map(|()| Resumed::Already),
            CheckpointState::Locked => return Transition::Resume.run_apart(&driver, &file).map(|()| Resumed::Unlocked),
            _ => {}
        }
        let Some(lack) = room::lack_on_gpus(pid, file.read().as_ref(), &mut gpus)? else { break };
        let Some(report) = &mut wait else { bail!("{lack}. It stays parked; `--wait` waits for the room") };
        if !std::mem::replace(&mut has_reported, true) {
            report(&lack);
        }
        file = file.released_during(|| thread::sleep(Duration::from_millis(250)))?;
    }
    Transition::Resume.run_apart(&driver, &file)?;
    Ok(Resumed::Now(held(&mut gpus, pid).ok().map(|shares| total(&shares))))
}

/// For whatever would call CUDA inside the process.
pub fn ensure_not_parked(pid: u32) -> anyhow::Result<()> {
    ensure!(!parked::noted().contains_key(&pid), parked_error(pid));
    Ok(())
}

pub fn parked_error(pid: u32) -> String {
    format!("process {pid} is parked, and its CUDA calls wait for `vramscope resume {pid}`")
}

/// Running, locked or parked. Any other state is an error.
fn reachable_state(driver: &CheckpointApi, pid: u32) -> anyhow::Result<CheckpointState> {
    let state = driver.state(pid)?;
    state.why_out_of_reach().map_or(Ok(state), |why| bail!(why))
}

fn ensure_restorable(gpu: &Gpu, pid: u32) -> anyhow::Result<()> {
    ensure!(!gpu.device.shares_host_memory, "the GPU's memory is the host's here, so parking would give nothing back");
    ensure!(gpu.device.driver_is_at_least(gpu.device.first_driver_to_park()), too_old(gpu));
    let process = identity::describe(pid).context("it has ended")?.process;
    let ([major, minor], driver) = (parking::FIRST_DRIVER_FOR_PARTIAL_CONTAINERS, &gpu.device.driver);
    ensure!(
        !gpu.device.may_fail_to_restore(&process),
        "its container may have only some of the machine's GPUs, and driver {driver} can then fail to restore it. \
         That needs driver {major}.{minor} or later, or a container with every GPU"
    );
    Ok(())
}

fn too_old(Gpu { device, .. }: &Gpu) -> String {
    format!("this needs driver {} or later, and this machine has {}", device.first_driver_to_park()[0], device.driver)
}

fn prepare(pid: u32) -> anyhow::Result<(Vec<Gpu>, CheckpointApi, NoteFile)> {
    let folder = std::fs::metadata(format!("/proc/{pid}")).ok().context("there is no such process")?;
    ensure!(geteuid().is_root() || geteuid().as_raw() == folder.uid(), "it is another user's; run this as that user");
    let gpus = gpu::open().map_err(|reason| anyhow!(reason))?;
    let driver = CheckpointApi::load().with_context(|| too_old(&gpus[0]))?;
    Ok((gpus, driver, NoteFile::lock(pid)?))
}

/// What the process holds on each GPU that it uses.
fn held(gpus: &mut [Gpu], pid: u32) -> anyhow::Result<Vec<GpuShare>> {
    let mut shares = Vec::new();
    for gpu in gpus {
        let (index, free) = (gpu.device.index, room::free_on(gpu));
        let listed = gpu.gpu_processes(true).with_context(|| format!("GPU {index} does not list its processes"))?;
        let Some(process) = listed.into_iter().find(|process| process.pid == pid) else { continue };
        ensure!(!gpu.is_partitioned(), "GPU {index} is split by MIG, where the room for a resume cannot be checked");
        let (bytes, free) = process.bytes.zip(free).context("the driver does not say how much GPU memory it holds")?;
        shares.push(GpuShare { uuid: gpu.device.uuid.clone(), bytes, free });
    }
    Ok(shares)
}
