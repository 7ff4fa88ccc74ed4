//! What the agent tells an inspection: the frameworks' types, and PyTorch's layout.
//!
//! It is text, a line for each thing. Objects are given by address, and the agent keeps them alive meanwhile.

use super::{classes::Class, limits::Map};
use crate::wire::StorageRole;

#[derive(Default)]
pub struct Settings<'a> {
    /// Base classes, the most specific first.
    pub types: Vec<(u64, Class)>,
    /// Offsets and other facts that `agent/layout.py` has learned from samples, by the `key` of each one's name.
    pub layout: Map<u64, u64>,
    /// For each class of autograd node: the offsets of its saved tensors. An odd one, less 1, is of a vector of them.
    pub saved: Map<&'a str, Vec<u64>>,
    /// Tensors that a scripted module keeps in C++: the module, the tensor's `TensorImpl`, and its role.
    pub scripted: Vec<(u64, u64, StorageRole)>,
    pub opaque: Vec<Opaque>,
    /// Types whose instances the agent would want to look at before the next inspection.
    pub wanted: Vec<u64>,
    /// The result is to be sent even if it is in doubt.
    pub is_last_try: bool,
}

/// An engine or an execution context of TensorRT's.
pub struct Opaque {
    pub role: StorageRole,
    pub weak_reference: u64,
    pub number: u64,
    /// The address of the object that it keeps alive, or 0.
    pub keeps: u64,
}

/// A hash that the compiler works out for a literal, since a look-up by name would take longer than the read it is for.
#[inline(always)]
#[allow(clippy::inline_always, reason = "it is a constant only once it is inlined")]
pub fn key(name: &str) -> u64 {
    name.bytes().fold(0, |hash, byte| hash.wrapping_mul(1_000_003).wrapping_add(byte.into()))
}

impl<'a> Settings<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let mut settings = Self::default();
        text.lines().try_for_each(|line| settings.add(line)).map(|()| settings)
    }

    fn add(&mut self, line: &'a str) -> Option<()> {
        let mut parts = line.splitn(3, ' ');
        let (topic, name, rest) = (parts.next()?, parts.next()?, parts.next().unwrap_or_default());
        let numbers: Vec<u64> = rest.split_whitespace().map(|word| word.parse().ok()).collect::<Option<_>>()?;
        match (topic, name, &numbers[..]) {
            ("type", _, &[kind]) => self.types.push((kind, Class::named(name)?)),
            ("last", "try", []) => self.is_last_try = true,
            ("wanted", _, &[kind]) => self.wanted.push(kind),
            ("layout", _, &[value]) => drop(self.layout.insert(key(name), value)),
            ("saved", ..) => drop(self.saved.insert(name, numbers)),
            ("scripted", "parameter", &[module, tensor]) => {
                self.scripted.push((module, tensor, StorageRole::Parameter));
            }
            ("scripted", "buffer", &[module, tensor]) => self.scripted.push((module, tensor, StorageRole::Buffer)),
            ("opaque", _, &[weak_reference, number, keeps]) => {
                let role = if name == "engine" { StorageRole::Engine } else { StorageRole::ExecutionContext };
                self.opaque.push(Opaque { role, weak_reference, number, keeps });
            }
            _ => return None,
        }
        Some(())
    }
}
