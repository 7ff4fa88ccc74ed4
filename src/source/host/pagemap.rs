//! How much of a range of a process's addresses is in RAM. Reading `/proc/PID/pagemap` touches none of its pages.

use std::{fs::File, ops::Range, os::unix::fs::FileExt};

/// A long range is read in this many windows, so that its part is known to within half a percent of its length.
const WINDOWS: u64 = 256;
/// In pages: each window's length, and the most that lies between two.
const WINDOW: u64 = 64;
const LONGEST_STRIDE: u64 = 8 << 10;
/// In bytes. A sanitizer reserves more, and that would take too long.
const LONGEST_RANGE: u64 = 1 << 40;

const PRESENT: u64 = 1 << 63;
const EXCLUSIVE: u64 = 1 << 56;

pub struct Pagemap {
    file: File,
    page: u64,
}

impl Pagemap {
    pub fn open(pid: u32) -> Option<Self> {
        File::open(format!("/proc/{pid}/pagemap")).ok().map(|file| Self { file, page: procfs::page_size() })
    }

    /// From 0 to 1, or `None` once the process is exiting.
    ///
    /// A page that has only been read is present too, but it is the kernel's one page of zeroes. It looks like any page
    /// that several processes share, so those count only where the caller expects them.
    pub fn resident_part(&self, range: Range<u64>, may_be_shared: bool) -> Option<f64> {
        let (first, end) = (range.start / self.page, range.end.div_ceil(self.page));
        if first >= end || range.end - range.start > LONGEST_RANGE {
            return Some(0.0);
        }
        let wanted = if may_be_shared { PRESENT } else { PRESENT | EXCLUSIVE };
        let stride = ((end - first) / WINDOWS).clamp(WINDOW, LONGEST_STRIDE);
        let (mut entries, mut resident) = ([[0; 8]; WINDOW as usize], 0.0);
        for start in (first..end).step_by(stride as usize) {
            // The middle, since an allocator writes to a block's first page.
            let pages = stride.min(end - start);
            let window = &mut entries[..pages.min(WINDOW) as usize];
            self.file.read_exact_at(window.as_flattened_mut(), (start + pages.saturating_sub(WINDOW) / 2) * 8).ok()?;
            let found = window.iter().filter(|entry| u64::from_ne_bytes(**entry) & wanted == wanted).count();
            resident += (found as u64 * pages) as f64 / window.len() as f64;
        }
        Some(resident / (end - first) as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_resident_part_is_the_same_with_pages_of_any_size() {
        for page in [4 << 10, 16 << 10, 64 << 10] {
            // The second MiB is resident.
            let entries = (0..(8 << 20) / page).map(|it| if (it * page) >> 20 == 1 { PRESENT | EXCLUSIVE } else { 0 });
            let file = tempfile::tempfile().unwrap();
            file.write_all_at(&entries.flat_map(u64::to_ne_bytes).collect::<Vec<_>>(), 0).unwrap();
            assert_eq!(Pagemap { file, page }.resident_part(1 << 20..5 << 20, false), Some(0.25));
        }
    }
}
