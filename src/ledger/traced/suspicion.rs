//! Decides which of the bytes that names hold were probably meant to be gone.
//!
//! A live model, its inputs, its KV cache and a forward pass in progress are never suspect.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{account::Account, blocks::Block, owners::Owner, sites::Sites};
use crate::model::{
    bands::Band,
    event::{Holding, Inspection, Role, Storages},
    record::{Name, ReferenceKind, Suspicion},
    units::Bytes,
};

/// A job that has allocated more blocks than this since it tried to free memory has gone back to work.
const FEW_BLOCKS: u64 = 4;
/// A graph keeps growing once it was larger at so many inspections in a row.
const RISES: u32 = 2;

/// `tried` is the serial number of the latest block when the job tried to free memory.
pub fn is_just_after(tried: u64, account: &Account) -> bool {
    account.blocks.serial - tried <= FEW_BLOCKS
}

/// The size of each autograd graph at the last inspection, and how many times in a row it had risen.
#[derive(Default)]
pub struct GraphSizes(FxHashMap<Vec<Name>, (Bytes, u32)>);

impl GraphSizes {
    fn update(&mut self, inspection: &Inspection) {
        let graphs = inspection.holdings.iter().filter(|holding| is_graph(holding));
        let measure = |holding: &Holding| {
            let size = holding.storages.iter().flat_map(|storages| &storages.ranges).map(|(_, size)| *size).sum();
            let rises = match self.0.get(&holding.names) {
                Some(&(before, rises)) if size >= before => rises + u32::from(size > before),
                _ => 0,
            };
            (holding.names.clone(), (size, rises))
        };
        self.0 = graphs.map(measure).collect();
    }
}

fn is_graph(holding: &Holding) -> bool {
    !holding.in_forward && holding.names.first().is_some_and(|name| name.kind == ReferenceKind::Autograd)
}

/// A name, whatever lies between it and the tensors.
type Key<'a> = (&'a str, Option<&'a str>, ReferenceKind);

fn key(name: &Name) -> Key<'_> {
    (&name.expression, name.function.as_deref(), name.kind)
}

pub struct Evidence<'a> {
    sites: &'a Sites,
    inspection: &'a Inspection,
    graph_sizes: &'a GraphSizes,
    just_tried_to_free: bool,
    /// Blocks up to this serial number have lived through two optimizer steps. One can be part of an iteration.
    before_steps: u64,
    /// The blocks that are parameters whose module is gone.
    orphans: FxHashSet<u64>,
    /// The names that hold such parameters, and no others.
    orphan_holders: FxHashSet<Key<'a>>,
}

impl<'a> Evidence<'a> {
    /// `had_module` says whether an earlier inspection found a block in a module.
    pub fn gather(
        inspection: &'a Inspection,
        account: &Account,
        sites: &'a Sites,
        tried_to_free: Option<u64>,
        before_steps: u64,
        graph_sizes: &'a mut GraphSizes,
        had_module: impl Fn(u64, &Block) -> bool,
    ) -> Self {
        graph_sizes.update(inspection);
        let (mut orphans, mut orphan_holders, mut other_holders) =
            <(FxHashSet<_>, FxHashSet<_>, FxHashSet<_>)>::default();
        for holding in &inspection.holdings {
            let has_own_name =
                holding.names.iter().any(|name| name.through.is_none() && name.kind <= ReferenceKind::Local);
            for storages in holding.storages.iter().filter(|storages| storages.role == Some(Role::Parameters)) {
                for start in storages.ranges.iter().filter_map(|&(address, _)| account.blocks.holding(address)) {
                    // A bare `nn.Parameter` never had a module. For a block of unknown origin, its names are the clue.
                    let was_a_modules = |block: &Block| match sites.line(block.site) {
                        _ if had_module(start, block) => true,
                        Some(_) => sites.owner(block.site) == Owner::of(Role::Parameters).guessed(),
                        None => !has_own_name,
                    };
                    let is_orphan = inspection.cut_short.is_none()
                        && storages.module.is_none()
                        && account.blocks.get(start).is_some_and(was_a_modules);
                    orphans.extend(is_orphan.then_some(start));
                    if is_orphan { &mut orphan_holders } else { &mut other_holders }
                        .extend(holding.names.iter().map(key));
                }
            }
        }
        orphan_holders.retain(|name| !other_holders.contains(name));
        let just_tried_to_free = tried_to_free.is_some_and(|tried| is_just_after(tried, account));
        Self { sites, inspection, graph_sizes, just_tried_to_free, before_steps, orphans, orphan_holders }
    }

    /// `found` is the storage's block and its address. An array of a pool that reports no blocks has none.
    pub fn suspicion(&self, holding: &Holding, storages: &Storages, found: Option<(u64, &Block)>) -> Option<Suspicion> {
        let only = |kinds: &[ReferenceKind]| holding.names.iter().all(|name| kinds.contains(&name.kind));
        let module_is_gone = found.is_some_and(|(start, _)| self.orphans.contains(&start))
            || holding.names.iter().all(|name| self.orphan_holders.contains(&key(name)));
        let block = found.map(|(_, block)| block);
        if only(&[ReferenceKind::Garbage]) {
            Some(Suspicion::Garbage)
        } else if only(&[ReferenceKind::Traceback]) {
            Some(Suspicion::Traceback)
        } else if only(&[ReferenceKind::Cache, ReferenceKind::Traceback]) {
            Some(Suspicion::Cache)
        } else if holding.in_forward {
            None
        } else if module_is_gone {
            Some(if is_graph(holding) { Suspicion::GraphOutlivedModule } else { Suspicion::ModuleGone })
        } else if !is_graph(holding) {
            (storages.role.is_none() && self.outlived_its_function(block?)).then_some(Suspicion::OutlivedFunction)
        } else if self.graph_sizes.0.get(&holding.names).is_some_and(|&(_, rises)| rises >= RISES) {
            Some(Suspicion::GraphGrowing)
        } else if block?.serial <= self.before_steps {
            Some(Suspicion::GraphOutlivedStep)
        } else {
            self.outlived_its_function(block?).then_some(Suspicion::OutlivedFunction)
        }
    }

    fn outlived_its_function(&self, block: &Block) -> bool {
        let is_scratch =
            block.owner.band == Band::Workspace && block.owner != Owner::of(Role::KvCache) && !block.uploaded;
        // What a script's top level or a constructor makes is meant to stay. A comprehension is part of its caller.
        let may_return = |function: &str| !function.starts_with('<') && function != "__init__";
        let has_returned = self.sites.line(block.site).is_some_and(|made| {
            may_return(&made.function)
                && !self
                    .inspection
                    .running
                    .iter()
                    .any(|running| (&running.file, &running.function) == (&made.file, &made.function))
        });
        self.just_tried_to_free && is_scratch && has_returned
    }
}
