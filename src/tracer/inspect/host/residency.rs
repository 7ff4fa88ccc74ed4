//! How much of a buffer is in memory. One that was allocated and never written to, or a mapped file, may take none.

use crate::sys::{self, Descriptor, abi, address, arch};

/// The kernel is asked about this many pages at a time.
const WINDOW: usize = 512;
/// A larger buffer is judged by this many windows, evenly spread.
const MOST_WINDOWS: u64 = 512;

pub struct Residency {
    pagemap: Option<Descriptor>,
    page: u64,
    /// The number of the latest window, and a word for each of its pages.
    window: (u64, [u64; WINDOW]),
}

impl Residency {
    pub fn new() -> Self {
        let path = address(c"/proc/self/pagemap".as_ptr());
        // SAFETY: the path ends in NUL.
        let pagemap = unsafe { sys::call(arch::OPENAT, [abi::AT_FDCWD, path, abi::O_CLOEXEC]) }.map(Descriptor);
        Self { pagemap, page: abi::getpagesize() as u64, window: (u64::MAX, [0; WINDOW]) }
    }

    /// It is quickest for buffers that come in the order of their addresses.
    pub fn of(&mut self, start: u64, size: u64) -> u64 {
        let (page, end) = (self.page, start.saturating_add(size));
        let windows = start / page / WINDOW as u64..end.div_ceil(page * WINDOW as u64);
        let stride = (windows.end - windows.start).div_ceil(MOST_WINDOWS).max(1);
        let mut resident = 0;
        for window in windows.step_by(stride as usize) {
            let pages =
                (start / page).max(window * WINDOW as u64)..end.div_ceil(page).min((window + 1) * WINDOW as u64);
            self.read(window, pages.start, pages.end - pages.start);
            let present = pages.filter(|&number| self.window.1[number as usize % WINDOW] >> 63 == 1);
            resident += present.map(|number| end.min((number + 1) * page) - start.max(number * page)).sum::<u64>();
        }
        size.min(resident * stride)
    }

    fn read(&mut self, window: u64, first: u64, count: u64) {
        let (known, words) = &mut self.window;
        if *known == window {
            return;
        }
        words.fill(0);
        let size = size_of_val(words) as u64;
        // SAFETY: each call writes no more than its buffer has room for.
        unsafe {
            if let Some(file) = &self.pagemap {
                sys::call(arch::PREAD, [file.0, address(words.as_mut_ptr()), size, window * size]);
                *known = window;
            } else {
                // A process that has changed its user may not open its own `pagemap`. This call is as good, except that
                // it counts a file's pages which are only in the kernel's cache.
                let mut bytes = [0u8; WINDOW];
                sys::call(arch::MINCORE, [first * self.page, count * self.page, address(bytes.as_mut_ptr())]);
                words[first as usize % WINDOW..].iter_mut().zip(bytes).for_each(|(it, is)| *it = u64::from(is) << 63);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_pages_of_64_kib_a_buffer_gets_only_its_own_part_of_each() {
        let page = 64 << 10;
        let mut residency = Residency { pagemap: None, page, window: (0, [0; WINDOW]) };
        residency.window.1[1..3].fill(1 << 63);
        assert_eq!(residency.of(2 * page - 1_000, 5 * page), page + 1_000);
        assert_eq!(residency.of(3 * page, page), 0);
    }
}
