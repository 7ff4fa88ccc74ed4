//! Decides whether the probe may take memory on a device that others use.

use std::process;

use nix::unistd::{Uid, User, geteuid};

use super::meter::{Memory, Meter};
use crate::model::units::Bytes;

/// Reasons to ask before probing a device.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Concerns {
    /// Each is a clause with no full stop. With none, the probe needs no confirmation.
    pub reasons: Vec<String>,
    /// A GPU of the same model with nothing on it, whose result would be the same.
    pub idle_twin: Option<u32>,
}

/// Above this, a device's used figure is a job's, even where the driver lists none.
const IDLE_USE: Bytes = Bytes::gib(1);

pub fn concerns(device: u32) -> anyhow::Result<Concerns> {
    let meter = Meter::open(device)?;
    let reasons = reasons(&meter);
    let is_twin = |other: &Meter| other.gpu.index != device && other.gpu.name == meter.gpu.name;
    let is_idle = |other: &Meter| !Headroom::survey(other).shared && self::reasons(other).is_empty();
    let idle_twin = if reasons.is_empty() {
        None
    } else {
        Meter::all()?.into_iter().find(|other| is_twin(other) && is_idle(other)).map(|other| other.gpu.index)
    };
    Ok(Concerns { reasons, idle_twin })
}

fn reasons(meter: &Meter) -> Vec<String> {
    let mut reasons = Vec::new();
    let mut headroom = Headroom::survey(meter);
    if let Err(short) = headroom.admit(meter, headroom.scaled(Bytes::gib(1))) {
        reasons.push(short);
    }
    if meter.is_exclusive() {
        reasons.push("it is in exclusive mode, where a job cannot start while the probe runs".into());
    }
    let foreign =
        meter.gpu_processes().unwrap_or_default().into_iter().find_map(|gpu_process| match owner(gpu_process.pid) {
            Some(uid) if uid == geteuid() => None,
            Some(uid) => {
                let name = User::from_uid(uid).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name);
                Some(format!("another user's job is on it (PID {}, {name})", gpu_process.pid))
            }
            None => Some(format!("a job that cannot be seen from here is on it (PID {})", gpu_process.pid)),
        });
    reasons.extend(foreign);
    reasons
}

pub fn owner(pid: u32) -> Option<Uid> {
    Some(Uid::from_raw(crate::os::status_of(pid).ok()?.ruid))
}

/// What must stay free for the jobs on a device, learnt from how their use moves while the probe runs.
pub struct Headroom {
    /// When the probe began.
    pub free: Option<Bytes>,
    total: Option<Bytes>,
    shared: bool,
    highest_use: Bytes,
}

impl Headroom {
    pub fn survey(meter: &Meter) -> Self {
        let memory = meter.memory();
        let (free, total) = (memory.map(|it| it.free), memory.map(|it| it.total));
        let mut headroom = Self { free, total, shared: false, highest_use: Bytes::ZERO };
        headroom.look(meter);
        headroom
    }

    /// An allowance that suits a large GPU, cut down for a small one, where contexts and libraries cost less.
    pub fn scaled(&self, bytes: Bytes) -> Bytes {
        self.total.map_or(bytes, |total| bytes.min(Bytes(total.0 / 8).max(Bytes(bytes.0 / 4))))
    }

    /// Call while the probe holds nothing, so that all that is in use is other jobs'.
    pub fn admit(&mut self, meter: &Meter, need: Bytes) -> Result<(), String> {
        self.look(meter).map_or(Ok(()), |memory| self.fits(memory, need))
    }

    /// Whether a running step must be cancelled now, to leave room for other jobs.
    pub fn is_crowded(&self, meter: &Meter) -> bool {
        self.shared && meter.memory().is_some_and(|memory| memory.free < margin(memory))
    }

    fn look(&mut self, meter: &Meter) -> Option<Memory> {
        self.shared |=
            meter.gpu_processes().unwrap_or_default().iter().any(|gpu_process| gpu_process.pid != process::id());
        let memory = meter.memory()?;
        self.shared |= memory.used > IDLE_USE;
        self.highest_use = self.highest_use.max(memory.used);
        Some(memory)
    }

    fn fits(&self, memory: Memory, need: Bytes) -> Result<(), String> {
        // Memory that other jobs have freed since the probe began is still reserved for them: they may take it again.
        let reserve = if self.shared { margin(memory) + (self.highest_use - memory.used) } else { Bytes::ZERO };
        match memory.free {
            free if free >= need + reserve => Ok(()),
            free if self.shared => {
                Err(format!("only {free} is free: this may take {need}, and running jobs should keep {reserve}"))
            }
            free => Err(format!("only {free} is free, and this may take {need}")),
        }
    }
}

fn margin(memory: Memory) -> Bytes {
    Bytes(memory.total.0 / 20).max(Bytes::mib(512))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fits(shared: bool, highest_use: u64, used: u64) -> bool {
        let memory = Memory { total: Bytes::gib(80), used: Bytes::gib(used), free: Bytes::gib(80 - used) };
        Headroom { free: None, total: None, shared, highest_use: Bytes::gib(highest_use) }
            .fits(memory, Bytes::gib(2))
            .is_ok()
    }

    #[test]
    fn running_jobs_keep_a_twentieth_of_the_device() {
        assert!(fits(true, 74, 74));
        assert!(!fits(true, 75, 75));
        assert!(fits(false, 75, 75));
    }

    #[test]
    fn a_trough_in_a_jobs_use_is_not_free_memory() {
        assert!(!fits(true, 78, 20));
    }
}
