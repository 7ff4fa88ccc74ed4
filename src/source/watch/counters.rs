//! When to look for a process's PyTorch counters, and when to send them.

use std::sync::{Arc, Mutex};

use super::{
    Watch,
    roster::{Entry, Reason, Roster},
};
use crate::{
    event::{Counters, EventKind},
    source::pytorch::{Placing, Pools},
    units::Time,
};

/// Each holds a descriptor open.
const MOST_POOLS: usize = 512;
const FIRST_PAUSE: Time = Time::millis(100);
const LONGEST_PAUSE: Time = Time::seconds(8);

#[derive(Default)]
pub struct Peek {
    /// Locked apart from the roster: a read waits for the job's memory-map lock.
    pools: Option<Arc<Mutex<Pools>>>,
    sent: Vec<Counters>,
    search_due: Time,
    pause: Time,
}

impl Peek {
    pub fn is_found(&self) -> bool {
        self.pools.is_some()
    }
}

/// The processes in which it is time to look for counters.
pub fn to_search(roster: &Roster, now: Time) -> Vec<u32> {
    let found = roster.entries.values().filter(|entry| entry.peek.is_found()).count();
    let may_have = |entry: &&Entry| {
        entry.identity.is_some()
            && entry.reason != Reason::Followed
            && !entry.held.is_empty()
            && !entry.process.unreadable
    };
    let due =
        roster.entries.values().filter(may_have).filter(|entry| !entry.peek.is_found() && now >= entry.peek.search_due);
    due.map(|entry| entry.process.pid).take(MOST_POOLS.saturating_sub(found)).collect()
}

pub fn search(watch: &Watch, pid: u32) {
    let pools = Pools::find(pid);
    if let Some(Entry { peek, .. }) = watch.roster().entries.get_mut(&pid) {
        peek.pools = pools.map(|pools| Arc::new(Mutex::new(pools)));
        peek.pause = (peek.pause + peek.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        peek.search_due = watch.clock.now() + peek.pause;
    }
    read(watch, pid);
}

/// Sends the counters if they have changed. Says whether a pool's size has, so that the driver's figure has too.
pub fn read(watch: &Watch, pid: u32) -> bool {
    let Some(shared) = watch.roster().entries.get(&pid).and_then(|entry| entry.peek.pools.clone()) else {
        return false;
    };
    let Ok(mut pools) = shared.try_lock() else { return false };
    let there = pools.refresh(watch.clock.now());

    let roster = &mut *watch.roster();
    let Some(Entry { peek, held, reason, identity: Some(identity), .. }) = roster.entries.get_mut(&pid) else {
        return false;
    };
    if !peek.pools.as_ref().is_some_and(|current| Arc::ptr_eq(current, &shared)) {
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
