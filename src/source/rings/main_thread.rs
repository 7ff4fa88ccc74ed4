//! Samples the line of a Python job's main thread from outside, to say where its host memory grew.

use std::io::IoSliceMut;

use nix::{
    sys::uio::{RemoteIoVec, process_vm_readv},
    unistd::Pid,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    cpython::{Frame, Interpreter, Memory, mix},
    model::{event::Trace, record::Place, units::Bytes},
};

/// Reading a stack costs about 0.2 ms, so smaller moves wait until they add up.
const WORTH_A_LOOK: u64 = 256 << 10;

struct Remote(Pid);

impl Memory for Remote {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        let wanted = RemoteIoVec { base: address as usize, len: into.len() };
        (process_vm_readv(self.0, &mut [IoSliceMut::new(into)], &[wanted]).ok()? == wanted.len).then_some(())
    }
}

pub struct MainThread {
    memory: Remote,
    interpreter: Interpreter,
    state: u64,
    resident: Bytes,
    places: FxHashMap<u64, Place>,
    described: FxHashSet<u64>,
}

impl MainThread {
    pub fn new(pid: u32, minor: u64, state: u64, code_type: u64) -> Option<Self> {
        Some(Self {
            memory: Remote(Pid::from_raw(pid as i32)),
            interpreter: Interpreter::new(minor, code_type).filter(|_| state != 0)?,
            state,
            resident: Bytes::ZERO,
            places: FxHashMap::default(),
            described: FxHashSet::default(),
        })
    }

    /// The thread runs on meanwhile, so a look can fail. The growth then waits for the next one.
    pub fn sample(&mut self, resident: Bytes) -> Vec<Trace> {
        if resident.0.abs_diff(self.resident.0) < WORTH_A_LOOK {
            return Vec::new();
        }
        let traces = (0..3).find_map(|_| self.look());
        traces.inspect(|_| self.resident = resident).unwrap_or_default()
    }

    fn look(&mut self) -> Option<Vec<Trace>> {
        let mut frames = Vec::new();
        self.interpreter.walk(&self.memory, self.state, |frame| frames.push(frame))?;
        let id = frames.iter().fold(0, |id, frame| mix(id, frame.id));
        let mut traces = Vec::new();
        if !self.described.contains(&id) {
            traces.push(Trace::Stack {
                id,
                frames: frames.into_iter().map(|frame| self.place(frame)).collect::<Option<_>>()?,
            });
            self.described.insert(id);
        }
        traces.push(Trace::Running { stack: id });
        Some(traces)
    }

    fn place(&mut self, frame: Frame) -> Option<Place> {
        if let Some(place) = self.places.get(&frame.id) {
            return Some(place.clone());
        }
        let source = self.interpreter.source(&self.memory, frame)?;
        let place = Place { file: source.file, line: source.line, function: source.function };
        self.places.insert(frame.id, place.clone());
        Some(place)
    }
}
