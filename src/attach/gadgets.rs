//! Instructions in the job's own libraries that we send a thread to.

use std::ops::Range;

use memchr::memmem;

use super::{
    address_space::AddressSpace,
    processor::{SIGNAL_RETURNS, SYSTEM_CALL},
    refusal::Reason,
};

pub struct Gadgets {
    /// Makes a system call, and returns.
    pub system_call: u64,
    /// Where signal handlers return to, which calls `rt_sigreturn`: in libc, an old glibc's libpthread, or the vDSO.
    pub signal_returns: Vec<u64>,
}

impl Gadgets {
    pub fn find(space: &AddressSpace) -> Result<Self, Reason> {
        let code = |range: &Range<u64>| Some((range.start, space.memory.bytes(range.clone())?));
        let libc = code(&space.libc.code).ok_or(Reason::Starting)?;
        let find = |(start, code): &(u64, Vec<u8>), bytes| memmem::find(code, bytes).map(|at| start + at as u64);
        let system_call = find(&libc, SYSTEM_CALL.0).map(|start| start + SYSTEM_CALL.1);
        let others = space.pthread.iter().map(|it| &it.code).chain(&space.vdso).filter_map(code);
        let signal_returns: Vec<_> = std::iter::once(libc)
            .chain(others)
            .filter_map(|code| SIGNAL_RETURNS.iter().find_map(|bytes| find(&code, bytes)))
            .collect();
        let system_call = system_call.filter(|_| !signal_returns.is_empty());
        let unknown = || space.memory.unless_replaced(Reason::Failed("its libc is built in an unknown way".into()));
        let system_call = system_call.ok_or_else(unknown)?;
        Ok(Self { system_call, signal_returns })
    }
}
