//! Requests for GPU memory that were refused: where each was made, in which step, and whether a retry was granted.

use std::ops::Range;

use super::{
    account::{Block, Gpu, Gpus, ModuleId, PoolKind},
    details,
    inspection::Inspections,
    scope::Scope,
    stacks::Sites,
    steps::{Log, Steps, Unfinished, first_in_a_pass},
};
use crate::model::{
    bands::Band,
    event::{Operation, Refuser, StackId, Within},
    record::{Detail, FailedStep, Failure, Memory, MomentKind, Phase, Reference, References},
    units::{Bytes, Time},
};

/// The same refusal within this time is recorded only once. A loop that keeps asking would fill the recording, and an
/// exception is thrown again by each layer that it passes through.
const MIN_REPEAT_INTERVAL: Time = Time::millis(100);
/// The first inspection after a refusal can come while the error is on its way to a handler, and then has few names.
const MOST_INSPECTIONS: u32 = 3;
const MOST_HOLDERS: usize = 20;

/// A request that the driver or PyTorch's pool has refused. The fields are those of `Trace::Refused`.
pub struct RefusedRequest {
    pub size: Bytes,
    pub ordinal: u32,
    pub stack: StackId,
    pub by_pytorch: bool,
    pub backward: bool,
    pub within: Within,
    pub operation: Operation,
}

/// A request that another pool, or an engine, has refused by itself. The fields are those of `Trace::PoolOutOfMemory`.
#[derive(Clone, Copy)]
pub struct PoolOutOfMemory {
    pub by: Refuser,
    pub size: Bytes,
    pub ordinal: u32,
    pub stack: StackId,
}

#[derive(Default)]
pub struct Refusals {
    /// The latest refusal by the driver or by PyTorch, until a retry is granted.
    open: Option<Refusal>,
    /// The latest that a library does without, and so never retries.
    latest_handled: Option<Refusal>,
    /// The time and size of the latest refusal by another pool or an engine.
    latest_by_pool: Option<(Time, Bytes)>,
    unamended: Option<Unamended>,
    /// The GPU of the latest pass that failed, and the serial numbers of its blocks.
    failed_pass: Option<(u32, Range<u64>)>,
}

#[derive(Clone, Copy)]
struct Refusal {
    time: Time,
    size: Bytes,
    by_pytorch: bool,
    /// It ended a step, so a later request is part of another, and no retry.
    is_final: bool,
}

/// A failure that waits for inspections, which give its modules their names, and its blocks their roles and holders.
#[derive(Default)]
struct Unamended {
    device: u32,
    failure: Failure,
    module: ModuleId,
    /// For a refusal by PyTorch: the logs of the step that failed, and of the latest step that finished.
    logs: Option<(Log, Option<Log>)>,
    in_eval_mode: bool,
    /// The serial numbers of the blocks from after the first step and before the failed pass.
    gained: Range<u64>,
    inspections: u32,
    /// The most that one of them could name.
    named: Bytes,
}

impl Refusals {
    /// Returns the failure to record, unless it only repeats the last one.
    pub fn refuse(
        &mut self,
        request: RefusedRequest,
        gpus: &mut Gpus,
        sites: &mut Sites,
        steps: &mut Steps,
        scope: &Scope,
    ) -> Option<MomentKind> {
        let RefusedRequest { size, ordinal, stack, by_pytorch, backward, within, operation } = request;
        let is_repeat = |last: Refusal| {
            (last.size, last.by_pytorch) == (size, by_pytorch) && scope.time - last.time < MIN_REPEAT_INTERVAL
        };
        if (if operation.can_do_without { self.latest_handled } else { self.open }).is_some_and(is_repeat) {
            return None;
        }
        let refusal = Some(Refusal { time: scope.time, size, by_pytorch, is_final: false });
        (self.latest_handled, self.open) = if operation.can_do_without { (refusal, None) } else { (None, refusal) };
        let (device, site) = (gpus.device_at(ordinal, scope.machine), sites.of(stack));
        let failure = Failure {
            memory: Memory::Gpu(device),
            asked: size,
            by: if by_pytorch { "PyTorch" } else { "the driver" }.to_owned(),
            place: sites.shown_line(site),
            inner: sites.informative_inner(site).cloned().map(Box::new),
            operation: operation.name,
            handled: operation.can_do_without,
            owner: sites.owner(site).name.text().into(),
            ..Failure::default()
        };
        let Some(gpu) = gpus.get_mut(device).filter(|_| !failure.handled) else {
            return Some(MomentKind::Failure(failure));
        };
        if !by_pytorch {
            return Some(self.await_inspection(failure, gpu, scope));
        }
        let (module, counter) = (sites.module(site, within, backward), steps.on(gpu));
        let block = Block::new(size, PoolKind::PYTORCH, sites.owner(site), site, scope.time);
        let phase = counter.phase_of(&Block { module, ..block }, backward);
        let under_way = counter.under_way();
        let step = phase.map(|phase| FailedStep {
            number: counter.number(),
            since_attach: counter.counts_since_attach(),
            phase,
            kind: under_way.kind,
            input: under_way.input.clone(),
            calls: under_way.calls,
            training: phase != Phase::Forward || counter.has_recorded_graph(),
            ..FailedStep::default()
        });
        self.open = self.open.map(|open| Refusal { is_final: step.is_some(), ..open });
        let (log, end) = (counter.current().cloned().unwrap_or_default(), gpu.blocks.serial() + 1);
        let start = log.entries().get(first_in_a_pass(&log)).filter(|_| step.is_some()).map_or(end, |it| it.serial);
        let earlier = self.failed_pass.replace((device, start..end)).filter(|&(other, _)| other == device);
        let is_left = |block: &&Block| {
            block.owner.band == Band::Workspace && earlier.as_ref().is_some_and(|(_, it)| it.contains(&block.serial))
        };
        let left_by_error = gpu.blocks.iter().map(|(_, block)| block).filter(is_left).map(|block| block.size).sum();
        gpu.keep_failure(scope.time);
        let unamended = self.unamended.insert(Unamended {
            module,
            logs: Some((log, counter.latest().cloned())),
            in_eval_mode: under_way.in_eval_mode,
            gained: under_way.first_step_serial + 1..start,
            failure: Failure { step: step.map(Box::new), left_by_error, ..failure },
            device,
            ..Unamended::default()
        });
        unamended.update(gpu, sites, steps, scope).map(|_| MomentKind::Failure(unamended.failure.clone()))
    }

    fn await_inspection(&mut self, failure: Failure, gpu: &mut Gpu, scope: &Scope) -> MomentKind {
        gpu.keep_failure(scope.time);
        self.unamended = Some(Unamended { device: gpu.index(), failure: failure.clone(), ..Unamended::default() });
        MomentKind::Failure(failure)
    }

    /// Records the latest failure again, if an inspection has just found out more about it.
    pub fn amend(&mut self, gpus: &mut Gpus, found: &Inspections, sites: &Sites, steps: &mut Steps, scope: &mut Scope) {
        if let Some(unamended) = &mut self.unamended
            && let Some(detail) =
                gpus.get(unamended.device).and_then(|gpu| unamended.amend(gpu, found, sites, steps, scope))
        {
            scope.moment(scope.time, MomentKind::Amended(Box::new(unamended.failure.clone()), Box::new(detail)));
        }
        if self.unamended.take_if(|unamended| unamended.inspections >= MOST_INSPECTIONS).is_some() {
            gpus.iter_mut().for_each(Gpu::forget_failure);
        }
    }

    /// A request has succeeded. It is a retry if the same allocator has just refused one that was no larger. `size` is
    /// `None` for a pool that retries with less, since any of its requests may then be the retry.
    pub fn note_granted(&mut self, size: Option<Bytes>, by_pytorch: bool, scope: &mut Scope) {
        let is_retry =
            |it: &mut Refusal| !it.is_final && it.by_pytorch == by_pytorch && size.is_none_or(|size| size >= it.size);
        if self.open.take_if(is_retry).is_some() {
            self.unamended.take_if(|unamended| unamended.logs.is_none());
            scope.moment(scope.time, MomentKind::Retried);
        }
    }

    /// Returns the failure to record, unless it only repeats the last one or is not about a GPU.
    pub fn refuse_by_pool(
        &mut self,
        refusal: PoolOutOfMemory,
        gpus: &mut Gpus,
        sites: &Sites,
        scope: &Scope,
    ) -> Option<MomentKind> {
        let PoolOutOfMemory { by, size, ordinal, stack } = refusal;
        let (mut device, now) = (gpus.device_at(ordinal, scope.machine), scope.time);
        let name = match by {
            Refuser::Pool(allocator) => {
                // The framework need not have made its device current, so a GPU that has its pool is preferred. With no
                // GPU at all, the refusal was about the host's memory, for which frameworks use the same words.
                let pool = PoolKind::Of(allocator);
                let has_pool = gpus.iter().filter(|gpu| gpu.pools.size(pool, &gpu.blocks, false) > Bytes::ZERO);
                let fullest = has_pool.max_by_key(|gpu| (gpu.index() == device, gpu.in_use_without_blocks(pool)));
                device = fullest.or(gpus.get(device))?.index();
                allocator.name()
            }
            Refuser::KvCache(engine) | Refuser::Share(engine) => engine.row().name,
        };
        if self.latest_by_pool.is_some_and(|(time, asked)| asked == size && now - time < MIN_REPEAT_INTERVAL) {
            return None;
        }
        // The driver may have refused the pool first. The pool has now given up, so a later buffer is not its retry.
        (self.latest_by_pool, self.open) = (Some((now, size)), None);
        let failure = Failure {
            memory: Memory::Gpu(device),
            asked: size,
            by: name.into(),
            refuser: Some(by),
            place: sites.shown_line(sites.of(stack)),
            ..Failure::default()
        };
        Some(match gpus.get_mut(device) {
            Some(gpu) => self.await_inspection(failure, gpu, scope),
            None => MomentKind::Failure(failure),
        })
    }
}

impl Unamended {
    /// Describes the failed step by the roles and names that are known now. Returns what was held at the failure.
    fn update(&mut self, gpu: &Gpu, sites: &Sites, steps: &mut Steps, scope: &Scope) -> Option<Detail> {
        let (time, frozen) = gpu.failure()?;
        let Some((log, whole)) = &mut self.logs else {
            // A pool's counters are read only now and then, so the inspection's are nearer to the failure.
            return (gpu.frozen().total == frozen.total).then(|| details::of_present(gpu, sites, scope));
        };
        let detail = Detail { cap: gpu.cap, ..details::of_frozen(frozen, *time, gpu.series(scope), sites) };
        log.settle(&gpu.blocks);
        let counter = steps.on(gpu);
        let unfinished = Unfinished {
            asked: self.failure.asked,
            module: self.module,
            detail: &detail,
            log,
            whole: whole.as_ref(),
            in_eval_mode: self.in_eval_mode,
            has_optimizer: counter.under_way().has_optimizer,
            modules: &sites.modules,
        };
        self.failure.floor = Some(unfinished.floor(self.failure.step.is_some()));
        if let Some(step) = &mut self.failure.step {
            // If the inspection has found an optimizer, the earlier passes were not steps, and the number is lower.
            step.number = step.number.min(counter.number());
            unfinished.describe(step);
        }
        Some(detail)
    }

    /// What was held at the failure, with its holders if most of it is still there to be named.
    fn amend(
        &mut self,
        gpu: &Gpu,
        found: &Inspections,
        sites: &Sites,
        steps: &mut Steps,
        scope: &Scope,
    ) -> Option<Detail> {
        self.inspections += 1;
        let holders_of = |serials| {
            let mut references = found.describe_blocks(serials, gpu, sites).unwrap_or_default();
            references.entries.retain(|entry| !entry.names.is_empty());
            references.entries.truncate(MOST_HOLDERS);
            let entries = references.entries.iter().map(Reference::before_the_error).collect();
            References { entries, ran_on: false, ..references }
        };
        let references = holders_of(0..gpu.failure()?.1.serial + 1);
        let named = references.entries.iter().map(|entry| entry.bytes).sum();
        if self.inspections > 1 && named <= self.named {
            return None;
        }
        self.named = named;
        self.failure.gained = holders_of(self.gained.clone()).entries;
        let detail = self.update(gpu, sites, steps, scope)?;
        let held = detail.sample.bands.model_and_workspace();
        Some(Detail { references: Some(references).filter(|_| named.0 >= held.0 / 2), lines: Vec::new(), ..detail })
    }
}
