//! What changed between two recordings, or two moments in them: which figures go with which.

mod json;
mod side;
mod text;
mod verdict;

use std::collections::BTreeSet;

pub use self::{side::Side, verdict::Verdict};
use super::view::{ProcessView, is_of_interest};
use crate::{
    history::change::{Change, between},
    model::{
        bands::Band,
        record::{Detail, Memory},
    },
};

type Likeness<'a> = &'a dyn Fn(&ProcessView, &ProcessView) -> bool;
type Pair<'a> = [Option<&'a ProcessView<'a>>; 2];

/// One memory of a pair. A process that is absent, or not on a GPU, holds nothing there.
pub(super) struct Compared {
    /// As the second side names it, and as each does.
    memory: Memory,
    pub memories: [Memory; 2],
    /// `None` where a side has no figure.
    held: [Option<Detail>; 2],
    peak: [Option<Detail>; 2],
    /// Without its `cached`, so that its total is the bytes in use.
    peak_in_use: [Option<Detail>; 2],
}

pub struct Diff<'a>(pub [Side<'a>; 2]);

impl<'a> Diff<'a> {
    fn has_a_snapshot(&self) -> bool {
        self.0.iter().any(|side| side.history.origin.snapshot.is_some())
    }

    pub(super) fn is_one_recording(&self) -> bool {
        self.0[0].history.origin == self.0[1].history.origin && self.0[0].rank == self.0[1].rank
    }

    /// Within a recording a process is itself. Across two, it is the one with its rank and command, or else the next largest.
    fn pairs(&'a self) -> Vec<Pair<'a>> {
        let [mut pairs, mut unmatched] = self.0.each_ref().map(|side| {
            let ours = |it: &&ProcessView| is_of_interest(side.history, it.process);
            side.views.iter().filter(ours).map(|view| [Some(view), None]).collect::<Vec<Pair>>()
        });
        let role = |view: &ProcessView| (view.process.rank, view.past.gpus().next().is_some());
        let tests: &[Likeness] = if self.is_one_recording() {
            &[&|a, b| a.id == b.id]
        } else {
            &[
                &|a, b| role(a) == role(b) && a.process.command == b.process.command,
                &|a, b| role(a) == role(b),
                &|a, b| role(a).1 == role(b).1,
                &|_, _| true,
            ]
        };
        for alike in tests {
            for [before, after] in pairs.iter_mut().filter(|pair| pair[1].is_none()) {
                let found = unmatched.iter().position(|[it, _]| before.zip(*it).is_some_and(|(a, b)| alike(a, b)));
                *after = found.and_then(|index| unmatched.remove(index)[0]);
            }
        }
        pairs.extend(unmatched.into_iter().map(|[after, _]| [None, after]));
        pairs
    }

    /// Across recordings GPUs pair up in order, for the same job may be given another device.
    fn compare(&self, pair: Pair) -> Vec<Compared> {
        let gpus = pair.map(|view| view.iter().flat_map(|it| it.devices()).map(Memory::Gpu).collect::<Vec<_>>());
        let mut memories: Vec<[Memory; 2]> = if self.is_one_recording() {
            gpus.concat().into_iter().collect::<BTreeSet<_>>().into_iter().map(|memory| [memory; 2]).collect()
        } else {
            let nth =
                |index: usize| Some([0, 1].map(|side| gpus[side].get(index).or(gpus[1 - side].get(index)).copied()));
            (0..).map_while(|index| nth(index).and_then(|[a, b]| Some([a?, b?]))).collect()
        };
        memories.push([Memory::Host; 2]);
        let compared = |memory: [Memory; 2]| {
            let figures = |of: &dyn Fn(&Side, &ProcessView, Memory) -> Option<Detail>| {
                [0, 1].map(|side| match pair[side] {
                    Some(view) if memory[side] == Memory::Host || gpus[side].contains(&memory[side]) => {
                        of(&self.0[side], view, memory[side])
                    }
                    _ => Some(Detail::default()),
                })
            };
            let held = figures(&|_, view, memory| Some(Detail::clone(&view.usages.get(&memory)?.detail)));
            let peak = figures(&|side, view, memory| side.peak_of(view, memory));
            let peak_in_use = figures(&|side, view, memory| side.peak_in_use_of(view, memory));
            Compared { memory: memory[1], memories: memory, held, peak, peak_in_use }
        };
        memories.into_iter().map(compared).collect()
    }
}

/// The change. If one side's breakdowns were not kept, they are left out: every part would look new.
fn change_of(sides: &[Option<Detail>; 2]) -> Option<Change<'_>> {
    let [Some(before), Some(after)] = sides else { return None };
    let mut change = between(before, after);
    let is_bare =
        |it: &Detail| it.owners.is_empty() && it.sample.bands.total() > it.sample.bands.get(Band::Unattributed);
    if is_bare(before) || is_bare(after) {
        change = Change { total: change.total, bands: change.bands, ..Change::default() };
    }
    Some(change)
}
