//! What stopping a thread does to the system call that it is in.
//!
//! To the kernel a stop is like a signal with no handler. It restarts most waits where they were. But some fail with
//! `EINTR`, and can only be started over, and a call that has moved part of its data returns with that part.

use super::{descriptor::Descriptor, memory::Memory, process::Process, transfer::Transfer};

/// Which argument of `epoll_wait` and `epoll_pwait` is the timeout, in milliseconds.
pub const EPOLL_TIMEOUT: usize = 3;

/// The kernel's `-ERESTARTNOHAND`: it makes the call again, or fails it with `EINTR` if a signal handler is to run.
pub const RESTART_UNLESS_HANDLED: i64 = -514;

/// Whether it is one of the kernel's own results for an interrupted call, which the job never sees.
pub fn is_restart(result: i64) -> bool {
    (-516..=-512).contains(&result)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SystemCall {
    pub number: i64,
    pub arguments: [u64; 6],
}

/// What becomes of a sleeping call when its thread is stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It goes on as if nothing had happened.
    Restarts,
    /// It can be restarted, but its timeout then starts over.
    TimeoutStartsOver,
    /// The same, but the timeout is the argument `EPOLL_TIMEOUT`, and so can be shortened.
    EpollStartsOver,
    /// It may return part of its data. See `Remainder` for how the rest is then moved.
    IsCutShort,
    /// It may return early or late in a way that cannot be made up for.
    IsSpoiled,
}

/// A thread of the job, for looking at what its calls refer to.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub process: &'a Process,
    pub thread: u32,
    pub memory: &'a Memory,
}

impl Caller<'_> {
    /// The thread's id as the job knows it, which in a container is not ours.
    pub fn own_id(self) -> Option<u32> {
        let ids = self.process.thread_status(self.thread).ok()?.status.nspid.unwrap_or_default();
        Some(ids.last().map_or(self.thread, |&id| id as u32))
    }

    /// The call that it sleeps in, and the address from which that was made. `None` if it is running.
    pub fn sleeping_call(self) -> Option<(SystemCall, u64)> {
        // The file holds "running", or the call's number, its arguments, the stack pointer and the instruction pointer.
        let text = self.process.text(&format!("task/{}/syscall", self.thread)).ok()?;
        let mut words = text.split_whitespace();
        let number = words.next()?.parse().ok()?;
        let words: Vec<_> = words.filter_map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()).collect();
        Some((SystemCall { number, arguments: *words.first_chunk()? }, *words.last()?))
    }

    pub fn descriptor(self, number: u64) -> Descriptor {
        Descriptor::open(self.process, self.thread, number as i32)
    }
}

impl SystemCall {
    /// Some calls fail with `EINTR` after a stop, such as `epoll_wait` and any wait on a socket with a timeout. They
    /// have done nothing, so they can start over. `close` has freed its descriptor.
    pub fn has_failed_for_a_stop(&self, result: i64) -> bool {
        result == -i64::from(libc::EINTR) && self.number != libc::SYS_close
    }

    pub fn transfer(&self, memory: &Memory) -> Option<Transfer> {
        Transfer::parse(self.number, self.arguments, memory)
    }

    /// `None` for a call that is not known to be a mere wait. `malloc` and the dynamic loader sleep in none of the
    /// known ones but `futex`.
    pub fn effect_of_stop(&self, caller: Caller) -> Option<Effect> {
        let arguments = self.arguments;
        let timed_if = |has_timeout: bool| if has_timeout { Effect::TimeoutStartsOver } else { Effect::Restarts };
        // A second call for the rest of the data would have the whole timeout again.
        let cut_unless = |has_timeout: bool| if has_timeout { Effect::IsSpoiled } else { Effect::IsCutShort };
        let may_time_out = |index: usize, is_write| caller.descriptor(arguments[index]).may_time_out(is_write);
        let epoll =
            if (arguments[EPOLL_TIMEOUT] as i32).is_negative() { Effect::Restarts } else { Effect::EpollStartsOver };
        Some(match self.number {
            #[cfg(target_arch = "x86_64")]
            libc::SYS_poll | libc::SYS_select | libc::SYS_pause => Effect::Restarts,
            #[cfg(target_arch = "x86_64")]
            libc::SYS_epoll_wait => epoll,
            libc::SYS_epoll_pwait => epoll,
            libc::SYS_ppoll
            | libc::SYS_pselect6
            | libc::SYS_nanosleep
            | libc::SYS_clock_nanosleep
            | libc::SYS_restart_syscall
            | libc::SYS_futex
            | libc::SYS_wait4
            | libc::SYS_waitid
            | libc::SYS_rt_sigsuspend
            | libc::SYS_semop => Effect::Restarts,
            libc::SYS_rt_sigtimedwait => timed_if(arguments[2] != 0),
            libc::SYS_epoll_pwait2 | libc::SYS_semtimedop => timed_if(arguments[3] != 0),
            libc::SYS_io_getevents if arguments[1] <= 1 => timed_if(arguments[4] != 0),
            libc::SYS_io_getevents => cut_unless(arguments[4] != 0),
            libc::SYS_accept | libc::SYS_accept4 => timed_if(may_time_out(0, false)),
            libc::SYS_recvmmsg => cut_unless(may_time_out(0, false)),
            libc::SYS_sendfile => cut_unless(may_time_out(0, true)),
            libc::SYS_splice => cut_unless(may_time_out(0, false) || may_time_out(2, true)),
            libc::SYS_copy_file_range | libc::SYS_getrandom => Effect::IsCutShort,
            libc::SYS_io_uring_enter | libc::SYS_sendmmsg => Effect::IsSpoiled,
            _ => {
                let transfer = self.transfer(caller.memory)?;
                let descriptor = caller.descriptor(transfer.descriptor);
                let has_timeout = descriptor.may_time_out(transfer.is_write);
                match transfer.least_bytes(&descriptor) {
                    _ if descriptor.is_file() => return None,
                    None => Effect::IsSpoiled,
                    Some(least) if least > 1 || transfer.is_write => cut_unless(has_timeout),
                    Some(_) => timed_if(has_timeout),
                }
            }
        })
    }
}
