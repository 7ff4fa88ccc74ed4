//! What the probe found, as steps, sentences and JSON.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Gpu, Library,
    context::{ContextCost, Cost},
};
use crate::model::{
    event::Baseline,
    units::{Bytes, Time},
};

/// Rounds that differ by more than this were disturbed by another job.
const STEADY: Bytes = Bytes::mib(16);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    #[default]
    Measured,
    Missing,
    /// There was not the room.
    Skipped,
    Failed,
    Cancelled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loading {
    Lazy,
    Eager,
}

impl Loading {
    pub(super) const fn setting(self) -> &'static str {
        match self {
            Self::Lazy => "LAZY",
            Self::Eager => "EAGER",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Context,
    Library(Library),
    SecondContext,
    Together(Loading),
}

/// One row of the waterfall.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Step {
    #[serde(skip)]
    pub kind: Kind,
    pub name: String,
    pub status: Status,
    /// For a library: loading it, a first handle and a call.
    pub gpu: Option<Bytes>,
    pub host: Option<Bytes>,
    /// The GPU bytes that a destroy gave back.
    pub returned: Option<Bytes>,
    /// It adds to the waterfall's running total.
    #[serde(skip)]
    pub stacks: bool,
    /// Its GPU figures are changes in the whole device's.
    pub estimated: bool,
    /// May hold a library's own words: show it through `text::printable`.
    pub note: String,
    pub file: Option<String>,
    pub load: Option<Cost>,
    pub first_handle: Option<Cost>,
    pub further_handle: Option<Cost>,
    #[serde(rename = "seconds", serialize_with = "seconds")]
    pub took: Time,
}

#[expect(clippy::trivially_copy_pass_by_ref, reason = "serde passes a reference")]
fn seconds<S: serde::Serializer>(time: &Time, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_f64(time.as_seconds())
}

impl Step {
    pub(super) fn new(kind: Kind, estimated: bool) -> Self {
        let name = match kind {
            Kind::Context => "context",
            Kind::Library(library) => library.name(),
            Kind::SecondContext => "second context",
            Kind::Together(Loading::Lazy) => "all, lazy",
            Kind::Together(Loading::Eager) => "all, eager",
        };
        let stacks = matches!(kind, Kind::Context | Kind::Library(_));
        Self { kind, name: name.into(), stacks, estimated, ..Self::default() }
    }

    pub(super) fn set_cost(&mut self, cost: Cost) {
        (self.gpu, self.host) = (cost.gpu, cost.host);
    }

    /// One of this step's GPU figures, with `~` where they are estimates.
    pub fn figure(&self, bytes: Option<Bytes>) -> String {
        bytes.map_or_else(|| "n/a".into(), |bytes| format!("{}{bytes}", if self.estimated { "~" } else { "" }))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    pub gpu: Gpu,
    pub context: ContextCost,
    /// The context's first.
    pub steps: Vec<Step>,
    /// When the probe began.
    pub free: Option<Bytes>,
    /// Why the result was not kept as the baseline.
    pub not_stored: Option<String>,
    pub cancelled: bool,
    pub took: Time,
}

impl Outcome {
    pub(super) fn new(gpu: Gpu, context: ContextCost, free: Option<Bytes>) -> Self {
        let mut step = Step::new(Kind::Context, context.estimated);
        step.set_cost(context.cost);
        step.returned = context.cost.gpu.zip(context.after_destroy.gpu).map(|(held, left)| held - left);
        step.note = format!("median of {}, made in {}", context.rounds.len(), context.making);
        step.took = context.making;
        Self { gpu, context, steps: vec![step], free, ..Self::default() }
    }

    /// The context's cost, if it would hold for other processes.
    pub(super) fn baseline(&self) -> Result<Baseline, String> {
        let context = &self.context;
        if std::env::var("CUDA_MODULE_LOADING").is_ok_and(|mode| mode.eq_ignore_ascii_case("eager")) {
            return Err("CUDA_MODULE_LOADING=EAGER is set, which most jobs do not have".into());
        }
        if context.estimated && context.spread.gpu > Some(STEADY) {
            return Err("other jobs moved the device's figure meanwhile".into());
        }
        let (gpu, host) = context.cost.gpu.zip(context.cost.host).ok_or("the driver gives no figure")?;
        Ok(Baseline { gpu, host })
    }

    fn libraries(&self) -> impl Iterator<Item = &Step> {
        self.steps.iter().filter(|step| matches!(step.kind, Kind::Library(_)))
    }

    pub(super) fn library_costs(&self) -> BTreeMap<String, Bytes> {
        self.libraries().filter_map(|step| Some((step.name.clone(), step.gpu?))).collect()
    }

    fn step(&self, kind: Kind) -> Option<&Step> {
        self.steps.iter().find(|step| step.kind == kind)
    }

    /// How many processes of that step's size the free memory holds.
    fn fit(&self, kind: Kind) -> Option<u64> {
        self.free?.0.checked_div((self.step(kind)?.gpu? + self.context.unlisted).0)
    }

    pub fn conclusion(&self) -> Vec<String> {
        let (context, first) = (&self.context, self.steps.first().cloned().unwrap_or_default());
        let gpu = |bytes| first.figure(bytes);
        let host = |bytes: Option<Bytes>| bytes.map_or_else(|| "n/a".into(), |bytes| bytes.to_string());
        let mut said = vec![
            format!(
                "A context costs {} on the GPU (spread {}) and {} on the host (spread {}), and takes {} to make.",
                gpu(context.cost.gpu),
                gpu(context.spread.gpu),
                host(context.cost.host),
                host(context.spread.host),
                context.making
            ),
            format!(
                "After it is destroyed, {} stays on the GPU and {} on the host.",
                gpu(context.after_destroy.gpu),
                host(context.after_destroy.host)
            ),
        ];
        let [lazy, eager] = [Loading::Lazy, Loading::Eager].map(Kind::Together);
        if let Some((lazy, eager)) = self.step(lazy).zip(self.step(eager)).filter(|(a, b)| a.host.and(b.host).is_some())
        {
            let more = |of: fn(&Step) -> Option<Bytes>| Some(of(eager)? - of(lazy)?);
            let (on_gpu, on_host) = (gpu(more(|step| step.gpu)), host(more(|step| step.host)));
            said.push(format!("CUDA_MODULE_LOADING=EAGER adds {on_gpu} on the GPU and {on_host} on the host."));
        }
        if let Some((free, bare)) = self.free.zip(self.fit(Kind::Context)) {
            let loaded = self.fit(lazy).filter(|_| self.libraries().any(|step| step.status == Status::Measured));
            let loaded = loaded.map(|count| format!(", or {count} with these libraries too")).unwrap_or_default();
            said.push(format!("The {free} now free holds {bare} processes with a context{loaded}, before any tensor."));
        }
        if context.cost.gpu.is_none() {
            said.push("The driver gives no GPU figure here, for the process or for the device.".into());
        } else if context.estimated {
            said.push("The driver gives no figure for this process: ~ marks changes in the whole device's.".into());
        }
        said.push(self.not_stored.as_ref().map_or_else(
            || "Kept as the baseline for this GPU model and driver.".into(),
            |why| format!("Not kept as the baseline: {why}."),
        ));
        said.extend(self.cancelled.then(|| "Cancelled before the end.".into()));
        said
    }

    pub fn json(&self) -> Value {
        let context = &self.context;
        let [lazy, eager] = [Loading::Lazy, Loading::Eager].map(Kind::Together);
        json!({
            "schema": 1,
            "device": self.gpu,
            "context": {
                "gpu": context.cost.gpu,
                "host": context.cost.host,
                "spread": context.spread,
                "rounds": context.rounds,
                "seconds": context.making.as_seconds(),
                "estimated": context.estimated,
            },
            "after_destroy": context.after_destroy,
            "libraries": self.libraries().collect::<Vec<_>>(),
            "second_context": self.step(Kind::SecondContext),
            "lazy": self.step(lazy),
            "eager": self.step(eager),
            "fit": {
                "free": self.free,
                "unlisted": context.unlisted,
                "context": self.fit(Kind::Context),
                "lazy": self.fit(lazy),
                "eager": self.fit(eager),
            },
            "stored": self.not_stored.is_none(),
            "cancelled": self.cancelled,
            "seconds": self.took.as_seconds(),
        })
    }
}
