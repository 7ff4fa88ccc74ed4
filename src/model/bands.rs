//! The six bands that every total is split into.

use serde::{Deserialize, Serialize};

use crate::model::units::Bytes;

/// In stacking order, bottom to top.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Band {
    Context,
    Libraries,
    Model,
    Workspace,
    Cached,
    Unattributed,
}

impl Band {
    pub const ALL: [Self; 6] =
        [Self::Context, Self::Libraries, Self::Model, Self::Workspace, Self::Cached, Self::Unattributed];

    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// A total, split. The total is not stored, so the bands always add up to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Bands([Bytes; 6]);

impl Bands {
    /// Takes sizes in `Band` order.
    pub const fn new(sizes: [Bytes; 6]) -> Self {
        Self(sizes)
    }

    pub fn only(band: Band, bytes: Bytes) -> Self {
        let mut bands = Self::default();
        bands.add(band, bytes);
        bands
    }

    pub fn add(&mut self, band: Band, bytes: Bytes) {
        self.0[band as usize] += bytes;
    }

    /// Takes each band's minimum.
    pub fn lower_to(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(size, other)| *size = other.min(*size));
    }

    pub fn get(&self, band: Band) -> Bytes {
        self.0[band as usize]
    }

    pub fn total(&self) -> Bytes {
        self.0.iter().copied().sum()
    }

    pub fn model_and_workspace(&self) -> Bytes {
        self.get(Band::Model) + self.get(Band::Workspace)
    }

    /// The total less `cached`.
    pub fn in_use(&self) -> Bytes {
        self.total() - self.get(Band::Cached)
    }

    /// Orders candidates for a peak: the highest total, and among equals the least `cached`.
    /// Bytes that are `unattributed` may be cached too, so a sample does not win by knowing less.
    pub fn rank(&self) -> (Bytes, Bytes) {
        (self.total(), self.in_use() - self.get(Band::Unattributed))
    }

    /// As `in_use`, but `None` where no pool has been seen into, so that any of a large unexplained part may be cached.
    pub fn known_in_use(&self) -> Option<Bytes> {
        let placed = self.model_and_workspace() + self.get(Band::Cached);
        (placed > Bytes::ZERO || self.get(Band::Unattributed).0 <= self.total().0 / 10).then(|| self.in_use())
    }

    /// Orders candidates for the peak in use. Among equals the highest total wins, so that a pool which grows while
    /// the peak stands moves the peak along with it; and then the one that explains most.
    pub fn rank_in_use(&self) -> RankInUse {
        let total = self.total();
        Some((self.known_in_use()?, total, total - self.get(Band::Unattributed)))
    }
}

/// `None`, which ranks lowest, where the bytes in use are not known.
pub type RankInUse = Option<(Bytes, Bytes, Bytes)>;

/// The bands of a figure that are estimates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct BandSet(pub u8);

impl BandSet {
    pub fn insert(&mut self, band: Band) {
        self.0 |= 1 << band as u8;
    }

    pub fn contains(self, band: Band) -> bool {
        self.0 & (1 << band as u8) != 0
    }

    pub fn iter(self) -> impl Iterator<Item = Band> {
        Band::ALL.into_iter().filter(move |&band| self.contains(band))
    }
}
