//! The calls that move bytes between a descriptor and buffers (`read`, `write` and their relatives), in one form.

use std::mem::offset_of;

use libc::msghdr;

use super::{
    descriptor::{Descriptor, Kind},
    memory::{Memory, long},
};

/// The kernel's `MAX_RW_COUNT`: no single call moves more.
pub fn most_bytes() -> u64 {
    (1 << 31) - procfs::page_size()
}

pub struct Transfer {
    pub is_write: bool,
    pub descriptor: u64,
    /// Those of `send` and `recv`.
    pub flags: i32,
    /// Each is an address and a length, as in an `iovec`.
    buffers: Vec<[u64; 2]>,
    /// The caller of `recvmsg` has made room for ancillary data.
    takes_control: bool,
}

impl Transfer {
    pub fn parse(
        number: i64,
        [descriptor, second, third, fourth, _, sixth]: [u64; 6],
        memory: &Memory,
    ) -> Option<Self> {
        let list = |start: u64, count: u64| {
            let bytes = memory.bytes(start..start.checked_add(16 * count.min(libc::UIO_MAXIOV as u64))?)?;
            Some(bytes.chunks_exact(16).map(|buffer| [long(buffer, 0), long(buffer, 8)]).collect())
        };
        let mut takes_control = false;
        let (buffers, flags) = match number {
            libc::SYS_read | libc::SYS_pread64 | libc::SYS_write => (vec![[second, third]], 0),
            libc::SYS_readv | libc::SYS_preadv | libc::SYS_writev => (list(second, third)?, 0),
            libc::SYS_preadv2 | libc::SYS_pwritev2 if sixth as i32 == 0 => (list(second, third)?, 0),
            libc::SYS_recvfrom | libc::SYS_sendto => (vec![[second, third]], fourth),
            libc::SYS_recvmsg | libc::SYS_sendmsg => {
                let header = memory.some_bytes(second, size_of::<msghdr>());
                let field = |offset| long(&header, offset);
                takes_control = number == libc::SYS_recvmsg && field(offset_of!(msghdr, msg_control)) != 0;
                (list(field(offset_of!(msghdr, msg_iov)), field(offset_of!(msghdr, msg_iovlen)))?, third)
            }
            _ => return None,
        };
        let is_write = matches!(
            number,
            libc::SYS_write | libc::SYS_writev | libc::SYS_pwritev2 | libc::SYS_sendto | libc::SYS_sendmsg
        );
        Some(Self { is_write, descriptor, flags: flags as i32, buffers, takes_control })
    }

    /// How many bytes the call moves before it returns, if nothing interrupts it and nothing fails. It is at most 1 for
    /// a call that returns with whatever is there. `None` if the rest could not be moved by a second call.
    pub fn least_bytes(&self, descriptor: &Descriptor) -> Option<u64> {
        let all = self.buffers.iter().fold(0u64, |sum, [_, length]| sum.saturating_add(*length)).min(most_bytes());
        let waits_for_all = self.flags & libc::MSG_WAITALL != 0;
        let least = match &descriptor.kind {
            Kind::MemoryDevice => all,
            Kind::File | Kind::Other => 0,
            _ if descriptor.is_nonblocking || self.flags & libc::MSG_DONTWAIT != 0 => 0,
            _ if self.is_write => all,
            Kind::Socket(None) if waits_for_all => return None,
            Kind::Socket(Some(socket)) if socket.is_stream && waits_for_all => all,
            Kind::Socket(Some(socket)) if socket.is_stream => socket.low_water_mark,
            // Its timer runs between bytes, and a second call would wait for its first byte with none.
            Kind::Terminal { least_bytes: 2.., timeout: 1.. } => return None,
            Kind::Terminal { least_bytes, .. } => (*least_bytes).into(),
            Kind::Socket(_) | Kind::Pipe => 1,
        };
        // The kernel has overwritten the size of the room for ancillary data, so a second call could not use it.
        (least <= 1 || !self.takes_control).then_some(least.min(all))
    }

    /// The parts of the buffers that hold the bytes from `start` up to `end`.
    pub fn buffers_between(&self, start: u64, end: u64) -> Vec<[u64; 2]> {
        let mut position = 0u64;
        let part = |&[address, length]: &[u64; 2]| {
            let first = position;
            position = position.saturating_add(length);
            let (from, to) = (first.max(start), position.min(end));
            (from < to).then(|| [address.wrapping_add(from - first), to - from])
        };
        self.buffers.iter().filter_map(part).collect()
    }
}
