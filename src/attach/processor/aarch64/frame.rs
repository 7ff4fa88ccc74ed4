//! The vector registers, and the kernel's signal frame. The layouts are those of its `asm/sigcontext.h` and `asm/ptrace.h`.

use super::{
    super::super::{memory::int, ptrace::Thread, refusal::Reason},
    Registers,
};

const NT_ARM_SVE: i32 = 0x405;
const NEON_SIZE: usize = 32 * 16;
const SVE_HEADER_SIZE: usize = 16;

// Offsets in the frame.
const BLOCKED_SIGNALS: usize = 168;
/// The saved `x0`, which the other general registers follow.
pub const RESULT_IN_FRAME: usize = 312;
/// A list of records, each with a magic number and its size.
const RECORDS: usize = 592;
const SMALLEST_FRAME: usize = RECORDS + 4096;

pub struct Vectors {
    /// The 128-bit registers, and then the status and the control register.
    neon: Vec<u8>,
    /// A header, and the whole width of the vectors and predicates. `None` unless the thread is using them.
    sve: Option<Vec<u8>>,
}

impl Vectors {
    pub fn of(thread: &Thread) -> Result<Self, Reason> {
        let header = thread.register_set(NT_ARM_SVE, SVE_HEADER_SIZE).unwrap_or_default();
        let (size, is_in_use) = (int(&header, 0) as usize, int(&header, 12) & 1 != 0);
        let sve = is_in_use.then(|| thread.register_set(NT_ARM_SVE, size)).transpose()?;
        Ok(Self { neon: thread.register_set(libc::NT_PRFPREG, NEON_SIZE + 16)?, sve })
    }

    pub fn restore(&self, thread: &Thread) -> Result<(), Reason> {
        match &self.sve {
            Some(sve) => thread.set_register_set(NT_ARM_SVE, sve),
            None => thread.set_register_set(libc::NT_PRFPREG, &self.neon),
        }
    }
}

/// The address and the bytes of a frame that ends below `end`.
pub fn signal_frame(
    (Registers(it), vectors, blocked_signals): (Registers, &Vectors, u64),
    _signal_return: u64,
    end: u64,
) -> (u64, Vec<u8>) {
    const NEON: u32 = 0x4650_8001;
    const SVE: u32 = 0x5356_4501;
    const MORE: u32 = 0x4558_5401;
    const LAST: [u8; 16] = [0; 16];
    // An alternate signal stack of size 0 is invalid, so the kernel keeps the one that the thread has.
    let mut bytes = vec![0; BLOCKED_SIGNALS];
    bytes.extend(blocked_signals.to_ne_bytes());
    bytes.resize(RESULT_IN_FRAME, 0);
    bytes.extend(it.regs.into_iter().chain([it.sp, it.pc, it.pstate]).flat_map(u64::to_ne_bytes));
    bytes.resize(RECORDS, 0);
    bytes.extend(record(NEON, &[&vectors.neon[NEON_SIZE..][..8], &vectors.neon[..NEON_SIZE]]));

    let sve = vectors.sve.as_ref().map(|sve| {
        let width = int(sve, 8) as u16;
        // There are 32 vectors, and 17 predicates with a bit for each of their bytes.
        let registers = &sve[SVE_HEADER_SIZE..][..usize::from(width) * 32 + usize::from(width) / 8 * 17];
        [record(SVE, &[&u64::from(width).to_ne_bytes(), registers]), LAST.into()].concat()
    });
    // Wide vectors would not fit in the list, so they go in a second one that follows it.
    let second_list = bytes.len() + 32 + LAST.len();
    let size = (second_list + sve.as_ref().map_or(0, Vec::len)).max(SMALLEST_FRAME);
    let start = end - size as u64;
    if let Some(sve) = sve {
        let [address, length] = [start + second_list as u64, sve.len() as u64].map(u64::to_ne_bytes);
        bytes.extend([record(MORE, &[&address, &length]), LAST.into(), sve].concat());
    }
    bytes.resize(size, 0);
    (start, bytes)
}

fn record(magic: u32, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    let size = (8 + content.len()).next_multiple_of(16);
    let mut bytes = [[magic, size as u32].map(u32::to_ne_bytes).concat(), content].concat();
    bytes.resize(size, 0);
    bytes
}
