//! A stopped thread that makes calls for us. Each of them returns into a signal frame with the thread's own state.
//!
//! While we live, we catch the thread before it gets there and restore it ourselves, which is more exact: a sleep
//! goes on for the time that it has left, where the frame would start it over.

use std::{
    os::unix::fs::FileExt,
    time::{Duration, Instant},
};

use libc::user_regs_struct;

use super::{
    super::elf::Memory,
    Reason,
    frame::{Frame, Gadgets},
    tracee::{State, Tracee},
};

/// The room on the thread's stack for the arguments of the calls.
pub const DATA_SIZE: usize = 2048;
/// After this, the thread is left to finish by itself.
const LONGEST_LOAN: Duration = Duration::from_secs(5);

pub struct Borrowed<'a> {
    tracee: Tracee,
    state: State,
    vectors: Vec<u8>,
    frame: Frame,
    memory: &'a Memory,
    gadgets: &'a Gadgets,
    deadline: Instant,
}

impl<'a> Borrowed<'a> {
    pub fn new(tracee: Tracee, state: State, memory: &'a Memory, gadgets: &'a Gadgets) -> Result<Self, Reason> {
        let vectors = tracee.vectors()?;
        let frame = Frame::new(&state, &vectors, gadgets.signal_returns[0], DATA_SIZE as u64);
        let borrowed = Self { tracee, state, vectors, frame, memory, gadgets, deadline: Instant::now() + LONGEST_LOAN };
        borrowed.write(borrowed.frame.start, &borrowed.frame.bytes)?;
        Ok(borrowed)
    }

    pub fn id(&self) -> u32 {
        self.tracee.id()
    }

    /// The address of `DATA_SIZE` bytes that are ours until the thread is given back.
    pub fn data(&self) -> u64 {
        self.frame.data
    }

    pub fn system_call_gadget(&self) -> u64 {
        self.gadgets.system_call
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Reason> {
        self.memory.0.write_all_at(bytes, address).map_err(|error| Reason::failed("cannot write to its stack", error))
    }

    /// The inner error is the call's own.
    pub fn system_call(&self, number: i64, arguments: [u64; 6]) -> Result<std::io::Result<u64>, Reason> {
        let [rdi, rsi, rdx, r10, r8, r9] = arguments;
        let (rax, rip) = (number as u64, self.gadgets.system_call);
        let result = self.run(&user_regs_struct { rax, rip, rdi, rsi, rdx, r10, r8, r9, ..self.state.registers })?;
        Ok(match result as i64 {
            error @ -4095..0 => Err(std::io::Error::from_raw_os_error(-error as i32)),
            _ => Ok(result),
        })
    }

    /// The function must end by jumping to the system call gadget, with the stack pointer that it was entered with.
    pub fn call(&self, function: u64, argument: u64) -> Result<(), Reason> {
        self.run(&user_regs_struct { rip: function, rdi: argument, ..self.state.registers }).map(drop)
    }

    /// Runs from these registers to the end of the gadget's system call, and gives its result.
    fn run(&self, registers: &user_regs_struct) -> Result<u64, Reason> {
        const DIRECTION_FLAG: u64 = 0x400;
        // With no system call number, the kernel does not try to restart one.
        let (rsp, orig_rax, eflags) = (self.frame.start, u64::MAX, registers.eflags & !DIRECTION_FLAG);
        self.tracee.set_registers(&user_regs_struct { rsp, orig_rax, eflags, ..*registers })?;
        // Only now: should we die, it takes the frame to undo this.
        self.tracee.block_signals(self.state.blocked_signals | DEFERRED_SIGNALS)?;
        let mut has_entered = false;
        loop {
            self.tracee.run_to_system_call(self.deadline)?;
            let now = self.tracee.registers()?;
            if now.rip == self.gadgets.system_call + 2 && now.rsp == rsp && std::mem::replace(&mut has_entered, true) {
                return Ok(now.rax);
            }
        }
    }

    /// After at least one call. The general registers go last, since until then the frame can still do it all.
    pub fn give_back(self) -> Result<(), Reason> {
        self.tracee.run_to_interrupt(self.deadline)?;
        self.tracee.set_vectors(&self.vectors)?;
        self.tracee.block_signals(self.state.blocked_signals)?;
        self.tracee.set_registers(&self.state.registers)?;
        self.tracee.detach()
    }
}

/// A handler that ran during our calls would not interrupt the job's own sleep, which may be waiting for just that.
/// Faults cannot wait. Nor can the signal by which `setuid` reaches all threads: its sender holds a lock that we need.
const DEFERRED_SIGNALS: u64 = {
    const SIGSETXID: i32 = 33;
    const fn bit(signal: i32) -> u64 {
        1 << (signal - 1)
    }
    let faults = bit(libc::SIGSEGV) | bit(libc::SIGBUS) | bit(libc::SIGILL) | bit(libc::SIGFPE);
    !(faults | bit(libc::SIGTRAP) | bit(libc::SIGSYS) | bit(SIGSETXID))
};
