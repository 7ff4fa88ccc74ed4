//! A stopped thread that makes calls for us. Each of them returns into a signal frame with the thread's own state.
//!
//! While we live, we catch the thread before it gets there and restore it ourselves, which is more exact: a sleep
//! goes on for the time that it has left, where the frame would start it over.

use std::{
    io,
    os::unix::fs::FileExt,
    time::{Duration, Instant},
};

use super::{
    gadgets::Gadgets,
    memory::Memory,
    processor::{self, LARGEST_PAGE, Registers, SYSCALL_LENGTH, Vectors},
    ptrace::{Stop, Thread},
    refusal::Reason,
    system_call::SystemCall,
    tracee::{State, Tracee},
};

/// A function may keep data this far below its stack pointer.
const RED_ZONE: u64 = 128;
/// After this, the thread is left to finish by itself.
const CALLS_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Borrowed<'a> {
    tracee: &'a Tracee,
    thread: &'a Thread,
    state: State,
    vectors: Vectors,
    /// The signal frame's address, which is the stack pointer with which to enter a function.
    frame: u64,
    /// The address of the room that was asked for, between the frame and the red zone.
    pub data: u64,
    memory: &'a Memory,
    gadgets: &'a Gadgets,
    deadline: Instant,
}

impl<'a> Borrowed<'a> {
    /// `data_size` is the room that is wanted on the thread's stack for the arguments of the calls.
    pub fn new(tracee: &'a Tracee, memory: &'a Memory, gadgets: &'a Gadgets, data_size: usize) -> Result<Self, Reason> {
        let (thread, state) = (&tracee.thread, tracee.state.get());
        let vectors = Vectors::of(thread)?;
        let data = (state.registers.stack_pointer() - RED_ZONE - data_size as u64) & !15;
        // `rt_sigreturn` restarts nothing, so the frame points back at the interrupted instruction.
        let registers = state.restarting_call().map_or(state.registers, |call| state.registers.rewound(&call));
        let saved = (registers, &vectors, state.blocked_signals);
        let (frame, bytes) = processor::signal_frame(saved, gadgets.signal_returns[0], data);
        let deadline = Instant::now() + CALLS_TIMEOUT;
        let borrowed = Self { tracee, thread, state, vectors, frame, data, memory, gadgets, deadline };
        borrowed.write(frame, &bytes).map(|()| borrowed)
    }

    pub fn id(&self) -> u32 {
        self.thread.id
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Reason> {
        self.memory.0.write_all_at(bytes, address).map_err(|error| Reason::failed("cannot write to its stack", error))
    }

    /// The inner error is the call's own.
    pub fn system_call(&self, number: i64, arguments: [u64; 6]) -> Result<io::Result<u64>, Reason> {
        self.start(self.gadgets.system_call, &SystemCall { number, arguments })?;
        Ok(match self.finish()? {
            error @ -4095..0 => Err(io::Error::from_raw_os_error(-error as i32)),
            result => Ok(result as u64),
        })
    }

    /// Maps a page that holds `code`, followed by `data_size` writable bytes. The inner error is the kernel's.
    pub fn map_code(&self, code: &[u8], data_size: u64) -> Result<io::Result<u64>, Reason> {
        let [writable, executable] = [libc::PROT_WRITE, libc::PROT_EXEC].map(|it| (libc::PROT_READ | it) as u64);
        let (size, flags) = (LARGEST_PAGE + data_size, (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64);
        let page = match self.system_call(libc::SYS_mmap, [0, size, writable, flags, u64::MAX, 0])? {
            Ok(page) => page,
            error => return Ok(error),
        };
        self.write(page, code)?;
        let protected = self.system_call(libc::SYS_mprotect, [page, LARGEST_PAGE, executable, 0, 0, 0])?;
        if protected.is_err() {
            let unmapped = self.system_call(libc::SYS_munmap, [page, size, 0, 0, 0, 0])?;
            log::debug!("unmapping a page that cannot be run: {unmapped:?}");
        }
        Ok(protected.map(|_| page))
    }

    /// The function must end by jumping to the system call gadget, with the stack pointer that it was entered with.
    pub fn call(&self, function: u64, argument: u64) -> Result<(), Reason> {
        self.start(function, &SystemCall { number: 0, arguments: [argument, 0, 0, 0, 0, 0] })?;
        self.finish().map(drop)
    }

    /// Like `call`, for a function that takes one lock before it does anything. If it would have to wait for that
    /// lock, it is abandoned, and this gives false.
    pub fn call_unless_it_waits(&self, function: u64, [first, second]: [u64; 2]) -> Result<bool, Reason> {
        self.start(function, &SystemCall { number: 0, arguments: [first, second, 0, 0, 0, 0] })?;
        self.thread.run_to_system_call(self.deadline)?;
        let mut now = self.registers()?;
        let SystemCall { number, arguments: [_, operation, ..] } = now.call();
        let waits = number == libc::SYS_futex && operation as i32 & !libc::FUTEX_PRIVATE_FLAG == libc::FUTEX_WAIT;
        if waits {
            // The thread is about to enter the call. No lock has this value, so it returns at once, through the gadget.
            *now.arguments()[2] = u32::MAX.into();
            self.thread.set_general_registers(self.at(self.gadgets.system_call + SYSCALL_LENGTH, now).0)?;
        }
        self.finish().map(|_| !waits)
    }

    /// The registers to run from `address`, and return into the frame.
    pub fn at(&self, address: u64, others: Registers) -> Registers {
        others.returning_into(address, self.frame, self.gadgets.signal_returns[0])
    }

    fn registers(&self) -> Result<Registers, Reason> {
        self.thread.general_registers().map(Registers)
    }

    /// Sets the thread up to run from `address`, with the number and the arguments of `call` in its registers.
    fn start(&self, address: u64, call: &SystemCall) -> Result<(), Reason> {
        self.thread.set_general_registers(self.at(address, self.state.registers).before(call).0)?;
        // Only now: should we die, it takes the frame to undo this.
        self.thread.block_signals(self.state.blocked_signals | DEFERRED_SIGNALS)
    }

    /// Runs to the end of the gadget's system call, and gives its result.
    fn finish(&self) -> Result<i64, Reason> {
        // The thread stops twice for each call, at the same instruction: when it enters the call, and when it leaves it.
        let end = (self.gadgets.system_call + SYSCALL_LENGTH, self.frame);
        while self.registers().map(|it| (it.instruction(), it.stack_pointer()))? != end {
            self.thread.run_to_system_call(self.deadline)?;
        }
        self.thread.run_to_system_call(self.deadline)?;
        Ok(self.registers()?.result())
    }

    /// Puts the thread back as it was, still stopped. It must have made at least one call.
    pub fn give_back(self) -> Result<(), Reason> {
        let state = self.state;
        self.give_back_with(&state)
    }

    /// The general registers go last, since until then the frame can still restore everything.
    pub fn give_back_with(self, state: &State) -> Result<(), Reason> {
        self.thread.run_to_interrupt(&Stop::SystemCall, self.deadline)?;
        // Such a kernel restarts only a call that is really ending, with the first argument that it really had.
        let stand_in = state.restarting_call().filter(|_| processor::RESTARTS_BEFORE_STOP);
        if let Some(call) = stand_in {
            self.system_call(libc::SYS_getpid, call.arguments).map(drop)?;
        }
        self.vectors.restore(self.thread)?;
        self.thread.block_signals(state.blocked_signals)?;
        self.thread.set_general_registers(state.registers.0)?;
        self.tracee.state.set(*state);
        stand_in.map_or(Ok(()), |_| self.thread.run_to_interrupt(&Stop::SystemCall, self.deadline))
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
