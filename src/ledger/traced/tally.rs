//! Bytes by owner and site: the running account of one GPU, and the copies of it that are kept for peaks.

use std::{cmp::Reverse, collections::BTreeMap};

use rustc_hash::FxHashMap;

use super::{
    owners::Owner,
    sites::{SiteId, Sites},
};
use crate::{
    ledger::builder::BreakdownBuilder,
    model::{
        bands::Band,
        record::{Line, Place},
        units::Bytes,
    },
};

const MOST_LINES: usize = 40;
const MOST_INNER: usize = 6;

#[derive(Clone, Default)]
pub struct Tally {
    entries: FxHashMap<(Owner, SiteId), Bytes>,
    /// By band: all of it, and the part that is estimated.
    sums: [[Bytes; 2]; 5],
}

impl Tally {
    pub fn add(&mut self, owner: &Owner, site: SiteId, bytes: Bytes) {
        if bytes > Bytes::ZERO {
            *self.entries.entry((owner.clone(), site)).or_default() += bytes;
            self.sums_of(owner).iter_mut().for_each(|sum| *sum += bytes);
        }
    }

    /// Returns how much there was to remove.
    pub fn remove(&mut self, owner: &Owner, site: SiteId, bytes: Bytes) -> Bytes {
        let key = (owner.clone(), site);
        let Some(held) = self.entries.get_mut(&key) else { return Bytes::ZERO };
        let removed = bytes.min(*held);
        *held -= removed;
        if *held == Bytes::ZERO {
            self.entries.remove(&key);
        }
        self.sums_of(owner).iter_mut().for_each(|sum| *sum -= removed);
        removed
    }

    pub fn transfer(&mut self, from: &Owner, to: &Owner, site: SiteId, bytes: Bytes) {
        let moved = self.remove(from, site, bytes);
        self.add(to, site, moved);
    }

    pub fn absorb(&mut self, other: &Self) {
        other.entries.iter().for_each(|((owner, site), &bytes)| self.add(owner, *site, bytes));
    }

    /// What each site has gained. Bytes that have only changed their owner are no gain.
    pub fn growth_since(&self, before: &Self) -> Self {
        let site_and_side =
            |(owner, site): &(Owner, SiteId)| (*site, matches!(owner.band, Band::Model | Band::Workspace));
        let (mut growth, mut losses) = (Self::default(), FxHashMap::<_, Bytes>::default());
        for (key, &bytes) in before.entries.iter().filter(|((owner, _), _)| owner.band != Band::Cached) {
            *losses.entry(site_and_side(key)).or_default() +=
                bytes - self.entries.get(key).copied().unwrap_or_default();
        }
        for (key, &bytes) in self.entries.iter().filter(|((owner, _), _)| owner.band != Band::Cached) {
            let gain = bytes - before.entries.get(key).copied().unwrap_or_default();
            let loss = losses.entry(site_and_side(key)).or_default();
            growth.add(&key.0, key.1, gain - *loss);
            *loss -= gain;
        }
        growth
    }

    fn sums_of(&mut self, owner: &Owner) -> &mut [Bytes] {
        &mut self.sums[owner.band as usize][..=usize::from(owner.estimated)]
    }

    pub fn band(&self, band: Band) -> Bytes {
        self.sums[band as usize][0]
    }

    pub fn is_estimated(&self, band: Band) -> bool {
        self.sums[band as usize][1] > Bytes::ZERO
    }

    pub fn total(&self) -> Bytes {
        self.sums.iter().map(|[all, _]| *all).sum()
    }

    /// The total, less estimates.
    pub fn measured(&self) -> Bytes {
        self.sums.iter().map(|[all, estimated]| *all - *estimated).sum()
    }

    pub fn held_by(&self, wanted: &Owner) -> Bytes {
        self.entries.iter().filter(|((owner, _), _)| owner == wanted).map(|(_, &bytes)| bytes).sum()
    }

    /// Claims band by band, so that any excess over the total comes off the top, as it does in samples.
    pub fn claim(&self, builder: &mut BreakdownBuilder) {
        let mut owners = BTreeMap::<_, Bytes>::new();
        for ((owner, _), &bytes) in &self.entries {
            *owners.entry((owner.band, !owner.estimated, owner.name.text())).or_default() += bytes;
        }
        for ((band, measured, name), bytes) in owners {
            if measured { builder.measured(band, name, bytes) } else { builder.estimated(band, name, bytes) }
        }
    }

    /// The largest lines of `model` and `workspace`, without their blocks.
    pub fn lines(&self, sites: &Sites) -> Vec<Line> {
        let live = self.entries.iter().filter(|((owner, _), _)| matches!(owner.band, Band::Model | Band::Workspace));
        by_line(sites, live.map(|((_, site), &bytes)| (*site, bytes)))
    }
}

pub fn by_line(sites: &Sites, parts: impl Iterator<Item = (SiteId, Bytes)>) -> Vec<Line> {
    // A comprehension and its enclosing function are different frames on one line.
    let mut lines = BTreeMap::<(&str, u32, &str), (&Place, [Bytes; 2], BTreeMap<&Place, Bytes>)>::new();
    for (site, bytes) in parts {
        let Some(place) = sites.line(site) else { continue };
        let key = (
            place.file.as_str(),
            place.line,
            if place.line == 0 || place.is_at_prompt() { place.function.as_str() } else { "" },
        );
        let (named, [total, entered], inner) =
            lines.entry(key).or_insert_with(|| (place, [Bytes::ZERO; 2], BTreeMap::new()));
        *named = place.max(named);
        *total += bytes;
        *entered += sites.telling_inner(site).map_or(Bytes::ZERO, |_| bytes);
        if let Some(frame) = sites.inner(site) {
            *inner.entry(frame).or_default() += bytes;
        }
    }
    let line = |(place, [bytes, entered], inner): (&Place, [Bytes; 2], BTreeMap<&Place, Bytes>)| {
        let inner = largest(inner, MOST_INNER, |(_, bytes)| *bytes).map(|(frame, bytes)| (frame.clone(), bytes));
        Line {
            place: sites.shown(place),
            bytes,
            inner: inner.collect(),
            is_entry_point: entered.0 > bytes.0 / 2,
            ..Line::default()
        }
    };
    largest(lines.into_values(), MOST_LINES, |(_, [bytes, _], _)| *bytes).map(line).collect()
}

/// Equal ones keep their order.
pub fn largest<T>(
    items: impl IntoIterator<Item = T>,
    most: usize,
    size: impl Fn(&T) -> Bytes,
) -> impl Iterator<Item = T> {
    let mut items: Vec<T> = items.into_iter().collect();
    items.sort_by_key(|item| Reverse(size(item)));
    items.into_iter().take(most)
}
