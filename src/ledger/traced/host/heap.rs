//! The live samples of the host's heap, and the lines that they add up to.

use std::{cell::OnceCell, collections::BTreeMap};

use rustc_hash::FxHashMap;

use crate::{
    ledger::traced::{
        account::{Name, SiteId},
        stacks::{Sites, by_line, largest},
    },
    model::{
        event::{HeapChange, StackId},
        frameworks::is_users,
        record::{Block, Line},
        units::{Bytes, Time},
    },
};

/// A line with less than this rests on too few samples to be shown.
const MIN_LINE: Bytes = Bytes::mib(1);
/// Each line lists this many of its largest blocks, among those of at least `MIN_LISTED`.
const MAX_LISTED: usize = 4;
const MIN_LISTED: Bytes = Bytes::mib(8);

pub struct HostBlock {
    pub size: Bytes,
    /// The resident bytes that it stands for.
    pub bytes: Bytes,
    pub site: SiteId,
    /// Who allocated it. `None` for the pages of a shared object, which are not heap.
    pub library: Option<Name>,
    /// It was allocated while a library was being imported.
    pub is_import: bool,
    /// Numbers the blocks in the order in which they were first seen.
    pub serial: u64,
    born: Time,
    /// How many blocks it stands for.
    count: u64,
}

#[derive(Default)]
pub struct Heap {
    sites: FxHashMap<StackId, (SiteId, Name, bool)>,
    blocks: BTreeMap<u64, HostBlock>,
    serial: u64,
    /// The resident bytes of all blocks but shared objects' pages.
    pub live: Bytes,
    /// What the driver took as it started and loaded kernels. That is measured, and nothing in it is sampled.
    driver_costs: FxHashMap<SiteId, Bytes>,
    /// Cached, since every reading of the resident set asks for them.
    lines: OnceCell<Vec<Line>>,
}

impl Heap {
    /// `library_of` names the library that is behind the objects on a stack.
    pub fn apply(&mut self, change: HeapChange, library_of: fn(&[String]) -> Name, sites: &mut Sites, time: Time) {
        for site in change.sites {
            let mut inside = site.frames.iter().take_while(|frame| !is_users(frame));
            let is_import = inside.any(|frame| frame.file.starts_with("<frozen importlib"));
            self.sites.insert(site.id, (sites.of_frames(&site.frames), library_of(&site.objects), is_import));
        }
        for address in change.freed {
            self.blocks.remove(&address);
        }
        for block in change.blocks {
            let Some((site, library, is_import)) = self.sites.get(&block.site) else { continue };
            let new = || {
                self.serial += 1;
                HostBlock {
                    size: block.size,
                    bytes: Bytes::ZERO,
                    site: *site,
                    library: (!block.is_library).then(|| library.clone()),
                    is_import: *is_import,
                    serial: self.serial,
                    born: time,
                    count: block.weight.0 / block.size.0.max(1),
                }
            };
            self.blocks.entry(block.address).or_insert_with(new).bytes = block.resident;
        }
        self.live = self.blocks.values().filter(|block| block.library.is_some()).map(|block| block.bytes).sum();
        self.forget_lines();
    }

    /// What one line gives back, as by destroying a context, is taken from the lines that have most.
    pub fn charge_driver(&mut self, site: SiteId, change: i64) {
        let mut freed = Bytes(change.min(0).unsigned_abs());
        *self.driver_costs.entry(site).or_default() += Bytes(change.max(0).unsigned_abs());
        let mut costs: Vec<_> = self.driver_costs.iter_mut().filter(|_| change < 0).collect();
        costs.sort_by_key(|(other, cost)| (**other == site, **cost));
        for (_, cost) in costs.into_iter().rev() {
            (*cost, freed) = (*cost - freed, freed - *cost);
        }
        self.forget_lines();
    }

    pub fn forget_lines(&mut self) {
        self.lines.take();
    }

    /// By address.
    pub fn blocks(&self) -> impl Iterator<Item = (u64, &HostBlock)> {
        self.blocks.iter().map(|(&start, block)| (start, block))
    }

    /// The sampled block that an address is in, with its start.
    pub fn block_holding(&self, address: u64) -> Option<(u64, &HostBlock)> {
        let (&start, block) = self.blocks.range(..=address).next_back()?;
        (address - start < block.size.0).then_some((start, block))
    }

    /// The serial number of the newest block.
    pub fn serial(&self) -> u64 {
        self.serial
    }

    pub fn lines(&self, sites: &Sites) -> &[Line] {
        self.lines.get_or_init(|| self.add_up(sites))
    }

    fn add_up(&self, sites: &Sites) -> Vec<Line> {
        let mut by_site = FxHashMap::<SiteId, Vec<&HostBlock>>::default();
        self.blocks.values().for_each(|block| by_site.entry(block.site).or_default().push(block));
        let sampled = by_site.iter().map(|(&site, blocks)| (site, blocks.iter().map(|block| block.bytes).sum()));
        let mut lines = by_line(sites, sampled.chain(self.driver_costs.iter().map(|(&site, &cost)| (site, cost))));
        lines.retain(|line| line.bytes >= MIN_LINE);
        let placed: Vec<_> = by_site.iter().filter_map(|(&site, all)| Some((sites.shown_line(site)?, all))).collect();
        for line in &mut lines {
            let here =
                placed.iter().filter(|(place, _)| place.line == line.place.line && place.file == line.place.file);
            let blocks = here.flat_map(|(_, blocks)| *blocks);
            line.count = blocks.clone().map(|block| block.count).sum::<u64>().try_into().unwrap_or(u32::MAX);
            let mut large: Vec<_> = blocks.filter(|block| block.bytes >= MIN_LISTED).collect();
            large.sort_by_key(|block| block.serial);
            line.blocks.extend(largest(large, MAX_LISTED, |block| block.bytes).map(|block| Block {
                bytes: block.bytes,
                born: block.born,
                owner: block.library.as_ref().map_or("a library".into(), |name| name.text().into()),
            }));
            line.inner.retain(|(_, bytes)| *bytes >= MIN_LINE);
        }
        lines
    }
}
