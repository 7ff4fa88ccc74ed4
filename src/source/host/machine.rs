//! The machine's memory and swap.

use std::sync::LazyLock;

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::model::{record::HostLoad, units::Bytes};

/// A smaller move would not show in the header.
const WORTH_A_RECORD: u64 = 64 << 20;

pub fn total_memory() -> Option<Bytes> {
    static TOTAL: LazyLock<Option<Bytes>> = LazyLock::new(|| Some(HostMemory::default().read_if_moved()?.total));
    *TOTAL
}

#[derive(Default)]
pub struct HostMemory {
    last: Option<HostLoad>,
}

impl HostMemory {
    /// `None` if it is about as it was when last returned, or cannot be read. The ledger fills in the time.
    pub fn read_if_moved(&mut self) -> Option<HostLoad> {
        let system =
            System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::everything())).ok()?;
        let [total, used, swap_total, swap_used] =
            [system.total_memory(), system.used_memory(), system.total_swap(), system.used_swap()].map(Bytes);
        let moved = |last: HostLoad| used.0.abs_diff(last.used.0) + swap_used.0.abs_diff(last.swap_used.0);
        let is_news = total > Bytes::ZERO && self.last.is_none_or(|last| moved(last) >= WORTH_A_RECORD);
        is_news.then(|| *self.last.insert(HostLoad { total, used, swap_total, swap_used, ..HostLoad::default() }))
    }
}
