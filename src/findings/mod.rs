//! Says why memory is held and how to get it back. Each rule is a pure function of the history.

mod finding;

pub use self::finding::{Finding, Kind, Level};
use crate::{
    bands::Band,
    history::{History, Scene},
    snapshot::{Memory, ProcessId},
    units::{Bytes, Time},
};

/// The findings of one process in `scene`, which is the moment `at`: alarms first, then largest first.
pub fn of(_history: &History, scene: &Scene, process: ProcessId, _at: Time) -> Vec<Finding> {
    let gpus = scene.iter().filter(|(series, _)| series.process == process && series.memory != Memory::Host);
    gpus.map(|(series, usage)| (series.memory, usage.detail.sample.bands.get(Band::Context)))
        .filter(|&(_, bytes)| bytes > Bytes::ZERO)
        .map(|(memory, bytes)| Finding {
            kind: Kind::Context,
            level: Level::Note,
            memory,
            bytes,
            text: format!("{bytes} is the CUDA context: it goes only when the process exits."),
            remedy: "Do the GPU work in a child process.".into(),
        })
        .collect()
}
