//! Keeps the last inspection of one GPU, and matches it with the blocks that are alive now.
//!
//! The job says which storages each set of names holds. Their sizes come from the ledger's blocks, so the entries add
//! up to the bands, and a block that is freed leaves its entry at once.

use std::{cmp::Reverse, collections::BTreeMap, ops::Range, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};

use super::suspicion::{Evidence, GraphSizes, is_at_prompt, is_just_after};
use crate::{
    ledger::traced::{
        account::{Account, Block, Owner, PoolKind, SiteId},
        details::cut_to_fit,
        stacks::{Sites, largest_place},
    },
    model::{
        bands::Band,
        event::{Holding, Inspection, Role, Storages},
        record::{Count, CutShort, Reclaimable, Reference, ReferenceKind, References, Series, Suspicion, owner},
        units::{Bytes, Time},
    },
};

/// A detail has this many entries with names. The smaller ones are summed by kind.
const MAX_ENTRIES: usize = 200;

/// What the inspection found out about one block, or about one array in a pool that gives only counters.
#[derive(Clone)]
struct Tag {
    /// An index into `Inspected::entries`.
    entry: usize,
    /// The block's serial number, which tells it from a later block at the same address.
    serial: u64,
    /// What it counts as. Where a storage or an object has several blocks, only the first counts.
    unit: Option<Unit>,
    used: Option<Bytes>,
    shape: Option<Arc<str>>,
    module: Option<Arc<str>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Unit {
    Tensor,
    Object(&'static str),
}

/// An array in a pool that gives only counters.
struct Array {
    address: u64,
    pool: PoolKind,
    size: Bytes,
    site: SiteId,
    tag: Tag,
}

#[derive(Default)]
pub struct Inspected {
    /// The serial number of the latest block when the latest inspection began.
    begun: u64,
    /// The serial number of the latest block when the job last tried to free memory.
    tried_to_free: Option<u64>,
    /// The serial numbers of the latest block at each of the last two optimizer steps, the earlier first.
    steps: [u64; 2],
    /// The job has run since the last inspection, so its names may have changed.
    ran_on: bool,
    /// When the last inspection ended, and the serial number then.
    ended: Option<(Time, u64)>,
    cut_short: Option<CutShort>,
    at_prompt: bool,
    /// The entries, without their bytes, since those depend on which blocks are still alive.
    entries: Vec<Reference>,
    blocks: FxHashMap<u64, Tag>,
    arrays: Vec<Array>,
    /// The bytes that each pool which gives only counters had in use at the last inspection.
    counted: [Bytes; PoolKind::COUNT],
    graph_sizes: GraphSizes,
}

impl Inspected {
    pub fn note_begin(&mut self, serial: u64) {
        self.begun = serial;
    }

    /// The serial number of the latest block when the latest inspection began.
    pub fn begun(&self) -> u64 {
        self.begun
    }

    pub fn note_attempt_to_free(&mut self, serial: u64) {
        self.tried_to_free = Some(serial);
    }

    pub fn note_ran_on(&mut self) {
        self.ran_on = true;
    }

    pub fn note_step(&mut self, serial: u64) {
        if serial != self.steps[1] {
            self.steps = [self.steps[1], serial];
        }
    }

    /// Replaces the entries with those of a new inspection.
    pub fn apply(&mut self, inspection: &Inspection, now: Time, account: &Account, sites: &Sites) {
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
        let mut seen_arrays = FxHashSet::default();
        let origins: FxHashMap<_, _> = inspection.origins.iter().copied().collect();
        (self.entries, self.arrays) = (Vec::new(), Vec::new());
        // An inspection that was cut short lists some storages only for their roles. That they have no names means
        // nothing.
        let is_known =
            |holding: &&Holding| holding.native || !holding.names.is_empty() || inspection.cut_short.is_none();
        for holding in inspection.holdings.iter().filter(is_known) {
            let mut variants = Vec::new();
            for storages in &holding.storages {
                let [shape, module] = [&storages.shape, &storages.module].map(|text| text.as_deref().map(Arc::from));
                let unit = match storages.role {
                    Some(Role::Engine) => Unit::Object(owner::ENGINE),
                    Some(Role::ExecutionContext) => Unit::Object(owner::EXECUTION_CONTEXT),
                    _ => Unit::Tensor,
                };
                let mut last_object = 0;
                for &(address, size) in &storages.ranges {
                    let mut blocks = account.blocks.under((address, size), storages.borrowed).peekable();
                    let found = blocks.peek().copied();
                    let pool = account.pools.covering(address).filter(|pool| pool.growth().is_some());
                    if found.is_none() && pool.is_none() {
                        continue;
                    }
                    let object = found.map_or(0, |(_, block)| block.object);
                    let unit = (std::mem::replace(&mut last_object, object) != object || object == 0).then_some(unit);
                    let variant = Variant::of(holding, storages, found, &evidence);
                    let entry = variants.iter().find(|(known, _)| *known == variant).map(|&(_, entry)| entry);
                    let entry = entry.unwrap_or_else(|| {
                        self.entries.push(variant.entry(holding));
                        variants.push_mut((variant, self.entries.len() - 1)).1
                    });
                    let (shape, module) = (shape.clone(), module.clone());
                    let mut tag = Tag { entry, serial: 0, unit, used: storages.used, shape, module };
                    for (start, block) in blocks {
                        // Several storages can share a block. If no name frees one of them, then none frees the block.
                        let other = self.blocks.get(&start).map(|other| self.entries[other.entry].kind);
                        if other != Some(ReferenceKind::Native) {
                            let module = tag.module.clone().or_else(|| former_module(start, block));
                            self.blocks.insert(start, Tag { serial: block.serial, module, ..tag.clone() });
                            (tag.unit, tag.used) = (None, tag.used.map(|_| Bytes::ZERO));
                        }
                    }
                    if let Some(pool) = pool.filter(|_| found.is_none() && seen_arrays.insert(address)) {
                        let site = origins.get(&address).map(|&stack| sites.of(stack)).unwrap_or_default();
                        self.arrays.push(Array { address, pool, size, site, tag });
                    }
                }
            }
        }
        drop(evidence);
        self.at_prompt = is_at_prompt(inspection);
        for pool in PoolKind::all().filter(|pool| pool.growth().is_some()) {
            self.counted[pool.index()] = account.in_use_without_blocks(pool);
        }
        (self.ended, self.cut_short, self.ran_on) = (Some((now, account.blocks.serial())), inspection.cut_short, false);
    }

    /// The address, size and site of each array that the last inspection found in a pool that gives only counters.
    pub fn arrays_in(&self, pool: PoolKind) -> Vec<(u64, Bytes, SiteId)> {
        self.arrays.iter().filter(|it| it.pool == pool).map(|it| (it.address, it.size, it.site)).collect()
    }

    /// The size of the arrays that only garbage holds, in pools that can return them to the driver.
    pub fn collectable_arrays(&self) -> Bytes {
        let is_collectable =
            |array: &&Array| array.pool.can_release() && self.entries[array.tag.entry].is_collectable();
        self.arrays.iter().filter(is_collectable).map(|array| array.size).sum()
    }

    /// The entry that holds a block, if the last inspection found a storage on it.
    pub fn entry_of(&self, start: u64, block: &Block) -> Option<&Reference> {
        self.blocks.get(&start).filter(|tag| tag.serial == block.serial).map(|tag| &self.entries[tag.entry])
    }

    /// Whether the last inspection was complete, and late enough to have found this block.
    pub fn covers(&self, block: &Block) -> bool {
        self.ended.is_some_and(|(_, serial)| block.serial <= serial) && self.cut_short.is_none()
    }

    /// Whether a block was sent to another process, and the last inspection found no tensor on it in this one.
    pub fn is_held_by_receivers(&self, start: u64, block: &Block) -> bool {
        block.sent && block.serial <= self.begun && self.cut_short.is_none() && !self.blocks.contains_key(&start)
    }

    /// The entries with the bytes that they hold now, or `None` if there has been no inspection. What a collection would
    /// return depends on the allocator, so the caller fills that in.
    pub fn describe(&self, account: &Account, sites: &Sites) -> Option<References> {
        self.describe_blocks(0..u64::MAX, account, sites)
    }

    /// The same, counting only the blocks with these serial numbers.
    pub fn describe_blocks(&self, serials: Range<u64>, account: &Account, sites: &Sites) -> Option<References> {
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
            if matches!(block.owner.band, Band::Model | Band::Workspace) && serials.contains(&block.serial) {
                let entry = match tag {
                    Some(tag) => tag.entry,
                    None if block.serial > serial => uninspected,
                    None if block.sent && self.cut_short.is_none() => ipc,
                    None => unreached,
                };
                sums[entry].add(block.size, Some(&block.owner), block.site, tag);
            }
        }
        let mut changed = survivors < self.blocks.len() || account.blocks.serial() > serial;
        for pool in PoolKind::all() {
            let (mut left, then) = (account.in_use_without_blocks(pool), self.counted[pool.index()]);
            changed |= pool.growth().is_some() && left != then;
            let rest = if left == then { unreached } else { uninspected };
            // If the pool has less in use than it had, some of its arrays are gone, and we cannot tell which.
            let arrays = if left >= then { &self.arrays[..] } else { &[] };
            for Array { size, site, tag, .. } in arrays.iter().filter(|array| array.pool == pool) {
                sums[tag.entry].add(left.min(*size), None, *site, Some(tag));
                left -= *size;
            }
            sums[rest].entry.bytes += left;
        }

        let just_tried = self.tried_to_free.is_some_and(|tried| is_just_after(tried, account.blocks.serial()));
        let mut entries: Vec<_> =
            sums.into_iter().filter(|sum| sum.entry.bytes > Bytes::ZERO).map(|sum| sum.finish(sites)).collect();
        for entry in &mut entries {
            entry.suspicion.take_if(|suspicion| *suspicion == Suspicion::OutlivedFunction && !just_tried);
        }
        entries.sort_by_key(|entry| Reverse(entry.bytes));
        fold_smallest(&mut entries);
        let room = account.sample(Time::ZERO, Series::default()).bands.model_and_workspace();
        cut_to_fit(&mut entries, room, |entry| &mut entry.bytes);
        let reclaimable = Reclaimable::default();
        let (ran_on, cut_short, at_prompt) = (self.ran_on || changed, self.cut_short, self.at_prompt);
        Some(References { time, entries, ran_on, cut_short, reclaimable, at_prompt })
    }
}

/// The storages of one holding are split into several entries if they differ in any of these.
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
        // PyTorch makes a storage look borrowed when it shares it with another process, though it still owns the
        // memory. Symmetric memory looks borrowed too, and goes with its tensor.
        let is_own = sent || found.is_some_and(|(_, block)| block.owner == Owner::SYMMETRIC);
        let native = holding.native || holding.names.is_empty() || storages.borrowed && !is_own;
        Self { native, sent, suspicion: (!native).then(|| evidence.suspicion(holding, storages, found)).flatten() }
    }

    fn entry(self, holding: &Holding) -> Reference {
        entry_for(
            holding,
            self.native,
            Reference { sent: self.sent, suspicion: self.suspicion, ..Reference::default() },
        )
    }
}

/// Gives an entry its names. With `native`, dropping them is not enough.
pub fn entry_for(holding: &Holding, native: bool, entry: Reference) -> Reference {
    let Holding { ref names, needs_collect, frozen, in_forward, objects, .. } = *holding;
    let entry = Reference { objects, needs_collect, frozen, in_forward, ..entry };
    match names.first().filter(|_| !native) {
        Some(first) => Reference { kind: first.kind, names: names.clone(), ..entry },
        None => Reference { kind: ReferenceKind::Native, also: names.clone(), ..entry },
    }
}

/// An entry while its blocks are being added up.
struct Sum<'a> {
    entry: Reference,
    by_site: FxHashMap<SiteId, Bytes>,
    by_owner: FxHashMap<&'a Owner, Bytes>,
    largest: (Bytes, Option<&'a Tag>),
    used: Bytes,
}

impl<'a> Sum<'a> {
    fn of(entry: &Reference) -> Self {
        let (by_site, by_owner, largest, used) = Default::default();
        Self { entry: Reference { uniform: true, ..entry.clone() }, by_site, by_owner, largest, used }
    }

    fn add(&mut self, bytes: Bytes, owner: Option<&'a Owner>, site: SiteId, tag: Option<&'a Tag>) {
        let shape = |tag: Option<&'a Tag>| tag.and_then(|tag| tag.shape.as_ref());
        self.entry.uniform &= self.entry.tensors == 0 || shape(tag) == shape(self.largest.1);
        self.entry.bytes += bytes;
        match tag.map_or(Some(Unit::Tensor), |tag| tag.unit) {
            Some(Unit::Tensor) => self.entry.tensors += 1,
            Some(Unit::Object(class)) => match self.entry.counts.iter_mut().find(|it| it.class == class) {
                Some(known) => known.count += 1,
                None => self.entry.counts.push(Count { count: 1, class: class.into() }),
            },
            None => {}
        }
        self.used += tag.and_then(|tag| tag.used).unwrap_or(bytes);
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
        let mut owners: Vec<_> = self.by_owner.iter().map(|(it, &bytes)| (bytes, it.name.text(), it.band)).collect();
        owners.sort_by(|one, other| other.cmp(one));
        let is_notable = |bytes: Bytes| bytes.0 > self.entry.bytes.0 / 20;
        let roles = owners.iter().filter(|&&(bytes, _, band)| band == Band::Model && is_notable(bytes));
        let roles: Vec<_> = roles.map(|(_, name, _)| name.to_string()).collect();
        let shape = self.largest.1.and_then(|tag| tag.shape.as_deref()).map(String::from);
        Reference {
            place: largest_place(sites, self.by_site.into_iter()),
            owner: owners.first().map(|(_, name, _)| name.to_string()).unwrap_or_default(),
            roles: if roles.len() > 1 { roles } else { Vec::new() },
            used: Some(self.used)
                .filter(|used| (1..self.entry.bytes.0 / 2).contains(&used.0) && self.entry.tensors > 0),
            uniform: self.entry.uniform && shape.is_some(),
            shape,
            ..self.entry
        }
    }
}

/// Keeps a detail small when a job has thousands of names. The sums have no names, so no advice is given about them.
fn fold_smallest(entries: &mut Vec<Reference>) {
    let mut by_kind = BTreeMap::new();
    for entry in entries.drain(MAX_ENTRIES.min(entries.len())..) {
        let sum = by_kind.entry(entry.kind).or_insert(Reference { kind: entry.kind, ..Reference::default() });
        sum.bytes += entry.bytes;
        sum.tensors += entry.tensors;
    }
    entries.extend(by_kind.into_values());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ledger::traced::account::Charge, model::record::Name};

    #[test]
    fn entries_have_the_sizes_of_the_live_blocks() {
        let block = |size| Block::new(Bytes(size), PoolKind::Direct, Owner::TENSORS, SiteId::default(), Time::ZERO);
        let mut account = Account::default();
        for (address, size) in [(1000, 300), (2000, 200), (3000, 70)] {
            account.charge(&Charge::Pool(PoolKind::Direct), Bytes(size));
            account.blocks.insert(address, block(size));
        }
        let storages = vec![Storages { ranges: vec![(1000, Bytes(1)), (2000, Bytes(1))], ..Storages::default() }];
        let names = vec![Name { expression: "rows".into(), ..Name::default() }];
        let holdings = vec![Holding { names, storages, ..Holding::default() }];
        let (mut inspected, sites) = (Inspected::default(), Sites::default());
        inspected.apply(&Inspection { holdings, ..Inspection::default() }, Time::ZERO, &account, &sites);
        let entries = |account: &Account| -> Vec<_> {
            inspected.describe(account, &sites).unwrap().entries.iter().map(|it| (it.names.len(), it.bytes.0)).collect()
        };
        assert_eq!(entries(&account), [(1, 500), (0, 70)]);
        account.blocks.remove(1000);
        assert_eq!(entries(&account), [(1, 200), (0, 70)]);
    }
}
