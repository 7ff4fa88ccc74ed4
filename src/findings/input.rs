//! What a rule is given, what it gives back, and the phrases that rules share.

use crate::{
    history::{History, ProcessHistory, Scene, Usage},
    model::{
        bands::{Band, Bands},
        record::{Allocator, Detail, Memory, Series, StepKind, owner},
        units::{Bytes, Time},
    },
};

/// Between two steps of training, as for saving a checkpoint.
const LONGEST_PAUSE: Time = Time::seconds(60);

/// One process's use of one memory, at one moment.
pub struct RuleInput<'a> {
    pub history: &'a History,
    pub scene: &'a Scene,
    pub life: &'a ProcessHistory,
    pub series: Series,
    pub usage: &'a Usage,
    pub at: Time,
}

/// What one rule says of one memory. The claims of a rule on several GPUs are joined into one finding.
pub struct Claim {
    pub bytes: Bytes,
    /// `bytes` is an estimate.
    pub estimated: bool,
    /// For a note: a healthy job does not have it.
    pub needs_attention: bool,
    pub text: String,
    pub remedy: String,
}

impl Claim {
    pub fn new(bytes: Bytes, text: String, remedy: impl Into<String>) -> Self {
        Self { bytes, estimated: false, needs_attention: false, text, remedy: remedy.into() }
    }

    pub fn estimated_if(self, estimated: bool) -> Self {
        Self { estimated, ..self }
    }

    pub fn needing_attention_if(self, needs_attention: bool) -> Self {
        Self { needs_attention, ..self }
    }
}

impl RuleInput<'_> {
    pub fn detail(&self) -> &Detail {
        &self.usage.detail
    }

    pub fn bands(&self) -> Bands {
        self.detail().sample.bands
    }

    pub fn is_estimated(&self, band: Band) -> bool {
        self.detail().sample.estimated.contains(band)
    }

    /// Some bytes of `band`, marked if that band is an estimate.
    pub fn figure(&self, bytes: Bytes, band: Band) -> String {
        figure(bytes, self.is_estimated(band))
    }

    /// A claim on some bytes of `band`, which is an estimate if that band is.
    pub fn claim(&self, bytes: Bytes, band: Band, text: String, remedy: impl Into<String>) -> Claim {
        Claim::new(bytes, text, remedy).estimated_if(self.is_estimated(band))
    }

    /// The moment that is looked at, or the process's exit if that came first.
    pub fn until(&self) -> Time {
        self.life.exit.map_or(self.at, |(exited, _)| exited.min(self.at))
    }

    /// If the job is training, or was until it ended: the most that its steps and evaluations have had in use.
    pub fn needed_by_training(&self) -> Option<Bytes> {
        let runs = self.history.track(self.series)?.steps.runs_until(self.at);
        let has_model = self.owned(Band::Model, owner::PARAMETERS) > Bytes::ZERO;
        runs.iter().map(|run| run.peak_in_use).max().filter(|_| has_model && self.is_training())
    }

    /// Whether it is taking training steps on any GPU, or was until it ended.
    pub fn is_training(&self) -> bool {
        let at_prompt = self.life.alive_at(self.at) && self.detail().references.as_ref().is_some_and(|it| it.at_prompt);
        let mut lasts = self.life.gpus().filter_map(|(_, track)| track.steps.runs_until(self.at).last());
        !at_prompt
            && lasts.any(|last| {
                let step = Time((last.end - last.start).0 / last.count.max(1));
                last.kind != StepKind::Inference && self.until() - last.end <= LONGEST_PAUSE.max(step + step)
            })
    }

    /// Whether these bytes are enough to be why a person is looking at this memory.
    pub fn is_much(&self, bytes: Bytes) -> bool {
        bytes >= Bytes::mib(256) && bytes.0 >= self.bands().total().0 / 4
    }

    /// `{calls} returns it.` A job that has ended cannot be typed into, so it is told to change its code.
    pub fn returned_by(&self, calls: &str) -> String {
        if self.life.alive_at(self.at) {
            format!("{calls} returns it.")
        } else {
            format!("To have it back while the job runs, add {calls} to its code.")
        }
    }

    /// A sentence to follow a remedy that `vramscope release` applies too. It needs a live Python job.
    pub fn release_offer(&self) -> String {
        let process = &self.life.process;
        let can_be_asked = |detail: &Detail| {
            if process.traced { detail.references.is_some() } else { !detail.pools.is_empty() }
        };
        let mut details = self.gpus().map(|(_, usage)| &*usage.detail).chain([self.detail()]);
        if self.life.alive_at(self.at) && details.any(can_be_asked) {
            format!(" From outside: `vramscope release {}`.", process.pid)
        } else {
            String::new()
        }
    }

    /// Whether the process is known to have loaded the framework of this pool.
    pub fn uses(&self, allocator: Allocator) -> bool {
        let has_pool = |(_, usage): (_, &Usage)| usage.detail.pools.iter().any(|pool| pool.allocator == allocator);
        self.life.process.frameworks.contains(&allocator) || self.gpus().any(has_pool)
    }

    pub fn on_host(&self) -> bool {
        self.series.memory == Memory::Host
    }

    /// The bytes of the owners in `band` whose names start with `name`.
    pub fn owned(&self, band: Band, name: &str) -> Bytes {
        self.detail().owners_of(band).filter(|owner| owner.name.starts_with(name)).map(|owner| owner.bytes).sum()
    }

    /// The same process's use of each GPU, this one included.
    pub fn gpus(&self) -> impl Iterator<Item = (u32, &Usage)> {
        self.life.gpus().filter_map(|(index, _)| {
            Some((index, self.scene.get(&Series { memory: Memory::Gpu(index), ..self.series })?))
        })
    }
}

pub fn figure(bytes: Bytes, estimated: bool) -> String {
    format!("{}{bytes}", if estimated { "~" } else { "" })
}

/// `None` for a size too small to be worth a finding.
pub fn at_least(bytes: Bytes, least_mib: u64) -> Option<Bytes> {
    (bytes >= Bytes::mib(least_mib)).then_some(bytes)
}

/// The first three, and how many more there are.
pub fn first_few(items: impl Iterator<Item = String>, separator: &str) -> String {
    let mut items: Vec<_> = items.collect();
    if items.len() > 3 {
        let more = items.split_off(3).len();
        items.push(format!("and {more} more"));
    }
    items.join(separator)
}
