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
    /// How often the history has been replaced. Choices made in one mean nothing in the next.
    pub generation: u32,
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

/// What a machine tells the screen, which may be on another.
#[derive(serde::Serialize, serde::Deserialize)]
pub enum Update {
    Records(Vec<Record>),
    Release(super::ReleaseProgress),
}

impl Update {
    pub fn notice(topic: &str, text: String) -> Self {
        Self::Records(vec![Record::Notice { topic: topic.into(), text }])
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

    /// An empty feed for the same screen.
    pub(super) fn sibling(&self) -> Self {
        Self::new(self.inputs.clone())
    }

    pub fn update(&self, update: Update) {
        match update {
            Update::Records(records) => self.push(records),
            Update::Release(progress) => self.release(progress),
        }
    }

    /// For a change that needs no frame of its own, such as [`History::age`].
    pub fn change(&self, change: impl FnOnce(&mut History)) {
        change(&mut self.lock().history);
    }

    pub fn replace(&self, history: History, closed: bool) {
        let mut data = self.lock();
        let fresh = Data { history, closed, generation: data.generation + 1, ..Data::default() };
        let _former = std::mem::replace(&mut *data, fresh);
        self.announce(&mut data, RedrawReason::Change);
        drop(data);
    }

    pub fn notice(&self, topic: &str, text: String) {
        self.update(Update::notice(topic, text));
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
