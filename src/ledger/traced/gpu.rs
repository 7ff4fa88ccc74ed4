//! One traced process on one GPU. Every change to its account goes through here, so that none can miss a peak or a sample.

use std::ops::{Deref, DerefMut};

use super::{
    Scope,
    account::Account,
    blocks::{Block, Blocks},
    cross_check::CrossCheck,
    modules::ModuleId,
    owners::Owner,
    peaks::Peaks,
    references::Inspected,
    releases::Releases,
    sites::Sites,
    spans::Spans,
    steps::Steps,
};
use crate::{
    ledger::Urgency,
    model::{
        measured::SpanId,
        record::{Detail, Memory, Record, Series},
        units::{Bytes, Time},
    },
};

/// Its account can be read through it, but changed only by `change` and `grow`.
#[derive(Default)]
pub struct Gpu {
    pub index: u32,
    account: Account,
    peaks: Peaks,
    pub spans: Spans,
    pub cross_check: CrossCheck,
    pub releases: Releases,
    pub inspected: Inspected,
    pub steps: Steps,
    /// As of the latest change.
    in_use: Bytes,
    /// The most by which measured claims have exceeded the total.
    overclaimed: Bytes,
    /// False while an attach is still finding out what the process has.
    is_sampled: bool,
}

impl Deref for Gpu {
    type Target = Account;

    fn deref(&self) -> &Account {
        &self.account
    }
}

/// An account while it is being changed.
pub struct Change<'a> {
    account: &'a mut Account,
    peaks: &'a mut Peaks,
    spans: &'a mut Spans,
}

impl Deref for Change<'_> {
    type Target = Account;

    fn deref(&self) -> &Account {
        self.account
    }
}

impl DerefMut for Change<'_> {
    fn deref_mut(&mut self) -> &mut Account {
        self.account
    }
}

impl Change<'_> {
    /// With `all_along`, the block had this owner at any peak that it lived through.
    pub fn set_owner(&mut self, start: u64, owner: &Owner, all_along: bool) {
        let former = self.account.blocks.reassign(start, Some(owner), None).filter(|_| all_along);
        self.amend_peaks(start, former);
    }

    pub fn set_module(&mut self, start: u64, module: ModuleId) {
        let former = self.account.blocks.reassign(start, None, Some(module));
        self.amend_peaks(start, former);
    }

    pub fn note_new_names(&mut self) {
        self.peaks.write_again();
    }

    fn amend_peaks(&mut self, start: u64, former: Option<Block>) {
        if let Some((former, block)) = former.zip(self.account.blocks.get(start)) {
            self.peaks.amend(block, &former);
            self.spans.amend(block, &former);
        }
    }
}

impl Gpu {
    pub fn new(index: u32, is_sampled: bool) -> Self {
        let mut gpu = Self { index, is_sampled, ..Self::default() };
        gpu.steps.since_attach = !is_sampled;
        gpu
    }

    pub fn start_sampling(&mut self, scope: &mut Scope) {
        self.is_sampled = true;
        self.grow(scope, |_| ());
    }

    /// Saves what the present is made of if it is the peak, makes the change, and takes a sample.
    pub fn change<T>(&mut self, scope: &mut Scope, change: impl FnOnce(&mut Change) -> T) -> T {
        self.save_peak();
        self.grow(scope, change)
    }

    /// As `change`, for one that cannot lower the total or the bytes in use. If the present was the peak it still
    /// is, so the copy is spared: this runs for every block of a climb.
    pub fn grow<T>(&mut self, scope: &mut Scope, change: impl FnOnce(&mut Change) -> T) -> T {
        let outcome =
            change(&mut Change { account: &mut self.account, peaks: &mut self.peaks, spans: &mut self.spans });
        if !self.is_sampled {
            return outcome;
        }
        let series = self.series(scope);
        let downsampler = scope.downsamplers.entry(series.memory).or_default();
        let sample = self.account.sample(downsampler.not_before(scope.time), series);
        downsampler.observe(sample, scope.out);
        self.peaks.observe(&sample);
        self.spans.observe(&sample.bands);
        self.in_use = sample.bands.in_use();
        self.releases.observe(sample.time, &self.account.blocks);
        outcome
    }

    pub fn with_steps(&mut self, work: impl FnOnce(&mut Steps, &Blocks)) {
        work(&mut self.steps, &self.account.blocks);
    }

    /// `lost` says that other blocks are being missed.
    pub fn log_taken(&mut self, start: u64, backward: bool, lost: bool) {
        if let Some((log, block)) = self.steps.log().zip(self.account.blocks.get(start)) {
            log.is_partial |= lost || !self.is_sampled;
            log.take(start, block, backward, self.in_use);
        }
    }

    pub fn keep_failure(&mut self, time: Time) {
        self.peaks.failure = Some((time, self.account.frozen()));
    }

    pub fn forget_failure(&mut self) {
        self.peaks.failure = None;
    }

    /// What was held then, by the roles and names that are known now.
    pub fn detail_of_failure(&self, sites: &Sites, scope: &Scope) -> Option<Detail> {
        let (time, frozen) = self.peaks.failure.as_ref()?;
        Some(Detail { cap: self.cap, lines: Vec::new(), ..frozen.detail(*time, self.series(scope), sites) })
    }

    /// Something that only a detail shows has changed.
    pub fn touch(&self, scope: &mut Scope) {
        scope.downsamplers.entry(Memory::Gpu(self.index)).or_default().touch();
    }

    fn save_peak(&mut self) {
        self.peaks.freeze(|| self.account.frozen());
        self.spans.freeze(&self.account);
    }

    pub fn begin_span(&mut self, id: SpanId) {
        self.spans.begin(id, &self.account);
    }

    fn series(&self, scope: &Scope) -> Series {
        Series { process: scope.id, memory: Memory::Gpu(self.index) }
    }

    pub fn start_stretch(&mut self, time: Time) {
        self.save_peak();
        self.peaks.start_stretch(&self.account.sample(time, Series::default()));
    }

    /// Returns the time and size of a large release that has now lasted.
    pub fn confirm_release(&mut self, now: Time, at_once: bool) -> Option<(Time, Bytes)> {
        self.releases.confirm(now, at_once, &self.account.blocks)
    }

    pub fn write(&mut self, urgency: Urgency, with_detail: bool, sites: &Sites, scope: &mut Scope) {
        let (series, time) = (self.series(scope), scope.time);
        let due = scope.downsamplers.get_mut(&series.memory).filter(|it| it.wants_detail(time, urgency));
        let Some(downsampler) = due.filter(|_| self.is_sampled) else { return };
        self.save_peak();
        downsampler.write_samples(time, Urgency::Now, scope.out);
        for (time, frozen) in self.peaks.take_unwritten() {
            // Stacks are large, so only one peak has them.
            let stacks =
                if time == self.peaks.time_of_peak_in_use() { frozen.stacks.frames(sites) } else { Vec::new() };
            scope.out.push(Record::Peak(Box::new(Detail { stacks, ..frozen.detail(time, series, sites) })));
        }
        if with_detail {
            let references = self.inspected.describe(&self.account, sites);
            // Where there are references, they say better what a release left behind.
            let release = references.is_none().then(|| self.releases.describe(&self.blocks, sites)).flatten();
            let steps = self.steps.describe(&sites.modules);
            downsampler
                .write_detail(Detail { references, steps, release, ..self.detail(time, series, sites) }, scope.out);
            self.check_claims(scope);
        }
    }

    /// The bands are cut to fit the total, which would hide bytes that were counted twice.
    fn check_claims(&mut self, scope: &mut Scope) {
        let frozen = self.frozen();
        let excess = frozen.tally.measured() - frozen.total;
        // NVML's figure lags the tracer's events, so it is no ground for this.
        if self.is_trusted() && excess > self.overclaimed {
            self.overclaimed = excess;
            let text = format!(
                "the parts measured on GPU {} came to {excess} more than the total, so some bands are too small",
                self.index
            );
            scope.notice(&format!("overclaimed {}", self.index), &text);
        }
    }
}
