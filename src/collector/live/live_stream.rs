//! Turns the watcher's events and the runs' records into one stream, on one timeline.

use super::{
    hints::Hints,
    merge::{Feed, Merge},
    runs::Run,
    shift::shift,
};
use crate::{
    collector::baselines::Baselines,
    ledger::Ledger,
    model::{
        event::{Event, EventKind},
        record::{Origin, Record},
        topic,
        units::Time,
    },
    source::Filter,
};

/// A probe in another terminal, or a traced run, may store a baseline at any time.
const LOOK_FOR_BASELINES: Time = Time::seconds(5);

pub struct LiveStream {
    filter: Filter,
    ledger: Ledger,
    merge: Merge,
    hints: Hints,
    /// The stream's start, since the Unix epoch: that of the oldest run going on, so that all its history fits.
    started: Time,
    /// How long after that the watcher's clock starts. It is added to the times of the watcher's records.
    watcher_offset: Time,
    baselines: Baselines,
    baselines_due: Time,
    /// The topics of each run's standing notices.
    run_notices: Vec<(u32, String)>,
}

impl LiveStream {
    pub fn new(filter: Filter, origin: Origin, runs: &[Run], out: &mut Vec<Record>) -> Self {
        let started = runs.iter().map(|run| run.started).fold(origin.started, Time::min);
        let watcher_offset = origin.started - started;
        out.push(Record::Start(Origin { started, ..origin }));
        let merge = Merge::new(filter.clone());
        let (ledger, hints, baselines, run_notices) = Default::default();
        Self {
            filter,
            ledger,
            merge,
            hints,
            started,
            watcher_offset,
            baselines,
            baselines_due: LOOK_FOR_BASELINES,
            run_notices,
        }
    }

    pub fn add_events(&mut self, events: impl IntoIterator<Item = Event>, out: &mut Vec<Record>) {
        for event in events {
            let (time, baseline) = (event.time, self.baselines.load_for(&event.kind));
            if let EventKind::Baseline { device, .. } = event.kind {
                self.hints.note_baseline(device);
            }
            self.through_ledger(out, |ledger, made| ledger.apply(event, made));
            if let Some(kind) = baseline {
                self.add_events([Event { time, kind }], out);
            }
        }
    }

    pub fn load_baselines(&mut self, now: Time, out: &mut Vec<Record>) {
        for kind in self.baselines.reload() {
            self.add_events([Event { time: now, kind }], out);
        }
    }

    pub fn tick(&mut self, now: Time, out: &mut Vec<Record>) {
        if now >= self.baselines_due {
            self.baselines_due = now + LOOK_FOR_BASELINES;
            self.load_baselines(now, out);
        }
        self.through_ledger(out, |ledger, made| ledger.tick(now, made));
        self.hints.tell(out);
    }

    pub fn finish(mut self, now: Time, out: &mut Vec<Record>) {
        self.through_ledger(out, |ledger, made| ledger.flush(now, made));
        self.hints.tell(out);
        out.push(Record::End(now + self.watcher_offset));
    }

    pub fn add_traced(&mut self, run: &Run, records: impl IntoIterator<Item = Record>, out: &mut Vec<Record>) {
        let from = out.len();
        for mut record in records {
            shift(&mut record, |time| time + run.started - self.started);
            match record {
                Record::Start(_) | Record::Tick(_) | Record::End(_) => {}
                // For the time before the watcher started, the devices' figures come from the oldest run.
                Record::Device(ref device) => {
                    let is_new = self.filter.takes_gpu(device.index) && !self.baselines.has_device(device.index);
                    out.extend(is_new.then_some(record));
                }
                Record::Load(load) => {
                    let is_new = run.started == self.started && load.time < self.watcher_offset;
                    out.extend((is_new && self.filter.takes_gpu(load.device)).then_some(record));
                }
                Record::Notice { topic, .. } if topic::is_about_the_machine(&topic) => {}
                Record::Notice { topic, text } => {
                    let standing = (run.number, format!("run {}: {topic}", run.number));
                    out.push(Record::Notice { topic: standing.1.clone(), text });
                    if !self.run_notices.contains(&standing) {
                        self.run_notices.push(standing);
                    }
                }
                _ => self.merge.add(Feed::Run(run.number), record, out),
            }
        }
        self.hints.observe(&out[from..]);
    }

    /// `watch` is asked to take over each process that the run leaves alive, and says whether it could.
    pub fn end_run(&mut self, run: &Run, now: Time, watch: impl Fn(u32) -> bool, out: &mut Vec<Record>) {
        let from = out.len();
        let standing = self.run_notices.extract_if(.., |(number, _)| *number == run.number);
        out.extend(standing.map(|(_, topic)| Record::Notice { topic, text: String::new() }));
        self.merge.release(run.number, now + self.watcher_offset, watch, out);
        self.hints.observe(&out[from..]);
    }

    fn through_ledger(&mut self, out: &mut Vec<Record>, work: impl FnOnce(&mut Ledger, &mut Vec<Record>)) {
        let (from, mut made) = (out.len(), Vec::new());
        work(&mut self.ledger, &mut made);
        for mut record in made {
            shift(&mut record, |time| time + self.watcher_offset);
            self.merge.add(Feed::Watcher, record, out);
        }
        self.hints.observe(&out[from..]);
    }
}
