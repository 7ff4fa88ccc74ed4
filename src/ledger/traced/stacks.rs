//! Bytes by whole Python stack, for flame graphs. Sites keep only two frames of each.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::{blocks::Block, sites::Sites};
use crate::model::{
    bands::Band,
    event::StackId,
    record::{Frame, Place},
    units::Bytes,
};

/// Smaller frames are in their callers' figures only.
const MOST_FRAMES: usize = 300;
/// Stacks that come after so many calls are known are left out.
const MOST_CALLS: usize = 100_000;

/// Every stack that has been seen, as a tree of calls from the outermost frame.
#[derive(Default)]
pub struct Calls {
    places: Vec<Place>,
    place_numbers: FxHashMap<Place, usize>,
    /// Each with its caller and its place. A caller comes before what it calls.
    all: Vec<(Option<usize>, usize)>,
    call_numbers: FxHashMap<(Option<usize>, usize), usize>,
    innermost: FxHashMap<StackId, usize>,
}

impl Calls {
    /// `frames` start with the innermost.
    pub fn learn(&mut self, stack: StackId, frames: &[Place]) {
        if self.all.len() >= MOST_CALLS {
            return;
        }
        // These stand between every module and its `forward`.
        let is_plumbing = |frame: &Place| {
            frame.file.ends_with("/torch/nn/modules/module.py") && frame.function.ends_with("_call_impl")
        };
        let mut caller = None;
        for frame in frames.iter().rev().filter(|frame| !is_plumbing(frame)) {
            let place = self.place_numbers.get(frame).copied().unwrap_or_else(|| {
                self.places.push(frame.clone());
                self.place_numbers.insert(frame.clone(), self.places.len() - 1);
                self.places.len() - 1
            });
            caller = Some(*self.call_numbers.entry((caller, place)).or_insert_with_key(|&call| {
                self.all.push(call);
                self.all.len() - 1
            }));
        }
        self.innermost.extend(caller.map(|call| (stack, call)));
    }
}

/// The bytes of `model` and `workspace` that each stack holds.
#[derive(Clone, Default)]
pub struct Stacks(FxHashMap<StackId, Bytes>);

fn counts(block: &Block) -> bool {
    block.stack != 0 && matches!(block.owner.band, Band::Model | Band::Workspace)
}

impl Stacks {
    pub fn add(&mut self, block: &Block) {
        if counts(block) {
            *self.0.entry(block.stack).or_default() += block.size;
        }
    }

    pub fn remove(&mut self, block: &Block) {
        if let Some(held) = self.0.get_mut(&block.stack).filter(|_| counts(block)) {
            *held -= block.size;
            if *held == Bytes::ZERO {
                self.0.remove(&block.stack);
            }
        }
    }

    /// Each frame before those that it called, and the largest first among those.
    pub fn frames(&self, sites: &Sites) -> Vec<Frame> {
        let Calls { places, all: calls, innermost, .. } = &sites.calls;
        let mut held = FxHashMap::<usize, Bytes>::default();
        for (stack, &bytes) in &self.0 {
            for call in std::iter::successors(innermost.get(stack).copied(), |&call| calls[call].0) {
                *held.entry(call).or_default() += bytes;
            }
        }
        // A caller holds at least as much as what it calls, and has the lower number, so it is kept too.
        let mut kept: Vec<_> = held.into_iter().collect();
        kept.sort_unstable_by_key(|&(call, bytes)| (Reverse(bytes), call));
        kept.truncate(MOST_FRAMES);
        let called_by = |caller: Option<usize>, depth: u32| {
            kept.iter()
                .rev()
                .filter(move |(call, _)| calls[*call].0 == caller)
                .map(move |&(call, bytes)| (call, bytes, depth))
        };
        let (mut frames, mut waiting) = (Vec::new(), called_by(None, 0).collect::<Vec<_>>());
        while let Some((call, bytes, depth)) = waiting.pop() {
            frames.push(Frame { depth, place: sites.shown(&places[calls[call].1]), bytes });
            waiting.extend(called_by(Some(call), depth + 1));
        }
        frames
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        ledger::traced::owners::{Owner, PoolKind},
        model::units::Time,
    };

    #[test]
    fn one_line_that_is_reached_in_two_ways_is_under_each_caller() {
        let (mut sites, mut stacks) = (Sites::default(), Stacks::default());
        let place = |function: &str| Place { file: "job.py".into(), line: 1, function: function.into() };
        let blocks =
            [(1, "evaluate", 10), (2, "train", 30), (2, "train", 5), (3, "freed", 99)].map(|(stack, caller, size)| {
                sites.learn(stack, &["forward", caller, "main"].map(place));
                Block {
                    stack,
                    ..Block::new(Bytes(size), PoolKind::PYTORCH, Owner::FORWARD, sites.of(stack), Time::ZERO)
                }
            });
        for block in &blocks {
            stacks.add(block);
        }
        stacks.remove(&blocks[3]);
        let frames = stacks.frames(&sites);
        let outline: Vec<_> = frames.iter().map(|it| (it.depth, it.place.function.as_str(), it.bytes.0)).collect();
        assert_eq!(
            outline,
            [(0, "main", 45), (1, "train", 35), (2, "forward", 35), (1, "evaluate", 10), (2, "forward", 10)]
        );
    }
}
