//! aarch64's registers and instructions.

mod calls;
mod frame;

use std::ops::Range;

use libc::user_regs_struct;

pub use self::{
    calls::find_call,
    frame::{RESULT_IN_FRAME, Vectors, signal_frame},
};
use super::super::{
    memory::{int, long},
    ptrace::Thread,
    refusal::Reason,
    system_call::SystemCall,
};

/// A kernel has pages of 4, 16 or 64 KiB, and multiples of this suit them all.
pub const LARGEST_PAGE: u64 = 64 << 10;
pub const SYSCALL_LENGTH: u64 = 4;
/// `getppid`, which is `mov x8, 173; svc 0; ret`, and how far into that the `svc` is.
pub const SYSTEM_CALL: (&[u8], u64) = (b"\xa8\x15\x80\xd2\x01\0\0\xd4\xc0\x03\x5f\xd6", 4);
/// `mov x8, 139; svc 0`.
pub const SIGNAL_RETURNS: &[&[u8]] = &[b"\x68\x11\x80\xd2\x01\0\0\xd4"];
/// The bits of a return address on the stack that are the address. Pointer authentication signs it in the rest.
pub const ADDRESS_BITS: u64 = (1 << 48) - 1;
/// Where glibc's control block for a thread is, and where the thread's stack may end, from the thread pointer.
/// The thread's variables lie between the two.
pub const CONTROL_BLOCK: Range<i64> = -2304..0;
pub const STACK_END: Range<u64> = 0..1 << 20;
/// The kernel sets up the restart of a call before the thread stops for an interrupt.
pub const RESTARTS_BEFORE_STOP: bool = true;

// The kernel's sets of registers.
const NT_ARM_TLS: i32 = 0x401;
const NT_ARM_SSVE: i32 = 0x40b;
const NT_ARM_ZA: i32 = 0x40c;
const NT_ARM_GCS: i32 = 0x410;

const NUMBER: usize = 8;
const LINK: usize = 30;

#[derive(Clone, Copy)]
pub struct Registers(pub user_regs_struct);

impl Registers {
    pub fn instruction(&self) -> u64 {
        self.0.pc
    }

    pub fn stack_pointer(&self) -> u64 {
        self.0.sp
    }

    pub fn link(&self) -> Option<u64> {
        Some(self.0.regs[LINK])
    }

    pub fn result(&self) -> i64 {
        self.0.regs[0] as i64
    }

    /// Those of a system call or of a function.
    pub fn arguments(&mut self) -> [&mut u64; 6] {
        let [x0, x1, x2, x3, x4, x5, ..] = &mut self.0.regs;
        [x0, x1, x2, x3, x4, x5]
    }

    /// The call that the thread is entering.
    pub fn call(mut self) -> SystemCall {
        SystemCall { number: self.0.regs[NUMBER] as i64, arguments: self.arguments().map(|argument| *argument) }
    }

    /// To run from `address`, and return into the signal frame at `frame`.
    pub fn returning_into(mut self, address: u64, frame: u64, signal_return: u64) -> Self {
        // With these set, BTI would take it to have just branched there.
        const BRANCH_TYPE: u64 = 3 << 10;
        self.0.regs[LINK] = signal_return;
        Self(user_regs_struct { pc: address, sp: frame, pstate: self.0.pstate & !BRANCH_TYPE, ..self.0 })
    }

    /// As just before the instruction that makes `call`.
    pub fn before(mut self, call: &SystemCall) -> Self {
        self.0.regs[..6].copy_from_slice(&call.arguments);
        self.0.regs[NUMBER] = call.number as u64;
        self
    }

    /// From `before` a call to its end.
    pub fn after(mut self, result: i64) -> Self {
        (self.0.regs[0], self.0.pc) = (result as u64, self.0.pc + SYSCALL_LENGTH);
        self
    }

    /// From the end of `call` to `before` it.
    pub fn rewound(self, call: &SystemCall) -> Self {
        Self(user_regs_struct { pc: self.0.pc - SYSCALL_LENGTH, ..self.0 }).before(call)
    }

    /// With two values for `completion.s`.
    pub fn keeping(mut self, values: [u64; 2]) -> Self {
        self.0.regs[19..=20].copy_from_slice(&values);
        self
    }
}

pub fn thread_pointer(thread: &Thread) -> Result<u64, Reason> {
    Ok(long(&thread.register_set(NT_ARM_TLS, 8)?, 0))
}

/// Whether the thread is in a mode in which it can call an ordinary function. It is not while it uses SME's matrix unit.
pub fn can_call(thread: &Thread) -> Result<bool, Reason> {
    const HEADER_SIZE: usize = 16;
    // A processor that lacks a feature has no such set, and its header then reads as zeroes.
    let header = |kind| thread.register_set(kind, HEADER_SIZE).unwrap_or_default();
    if thread.register_set(NT_ARM_GCS, 8).is_ok_and(|features| long(&features, 0) & 1 != 0) {
        return Err(Reason::ShadowStack);
    }
    let is_streaming = int(&header(NT_ARM_SSVE), 12) & 1 != 0;
    Ok(!is_streaming && int(&header(NT_ARM_ZA), 0) as usize <= HEADER_SIZE)
}
