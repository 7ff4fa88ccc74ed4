//! Has a thread make the call that moves the rest of its data, and return the whole count to the job.
//!
//! That call may wait for any length of time, so the thread is set up to do it all by itself, after we have let it go.

use super::{
    borrowed::Borrowed,
    gadgets::Gadgets,
    machine_code::machine_code,
    memory::Memory,
    processor::{LARGEST_PAGE, RESULT_IN_FRAME},
    refusal::Reason,
    remainder::Remainder,
    system_call::RESTART_UNLESS_HANDLED,
    tracee::{State, Tracee},
};

// Makes the call, adds its result to that in the signal frame, and returns into the frame.
machine_code! {
    completion,
    result = RESULT_IN_FRAME,
    munmap = libc::SYS_munmap,
    page = LARGEST_PAGE,
}

/// The thread stays stopped, as if it had been interrupted in the second call. So if a signal handler is due to run,
/// that call fails and the job gets the short count, as it would have without us.
pub fn complete(tracee: &Tracee, remainder: &Remainder, memory: &Memory, gadgets: &Gadgets) -> Result<(), Reason> {
    let thread = Borrowed::new(tracee, memory, gadgets, remainder.size())?;
    let (call, data) = remainder.lay_out(thread.data);
    thread.write(thread.data, &data)?;
    let page = match thread.map_code(completion(), 0)? {
        Ok(page) => page,
        Err(error) => {
            log::warn!("a system call of thread {} stays cut short: {error}", thread.id());
            return thread.give_back();
        }
    };
    let first = tracee.state.get();
    let repeated = if remainder.is_repeat { first.registers.result() as u64 } else { 0 };
    let registers = thread.at(page, first.registers).before(&call).after(RESTART_UNLESS_HANDLED);
    let registers = registers.keeping([repeated, gadgets.system_call]);
    thread.give_back_with(&State { registers, call: Some(call), ..first })
}
