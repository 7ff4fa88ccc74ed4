//! The tick, and the watchdog that keeps one running.

use std::{
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use super::{Watch, counters, devices::Stopwatch, listing::Effort, spawn};
use crate::units::Time;

const WATCHDOG_ROUND: Duration = Duration::from_millis(750);

/// Starts a sampler, and another whenever the last is stuck. The new one steps round the lock that the old one holds.
pub fn supervise(watch: &Arc<Watch>) {
    let start = || {
        let post = Arc::new(Stopwatch::default());
        let held = Arc::downgrade(&post);
        spawn("sampler", watch, move |watch| sample(watch, &held));
        post
    };
    let mut post = start();
    while watch.outbox.is_open() {
        thread::sleep(WATCHDOG_ROUND);
        watch.devices.report_hangs(watch);
        if post.is_overdue(watch.clock.now()) {
            post = start();
        }
    }
}

/// Ticks until the watcher is dropped, or the watchdog gives the post to another.
fn sample(watch: &Watch, post: &Weak<Stopwatch>) {
    let mut due = watch.clock.now();
    while let Some(stopwatch) = post.upgrade().filter(|_| watch.outbox.is_open()) {
        let began = watch.clock.now();
        stopwatch.time(watch.clock, || tick(watch, began));
        drop(stopwatch);
        let now = watch.clock.now();
        due += watch.interval;
        if due <= now {
            // Missed ticks are not made up, and a machine too large for the interval still gets a rest.
            due = now + watch.interval.min(now - began).max(Time::millis(1));
        }
        thread::sleep((due - now).into());
    }
}

fn tick(watch: &Watch, now: Time) {
    // The host comes first, so that it is read even while sampler after sampler gets stuck in the driver.
    let with_pools = watch.roster().poll(now, watch.interval, &watch.outbox);
    let slots = watch.devices.open(watch, false);
    let read_devices = |effort| slots.iter().for_each(|slot| slot.read(watch, effort));
    read_devices(Effort::Routine);
    // A pool may have been resized after the driver was asked; the two must be from the same moment to add up.
    if with_pools.into_iter().filter(|&pid| counters::read(watch, pid)).count() > 0 {
        read_devices(Effort::Relist);
    }
}
