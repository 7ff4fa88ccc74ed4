//! The tick, and the watchdog that keeps one running.

use std::{
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use super::{Watch, counters, devices::Stopwatch, listing::Effort, spawn, table::Polled};
use crate::model::units::Time;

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
        let next = if polled.is_restless {
            watch.pace.while_restless().next_tick(began, watch.clock.now())
        } else {
            watch.pace.next_tick(began, watch.clock.now()).max(polled.due)
        };
        thread::sleep((next - watch.clock.now()).into());
    }
}

fn tick(watch: &Watch, now: Time) -> Polled {
    // The host comes first, so that it is read even while sampler after sampler gets stuck in the driver.
    let mut polled = watch.table().poll(now, watch.pace, &watch.sink);
    let slots = watch.devices.open(watch, false);
    let read_devices = |effort| slots.iter().filter_map(|slot| slot.read(watch, effort)).min();
    let any_resized = || polled.with_counters.iter().filter(|&&pid| counters::read(watch, pid)).count() > 0;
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
