//! Records in a file: versioned, append-only, checksummed. `assets/manual/reference.md` describes the format.
//!
//! A recording is a run of *segments* of up to a minute. Each has a checkpoint (the live processes), its entries (every
//! record), and a summary (the entries that matter). The summary stands in for the entries when they are old or damaged.

mod checkpoint;
mod decoder;
mod entries;
mod file;
mod frame;
mod reader;
pub mod runs;
mod summary;
pub mod tasks;
#[cfg(test)]
mod tests;
mod writer;

pub use self::{
    file::is_live,
    frame::is_recording,
    reader::{follow, follow_from, open, origin_of, read, read_briefly, read_from, read_in_full},
    writer::Writer,
};
