//! Requests that a pool or an engine refuses by itself, perhaps without asking the driver.

use super::{Scope, Traced, owners::PoolKind};
use crate::model::{
    event::{Refuser, StackId},
    record::{Failure, Memory, MomentKind},
    units::{Bytes, Time},
};

/// An exception is thrown again by each layer that it passes through.
const ONE_EXCEPTION: Time = Time::millis(100);

impl Traced {
    pub(super) fn refused_above(
        &mut self,
        by: Refuser,
        size: Bytes,
        ordinal: u32,
        stack: StackId,
        scope: &mut Scope,
    ) -> Option<MomentKind> {
        let (mut device, now) = (self.device_at(ordinal, scope.machine), scope.time);
        let name = match by {
            Refuser::Pool(allocator) => {
                // A framework has the same words for the host's memory, and need not have made its device current.
                let pool = PoolKind::Of(allocator);
                let has_pool = self.gpus.values().filter(|gpu| gpu.pools.size(pool, &gpu.blocks, false) > Bytes::ZERO);
                let fullest = has_pool.max_by_key(|gpu| (gpu.index == device, gpu.in_use_without_blocks(pool)));
                device = fullest.map(|gpu| gpu.index).or(self.gpus.contains_key(&device).then_some(device))?;
                allocator.name()
            }
            Refuser::KvCache(engine) | Refuser::Share(engine) => engine.row().name,
        };
        if self.refused_above.is_some_and(|(time, asked)| asked == size && now - time < ONE_EXCEPTION) {
            return None;
        }
        // If the driver refused it first, a later buffer is no answer to that.
        (self.refused_above, self.refusal) = (Some((now, size)), None);
        Some(MomentKind::Failure(Failure {
            memory: Memory::Gpu(device),
            asked: size,
            by: name.into(),
            refuser: Some(by),
            place: self.sites.shown_line(self.sites.of(stack)),
            ..Failure::default()
        }))
    }
}
