//! The flags of `run` that its collector takes too.

use std::{ffi::OsString, path::PathBuf};

use crate::model::units::Time;

#[derive(clap::Args)]
pub struct Options {
    /// Record to this file, instead of the state folder
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,
    /// Also save the raw events, for a bug report (JSON lines, compressed with zstd)
    #[arg(long, value_name = "FILE")]
    pub events: Option<PathBuf>,
    /// Replace files that exist
    #[arg(long)]
    pub force: bool,
    /// How often to read the driver and /proc; the tracer's events come as they happen
    #[arg(long, default_value = "10ms", value_name = "TIME")]
    pub interval: Time,
    /// The job
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}
