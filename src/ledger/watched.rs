//! One process on one GPU, seen from outside: NVML's total, PyTorch's counters and a baseline.

use std::collections::VecDeque;

use super::builder::BreakdownBuilder;
use crate::model::{
    bands::Band,
    event::{Baseline, Counters},
    record::{Allocator, Detail, Pool, Series, owner},
    units::{Bytes, Time},
};

/// Allocated bytes count as long-lived when they have not been freed for this long: longer than most steps.
const RECENT: Time = Time::seconds(5);

#[derive(Default)]
pub struct Watched {
    total: Bytes,
    counters: Option<Counters>,
    /// Rising: the allocated figures that may yet be the floor, each with the time at which it was replaced.
    lows: VecDeque<(Time, Bytes)>,
    /// The pool has shrunk or grown since the total was read, so the two do not belong together.
    awaiting_total: bool,
}

impl Watched {
    /// Returns whether there is anything new to see.
    pub fn set_total(&mut self, total: Bytes) -> bool {
        let changed = self.total != total || self.awaiting_total;
        (self.total, self.awaiting_total) = (total, false);
        changed
    }

    /// `with_total` says that the total was read together with the counters.
    pub fn set_counters(&mut self, time: Time, counters: Option<Counters>, with_total: bool) {
        match (self.counters, counters) {
            (Some(old), Some(new)) => {
                self.awaiting_total |= old.reserved != new.reserved && !with_total;
                while self.lows.back().is_some_and(|&(_, low)| low >= old.allocated) {
                    self.lows.pop_back();
                }
                self.lows.push_back((time, old.allocated));
            }
            _ => self.lows.clear(),
        }
        self.counters = counters;
    }

    pub fn is_consistent(&self) -> bool {
        !self.awaiting_total
    }

    pub fn holds_memory(&self) -> bool {
        self.total > Bytes::ZERO
    }

    /// Returns whether the floor may have risen.
    pub fn age(&mut self, now: Time) -> bool {
        let expired = self.lows.partition_point(|&(replaced, _)| now - replaced > RECENT);
        self.lows.drain(..expired);
        expired > 0
    }

    pub fn detail(&self, time: Time, series: Series, baseline: Option<Baseline>) -> Detail {
        let mut builder = BreakdownBuilder::of(self.total);
        let counters = self.counters.filter(|pool| pool.allocated <= pool.reserved && pool.reserved <= self.total);
        let mut pools = Vec::new();
        if let Some(Counters { allocated, reserved, fragmented, .. }) = counters {
            let floor = self.lows.front().map_or(allocated, |&(_, low)| low.min(allocated));
            let free = reserved - allocated;
            builder.measured(Band::Cached, Allocator::PyTorch.row().free_owner, free);
            builder.estimated(Band::Model, owner::LONG_LIVED, floor);
            builder.estimated(Band::Workspace, "short-lived", allocated - floor);
            pools.push(Pool {
                allocator: Allocator::PyTorch,
                size: reserved,
                free,
                releasable: fragmented.map(|fragmented| free - fragmented),
                fragmented: fragmented.unwrap_or_default().min(free),
                ..Pool::default()
            });
        }
        if let Some(baseline) = baseline {
            builder.estimated(Band::Context, "baseline", baseline.gpu);
            // The rest is `libraries` only if both the context and the pool are known. Otherwise it could be either.
            if counters.is_some() {
                builder.estimated(Band::Libraries, owner::OUTSIDE_POOL, builder.left());
            }
        }
        Detail { pools, ordinal: self.counters.and_then(|pool| pool.ordinal), ..builder.into_detail(time, series) }
    }
}
