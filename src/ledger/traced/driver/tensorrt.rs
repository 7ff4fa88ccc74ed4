//! Groups TensorRT's buffers by the engine or the execution context that each was allocated for.
//!
//! In Python the agent says where each call begins and ends, and numbers the object that it makes. In C++ there are
//! only the stacks: a new call begins when the kind or the line changes, or the stack of the first buffer comes again.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::{
    ledger::traced::{
        account::{Block, Gpus, Name, Owner, SiteId},
        scope::Scope,
        stacks::Sites,
    },
    model::{
        bands::Band,
        event::{CalledFor, Callers, Inspection, Role, TensorRt},
        record::owner,
        units::Bytes,
    },
};

/// The agent's numbers stay below this.
const FIRST_OF_OURS: u64 = 1 << 48;

struct Call {
    kind: CalledFor,
    object: u64,
    /// The line and the stack of its first buffer.
    first: Option<(SiteId, u64)>,
}

#[derive(Default)]
pub struct TensorRtCalls {
    /// The latest call on each thread.
    calls: FxHashMap<u32, Call>,
    objects: u64,
    /// Each engine's object and owner, by the number in its name. The number of an engine that is gone is used again.
    engines: BTreeMap<u32, (u64, Owner)>,
}

impl TensorRtCalls {
    /// The owner and the object of a buffer that is being allocated, if that is known.
    pub fn owner_of_buffer(
        &mut self,
        (thread, site, callers): (u32, SiteId, &Callers),
        gpus: &mut Gpus,
        sites: &Sites,
        scope: &mut Scope,
    ) -> Option<(Owner, u64)> {
        if self.calls.get(&thread).is_none_or(|call| call.object >= FIRST_OF_OURS) {
            let (kind, stack) = callers.called_for.filter(|(kind, _)| *kind != CalledFor::SymmetricMemory)?;
            let goes_on = |(line, first): (SiteId, u64)| kind == CalledFor::Build || line == site && first != stack;
            if !self.calls.get(&thread).is_some_and(|call| call.kind == kind && call.first.is_some_and(goes_on)) {
                self.end_call(thread, gpus, sites, scope);
                self.objects += 1;
                let (object, first) = (FIRST_OF_OURS + self.objects, Some((site, stack)));
                self.calls.insert(thread, Call { kind, object, first });
            }
        }
        let &Call { kind, object, .. } = self.calls.get(&thread)?;
        let owner = match kind {
            CalledFor::Engine => self.engine(object, site, gpus, sites),
            CalledFor::Build => Owner::BUILDER,
            _ => Owner::EXECUTION_CONTEXTS,
        };
        Some((owner, object))
    }

    pub fn apply(&mut self, thread: u32, message: TensorRt, gpus: &mut Gpus, sites: &Sites, scope: &mut Scope) {
        match message {
            TensorRt::Call(kind, object) => {
                self.end_call(thread, gpus, sites, scope);
                self.calls.insert(thread, Call { kind, object, first: None });
            }
            TensorRt::Return => self.end_call(thread, gpus, sites, scope),
            TensorRt::Given(address) => gpus.set_owner(address, &Owner::GIVEN_TO_CONTEXTS, true, scope),
        }
    }

    /// A build can return an engine that is loaded already. That is all that it leaves allocated.
    fn end_call(&mut self, thread: u32, gpus: &mut Gpus, sites: &Sites, scope: &mut Scope) {
        let Some(call) = self.calls.remove(&thread).filter(|call| call.kind == CalledFor::Build) else { return };
        let is_left = |block: &Block| block.object == call.object;
        let Some(site) = blocks(gpus).find(|(_, block)| is_left(block)).map(|(_, block)| block.site) else { return };
        let owner = self.engine(call.object, site, gpus, sites);
        for gpu in gpus.iter_mut() {
            for start in gpu.blocks.starts_of(is_left) {
                gpu.change(scope, |account| account.set_owner(start, &owner, false));
            }
        }
    }

    fn engine(&mut self, object: u64, site: SiteId, gpus: &Gpus, sites: &Sites) -> Owner {
        self.engines.retain(|_, (other, _)| *other == object || blocks(gpus).any(|(_, block)| block.object == *other));
        if let Some((_, known)) = self.engines.values().find(|(other, _)| *other == object) {
            return known.clone();
        }
        let number = (1..u32::MAX).find(|number| !self.engines.contains_key(number)).unwrap_or_default();
        let line = sites.shown_line(site).map(|line| format!(" ({line})")).unwrap_or_default();
        let name = Name::Text(format!("{} {number}{line}", owner::ENGINE).into());
        self.engines.entry(number).or_insert((object, Owner { band: Band::Model, name, estimated: false })).1.clone()
    }
}

fn blocks(gpus: &Gpus) -> impl Iterator<Item = (u64, &Block)> {
    gpus.iter().flat_map(|gpu| gpu.blocks.iter())
}

/// An inspection has the number of an engine or an execution context in place of an address. This replaces each
/// number with that object's buffers.
pub fn find_buffers(inspection: &mut Inspection, gpus: &Gpus) {
    let mut by_object = FxHashMap::<_, Vec<_>>::default();
    for (start, block) in blocks(gpus).filter(|(_, block)| block.object != 0) {
        by_object.entry(block.object).or_default().push((start, block.size));
    }
    for storages in inspection.holdings.iter_mut().flat_map(|holding| &mut holding.storages) {
        if matches!(storages.role, Some(Role::Engine | Role::ExecutionContext)) {
            let buffers = |(object, _): (u64, Bytes)| by_object.remove(&object).unwrap_or_default();
            storages.ranges = storages.ranges.drain(..).flat_map(buffers).collect();
        }
    }
}
