//! Runs the probe for the screen, on threads, so that the screen stays live whatever the driver does.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc::{self, Receiver},
    },
    thread,
    time::Duration,
};

use crate::{
    collector::live::Live,
    probe::{self, Options},
    tui::{Feed, ProbeUpdate},
};

/// How long quitting waits for a cancelled probe to end its children.
const WIND_DOWN: Duration = Duration::from_millis(600);

pub struct Prober {
    feed: Feed,
    live: Arc<Live>,
    cancel: Arc<AtomicBool>,
    /// Closes when the running probe is over.
    running: Option<Receiver<()>>,
}

impl Prober {
    pub fn new(feed: Feed, live: Arc<Live>) -> Self {
        Self { feed, live, cancel: Arc::default(), running: None }
    }

    pub fn check(&self, device: u32) {
        self.spawn(move |_| Ok(ProbeUpdate::Concerns { device, concerns: probe::concerns(device)? }));
    }

    pub fn start(&mut self, device: u32, mapped_by: Option<u32>) {
        let (alive, running) = mpsc::channel();
        (self.cancel, self.running) = (Arc::default(), Some(running));
        let (cancel, live) = (Arc::clone(&self.cancel), Arc::clone(&self.live));
        live.follow(std::process::id());
        self.spawn(move |feed| {
            let _alive = alive;
            let outcome = probe::run(&Options { device, mapped_by, ..Options::default() }, &cancel, |step| {
                feed.probe(ProbeUpdate::Step(Box::new(step.clone())));
            });
            live.reload_baselines();
            Ok(ProbeUpdate::Over(Ok(outcome?.conclusion())))
        });
    }

    pub fn cancel(&self) {
        self.cancel.store(true, Ordering::Relaxed);
    }

    pub fn stop(self) {
        self.cancel();
        self.running.map(|running| running.recv_timeout(WIND_DOWN));
    }

    fn spawn(&self, work: impl FnOnce(&Feed) -> anyhow::Result<ProbeUpdate> + Send + 'static) {
        let feed = self.feed.clone();
        let failed = |why: String| ProbeUpdate::Over(Err(why));
        let spawned = thread::Builder::new().name("probe".into()).spawn(move || {
            feed.probe(match panic::catch_unwind(AssertUnwindSafe(|| work(&feed))) {
                Ok(update) => update.unwrap_or_else(|error| failed(format!("{error:#}"))),
                Err(_) => failed("it panicked".into()),
            });
        });
        if let Err(error) = spawned {
            self.feed.probe(failed(format!("cannot start a thread: {error}")));
        }
    }
}
