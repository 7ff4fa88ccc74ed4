//! From a ring's records to events. The job can write anything there, so a record that makes no sense is skipped.

use rustc_hash::FxHashMap;

use super::{
    agent,
    main_thread::MainThread,
    symbols::{Files, Objects},
};
use crate::{
    model::{
        event::{Agent, Driver, Trace, Via},
        record::Place,
        text::gpu_uuid,
        units::Bytes,
    },
    wire::{self, Kind, RawMessage, Stage},
};

/// What a record means beyond its events.
pub enum Decoded {
    Nothing,
    Mark { sequence: u64, name: String },
    Leaving,
}

pub struct Decoder {
    pid: u32,
    objects: Objects,
    frames: FxHashMap<u64, Place>,
    is_python: bool,
    pub main_thread: Option<MainThread>,
}

impl Decoder {
    pub fn new(pid: u32) -> Self {
        Self { pid, objects: Objects::new(pid), frames: FxHashMap::default(), is_python: false, main_thread: None }
    }

    pub fn decode(&mut self, record: &RawMessage, files: &mut Files, out: &mut Vec<Trace>) -> Option<Decoded> {
        let text = || String::from_utf8_lossy(record.text).into_owned();
        match (record.kind, record.numbers) {
            (Kind::Object, &[start, end, bias]) => self.objects.add(start..end, bias, record.text),
            (Kind::Frame, &[id, line]) => {
                let (file, function) =
                    text().split_once('\0').map(|(file, function)| (file.into(), function.into()))?;
                self.frames.insert(id, Place { file, line: line as u32, function });
            }
            (Kind::Stack, [id, frames @ ..]) => {
                let frames = frames.iter().filter_map(|frame| self.frames.get(frame).cloned()).collect();
                out.push(Trace::Stack { id: *id, frames });
            }
            (Kind::Python, &[minor, thread, code_type]) => {
                self.is_python = true;
                self.main_thread = MainThread::new(self.pid, minor, thread, code_type);
                if self.main_thread.is_none() {
                    out.push(Trace::Agent(Agent::UnknownPython { minor: minor as u32 }));
                }
            }
            (Kind::Allocate, &[root, parent, handle, size, pinned, stack, ref addresses @ ..]) => {
                let (stack, callers) =
                    (self.stack(stack, addresses, files, out), self.objects.callers(addresses, files));
                let [root, parent, handle] = [root, parent, handle].map(|handle| handle as u32);
                let (size, pinned) = (Bytes(size), pinned != 0);
                out.push(Trace::Driver(Driver::Allocate { root, parent, handle, size, pinned, stack, callers }));
            }
            (Kind::Buffer, &[via, address, size, ordinal, stack, ref addresses @ ..]) => {
                let via = match wire::Via::from_number(via)? {
                    wire::Via::Plain => Via::Plain,
                    wire::Via::Pooled => Via::Pooled,
                    wire::Via::Handle => Via::Handle,
                };
                let (stack, callers) =
                    (self.stack(stack, addresses, files, out), self.objects.callers(addresses, files));
                out.push(Trace::Buffer { via, address, size: Bytes(size), ordinal: ordinal as u32, stack, callers });
            }
            (Kind::Agent, []) => out.push(Trace::Agent(agent::parse(&text())?)),
            (Kind::Mark, &[sequence]) => return Some(Decoded::Mark { sequence, name: text() }),
            (Kind::Leaving, []) => return Some(Decoded::Leaving),
            _ => out.push(plain(record).or_else(|| driver(record).map(Trace::Driver))?),
        }
        Some(Decoded::Nothing)
    }

    /// A program with no Python has its native frames for lines.
    fn stack(&mut self, python: u64, addresses: &[u64], files: &mut Files, out: &mut Vec<Trace>) -> u64 {
        if python != 0 || self.is_python { python } else { self.objects.stack(addresses, files, out) }
    }
}

fn plain(record: &RawMessage) -> Option<Trace> {
    Some(match (record.kind, record.numbers) {
        (Kind::Block, &[address, size, allocated, ordinal, stack, backward]) => {
            let (allocated, ordinal) = (Bytes(allocated), ordinal as u32);
            if size as i64 > 0 {
                Trace::Take { address, size: Bytes(size), allocated, ordinal, stack, backward: backward != 0 }
            } else {
                Trace::Give { address, allocated, ordinal }
            }
        }
        (Kind::Workspace, &[address]) => Trace::Workspace { address },
        (Kind::Ordinal, &[ordinal]) => {
            Trace::Ordinal { ordinal: ordinal as u32, uuid: gpu_uuid(*record.text.first_chunk()?) }
        }
        (Kind::Release, &[address]) => Trace::Release { address },
        (Kind::Map, &[address, size, handle]) => Trace::Map { address, size: Bytes(size), handle },
        (Kind::Unmap, &[address, size]) => Trace::Unmap { address, size: Bytes(size) },
        (Kind::Upload, &[address, size, ref source @ ..]) => {
            Trace::Upload { address, size: Bytes(size), source: source.first().copied() }
        }
        (Kind::Refused, &[size, ordinal, stack, by_pytorch]) => {
            Trace::Refused { size: Bytes(size), ordinal: ordinal as u32, stack, by_pytorch: by_pytorch != 0 }
        }
        (Kind::HostCost, &[stage, change]) => {
            Trace::HostCost { start_up: Stage::from_number(stage)? == Stage::StartUp, change: change as i64 }
        }
        (Kind::Malloc, &[kept]) => Trace::Malloc { kept: Bytes(kept) },
        _ => return None,
    })
}

fn driver(record: &RawMessage) -> Option<Driver> {
    let number = |index: usize| record.numbers.get(index).map(|&number| number as u32);
    Some(match record.kind {
        Kind::Enter => Driver::Enter,
        Kind::Leave => Driver::Leave,
        Kind::Free => Driver::Free { root: number(0)?, handle: number(1)? },
        Kind::DeviceHandle => Driver::DeviceHandle { root: number(0)?, handle: number(1)?, instance: number(2)? },
        Kind::GpuUuid => Driver::GpuUuid { instance: number(0)?, uuid: str::from_utf8(record.text).ok()?.into() },
        Kind::UnknownLayout => Driver::UnknownLayout { request: *record.numbers.first()? },
        _ => return None,
    })
}
