//! Two details side by side: by band, and by the parts of each breakdown.

use std::{cmp::Reverse, collections::BTreeMap};

use crate::model::{
    bands::Band,
    breakdown::{BREAKDOWNS, Breakdown, Pairing, Part, Section},
    record::Detail,
    units::Bytes,
};

/// One figure, before and after.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shift {
    pub before: Bytes,
    pub after: Bytes,
}

impl Shift {
    pub fn size(self) -> Bytes {
        Bytes(self.after.0.abs_diff(self.before.0))
    }

    /// `+64 MiB`, `-1.2 GiB` or `0`.
    pub fn signed(self) -> String {
        match self.after.cmp(&self.before) {
            std::cmp::Ordering::Greater => format!("+{}", self.size()),
            std::cmp::Ordering::Less => format!("-{}", self.size()),
            std::cmp::Ordering::Equal => "0".into(),
        }
    }
}

/// One part of a breakdown, in two details or more.
pub struct Paired<'a, const SIDES: usize = 2> {
    /// As the first of the details that has it describes it.
    pub part: &'a dyn Part,
    /// `None` on a side where the whole breakdown is not known.
    pub sizes: [Option<Bytes>; SIDES],
    pub estimated: [bool; SIDES],
}

impl Paired<'_> {
    /// A side that is not known counts as 0.
    pub fn shift(&self) -> Shift {
        let [before, after] = self.sizes.map(Option::unwrap_or_default);
        Shift { before, after }
    }
}

/// Every part that any of the details has: by band, and then by its largest size, the largest first.
pub fn side_by_side<'a, const SIDES: usize>(
    breakdown: &Breakdown,
    sides: [Option<&'a Detail>; SIDES],
    pairing: Pairing,
) -> Vec<Paired<'a, SIDES>> {
    let lists = sides.map(|side| side.and_then(breakdown.parts));
    pair(lists, sides, pairing, |paired| paired.sizes.into_iter().max().flatten().unwrap_or_default())
}

fn pair<'a, const SIDES: usize>(
    lists: [Option<Vec<&'a dyn Part>>; SIDES],
    sides: [Option<&Detail>; SIDES],
    pairing: Pairing,
    rank: fn(&Paired<SIDES>) -> Bytes,
) -> Vec<Paired<'a, SIDES>> {
    let zeros = lists.each_ref().map(|list| list.as_ref().map(|_| Bytes::ZERO));
    let mut pairs = BTreeMap::new();
    for (side, list) in lists.into_iter().enumerate() {
        for part in list.into_iter().flatten() {
            let paired = pairs.entry((part.band(), part.key(pairing))).or_insert_with(|| {
                let estimated = sides.map(|detail| detail.is_some_and(|detail| part.is_estimated(&detail.sample)));
                Paired { part, sizes: zeros, estimated }
            });
            paired.sizes[side] = paired.sizes[side].map(|size| size + part.bytes());
        }
    }
    let mut pairs: Vec<_> = pairs.into_values().collect();
    pairs.sort_by_key(|paired| (paired.part.band(), Reverse(rank(paired))));
    pairs
}

#[derive(Default)]
pub struct Change<'a> {
    pub total: Shift,
    /// All six, in `Band` order.
    pub bands: Vec<(Band, Shift)>,
    /// For each breakdown that both details know: the parts that changed, by band and then the largest change first.
    pub breakdowns: Vec<(&'static Breakdown, Vec<Paired<'a>>)>,
}

impl<'a> Change<'a> {
    /// The changed parts that are listed under this band.
    pub fn under(&self, band: Band) -> impl Iterator<Item = &Paired<'a>> {
        let lists = self.breakdowns.iter().filter(|(breakdown, _)| breakdown.section.is_none());
        lists.flat_map(|(_, parts)| parts).filter(move |paired| paired.part.band() == Some(band))
    }

    /// The breakdowns that are listed apart from the bands.
    pub fn sections(&self) -> impl Iterator<Item = (&'static Section, &[Paired<'a>])> {
        self.breakdowns.iter().filter_map(|(breakdown, parts)| Some((breakdown.section.as_ref()?, &parts[..])))
    }
}

pub fn between<'a>(before: &'a Detail, after: &'a Detail) -> Change<'a> {
    let sides = [before, after];
    let shift = |[before, after]: [Bytes; 2]| Shift { before, after };
    let changed = |breakdown: &'static Breakdown| {
        // Where nothing is in use there are no parts, whether or not the breakdown was worked out at that moment.
        let is_empty =
            |it: &Detail| it.sample.bands.get(Band::Model) + it.sample.bands.get(Band::Workspace) == Bytes::ZERO;
        let lists = sides.map(breakdown.parts);
        let is_known = |side: usize| lists[side].is_some() || (lists[1 - side].is_some() && is_empty(sides[side]));
        (is_known(0) && is_known(1)).then_some(())?;
        let lists = lists.map(|list| Some(list.unwrap_or_default()));
        let mut parts = pair(lists, sides.map(Some), Pairing::AcrossRuns, |paired| paired.shift().size());
        parts.retain(|paired| paired.sizes[0] != paired.sizes[1]);
        Some((breakdown, parts))
    };
    Change {
        total: shift(sides.map(|it| it.sample.bands.total())),
        bands: Band::ALL.map(|band| (band, shift(sides.map(|it| it.sample.bands.get(band))))).into(),
        breakdowns: BREAKDOWNS.iter().filter_map(changed).collect(),
    }
}
