//! The call that moves the rest of the data, when our stop has made a system call return with only a part.
//!
//! A thread that sleeps in such a call is never stopped. But one that is running may be inside one, or enter one just
//! then, and `/proc` cannot tell. It then makes this call, and the job gets the sum of the two results.

use super::{
    descriptor::Kind,
    system_call::{Caller, SystemCall},
    transfer::{Transfer, most_bytes},
};

/// The kernel's code for an interrupted call that is to be restarted.
const ERESTARTSYS: i32 = 512;
/// The words of a `msghdr`.
const HEADER_WORDS: usize = size_of::<libc::msghdr>() / 8;

pub struct Remainder {
    call: SystemCall,
    /// Addresses and lengths, for a call that takes a list of buffers. Otherwise it is empty.
    buffers: Vec<[u64; 2]>,
    /// The call moves all of the data again, so its result replaces the first call's.
    pub is_repeat: bool,
}

impl Remainder {
    /// `done` is the call's result, and is positive. `None` if the call would have returned just so in any case.
    pub fn of(call: &SystemCall, done: u64, caller: Caller) -> Option<Self> {
        if let Some(transfer) = call.transfer(caller.memory) {
            return Self::of_transfer(call, &transfer, done, caller);
        }
        let mut arguments = call.arguments;
        // Takes what is done off the count at this index, and gives `None` if nothing is left.
        let mut count_down = |index: usize| {
            arguments[index] = arguments[index].min(most_bytes()).checked_sub(done).filter(|&left| left > 0)?;
            Some(())
        };
        // A call that fills a pipe returns when the pipe is full.
        let waits_for_room = |number| {
            let descriptor = caller.descriptor(number);
            !descriptor.is_nonblocking && !matches!(descriptor.kind, Kind::Pipe)
        };
        let [first, second, third, fourth, ..] = call.arguments;
        match call.number {
            // The kernel has moved these calls' offsets on.
            libc::SYS_sendfile if waits_for_room(first) => count_down(3)?,
            libc::SYS_copy_file_range => count_down(4)?,
            libc::SYS_splice if waits_for_room(third) => {
                count_down(4)?;
                // The first call would have returned once its pipe was empty.
                arguments[5] |= u64::from(libc::SPLICE_F_NONBLOCK);
            }
            libc::SYS_getrandom => {
                count_down(1)?;
                arguments[0] = first + done;
            }
            libc::SYS_io_getevents => {
                const EVENT_SIZE: u64 = 32;
                count_down(1).and(count_down(2))?;
                arguments[3] = fourth + done * EVENT_SIZE;
            }
            libc::SYS_recvmmsg | libc::SYS_sendmmsg => {
                arguments[2] = u64::from(third as u32).checked_sub(done).filter(|&left| left > 0)?;
                arguments[1] = second + done * size_of::<libc::mmsghdr>() as u64;
                let descriptor = caller.descriptor(first);
                let waits =
                    !descriptor.is_nonblocking && fourth as i32 & (libc::MSG_DONTWAIT | libc::MSG_WAITFORONE) == 0;
                let socket = descriptor.socket().filter(|_| waits)?;
                let was_cut = if call.number == libc::SYS_recvmmsg {
                    // Some kernels leave the interruption as the socket's error, which would fail the job's next call.
                    // The kernel has written back what is left of the timeout.
                    let has_timed_out = arguments[4] != 0 && caller.memory.some_bytes(arguments[4], 16) == [0; 16];
                    matches!(socket.take_error(), 0 | ERESTARTSYS | libc::EINTR) && !has_timed_out
                } else {
                    // On a stream it may have sent a part of its last message, which the next must not follow.
                    !socket.is_stream
                };
                was_cut.then_some(())?;
            }
            _ => return None,
        }
        Some(Self { call: SystemCall { arguments, ..*call }, buffers: Vec::new(), is_repeat: false })
    }

    fn of_transfer(call: &SystemCall, transfer: &Transfer, done: u64, caller: Caller) -> Option<Self> {
        let descriptor = caller.descriptor(transfer.descriptor);
        let least = transfer.least_bytes(&descriptor).filter(|&least| done < least)?;
        if transfer.flags & libc::MSG_PEEK != 0 {
            return Some(Self { call: *call, buffers: Vec::new(), is_repeat: true });
        }
        let buffers = transfer.buffers_between(done, least);
        let (number, third) = match (matches!(descriptor.kind, Kind::Socket(_)), transfer.is_write) {
            // A call that has sent something raises no SIGPIPE, and has made its connection.
            (true, true) => (libc::SYS_sendmsg, (transfer.flags & !libc::MSG_FASTOPEN | libc::MSG_NOSIGNAL) as u64),
            (true, false) => (libc::SYS_recvmsg, (transfer.flags | libc::MSG_WAITALL) as u64),
            (false, true) => (libc::SYS_writev, buffers.len() as u64),
            (false, false) => (libc::SYS_readv, buffers.len() as u64),
        };
        let call = SystemCall { number, arguments: [transfer.descriptor, 0, third, 0, 0, 0] };
        Some(Self { call, buffers, is_repeat: false })
    }

    /// How much of the job's memory `lay_out` needs.
    pub fn size(&self) -> usize {
        8 * HEADER_WORDS + 16 * self.buffers.len()
    }

    /// The call, and the bytes that it expects at `address`: a `msghdr` and then the list of buffers.
    pub fn lay_out(&self, address: u64) -> (SystemCall, Vec<u8>) {
        let (mut call, list) = (self.call, address + 8 * HEADER_WORDS as u64);
        if !self.buffers.is_empty() {
            let takes_header = matches!(call.number, libc::SYS_sendmsg | libc::SYS_recvmsg);
            call.arguments[1] = if takes_header { address } else { list };
        }
        let header: [u64; HEADER_WORDS] = [0, 0, list, self.buffers.len() as u64, 0, 0, 0];
        (call, header.iter().chain(self.buffers.as_flattened()).flat_map(|word| word.to_ne_bytes()).collect())
    }
}
