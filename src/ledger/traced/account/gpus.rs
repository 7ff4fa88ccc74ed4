//! The GPUs that one traced process uses, and the mapping from CUDA's numbers for them to NVML's.

use std::collections::BTreeMap;

use super::{gpu::Gpu, owners::Owner};
use crate::{
    ledger::{machine::Machine, traced::scope::Scope},
    model::measured::SpanId,
};

#[derive(Default)]
pub struct Gpus {
    by_index: BTreeMap<u32, Gpu>,
    /// Each device's UUID, by CUDA's ordinal.
    uuids: BTreeMap<u32, String>,
    /// An attach is still finding out what the process has. No sample is taken meanwhile, since it would count a pool's
    /// free bytes as in use, and so make a false peak.
    is_attaching: bool,
    /// The spans that are being measured, each with whether events have been dropped during it.
    spans: BTreeMap<SpanId, bool>,
}

impl Gpus {
    pub fn get(&self, device: u32) -> Option<&Gpu> {
        self.by_index.get(&device)
    }

    pub fn get_mut(&mut self, device: u32) -> Option<&mut Gpu> {
        self.by_index.get_mut(&device)
    }

    pub fn get_or_add(&mut self, device: u32) -> &mut Gpu {
        self.by_index.entry(device).or_insert_with(|| {
            let mut gpu = Gpu::new(device, self.is_attaching);
            self.spans.keys().for_each(|&id| gpu.begin_span(id));
            gpu
        })
    }

    /// The GPU that CUDA calls by this number, if the process has used it.
    pub fn at_ordinal(&mut self, ordinal: u32, machine: &Machine) -> Option<&mut Gpu> {
        self.get_mut(self.device_at(ordinal, machine))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Gpu> {
        self.by_index.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Gpu> {
        self.by_index.values_mut()
    }

    /// The GPU that has a live block at this address, and the start of that block.
    pub fn block_holding(&mut self, address: u64) -> Option<(&mut Gpu, u64)> {
        self.iter_mut().find_map(|gpu| gpu.blocks.holding(address).map(|start| (gpu, start)))
    }

    /// As `Change::set_owner`, for the block that holds this address on any GPU.
    pub fn set_owner(&mut self, address: u64, owner: &Owner, all_along: bool, scope: &mut Scope) {
        if let Some((gpu, start)) = self.block_holding(address) {
            gpu.change(scope, |account| account.set_owner(start, owner, all_along));
        }
    }

    /// The same for a buffer from before an attach, which is no block.
    pub fn set_preexisting_owner(&mut self, address: u64, owner: &Owner, scope: &mut Scope) {
        let is_new = |gpu: &&mut Gpu| gpu.preexisting.large_buffer_at(address).is_some_and(|(_, now)| now != *owner);
        if let Some(gpu) = self.iter_mut().find(is_new) {
            gpu.change(scope, |account| account.set_preexisting_owner(address, owner));
        }
    }

    pub fn name_ordinal(&mut self, ordinal: u32, uuid: String) {
        self.uuids.insert(ordinal, uuid);
    }

    /// Turns CUDA's number for a device into NVML's.
    pub fn device_at(&self, ordinal: u32, machine: &Machine) -> u32 {
        let by_uuid = self.uuids.get(&ordinal).and_then(|uuid| machine.index_of(uuid));
        by_uuid.or_else(|| self.only_device(machine)).unwrap_or(ordinal)
    }

    /// The other way round: CUDA's numbers, by NVML's.
    pub fn ordinals(&self, machine: &Machine) -> impl Iterator<Item = (u32, u32)> {
        self.uuids.iter().filter_map(|(&ordinal, uuid)| Some((machine.index_of(uuid)?, ordinal)))
    }

    /// If the process can use only one device, everything must be on that one.
    pub fn only_device(&self, machine: &Machine) -> Option<u32> {
        let visible = (self.uuids.len() == 1).then(|| machine.index_of(self.uuids.values().next()?)).flatten();
        let alone = machine.0.len() == 1 || machine.0.is_empty() && self.uuids.len() <= 1;
        visible.or_else(|| alone.then(|| machine.0.keys().next().copied().unwrap_or(0)))
    }

    pub fn is_attaching(&self) -> bool {
        self.is_attaching
    }

    /// Holds back all samples until `start_sampling`. No hook is in yet, so a GPU that NVML has named is still empty.
    pub fn begin_attach(&mut self) {
        self.by_index.clear();
        self.is_attaching = true;
    }

    pub fn start_sampling(&mut self, scope: &mut Scope) {
        self.is_attaching = false;
        self.iter_mut().for_each(|gpu| gpu.start_sampling(scope));
    }

    pub fn begin_span(&mut self, id: SpanId) {
        self.spans.insert(id, false);
        self.iter_mut().for_each(|gpu| gpu.begin_span(id));
    }

    pub fn end_span(&mut self, id: SpanId) {
        self.spans.remove(&id);
        self.iter_mut().for_each(|gpu| gpu.end_span(id));
    }

    pub fn note_dropped_events(&mut self) {
        self.spans.values_mut().for_each(|has_dropped| *has_dropped = true);
    }

    /// Whether events were dropped during a span, or `None` if no such span is open.
    pub fn has_dropped_in(&self, id: SpanId) -> Option<bool> {
        self.spans.get(&id).copied()
    }
}
