//! Decides whether a stopped thread can call `dlopen`, which takes the locks of `malloc` and of the dynamic loader.
//!
//! It can if it is asleep in a system call that neither of those makes, or is running code that belongs to neither.
//! Stopped anywhere else, most threaded programs hang.

use std::ops::Range;

use super::{
    address_space::AddressSpace,
    loader::Loader,
    memory::long,
    processor::{ADDRESS_BITS, CONTROL_BLOCK, STACK_END},
    system_call::{Caller, Effect, SystemCall},
};

/// The name of the thread on which the tracer waits for requests.
pub const TRACER_THREAD: &str = "vramscope";
/// For the saved state, `dlopen` and the entry point.
const STACK_NEEDED: u64 = 96 << 10;

/// Where a thread was when it stopped.
pub struct Position {
    pub instruction: u64,
    /// The register in which a function gets its return address, if the processor has one.
    pub link: Option<u64>,
    pub stack_pointer: u64,
    /// glibc's control block for the thread is next to this address.
    pub thread_pointer: u64,
    pub blocked_signals: u64,
    /// The call that the stop has interrupted or cut short, if any.
    pub interrupted: Option<SystemCall>,
}

pub struct Moments<'a> {
    space: &'a AddressSpace,
    loader: &'a Loader,
    /// The addresses to which signal handlers return.
    signal_returns: &'a [u64],
    /// `dl_iterate_phdr`, before glibc 2.34: without libpthread, its lock leaves no trace.
    object_walk: Option<Range<u64>>,
    fork: Option<Range<u64>>,
}

impl<'a> Moments<'a> {
    pub fn new(space: &'a AddressSpace, loader: &'a Loader, signal_returns: &'a [u64]) -> Self {
        let may_lack_locks = space.glibc < 34 && space.pthread.is_none();
        let object_walk = space.libc.symbol(&space.memory, "dl_iterate_phdr").filter(|_| may_lack_locks);
        Self { space, loader, signal_returns, object_walk, fork: space.libc.symbol(&space.memory, "fork") }
    }

    pub fn is_safe(&self, position: &Position, caller: Caller) -> bool {
        let is_safe_place = match &position.interrupted {
            Some(call) => self.effect_if_safe(call, position.instruction, caller).is_some(),
            None => !self.space.unsafe_code.iter().any(|code| code.contains(&position.instruction)),
        };
        is_safe_place
            && self.has_stack_room(position, STACK_NEEDED)
            && caller.own_id().is_some_and(|id| !self.loader.is_used_by(id, caller.memory))
            && !self.is_in_callback(position)
    }

    /// What a stop does to a call that was made from `address`. `None` if `dlopen` is not safe during that call.
    pub fn effect_if_safe(&self, call: &SystemCall, address: u64, caller: Caller) -> Option<Effect> {
        let may_be_a_lock = call.number == libc::SYS_futex && !self.is_futex_wait_for_event(call, address, caller);
        if may_be_a_lock || self.space.loader.code.contains(&address) { None } else { call.effect_of_stop(caller) }
    }

    /// Conditions, semaphores and joins wait with a bitset, or else in libpthread. Locks never do the first.
    fn is_futex_wait_for_event(&self, call: &SystemCall, address: u64, caller: Caller) -> bool {
        const CONTENDED_LOCK: u32 = 2;
        let (operation, expected) = (call.arguments[1] as i32, call.arguments[2] as u32);
        let in_pthread = self.space.pthread.as_ref().is_some_and(|pthread| pthread.code.contains(&address));
        match operation & !(libc::FUTEX_PRIVATE_FLAG | libc::FUTEX_CLOCK_REALTIME) {
            libc::FUTEX_WAIT_BITSET => true,
            libc::FUTEX_WAIT if in_pthread => expected != CONTENDED_LOCK,
            // The tracer waits for requests on memory that it shares with the collector. Locks are private.
            _ => operation == libc::FUTEX_WAIT && caller.process.thread_name(caller.thread) == TRACER_THREAD,
        }
    }

    pub fn is_in_libc(&self, address: u64) -> bool {
        self.space.libc.code.contains(&address)
    }

    /// A coroutine's stack or a signal stack may be tiny, so only the thread's own will do.
    pub fn has_stack_room(&self, position: &Position, needed: u64) -> bool {
        let pointer = position.stack_pointer;
        let has_room = |stack: &Range<u64>| stack.contains(&pointer) && pointer - stack.start >= needed;
        has_room(&self.space.main_stack) || self.thread_stack(position.thread_pointer).as_ref().is_some_and(has_room)
    }

    /// glibc keeps a thread's control block at the top of its stack, and in it the stack's address, size and guard size.
    /// Their offset differs between versions, so they are known by describing a range that ends just past the block.
    fn thread_stack(&self, pointer: u64) -> Option<Range<u64>> {
        let control_block = pointer.checked_add_signed(CONTROL_BLOCK.start)?;
        let block = self.space.memory.some_bytes(control_block, CONTROL_BLOCK.count());
        (0..block.len()).step_by(8).find_map(|at| {
            let [start, size, guard] = [0, 8, 16].map(|field| long(&block, at + field));
            let end = start.checked_add(size)?.checked_sub(pointer)?;
            let is_stack = start != 0 && start < control_block && guard < size && STACK_END.contains(&end);
            is_stack.then(|| start + guard..control_block)
        })
    }

    /// Whether it is in a signal handler, which may have interrupted anything, in a callback of `dl_iterate_phdr`, or
    /// in a fork handler. A `fork` that began with one thread takes no locks, so we must not start a second under it.
    fn is_in_callback(&self, position: &Position) -> bool {
        let returns_to = |depth: usize, is_there: &dyn Fn(u64) -> bool| {
            let stack = self.space.memory.some_bytes(position.stack_pointer & !7, depth);
            let words = stack.chunks_exact(8).map(|word| long(word, 0)).chain(position.link);
            words.map(|word| word & ADDRESS_BITS).any(is_there)
        };
        let is_under = |function: &Option<Range<u64>>, depth| {
            function.as_ref().is_some_and(|function| returns_to(depth, &|address| function.contains(&address)))
        };
        // A handler runs with its signal blocked. Without that, the address on the stack is left from an earlier one.
        position.blocked_signals != 0 && returns_to(8 << 10, &|address| self.signal_returns.contains(&address))
            || is_under(&self.object_walk, 1 << 10)
            // An address left from an earlier `fork` would rule a sleeping thread out for as long as it sleeps.
            || position.interrupted.is_none() && is_under(&self.fork, 256)
    }
}
