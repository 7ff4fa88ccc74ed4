//! When to look for a process's PyTorch counters, and when to send them.

use std::sync::{Arc, Mutex};

use super::{
    Watch,
    entry::{Entry, Reason, SharedPools},
    roster::Roster,
};
use crate::{
    model::{
        event::{Counters, Event, EventKind, Holder},
        units::Time,
    },
    source::{
        host::resident::has_memory,
        pytorch::{Placing, Pools},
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
    may_be_read && !entry.peek.is_found() && now >= entry.peek.search_due
}

fn room(roster: &Roster) -> usize {
    MOST_POOLS.saturating_sub(roster.entries.values().filter(|entry| entry.peek.is_found()).count())
}

/// The processes in which it is time to look for counters.
pub fn to_search(roster: &Roster, now: Time) -> Vec<u32> {
    let due = roster.entries.values().filter(|entry| !entry.held.is_empty() && is_due(entry, now));
    due.map(|entry| entry.process.pid).take(room(roster)).collect()
}

/// Looks in the first few of `holders` that are new to the device, and returns their PIDs, to be `read` next.
pub fn search_newcomers(watch: &Watch, device: u32, holders: &[Holder]) -> Vec<u32> {
    let mut pids: Vec<_> = {
        let (roster, now) = (watch.roster(), watch.clock.now());
        let is_new = |pid: &u32| {
            roster.entries.get(pid).is_some_and(|entry| !entry.held.contains_key(&device) && is_due(entry, now))
        };
        holders.iter().map(|holder| holder.pid).filter(is_new).take(MOST_NEWCOMERS).collect()
    };
    if !pids.is_empty() {
        pids.truncate(room(&watch.roster()));
    }
    for &pid in &pids {
        find(watch, pid);
    }
    pids
}

pub fn search(watch: &Watch, pid: u32) {
    find(watch, pid);
    read(watch, pid);
}

fn find(watch: &Watch, pid: u32) {
    let pools = Pools::find(pid);
    if let Some(Entry { peek, .. }) = watch.roster().entries.get_mut(&pid).filter(|entry| !entry.peek.is_found()) {
        peek.pools = pools.map(|pools| Arc::new(Mutex::new(pools)));
        peek.pause = (peek.pause + peek.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        peek.search_due = watch.clock.now() + peek.pause;
    }
}

/// Sends the counters if they have changed. Says whether a pool's size has, so that the driver's figure has too.
pub fn read(watch: &Watch, pid: u32) -> bool {
    let Some(shared) = watch.roster().entries.get(&pid).and_then(|entry| entry.peek.pools.clone()) else {
        return false;
    };
    let Ok(mut pools) = shared.try_lock() else { return false };
    let there = pools.refresh(watch.clock.now());
    // An exit takes the counters away before the driver lets go. The last ones still tell what was held.
    if !there && !has_memory(pid) {
        return false;
    }

    let roster = &mut *watch.roster();
    let Some(Entry { peek, held, reason, identity: Some(identity), .. }) = roster.entries.get_mut(&pid) else {
        return false;
    };
    if !peek.has(&shared) {
        return false;
    }
    let counters = if there && *reason != Reason::Followed {
        pools.counters(&Placing {
            held,
            devices: &roster.devices,
            device_count: roster.device_count,
            visible_devices: identity.visible_devices.as_deref(),
            bus_order: identity.bus_order,
        })
    } else {
        peek.pools = None;
        Vec::new()
    };
    if counters == peek.sent {
        return false;
    }
    let resized = !counters.iter().map(|pool| pool.reserved).eq(peek.sent.iter().map(|pool| pool.reserved));
    peek.sent.clone_from(&counters);
    watch.outbox.send([EventKind::Counters { pid, pools: counters }]);
    resized
}

/// Sends what glances have seen, each with its own time.
pub fn send_glimpses(watch: &Watch, pid: u32, shared: &SharedPools) {
    let Ok(mut pools) = shared.try_lock() else { return };
    let glimpses = pools.take_glimpses();
    let mut roster = watch.roster();
    let Some(Entry { peek, .. }) = roster.entries.get_mut(&pid).filter(|entry| entry.peek.has(shared)) else { return };
    let event = |(time, seen): (Time, Counters)| {
        *peek.sent.iter_mut().find(|sent| (sent.device, sent.reserved) == (seen.device, seen.reserved))? = seen;
        Some(Event { time, kind: EventKind::Counters { pid, pools: peek.sent.clone() } })
    };
    watch.outbox.send_stamped(glimpses.filter_map(event).collect());
}
