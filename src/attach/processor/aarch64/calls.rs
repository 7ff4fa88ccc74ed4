//! Reads from a stopped thread which system call it is in.
//!
//! By the time that it stops, this kernel has forgotten the call. If that is to be restarted, the registers are as
//! before it, and do not say how. So the thread is let into the call again and at once interrupted, while we watch.

use std::time::Instant;

use memchr::memmem;

use super::{
    super::super::{
        ptrace::{Stop, Thread},
        refusal::Reason,
        system_call::{Caller, RESTART_UNLESS_HANDLED, SystemCall},
    },
    Registers, SYSCALL_LENGTH,
};

const SVC: u32 = 0xd400_0001;
const NT_ARM_SYSTEM_CALL: i32 = 0x404;

pub fn find_call(
    thread: &Thread,
    caller: Caller,
    deadline: Instant,
) -> Result<(Registers, Option<SystemCall>), Reason> {
    let is_call = |address| caller.memory.int(address) == Some(SVC);
    loop {
        let found = Registers(thread.general_registers()?);
        let is_rewound = is_call(found.instruction());
        let before = if is_rewound {
            // Only a wait is entered again. In any other call, such as `execve`, the thread is left as it is.
            if found.call().effect_of_stop(caller).is_none() {
                return Ok((found.after(RESTART_UNLESS_HANDLED), Some(found.call())));
            }
            found
        } else if is_call(found.instruction().wrapping_sub(SYSCALL_LENGTH)) && !is_back_from_handler(found, caller) {
            let mut call = found.call();
            call.arguments[0] = first_argument(thread, caller)?;
            if !call.has_failed_for_a_stop(found.result()) {
                return Ok((found, Some(call)));
            }
            thread.set_general_registers(found.rewound(&call).0)?;
            found.rewound(&call)
        } else {
            return Ok((found, None));
        };
        match thread.run_to_any_stop(deadline)? {
            Stop::SystemCall => return Ok((before.after(leave_call(thread, before, deadline)?), Some(before.call()))),
            // A signal has come first. If it has a handler, the call is to fail after all.
            stop => {
                if !is_rewound {
                    thread.set_general_registers(found.0)?;
                }
                match stop {
                    Stop::Group => return Err(Reason::Stopped),
                    Stop::Signal(_) => thread.run_to_interrupt(&stop, deadline)?,
                    _ => {}
                }
            }
        }
    }
}

/// From the start of a call to an interrupt. Gives the call's result, as the kernel has it.
fn leave_call(thread: &Thread, before: Registers, deadline: Instant) -> Result<i64, Reason> {
    thread.interrupt()?;
    thread.run_to_system_call(deadline)?;
    let mut result = Registers(thread.general_registers()?).result();
    if before.call().has_failed_for_a_stop(result) {
        result = RESTART_UNLESS_HANDLED;
        thread.set_general_registers(before.after(result).0)?;
    }
    thread.run_to_interrupt(&Stop::SystemCall, deadline).map(|()| result)
}

/// The result has taken its register. The kernel has a copy, which `/proc` shows only while the thread has a call.
fn first_argument(thread: &Thread, caller: Caller) -> Result<u64, Reason> {
    let set_number = |number: i64| thread.set_register_set(NT_ARM_SYSTEM_CALL, &(number as i32).to_ne_bytes());
    set_number(libc::SYS_getpid)?;
    let call = caller.sleeping_call();
    set_number(-1)?;
    call.map(|(call, _)| call.arguments[0]).ok_or(Reason::Gone)
}

/// Whether a signal frame with these very registers lies below the stack pointer. The result is then the signal's
/// doing, and not ours. If the frame is an old one, the job has had the same result here before.
fn is_back_from_handler(Registers(it): Registers, caller: Caller) -> bool {
    let saved: Vec<_> = it.regs.into_iter().chain([it.sp, it.pc]).flat_map(u64::to_ne_bytes).collect();
    // The frame grows with the vectors, and the stack may end before the larger size.
    let mut below = [6, 20].into_iter().filter_map(|kib| caller.memory.bytes(it.sp.saturating_sub(kib << 10)..it.sp));
    below.any(|bytes| memmem::find(&bytes, &saved).is_some())
}
