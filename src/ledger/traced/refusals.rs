//! An allocation that was refused: where, in which step, and whether it was granted after all.

use super::{
    Scope, Traced,
    modules::ModuleId,
    owners::Owner,
    steps::{Log, describe_unfinished},
};
use crate::model::{
    event::{Operation, StackId, Within},
    record::{FailedStep, Failure, Memory, Moment, MomentKind, Phase, Record},
    units::{Bytes, Time},
};

/// A loop that keeps asking would fill the recording.
const BETWEEN_REPEATS: Time = Time::millis(100);

#[derive(Clone, Copy)]
pub struct Refusal {
    time: Time,
    size: Bytes,
    by_pytorch: bool,
}

/// The fields are those of `Trace::Refused`.
pub struct Request {
    pub size: Bytes,
    pub ordinal: u32,
    pub stack: StackId,
    pub by_pytorch: bool,
    pub backward: bool,
    pub within: Within,
    pub operation: Operation,
}

/// A failure that waits for the next inspection, which may give its modules their names and its blocks their roles.
pub struct Unamended {
    device: u32,
    failure: Failure,
    module: ModuleId,
    /// Of the step that failed, and of the latest whole one.
    logs: Option<(Log, Option<Log>)>,
}

impl Traced {
    pub(super) fn refuse(&mut self, request: Request, scope: &mut Scope) -> Option<MomentKind> {
        let Request { size, ordinal, stack, by_pytorch, backward, within, operation } = request;
        let is_repeat = |last: Refusal| {
            (last.size, last.by_pytorch) == (size, by_pytorch) && scope.time - last.time < BETWEEN_REPEATS
        };
        if self.refusal.is_some_and(is_repeat) {
            return None;
        }
        self.refusal = Some(Refusal { time: scope.time, size, by_pytorch }).filter(|_| !operation.can_do_without);
        let (device, site) = (self.device_at(ordinal, scope.machine), self.sites.of(stack));
        let failure = Failure {
            memory: Memory::Gpu(device),
            asked: size,
            by: if by_pytorch { "PyTorch" } else { "the driver" }.to_owned(),
            place: self.sites.shown_line(site),
            inner: self.sites.telling_inner(site).cloned().map(Box::new),
            operation: operation.name,
            handled: operation.can_do_without,
            owner: self.sites.owner(site).name.text().into(),
            ..Failure::default()
        };
        let Some(gpu) = self.gpus.get_mut(&device).filter(|_| by_pytorch && !failure.handled) else {
            return Some(MomentKind::Failure(failure));
        };
        let module = self.sites.module(site, within, backward);
        let phase = match self.sites.owner(site) {
            owner if backward || owner == Owner::BACKWARD => Some(Phase::Backward),
            owner if owner == Owner::OPTIMIZER_STEP || owner.name == Owner::OPTIMIZER_STATE.name => {
                Some(Phase::Optimizer)
            }
            // A loss is often worked out after the model has returned.
            _ => (module.is_some() || gpu.steps.has_recorded_graph()).then_some(Phase::Forward),
        };
        let step = phase.map(|phase| FailedStep {
            number: gpu.steps.number(),
            since_attach: gpu.steps.since_attach,
            phase,
            training: phase != Phase::Forward || gpu.steps.has_recorded_graph(),
            ..FailedStep::default()
        });
        let logs = step.is_some().then(|| (gpu.steps.log().cloned().unwrap_or_default(), gpu.steps.latest().cloned()));
        gpu.keep_failure(scope.time);
        let mut unamended =
            Unamended { device, failure: Failure { step: step.map(Box::new), ..failure }, module, logs };
        let described = self.describe_failure(&mut unamended, scope).map(|_| unamended.failure.clone());
        self.unamended = Some(unamended);
        described.map(MomentKind::Failure)
    }

    /// After an inspection.
    pub(super) fn amend_failure(&mut self, scope: &mut Scope) {
        if let Some(mut unamended) = self.unamended.take()
            && let Some(kind) = self.describe_failure(&mut unamended, scope)
        {
            scope.out.push(Record::Moment(Moment { time: scope.time, process: Some(scope.id), kind }));
            self.gpus.values_mut().for_each(super::gpu::Gpu::forget_failure);
        }
    }

    /// Brings its step up to date with what is known now.
    fn describe_failure(&self, unamended: &mut Unamended, scope: &Scope) -> Option<MomentKind> {
        let Unamended { device, ref mut failure, module, ref mut logs } = *unamended;
        let gpu = self.gpus.get(&device)?;
        let detail = gpu.detail_of_failure(&self.sites, scope)?;
        if let Some((step, (log, whole))) = failure.step.as_mut().zip(logs.as_mut()) {
            // The inspection may have found an optimizer, and so the passes before were no steps.
            step.number = step.number.min(gpu.steps.number());
            log.settle(&gpu.blocks);
            let whole = whole.as_ref().filter(|_| step.number > 1);
            describe_unfinished(step, (failure.asked, module), (log, whole), &detail, &self.sites.modules);
        }
        Some(MomentKind::Amended(Box::new(failure.clone()), Box::new(detail)))
    }

    /// A request of at least the refused size has succeeded, from the same allocator.
    pub(super) fn granted(&mut self, size: Bytes, by_pytorch: bool, scope: &mut Scope) {
        if self.refusal.take_if(|refusal| refusal.by_pytorch == by_pytorch && size >= refusal.size).is_some() {
            scope.out.push(Record::Moment(Moment {
                time: scope.time,
                process: Some(scope.id),
                kind: MomentKind::Retried,
            }));
        }
    }
}
