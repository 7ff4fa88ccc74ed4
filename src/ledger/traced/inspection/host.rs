//! Keeps the last whole inspection of the host, and matches it with the sampled blocks that are alive now.
//!
//! The walk measures the entries itself, since most of the heap is in no block that we know. The samples say which line
//! made an entry, how much of it has been freed since, and which library allocated what no name reaches.

use std::{cmp::Reverse, collections::BTreeMap};

use rustc_hash::FxHashMap;

use super::{
    references::entry_for,
    suspicion::{by_kinds, is_at_prompt},
};
use crate::{
    ledger::traced::{
        account::{Name, SiteId},
        details::cut_to_fit,
        host::heap::Heap,
        stacks::{Sites, largest_place},
    },
    model::{
        event::Inspection,
        record::{CutShort, Detail, Reference, ReferenceKind, References, owner},
        units::{Bytes, Time},
    },
};

/// Less than this rests on too few samples, or is the noise of a job that stands still.
const LEAST: Bytes = Bytes::mib(4);

/// Some of the bytes that a sampled block stands for.
struct Share {
    start: u64,
    serial: u64,
    site: SiteId,
    bytes: Bytes,
}

#[derive(Default)]
pub struct InspectedHost {
    /// Its entries are as they were at the inspection.
    references: Option<References>,
    /// For each entry, its parts of the sampled blocks.
    shares: Vec<Vec<Share>>,
    /// The entry that has most of what the walk found from each site and library.
    entry_of: FxHashMap<(SiteId, Option<Name>), usize>,
    /// The bytes that are in no entry: those with small names, and what importing libraries has cost.
    rest: Bytes,
    /// The serial number of the newest block at the inspection.
    serial: u64,
    /// The least heap that has been left unexplained since.
    unexplained: Bytes,
}

impl InspectedHost {
    pub fn note_ran_on(&mut self) {
        self.references.iter_mut().for_each(|references| references.ran_on = true);
    }

    pub fn apply(&mut self, inspection: &Inspection, time: Time, heap: &Heap, sites: &Sites) {
        let Some(found) = &inspection.host else {
            // The larger a heap grows, the likelier this is. The earlier names are then the best answer there is.
            self.note_ran_on();
            if let cut_short @ Some(_) = inspection.host_cut_short {
                self.references.get_or_insert(References { time, ..References::default() }).cut_short = cut_short;
            }
            return;
        };
        let (mut claimed, mut by_site) = (FxHashMap::<u64, Bytes>::default(), FxHashMap::<_, Bytes>::default());
        let mut claim = |entry: Option<usize>, &(address, size): &(u64, Bytes)| {
            let (start, block) = heap.block_holding(address)?;
            let before = claimed.entry(start).or_default();
            // A small block stands for many like it. A large one may be an allocator's, with many buffers in it.
            let bytes = (block.bytes - *before).min(if block.bytes > block.size { block.bytes } else { size });
            *before += bytes;
            *by_site.entry(((block.site, block.library.clone()), entry)).or_default() += bytes;
            Some(Share { start, serial: block.serial, site: block.site, bytes })
        };
        let mut entries = Vec::new();
        self.shares.clear();
        for (index, it) in found.holdings.iter().enumerate() {
            let native = it.holding.native;
            let entry = entry_for(&it.holding, native, it.contents.clone());
            entries.push(Reference { suspicion: by_kinds(&it.holding).filter(|_| !native), ..entry });
            self.shares.push(it.blocks.iter().filter_map(|block| claim(Some(index), block)).collect());
        }
        found.blocks.iter().for_each(|block| _ = claim(None, block));
        let mut by_site: Vec<_> = by_site.into_iter().collect();
        by_site.sort_by_key(|&((_, entry), bytes)| (bytes, entry));
        let largest: FxHashMap<_, _> = by_site.into_iter().map(|(key, _)| key).collect();
        self.entry_of = largest.into_iter().filter_map(|(site, entry)| Some((site, entry?))).collect();
        (self.rest, self.serial) = (found.rest, heap.serial());

        let mut libraries = BTreeMap::new();
        for (start, block) in heap.blocks() {
            let bytes = block.bytes - claimed.get(&start).copied().unwrap_or_default();
            let Some(library) = &block.library else { continue };
            // A graph's lines have also made the small blocks that its nodes own, and the nodes that were not read.
            let is_graph = |&&entry: &&usize| entries[entry].kind == ReferenceKind::Autograd;
            let entry = match self.entry_of.get(&(block.site, block.library.clone())).filter(is_graph) {
                Some(&entry) if found.is_partial => {
                    entries[entry].counts.clear();
                    entry
                }
                Some(_) => continue,
                None if block.is_import => {
                    self.rest += bytes;
                    continue;
                }
                None => *libraries.entry(library.text()).or_insert_with_key(|library| {
                    entries.push(Reference { library: Some(library.to_string()), ..Reference::default() });
                    self.shares.push(Vec::new());
                    entries.len() - 1
                }),
            };
            entries[entry].bytes += bytes;
            self.shares[entry].push(Share { start, serial: block.serial, site: block.site, bytes });
        }
        for (entry, shares) in entries.iter_mut().zip(&self.shares) {
            entry.place = largest_place(sites, shares.iter().map(|share| (share.site, share.bytes)));
        }
        let (at_prompt, cut_short) = (is_at_prompt(inspection), found.is_partial.then_some(CutShort::Deadline));
        self.references = Some(References { time, entries, cut_short, at_prompt, ..References::default() });
    }

    /// The entries with the bytes that they hold now, for a detail of the host.
    pub fn describe(&mut self, detail: &Detail, heap: &Heap) -> Option<References> {
        let mut references = self.references.clone()?;
        let mut freed = Bytes::ZERO;
        for (entry, shares) in references.entries.iter_mut().zip(&self.shares) {
            let is_alive =
                |it: &&Share| heap.block_holding(it.start).is_some_and(|(_, block)| block.serial == it.serial);
            let (all, alive): (Bytes, Bytes) =
                (shares.iter().map(|it| it.bytes).sum(), shares.iter().filter(is_alive).map(|it| it.bytes).sum());
            // If the samples cover the entry, they may stand for a little more or less than it has.
            let scale = if all.0 > entry.bytes.0 / 2 { entry.bytes.0 as f64 / all.0 as f64 } else { 1.0 };
            let gone = Bytes(((all - alive).0 as f64 * scale).ceil() as u64);
            (entry.bytes, freed) = (entry.bytes - gone, freed + gone);
        }
        let mut newer = Bytes::ZERO;
        for (_, block) in heap.blocks().filter(|(_, block)| block.serial > self.serial) {
            newer += block.bytes;
            // Once a heap is too large to walk, an entry is taken to go on getting what its lines make.
            if let Some(&entry) =
                references.cut_short.and_then(|_| self.entry_of.get(&(block.site, block.library.clone())))
            {
                references.entries[entry].bytes += block.bytes;
            }
        }
        references.ran_on |= newer + freed >= LEAST;

        let of_heap = detail.owners.iter().filter(|it| [owner::HEAP, owner::PARAMETERS].contains(&it.name.as_str()));
        let mut left = of_heap.map(|owner| owner.bytes).sum::<Bytes>() - self.rest;
        let entries = &mut references.entries;
        entries.sort_by_key(|entry| (entry.library.is_some(), Reverse(entry.bytes)));
        for entry in entries.iter_mut() {
            entry.bytes = if entry.library.is_some() { entry.bytes.min(left) } else { entry.bytes };
            left -= entry.bytes;
        }
        // What has come since the inspection may well have a name.
        self.unexplained = match (references.ran_on, references.cut_short) {
            (false, None) => left,
            _ => self.unexplained.min(left),
        };
        entries.push(Reference { bytes: self.unexplained, ..Reference::default() });
        entries.push(Reference {
            bytes: left - self.unexplained,
            kind: ReferenceKind::Uninspected,
            ..Reference::default()
        });
        entries.retain(|entry| entry.bytes >= if entry.names.is_empty() { LEAST } else { Bytes::mib(1) });
        // Measured bytes come before estimates, if there is not room for both.
        cut_to_fit(entries, detail.sample.bands.model_and_workspace(), |entry| &mut entry.bytes);
        entries.sort_by_key(|entry| Reverse(entry.bytes));
        Some(references)
    }
}
