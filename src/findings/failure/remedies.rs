//! What to change where a job is simply too large. A change is advised only if it should be enough.

use super::Account;
use crate::{
    findings::engines::refusal_remedy,
    model::{
        bands::Band,
        record::{Allocator, FailedStep, ModuleUse, Need, StepKind, owner},
        units::Bytes,
    },
};

/// The part of the limit that a pool is taken to fill before its pieces no longer fit.
const USABLE: f64 = 0.92;
/// A request is rounded up, and the driver keeps a little for itself.
const SLACK: Bytes = Bytes::mib(64);
const HIDDEN_LIMIT: &str =
    "The GPU had room, so a limit refused it: look for set_per_process_memory_fraction, or the pool's own limit.";

impl Account<'_> {
    /// `Err` is advice too, for where no change is known to be enough.
    pub(super) fn remedy(&self) -> Result<String, String> {
        let (total, asked) = (self.own.sample.bands.total(), self.failure.asked);
        let by_an_engine = self.limit.and_then(|limit| {
            refusal_remedy(&self.life.process, self.refusal, limit.bytes - total, limit.if_alone - total)
        });
        let is_hidden = !self.limit.is_some_and(|limit| limit.is_cap) && total + asked + SLACK <= self.room();
        match self.step.filter(|step| !step.projected.is_empty()) {
            _ if let Some(remedy) = by_an_engine => Ok(remedy),
            _ if is_hidden => Ok(HIDDEN_LIMIT.into()),
            Some(step) => self.for_a_step(step),
            None => self.for_one_request(),
        }
    }

    /// The highest total that the process could have. A snapshot knows only what was free.
    pub(super) fn room(&self) -> Bytes {
        let reach = self.own.sample.bands.total() + self.failure.device_free.unwrap_or_default();
        self.limit.map_or(reach, |limit| limit.bytes)
    }

    pub(super) fn fits(&self, needs: &[Need], factor: f64) -> bool {
        needs.iter().all(|need| need.at(factor).0 as f64 <= self.room().0 as f64 * USABLE)
    }

    /// The remedy for a job that needs `need`, if the room was there but for the pool's free blocks or other processes.
    pub(super) fn without_a_change(&self, need: Bytes) -> Option<String> {
        let pool = self.own.pools.iter().find(|pool| pool.allocator == Allocator::PyTorch && pool.free >= SLACK);
        let taken = self.limit.map_or(Bytes::ZERO, |limit| limit.if_alone - limit.bytes);
        if need > self.room() {
            let fits = taken >= SLACK && need.0 as f64 <= (self.room() + taken).0 as f64 * USABLE;
            return fits.then(|| format!("Give the job a GPU of its own: other processes hold {taken}."));
        }
        let (pool, row) = (pool?, Allocator::PyTorch.row());
        if self.failure.by != row.name {
            let call = row.release.filter(|_| pool.releasable.is_some_and(|free| free >= self.failure.asked))?;
            return Some(format!("Call {call} before that line: PyTorch's cache has the room."));
        }
        let setting = row.fragmentation_setting(&self.life.process).filter(|_| !pool.expandable)?;
        let fits = need + pool.in_small_segments + SLACK.min(Bytes(self.room().0 / 50)) <= self.room();
        fits.then(|| format!("The pool had {} free, but in pieces: start with {setting}.", pool.free))
    }

    fn for_one_request(&self) -> Result<String, String> {
        let (asked, bands) = (self.failure.asked, self.own.sample.bands);
        let remedy = match self.without_a_change(bands.in_use() + asked) {
            Some(remedy) => return Ok(remedy),
            None if self.failure.owner == owner::PARAMETERS && bands.get(Band::Model) > bands.get(Band::Workspace) => {
                "The weights do not fit, so no batch would: load them in a lower precision, or shard or offload them."
            }
            None if bands.in_use() - bands.get(Band::Workspace) + asked + SLACK > self.room() => {
                "That alone does not fit, whatever else is freed: check the tensor's shape, or work on it in parts."
            }
            None => "Have the job hold less at once: free the largest holders before that line, or work in parts.",
        };
        Err(remedy.into())
    }

    /// `use 1/4 of the batch (2, not 8)`, for the largest part that fits. There is no part of a batch of 1.
    pub(super) fn smaller_batch(&self, needs: &[Need]) -> Option<String> {
        let batch = self.step?.input.as_ref().and_then(|input| input.0.first().copied());
        let whole = batch.unwrap_or(64);
        let mut sizes = (1..64).map(|halvings| whole >> halvings).take_while(|&size| size > 0);
        let size = sizes.find(|&size| self.fits(needs, size as f64 / whole as f64))?;
        let parts = whole / size;
        let aside = batch.map_or(format!("if it has {parts} or more"), |batch| format!("{size}, not {batch}"));
        Some(format!("use 1/{parts} of the batch ({aside})"))
    }

    fn for_a_step(&self, step: &FailedStep) -> Result<String, String> {
        if let Some(remedy) = self.without_a_change(step.need().max(step.optimizer.at(1.0))) {
            return Ok(remedy);
        }
        // The optimizer's part does not depend on the batch, and nothing else changes it.
        let lean = Need { fixed: step.optimizer.fixed - step.scratch, ..step.optimizer };
        let for_optimizer = !self.fits(&[step.optimizer], 1.0);
        let for_passes = !self.fits(&step.projected, 1.0) || !for_optimizer;
        let passes = if for_passes { self.changes_to_passes(step) } else { Some(Vec::new()) };
        let mut changes = passes.filter(|_| self.fits(&[lean], 0.0)).ok_or_else(|| self.nothing_is_enough(step))?;
        changes.extend(for_optimizer.then(|| "give the optimizer foreach=False".into()));
        Ok(match &changes[..] {
            [change] => format!("{}{}.", change[..1].to_uppercase(), &change[1..]),
            _ => format!("No one change is enough. Together: {}.", changes.join("; ")),
        })
    }

    /// The fewest changes with which the forward and backward passes fit.
    fn changes_to_passes(&self, step: &FailedStep) -> Option<Vec<String>> {
        let accumulating = if step.accumulating.is_empty() { &step.projected } else { &step.accumulating };
        let accumulate = if step.kind == StepKind::Training { ", and accumulate gradients" } else { "" };
        let batch = |needs: &[Need]| self.smaller_batch(needs).map(|batch| batch + accumulate);
        batch(accumulating).map(|change| vec![change]).or_else(|| {
            let (name, saved) = step.checkpointing.as_ref()?;
            let checkpointed = |needs: &[Need]| {
                let scaling = needs.iter().map(|need| need.scaling).max().unwrap_or_default() - *saved;
                needs.iter().map(|&need| Need { scaling, ..need }).collect::<Vec<_>>()
            };
            let checkpoint = format!("checkpoint {} (saves ~{saved})", ModuleUse::shorten(name));
            if self.fits(&checkpointed(&step.projected), 1.0) {
                return Some(vec![checkpoint]);
            }
            Some(vec![checkpoint, batch(&checkpointed(accumulating))?])
        })
    }

    fn nothing_is_enough(&self, step: &FailedStep) -> String {
        let fixed = step.projected.iter().map(|need| need.fixed).chain([step.optimizer.fixed - step.scratch]).max();
        let (fixed, room) = (fixed.unwrap_or_default(), self.room());
        let with = if step.state_to_come > Bytes::ZERO { " with Adam's state" } else { "" };
        let leaves_room = self.fits(&[Need { fixed, scaling: Bytes::ZERO }], 0.0);
        let ways = if leaves_room { "a smaller input" } else { "sharding, fewer trained weights" };
        format!(
            "No batch is sure to fit: ~{fixed} of the {room} is needed{with} before any input. Try {ways}, or a lower precision."
        )
    }
}
