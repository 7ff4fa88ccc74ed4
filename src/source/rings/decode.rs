//! From a ring's messages to events. The job can write anything there, so a message that makes no sense gives `None`.

use rustc_hash::FxHashMap;

use super::{
    agent,
    heap::Heap,
    inspection::{Assembler, place_of},
    operation, refusals,
    symbols::{Files, Objects},
};
use crate::{
    model::{
        event::{Agent, Driver, Found, HeapSite, ModuleCall, Operation, Purpose, Trace, Via, Within},
        record::{Place, Shape},
        text::gpu_uuid,
        units::{Bytes, Time},
    },
    wire::{self, Inventory, Message, Outcome, Ring, Stage},
};

/// What a message means beyond its events.
pub enum Decoded {
    Nothing,
    Mark { sequence: u64, name: String },
    Leaving,
    Listening,
    InventoryBegin,
    InventoryEnd(Inventory),
    Answer { sequence: u64, outcome: Outcome },
}

pub struct Decoder {
    objects: Objects,
    frames: FxHashMap<u64, Place>,
    is_python: bool,
    inspection: Assembler,
    pub heap: Heap,
}

impl Decoder {
    pub fn new(pid: u32) -> Self {
        Self {
            objects: Objects::new(pid),
            frames: FxHashMap::default(),
            is_python: false,
            inspection: Assembler::default(),
            heap: Heap::new(pid),
        }
    }

    pub fn is_inspecting(&self) -> bool {
        self.inspection.is_under_way()
    }

    pub fn decode(&mut self, message: Message, files: &mut Files, out: &mut Vec<Trace>) -> Option<Decoded> {
        self.heap.note(message);
        match message {
            Message::Object { start, end, bias, path } => self.objects.add(start..end, bias, path),
            Message::Frame { id, line, place } => drop(self.frames.insert(id, Place { line, ..place_of(place)? })),
            Message::Stack { id, frames } => {
                let frames = frames.iter().filter_map(|frame| self.frames.get(frame).cloned()).collect();
                out.push(Trace::Stack { id, frames });
            }
            Message::Python { minor, is_readable } => {
                self.is_python = true;
                out.extend((!is_readable).then_some(Trace::Agent(Agent::UnknownPython { minor })));
            }
            Message::Site { .. } | Message::Mapped { .. } | Message::Unmapped { .. } | Message::Loading { .. } => {}
            Message::HostCost { stage, change, lasted, own, stack, callers } => {
                let (lasted, stack) = (Time(lasted / 1_000), self.stack(stack, callers, files, out));
                out.push(Trace::HostCost { start_up: stage == Stage::StartUp, change, lasted, own, stack });
            }
            Message::Allocate { root, parent, handle, size, pinned, in_host, stack, callers } => {
                let (stack, callers) = (self.stack(stack, callers, files, out), self.objects.callers(callers, files));
                let size = Bytes(size);
                out.push(
                    Trace::Driver(Driver::Allocate { root, parent, handle, size, pinned, stack, callers })
                        .in_host_if(in_host),
                );
            }
            Message::Buffer { via, address, size, ordinal, stack, callers } => {
                let via = match via {
                    wire::Via::Plain => Via::Plain,
                    wire::Via::Pooled => Via::Pooled,
                    wire::Via::Handle => Via::Handle,
                };
                let (stack, callers) = (self.stack(stack, callers, files, out), self.objects.callers(callers, files));
                out.push(Trace::Buffer { via, address, size: Bytes(size), ordinal, stack, callers });
            }
            Message::BlockRefused { size, ordinal, stack, backward, modules, node, callers } => {
                let (size, within) = (Bytes(size), Within { modules, node });
                let operation = operation::of(&self.objects.exports(callers, files));
                out.push(Trace::Refused { size, ordinal, stack, by_pytorch: true, backward, within, operation });
            }
            Message::Agent { line } => {
                let line = String::from_utf8_lossy(line);
                out.push(
                    agent::parse(&line).map(Trace::Agent).or_else(|| agent::parse_older(&line).map(Trace::Found))?,
                );
            }
            Message::Exception { ordinal, stack, text } => {
                let refusal = refusals::parse(&String::from_utf8_lossy(text));
                out.extend(refusal.map(|(by, size)| Trace::PoolOutOfMemory { by, size, ordinal, stack }));
            }
            Message::InventoryBegin {} => {
                out.push(Trace::Found(Found::Begin));
                return Some(Decoded::InventoryBegin);
            }
            Message::InventoryEnd { outcome } => return Some(Decoded::InventoryEnd(outcome)),
            Message::Mark { sequence, name } => {
                return Some(Decoded::Mark { sequence, name: String::from_utf8_lossy(name).into_owned() });
            }
            Message::Leaving {} => return Some(Decoded::Leaving),
            Message::Listening {} => return Some(Decoded::Listening),
            Message::Answer { sequence, outcome } => {
                // An inspection that failed halfway has no end of its own.
                self.inspection = Assembler::default();
                return Some(Decoded::Answer { sequence, outcome });
            }
            _ => match plain(message).or_else(|| driver(message).map(Trace::Driver)) {
                Some(trace) => out.push(trace),
                None => self.inspection.add(message, out)?,
            },
        }
        Some(Decoded::Nothing)
    }

    pub fn read_heap(&mut self, ring: Ring, time: Time, files: &mut Files) -> Option<Trace> {
        let describe = |id, python: &[u64], callers: &[u64]| {
            let frames = match python {
                [] => self.objects.users_frames(callers, files),
                _ => python.iter().filter_map(|frame| self.frames.get(frame).cloned()).collect(),
            };
            HeapSite { id, frames, objects: self.objects.names(callers) }
        };
        self.heap.read(ring, time, describe).map(|change| Trace::Heap(Box::new(change)))
    }

    /// A program with no Python has its native frames for lines.
    fn stack(&mut self, python: u64, addresses: &[u64], files: &mut Files, out: &mut Vec<Trace>) -> u64 {
        if python != 0 || self.is_python { python } else { self.objects.stack(addresses, files, out) }
    }
}

fn plain(message: Message) -> Option<Trace> {
    Some(match message {
        Message::Block { address, size, allocated, ordinal, stack, backward, modules, node } => {
            let (size, allocated, within) = (Bytes(size), Bytes(allocated), Within { modules, node });
            Trace::Take { address, size, allocated, ordinal, stack, backward, within }
        }
        Message::Freed { address, allocated, ordinal } => Trace::Give { address, allocated: Bytes(allocated), ordinal },
        Message::Modules { id, addresses, classes } => {
            let classes = classes.split(|&byte| byte == 0).map(|class| String::from_utf8_lossy(class).into_owned());
            let mut chain: Vec<_> = addresses.iter().copied().zip(classes).collect();
            chain.reverse();
            Trace::Modules { id, chain }
        }
        Message::Called { module, in_eval_mode, no_grad, is_bare, input } => {
            let input = (1..=8).contains(&input.len()).then(|| Shape(input.to_vec()));
            Trace::Called(ModuleCall { module, in_eval_mode, no_grad, is_bare, input })
        }
        Message::Returned {} => Trace::Returned,
        Message::UnknownNodes {} => Trace::Agent(Agent::Trouble {
            part: "reading of autograd's nodes".into(),
            error: "an unknown layout".into(),
        }),
        Message::FoundAllocation { root, parent, handle, size, in_host } => {
            Trace::Found(Found::Allocation { root, parent, handle, size: Bytes(size) }).in_host_if(in_host)
        }
        Message::FoundMapping { address, size, ordinal, .. } => {
            Trace::Found(Found::Mapping { address, size: Bytes(size), ordinal })
        }
        Message::Workspace { address } => Trace::Workspace { address },
        Message::Kept { address, purpose } => {
            let purpose = match purpose {
                wire::Purpose::AlgorithmSearch => Purpose::AlgorithmSearch,
                wire::Purpose::AutocastCopy => Purpose::AutocastCopy,
            };
            Trace::Kept { address, purpose }
        }
        Message::Working {} => Trace::Working,
        Message::Sent { address } => Trace::Sent { address },
        Message::Ordinal { ordinal, uuid } => Trace::Ordinal { ordinal, uuid: gpu_uuid(*uuid.first_chunk()?) },
        Message::Release { address } => Trace::Release { address },
        Message::Map { address, size, handle } => Trace::Map { address, size: Bytes(size), handle },
        Message::Unmap { address, size } => Trace::Unmap { address, size: Bytes(size) },
        Message::Upload { address, size, source, waits, stack } => {
            Trace::Upload { address, size: Bytes(size), source: (source != 0).then_some(source), waits, stack }
        }
        Message::Refused { size, ordinal, stack } => {
            let (size, within, operation) = (Bytes(size), Within::default(), Operation::default());
            Trace::Refused { size, ordinal, stack, by_pytorch: false, backward: false, within, operation }
        }
        Message::Malloc { kept, anonymous } => Trace::Malloc { kept: Bytes(kept), anonymous: Some(Bytes(anonymous)) },
        Message::TriedToFree {} => Trace::TriedToFree,
        Message::Released { .. } => super::release::decode(message)?,
        _ => return None,
    })
}

fn driver(message: Message) -> Option<Driver> {
    Some(match message {
        Message::Enter {} => Driver::Enter,
        Message::Leave {} => Driver::Leave,
        Message::Free { root, handle } => Driver::Free { root, handle },
        Message::DeviceHandle { root, handle, instance } => Driver::DeviceHandle { root, handle, instance },
        Message::GpuUuid { instance, uuid } => Driver::GpuUuid { instance, uuid: str::from_utf8(uuid).ok()?.into() },
        Message::UnknownLayout { request } => Driver::UnknownLayout { request },
        _ => return None,
    })
}
