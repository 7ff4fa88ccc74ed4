//! What each process needs attention for, kept between frames, since judging a process takes as long as a frame.

use std::collections::BTreeMap;

use super::view::add_if_gone;
use crate::{
    findings::{self, Finding, Level},
    history::{History, ProcessHistory},
    model::{record::ProcessId, units::Time},
};

const GOOD_FOR: Time = Time::seconds(4);
const MOST_A_FRAME: usize = 32;

struct Verdict {
    at: Time,
    /// It is out of date at once if these change: the process's failures, and whether it is alive.
    facts: (usize, bool),
    first: Option<Finding>,
}

#[derive(Default)]
pub struct Attention(BTreeMap<ProcessId, Verdict>);

impl Attention {
    /// The most pressing finding of a process, if it has one that needs attention.
    pub fn of(&self, id: ProcessId) -> Option<&Finding> {
        self.0.get(&id)?.first.as_ref()
    }

    pub fn has_alarm(&self, id: ProcessId) -> bool {
        self.of(id).is_some_and(|finding| finding.level == Level::Alarm)
    }

    /// Judges the processes whose verdicts are oldest. `cursor` is `None` for the latest moment.
    pub fn refresh(&mut self, history: &History, cursor: Option<Time>) {
        let at = cursor.unwrap_or(history.now);
        self.0.retain(|id, _| history.processes.contains_key(id));
        let mut failures = BTreeMap::<_, usize>::new();
        history.failures.iter().filter(|it| it.time <= at).for_each(|it| *failures.entry(it.process).or_default() += 1);
        let facts = |id, listed: &ProcessHistory| (failures.get(&id).copied().unwrap_or(0), listed.alive_at(at));
        let staleness = |id, listed: &ProcessHistory| match self.0.get(&id).filter(|it| it.facts == facts(id, listed)) {
            Some(verdict) if listed.alive_at(at) => Time(verdict.at.0.abs_diff(at.0)),
            Some(_) => Time::ZERO,
            None => Time::MAX,
        };
        let mut due: Vec<_> =
            history.processes.iter().map(|(&id, it)| (staleness(id, it), it.gpu_peak(), id)).collect();
        due.retain(|&(age, ..)| age >= GOOD_FOR);
        if due.is_empty() {
            return;
        }
        due.sort_unstable();
        let mut scene = cursor.map_or_else(|| history.scene_now(), |time| history.scene_at(time));
        for &(.., process) in due.iter().rev().take(MOST_A_FRAME) {
            let listed = &history.processes[&process];
            add_if_gone(&mut scene, process, listed, at);
            let first = findings::answer(history, &scene, [process], at).into_iter().next().map(|lead| lead.finding);
            self.0.insert(process, Verdict { at, facts: facts(process, listed), first });
        }
    }
}
