//! The peaks of spans that a process has asked to have measured. Spans may overlap in any way.

use std::{collections::BTreeMap, mem, sync::Arc};

use super::{
    Traced,
    account::Account,
    blocks::Block,
    owners::{Owner, PoolKind},
    peaks::Frozen,
};
use crate::model::{
    bands::{Band, Bands},
    measured::{Course, Measured, SpanId},
    record::{Memory, ProcessId, Series},
    units::{Bytes, Time},
};

/// The bands that are the job's own doing, and not a cost of first use.
const OWN: [Band; 3] = [Band::Model, Band::Workspace, Band::Unattributed];

fn own(bands: &Bands) -> Bytes {
    OWN.into_iter().map(|band| bands.get(band)).sum()
}

#[derive(Clone)]
struct Height {
    own: Bytes,
    /// `None` while it is the present.
    frozen: Option<Arc<Frozen>>,
}

struct Span {
    peak: Bytes,
    in_use: Course,
    start: Height,
    highest: Height,
    /// The peak before the latest climb. That climb may prove to have been a library's workspace.
    runner_up: Height,
}

/// The open spans, on one GPU.
#[derive(Default)]
pub struct Spans(BTreeMap<SpanId, Span>);

impl Spans {
    pub fn begin(&mut self, id: SpanId, account: &Account) {
        let bands = account.sample(Time::ZERO, Series::default()).bands;
        let start = Height { own: own(&bands), frozen: Some(Arc::new(account.frozen())) };
        let in_use = Course { start: bands.in_use(), peak: bands.in_use(), end: bands.in_use() };
        self.0
            .insert(id, Span { peak: bands.total(), in_use, highest: start.clone(), runner_up: start.clone(), start });
    }

    pub fn observe(&mut self, bands: &Bands) {
        for span in self.0.values_mut() {
            span.peak = span.peak.max(bands.total());
            span.in_use.peak = span.in_use.peak.max(bands.in_use());
            if own(bands) > span.highest.own {
                let former = mem::replace(&mut span.highest, Height { own: own(bands), frozen: None });
                if former.frozen.is_some() {
                    span.runner_up = former;
                }
            }
        }
    }

    /// To be called before any change that is not plain growth.
    pub fn freeze(&mut self, account: &Account) {
        let mut shared = None;
        for span in self.0.values_mut().filter(|span| span.highest.frozen.is_none()) {
            span.highest.frozen = Some(Arc::clone(shared.get_or_insert_with(|| Arc::new(account.frozen()))));
        }
    }

    /// The block was `former` only because its role or its module was not known yet.
    pub fn amend(&mut self, block: &Block, former: &Block) {
        let share = |owner: &Owner| if OWN.contains(&owner.band) { block.size } else { Bytes::ZERO };
        for span in self.0.values_mut() {
            for height in [&mut span.start, &mut span.highest, &mut span.runner_up] {
                if let Some(frozen) = height.frozen.as_mut().filter(|frozen| block.serial <= frozen.serial) {
                    Arc::make_mut(frozen).amend(block, former);
                    height.own = height.own + share(&block.owner) - share(&former.owner);
                }
            }
            if span.runner_up.own > span.highest.own {
                mem::swap(&mut span.highest, &mut span.runner_up);
            }
        }
    }
}

impl Traced {
    /// False while an attach is still finding out what the process has.
    pub fn begin_span(&mut self, id: SpanId) -> bool {
        if !self.awaits_older_pools {
            self.spans.insert(id, self.dropped);
            self.gpus.values_mut().for_each(|gpu| gpu.begin_span(id));
        }
        !self.awaits_older_pools
    }

    pub fn end_span(&mut self, id: SpanId) {
        self.spans.remove(&id);
        self.gpus.values_mut().for_each(|gpu| drop(gpu.spans.0.remove(&id)));
    }

    /// So far, for each GPU that the process has used. `None` if the span was begun by an earlier program.
    pub fn read_span(&self, id: SpanId, process: ProcessId, time: Time) -> Option<Vec<Measured>> {
        let has_dropped = *self.spans.get(&id)? != self.dropped;
        let measured = self.gpus.values().filter_map(|gpu| {
            let span = gpu.spans.0.get(&id)?;
            let series = Series { process, memory: Memory::Gpu(gpu.index) };
            let (bands, now) = (gpu.sample(time, series).bands, gpu.frozen());
            let grown = |then: &Frozen| {
                let start = span.start.frozen.as_ref()?;
                let (tally, shares) = (then.tally.growth_since(&start.tally), then.shares.growth_since(&start.shares));
                Some(Frozen { total: tally.total(), tally, shares, ..Frozen::default() }.detail(
                    time,
                    series,
                    &self.sites,
                ))
            };
            let caveat = match () {
                () if has_dropped => Some("events came too fast and some were dropped, so a peak may be missing"),
                () if !gpu.is_trusted() => Some("the driver's calls do not add up, so the total is sampled from NVML"),
                () if gpu.pools.unseen(PoolKind::PYTORCH) == Bytes(u64::MAX) => {
                    Some("this build of PyTorch does not report its blocks, so its whole pool counts as in use")
                }
                () => None,
            };
            Some(Measured {
                memory: series.memory,
                peak: span.peak,
                in_use: Course { end: bands.in_use(), ..span.in_use },
                own: Course { start: span.start.own, peak: span.highest.own, end: own(&bands) },
                grown_at_peak: grown(span.highest.frozen.as_deref().unwrap_or(&now))?,
                grown_at_end: grown(&now)?,
                caveat,
                unsure: Bytes::ZERO,
            })
        });
        Some(measured.collect())
    }
}
