//! The tick, and the watchdog that keeps one running.

use std::{
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use super::{Watch, counters, devices::Stopwatch, listing::Effort, spawn, table::Polled};
use crate::{model::units::Time, os::lock::try_lock};

const WATCHDOG_ROUND: Duration = Duration::from_millis(750);

/// Starts a sampler, and replaces it whenever it is stuck or has panicked.
///
/// A stuck sampler holds one device's lock. Its replacement skips that device, and reads everything else.
pub fn supervise(watch: &Arc<Watch>) {
    // Returns the only lasting reference to the sampler's stopwatch. Dropping it tells that sampler to end.
    let start = || {
        let stopwatch = Arc::new(Stopwatch::default());
        let theirs = Arc::downgrade(&stopwatch);
        spawn("sampler", watch, move |watch| sample(watch, &theirs));
        stopwatch
    };
    let mut stopwatch = start();
    while watch.sink.is_open() {
        thread::sleep(WATCHDOG_ROUND);
        watch.devices.report_hangs(watch);
        let is_gone = Arc::weak_count(&stopwatch) == 0;
        if is_gone || stopwatch.is_overdue(watch.clock.now()) {
            log::warn!(
                "replacing the sampler, which {}",
                if is_gone { "panicked or never started" } else { "is stuck" }
            );
            stopwatch = start();
        }
    }
}

/// Ticks until the watcher is dropped, or the watchdog replaces this thread.
fn sample(watch: &Watch, stopwatch: &Weak<Stopwatch>) {
    while let Some(stopwatch) = stopwatch.upgrade().filter(|_| watch.sink.is_open()) {
        let began = watch.clock.now();
        let polled = stopwatch.time(watch.clock, || tick(watch, began));
        if polled.is_restless {
            sleep_until(watch, watch.pace.while_restless().next_tick(began, watch.clock.now()));
        } else {
            let woken = rest(watch, began, &polled);
            stopwatch.time(watch.clock, || poll_counters_only(watch, woken, &polled));
        }
    }
}

/// Sleeps until the next tick at which something is due, and returns its time.
fn rest(watch: &Watch, began: Time, Polled { pools, due, .. }: &Polled) -> Time {
    let due = if pools.is_empty() { *due } else { watch.pace.next_counter_poll(began).min(*due) };
    sleep_until(watch, watch.pace.next_tick(began, watch.clock.now()).max(due))
}

fn sleep_until(watch: &Watch, time: Time) -> Time {
    thread::sleep((time - watch.clock.now()).into());
    watch.clock.now()
}

fn tick(watch: &Watch, now: Time) -> Polled {
    // The host comes first, so that it is read even while sampler after sampler gets stuck in the driver.
    let mut polled = watch.table().poll(now, watch.pace, &watch.sink);
    let slots = watch.devices.open(watch, false);
    let read_devices = |effort| slots.iter().filter_map(|slot| slot.read(watch, effort)).min();
    let any_resized = || polled.pools.iter().filter(|(pid, _)| counters::read(watch, *pid)).count() > 0;
    // Where a pool is likely to have been resized, to learn that first saves asking the driver twice.
    let is_resized = polled.is_restless && any_resized();
    let mut devices_due = read_devices(if is_resized { Effort::Relist } else { Effort::Routine });
    // A pool may have been resized after the driver was asked; the two must be from the same moment to add up.
    if any_resized() {
        devices_due = read_devices(Effort::Relist);
    }
    polled.due = polled.due.min(devices_due.unwrap_or(Time::MAX));
    polled
}

/// The ticks at which only counters are due, until a pool changes size.
///
/// A thread that has slept finds every cache cold, so a tick costs as much as the code and data that it touches.
/// These touch almost none, and leave the sending to the end.
fn poll_counters_only(watch: &Watch, mut now: Time, polled: &Polled) {
    let Polled { pools, due, .. } = polled;
    let read_counters =
        |now| pools.iter().all(|(_, pools)| try_lock(pools).is_some_and(|mut pools| pools.read_counters(now)));
    let began = now;
    while watch.pace.soon(now) < *due && read_counters(now) {
        now = rest(watch, now, polled);
    }
    if watch.pace.soon(began) < *due {
        for (pid, pools) in pools {
            counters::send_buffered(watch, *pid, pools);
        }
    }
}
