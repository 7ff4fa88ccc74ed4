//! Stamps the watcher's events and notices, and hands them on.

use std::sync::{
    Mutex,
    atomic::{AtomicBool, Ordering},
};

use rustc_hash::FxHashMap;

use crate::{
    model::event::{Event, EventKind},
    os::{clock::Clock, lock::lock},
};

pub struct EventSink {
    pub clock: Clock,
    send: Box<dyn Fn(Vec<Event>) + Send + Sync>,
    notices: Mutex<FxHashMap<String, String>>,
    closed: AtomicBool,
}

impl EventSink {
    pub fn new(clock: Clock, send: impl Fn(Vec<Event>) + Send + Sync + 'static) -> Self {
        Self { clock, send: Box::new(send), notices: Mutex::default(), closed: false.into() }
    }

    pub fn send(&self, kinds: impl IntoIterator<Item = EventKind>) {
        let time = self.clock.now();
        let events: Vec<_> = kinds.into_iter().map(|kind| Event { time, kind }).collect();
        if !events.is_empty() && self.is_open() {
            (self.send)(events);
        }
    }

    /// Sends the notice if its text has changed. Empty text withdraws it.
    pub fn notice(&self, topic: &str, text: &str) {
        let mut notices = lock(&self.notices);
        if notices.get(topic).map_or("", String::as_str) != text {
            log::info!("notice {topic:?}: {text:?}");
            notices.insert(topic.into(), text.into());
            self.send([EventKind::Notice { topic: topic.into(), text: text.into() }]);
        }
    }

    /// Nothing more is sent, and the threads end when they notice.
    pub fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
    }

    pub fn is_open(&self) -> bool {
        !self.closed.load(Ordering::Relaxed)
    }
}
