//! What the driver's entry points and PyTorch's reports say: the blocks inside the physical allocations.

use rustc_hash::FxHashMap;

use super::{
    Scope, Traced,
    blocks::{Block, Uploads},
    charges::{self, User},
    gpu::Gpu,
    owners::{Owner, PoolKind},
    pools::Segment,
    sites::SiteId,
};
use crate::model::{
    bands::Band,
    event::{Callers, StackId, Via},
    units::Bytes,
};

/// A buffer that has been asked for. One made by handle waits here until it is mapped.
#[derive(Clone)]
pub struct BufferRequest {
    device: u32,
    user: User,
    site: SiteId,
}

/// What is kept of PyTorch's pool after its reports were dropped.
#[derive(Default)]
pub struct BlocksBeforeDrops {
    /// The blocks that were live then, in case the agent finds them still there.
    pub blocks: FxHashMap<u64, Block>,
}

impl Traced {
    pub(super) fn request(&mut self, ordinal: u32, stack: StackId, callers: &Callers, scope: &Scope) -> BufferRequest {
        BufferRequest {
            device: self.device_at(ordinal, scope.machine),
            user: charges::user(callers),
            site: self.sites.of(stack),
        }
    }

    pub(super) fn buffer(&mut self, via: Via, address: u64, size: Bytes, request: BufferRequest, scope: &mut Scope) {
        // JAX asks for less and less until it is granted.
        let granted = if request.user == User::Framework(PoolKind::Jax) { Bytes(u64::MAX) } else { size };
        self.granted(granted, false, scope);
        if via == Via::Handle {
            self.unmapped.insert(address, request);
        } else {
            self.place(via, address, size, request, scope);
        }
    }

    pub(super) fn map(&mut self, address: u64, size: Bytes, handle: u64, scope: &mut Scope) {
        if let Some(request) = self.unmapped.get(&handle).cloned() {
            self.place(Via::Handle, address, size, request, scope);
        }
    }

    fn place(
        &mut self,
        via: Via,
        address: u64,
        size: Bytes,
        BufferRequest { device, user, site }: BufferRequest,
        scope: &mut Scope,
    ) {
        let pool = if via == Via::Pooled { PoolKind::Async } else { PoolKind::Direct };
        let block = |owner| Block::new(size, pool, owner, site, scope.time);
        let block = match user {
            User::Framework(_) if via == Via::Pooled => block(self.sites.owner(site)),
            User::Library(name) if via == Via::Pooled => block(Owner { band: Band::Libraries, name, estimated: false }),
            // Its physical allocation is charged to it already.
            User::Library(_) => return,
            User::Program(name) => {
                let owner = Owner::of_buffer(name.as_ref(), false);
                Block { uploads: Some(Box::new(Uploads::by(name))), ..block(owner) }
            }
            User::Framework(pool) => {
                let gpu = self.gpu(device);
                gpu.pools.add_segment(address, Segment { size, pool, mapped: via == Via::Handle });
                gpu.observe(scope);
                if pool == PoolKind::PyTorch && !self.blocks_reported {
                    self.first_segment.get_or_insert(scope.time);
                }
                return;
            }
        };
        let gpu = self.gpu(device);
        gpu.blocks.insert(address, block);
        gpu.observe(scope);
    }

    /// Removes every buffer and segment that starts in the range.
    pub(super) fn release(&mut self, address: u64, size: Bytes, scope: &mut Scope) {
        for gpu in self.gpus.values_mut() {
            let inside = gpu.blocks.overlapping(address, size).filter(|(_, block, _)| block.pool != PoolKind::PyTorch);
            let starts: Vec<u64> = inside.map(|(start, ..)| start).collect();
            if !starts.is_empty() || gpu.pools.covers(address) {
                gpu.before_change();
                for start in starts {
                    gpu.blocks.remove(start);
                }
                gpu.pools.remove_segments(address, size);
                gpu.observe(scope);
            }
        }
    }

    pub(super) fn upload(&mut self, address: u64, size: Bytes, source: Option<u64>, scope: &mut Scope) {
        let on_device =
            |source| self.gpus.values().any(|gpu| gpu.blocks.holding(source).is_some() || gpu.pools.covers(source));
        if source.is_some_and(on_device) {
            return;
        }
        let Some((gpu, start)) = self.block_holding(address) else { return };
        let Some(Block { uploads: Some(uploads), size: whole, owner, .. }) = gpu.blocks.get_mut(start) else { return };
        let weights = uploads.add(address, size, *whole);
        if owner.estimated && weights != (owner.band == Band::Model) {
            let owner = Owner::of_buffer(uploads.user.as_ref(), weights);
            gpu.set_owner(start, &owner, true);
            gpu.observe(scope);
        }
    }

    pub(super) fn take(&mut self, address: u64, block: Block, allocated: Bytes, ordinal: u32, scope: &mut Scope) {
        self.blocks_reported = true;
        self.granted(block.size, true, scope);
        let (device, lost) = (self.device_at(ordinal, scope.machine), self.lost.is_some());
        let gpu = self.gpu(device);
        gpu.blocks.insert(address, block);
        count_unseen(gpu, allocated, lost);
        gpu.observe(scope);
    }

    pub(super) fn give(&mut self, address: u64, allocated: Bytes, ordinal: u32, scope: &mut Scope) {
        let (device, lost) = (self.device_at(ordinal, scope.machine), self.lost.is_some());
        self.lost.iter_mut().for_each(|lost| drop(lost.blocks.remove(&address)));
        // A forked child frees blocks that it never had.
        let Some(gpu) = self.gpus.get_mut(&device) else { return };
        gpu.before_change();
        gpu.blocks.remove(address);
        count_unseen(gpu, allocated, lost);
        gpu.observe(scope);
    }

    pub(super) fn lend_to_cublas(&mut self, address: u64, scope: &mut Scope) {
        let Some((gpu, start)) = self.block_holding(address) else { return };
        // A program's own buffer may be its scratch space as well, and only PyTorch has a call that frees these.
        if gpu.blocks.get(start).is_some_and(|block| block.uploads.is_none() && block.owner.band != Band::Libraries) {
            gpu.set_owner(start, &Owner::CUBLAS_WORKSPACE, true);
            gpu.observe(scope);
        }
    }

    /// Any block may have been freed unseen, so none is believed until the agent has listed them.
    pub(super) fn lose_track(&mut self, scope: &mut Scope) {
        let lost = self.lost.get_or_insert_default();
        for gpu in self.gpus.values_mut() {
            gpu.before_change();
            let held = gpu.blocks.in_pool(PoolKind::PyTorch);
            for start in gpu.blocks.starts_of(|block| block.pool == PoolKind::PyTorch) {
                lost.blocks.extend(gpu.blocks.remove(start).map(|block| (start, block)));
            }
            gpu.pools.account(PoolKind::PyTorch).unseen += held;
            gpu.observe(scope);
        }
    }

    pub(super) fn block_holding(&mut self, address: u64) -> Option<(&mut Gpu, u64)> {
        self.gpus.values_mut().find_map(|gpu| gpu.blocks.holding(address).map(|start| (gpu, start)))
    }
}

/// PyTorch's own total says how much is in blocks that we missed.
fn count_unseen(gpu: &mut Gpu, allocated: Bytes, lost: bool) {
    let seen = gpu.blocks.in_pool(PoolKind::PyTorch);
    gpu.pools.account(PoolKind::PyTorch).unseen = if lost { allocated - seen } else { Bytes::ZERO };
}
