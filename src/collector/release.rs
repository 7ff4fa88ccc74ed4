//! The actions of `vramscope release` that wait for a job's answer.

use super::requests::Caller;
use crate::{
    model::{
        event::{Action, ReleaseRefusal, Released},
        units::Time,
    },
    source::rings::{Rings, request_for},
};

/// Freeing memory waits for the job's kernels. This is within the time that a caller waits for its answer.
const PATIENCE: Time = Time::seconds(12);

struct Asked {
    caller: Caller,
    pid: u32,
    action: Action,
    since: Time,
}

#[derive(Default)]
pub struct Releases(Vec<Asked>);

impl Releases {
    pub fn ask(&mut self, caller: Caller, pid: u32, action: Action, rings: &Rings, now: Time) {
        match request_for(action).and_then(|request| rings.ask(pid, request)) {
            Some(_) => self.0.push(Asked { caller, pid, action, since: now }),
            None => refuse(caller, ReleaseRefusal::NotListening),
        }
    }

    pub fn answer(&mut self, pid: u32, action: Action, released: Released) {
        for asked in self.0.extract_if(.., |asked| (asked.pid, asked.action) == (pid, action)) {
            asked.caller.answer(&released);
        }
    }

    pub fn give_up_on_overdue(&mut self, rings: &Rings, now: Time) {
        for asked in self.0.extract_if(.., |asked| !rings.has(asked.pid) || now - asked.since > PATIENCE) {
            refuse(asked.caller, if rings.has(asked.pid) { ReleaseRefusal::TimedOut } else { ReleaseRefusal::Exiting });
        }
    }
}

fn refuse(caller: Caller, refusal: ReleaseRefusal) {
    caller.answer(&Released { refusal: Some(refusal), ..Released::default() });
}
