//! The driver's checkpoint calls. They act on another process, and make no context in this one.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use libloading::Library;

/// How long the job's running kernels may take to finish.
const LOCK_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Running,
    /// Its CUDA calls wait, and its memory is on the GPU.
    Locked,
    Parked,
    Failed,
}

#[derive(Clone, Copy, Debug)]
pub enum Call {
    GetState,
    Lock,
    Checkpoint,
    Restore,
    Unlock,
}

/// Each takes a PID and 64 bytes, which are zero but for `Lock`'s time limit and `GetState`'s answer.
type Function = unsafe extern "C" fn(i32, *mut [u64; 8]) -> u32;

pub struct Driver(&'static Library);

impl Driver {
    pub fn load() -> anyhow::Result<Self> {
        // SAFETY: this is NVIDIA's library, which is made to be loaded so. It is never unloaded.
        let driver = Self(Box::leak(Box::new(unsafe { Library::new("libcuda.so.1") }?)));
        for call in [Call::GetState, Call::Lock, Call::Checkpoint, Call::Restore, Call::Unlock] {
            driver.function(call)?;
        }
        Ok(driver)
    }

    fn function(&self, call: Call) -> anyhow::Result<Function> {
        let name = format!("cuCheckpointProcess{call:?}");
        // SAFETY: all five have that signature.
        unsafe { self.0.get(name.as_str()) }.map(|function| *function).ok().with_context(|| format!("no {name}"))
    }

    /// Gives the first word of the call's arguments afterwards.
    pub fn call(&self, call: Call, pid: u32) -> anyhow::Result<u32> {
        let mut arguments = [0; 8];
        if let Call::Lock = call {
            arguments[0] = LOCK_LIMIT.as_millis() as u64;
        }
        // SAFETY: the arguments have the size that every one of the calls takes.
        let status = unsafe { self.function(call)?(pid as i32, &raw mut arguments) };
        log::debug!("cuCheckpointProcess{call:?}({pid}) gave {status}");
        let meaning = match (call, status) {
            (_, 0) => return Ok(arguments[0] as u32),
            (Call::Lock, 600) => bail!("its work on the GPU did not pause within {} s", LOCK_LIMIT.as_secs()),
            (Call::GetState, 3) => bail!("it has not started CUDA"),
            (_, 2) => " (out of memory)",
            (_, 34) => " (the libcuda.so.1 that loads is the toolkit's stub)",
            (_, 304) => " (a call to the operating system failed)",
            (_, 401) => " (not in the right state)",
            (_, 801) => " (not supported)",
            _ => "",
        };
        bail!("cuCheckpointProcess{call:?} gave error {status}{meaning}")
    }

    pub fn state(&self, pid: u32) -> anyhow::Result<State> {
        let state = self.call(Call::GetState, pid)? as usize;
        let states = [State::Running, State::Locked, State::Parked, State::Failed];
        ensure!(state < states.len(), "the driver gives it the unknown state {state}");
        Ok(states[state])
    }

    /// A restore needs either this or persistence mode, so a failure is only logged.
    pub fn initialise(&self) {
        // SAFETY: that is the signature of `cuInit`.
        let status = unsafe { self.0.get::<unsafe extern "C" fn(u32) -> u32>("cuInit").map(|function| function(0)) };
        log::debug!("cuInit gave {status:?}");
    }
}
