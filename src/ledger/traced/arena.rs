//! A runtime's arena, which reports nothing: what is in it is told from the copies that go there.
//!
//! Weights are copied while the session is made, with the caller waiting. A request's inputs are copied on a stream.

use super::{
    Scope, Traced,
    blocks::Block,
    gpu::Change,
    owners::{Name, Owner, PoolKind},
    sites::SiteId,
};
use crate::model::{
    bands::Band,
    event::StackId,
    units::{Bytes, Time},
};

/// The tracer says a few times a second that the GPU has work. After this long without that, no request is running.
const QUIET: Time = Time::millis(500);

/// How much of an arena the requests that are running use: all of it, for inputs as large as the largest so far.
#[derive(Clone, Copy, Default)]
pub struct Requests {
    largest_input: Bytes,
    /// The largest recent input, and when it came.
    input: Option<(Bytes, Time)>,
    /// The latest sign of work, unless the arena is idle.
    busy: Option<Time>,
}

impl Requests {
    /// Of the bytes that are not weights.
    pub fn in_use(&self, rest: Bytes) -> Bytes {
        match (self.busy, self.input) {
            (None, _) => Bytes::ZERO,
            (Some(_), None) => rest,
            (Some(_), Some((input, _))) => {
                Bytes((u128::from(rest.0) * u128::from(input.0) / u128::from(self.largest_input.0.max(1))) as u64)
            }
        }
    }

    /// An arena grows only when it is full.
    pub fn note_growth(&mut self, now: Time) {
        (self.busy, self.input) = (Some(now), None);
    }

    fn note_input(&mut self, size: Bytes, now: Time) {
        self.largest_input = self.largest_input.max(size);
        if self.input.is_none_or(|(larger, came)| size >= larger || now - came > QUIET) {
            self.input = Some((size, now));
        }
        self.busy = Some(now);
    }
}

/// Whatever was at these addresses has been freed, or is a value that the job writes again and again.
fn overwrite(account: &mut Change, address: u64, size: Bytes) -> bool {
    let starts: Vec<_> = account.blocks.overlapping(address, size).map(|(start, ..)| start).collect();
    starts.iter().filter_map(|&start| account.blocks.remove(start)).count() > 0
}

impl Traced {
    /// `waited_at` is the stack of a caller that waited for the copy. Returns false if the address is in no arena.
    pub(super) fn upload_to_arena(
        &mut self,
        address: u64,
        size: Bytes,
        waited_at: Option<StackId>,
        scope: &mut Scope,
    ) -> bool {
        let in_arena = |pool: &PoolKind| pool.is_arena();
        let found = self.gpus.values_mut().find_map(|gpu| Some((gpu.pools.covering(address).filter(in_arena)?, gpu)));
        let (Some((pool, gpu)), now) = (found, scope.time) else { return false };
        let site = waited_at.map(|stack| self.sites.of(stack));
        // With no Python, there is no stack to say what the caller is doing.
        let is_loading = |site: &SiteId| *site == SiteId::default() || self.sites.owner(*site).band == Band::Model;
        gpu.change(scope, |account| {
            let was_written = overwrite(account, address, size);
            match site.filter(is_loading).filter(|_| !was_written && size > Bytes::ZERO) {
                Some(site) => {
                    let owner = Owner::of_buffer(pool.row().map(|row| Name::Known(row.name)).as_ref(), true);
                    account.blocks.insert(address, Block::new(size, pool, owner, site, now));
                }
                None => account.pools.account(pool).requests.note_input(size, now),
            }
        });
        true
    }

    /// Beside another framework, the work may be that one's, and only copies tell of a request.
    pub(super) fn note_work(&mut self, scope: &mut Scope) {
        let now = scope.time;
        for gpu in self.gpus.values_mut() {
            let has = |pool: &PoolKind| pool.row().is_some() && gpu.pools.size(*pool, &gpu.blocks, false) > Bytes::ZERO;
            let pools: Vec<_> = PoolKind::all().filter(has).collect();
            if let [pool] = pools[..]
                && pool.is_arena()
            {
                gpu.change(scope, |account| account.pools.account(pool).requests.busy = Some(now));
            }
        }
    }

    /// With `at_once`, the job has stopped for a mark or for its end, and so is between two requests.
    pub(super) fn rest_arenas(&mut self, at_once: bool, scope: &mut Scope) {
        for gpu in self.gpus.values_mut() {
            for pool in PoolKind::all().filter(|pool| pool.is_arena()) {
                if gpu.pools.requests(pool).busy.is_some_and(|latest| at_once || scope.time - latest > QUIET) {
                    gpu.change(scope, |account| account.pools.account(pool).requests.busy = None);
                }
            }
        }
    }
}
