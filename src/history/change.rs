//! What changed between two details: by band, by owner and by line.

use std::{cmp::Reverse, collections::BTreeMap};

use crate::model::{
    bands::Band,
    record::{Detail, Place},
    text::file_name,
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

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Change {
    pub total: Shift,
    /// All six, in `Band` order.
    pub bands: Vec<(Band, Shift)>,
    /// By band, then the largest change first.
    pub owners: Vec<(Band, String, Shift)>,
    /// The largest change first.
    pub lines: Vec<(Place, Shift)>,
}

/// Leaves out the owners and lines that did not change.
pub fn between(before: &Detail, after: &Detail) -> Change {
    let mut change = side_by_side(before, after);
    change.owners.retain(|(_, _, shift)| shift.before != shift.after);
    change.lines.retain(|(_, shift)| shift.before != shift.after);
    change
}

/// Has every owner and line of either side.
pub fn side_by_side(before: &Detail, after: &Detail) -> Change {
    let mut owners = BTreeMap::<_, [Bytes; 2]>::new();
    let mut lines = BTreeMap::new();
    for (side, detail) in [before, after].into_iter().enumerate() {
        for owner in &detail.owners {
            owners.entry((owner.band, &owner.name)).or_default()[side] += owner.bytes;
        }
        for line in &detail.lines {
            // Without the folder, so that two checkouts of one program can be compared.
            let key = (file_name(&line.place.file), line.place.line, &line.place.function);
            lines.entry(key).or_insert((&line.place, [Bytes::ZERO; 2])).1[side] += line.bytes;
        }
    }
    let shift = |[before, after]: [Bytes; 2]| Shift { before, after };
    let sides = [before.sample.bands, after.sample.bands];
    let mut change = Change {
        total: shift(sides.map(|bands| bands.total())),
        bands: Band::ALL.map(|band| (band, shift(sides.map(|bands| bands.get(band))))).into(),
        owners: owners.into_iter().map(|((band, name), sizes)| (band, name.clone(), shift(sizes))).collect(),
        lines: lines.into_values().map(|(place, sizes)| (place.clone(), shift(sizes))).collect(),
    };
    change.owners.sort_by_key(|(band, _, shift)| (*band, Reverse(shift.size())));
    change.lines.sort_by_key(|(_, shift)| Reverse(shift.size()));
    change
}
