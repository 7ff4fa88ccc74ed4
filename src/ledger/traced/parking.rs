//! Carries a process's account over a checkpoint of the driver's, whether `vramscope park` or another tool asked.
//!
//! The driver does the work on a thread of its own. That thread allocates a few staging buffers, copies everything to
//! the host, and frees the driver's root handle, which frees all the rest. To restore, it allocates the same handles
//! with the same sizes under a new root. Device addresses do not change, so every block and line is still valid.

use std::{collections::BTreeMap, mem, sync::Arc};

use super::{
    Scope, Traced, account::Account, charges, physical::Allocation, references::Inspected, releases::Releases,
};
use crate::model::{
    event::{Agent, Callers, Driver, Trace},
    record::Memory,
    units::{Bytes, Time},
};

/// For this long after a call on the driver's thread, changes of the resident set are taken to be the copy's.
const COPY_SETTLES: Time = Time::millis(500);
/// A parked job can still take blocks from its pool and give them back. Past this many, they count as dropped.
const MOST_DEFERRED: usize = 100_000;

#[derive(Default)]
pub struct Parking {
    /// The driver's own thread, and the time of its latest call.
    thread: Option<(u32, Time)>,
    /// By handle, what that thread has freed and may allocate again.
    saved: BTreeMap<u32, Vec<Saved>>,
    parked: Option<Parked>,
}

struct Saved {
    allocation: Allocation,
    /// The account that was set aside still includes it. One that was freed before the root is not included.
    is_counted: bool,
}

#[derive(Default)]
struct Parked {
    gpus: BTreeMap<u32, (Account, Inspected, Releases)>,
    /// Events about blocks, with their threads, to be applied once the accounts are back.
    deferred: Vec<(u32, Trace)>,
    dropped: u64,
}

impl Parking {
    fn has_host_copy(&self, now: Time) -> bool {
        self.parked.is_some() || self.thread.is_some_and(|(_, latest)| now - latest < COPY_SETTLES)
    }
}

/// With these, a staging buffer is charged to the context, and not to the C library that started the thread.
fn staging_callers() -> Callers {
    Callers { entry: "cuCheckpointProcess".into(), ..Callers::default() }
}

/// Whether nothing but the start of a thread is on the stack above the driver.
fn is_drivers_own(callers: &Callers) -> bool {
    let starts_threads = |object: &String| ["libc.so", "libc-", "libpthread"].iter().any(|it| object.starts_with(it));
    !callers.objects.is_empty() && callers.objects.iter().all(starts_threads) && !callers.entry.starts_with("cu")
}

impl Traced {
    /// Takes the events that belong to a checkpoint, and returns any other to be applied as usual.
    pub(super) fn unless_parking(&mut self, thread: u32, trace: Trace, scope: &mut Scope) -> Option<Trace> {
        match trace {
            Trace::Driver(Driver::Allocate { root, parent, handle, size, pinned, stack, callers })
                if is_drivers_own(&callers) =>
            {
                self.parking.thread = Some((thread, scope.time));
                if self.restore((root, handle), parent, size, pinned, scope) {
                    // All that is left of the event is that this thread's call has ended.
                    return Some(Trace::Driver(Driver::Leave));
                }
                let callers = Arc::new(staging_callers());
                Some(Trace::Driver(Driver::Allocate { root, parent, handle, size, pinned, stack, callers }))
            }
            Trace::Driver(Driver::Free { root, handle }) if self.parking.thread.is_some_and(|it| it.0 == thread) => {
                self.parking.thread = Some((thread, scope.time));
                self.save(root, handle, scope);
                Some(trace)
            }
            // The host copy is no growth of whichever line happens to be running.
            Trace::Running { change: change @ None, .. } if self.parking.has_host_copy(scope.time) => {
                Some(Trace::Running { stack: 0, change })
            }
            Trace::Take { .. }
            | Trace::Give { .. }
            | Trace::Kept { .. }
            | Trace::Agent(Agent::Pool { .. } | Agent::GraphPools(_) | Agent::PrivatePools(_)) => {
                let Some(parked) = &mut self.parking.parked else { return Some(trace) };
                if parked.deferred.len() < MOST_DEFERRED {
                    parked.deferred.push((thread, trace));
                } else {
                    parked.dropped += 1;
                }
                None
            }
            _ => Some(trace),
        }
    }

    /// Remembers who paid for what the driver's thread is about to free.
    fn save(&mut self, root: u32, handle: u32, scope: &mut Scope) {
        if handle != root {
            if let Some(allocation) = self.physical.live.get(&(root, handle)).cloned() {
                self.parking.saved.insert(handle, vec![Saved { allocation, is_counted: false }]);
            }
            return;
        }
        let children: Vec<_> = self.physical.live.extract_if((root, 0)..=(root, u32::MAX), |_, _| true).collect();
        if !children.is_empty() && self.parking.parked.is_none() {
            self.set_accounts_aside(scope);
        }
        for ((_, handle), allocation) in children {
            let saved = self.parking.saved.entry(handle).or_default();
            saved.retain(|earlier| earlier.is_counted);
            saved.push(Saved { allocation, is_counted: true });
        }
    }

    fn set_accounts_aside(&mut self, scope: &mut Scope) {
        let staging = charges::charge(&staging_callers());
        let freed_early = self.parking.saved.values().flatten().map(|saved| &saved.allocation);
        let freed_early = freed_early.filter(|it| it.device.is_some() && it.charge != staging);
        let (mut parked, mut total) = (Parked::default(), freed_early.map(|it| it.size).sum::<Bytes>());
        for gpu in self.gpus.values_mut() {
            let (inspected, releases) = (mem::take(&mut gpu.inspected), mem::take(&mut gpu.releases));
            let account = gpu.change(scope, |account| mem::take(&mut **account));
            if account.ledger_total() > Bytes::ZERO {
                total += account.ledger_total();
                scope.label(scope.time, gpu.index, "parked".into());
            }
            parked.gpus.insert(gpu.index, (account, inspected, releases));
        }
        self.parking.parked = Some(parked);
        self.set_host_copy(total, scope);
    }

    /// Returns whether this is an allocation that was saved, which is then live again.
    fn restore(&mut self, key: (u32, u32), parent: u32, size: Bytes, pinned: bool, scope: &mut Scope) -> bool {
        let is_same = |saved: &Saved| saved.allocation.size == size && saved.allocation.device.is_none() == pinned;
        let Some(candidates) = self.parking.saved.get_mut(&key.1) else { return false };
        let Some(index) = candidates.iter().position(is_same) else { return false };
        let Saved { allocation, is_counted } = candidates.swap_remove(index);
        self.bring_accounts_back(scope);
        self.activity.latest = scope.time;
        match allocation.device.filter(|_| !is_counted) {
            Some(device) => self.gpu(device).grow(scope, |account| account.charge(&allocation.charge, size)),
            None if !is_counted => self.host.pinned_by(&allocation.charge).into_iter().for_each(|it| *it += size),
            None => {}
        }
        self.physical.live.insert(key, Allocation { parent, ..allocation });
        true
    }

    fn bring_accounts_back(&mut self, scope: &mut Scope) {
        let Some(Parked { gpus, deferred, dropped }) = self.parking.parked.take() else { return };
        for (device, (saved, mut inspected, releases)) in gpus {
            if saved.ledger_total() > Bytes::ZERO {
                scope.label(scope.time, device, "resumed".into());
            }
            let gpu = self.gpu(device);
            gpu.change(scope, |account| **account = saved);
            inspected.ran_on = true;
            (gpu.inspected, gpu.releases) = (inspected, releases);
        }
        self.set_host_copy(Bytes::ZERO, scope);
        for (thread, trace) in deferred {
            self.apply(thread, trace, scope);
        }
        if dropped > 0 {
            self.apply(scope.pid, Trace::Dropped { plentiful: dropped, vital: 0 }, scope);
        }
    }

    fn set_host_copy(&mut self, bytes: Bytes, scope: &mut Scope) {
        self.activity.latest = scope.time;
        self.host.inside.parked = bytes;
        scope.downsamplers.entry(Memory::Host).or_default().touch();
    }
}
