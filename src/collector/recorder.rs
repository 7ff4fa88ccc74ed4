//! What the collector writes: the recording, the raw events if asked, and a baseline where there is none.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    os::fd::AsRawFd,
    path::{self, Path, PathBuf},
};

use anyhow::ensure;

use super::baselines::Baselines;
use crate::{
    client::{
        Channel,
        launch::{Launch, Outcome, Reply},
    },
    history::History,
    ledger::Ledger,
    model::{
        event::{Event, EventKind, Trace},
        masking::mask_process,
        record::{HostSum, Origin, Record},
        units::{Bytes, Time},
    },
    os::private_file::{Provisional, create_private},
    recording::{Writer, is_live, runs, tasks},
    report::{self, Budget, BudgetCheck, HostTally},
    source::code::SourceFiles,
};

type EventFile = BufWriter<zstd::stream::AutoFinishEncoder<'static, File>>;

pub struct Recorder {
    pub path: PathBuf,
    /// The first write that failed. The job goes on whatever becomes of its recording.
    pub trouble: Option<String>,
    pub ledger: Ledger,
    writer: Option<Writer>,
    /// The same file, open for reading.
    file: Option<File>,
    events: Option<EventFile>,
    /// Our files, until the job has started. Dropping them removes them, and leaves those that they were to replace.
    provisional: Vec<Provisional>,
    control: Channel,
    baselines: Baselines,
    source_files: SourceFiles,
    history: History,
    pub budget: Option<Budget>,
    /// Made once the job has started.
    check: Option<BudgetCheck>,
    tally: Option<HostTally>,
    records: Vec<Record>,
}

impl Recorder {
    pub fn create(launch: &Launch, origin: &Origin, control: Channel) -> anyhow::Result<Self> {
        let options = &launch.options;
        let path = match &options.record {
            Some(path) if tasks::is_folder(path) => {
                tasks::new_path(&path::absolute(path)?, launch.task(), options.force)?
            }
            Some(path) => path::absolute(path)?,
            None => runs::new_path(origin, launch.category().unwrap_or(runs::Category::Automatic))?,
        };
        ensure!(!is_live(&path), "another vramscope is writing {}; choose another name", path.display());
        let (mut writer, mut file, mut events, mut provisional) = (None, None, None, Vec::new());
        // A screen reads the recording back. With none, the summary needs no file.
        if launch.is_parent || path != Path::new("/dev/null") {
            let create = |path: &Path| Ok((Writer::create(path, false)?, File::open(path)?));
            let (created, name) = Provisional::create(&path, options.force, create)?;
            (writer, file) = Some(created).unzip();
            provisional.push(name);
        }
        if let Some(path) = &options.events {
            let (created, file) = Provisional::create(path, options.force, create_private)?;
            events = Some(BufWriter::new(zstd::Encoder::new(created, 3)?.auto_finish()));
            provisional.push(file);
        }
        let (trouble, ledger, baselines, history, records) = Default::default();
        Ok(Self {
            path,
            trouble,
            ledger,
            writer,
            file,
            events,
            provisional,
            control,
            baselines,
            source_files: SourceFiles::default(),
            history,
            budget: launch.budget.clone(),
            check: None,
            tally: None,
            records,
        })
    }

    /// Opens the recording anew, so that each reader has its own position in it. It works also after the file has
    /// been removed or renamed.
    pub fn open_for_reading(&self) -> Option<File> {
        let opened = File::open(format!("/proc/self/fd/{}", self.file.as_ref()?.as_raw_fd()));
        opened.inspect_err(|error| log::warn!("cannot open the recording again: {error}")).ok()
    }

    /// Every record so far, also those that could not be written. It is aged, and so bounded.
    pub fn history(&self) -> &History {
        &self.history
    }

    /// Call it once the job has started.
    pub fn begin(&mut self, origin: Origin, mut notices: Vec<String>) {
        notices
            .extend(self.provisional.drain(..).filter_map(|file| file.keep().err()).map(|error| format!("{error:#}")));
        self.check =
            self.budget.clone().zip(origin.job.as_ref()).map(|(budget, job)| BudgetCheck::new(budget, job.pid));
        self.tally = origin.job.as_ref().map(|job| HostTally::new(Bytes(u64::MAX), job.pid));
        self.records.push(Record::Start(origin));
        let notices =
            notices.into_iter().enumerate().map(|(index, text)| Record::Notice { topic: format!("run {index}"), text });
        self.records.extend(notices);
        self.write();
    }

    pub fn apply(&mut self, mut event: Event) {
        if let EventKind::Process(process) = &mut event.kind {
            mask_process(process);
        }
        if let Some(file) = &mut self.events {
            let written =
                serde_json::to_writer(&mut *file, &event).map_err(io::Error::from).and_then(|()| file.write_all(b"\n"));
            self.note(written);
        }
        self.check.iter_mut().for_each(|check| check.add_event(&event));
        self.tally.iter_mut().for_each(|tally| tally.apply(&event));
        match &mut event.kind {
            // The file of events does not get the text: it has every frame, and not only those that are shown.
            EventKind::Trace { pid, trace: Trace::Stack { frames, .. }, .. } => self.source_files.fill(*pid, frames),
            EventKind::Trace { pid, trace: Trace::Heap(change), .. } => {
                change.sites.iter_mut().for_each(|site| self.source_files.fill(*pid, &mut site.frames));
            }
            &mut EventKind::Exit { pid, .. } => {
                self.source_files.forget(pid);
                self.save_baselines();
            }
            _ => {}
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
            self.note_host_peak();
        }
        self.write();
    }

    pub fn flush(&mut self, now: Time) {
        self.ledger.flush(now, &mut self.records);
        self.note_host_peak();
        self.write();
        let flushed = self.writer.as_mut().map_or(Ok(()), Writer::flush);
        self.note(flushed);
    }

    pub fn finish(&mut self, now: Time) {
        self.ledger.flush(now, &mut self.records);
        self.note_host_peak();
        self.records.push(Record::End(now));
        self.write();
        let finished = self.writer.take().map_or(Ok(()), Writer::finish);
        self.note(finished);
        self.events = None;
    }

    /// Call it after `flush` or `finish`.
    pub fn outcome(&mut self, lingering: bool) -> Outcome {
        let verdict = self.check.take().map(|mut check| check.verdict(&self.history));
        Outcome { summary: report::summary(&self.history), verdict, lingering, trouble: self.trouble.clone() }
    }

    pub fn write(&mut self) {
        for record in std::mem::take(&mut self.records) {
            let written = self.writer.as_mut().map_or(Ok(()), |writer| writer.write(&record));
            self.note(written);
            self.check.iter_mut().for_each(|check| check.add_record(&self.history, &record));
            self.history.apply(record);
        }
        self.history.age();
    }

    fn note(&mut self, outcome: io::Result<()>) {
        if let Err(error) = outcome {
            log::warn!("cannot write the recording: {error}");
            if self.trouble.is_none() {
                self.trouble = Some(error.to_string());
                let _ = self.control.send(&Reply::Trouble(error.to_string()));
            }
        }
    }

    fn note_host_peak(&mut self) {
        let peak = self.tally.as_mut().map(HostTally::peak);
        let peak = peak.map(|peak| HostSum { time: peak.time, processes: peak.shares.len(), pss: peak.sum });
        self.records.extend(peak.filter(|_| peak != self.history.host_peak).map(Record::HostPeak));
    }

    fn save_baselines(&mut self) {
        if self.baselines.any_missing() {
            self.baselines.save_missing(self.ledger.measured_baselines());
        }
    }
}
