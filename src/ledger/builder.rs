//! A total and the claims on it, made into bands and owners that add up.

use std::{borrow::Cow, cmp::Reverse, collections::BTreeMap};

use crate::model::{
    bands::{Band, BandSet, Bands},
    record::{Detail, Owner, Sample, Series},
    units::{Bytes, Time},
};

/// Claims are granted in the order made, each from what is left, so an estimate shrinks to fit.
/// What no one claims is `unattributed`.
pub struct BreakdownBuilder {
    left: Bytes,
    bands: Bands,
    estimated: BandSet,
    owners: BTreeMap<(Band, Cow<'static, str>), Bytes>,
}

impl BreakdownBuilder {
    pub fn of(total: Bytes) -> Self {
        Self { left: total, bands: Bands::default(), estimated: BandSet::default(), owners: BTreeMap::new() }
    }

    pub fn left(&self) -> Bytes {
        self.left
    }

    pub fn measured(&mut self, band: Band, name: impl Into<Cow<'static, str>>, bytes: Bytes) {
        let granted = bytes.min(self.left);
        if granted > Bytes::ZERO {
            self.left -= granted;
            self.bands.add(band, granted);
            *self.owners.entry((band, name.into())).or_default() += granted;
        }
    }

    pub fn estimated(&mut self, band: Band, name: impl Into<Cow<'static, str>>, bytes: Bytes) {
        if bytes.min(self.left) > Bytes::ZERO {
            self.estimated.insert(band);
        }
        self.measured(band, name, bytes);
    }

    pub fn into_detail(mut self, time: Time, series: Series) -> Detail {
        self.bands.add(Band::Unattributed, self.left);
        let mut owners: Vec<_> =
            self.owners.into_iter().map(|((band, name), bytes)| Owner { band, name: name.into(), bytes }).collect();
        owners.sort_by_key(|owner| (owner.band, Reverse(owner.bytes)));
        let sample = Sample { time, series, bands: self.bands, estimated: self.estimated };
        Detail { sample, owners, ..Detail::default() }
    }
}
