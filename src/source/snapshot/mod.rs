//! Reads what `torch.cuda.memory._dump_snapshot` writes, from PyTorch 2.1 on.

mod pickle;
mod stacks;
mod values;

use std::io::Read;

use anyhow::{Context, bail, ensure};
use strum::VariantNames;

pub use self::pickle::{check_size, is_pickle};
use self::{
    stacks::Stacks,
    values::{Value, Values},
};
use crate::model::{
    snapshot::{Action, Block, DevicePool, Entry, Segment, Snapshot, StackIndex},
    units::{Bytes, Time},
};

/// PyTorch numbers devices in one signed byte.
const MOST_DEVICES: u64 = 128;

/// Every key that is read.
#[derive(Clone, Copy, VariantNames)]
#[strum(serialize_all = "snake_case")]
enum Key {
    Segments,
    DeviceTraces,
    Device,
    Address,
    TotalSize,
    SegmentType,
    SegmentPoolId,
    IsExpandable,
    ExpandableSegmentSize,
    Blocks,
    Size,
    RequestedSize,
    State,
    Frames,
    Action,
    Addr,
    DeviceFree,
    TimeUs,
    PoolId,
    Filename,
    Line,
    Name,
}

pub fn read(input: impl Read) -> anyhow::Result<Snapshot> {
    let mut values = Values::with_keys(Key::VARIANTS);
    let root = pickle::read(input, &mut values)?;
    let whole = Dict { values: &values, value: root };
    // `torch.cuda.memory_snapshot()` gives the segments alone.
    let bare = values.list(root).filter(|list| list.first().is_some_and(|&it| whole.child(it).has(Key::Blocks)));
    let Some(segments) = whole.list(Key::Segments).ok().or(bare) else {
        bail!("it is a pickle, but not a PyTorch snapshot; torch.cuda.memory._dump_snapshot() writes those");
    };
    let mut reader =
        Reader { snapshot: Snapshot::default(), stacks: Stacks::default(), unread: values.container_count() };
    reader.read(whole, segments).context("it is not a snapshot as PyTorch writes them, from version 2.1 on")?;
    let (frames, stacks) = reader.stacks.into_tables();
    Ok(Snapshot { frames, stacks, ..reader.snapshot })
}

#[derive(Clone, Copy)]
struct Dict<'a> {
    values: &'a Values,
    value: Value,
}

impl<'a> Dict<'a> {
    fn child(self, value: Value) -> Self {
        Self { value, ..self }
    }

    fn get(self, key: Key) -> Option<Value> {
        self.values.get(self.value, key as usize)
    }

    fn has(self, key: Key) -> bool {
        self.get(key).is_some()
    }

    fn number(self, key: Key) -> Option<u64> {
        self.values.number(self.get(key)?)
    }

    fn text(self, key: Key) -> Option<&'a [u8]> {
        self.values.text(self.get(key)?)
    }

    fn required(self, key: Key) -> anyhow::Result<u64> {
        self.number(key).with_context(|| format!("it has no whole number for `{}`", Key::VARIANTS[key as usize]))
    }

    fn list(self, key: Key) -> anyhow::Result<&'a [Value]> {
        let list = self.get(key).and_then(|value| self.values.list(value));
        list.with_context(|| format!("it has no list for `{}`", Key::VARIANTS[key as usize]))
    }

    /// The default pool's id is `(0, 0)`.
    fn is_private(self, key: Key) -> bool {
        let id = self.get(key).and_then(|value| self.values.list(value)).unwrap_or_default();
        id.iter().take(2).any(|&part| self.values.number(part) != Some(0))
    }
}

struct Reader {
    snapshot: Snapshot,
    stacks: Stacks,
    /// A pickle can name one list many times over, and so be far larger than it looks. In a snapshot each segment,
    /// block and event is a dictionary of its own, so there cannot be more of them than of containers.
    unread: usize,
}

impl Reader {
    fn read(&mut self, whole: Dict, segments: &[Value]) -> anyhow::Result<()> {
        for (index, &segment) in self.counted(segments)?.iter().enumerate() {
            self.segment(whole.child(segment)).with_context(|| format!("segment {index}"))?;
        }
        let traces = if whole.has(Key::DeviceTraces) { whole.list(Key::DeviceTraces)? } else { &[] };
        for (device, &trace) in (0..).zip(traces) {
            let trace = whole.values.list(trace).context("`device_traces` is not a list of lists")?;
            let mut history = Vec::with_capacity(self.counted(trace)?.len());
            for (index, &entry) in trace.iter().enumerate() {
                let entry = self.entry(whole.child(entry));
                history.extend(entry.with_context(|| format!("event {index} of device {device}"))?);
            }
            if !history.is_empty() {
                self.device(device)?.history = history;
            }
        }
        Ok(())
    }

    fn counted<'a>(&mut self, list: &'a [Value]) -> anyhow::Result<&'a [Value]> {
        self.unread = self.unread.checked_sub(list.len()).context("it lists the same things many times over")?;
        Ok(list)
    }

    fn device(&mut self, index: u64) -> anyhow::Result<&mut DevicePool> {
        ensure!(index < MOST_DEVICES, "it names device {index}, and the limit is {MOST_DEVICES} devices");
        Ok(self.snapshot.devices.entry(index as u32).or_default())
    }

    fn segment(&mut self, segment: Dict) -> anyhow::Result<()> {
        let usual_page =
            if segment.text(Key::SegmentType) == Some(b"small") { Segment::SMALL_PAGE } else { Segment::LARGE_PAGE };
        let page = segment.number(Key::ExpandableSegmentSize).filter(|&size| size > 0).map_or(usual_page, Bytes);
        let device = segment.required(Key::Device)?;
        self.device(device)?.segments.push(Segment {
            address: segment.required(Key::Address)?,
            size: Bytes(segment.required(Key::TotalSize)?),
            page: (segment.number(Key::IsExpandable) == Some(1)).then_some(page),
            private: segment.is_private(Key::SegmentPoolId),
        });
        for (index, &block) in self.counted(segment.list(Key::Blocks)?)?.iter().enumerate() {
            let block = self.live_block(segment.child(block)).with_context(|| format!("block {index}"))?;
            self.device(device)?.blocks.extend(block);
        }
        Ok(())
    }

    /// A block that waits for another stream counts as live, as it does in PyTorch's `requested_bytes`.
    fn live_block(&mut self, block: Dict) -> anyhow::Result<Option<Block>> {
        if block.text(Key::State).context("it has no `state`")? == b"inactive" {
            return Ok(None);
        }
        Ok(Some(Block {
            address: block.required(Key::Address)?,
            requested: Bytes(block.required(Key::RequestedSize)?),
            size: Bytes(block.required(Key::Size)?),
            stack: self.stack(block),
        }))
    }

    /// `None` for an event that moves no memory.
    fn entry(&mut self, entry: Dict) -> anyhow::Result<Option<Entry>> {
        let action = match entry.text(Key::Action).context("it has no `action`")? {
            b"alloc" => Action::Alloc,
            b"free_requested" => Action::FreeRequested,
            b"free_completed" => Action::Free,
            b"segment_alloc" => Action::SegmentAlloc,
            b"segment_free" => Action::SegmentFree,
            b"segment_map" => Action::Map,
            b"segment_unmap" => Action::Unmap,
            b"oom" => Action::OutOfMemory,
            _ => return Ok(None),
        };
        Ok(Some(Entry {
            action,
            address: entry.required(if action == Action::OutOfMemory { Key::DeviceFree } else { Key::Addr })?,
            size: Bytes(entry.required(Key::Size)?),
            time: Time(entry.number(Key::TimeUs).unwrap_or(0)),
            stack: if matches!(action, Action::Alloc | Action::OutOfMemory) { self.stack(entry) } else { None },
            private: entry.is_private(Key::PoolId),
        }))
    }

    fn stack(&mut self, owner: Dict) -> StackIndex {
        self.stacks.index_of(owner.values, owner.get(Key::Frames)?)
    }
}
