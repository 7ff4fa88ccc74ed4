//! Three ways to read this process's own memory.

use super::{abi::iovec, address, arch};
use crate::{cpython::Memory, sys};

/// This process's memory, read directly.
pub struct Own(());

impl Own {
    /// # Safety
    /// Every address read through it is in a live Python object: one that the calling thread's own frames lead to,
    /// which cannot change while it is in the tracer, or any that is reached with the GIL held.
    pub const unsafe fn new() -> Self {
        Self(())
    }
}

impl Memory for Own {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        // SAFETY: the promise made to `new`.
        (address >= 4096)
            .then(|| unsafe { into.as_mut_ptr().copy_from_nonoverlapping(address as *const u8, into.len()) })
    }
}

/// As `Own`, with no test for null. It is only for a walk of the calling thread's frames, which makes its own tests.
pub struct OwnFrames(());

impl OwnFrames {
    pub fn of(_: &Own) -> Self {
        Self(())
    }
}

impl Memory for OwnFrames {
    const ARE_OWN_FRAMES: bool = true;

    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        // SAFETY: the promise made to `Own::new`.
        unsafe { into.as_mut_ptr().copy_from_nonoverlapping(address as *const u8, into.len()) };
        Some(())
    }
}

/// The memory of the process with this PID, read through the kernel so that a stale address is an error and no crash.
pub struct Checked(pub u64);

impl Memory for Checked {
    fn read(&self, from: u64, into: &mut [u8]) -> Option<()> {
        let length = into.len() as u64;
        let (local, remote) =
            [address(into.as_mut_ptr()), from].map(|iov_base| iovec { iov_base, iov_len: length }).into();
        let arguments = [self.0, address(&raw const local), 1, address(&raw const remote), 1];
        // SAFETY: the local range is `into`.
        (unsafe { sys::call(arch::PROCESS_VM_READV, arguments) }? == length).then_some(())
    }
}
