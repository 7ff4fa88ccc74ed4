//! Loads a shared library into a process that is already running, by ptrace.
//!
//! [`check`] only reads. [`Target::load`] stops one thread at a moment when it can safely call `dlopen`, has it load
//! the library from a memfd, and puts it back as it was. The thread can also put itself back, so the job runs on if
//! this process dies at any point; the worst that is left behind is one descriptor and a few pages.
//!
//! `search` drives it. `candidates` picks a thread from `/proc`, `moment` judges it once it is stopped, and `remainder`
//! makes up for a system call that the stop has cut short. All that depends on the processor is in `processor`.
//!
//! The module depends on nothing else in the crate: `tests/attach` compiles it by itself.

mod address_space;
mod borrowed;
mod candidates;
mod completion;
mod descriptor;
mod elf;
mod fork_guard;
mod gadgets;
mod library;
mod loader;
mod machine_code;
mod memory;
mod moment;
mod process;
mod processor;
mod ptrace;
mod refusal;
mod remainder;
mod rights;
mod routine;
mod search;
mod seccomp;
mod sleep_time;
mod system_call;
mod tracee;
mod transfer;

use std::{ffi::CStr, time::Duration};

pub use self::refusal::{Reason, Refusal};
use self::{address_space::AddressSpace, library::Library, process::Process, search::load};

/// A process that has passed [`check`].
pub struct Target {
    process: Process,
    only_if_asleep: bool,
}

#[derive(Debug)]
pub struct Loaded {
    /// The longest time for which a thread of the job was kept from its own work.
    pub longest_pause: Duration,
    /// What the entry point returned.
    pub status: i32,
}

/// Has a process call an entry point of a library with an argument, and gives the status.
pub type Enter<'a> = dyn FnMut(&CStr, &str) -> anyhow::Result<i32> + 'a;

/// Finds out whether a library could be loaded into a process, without stopping or changing it.
pub fn check(pid: u32) -> Result<Target, Refusal> {
    let checked = || {
        let process = Process::open(pid)?;
        process.check_state()?;
        let memory = rights::open_memory(&process)?;
        seccomp::check(&process)?;
        match AddressSpace::survey(&process, memory) {
            Ok(_) | Err(Reason::Starting) => Ok(Target { process, only_if_asleep: false }),
            Err(reason) => Err(reason),
        }
    };
    checked().map_err(|reason| Refusal { pid, reason })
}

impl Target {
    /// With this set, `load` looks once for a thread whose call restarts exactly, and settles for nothing less.
    pub fn only_if_asleep(self, only_if_asleep: bool) -> Self {
        Self { only_if_asleep, ..self }
    }

    /// Loads `library`, unless the process has it already, and calls its `extern "C" fn(*const c_char) -> c_int`
    /// named `entry` with `argument`, to which a NUL is added.
    ///
    /// The entry point runs on a thread of the job, which may hold any lock but those of `malloc` and the dynamic
    /// loader, with nearly all signals blocked. It should start a thread and return. `argument` is gone after that.
    /// Neither it nor the library's constructors may call `pthread_atfork`, which can wait for the borrowed thread, or
    /// `nanosleep`, which makes the kernel forget how to restart that thread's own sleep.
    ///
    /// No other thread of this process may wait for any child (`waitpid(-1)`) or for the job meanwhile.
    pub fn load(&self, library: &[u8], entry: &CStr, argument: &[u8]) -> Result<Loaded, Refusal> {
        let loaded = Library::parse(library, entry).and_then(|library| load(self, &library, argument));
        let loaded = loaded.map(|(status, longest_pause)| Loaded { longest_pause, status });
        loaded.map_err(|reason| Refusal { pid: self.process.pid(), reason })
    }

    /// [`Self::load`] as an [`Enter`].
    pub fn entering(self, library: &[u8]) -> impl FnMut(&CStr, &str) -> anyhow::Result<i32> {
        move |entry, argument| {
            let loaded = self.load(library, entry, argument.as_bytes())?;
            let pause = loaded.longest_pause.as_secs_f64() * 1e3;
            log::debug!("{entry:?} gave {}, and paused the job for {pause:.2} ms", loaded.status);
            Ok(loaded.status)
        }
    }
}
