//! One reading of everything, with each slow part on its own thread.

use std::{
    cmp::Reverse,
    mem,
    sync::{Arc, Mutex, atomic::Ordering},
    time::{Duration, Instant},
};

use super::{Errands, Filter, Watch, counters, surveyor, topic};
use crate::{
    model::{event::Event, units::Time},
    os::{clock::Clock, lock::lock},
    source::host::census::Census,
};

/// Without persistence mode, a driver takes seconds to start many GPUs.
const FOR_THE_DRIVER: Duration = Duration::from_secs(6);
const FOR_THE_HOST: Duration = Duration::from_secs(3);

/// Returns in bounded time, whatever hangs.
pub fn read_once(filter: Filter, clock: Clock) -> Vec<Event> {
    let events = Arc::new(Mutex::new(Vec::new()));
    let sink = Arc::clone(&events);
    let watch = Watch::new(filter, Time::ZERO, clock, move |batch| lock(&sink).extend(batch));
    watch.falls_back.store(true, Ordering::Relaxed);

    let census = Arc::new(Mutex::new(Census::default()));
    Errands::until(Instant::now() + FOR_THE_DRIVER, |errands| {
        let census = Arc::clone(&census);
        let others = errands.clone();
        errands.run(&watch, move |watch| {
            // The family of a named process must be known before the driver's list, which may hold some of them.
            let named = !watch.filter.pids.is_empty();
            if !named {
                watch.read_devices(&others);
            }
            lock(&census).update();
            if named {
                watch.show_named();
                surveyor::show_children(watch, &lock(&census));
                watch.read_devices(&others);
            }
        });
    });
    watch.devices.report_hangs(&watch);

    let finished = Errands::until(Instant::now() + FOR_THE_HOST, |errands| {
        let others = errands.clone();
        errands.run(&watch, move |watch| {
            let to_search = counters::to_search(&watch.roster(), clock.now());
            surveyor::share_out(watch, &to_search, &others, counters::search);
            surveyor::show_children(watch, &lock(&census));
            surveyor::show_largest(watch);
            let mut pids: Vec<_> =
                watch.roster().entries.iter().map(|(&pid, entry)| (Reverse(entry.reason), pid)).collect();
            pids.sort_unstable();
            surveyor::survey_all(watch, &pids.into_iter().map(|(_, pid)| pid).collect::<Vec<_>>(), &others);
        });
    });
    if !finished {
        let text = "Some processes took too long to read, so their memory is unattributed. Name fewer with -p.";
        watch.outbox.notice(topic::HURRIED, text);
    }
    watch.outbox.close();
    let mut events = mem::take(&mut *lock(&events));
    events.sort_by_key(|event| event.time);
    events
}
