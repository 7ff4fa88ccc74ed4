//! Decides whether a stopped thread can call `dlopen`, which takes the locks of `malloc` and of the dynamic loader.
//!
//! It can if it is asleep in a system call that neither of those makes, or is running code that belongs to neither.
//! Stopped anywhere else, most threaded programs hang.

use std::ops::Range;

use super::{
    super::{
        address_space::AddressSpace,
        elf::{int, long},
        process::Process,
    },
    Reason,
    frame::Gadgets,
    tracee::State,
};

/// For the frame, `dlopen` and the entry point.
const STACK_NEEDED: u64 = 96 << 10;

const SAFE_SLEEPS: &[i64] = &[
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_poll,
    libc::SYS_ppoll,
    libc::SYS_select,
    libc::SYS_pselect6,
    libc::SYS_epoll_wait,
    libc::SYS_epoll_pwait,
    libc::SYS_accept,
    libc::SYS_accept4,
    libc::SYS_nanosleep,
    libc::SYS_clock_nanosleep,
    libc::SYS_restart_syscall,
    libc::SYS_wait4,
    libc::SYS_waitid,
    libc::SYS_pause,
    libc::SYS_rt_sigsuspend,
];

pub struct Moments<'a> {
    space: &'a AddressSpace,
    gadgets: &'a Gadgets,
    /// `_rtld_global`, in which the loader keeps its locks.
    loader_data: Range<u64>,
    /// `_r_debug.r_state`: not 0 while objects are being added or removed.
    loader_state: u64,
    /// `dl_iterate_phdr`, before glibc 2.34: without libpthread, its lock leaves no trace.
    object_walk: Option<Range<u64>>,
}

impl<'a> Moments<'a> {
    pub fn new(space: &'a AddressSpace, gadgets: &'a Gadgets) -> Result<Self, Reason> {
        let symbol = |name| space.loader.symbol(&space.memory, name).ok_or(Reason::Starting);
        let may_lack_locks = space.glibc < 34 && space.pthread.is_none();
        Ok(Self {
            space,
            gadgets,
            loader_data: symbol("_rtld_global")?,
            loader_state: symbol("_r_debug")?.start.wrapping_add(24),
            object_walk: space.libc.symbol(&space.memory, "dl_iterate_phdr").filter(|_| may_lack_locks),
        })
    }

    /// A thread asleep in any other call is left alone: a stop would cut a `write` short, or make a `semop` fail.
    pub fn is_worth_stopping(&self, process: &Process, thread: u32) -> bool {
        let Ok(text) = process.text(&format!("task/{thread}/syscall")) else { return true };
        // "running", or the call's number, its six arguments, the stack pointer and the instruction pointer.
        let mut words = text.split_whitespace();
        let Some(number) = words.next().and_then(|word| word.parse().ok()) else { return true };
        let rest: Vec<_> = words.filter_map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()).collect();
        matches!(rest[..], [_, second, third, _, _, _, _, at] if self.is_safe_sleep(number, [second, third], at))
    }

    pub fn is_safe(&self, state: &State) -> bool {
        let it = &state.registers;
        let is_safe_place = match state.interruption() {
            Some(_) => self.is_safe_sleep(it.orig_rax as i64, [it.rsi, it.rdx], it.rip),
            None => !self.space.unsafe_code.iter().any(|code| code.contains(&it.rip)),
        };
        is_safe_place && self.has_stack_room(state) && self.loader_is_idle() && !self.is_in_callback(state)
    }

    fn is_safe_sleep(&self, number: i64, [second, third]: [u64; 2], at: u64) -> bool {
        const CONTENDED_LOCK: u32 = 2;
        let in_pthread = self.space.pthread.as_ref().is_some_and(|pthread| pthread.code.contains(&at));
        let is_safe_call = match number {
            // Conditions, semaphores and joins wait with a bitset, or else in libpthread. Locks never do the first.
            libc::SYS_futex => match second as i32 & 0x7f {
                libc::FUTEX_WAIT_BITSET => true,
                libc::FUTEX_WAIT => in_pthread && third as u32 != CONTENDED_LOCK,
                _ => false,
            },
            _ => SAFE_SLEEPS.contains(&number),
        };
        is_safe_call && !self.space.loader.code.contains(&at)
    }

    /// A coroutine's stack or a signal stack may be tiny, so only the thread's own will do.
    fn has_stack_room(&self, state: &State) -> bool {
        let pointer = state.registers.rsp;
        let has_room = |stack: &Range<u64>| stack.contains(&pointer) && pointer - stack.start >= STACK_NEEDED;
        has_room(&self.space.main_stack) || self.thread_stack(state.registers.fs_base).as_ref().is_some_and(has_room)
    }

    /// glibc keeps a thread's control block at the top of its stack, and in it the stack's address, size and guard size.
    /// Their offset differs between versions, so they are known by describing a range that ends just past the block.
    fn thread_stack(&self, control_block: u64) -> Option<Range<u64>> {
        const CONTROL_BLOCK_SIZE: usize = 2304;
        let block = self.space.memory.some_bytes(control_block, CONTROL_BLOCK_SIZE);
        (0..block.len()).step_by(8).find_map(|at| {
            let [start, size, guard] = [0, 8, 16].map(|field| long(&block, at + field));
            let past_block = start.checked_add(size)?.checked_sub(control_block)?;
            let is_stack = start != 0 && start < control_block && guard < size && (1024..=8192).contains(&past_block);
            is_stack.then(|| start + guard..control_block)
        })
    }

    /// Whichever thread holds one of its locks: our `dlopen` would wait for another, and might deadlock with it.
    fn loader_is_idle(&self) -> bool {
        const RECURSIVE: u32 = 1;
        let Some(data) = self.space.memory.bytes(self.loader_data.clone()) else { return false };
        // Their offsets differ between versions, so they are known by their shape: lock, count, owner, users, kind.
        let is_held_mutex = |at: usize| {
            let [lock, count, owner, users, kind] = [0, 4, 8, 12, 16].map(|field| int(&data, at + field));
            kind == RECURSIVE && matches!(lock, 1 | 2) && (1..256).contains(&count) && owner != 0 && users <= 1
        };
        self.space.memory.int(self.loader_state) == Some(0)
            && !(0..data.len()).step_by(8).any(|at| matches!(data[at], 1 | 2) && is_held_mutex(at))
    }

    /// In a signal handler, which may have interrupted anything, or under `dl_iterate_phdr`.
    fn is_in_callback(&self, state: &State) -> bool {
        let returns_to = |depth: usize, is_there: &dyn Fn(u64) -> bool| {
            let stack = self.space.memory.some_bytes(state.registers.rsp & !7, depth);
            stack.chunks_exact(8).any(|word| is_there(long(word, 0)))
        };
        // A handler runs with its signal blocked. Without that, the address on the stack is left from an earlier one.
        state.blocked_signals != 0 && returns_to(8 << 10, &|address| self.gadgets.signal_returns.contains(&address))
            || self.object_walk.as_ref().is_some_and(|walk| returns_to(1 << 10, &|address| walk.contains(&address)))
    }
}
