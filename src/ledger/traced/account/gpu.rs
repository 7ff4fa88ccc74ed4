//! One traced process on one GPU. Every change to its account goes through here, so that none can miss a peak or a sample.

use std::{
    mem,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use super::{
    Account,
    block::{Block, ModuleId},
    falls::{Fall, Falls},
    owners::Owner,
    peaks::{Frozen, Peaks},
    span_peaks::{SpanFigures, SpanPeaks},
};
use crate::{
    ledger::{downsampler::Urgency, traced::scope::Scope},
    model::{
        measured::SpanId,
        record::{Detail, Memory, Series},
        units::{Bytes, Time},
    },
};

/// An account, with its peaks. The account can be read through it, but changed only by `change` and `grow`.
#[derive(Default)]
pub struct Gpu {
    index: u32,
    account: Account,
    peaks: Peaks,
    spans: SpanPeaks,
    falls: Falls,
    /// The bytes in use after the latest change.
    in_use: Bytes,
    /// The most by which the measured claims have exceeded the total.
    overclaimed: Bytes,
    /// This is false while an attach is still finding out what the process has.
    is_sampled: bool,
    /// The process was using this GPU before it was attached to.
    was_found_by_attach: bool,
}

impl Deref for Gpu {
    type Target = Account;

    fn deref(&self) -> &Account {
        &self.account
    }
}

/// What is set aside while a process is parked.
pub struct SavedGpu {
    pub account: Account,
    falls: Falls,
}

/// An account while it is being changed.
pub struct Change<'a> {
    account: &'a mut Account,
    peaks: &'a mut Peaks,
    spans: &'a mut SpanPeaks,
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
    /// Gives a block another owner. With `all_along`, the peaks that the block has lived through are corrected too.
    pub fn set_owner(&mut self, start: u64, owner: &Owner, all_along: bool) {
        let former = self.account.blocks.reassign(start, Some(owner), None).filter(|_| all_along);
        self.amend_peaks(start, former);
    }

    pub fn set_module(&mut self, start: u64, module: ModuleId) {
        let former = self.account.blocks.reassign(start, None, Some(module));
        self.amend_peaks(start, former);
    }

    pub fn note_renamed_modules(&mut self) {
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
    pub(super) fn new(index: u32, is_attaching: bool) -> Self {
        Self { index, is_sampled: !is_attaching, was_found_by_attach: is_attaching, ..Self::default() }
    }

    /// NVML's number for the device.
    pub fn index(&self) -> u32 {
        self.index
    }

    pub fn series(&self, scope: &Scope) -> Series {
        Series { process: scope.id, memory: Memory::Gpu(self.index) }
    }

    pub fn in_use(&self) -> Bytes {
        self.in_use
    }

    pub fn is_sampled(&self) -> bool {
        self.is_sampled
    }

    pub fn was_found_by_attach(&self) -> bool {
        self.was_found_by_attach
    }

    pub(super) fn start_sampling(&mut self, scope: &mut Scope) {
        self.is_sampled = true;
        self.grow(scope, |_| ());
    }

    /// Makes a change and takes a sample. If the present moment is a peak, what it is made of is saved first.
    pub fn change<T>(&mut self, scope: &mut Scope, change: impl FnOnce(&mut Change) -> T) -> T {
        self.save_peak();
        self.grow(scope, change)
    }

    /// The same as `change`, for a change that cannot lower the total or the bytes in use. If the present moment was a
    /// peak then it still is, so no copy is needed. That matters because this runs for every block of a climb.
    pub fn grow<T>(&mut self, scope: &mut Scope, change: impl FnOnce(&mut Change) -> T) -> T {
        let outcome =
            change(&mut Change { account: &mut self.account, peaks: &mut self.peaks, spans: &mut self.spans });
        // A peer's GPU, on which it has only imported memory, gets no row.
        let is_peers = self.was_found_by_attach
            && !scope.downsamplers.contains_key(&Memory::Gpu(self.index))
            && self.ledger_total() == Bytes::ZERO;
        if !self.is_sampled || is_peers {
            return outcome;
        }
        let series = self.series(scope);
        let downsampler = scope.downsamplers.entry(series.memory).or_default();
        let sample = self.account.sample(downsampler.not_before(scope.time), series);
        downsampler.observe(sample, scope.out);
        self.peaks.observe(&sample);
        self.spans.observe(&sample.bands);
        self.in_use = sample.bands.in_use();
        self.falls.observe(sample.time, &self.account.blocks);
        outcome
    }

    /// Asks for a new detail, after a change that no sample shows.
    pub fn touch(&self, scope: &mut Scope) {
        scope.touch(Memory::Gpu(self.index));
    }

    fn save_peak(&mut self) {
        self.peaks.freeze(|| self.account.frozen());
        self.spans.freeze(&self.account);
    }

    /// Starts the peaks that count from the last mark afresh.
    pub fn start_stretch(&mut self, time: Time) {
        self.save_peak();
        self.peaks.start_stretch(&self.account.sample(time, Series::default()));
    }

    /// Saves what is held now, for the report on a failure.
    pub fn keep_failure(&mut self, time: Time) {
        self.peaks.failure = Some((time, self.account.frozen()));
    }

    pub fn forget_failure(&mut self) {
        self.peaks.failure = None;
    }

    /// What was held at the failure, with the roles that have been learnt since.
    pub fn failure(&self) -> Option<&(Time, Frozen)> {
        self.peaks.failure.as_ref()
    }

    pub(super) fn begin_span(&mut self, id: SpanId) {
        self.spans.begin(id, &self.account);
    }

    pub(super) fn end_span(&mut self, id: SpanId) {
        self.spans.end(id);
    }

    pub fn read_span(&self, id: SpanId) -> Option<SpanFigures> {
        self.spans.read(id, &self.account)
    }

    pub fn note_emptied_cache(&mut self) {
        self.falls.cache_emptied();
    }

    /// Returns the time and size of a large fall in the live bytes that has now lasted.
    pub fn confirm_fall(&mut self, now: Time, at_once: bool) -> Option<(Time, Bytes)> {
        self.falls.confirm(now, at_once, &self.account.blocks)
    }

    pub fn latest_fall(&self) -> Option<Fall> {
        self.falls.latest()
    }

    /// Empties the account, and returns what `restore` needs to put it back.
    pub fn set_aside(&mut self, scope: &mut Scope) -> SavedGpu {
        let falls = mem::take(&mut self.falls);
        SavedGpu { account: self.change(scope, |account| mem::take(&mut **account)), falls }
    }

    pub fn restore(&mut self, saved: SavedGpu, scope: &mut Scope) {
        self.change(scope, |account| **account = saved.account);
        self.falls = saved.falls;
    }

    /// If a detail is due, writes the samples that must come before it, and returns the peaks that must too.
    pub fn prepare_detail(&mut self, urgency: Urgency, scope: &mut Scope) -> Option<Vec<(Time, Arc<Frozen>)>> {
        let downsampler = scope.downsamplers.get_mut(&Memory::Gpu(self.index))?;
        (self.is_sampled && downsampler.wants_detail(scope.time, urgency)).then(|| {
            self.save_peak();
            downsampler.write_samples(scope.time, Urgency::Now, scope.out);
            self.peaks.take_unwritten()
        })
    }

    pub fn time_of_peak_in_use(&self) -> Time {
        self.peaks.time_of_peak_in_use()
    }

    pub fn write_detail(&mut self, detail: Detail, scope: &mut Scope) {
        scope.downsamplers.entry(Memory::Gpu(self.index)).or_default().write_detail(detail, scope.out);
        self.check_claims(scope);
    }

    /// Gives a notice if the claims exceed the total. The bands are cut to fit, which would hide a double count.
    fn check_claims(&mut self, scope: &mut Scope) {
        let frozen = self.frozen();
        let excess = frozen.tally.measured() - frozen.total;
        // When the total is NVML's, it lags behind the tracer's events, so an excess proves nothing.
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
