//! A process's anonymous mappings and the libraries that it has loaded, each with the site that asked for it.

use std::{collections::BTreeMap, ops::Range};

use crate::wire::Sample;

/// Later ones are left out. The kernel's own limit on a process's mappings is about the same.
const MOST_MAPPINGS: usize = 1 << 16;

/// Each is a sample that stands for itself.
#[derive(Default)]
pub struct Ranges {
    by_start: BTreeMap<u64, Sample>,
    serial: u32,
}

impl Ranges {
    pub fn add(&mut self, range: Range<u64>, site: u64) {
        self.remove(range.clone());
        self.serial = self.serial.wrapping_add(1);
        if self.by_start.len() < MOST_MAPPINGS && !range.is_empty() {
            let (address, size) = (range.start, range.end - range.start);
            self.by_start.insert(address, Sample { address, size, weight: 0, serial: self.serial, site });
        }
    }

    /// It may cut a range short, or in two.
    pub fn remove(&mut self, gone: Range<u64>) {
        let overlaps = |it: &Sample| it.address + it.size > gone.start;
        let cut: Vec<_> = self.by_start.range(..gone.end).rev().map(|(_, &it)| it).take_while(overlaps).collect();
        for old in cut {
            self.by_start.remove(&old.address);
            for rest in [old.address..gone.start, gone.end..old.address + old.size] {
                if !rest.is_empty() {
                    self.by_start
                        .insert(rest.start, Sample { address: rest.start, size: rest.end - rest.start, ..old });
                }
            }
        }
    }

    /// Forgets the whole range that an address is in.
    pub fn remove_around(&mut self, address: u64) {
        if let Some(start) = self.around(address) {
            self.by_start.remove(&start);
        }
    }

    /// The start of the range that an address is in.
    pub fn around(&self, address: u64) -> Option<u64> {
        self.by_start.range(..=address).next_back().filter(|(_, it)| address - it.address < it.size).map(|it| *it.0)
    }

    pub fn clear(&mut self) {
        self.by_start.clear();
    }

    pub fn iter(&self) -> impl Iterator<Item = Sample> {
        self.by_start.values().copied()
    }
}
