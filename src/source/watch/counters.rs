//! When to look for a process's PyTorch counters, and when to send them.

use std::sync::{Arc, Mutex};

use super::{
    Watch,
    entry::{Entry, Reason},
    table::ProcessTable,
};
use crate::{
    model::{
        event::{EventKind, GpuProcess},
        units::Time,
    },
    os::lock::try_lock,
    source::{
        host::resident,
        pytorch::{Absent, Placing, Pools},
    },
};

/// Each holds a descriptor open.
const MOST_POOLS: usize = 512;
/// A search takes milliseconds, and these hold up a tick.
const MOST_NEWCOMERS: usize = 8;
const FIRST_PAUSE: Time = Time::millis(100);
const LONGEST_PAUSE: Time = Time::seconds(8);

fn is_due(entry: &Entry, now: Time) -> bool {
    let may_be_read = entry.identity.is_some() && entry.reason != Reason::Followed && !entry.process.unreadable;
    may_be_read && !entry.counter_search.is_found() && now >= entry.counter_search.search_due
}

fn room(table: &ProcessTable) -> usize {
    MOST_POOLS.saturating_sub(table.entries.values().filter(|entry| entry.counter_search.is_found()).count())
}

/// The processes in which it is time to look for counters.
pub fn to_search(table: &ProcessTable, now: Time) -> Vec<u32> {
    let due = table.entries.values().filter(|entry| !entry.held.is_empty() && is_due(entry, now));
    due.map(|entry| entry.process.pid).take(room(table)).collect()
}

/// Looks in the first few of `gpu_processes` that are new to the device, and returns their PIDs, to be `read` next.
pub fn search_newcomers(watch: &Watch, device: u32, gpu_processes: &[GpuProcess]) -> Vec<u32> {
    let mut pids: Vec<_> = {
        let (table, now) = (watch.table(), watch.clock.now());
        let is_new = |pid: &u32| {
            table.entries.get(pid).is_some_and(|entry| !entry.held.contains_key(&device) && is_due(entry, now))
        };
        gpu_processes.iter().map(|gpu_process| gpu_process.pid).filter(is_new).take(MOST_NEWCOMERS).collect()
    };
    if !pids.is_empty() {
        pids.truncate(room(&watch.table()));
    }
    for &pid in &pids {
        find(watch, pid);
    }
    pids
}

pub fn search(watch: &Watch, pid: u32) {
    find(watch, pid);
    read(watch, pid);
    explain(watch);
}

/// Keeps up a notice for as long as a watched job has counters that are not understood.
pub fn explain(watch: &Watch) {
    let is_unknown = |entry: &Entry| entry.counter_search.unknown_layout && entry.reason != Reason::Followed;
    let table = watch.table();
    let text = if table.entries.values().any(is_unknown) {
        "A job's PyTorch lays out its counters in a way that this vramscope does not know, so its pool is unattributed, \
         or lacks allocator-cache and fragmentation. Upgrade vramscope, or trace the job with `vramscope run`."
    } else {
        ""
    };
    watch.sink.notice("counters", text);
}

fn find(watch: &Watch, pid: u32) {
    let pools = Pools::find(pid);
    if let Some(Entry { counter_search, .. }) =
        watch.table().entries.get_mut(&pid).filter(|entry| !entry.counter_search.is_found())
    {
        counter_search.unknown_layout = matches!(pools, Err(Absent::UnknownLayout));
        counter_search.pools = pools.ok().map(|pools| Arc::new(Mutex::new(pools)));
        counter_search.pause = (counter_search.pause + counter_search.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        counter_search.search_due = watch.clock.now() + counter_search.pause;
    }
}

/// Sends the counters if they have changed. Says whether a pool's size has, so that the driver's figure has too.
pub fn read(watch: &Watch, pid: u32) -> bool {
    let Some(shared) = watch.table().entries.get(&pid).and_then(|entry| entry.counter_search.pools.clone()) else {
        return false;
    };
    let Some(mut pools) = try_lock(&shared) else { return false };
    let there = pools.refresh(watch.clock.now());
    // An exit takes the counters away before the driver lets go. The last ones still tell what was held.
    if !there && resident::read(pid).is_none() {
        return false;
    }

    let table = &mut *watch.table();
    let Some(Entry { counter_search, held, reason, identity: Some(identity), .. }) = table.entries.get_mut(&pid) else {
        return false;
    };
    if !counter_search.has(&shared) {
        return false;
    }
    counter_search.unknown_layout = there && pools.has_unknown_layout();
    let counters = if there && *reason != Reason::Followed {
        pools.counters(&Placing {
            held,
            devices: &table.devices,
            device_count: table.device_count,
            visible_devices: identity.visible_devices.as_deref(),
            bus_order: identity.bus_order,
        })
    } else {
        counter_search.pools = None;
        Vec::new()
    };
    if counters == counter_search.sent {
        return false;
    }
    let resized = !counters.iter().map(|pool| pool.reserved).eq(counter_search.sent.iter().map(|pool| pool.reserved));
    counter_search.sent.clone_from(&counters);
    watch.sink.send([EventKind::Counters { pid, pools: counters }]);
    resized
}
