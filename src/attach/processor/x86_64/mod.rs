//! x86-64's registers and instructions.

mod frame;

use std::{ops::Range, time::Instant};

use libc::user_regs_struct;

pub use self::frame::{RESULT_IN_FRAME, Vectors, signal_frame};
use super::super::{
    ptrace::Thread,
    refusal::Reason,
    system_call::{Caller, RESTART_UNLESS_HANDLED, SystemCall},
};

pub const LARGEST_PAGE: u64 = 4096;
pub const SYSCALL_LENGTH: u64 = 2;
/// `syscall; ret`, and how far into that the `syscall` is.
pub const SYSTEM_CALL: (&[u8], u64) = (b"\x0f\x05\xc3", 0);
/// `mov $15, %rax; syscall`.
pub const SIGNAL_RETURNS: &[&[u8]] = &[b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05", b"\xb8\x0f\0\0\0\x0f\x05"];
/// The bits of a return address on the stack that are the address.
pub const ADDRESS_BITS: u64 = u64::MAX;
/// Where glibc's control block for a thread is, and where the thread's stack may end, from the thread pointer.
pub const CONTROL_BLOCK: Range<i64> = 0..2304;
pub const STACK_END: Range<u64> = 1024..8193;
/// The kernel sets up the restart of a call when the thread goes on from an interrupt.
pub const RESTARTS_BEFORE_STOP: bool = false;

#[derive(Clone, Copy)]
pub struct Registers(pub user_regs_struct);

impl Registers {
    pub fn instruction(&self) -> u64 {
        self.0.rip
    }

    pub fn stack_pointer(&self) -> u64 {
        self.0.rsp
    }

    /// A return address is never in a register.
    #[allow(clippy::unused_self, reason = "every processor has the same functions")]
    pub fn link(&self) -> Option<u64> {
        None
    }

    pub fn result(&self) -> i64 {
        self.0.rax as i64
    }

    /// Those of a system call. A function has the first three in the same places.
    pub fn arguments(&mut self) -> [&mut u64; 6] {
        let it = &mut self.0;
        [&mut it.rdi, &mut it.rsi, &mut it.rdx, &mut it.r10, &mut it.r8, &mut it.r9]
    }

    /// The call that the thread is entering.
    pub fn call(mut self) -> SystemCall {
        SystemCall { number: self.0.orig_rax as i64, arguments: self.arguments().map(|argument| *argument) }
    }

    /// To run from `address`, and return into the signal frame at `frame`, which starts with the return address.
    pub fn returning_into(self, address: u64, frame: u64, _signal_return: u64) -> Self {
        const DIRECTION_FLAG: u64 = 0x400;
        Self(user_regs_struct { rip: address, rsp: frame, eflags: self.0.eflags & !DIRECTION_FLAG, ..self.0 })
    }

    /// As just before the instruction that makes `call`. With no number in `orig_rax`, the kernel restarts nothing.
    pub fn before(mut self, call: &SystemCall) -> Self {
        self.arguments().into_iter().zip(call.arguments).for_each(|(register, value)| *register = value);
        Self(user_regs_struct { rax: call.number as u64, orig_rax: u64::MAX, ..self.0 })
    }

    /// From `before` a call to its end.
    pub fn after(self, result: i64) -> Self {
        let rip = self.0.rip + SYSCALL_LENGTH;
        Self(user_regs_struct { orig_rax: self.0.rax, rax: result as u64, rip, rcx: rip, ..self.0 })
    }

    /// From the end of `call` to `before` it.
    pub fn rewound(self, call: &SystemCall) -> Self {
        Self(user_regs_struct { rip: self.0.rip - SYSCALL_LENGTH, ..self.0 }).before(call)
    }

    /// With two values for `completion.s`.
    pub fn keeping(self, [rbp, rbx]: [u64; 2]) -> Self {
        Self(user_regs_struct { rbp, rbx, ..self.0 })
    }
}

pub fn thread_pointer(thread: &Thread) -> Result<u64, Reason> {
    Ok(thread.general_registers()?.fs_base)
}

/// Whether the thread is in a mode in which it can call an ordinary function. It always is.
#[allow(clippy::unnecessary_wraps, reason = "every processor has the same functions")]
pub fn can_call(_: &Thread) -> Result<bool, Reason> {
    Ok(true)
}

pub fn find_call(thread: &Thread, _: Caller, _: Instant) -> Result<(Registers, Option<SystemCall>), Reason> {
    let mut registers = Registers(thread.general_registers()?);
    // `syscall` leaves its return address in `rcx`. If `rip` is elsewhere, the kernel has set up a restart or a signal
    // handler, and `rax` is no result.
    let has_result = registers.result() < 0 || registers.0.rcx == registers.0.rip;
    let call = Some(registers.call()).filter(|call| call.number >= 0 && has_result);
    if call.is_some_and(|call| call.has_failed_for_a_stop(registers.result())) {
        registers.0.rax = RESTART_UNLESS_HANDLED as u64;
        thread.set_general_registers(registers.0)?;
    }
    Ok((registers, call))
}
