//! Reads the log of `trtexec` or any TensorRT program, versions 8 to 10, for what its engines cost.

mod explain;
mod message;
mod scan;

use std::io::{self, Read};

use serde::Serialize;

pub use self::explain::{Explanation, Overhead};
use self::message::Message;
use crate::model::units::Bytes;

/// Later engines are only counted, so that memory stays bounded.
const MOST_ENGINES: usize = 10_000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Log {
    pub engines: Vec<Engine>,
    /// Engines past the limit.
    pub left_out: u64,
    /// Messages whose figure could not be read.
    pub unreadable: u64,
    /// The input ends on a figure's last digit, so digits may be missing.
    pub ends_in_figure: bool,
    /// The GPU that `trtexec` says it used.
    pub device: Option<String>,
    /// The file that `trtexec` saved or loaded.
    pub engine_file: Option<String>,
}

/// `None` is a figure that the log does not give.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[expect(clippy::struct_field_names, reason = "these are the JSON keys")]
pub struct Engine {
    /// The serialized engine, rounded down to whole MiB.
    pub engine: Option<Bytes>,
    pub weights: Option<Bytes>,
    /// Kept by each execution context.
    pub persistent: Option<Bytes>,
    /// Each execution context's working block.
    pub activation: Option<Bytes>,
    /// Inside the activation block.
    pub scratch: Option<Bytes>,
    /// The builder's own allocators, not the process.
    pub builder_peak: Option<Bytes>,
    /// What loading it took on the GPU, in whole MiB: the best figure for weights where there is no total.
    #[serde(skip)]
    pub deserialized: Option<Bytes>,
    /// What creating an execution context took on the GPU, in whole MiB. At level INFO it may be the only figure for one.
    #[serde(skip)]
    pub context_created: Option<Bytes>,
    #[serde(skip)]
    pub uses: Uses,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Uses {
    pub cublas: bool,
    pub cudnn: bool,
}

/// `None`: this is not a TensorRT log.
pub fn read(input: impl Read) -> io::Result<Option<Log>> {
    let mut reader = Reader::default();
    scan::scan(input, |message| reader.take(message))?;
    reader.next_engine();
    Ok(reader.is_tensorrt.then_some(reader.log))
}

/// Where an activation figure came from; a better source is never overwritten by a worse one.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
enum Source {
    #[default]
    Rounded,
    Builder,
    Allocated,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Building,
    /// The next `[MemUsageStats]` line ends the build, unless more totals come first.
    Generated,
    Built,
    Loaded,
}

#[derive(Default)]
struct Reader {
    log: Log,
    is_tensorrt: bool,
    engine: Engine,
    stage: Stage,
    activation_from: Source,
}

impl Reader {
    fn take(&mut self, message: Message) {
        use Message as M;
        // Other programs print lines like these too.
        self.is_tensorrt |= !matches!(message, M::Device(_) | M::EngineFile(_) | M::Unreadable | M::BuildEnd);
        if matches!(message, M::Weights(_) | M::Persistent(_) | M::Scratch(_) | M::Activation(Source::Builder, _)) {
            if matches!(self.stage, Stage::Built | Stage::Loaded) {
                self.next_engine();
            }
            self.stage = Stage::Building;
        }
        match message {
            M::Loaded(size) => {
                if self.stage == Stage::Loaded {
                    self.next_engine();
                }
                // The builder starts libraries that the finished engine may not need.
                (self.engine.engine, self.engine.uses, self.stage) = (Some(size), Uses::default(), Stage::Loaded);
            }
            M::Weights(size) => self.engine.weights = Some(size),
            M::Persistent(size) | M::ContextPersistent(size) => self.engine.persistent = Some(size),
            M::Scratch(size) => self.engine.scratch = Some(size),
            M::Activation(source, size) if source >= self.activation_from => {
                (self.engine.activation, self.activation_from) = (Some(size), source);
            }
            M::Deserialized(size) if self.stage == Stage::Loaded && size > Bytes::ZERO => {
                self.engine.deserialized = Some(size);
            }
            M::ContextCreated(size) if self.stage == Stage::Loaded && size > Bytes::ZERO => {
                self.engine.context_created = Some(size);
            }
            M::BuilderPeak(size) => {
                self.engine.builder_peak = Some(size);
                self.advance(Stage::Generated, Stage::Built);
            }
            M::HostPeak => self.advance(Stage::Generated, Stage::Built),
            M::Generated => self.advance(Stage::Building, Stage::Generated),
            M::BuildEnd if self.stage != Stage::Loaded => self.stage = Stage::Built,
            M::Cublas => self.engine.uses.cublas = true,
            M::Cudnn => self.engine.uses.cudnn = true,
            M::Device(name) => self.log.device = Some(name),
            M::EngineFile(file) => self.log.engine_file = Some(file),
            M::Unreadable => self.log.unreadable += 1,
            M::EndsInFigure => self.log.ends_in_figure = true,
            M::Activation(..) | M::Deserialized(_) | M::ContextCreated(_) | M::BuildEnd | M::Signature => {}
        }
    }

    fn advance(&mut self, from: Stage, to: Stage) {
        if self.stage == from {
            self.stage = to;
        }
    }

    fn next_engine(&mut self) {
        let engine = self.engine;
        // A build starts its libraries before it prints the totals that open its engine.
        self.engine = Engine { uses: engine.uses, ..Engine::default() };
        self.activation_from = Source::default();
        if engine == self.engine {
            return;
        }
        if self.log.engines.len() < MOST_ENGINES {
            self.log.engines.push(engine);
        } else {
            self.log.left_out += 1;
        }
    }
}

#[cfg(test)]
mod tests;
