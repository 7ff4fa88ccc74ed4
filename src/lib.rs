//! A terminal memory inspector for NVIDIA GPU jobs.
//!
//! The command line and its JSON are the interface; the library exposes only the entry point.

mod bands;
mod cli;
mod clock;
mod commands;
mod cpython;
mod event;
mod findings;
mod history;
mod ledger;
mod lock;
mod probe;
mod recording;
mod report;
mod snapshot;
mod source;
mod tensorrt;
mod text;
mod tui;
mod units;
#[allow(dead_code, reason = "the tracer uses the writing half")]
mod wire;
mod xdg;

pub use cli::main;
