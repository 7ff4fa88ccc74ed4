//! A terminal memory inspector for NVIDIA GPU jobs.
//!
//! The command line and its JSON are the interface; the library exposes only the entry point.

mod attach;
mod client;
mod collector;
mod commands;
#[allow(dead_code, reason = "the tracer reads the frames")]
mod cpython;
mod findings;
mod history;
mod ledger;
mod model;
mod nodes;
mod os;
mod park;
mod probe;
mod recording;
mod release;
mod report;
mod source;
mod tensorrt;
mod tui;
#[allow(dead_code, unused_imports, reason = "the tracer uses the writing half")]
mod wire;

pub use commands::cli::main;
