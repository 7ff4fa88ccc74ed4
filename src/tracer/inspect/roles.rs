//! Which storages are parameters, buffers, gradients, optimizer state or a KV cache.

use super::{
    classes::{Class, Classes},
    heap::Heap,
    limits::{Limits, Map},
    objects::{Flag, Object, Python, members},
    tensors::Tensors,
    torch::Torch,
};
use crate::wire::{Stop, StorageRole};

const KV_CACHE_NAMES: [&str; 7] = ["kv_cache", "k_cache", "v_cache", "key_cache", "value_cache", "cache_k", "cache_v"];
/// Of containers, and of tensors that wrap others.
const DEEPEST: u32 = 4;

pub struct Roles<'a, 'b> {
    pub python: Python,
    pub heap: &'a Heap,
    pub torch: &'a Torch<'a>,
    pub classes: &'a mut Classes<'b>,
    pub tensors: &'a mut Tensors,
    pub limits: &'a Limits,
}

impl Roles<'_, '_> {
    /// Returns the module that each submodule belongs to.
    pub fn assign(&mut self, objects: &[(Object, Class)]) -> Result<Map<Object, Object>, Stop> {
        let (python, mut parents) = (self.python, Map::default());
        for &(object, class) in objects {
            if class == Class::Parameter {
                self.give(object, StorageRole::Parameter, 0)?;
            }
            let attributes = (class.is_module() || class == Class::Optimizer).then(|| python.attributes(object));
            for (name, value) in attributes.into_iter().flatten() {
                self.limits.step()?;
                let is_kv_cache = |name: Object| python.ascii(name).is_some_and(|name| KV_CACHE_NAMES.contains(&name));
                match (class, python.ascii(name).unwrap_or_default()) {
                    (Class::Optimizer, "state") => self.give(value, StorageRole::OptimizerState, 0)?,
                    (Class::Optimizer, "param_groups") => {
                        let mut lists = value.elements().filter_map(|group| python.item(group, "params"));
                        lists.try_for_each(|list| self.give(list, StorageRole::Parameter, 0))?;
                    }
                    (Class::Optimizer, _) => {}
                    (_, "_parameters" | "_flat_param") => self.give(value, StorageRole::Parameter, 0)?,
                    (_, "_buffers") => python.items(value).try_for_each(|(name, buffer)| {
                        self.give(buffer, if is_kv_cache(name) { StorageRole::KvCache } else { StorageRole::Buffer }, 0)
                    })?,
                    (_, "_modules") => parents.extend(python.items(value).map(|(_, child)| (child, object))),
                    _ if is_kv_cache(name) => self.give(value, StorageRole::KvCache, 0)?,
                    _ => {}
                }
            }
        }
        Ok(parents)
    }

    /// To a tensor, or to those in a container.
    fn give(&mut self, object: Object, role: StorageRole, depth: u32) -> Result<(), Stop> {
        self.limits.step()?;
        let python = self.python;
        match self.classes.of(object) {
            _ if depth > DEEPEST => Ok(()),
            class if class.is_tensor() => {
                self.torch.tensor_in(object.address()).map_or(Ok(()), |tensor| self.give_to_tensor(tensor, role, depth))
            }
            _ if object.is(Flag::Dict) => {
                python.items(object).try_for_each(|(_, value)| self.give(value, role, depth + 1))
            }
            _ => object.elements().try_for_each(|element| self.give(element, role, depth + 1)),
        }
    }

    pub fn give_to_tensor(&mut self, tensor: u64, role: StorageRole, depth: u32) -> Result<(), Stop> {
        if let Some(grad) = self.torch.grad_of(tensor).filter(|_| role == StorageRole::Parameter) {
            self.give_to_tensor(grad, StorageRole::Gradient, depth)?;
        }
        let storage = self.torch.storage_of(tensor);
        if let Some(&index) = storage.and_then(|storage| self.tensors.storage_index.get(&storage)) {
            let storage = &mut self.tensors.storages[index];
            storage.role = storage.role.max(role);
        } else if storage.and_then(|storage| self.torch.storage(storage)).is_none()
            && let Some(wrapper) = self.tensors.vertices.get(&tensor).and_then(|&vertex| self.heap.object(vertex))
        {
            // A tensor with no memory of its own, as a DTensor or a quantized weight is, has others as attributes.
            let attributes = self.python.attributes(wrapper).map(|(_, value)| value);
            for inner in attributes.chain(members(wrapper).map(|member| member.value)) {
                if self.classes.of(inner).is_tensor() {
                    self.give(inner, role, depth + 1)?;
                }
            }
        }
        Ok(())
    }
}
