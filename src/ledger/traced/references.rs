//! Keeps the last inspection of one GPU, and holds it against the blocks that are alive now.
//!
//! The job says which storages each set of names holds. Their sizes come from the ledger's blocks, so that the
//! entries add up to the bands, and a block that is freed leaves its entry at once.

mod reclaimable;

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use rustc_hash::FxHashMap;

use super::{
    account::Account,
    blocks::Block,
    owners::{Owner, PoolKind},
    sites::{SiteId, Sites},
    suspicion::{Evidence, GraphSizes, is_just_after},
    tally::by_line,
};
use crate::model::{
    bands::Band,
    event::{Holding, Inspection, Storages},
    record::{CutShort, Reference, ReferenceKind, References, Series, Suspicion},
    units::{Bytes, Time},
};

/// Smaller entries are summed by kind.
const MOST_ENTRIES: usize = 200;

/// What the inspection found of one block, or of one array in a pool that is known only by its counters.
struct Tag {
    /// An index into `Inspected::entries`.
    entry: usize,
    /// Tells the block from a later one at its address.
    serial: u64,
    shape: Option<Arc<str>>,
    module: Option<Arc<str>>,
}

struct Array {
    pool: PoolKind,
    size: Bytes,
    site: SiteId,
    tag: Tag,
}

#[derive(Default)]
pub struct Inspected {
    /// The serial number of the latest block when the latest inspection began.
    pub begun: u64,
    /// The same when the job last tried to free memory.
    pub tried_to_free: Option<u64>,
    /// The same at the last two optimizer steps, the earlier first.
    steps: [u64; 2],
    pub ran_on: bool,
    /// When the last inspection ended, and the serial number then.
    ended: Option<(Time, u64)>,
    cut_short: Option<CutShort>,
    /// With no bytes: those depend on which blocks are still alive.
    entries: Vec<Reference>,
    blocks: FxHashMap<u64, Tag>,
    arrays: Vec<Array>,
    /// The bytes in use of each pool that is known only by its counters, as they were then.
    counted: [Bytes; PoolKind::COUNT],
    graph_sizes: GraphSizes,
}

impl Inspected {
    pub fn note_step(&mut self, serial: u64) {
        if serial != self.steps[1] {
            self.steps = [self.steps[1], serial];
        }
    }

    pub fn take(&mut self, inspection: &Inspection, now: Time, account: &mut Account, sites: &Sites) {
        let before = std::mem::take(&mut self.blocks);
        let former_module =
            |start: u64, block: &Block| before.get(&start).filter(|tag| tag.serial == block.serial)?.module.clone();
        let evidence = Evidence::gather(
            inspection,
            account,
            sites,
            self.tried_to_free,
            self.steps[0],
            &mut self.graph_sizes,
            |start, block| former_module(start, block).is_some(),
        );
        let mut arrays: [BTreeMap<u64, Bytes>; PoolKind::COUNT] = Default::default();
        let origins: FxHashMap<_, _> = inspection.origins.iter().copied().collect();
        (self.entries, self.arrays) = (Vec::new(), Vec::new());
        // An inspection that was cut short lists storages with no names only for their roles.
        let is_known =
            |holding: &&Holding| holding.native || !holding.names.is_empty() || inspection.cut_short.is_none();
        for holding in inspection.holdings.iter().filter(is_known) {
            let mut variants = Vec::new();
            for storages in &holding.storages {
                let [shape, module] = [&storages.shape, &storages.module].map(|text| text.as_deref().map(Arc::from));
                for &(address, size) in &storages.ranges {
                    let found =
                        account.blocks.holding(address).and_then(|start| Some((start, account.blocks.get(start)?)));
                    let pool = account.pools.covering(address).filter(|pool| pool.growth().is_some());
                    if found.is_none() && pool.is_none() {
                        continue;
                    }
                    let variant = Variant::of(holding, storages, found, &evidence);
                    let entry = variants.iter().find(|(known, _)| *known == variant).map(|&(_, entry)| entry);
                    let entry = entry.unwrap_or_else(|| {
                        self.entries.push(variant.entry(holding));
                        variants.push_mut((variant, self.entries.len() - 1)).1
                    });
                    let tag = Tag { entry, serial: 0, shape: shape.clone(), module: module.clone() };
                    if let Some((start, block)) = found {
                        // Of several storages on one block, one that no name frees keeps it all.
                        if self
                            .blocks
                            .get(&start)
                            .is_some_and(|other| self.entries[other.entry].kind == ReferenceKind::Native)
                        {
                            continue;
                        }
                        let module = tag.module.or_else(|| former_module(start, block));
                        self.blocks.insert(start, Tag { serial: block.serial, module, ..tag });
                    } else if let Some(pool) = pool.filter(|pool| arrays[pool.index()].insert(address, size).is_none())
                    {
                        let site = origins.get(&address).map(|&stack| sites.of(stack)).unwrap_or_default();
                        self.arrays.push(Array { pool, size, site, tag });
                    }
                }
            }
        }
        drop(evidence);
        for pool in PoolKind::all().filter(|pool| pool.growth().is_some()) {
            account.pools.set_arrays(pool, &arrays[pool.index()]);
            let listed = self.arrays.iter().filter(|array| array.pool == pool);
            account.pools.account(pool).sites = listed.map(|array| (array.site, array.size)).collect();
            self.counted[pool.index()] = account.in_use_without_blocks(pool);
        }
        (self.ended, self.cut_short, self.ran_on) = (Some((now, account.blocks.serial)), inspection.cut_short, false);
    }

    /// The blocks that were sent to other processes, and that the last inspection found no tensor on.
    pub fn waiting_on_receivers(&self, account: &Account) -> Vec<u64> {
        let mut sent = account.blocks.starts_of(|block| block.sent && block.serial <= self.begun);
        sent.retain(|start| self.cut_short.is_none() && !self.blocks.contains_key(start));
        sent
    }

    /// `None` until there has been an inspection.
    pub fn describe(&self, account: &Account, sites: &Sites) -> Option<References> {
        let (time, serial) = self.ended?;
        let unnamed = |kind| Reference { kind, ..Reference::default() };
        let sent = Reference { sent: true, suspicion: Some(Suspicion::Ipc), ..unnamed(ReferenceKind::Ipc) };
        let extra = [unnamed(ReferenceKind::Uninspected), unnamed(ReferenceKind::Native), sent];
        let mut sums: Vec<_> = self.entries.iter().chain(&extra).map(Sum::of).collect();
        let [uninspected, native, ipc] = [0, 1, 2].map(|index| self.entries.len() + index);
        let unreached = if self.cut_short.is_some() { uninspected } else { native };

        let mut survivors = 0;
        for (start, block) in account.blocks.iter() {
            let tag = self.blocks.get(&start).filter(|tag| tag.serial == block.serial);
            survivors += usize::from(tag.is_some());
            if matches!(block.owner.band, Band::Model | Band::Workspace) {
                let entry = match tag {
                    Some(tag) => tag.entry,
                    None if block.serial > serial => uninspected,
                    None if block.sent && self.cut_short.is_none() => ipc,
                    None => unreached,
                };
                sums[entry].add(block.size, Some(&block.owner), block.site, tag);
            }
        }
        let mut changed = survivors < self.blocks.len() || account.blocks.serial > serial;
        for pool in PoolKind::all() {
            let (mut left, then) = (account.in_use_without_blocks(pool), self.counted[pool.index()]);
            changed |= pool.growth().is_some() && left != then;
            let rest = if left == then { unreached } else { uninspected };
            // When such a pool has shrunk, there is no telling which of its arrays are left.
            let arrays = if left >= then { &self.arrays[..] } else { &[] };
            for Array { size, site, tag, .. } in arrays.iter().filter(|array| array.pool == pool) {
                sums[tag.entry].add(left.min(*size), None, *site, Some(tag));
                left -= *size;
            }
            sums[rest].entry.bytes += left;
        }

        let just_tried = self.tried_to_free.is_some_and(|tried| is_just_after(tried, account));
        let mut entries: Vec<_> =
            sums.into_iter().filter(|sum| sum.entry.bytes > Bytes::ZERO).map(|sum| sum.finish(sites)).collect();
        for entry in &mut entries {
            entry.suspicion.take_if(|suspicion| *suspicion == Suspicion::OutlivedFunction && !just_tried);
        }
        entries.sort_by_key(|entry| Reverse(entry.bytes));
        fold_smallest(&mut entries);
        let bands = account.sample(time, Series::default()).bands;
        fit(&mut entries, bands.get(Band::Model) + bands.get(Band::Workspace));
        let reclaimable = self.reclaimable(&entries, account);
        Some(References { time, entries, reclaimable, ran_on: self.ran_on || changed, cut_short: self.cut_short })
    }
}

/// The storages of one holding make several entries where they differ in these.
#[derive(Clone, Copy, PartialEq)]
struct Variant {
    /// Dropping the names is not enough to free them.
    native: bool,
    sent: bool,
    suspicion: Option<Suspicion>,
}

impl Variant {
    fn of(holding: &Holding, storages: &Storages, found: Option<(u64, &Block)>, evidence: &Evidence) -> Self {
        let sent = found.is_some_and(|(_, block)| block.sent);
        // Sharing a storage wraps its memory in the way that borrowing does.
        let native = holding.native || holding.names.is_empty() || storages.borrowed && !sent;
        Self { native, sent, suspicion: (!native).then(|| evidence.suspicion(holding, storages, found)).flatten() }
    }

    fn entry(self, holding: &Holding) -> Reference {
        let Holding { ref names, needs_collect, frozen, in_forward, objects, .. } = *holding;
        let (sent, suspicion) = (self.sent, self.suspicion);
        let entry = Reference { objects, needs_collect, frozen, sent, in_forward, suspicion, ..Reference::default() };
        match names.first().filter(|_| !self.native) {
            Some(first) => Reference { kind: first.kind, names: names.clone(), ..entry },
            None => Reference { kind: ReferenceKind::Native, also: names.clone(), ..entry },
        }
    }
}

/// An entry while its blocks are counted.
struct Sum<'a> {
    entry: Reference,
    by_site: FxHashMap<SiteId, Bytes>,
    by_owner: FxHashMap<&'a Owner, Bytes>,
    largest: (Bytes, Option<&'a Tag>),
}

impl<'a> Sum<'a> {
    fn of(entry: &Reference) -> Self {
        let (by_site, by_owner, largest) = Default::default();
        Self { entry: Reference { uniform: true, ..entry.clone() }, by_site, by_owner, largest }
    }

    fn add(&mut self, bytes: Bytes, owner: Option<&'a Owner>, site: SiteId, tag: Option<&'a Tag>) {
        let shape = |tag: Option<&'a Tag>| tag.and_then(|tag| tag.shape.as_ref());
        self.entry.uniform &= self.entry.tensors == 0 || shape(tag) == shape(self.largest.1);
        self.entry.bytes += bytes;
        self.entry.tensors += 1;
        *self.by_site.entry(site).or_default() += bytes;
        owner.inspect(|&owner| *self.by_owner.entry(owner).or_default() += bytes);
        if bytes > self.largest.0 {
            self.largest = (bytes, tag);
        }
        if self.entry.module.is_none() {
            self.entry.module = tag.and_then(|tag| tag.module.as_deref()).map(String::from);
        }
    }

    fn finish(self, sites: &Sites) -> Reference {
        let owner = self.by_owner.into_iter().map(|(owner, bytes)| (bytes, owner.name.text())).max();
        let shape = self.largest.1.and_then(|tag| tag.shape.as_deref()).map(String::from);
        Reference {
            place: by_line(sites, self.by_site.into_iter()).into_iter().next().map(|line| line.telling().clone()),
            owner: owner.map(|(_, name)| name.into()).unwrap_or_default(),
            uniform: self.entry.uniform && shape.is_some(),
            shape,
            ..self.entry
        }
    }
}

/// Keeps a detail small when a job has thousands of names. The sums have no names, and promise nothing.
fn fold_smallest(entries: &mut Vec<Reference>) {
    let mut by_kind = BTreeMap::new();
    for entry in entries.drain(MOST_ENTRIES.min(entries.len())..) {
        let sum = by_kind.entry(entry.kind).or_insert(Reference { kind: entry.kind, ..Reference::default() });
        sum.bytes += entry.bytes;
        sum.tensors += entry.tensors;
    }
    entries.extend(by_kind.into_values());
}

/// The bands can be smaller than their blocks while the total is NVML's, which lags. The smallest entries give way.
fn fit(entries: &mut Vec<Reference>, mut room: Bytes) {
    entries.retain_mut(|entry| {
        entry.bytes = entry.bytes.min(room);
        room -= entry.bytes;
        entry.bytes > Bytes::ZERO
    });
}
