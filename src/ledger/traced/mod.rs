//! One traced process. `Traced` takes each of the tracer's events to the parts that it concerns, and does nothing else.
//!
//! Each part keeps its own state, and is handed the accounts of the GPUs to work on. `tests/layers.rs` has the table of
//! which part may import which.

pub(super) mod account;
mod attach;
mod details;
mod driver;
mod host;
mod inspection;
mod pools;
mod program;
mod refusals;
mod scope;
mod spans;
pub(super) mod stacks;
mod steps;

pub use self::scope::Scope;
use self::{
    account::{Block, Gpus, PoolKind},
    attach::Attach,
    driver::{
        BufferRequest, Checkpoint, DriverCalls, arenas, charges, tensorrt,
        uploads::{self, Upload},
    },
    host::TracedHost,
    inspection::Inspections,
    pools::PyTorchBlocks,
    program::{Program, Stage},
    refusals::{PoolOutOfMemory, Refusals, RefusedRequest},
    stacks::Sites,
    steps::Steps,
};
use super::{downsampler::Urgency, host::Inside};
use crate::model::{
    event::{Agent, Baseline, Found, GpuProcess, Inspection, StackId, Trace, Within},
    measured::{Measured, SpanId},
    record::{Allocator, Detail, Line, MomentKind, Process, ProcessId},
    units::{Bytes, Time},
};

#[derive(Default)]
pub struct Traced {
    gpus: Gpus,
    host: TracedHost,
    sites: Sites,
    program: Program,
    driver: DriverCalls,
    pytorch: PyTorchBlocks,
    attach: Attach,
    inspections: Inspections,
    steps: Steps,
    refusals: Refusals,
}

impl Traced {
    /// Whether an event can change the host's detail.
    pub fn concerns_host(trace: &Trace) -> bool {
        matches!(
            trace,
            Trace::HostCost { .. }
                | Trace::Heap(_)
                | Trace::Malloc { .. }
                | Trace::Inspection(_)
                | Trace::RanOn
                | Trace::Agent(Agent::PinnedFree(..) | Agent::Offloaded(_) | Agent::Cell { .. })
        )
    }

    /// Returns a mark or a failure, at which every process's detail must be written.
    pub fn apply(&mut self, thread: u32, trace: Trace, scope: &mut Scope) -> Option<MomentKind> {
        let trace = trace.placed(scope.machine.shares_host_memory())?;
        let (trace, checkpoint) = self.driver.filter_checkpoints(thread, trace, &mut self.gpus, &mut self.host, scope);
        match checkpoint {
            None => {}
            Some(Checkpoint::Parked) => self.inspections.park(),
            Some(Checkpoint::Resumed(deferred)) => {
                self.inspections.resume();
                for (thread, trace) in deferred {
                    self.apply(thread, trace, scope);
                }
            }
        }
        let [earlier, trace] = self.attach.filter(thread, trace?, &mut self.gpus, scope);
        if let Some(earlier) = earlier {
            self.route(thread, earlier, scope);
        }
        self.route(thread, trace?, scope)
    }

    fn route(&mut self, thread: u32, trace: Trace, scope: &mut Scope) -> Option<MomentKind> {
        let Self { gpus, host, sites, driver, pytorch, inspections, steps, refusals, .. } = self;
        match trace {
            Trace::Attached | Trace::Detached | Trace::Released(..) | Trace::InHost(_) => {}
            Trace::Stack { id, frames } => sites.learn(id, &frames),
            Trace::Modules { id, chain } => sites.modules.learn(id, &chain),
            Trace::Ordinal { ordinal, uuid } => gpus.name_ordinal(ordinal, uuid),
            Trace::Driver(event) => driver.apply(thread, event, gpus, host, sites, scope),
            Trace::Found(found) => self.apply_listing(found, scope),
            Trace::Buffer { via, address, size, ordinal, stack, callers } => {
                self.program.resume_after_teardown(true, scope.time);
                let mut request =
                    BufferRequest::new(gpus.device_at(ordinal, scope.machine), sites.of(stack), callers, sites);
                request.made_for = request.origin().and_then(|(site, callers)| {
                    driver.tensorrt.owner_of_buffer((thread, site, callers), gpus, sites, scope)
                });
                refusals.note_granted((!request.settles_for_less()).then_some(size), false, scope);
                if driver.buffers().add(via, address, size, request, gpus, scope) == Some(PoolKind::PYTORCH) {
                    pytorch.note_segment(scope.time);
                }
            }
            Trace::Map { address, size, handle } => {
                if driver.buffers().map(address, size, handle, gpus, scope) == Some(PoolKind::PYTORCH) {
                    pytorch.note_segment(scope.time);
                }
            }
            Trace::Release { address } => driver.buffers().release(address, gpus, scope),
            Trace::Unmap { address, size } => driver::unmap(address, size, gpus, scope),
            Trace::Upload { address, size, source, waits, stack } => {
                let waited_at = waits.then(|| sites.of(stack));
                uploads::apply(Upload { address, size, source, waited_at }, gpus, sites, scope);
            }
            Trace::Working => arenas::note_work(gpus, scope),
            Trace::Take { address, size, allocated, ordinal, stack, backward, within } => {
                let block = requested_block(size, stack, backward, within, sites, scope);
                refusals.note_granted(Some(size), true, scope);
                let gpu = gpus.get_or_add(gpus.device_at(ordinal, scope.machine));
                steps.before_allocation((&block, backward, within.node), gpu, &sites.modules, scope);
                pytorch.allocate(address, block, allocated, gpu, scope);
                steps.log_allocation(address, backward, pytorch.awaits_listing(), gpu);
            }
            Trace::Give { address, allocated, ordinal } => {
                let device = gpus.device_at(ordinal, scope.machine);
                pytorch.free(address, allocated, gpus.get_mut(device), scope).inspect(|it| steps.log_free(it, device));
            }
            Trace::Workspace { .. } if self.program.rules_out(Allocator::PyTorch) => {}
            Trace::Workspace { address } => pytorch.lend_to_cublas(address, gpus, scope),
            Trace::Kept { address, purpose } => pools::keep_for(address, purpose, gpus, scope),
            Trace::Sent { address } => pools::note_sent(address, gpus, scope),
            Trace::Called(call) => steps.note_call(call),
            Trace::Returned => steps.leave_modules(gpus, scope),
            Trace::Refused { size, ordinal, stack, by_pytorch, backward, within, operation } => {
                let (device, fails) = (gpus.device_at(ordinal, scope.machine), by_pytorch && !operation.can_do_without);
                let block = fails.then(|| requested_block(size, stack, backward, within, sites, scope));
                if let Some((block, gpu)) = block.as_ref().zip(gpus.get(device)) {
                    steps.before_allocation((block, backward, within.node), gpu, &sites.modules, scope);
                }
                let request = RefusedRequest { size, ordinal, stack, by_pytorch, backward, within, operation };
                let failure = refusals.refuse(request, gpus, sites, steps, scope);
                block.zip(gpus.get(device)).inspect(|(block, gpu)| steps.abandon(block, backward, gpu, scope));
                return failure;
            }
            Trace::PoolOutOfMemory { by, size, ordinal, stack } => {
                return refusals.refuse_by_pool(PoolOutOfMemory { by, size, ordinal, stack }, gpus, sites, scope);
            }
            Trace::HostCost { start_up, change, own, stack, .. } => {
                host.charge_driver(start_up, change);
                host.heap.charge_driver(sites.of(stack), own);
            }
            Trace::Heap(change) => host.heap.apply(*change, charges::library_of_heap, sites, scope.time),
            Trace::Malloc { kept, anonymous } => host.set_malloc_kept(kept, anonymous),
            Trace::TriedToFree => inspections.note_attempt_to_free(gpus),
            Trace::RanOn => inspections.note_ran_on(gpus, scope),
            Trace::InspectionBegin => inspections.note_begin(gpus),
            Trace::Inspection(inspection) => self.apply_inspection(*inspection, scope),
            Trace::Agent(message) => self.route_agent(thread, message, scope),
            Trace::Mark(name) => {
                self.finish_attaching(scope);
                self.settle(true, scope);
                return Some(MomentKind::Mark(name));
            }
            Trace::Dropped { plentiful, vital } => {
                gpus.note_dropped_events();
                pytorch.note_dropped(plentiful.saturating_add(vital), gpus, scope);
                if vital > 0 {
                    driver.cross_checks().note_dropped_calls(gpus, scope);
                }
            }
        }
        None
    }

    fn route_agent(&mut self, thread: u32, message: Agent, scope: &mut Scope) {
        let Self { gpus, host, sites, program, driver, pytorch, attach, inspections, steps, .. } = self;
        match message {
            Agent::Role { role, addresses } => inspections.assign_role(role, &addresses, gpus, scope),
            Agent::Step => inspections.guess_gradients(gpus, scope),
            Agent::Stepped => steps.optimizer_stepped(gpus, scope),
            Agent::PinnedFree(..) | Agent::PinnedUncounted { .. } | Agent::PinnedPool(_) | Agent::Offloaded(_) => {
                host.apply(&message);
            }
            Agent::Cap { .. }
            | Agent::Pool { .. }
            | Agent::PoolPeak { .. }
            | Agent::PrivatePools(_)
            | Agent::Queued(..) => {
                pools::apply(&message, gpus, scope);
            }
            Agent::Blocks { ordinal, blocks } => {
                let Some(gpu) = gpus.at_ordinal(ordinal, scope.machine) else { return };
                let first = gpu.blocks.serial() + 1;
                pytorch.add_listed(blocks, gpu, scope);
                if !pytorch.has_dropped_events() {
                    attach.note_listed_blocks(gpu.index(), first..=gpu.blocks.serial());
                }
            }
            Agent::TensorRt(message) => driver.tensorrt.apply(thread, message, gpus, sites, scope),
            Agent::BlocksEnd => pytorch.end_listing(gpus, scope),
            Agent::Cell { number, file } => {
                sites.name_cell(file, number);
                host.heap.forget_lines();
                gpus.iter().for_each(|gpu| gpu.touch(scope));
            }
            Agent::Ending => {
                if program.begin_shutdown() {
                    steps.note_idle(gpus, scope);
                    arenas::update_idle(true, gpus, scope);
                }
            }
            Agent::Loaded(_)
            | Agent::Setting { .. }
            | Agent::Engine(_)
            | Agent::Teardown
            | Agent::Unhooked(_)
            | Agent::Trouble { .. }
            | Agent::UnknownPython { .. } => program.apply(message, scope),
        }
    }

    fn apply_listing(&mut self, found: Found, scope: &mut Scope) {
        let is_last = found == Found::Answered;
        self.attach.apply(found, &mut self.gpus, &mut self.driver, &mut self.pytorch, scope);
        if is_last {
            self.finish_attaching(scope);
        }
    }

    fn apply_inspection(&mut self, mut found: Inspection, scope: &mut Scope) {
        tensorrt::find_buffers(&mut found, &self.gpus);
        let found = &found;
        let Self { gpus, host, sites, pytorch, attach, inspections, steps, .. } = self;
        // With no framework, the older memory is the program's own, though no array accounts for it.
        if self.program.has_framework() {
            attach.apply_inspection(|| inspection::storage_sizes(found), gpus, pytorch, scope);
        }
        host.apply_inspection(found);
        inspections.host.apply(found, scope.time, &host.heap, sites);
        let has_new_names = inspection::name_modules(found, &mut sites.modules);
        steps.apply_inspection(found, has_new_names, gpus, scope);
        inspections.apply(found, has_new_names, gpus, sites, scope);
        // The details are written at once, while the references still describe every live block.
        self.write_details(Urgency::Now, scope);
        // An inspection that the job asked for can arrive before the pools' inventory. If so, keep waiting.
        if self.gpus.is_attaching() && self.pytorch.is_listed() {
            self.finish_attaching(scope);
            self.write(Urgency::Now, scope);
        }
        self.refusals.amend(&mut self.gpus, &self.inspections, &self.sites, &mut self.steps, scope);
    }

    /// Starts the samples after an attach, unless they have started.
    fn finish_attaching(&mut self, scope: &mut Scope) {
        if !self.gpus.is_attaching() {
            return;
        }
        self.attach.charge_mappings(false, &mut self.gpus, scope);
        // The first sample must not count memory that was imported, which only NVML's figure tells apart.
        self.driver.cross_checks().compare(true, &mut self.gpus, scope);
        self.gpus.start_sampling(scope);
        for gpu in self.gpus.iter().filter(|gpu| gpu.ledger_total() > Bytes::ZERO) {
            self.host.expect_context(scope.machine.baseline(gpu.index()).unwrap_or_default().host);
            scope.label(scope.time, gpu.index(), "attached".to_owned());
        }
    }

    /// Lets the parts conclude what they have been waiting for. With `at_once`, the job has stopped at a mark.
    fn settle(&mut self, at_once: bool, scope: &mut Scope) {
        self.program.resume_after_teardown(at_once, scope.time);
        arenas::update_idle(at_once, &mut self.gpus, scope);
        self.driver.settle(at_once, &mut self.gpus, scope);
    }

    /// Writes the records of the GPUs that are due.
    pub fn write(&mut self, urgency: Urgency, scope: &mut Scope) {
        if !self.gpus.is_attaching() && self.attach.awaits_answer() {
            self.attach.charge_mappings(false, &mut self.gpus, scope);
        } else if self.attach.has_timed_out(scope.time) {
            self.finish_attaching(scope);
        }
        self.settle(false, scope);
        let (at_once, has_ended) = (urgency == Urgency::Now, self.has_ended_details());
        self.driver.write_labels(at_once, scope);
        for gpu in self.gpus.iter_mut() {
            self.pytorch.check_for_silence(gpu, scope);
            if let Some((time, bytes)) = gpu.confirm_fall(scope.time, at_once).filter(|_| !has_ended) {
                scope.label(time, gpu.index(), format!("released {bytes}"));
                gpu.touch(scope);
            }
        }
        self.write_details(urgency, scope);
        self.steps.write(urgency, self.is_ending(), &self.gpus, &self.sites, scope);
    }

    fn write_details(&mut self, urgency: Urgency, scope: &mut Scope) {
        let has_ended = self.has_ended_details();
        let ordinals: Vec<_> = self.gpus.ordinals(scope.machine).collect();
        for gpu in self.gpus.iter_mut() {
            if details::write_peaks_if_due(gpu, urgency, &self.sites, scope) && !has_ended {
                let mut detail = details::of_present(gpu, &self.sites, scope);
                self.inspections.describe(&mut detail, gpu, &self.sites);
                detail.steps = self.steps.describe(gpu, &self.sites.modules);
                detail.ordinal = ordinals.iter().find(|(device, _)| *device == gpu.index()).map(|&(_, it)| it);
                gpu.write_detail(detail, scope);
            }
        }
    }

    /// Takes this process's entry in NVML's list for a device, which was read between `began` and `time`.
    pub fn note_nvml_reading(&mut self, device: u32, entry: Option<&GpuProcess>, began: Time, time: Time) {
        // If the device gives no figure for the process, there is nothing to compare the traced total with.
        if entry.is_none_or(|entry| entry.bytes.is_some()) {
            self.gpus.get_or_add(device);
            self.driver.cross_checks().note_reading(device, began, time, entry.and_then(|entry| entry.bytes));
        }
    }

    pub fn describe(&self, process: &mut Process) {
        self.program.describe(process);
    }

    /// Whether the process is about to shut down, so that its last details must be written now.
    pub fn is_ending(&self) -> bool {
        self.program.stage() == Stage::Ending
    }

    pub fn end_details(&mut self) {
        self.program.end_details();
    }

    pub fn has_ended_details(&self) -> bool {
        self.program.stage() == Stage::ShuttingDown
    }

    /// Starts the peaks that count from the last mark afresh.
    pub fn start_stretch(&mut self, time: Time) {
        self.gpus.iter_mut().for_each(|gpu| gpu.start_stretch(time));
    }

    pub fn host_inside(&self) -> Inside {
        self.host.inside()
    }

    pub fn host_lines(&self) -> Vec<Line> {
        self.host.heap.lines(&self.sites).to_vec()
    }

    pub fn add_host_references(&mut self, detail: &mut Detail) {
        detail.references = self.inspections.host.describe(detail, &self.host.heap);
    }

    /// What the first context on each device cost. `driver_mapped` is the resident size of the driver's own mappings.
    pub fn baselines(&self, driver_mapped: Bytes) -> Vec<(u32, Baseline)> {
        let inside = self.host.inside();
        self.driver.baselines(driver_mapped + inside.start_up_heap + inside.context_pinned, &self.gpus)
    }

    /// Returns false, and begins nothing, while an attach is still finding out what the process has.
    pub fn begin_span(&mut self, id: SpanId) -> bool {
        let is_ready = !self.attach.awaits_answer();
        if is_ready {
            self.gpus.begin_span(id);
        }
        is_ready
    }

    pub fn end_span(&mut self, id: SpanId) {
        self.gpus.end_span(id);
    }

    pub fn read_span(&self, id: SpanId, process: ProcessId, time: Time) -> Option<Vec<Measured>> {
        spans::read(id, process, time, &self.gpus, &self.sites)
    }
}

/// The block that PyTorch's pool has been asked for.
fn requested_block(
    size: Bytes,
    stack: StackId,
    backward: bool,
    within: Within,
    sites: &mut Sites,
    scope: &Scope,
) -> Block {
    let site = sites.of(stack);
    let (owner, module) = (sites.owner_in_pass(site, backward), sites.module(site, within, backward));
    Block { stack, module, ..Block::new(size, PoolKind::PYTORCH, owner, site, scope.time) }
}
