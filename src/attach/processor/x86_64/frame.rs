//! The vector registers, and the kernel's signal frame.

use std::{arch::x86_64::__cpuid_count, mem::offset_of};

use super::{
    super::super::{memory::long, ptrace::Thread, refusal::Reason},
    Registers,
};

const NT_X86_XSTATE: i32 = 0x202;
/// The offset of the saved `rax`.
pub const RESULT_IN_FRAME: usize = 8 + offset_of!(libc::ucontext_t, uc_mcontext.gregs) + 8 * libc::REG_RAX as usize;

/// In the format of `XSAVE`.
pub struct Vectors(Vec<u8>);

impl Vectors {
    pub fn of(thread: &Thread) -> Result<Self, Reason> {
        thread.register_set(NT_X86_XSTATE, 32 << 10).map(Self)
    }

    pub fn restore(&self, thread: &Thread) -> Result<(), Reason> {
        thread.set_register_set(NT_X86_XSTATE, &self.0)
    }
}

/// The address and the bytes of a frame that ends below `end`: a return address, a `ucontext_t`, and the vectors.
pub fn signal_frame(
    (registers, vectors, blocked_signals): (Registers, &Vectors, u64),
    signal_return: u64,
    end: u64,
) -> (u64, Vec<u8>) {
    let vectors = signal_format(&vectors.0);
    let vectors_at = (end - vectors.len() as u64) & !63;
    let context = context(registers, blocked_signals, vectors_at);
    let start = ((vectors_at - size_of_val(&context[..]) as u64) & !15) - 8;
    let mut bytes: Vec<_> = [signal_return].into_iter().chain(context).flat_map(u64::to_ne_bytes).collect();
    bytes.resize((vectors_at - start) as usize, 0);
    bytes.extend(vectors);
    (start, bytes)
}

/// The kernel's `struct ucontext`.
fn context(Registers(it): Registers, blocked_signals: u64, vectors_at: u64) -> Vec<u64> {
    const HAS_XSTATE_AND_STACK_SEGMENT: u64 = 7;
    // An alternate signal stack of size 0 is invalid, so the kernel keeps the one that the thread has.
    let mut words = vec![HAS_XSTATE_AND_STACK_SEGMENT, 0, 0, 0, 0];
    words.extend([it.r8, it.r9, it.r10, it.r11, it.r12, it.r13, it.r14, it.r15]);
    words.extend([it.rdi, it.rsi, it.rbp, it.rbx, it.rdx, it.rax, it.rcx, it.rsp, it.rip, it.eflags]);
    // The segments, four words that describe a fault, the vector registers' address, and eight reserved words.
    words.extend([it.cs | it.ss << 48, 0, 0, 0, 0, vectors_at]);
    words.extend([0; 8]);
    words.push(blocked_signals);
    words
}

/// Adds the sizes and magic numbers without which the kernel restores only the SSE registers. It does the same,
/// silently, if the area is larger than the thread's own, so this one ends with the last feature that is in use.
fn signal_format(vectors: &[u8]) -> Vec<u8> {
    const MAGIC: [u32; 2] = [0x4650_5853, 0x4650_5845];
    const X87_AND_SSE: u64 = 3;
    const DESCRIPTION: usize = 464;
    const HEADER: usize = 512;
    const SMALLEST: u32 = 576;
    let features = long(vectors, HEADER) | X87_AND_SSE;
    let layouts = (2..63).filter(|bit| features >> bit & 1 != 0).map(|bit| __cpuid_count(0xd, bit));
    let size = layouts.map(|layout| layout.ebx + layout.eax).fold(SMALLEST, u32::max);
    let mut bytes = vectors.to_vec();
    bytes.resize(size as usize, 0);
    let description = [MAGIC[0], size + 4, features as u32, (features >> 32) as u32, size, 0, 0, 0, 0, 0, 0, 0];
    bytes[DESCRIPTION..HEADER].copy_from_slice(description.map(u32::to_ne_bytes).as_flattened());
    bytes.extend(MAGIC[1].to_ne_bytes());
    bytes
}
