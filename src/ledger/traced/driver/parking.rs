//! Keeps a process's accounts while the driver has it checkpointed, whether `vramscope park` or another tool asked.
//!
//! The driver does the work on a thread of its own. That thread allocates a few staging buffers, copies everything to
//! the host, and frees the driver's root handle, which frees all the rest. To restore, it allocates the same handles
//! with the same sizes under a new root. Device addresses do not change, so every block and line is still valid.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    charges,
    cross_check::CrossChecks,
    physical::{Allocation, Handle, Physical},
};
use crate::{
    ledger::traced::{
        account::{Gpus, SavedGpu},
        host::TracedHost,
        scope::Scope,
    },
    model::{
        event::{Agent, Callers, Driver, Trace},
        record::Memory,
        units::Bytes,
    },
};

/// A parked job can still take blocks from its pool and give them back. This many such events are kept for later, and
/// any more count as dropped.
const MAX_DEFERRED: usize = 100_000;

/// What an event has just done to the process.
pub enum Checkpoint {
    Parked,
    /// The accounts are back. These events, each with its thread, came meanwhile and must now be applied.
    Resumed(Vec<(u32, Trace)>),
}

/// The state that a checkpoint changes.
pub struct Ledgers<'a> {
    pub physical: &'a mut Physical,
    pub cross_checks: &'a mut CrossChecks,
    pub gpus: &'a mut Gpus,
    pub host: &'a mut TracedHost,
}

#[derive(Default)]
pub struct Parking {
    /// The driver's own thread.
    thread: Option<u32>,
    /// The allocations that this thread has freed and may make again, by handle.
    saved: BTreeMap<u32, Vec<Saved>>,
    parked: Option<Parked>,
}

struct Saved {
    allocation: Allocation,
    /// Whether the account that was set aside includes it. It does not if it was freed on its own, before the root.
    is_counted: bool,
}

#[derive(Default)]
struct Parked {
    gpus: BTreeMap<u32, SavedGpu>,
    deferred: Vec<(u32, Trace)>,
    dropped: u64,
}

/// Stands in for the stack of a staging buffer, so that the context pays for it, not the C library that started the
/// thread.
fn staging_callers() -> Callers {
    Callers { entry: "cuCheckpointProcess".into(), ..Callers::default() }
}

/// Whether the call is on a thread of the driver's: nothing is on the stack above the driver but the start of a thread.
fn is_drivers_own(callers: &Callers) -> bool {
    let starts_threads = |object: &String| ["libc.so", "libc-", "libpthread"].iter().any(|it| object.starts_with(it));
    !callers.objects.is_empty() && callers.objects.iter().all(starts_threads) && !callers.entry.starts_with("cu")
}

impl Parking {
    pub fn filter(
        &mut self,
        thread: u32,
        trace: Trace,
        mut ledgers: Ledgers,
        scope: &mut Scope,
    ) -> (Option<Trace>, Option<Checkpoint>) {
        match trace {
            Trace::Driver(Driver::Allocate { root, parent, handle, size, pinned, stack, callers })
                if is_drivers_own(&callers) =>
            {
                self.thread = Some(thread);
                if let Some(saved) = self.take_saved(handle, size, pinned) {
                    let resumed = self.restore_accounts(&mut ledgers, scope);
                    ledgers.restore((root, handle), parent, saved, scope);
                    // The allocation is dealt with, so the event now says only that this thread's call has ended.
                    return (Some(Trace::Driver(Driver::Leave)), resumed);
                }
                let callers = Arc::new(staging_callers());
                (Some(Trace::Driver(Driver::Allocate { root, parent, handle, size, pinned, stack, callers })), None)
            }
            Trace::Driver(Driver::Free { root, handle }) if self.thread == Some(thread) => {
                (Some(trace), self.save(root, handle, &mut ledgers, scope))
            }
            Trace::Take { .. }
            | Trace::Give { .. }
            | Trace::Kept { .. }
            | Trace::Agent(Agent::Pool { .. } | Agent::PrivatePools(_)) => {
                match &mut self.parked {
                    None => return (Some(trace), None),
                    Some(parked) if parked.deferred.len() < MAX_DEFERRED => parked.deferred.push((thread, trace)),
                    Some(parked) => parked.dropped += 1,
                }
                (None, None)
            }
            _ => (Some(trace), None),
        }
    }

    /// Remembers who was paying for what the driver's thread frees. Freeing the root parks the process.
    fn save(&mut self, root: u32, handle: u32, ledgers: &mut Ledgers, scope: &mut Scope) -> Option<Checkpoint> {
        if handle != root {
            let allocation = ledgers.physical.get((root, handle))?.clone();
            self.saved.insert(handle, vec![Saved { allocation, is_counted: false }]);
            return None;
        }
        let children = ledgers.physical.remove_children(root);
        let parks = !children.is_empty() && self.parked.is_none();
        if parks {
            self.set_accounts_aside(ledgers, scope);
        }
        for ((_, handle), allocation) in children {
            let saved = self.saved.entry(handle).or_default();
            saved.retain(|earlier| earlier.is_counted);
            saved.push(Saved { allocation, is_counted: true });
        }
        parks.then_some(Checkpoint::Parked)
    }

    fn set_accounts_aside(&mut self, ledgers: &mut Ledgers, scope: &mut Scope) {
        let staging = charges::charge(&staging_callers());
        let freed_early = self.saved.values().flatten().map(|saved| &saved.allocation);
        let freed_early = freed_early.filter(|it| it.device.is_some() && it.charge != staging);
        let (mut parked, mut total) = (Parked::default(), freed_early.map(|it| it.size).sum::<Bytes>());
        for gpu in ledgers.gpus.iter_mut() {
            let saved = gpu.set_aside(scope);
            if saved.account.ledger_total() > Bytes::ZERO {
                total += saved.account.ledger_total();
                scope.label(scope.time, gpu.index(), "parked".into());
            }
            parked.gpus.insert(gpu.index(), saved);
        }
        self.parked = Some(parked);
        ledgers.set_host_copy(total, scope);
    }

    /// The saved allocation that a new one on the driver's thread brings back, if there is one.
    fn take_saved(&mut self, handle: u32, size: Bytes, pinned: bool) -> Option<Saved> {
        let is_same = |saved: &Saved| saved.allocation.size == size && saved.allocation.device.is_none() == pinned;
        let candidates = self.saved.get_mut(&handle)?;
        Some(candidates.swap_remove(candidates.iter().position(is_same)?))
    }

    fn restore_accounts(&mut self, ledgers: &mut Ledgers, scope: &mut Scope) -> Option<Checkpoint> {
        let Parked { gpus, mut deferred, dropped } = self.parked.take()?;
        for (device, saved) in gpus {
            if saved.account.ledger_total() > Bytes::ZERO {
                scope.label(scope.time, device, "resumed".into());
            }
            ledgers.gpus.get_or_add(device).restore(saved, scope);
        }
        ledgers.set_host_copy(Bytes::ZERO, scope);
        deferred.extend((dropped > 0).then_some((scope.pid, Trace::Dropped { plentiful: dropped, vital: 0 })));
        Some(Checkpoint::Resumed(deferred))
    }
}

impl Ledgers<'_> {
    /// Makes a saved allocation live again, under its new root and parent.
    fn restore(&mut self, handle: Handle, parent: u32, Saved { allocation, is_counted }: Saved, scope: &mut Scope) {
        let (size, charge) = (allocation.size, &allocation.charge);
        self.cross_checks.note_change(scope.time);
        match allocation.device {
            _ if is_counted => {}
            Some(device) => self.gpus.get_or_add(device).grow(scope, |account| account.charge(charge, size)),
            None => self.host.pinned_by(charge).into_iter().for_each(|pinned| *pinned += size),
        }
        self.physical.insert(handle, Allocation { parent, ..allocation });
    }

    fn set_host_copy(&mut self, bytes: Bytes, scope: &mut Scope) {
        self.cross_checks.note_change(scope.time);
        self.host.set_parked(bytes);
        scope.touch(Memory::Host);
    }
}
