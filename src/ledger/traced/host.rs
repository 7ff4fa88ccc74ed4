//! What tracing adds to the account of the host: the driver's part of the heap, and growth by line.

use rustc_hash::FxHashMap;

use super::{
    charges::Charge,
    owners::PoolKind,
    sites::{SiteId, Sites},
    tally::by_line,
};
use crate::{
    ledger::host::Inside,
    model::{bands::Band, record::Line, units::Bytes},
};

const WORTH_A_LINE: Bytes = Bytes::mib(1);

#[derive(Default)]
pub struct TracedHost {
    pub inside: Inside,
    /// What PyTorch's pool of page-locked memory has taken from the driver.
    pub pytorch_pinned: Bytes,
    resident: Option<Bytes>,
    /// Growth that no line has been charged with yet.
    uncharged: i64,
    growth: FxHashMap<SiteId, i64>,
}

impl TracedHost {
    pub fn resident_is(&mut self, total: Bytes) {
        let before = self.resident.replace(total).unwrap_or(total);
        self.uncharged = self.uncharged.saturating_add(total.0 as i64 - before.0 as i64);
    }

    /// Charges a line with `change`, or else with all since the last charge. What no thread claims goes to no line.
    pub fn running(&mut self, site: SiteId, change: Option<i64>) {
        let uncharged = std::mem::take(&mut self.uncharged);
        let growth = self.growth.entry(site).or_default();
        *growth = growth.saturating_add(change.unwrap_or(uncharged));
    }

    pub fn cost(&mut self, start_up: bool, change: i64) {
        let heap = if start_up { &mut self.inside.start_up_heap } else { &mut self.inside.kernel_heap };
        *heap = Bytes(heap.0.saturating_add_signed(change));
    }

    /// The count of pinned bytes that this charge goes to, unless they are the program's own.
    pub fn pinned_by(&mut self, charge: &Charge) -> Option<&mut Bytes> {
        match charge {
            Charge::Owner(owner) if owner.band == Band::Context => Some(&mut self.inside.context_pinned),
            Charge::Owner(_) => Some(&mut self.inside.library_pinned),
            Charge::Pool(PoolKind::PYTORCH) => Some(&mut self.pytorch_pinned),
            Charge::Pool(_) => None,
        }
    }

    /// Net growth: what a line's other stacks gave back is taken off the stacks that grew.
    pub fn lines(&self, sites: &Sites) -> Vec<Line> {
        let side =
            |sign: i64| self.growth.iter().map(move |(&site, &bytes)| (site, Bytes((bytes * sign).max(0) as u64)));
        let shrunk = by_line(sites, side(-1));
        let mut lines = by_line(sites, side(1));
        for line in &mut lines {
            line.bytes -= shrunk.iter().filter(|other| other.place == line.place).map(|other| other.bytes).sum();
            line.inner.retain(|(_, bytes)| (WORTH_A_LINE..=line.bytes).contains(bytes));
        }
        lines.retain(|line| line.bytes >= WORTH_A_LINE);
        lines.sort_by_key(|line| std::cmp::Reverse(line.bytes));
        lines
    }
}
