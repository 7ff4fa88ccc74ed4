//! Decides which of the bytes that names hold were probably meant to be gone.
//!
//! A live model, its inputs, its KV cache and a forward pass in progress are never suspect.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    ledger::traced::{
        account::{Account, Block, Owner},
        stacks::Sites,
    },
    model::{
        bands::Band,
        event::{Holding, Inspection, Role, Storages},
        frameworks::is_users,
        record::{Name, Place, ReferenceKind, Suspicion, Value},
        units::Bytes,
    },
};

/// A job that has allocated more blocks than this since it tried to free memory has gone back to work, so what it
/// holds is no longer what it failed to free. In `tests/captures`, every job that stopped after `gc.collect()` or
/// `empty_cache()` had allocated 0 blocks by the next inspection, and every job that went on had allocated 7 or more.
/// The margin above 0 allows for a few temporaries, such as those of printing a tensor.
const MAX_BLOCKS_AFTER_FREEING: u64 = 4;
/// An autograd graph counts as growing once it has been larger at this many inspections in a row.
const MIN_RISES: u32 = 2;

/// Whether the job has only just tried to free memory. The arguments are the latest serial numbers then and now.
pub fn is_just_after(tried: u64, serial: u64) -> bool {
    serial.saturating_sub(tried) <= MAX_BLOCKS_AFTER_FREEING
}

/// Whether Python was waiting for a person to type. The plain prompt has no script under way, and the others run a shell.
pub fn is_at_prompt(inspection: &Inspection) -> bool {
    let any = |test: fn(&Place) -> bool| inspection.running.iter().any(test);
    let has_shell = any(|it| ["/IPython/", "/ipykernel/", "/_pyrepl/"].iter().any(|shell| it.file.contains(shell)));
    let is_busy = any(|it| is_users(it) && !it.file.contains("/bin/ipython"));
    inspection.cut_short.is_none() && !is_busy && (has_shell || !any(|it| it.function == "<module>"))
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

/// The suspicion that follows from the kinds of the names alone.
pub fn by_kinds(holding: &Holding) -> Option<Suspicion> {
    use ReferenceKind::{Cache, Garbage, Traceback};
    let rules: [(&[_], _); 3] = [
        (&[Garbage], Suspicion::Garbage),
        (&[Traceback], Suspicion::Traceback),
        (&[Cache, Traceback], Suspicion::Cache),
    ];
    rules.into_iter().find(|(kinds, _)| holding.names.iter().all(|name| kinds.contains(&name.kind))).map(|(_, it)| it)
}

fn is_graph(holding: &Holding) -> bool {
    !holding.in_forward && holding.names.first().is_some_and(|name| name.kind == ReferenceKind::Autograd)
}

/// Identifies a name by its expression, function and kind, leaving out the objects through which it holds the tensors.
type Key<'a> = (&'a str, Option<&'a str>, ReferenceKind);

fn key(name: &Name) -> Key<'_> {
    (&name.expression, name.function.as_deref(), name.kind)
}

/// What one inspection shows about the job as a whole, by which each of its storages is judged.
pub struct Evidence<'a> {
    sites: &'a Sites,
    inspection: &'a Inspection,
    graph_sizes: &'a GraphSizes,
    just_tried_to_free: bool,
    /// Blocks up to this serial number have lived through two optimizer steps. One step is not enough to go by, since
    /// an iteration may have several optimizers.
    before_steps: u64,
    /// The blocks that are parameters whose module is gone.
    orphans: FxHashSet<u64>,
    /// The names that hold such parameters and no other parameters.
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
        // An optimizer at work may have parameters of its own, such as copies in a higher precision.
        let is_idle = |name: &Name| name.value == Some(Value::Optimizer) && is_at_prompt(inspection);
        for holding in &inspection.holdings {
            let is_own = |name: &Name| name.through.is_none() && name.kind <= ReferenceKind::Local && !is_idle(name);
            let has_own_name = holding.names.iter().any(is_own);
            for storages in holding.storages.iter().filter(|storages| storages.role == Some(Role::Parameters)) {
                let starts = storages.ranges.iter().filter_map(|&(address, _)| account.blocks.holding(address));
                for (start, block) in starts.filter_map(|start| Some((start, account.blocks.get(start)?))) {
                    // A bare `nn.Parameter` never had a module, and so has not lost one. If the block's site is not
                    // known, it is taken to be bare when a variable holds it directly.
                    let was_in_a_module = || match sites.line(block.site) {
                        _ if had_module(start, block) => true,
                        Some(_) => sites.owner(block.site) == Owner::of(Role::Parameters).guessed(),
                        None => !has_own_name,
                    };
                    let is_orphan = inspection.cut_short.is_none() && storages.module.is_none() && was_in_a_module();
                    orphans.extend(is_orphan.then_some(start));
                    if is_orphan { &mut orphan_holders } else { &mut other_holders }
                        .extend(holding.names.iter().map(key));
                }
            }
        }
        orphan_holders.retain(|name| !other_holders.contains(name));
        let just_tried_to_free = tried_to_free.is_some_and(|tried| is_just_after(tried, account.blocks.serial()));
        Self { sites, inspection, graph_sizes, just_tried_to_free, before_steps, orphans, orphan_holders }
    }

    /// Why some storages look forgotten, if they do. `found` is their block with its start, which an array in a pool
    /// that gives only counters does not have.
    pub fn suspicion(&self, holding: &Holding, storages: &Storages, found: Option<(u64, &Block)>) -> Option<Suspicion> {
        let module_is_gone = found.is_some_and(|(start, _)| self.orphans.contains(&start))
            || holding.names.iter().all(|name| self.orphan_holders.contains(&key(name)));
        let block = found.map(|(_, block)| block);
        if let Some(suspicion) = by_kinds(holding) {
            Some(suspicion)
        } else if holding.in_forward {
            None
        } else if module_is_gone {
            Some(if is_graph(holding) { Suspicion::GraphOutlivedModule } else { Suspicion::ModuleGone })
        } else if storages.role == Some(Role::Engine) {
            // If it had a name of its own, its contexts would have fewer names than it has, and so another holding.
            let has_no_name = holding.storages.iter().any(|other| other.role == Some(Role::ExecutionContext));
            (has_no_name && self.just_tried_to_free).then_some(Suspicion::EngineKept)
        } else if !is_graph(holding) {
            (storages.role.is_none() && self.outlived_its_function(block?)).then_some(Suspicion::OutlivedFunction)
        } else if self.graph_sizes.0.get(&holding.names).is_some_and(|&(_, rises)| rises >= MIN_RISES) {
            Some(Suspicion::GraphGrowing)
        } else if block?.serial <= self.before_steps {
            Some(Suspicion::GraphOutlivedStep)
        } else {
            self.outlived_its_function(block?).then_some(Suspicion::OutlivedFunction)
        }
    }

    /// Whether a block is a temporary of a function that has returned, and has survived an attempt to free memory.
    fn outlived_its_function(&self, block: &Block) -> bool {
        let is_meant_to_stay = [Owner::of(Role::KvCache), Owner::GATHERED].contains(&block.owner) || block.uploaded;
        let is_scratch = block.owner.band == Band::Workspace && !is_meant_to_stay;
        // What a script's top level or a constructor makes is meant to stay, and a comprehension is only a part of its
        // caller.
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
