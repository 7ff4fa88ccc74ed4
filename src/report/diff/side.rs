//! The moment of a recording that a diff starts or ends at.

use std::sync::Arc;

use anyhow::bail;

use crate::{
    history::History,
    model::{
        bands::{Band, Bands},
        record::{Detail, Memory, ProcessId},
        units::{Bytes, Time},
    },
    report::{
        view::{ProcessView, bare_detail, by_importance, views},
        words::mark_names,
    },
};

/// One end of a comparison.
pub struct Side<'a> {
    pub name: &'a str,
    pub history: &'a History,
    /// `None` where each process is taken at its own peak.
    pub(super) time: Option<Time>,
    pub(super) at_mark: bool,
    /// The one process that is compared.
    pub(super) rank: Option<ProcessId>,
    pub(super) views: Vec<ProcessView<'a>>,
}

impl<'a> Side<'a> {
    /// `moment` is a mark's name, `peak`, `peak-in-use` or `end`.
    pub fn new(name: &'a str, history: &'a History, moment: Option<&str>) -> anyhow::Result<Self> {
        let mark = moment.and_then(|moment| history.find_mark(moment));
        let mut side =
            Self { name, history, time: Some(history.now), at_mark: mark.is_some(), rank: None, views: Vec::new() };
        side.views = by_importance(history, &history.scene_last_held());
        match (mark, moment) {
            (Some(mark), _) => {
                let order: Vec<_> = side.views.iter().map(|view| view.id).collect();
                (side.time, side.views) = (Some(mark.time), views(history, &mark.scene, mark.time));
                side.views.sort_by_cached_key(|view| order.iter().position(|&id| id == view.id));
            }
            (None, None | Some("end")) => {}
            (None, Some("peak" | "peak-in-use")) if side.views.iter().any(|view| view.process.peaks_unknown) => {
                bail!("the snapshot has no history, so its peak is not known")
            }
            (None, Some("peak")) => {
                side.time = None;
                side.views.iter_mut().for_each(move_to_peak);
            }
            (None, Some("peak-in-use")) => {
                side.time = None;
                side.views.iter_mut().for_each(move_to_peak_in_use);
            }
            (None, Some(missing)) => bail!(
                r#"there is no mark {missing:?}; choose from {}"peak", "peak-in-use" and "end""#,
                mark_names(history)
            ),
        }
        Ok(side)
    }

    #[must_use]
    pub fn only(mut self, rank: Option<ProcessId>) -> Self {
        self.views.retain(|view| rank.is_none_or(|id| id == view.id));
        Self { rank, ..self }
    }

    /// The stretch that a mark ends, or the whole life.
    pub(super) fn peak_of(&self, view: &ProcessView, memory: Memory) -> Option<Detail> {
        let usage = view.peaks(memory)?;
        Some(match view.peak_detail(memory) {
            Some(detail) if !self.at_mark || usage.peak == usage.peak_since_mark => detail.clone(),
            _ => Detail { sample: if self.at_mark { usage.peak_since_mark } else { usage.peak }, ..Detail::default() },
        })
    }

    /// Over the same stretch, and without what was cached then.
    pub(super) fn peak_in_use_of(&self, view: &ProcessView, memory: Memory) -> Option<Detail> {
        let usage = view.peaks(memory)?;
        let peak = if self.at_mark { usage.peak_in_use_since_mark() } else { usage.peak_in_use() }?;
        let mut detail = Detail { sample: peak.sample, ..usage.make_up_of(peak).cloned().unwrap_or_default() };
        let in_use = |band| if band == Band::Cached { Bytes::ZERO } else { peak.sample.bands.get(band) };
        detail.sample.bands = Bands::new(Band::ALL.map(in_use));
        detail.owners.retain(|owner| owner.band != Band::Cached);
        Some(detail)
    }
}

/// A memory whose peak in use is not known goes to its peak, which is then mostly `unattributed`.
fn move_to_peak_in_use(view: &mut ProcessView) {
    move_to_peak(view);
    for usage in view.usages.values_mut() {
        let Some(peak) = usage.peak_in_use() else { continue };
        usage.detail = Arc::new(usage.make_up_of(peak).cloned().unwrap_or_else(|| bare_detail(peak.sample)));
    }
}

fn move_to_peak(view: &mut ProcessView) {
    for memory in view.usages.keys().copied().collect::<Vec<_>>() {
        let kept = view.peak_detail(memory).cloned();
        view.usages.entry(memory).and_modify(|usage| usage.detail = Arc::new(kept.unwrap_or(bare_detail(usage.peak))));
    }
}
