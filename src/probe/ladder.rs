//! The steps after the context. Each has a fresh child, so that no figure depends on the steps before it.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering},
    thread::sleep,
    time::Instant,
};

use super::{
    HOLD, Library, Options,
    child::{Child, Rules, Stop},
    context::{ContextCost, Cost},
    discover::{self, neighbours},
    headroom::Headroom,
    meter::{Meter, Reading, rise},
    outcome::{Kind, Loading, Status, Step},
    since,
    worker::Request,
};
use crate::model::units::Bytes;

/// The most that two handles of one library are expected to take, and that eager loading is expected to add.
const LIBRARY_ALLOWANCE: Bytes = Bytes::mib(1536);
const EAGER_ALLOWANCE: Bytes = Bytes::gib(4);

struct Ladder<'a> {
    meter: &'a Meter,
    headroom: &'a mut Headroom,
    context: &'a ContextCost,
    options: &'a Options,
    cancel: &'a AtomicBool,
}

pub fn climb(
    meter: &Meter,
    headroom: &mut Headroom,
    context: &ContextCost,
    options: &Options,
    cancel: &AtomicBool,
    on_step: &mut dyn FnMut(&Step),
) -> Vec<Step> {
    let mut ladder = Ladder { meter, headroom, context, options, cancel };
    let found = discover::find(options);
    let (mut steps, mut working, mut in_all) = (Vec::new(), BTreeMap::new(), Bytes::ZERO);
    let mut finish = |step: Step| {
        if step.status != Status::Cancelled {
            on_step(&step);
        }
        steps.push(step);
    };
    for library in Library::ALL.into_iter().filter(|it| !it.is_tensorrt() || found.files.contains_key(it)) {
        let file = found.files.get(&library);
        let mut step = ladder.step(Kind::Library(library), |ladder, step| ladder.library(library, file, step));
        if found.distrusted.contains(&library) {
            step.note += "; not the job's own file, which another user could have changed";
        }
        if let (Status::Measured, Some(file), false) = (step.status, file, library.is_tensorrt()) {
            working.insert(library, file.clone());
            in_all += step.gpu.unwrap_or_default();
        }
        finish(step);
    }
    finish(ladder.step(Kind::SecondContext, Ladder::second_context));
    for loading in [Loading::Lazy, Loading::Eager] {
        finish(ladder.step(Kind::Together(loading), |ladder, step| ladder.together(loading, &working, in_all, step)));
    }
    steps
}

impl Ladder<'_> {
    fn step(&mut self, kind: Kind, measure: impl FnOnce(&mut Self, &mut Step) -> Result<(), Stop>) -> Step {
        let (began, mut step) = (Instant::now(), Step::new(kind, self.context.estimated));
        let outcome = if self.cancel.load(Ordering::Relaxed) {
            Err(Stop(Status::Cancelled, "cancelled".into()))
        } else {
            measure(self, &mut step)
        };
        if let Err(Stop(status, why)) = outcome {
            (step.status, step.note) = (status, why);
        }
        step.took = since(began);
        step
    }

    /// A child that will take a context and `extra`, if there is room for that.
    fn child(&mut self, step: &Step, loading: Loading, extra: Bytes, dirs: Vec<PathBuf>) -> Result<Child<'_>, Stop> {
        let need = self.context.cost.gpu.unwrap_or_default() + extra;
        self.headroom.admit(self.meter, need).map_err(|why| Stop(Status::Skipped, format!("skipped: {why}")))?;
        let rules =
            Rules { meter: self.meter, headroom: self.headroom, limit: self.options.step_limit, cancel: self.cancel };
        Child::spawn(rules, &step.name, loading.setting(), dirs)
    }

    fn start(&self) -> Request {
        Request::Start(self.meter.gpu.uuid.clone())
    }

    /// How to take the cost between two readings: by the same figure as the context's.
    fn difference(&self) -> impl Fn(Reading, Reading) -> Cost + use<> {
        let (estimated, shows) = (self.context.estimated, self.context.cost.gpu.is_some());
        move |from, to| {
            let gpu = if estimated { rise(from.device, to.device) } else { rise(from.own, to.own) };
            Cost { gpu: gpu.filter(|_| shows), host: rise(from.host, to.host) }
        }
    }

    fn library(&mut self, library: Library, file: Option<&PathBuf>, step: &mut Step) -> Result<(), Stop> {
        let missing = || Stop(Status::Missing, format!("no {}.so found; --lib-dir names its folder", library.stem()));
        let file = file.ok_or_else(missing)?;
        step.file = Some(file.to_string_lossy().into_owned());
        let (start, cost, allowance) = (self.start(), self.difference(), self.headroom.scaled(LIBRARY_ALLOWANCE));
        let mut child = self.child(step, Loading::Lazy, allowance, neighbours(file))?;
        child.ask(&start)?;
        let bare = child.ask(&Request::Buffer)?;
        let loaded = child.ask(&Request::Load(library, file.into()))?;
        step.load = Some(cost(bare, loaded));
        let one = child.ask(&Request::AddHandle(library))?;
        step.first_handle = Some(cost(loaded, one));
        step.set_cost(cost(bare, one));
        sleep(HOLD);
        // We cannot destroy TensorRT's objects: that takes their virtual tables, whose order differs between versions.
        if library.is_tensorrt() {
            return Ok(());
        }
        let two = child.ask(&Request::AddHandle(library))?;
        step.further_handle = Some(cost(one, two));
        let one_again = child.ask(&Request::DestroyHandle(library))?;
        step.returned = cost(child.ask(&Request::DestroyHandle(library))?, one_again).gpu;
        step.note = format!("a further handle: {}", step.figure(cost(one, two).gpu));
        Ok(())
    }

    fn second_context(&mut self, step: &mut Step) -> Result<(), Stop> {
        let (start, cost, extra) = (self.start(), self.difference(), self.context.cost.gpu.unwrap_or_default());
        let mut child = self.child(step, Loading::Lazy, extra, Vec::new())?;
        let one = child.ask(&start)?;
        let two = child.ask(&Request::AddContext)?;
        step.set_cost(cost(one, two));
        sleep(HOLD);
        step.returned = cost(child.ask(&Request::DestroyContext)?, two).gpu;
        step.note = "in the same process".into();
        Ok(())
    }

    /// One process with a context and a handle of every library that worked: shared parts count once here.
    fn together(
        &mut self,
        loading: Loading,
        files: &BTreeMap<Library, PathBuf>,
        in_all: Bytes,
        step: &mut Step,
    ) -> Result<(), Stop> {
        let (start, cost) = (self.start(), self.difference());
        let extra = if loading == Loading::Eager { self.headroom.scaled(EAGER_ALLOWANCE) } else { Bytes::ZERO };
        let dirs = files.values().flat_map(|file| neighbours(file)).collect();
        let mut child = self.child(step, loading, in_all + extra, dirs)?;
        let empty = child.ask(&Request::Nothing)?;
        let mut full = child.ask(&start)?;
        let mut buffer = Cost::default();
        if !files.is_empty() {
            buffer = cost(full, child.ask(&Request::Buffer)?);
        }
        for (&library, file) in files {
            child.ask(&Request::Load(library, file.into()))?;
            full = child.ask(&Request::AddHandle(library))?;
        }
        let total = cost(empty, full);
        step.set_cost(Cost { gpu: total.gpu.map(|gpu| gpu - buffer.gpu.unwrap_or_default()), ..total });
        sleep(HOLD);
        step.note = match files.len() {
            0 => "one process: a context alone".into(),
            1 => "one process: context and 1 library".into(),
            count => format!("one process: context and {count} libraries"),
        };
        Ok(())
    }
}
