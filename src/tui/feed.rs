//! What the screen shows, and the handle through which other threads add to it.

use std::{
    sync::{Arc, Mutex, MutexGuard, mpsc::Sender},
    time::{Duration, Instant},
};

use super::{
    output::Output,
    wakeups::{Input, ProbeUpdate, RedrawReason},
};
use crate::{history::History, model::record::Record, os::lock::lock};

/// Every source ticks once a second, so this much silence means that it is stuck.
const STALE_AFTER: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Data {
    pub history: History,
    pub output: Output,
    pub release: Option<super::ReleaseProgress>,
    /// Nothing more will come.
    pub closed: bool,
    last_record: Option<Instant>,
    reason: RedrawReason,
}

impl Data {
    pub fn is_live(&self) -> bool {
        !self.closed && !self.history.ended
    }

    /// For how long a live source has been silent, once that is too long.
    pub fn silence(&self) -> Option<Duration> {
        self.last_record
            .map(|last_record| last_record.elapsed())
            .filter(|&silence| self.is_live() && silence > STALE_AFTER)
    }

    pub(super) fn take_reason(&mut self) -> RedrawReason {
        std::mem::take(&mut self.reason)
    }
}

/// Records are applied on the sender's thread, so the screen's own thread wakes once a frame, not once a sample.
#[derive(Clone)]
pub struct Feed {
    data: Arc<Mutex<Data>>,
    inputs: Sender<Input>,
}

impl Feed {
    pub(super) fn new(inputs: Sender<Input>) -> Self {
        Self { data: Arc::default(), inputs }
    }

    pub fn push(&self, records: impl IntoIterator<Item = Record>) {
        let mut data = self.lock();
        let mut reason = RedrawReason::Nothing;
        for record in records {
            reason = reason.max(RedrawReason::of(&record, &data.history));
            data.history.apply(record);
        }
        if reason != RedrawReason::Nothing {
            data.last_record = Some(Instant::now());
            self.announce(&mut data, reason);
        }
    }

    /// For a source that has no end: see [`History::age`].
    pub fn age(&self) {
        self.lock().history.age();
    }

    pub fn notice(&self, topic: &str, text: String) {
        self.push([Record::Notice { topic: topic.into(), text }]);
    }

    /// Adds what the job printed.
    pub fn output(&self, bytes: &[u8]) {
        let mut data = self.lock();
        data.output.add(bytes);
        self.announce(&mut data, RedrawReason::Change);
    }

    pub fn probe(&self, update: ProbeUpdate) {
        self.send(Input::Probe(update));
    }

    pub fn release(&self, progress: super::ReleaseProgress) {
        let mut data = self.lock();
        data.release = Some(progress);
        self.announce(&mut data, RedrawReason::Change);
    }

    /// Says that the source has no more to give.
    pub fn close(&self) {
        let mut data = self.lock();
        data.closed = true;
        self.announce(&mut data, RedrawReason::Change);
    }

    pub fn is_live(&self) -> bool {
        self.lock().is_live()
    }

    pub fn with_history<T>(&self, look: impl FnOnce(&History) -> T) -> T {
        look(&self.lock().history)
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Data> {
        lock(&self.data)
    }

    /// False once the screen has closed.
    pub(super) fn send(&self, input: Input) -> bool {
        self.inputs.send(input).is_ok()
    }

    fn announce(&self, data: &mut Data, reason: RedrawReason) {
        if reason > data.reason {
            data.reason = reason;
            self.send(Input::RedrawReason(reason));
        }
    }
}
