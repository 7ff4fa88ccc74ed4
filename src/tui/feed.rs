//! What the screen shows, and the handle through which other threads add to it.

use std::{
    sync::{Arc, Mutex, MutexGuard, mpsc::Sender},
    time::{Duration, Instant},
};

use super::{input::Input, output::Output};
use crate::{
    history::History,
    lock::lock,
    probe::{Concerns, Step},
    snapshot::{Sample, Snapshot},
};

/// Every source ticks once a second, so this much silence means that it is stuck.
const STALE_AFTER: Duration = Duration::from_secs(3);

pub enum ProbeNews {
    Concerns {
        device: u32,
        concerns: Concerns,
    },
    Step(Box<Step>),
    /// With its conclusion, or with why it failed.
    Over(Result<Vec<String>, String>),
}

#[derive(Default)]
pub struct Data {
    pub history: History,
    pub output: Output,
    /// Nothing more will come.
    pub closed: bool,
    heard: Option<Instant>,
    news: News,
}

/// What has come since the last frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum News {
    #[default]
    Nothing,
    TimePassed,
    /// Figures moved, but no total by much: a job at work.
    Churn,
    Change,
}

impl News {
    fn of(snapshot: &Snapshot, history: &History) -> Self {
        let of_sample = |sample: &Sample| {
            let last = history.track(sample.series).and_then(|track| track.timeline.last());
            (last.map(|last| last.bands.total()), Some(sample.bands.total()))
        };
        let totals = match snapshot {
            Snapshot::Tick(_) => return Self::TimePassed,
            Snapshot::Sample(sample) => of_sample(sample),
            Snapshot::Detail(detail) | Snapshot::Peak(detail) => of_sample(&detail.sample),
            Snapshot::Load(load) => (history.devices.get(&load.device).and_then(|device| device.load.used), load.used),
            _ => return Self::Change,
        };
        match totals {
            (Some(before), Some(after)) if before.0.abs_diff(after.0) <= before.0 / 100 => Self::Churn,
            _ => Self::Change,
        }
    }
}

impl Data {
    pub fn is_live(&self) -> bool {
        !self.closed && !self.history.ended
    }

    /// For how long a live source has been silent, once that is too long.
    pub fn silence(&self) -> Option<Duration> {
        self.heard.map(|heard| heard.elapsed()).filter(|&silence| self.is_live() && silence > STALE_AFTER)
    }

    pub(super) fn take_news(&mut self) -> News {
        std::mem::take(&mut self.news)
    }
}

/// Snapshots are applied on the sender's thread, so the screen's own thread wakes once a frame, not once a sample.
#[derive(Clone)]
pub struct Feed {
    data: Arc<Mutex<Data>>,
    inputs: Sender<Input>,
}

impl Feed {
    pub(super) fn new(inputs: Sender<Input>) -> Self {
        Self { data: Arc::default(), inputs }
    }

    pub fn push(&self, snapshots: impl IntoIterator<Item = Snapshot>) {
        let mut data = self.lock();
        let mut news = News::Nothing;
        for snapshot in snapshots {
            news = news.max(News::of(&snapshot, &data.history));
            data.history.apply(snapshot);
        }
        if news != News::Nothing {
            data.heard = Some(Instant::now());
            self.announce(&mut data, news);
        }
    }

    /// For a source that has no end: see [`History::age`].
    pub fn age(&self) {
        self.lock().history.age();
    }

    pub fn notice(&self, topic: &str, text: String) {
        self.push([Snapshot::Notice { topic: topic.into(), text }]);
    }

    /// Adds what the job printed.
    pub fn output(&self, bytes: &[u8]) {
        let mut data = self.lock();
        data.output.add(bytes);
        self.announce(&mut data, News::Change);
    }

    pub fn probe(&self, news: ProbeNews) {
        self.send(Input::Probe(news));
    }

    /// Says that the source has no more to give.
    pub fn close(&self) {
        let mut data = self.lock();
        data.closed = true;
        self.announce(&mut data, News::Change);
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

    fn announce(&self, data: &mut Data, news: News) {
        if news > data.news {
            data.news = news;
            self.send(Input::News(news));
        }
    }
}
