//! A stopped thread of the job, and the state in which it is to go on.

use std::{cell::Cell, time::Instant};

use super::{
    moment::Position,
    processor::{self, Registers},
    ptrace::Thread,
    refusal::Reason,
    system_call::{Caller, SystemCall, is_restart},
};

/// What is needed to judge a stopped thread, and with its vector registers to put it back.
#[derive(Clone, Copy)]
pub struct State {
    /// In a system call, they are as at its end, with the kernel's own code for a restart as the result.
    pub registers: Registers,
    /// The call that it is leaving.
    pub call: Option<SystemCall>,
    pub blocked_signals: u64,
}

impl State {
    /// The call that the kernel will make again when the thread goes on.
    pub fn restarting_call(&self) -> Option<SystemCall> {
        self.call.filter(|_| is_restart(self.registers.result()))
    }

    /// The call from which it is just returning with a positive result, and that result.
    pub fn returning_call(&self) -> Option<(SystemCall, u64)> {
        let result = self.registers.result();
        self.call.filter(|_| result > 0).map(|call| (call, result as u64))
    }
}

pub struct Tracee {
    pub thread: Thread,
    pub state: Cell<State>,
}

impl Tracee {
    /// A call that has failed only because of the stop is set to start over.
    pub fn stop(caller: Caller, deadline: Instant) -> Result<Self, Reason> {
        let thread = Thread::stop(caller.thread, caller.thread == caller.process.pid(), deadline)?;
        let (registers, call) = processor::find_call(&thread, caller, deadline)?;
        let state = State { registers, call, blocked_signals: thread.blocked_signals()? };
        Ok(Self { thread, state: Cell::new(state) })
    }

    pub fn position(&self) -> Result<Position, Reason> {
        let state = self.state.get();
        let has_failed = state.registers.result() == -i64::from(libc::EINTR);
        Ok(Position {
            instruction: state.registers.instruction(),
            link: state.registers.link(),
            stack_pointer: state.registers.stack_pointer(),
            thread_pointer: processor::thread_pointer(&self.thread)?,
            blocked_signals: state.blocked_signals,
            interrupted: state.restarting_call().or(state.call.filter(|_| has_failed)),
        })
    }

    /// Changes an argument, other than the first, of the call that is to be restarted.
    pub fn set_argument(&self, index: usize, value: u64) -> Result<(), Reason> {
        let (mut state, mut now) = (self.state.get(), Registers(self.thread.general_registers()?));
        (*state.registers.arguments()[index], *now.arguments()[index]) = (value, value);
        state.call.iter_mut().for_each(|call| call.arguments[index] = value);
        self.state.set(state);
        self.thread.set_general_registers(now.0)
    }
}
