//! Keeps the job's other threads from forking during our `dlopen`.
//!
//! A child that was forked then would inherit the loader with a library half added, and its own first `dlopen` would
//! hang or abort. So fork handlers are registered first. They cannot be taken out safely while a thread may be in one,
//! and so their two pages stay in the job: one of code, and one that holds a `State`.

use std::{mem::offset_of, time::Duration};

use super::{
    address_space::AddressSpace, borrowed::Borrowed, gadgets::Gadgets, machine_code::machine_code, memory::Memory,
    processor::LARGEST_PAGE, refusal::Reason, tracee::Tracee,
};

/// Each side sets its own field and then reads the other's, so they cannot both go ahead.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct State {
    /// 1 while the library is being loaded. Forks wait for it as a futex.
    pub is_loading: u32,
    /// How many forks are under way.
    pub forks: u32,
}

// A function that registers the handlers, and then the handlers.
machine_code! {
    fork_guard,
    getpid = libc::SYS_getpid,
    futex = libc::SYS_futex,
    wait = libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG,
    most_waits = 10,
    page = LARGEST_PAGE,
    is_loading = offset_of!(State, is_loading),
    forks = offset_of!(State, forks),
}

/// The address of the handlers' code in the job.
pub struct ForkGuard(u64);

impl ForkGuard {
    /// A fork that had begun already does not run the handlers, so it is to be given this long to finish.
    pub const EARLIER_FORKS: Duration = Duration::from_millis(20);

    /// `None` if a fork is under way. It holds the lock that registering takes, and may be waiting for this very thread.
    pub fn install(tracee: &Tracee, space: &AddressSpace, gadgets: &Gadgets) -> Result<Option<Self>, Reason> {
        let register = space.required_function("__register_atfork")?;
        let thread = Borrowed::new(tracee, &space.memory, gadgets, 0)?;
        let outcome = match thread.map_code(fork_guard(), LARGEST_PAGE)? {
            Ok(page) if thread.call_unless_it_waits(page, [register, gadgets.system_call])? => Ok(Some(Self(page))),
            Ok(page) => thread.system_call(libc::SYS_munmap, [page, 2 * LARGEST_PAGE, 0, 0, 0, 0])?.map(|_| None),
            Err(error) => Err(error),
        };
        thread.give_back()?;
        outcome.map_err(|error| Reason::failed("cannot put the tracer into its memory", error))
    }

    /// It is gone after an `exec`.
    pub fn is_in(&self, memory: &Memory) -> bool {
        memory.some_bytes(self.0, fork_guard().len()) == fork_guard()
    }

    /// The address of its `State`.
    pub fn state(&self) -> u64 {
        self.0 + LARGEST_PAGE
    }
}
