//! Bytes by module and by what they are to it, and the rows that they add up to.

use std::{cmp::Reverse, collections::BTreeMap, iter};

use rustc_hash::FxHashMap;

use super::{ModuleId, Modules};
use crate::{
    ledger::traced::{blocks::Block, owners::Owner},
    model::{bands::Band, record::ModuleUse, units::Bytes},
};

/// Smaller rows are in their parents' figures only.
const MOST_ROWS: usize = 120;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Share {
    Weights,
    Gradients,
    Optimizer,
    Activations,
}

impl Share {
    /// `None` outside `model` and `workspace`.
    pub fn of(owner: &Owner) -> Option<Self> {
        match owner.band {
            Band::Workspace => Some(Self::Activations),
            Band::Model if owner.name == Owner::GRADIENTS.name || owner.name == Owner::BUCKETS.name => {
                Some(Self::Gradients)
            }
            Band::Model if owner.name == Owner::OPTIMIZER_STATE.name => Some(Self::Optimizer),
            Band::Model => Some(Self::Weights),
            _ => None,
        }
    }
}

#[derive(Clone, Default)]
pub struct Shares(FxHashMap<(ModuleId, Share), Bytes>);

fn key(block: &Block) -> Option<(ModuleId, Share)> {
    block.module.is_some().then(|| Some((block.module, Share::of(&block.owner)?)))?
}

impl Shares {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, block: &Block) {
        if let Some(key) = key(block) {
            *self.0.entry(key).or_default() += block.size;
        }
    }

    pub fn remove(&mut self, block: &Block) {
        if let Some(key) = key(block)
            && let Some(held) = self.0.get_mut(&key)
        {
            *held -= block.size;
            if *held == Bytes::ZERO {
                self.0.remove(&key);
            }
        }
    }

    /// What each module has gained, as activations. Bytes that have only changed their role are no gain.
    pub fn growth_since(&self, before: &Self) -> Self {
        let mut growth = FxHashMap::<_, Bytes>::default();
        for (&(id, _), &bytes) in &self.0 {
            *growth.entry((id, Share::Activations)).or_default() += bytes;
        }
        for (&(id, _), &bytes) in &before.0 {
            growth.entry((id, Share::Activations)).and_modify(|gain| *gain -= bytes);
        }
        growth.retain(|_, gain| *gain > Bytes::ZERO);
        Self(growth)
    }

    /// Each row after its parent, and the largest first among siblings. `None` where no module holds anything.
    pub fn rows(&self, modules: &Modules) -> Option<Vec<ModuleUse>> {
        let mut rows = BTreeMap::<&str, ModuleUse>::new();
        for (&(id, share), &bytes) in &self.0 {
            let module = modules.get(id);
            for name in iter::successors(Some(&*module.name), |name| Some(name.rsplit_once('.')?.0)) {
                let row = rows.entry(name).or_default();
                *match share {
                    Share::Weights => &mut row.weights,
                    Share::Gradients => &mut row.gradients,
                    Share::Optimizer => &mut row.optimizer,
                    Share::Activations => &mut row.activations,
                } += bytes;
                row.compiled |= module.compiled && name == &*module.name;
            }
        }
        // A parent is at least as large as its child, and has the shorter name.
        let mut kept: Vec<_> = rows.iter().map(|(&name, row)| (Reverse(row.bytes()), name.len(), name)).collect();
        kept.sort_unstable();
        kept.truncate(MOST_ROWS);
        let path = |name: &str| -> Vec<usize> {
            let ends = name.match_indices('.').map(|(dot, _)| dot).chain([name.len()]);
            ends.filter_map(|end| kept.iter().position(|(.., other)| *other == &name[..end])).collect()
        };
        let mut names: Vec<_> = kept.iter().map(|&(.., name)| name).collect();
        names.sort_by_cached_key(|name| path(name));
        let describe = |name: &str| {
            let (class, count) = modules.tree.row(name).unwrap_or((name.rsplit('.').next()?, 1));
            Some(ModuleUse { name: name.into(), class: class.into(), count, ..rows.get(name)?.clone() })
        };
        Some(names.into_iter().filter_map(describe).collect::<Vec<_>>()).filter(|rows| !rows.is_empty())
    }
}
