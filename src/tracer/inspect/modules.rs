//! The tree of modules, and the module that each weight, gradient and piece of optimizer state belongs to.

use std::iter;

use super::{
    classes::Class,
    limits::{Limits, Map},
    objects::{Object, Python},
    report::send,
    tensors::HeldStorage,
};
use crate::wire::{Message, Stop};

const DEEPEST: usize = 64;
const STORAGES_IN_A_MESSAGE: usize = 200;

#[derive(Default)]
pub struct Modules {
    /// The first module that has each submodule.
    pub parents: Map<Object, Object>,
    names: Map<Object, Object>,
    /// By tensor. A weight that is tied to another module's stays with the first.
    owners: Map<u64, Object>,
    /// By the index of a storage.
    holders: Map<usize, Option<Object>>,
    trained: Map<Object, u64>,
}

impl Modules {
    pub fn adopt(&mut self, parent: Object, name: Object, child: Object) {
        self.parents.entry(child).or_insert(parent);
        self.names.entry(child).or_insert(name);
    }

    /// Returns the tensor's module, and whether it has only now got one.
    pub fn own(&mut self, tensor: u64, module: Option<Object>) -> (Option<Object>, bool) {
        let known = self.owner_of(tensor);
        self.owners.extend(module.filter(|_| known.is_none()).map(|module| (tensor, module)));
        (known.or(module), known.is_none())
    }

    pub fn owner_of(&self, tensor: u64) -> Option<Object> {
        self.owners.get(&tensor).copied()
    }

    pub fn train(&mut self, module: Object, bytes: u64) {
        *self.trained.entry(module).or_default() += bytes;
    }

    /// A storage that several modules have views of belongs to the nearest module that has them all.
    pub fn hold(&mut self, storage: usize, module: Object) {
        let holder = match self.holders.get(&storage) {
            Some(&Some(other)) => self.outwards(other).find(|&outer| self.outwards(module).any(|it| it == outer)),
            Some(None) => None,
            None => Some(module),
        };
        self.holders.insert(storage, holder);
    }

    fn outwards(&self, module: Object) -> impl Iterator<Item = Object> {
        iter::successors(Some(module), |module| self.parents.get(module).copied()).take(DEEPEST)
    }

    pub fn send(
        &self,
        python: Python,
        objects: &[(Object, Class)],
        storages: &[HeldStorage],
        limits: &Limits,
    ) -> Result<(), Stop> {
        let mut held = Map::<Object, Vec<u64>>::default();
        for (&index, &module) in &self.holders {
            module.inspect(|&module| held.entry(module).or_default().push(storages[index].address));
        }
        for &(module, _) in objects.iter().filter(|(_, class)| class.is_module()) {
            limits.step()?;
            let name = self.names.get(&module).and_then(|&name| python.text(name)).unwrap_or_default();
            let names = format!("{name:.100}\0{:.100}", module.kind().name());
            let (address, parent) = (module.address(), self.parents.get(&module).map_or(0, |parent| parent.address()));
            let (trained, own) =
                (self.trained.get(&module).map_or(0, |&it| it), held.remove(&module).unwrap_or_default());
            for storages in own.chunks(STORAGES_IN_A_MESSAGE).chain(own.is_empty().then_some(&[][..])) {
                send(Message::Module { address, parent, trained, storages, names: names.as_bytes() }, limits)?;
            }
        }
        let has_optimizer = objects.iter().any(|(_, class)| *class == Class::Optimizer);
        if has_optimizer { send(Message::Optimizer {}, limits) } else { Ok(()) }
    }
}
