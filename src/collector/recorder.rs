//! What the collector writes: the recording, the raw events if asked, and a baseline where there is none.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::{self, PathBuf},
};

use super::{Options, baselines::Baselines};
use crate::{
    history::History,
    ledger::Ledger,
    model::{
        event::{Event, EventKind},
        record::{Origin, Record},
        units::Time,
    },
    os::private_file::create_private,
    recording::{Writer, runs},
};

type EventFile = BufWriter<zstd::stream::AutoFinishEncoder<'static, File>>;

pub struct Recorder {
    pub path: PathBuf,
    /// The first write that failed. The job goes on whatever becomes of its recording.
    pub trouble: Option<String>,
    ledger: Ledger,
    writer: Option<Writer>,
    events: Option<(PathBuf, EventFile)>,
    baselines: Baselines,
    history: History,
    records: Vec<Record>,
}

impl Recorder {
    pub fn create(options: &Options, origin: &Origin) -> anyhow::Result<Self> {
        let path = match &options.record {
            Some(path) => path::absolute(path)?,
            None => runs::new_path(origin)?,
        };
        let mut recorder = Self {
            writer: Some(Writer::create(&path, options.force)?),
            path,
            trouble: None,
            ledger: Ledger::default(),
            events: None,
            baselines: Baselines::default(),
            history: History::default(),
            records: Vec::new(),
        };
        if let Some(path) = &options.events {
            let file = create_private(path, options.force).inspect_err(|_| recorder.discard())?;
            recorder.events = Some((path.clone(), BufWriter::new(zstd::Encoder::new(file, 3)?.auto_finish())));
        }
        Ok(recorder)
    }

    /// Every record so far, also those that could not be written. It is aged, and so bounded.
    pub fn history(&self) -> &History {
        &self.history
    }

    /// Removes the files of a job that never started.
    pub fn discard(&mut self) {
        for path in [&self.path].into_iter().chain(self.events.as_ref().map(|(path, _)| path)) {
            let _ = fs::symlink_metadata(path).map(|found| found.is_file().then(|| fs::remove_file(path)));
        }
    }

    pub fn begin(&mut self, origin: Origin, notices: Vec<String>) {
        self.records.push(Record::Start(origin));
        let notices =
            notices.into_iter().enumerate().map(|(index, text)| Record::Notice { topic: format!("run {index}"), text });
        self.records.extend(notices);
        self.write();
    }

    pub fn apply(&mut self, event: Event) {
        if let Some((_, file)) = &mut self.events {
            let written =
                serde_json::to_writer(&mut *file, &event).map_err(io::Error::from).and_then(|()| file.write_all(b"\n"));
            self.note(written);
        }
        if matches!(event.kind, EventKind::Exit { .. }) {
            self.save_baselines();
        }
        let (time, baseline) = (event.time, self.baselines.load_for(&event.kind));
        self.ledger.apply(event, &mut self.records);
        if let Some(kind) = baseline {
            self.apply(Event { time, kind });
        }
    }

    pub fn tick(&mut self, now: Time) {
        self.ledger.tick(now, &mut self.records);
        if self.records.iter().any(|record| matches!(record, Record::Tick(_))) {
            self.save_baselines();
        }
        self.write();
    }

    pub fn flush(&mut self, now: Time) {
        self.ledger.flush(now, &mut self.records);
        self.write();
        let flushed = self.writer.as_mut().map_or(Ok(()), Writer::flush);
        self.note(flushed);
    }

    pub fn finish(&mut self, now: Time) {
        self.ledger.flush(now, &mut self.records);
        self.records.push(Record::End(now));
        self.write();
        let finished = self.writer.take().map_or(Ok(()), Writer::finish);
        self.note(finished);
        self.events = None;
    }

    pub fn write(&mut self) {
        for record in std::mem::take(&mut self.records) {
            let written = self.writer.as_mut().map_or(Ok(()), |writer| writer.write(&record));
            self.note(written);
            self.history.apply(record);
        }
        self.history.age();
    }

    fn note(&mut self, outcome: io::Result<()>) {
        if let Err(error) = outcome {
            log::warn!("cannot write the recording: {error}");
            self.trouble.get_or_insert_with(|| error.to_string());
        }
    }

    fn save_baselines(&mut self) {
        if self.baselines.any_missing() {
            self.baselines.save_missing(self.ledger.measured_baselines());
        }
    }
}
