//! The flags of `run` that its collector takes too.

use std::{ffi::OsString, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::model::units::Time;

#[derive(Clone, clap::Args, Serialize, Deserialize)]
pub struct Options {
    /// Record to this file, instead of the state folder. In a FOLDER/, each task of a job gets a file of its own
    #[arg(long, value_name = "FILE")]
    #[serde(with = "any_path")]
    pub record: Option<PathBuf>,
    /// Also save the raw events, for a bug report (JSON lines, compressed with zstd)
    #[arg(long, value_name = "FILE")]
    #[serde(with = "any_path")]
    pub events: Option<PathBuf>,
    /// Replace files that exist, once the job has started
    #[arg(long)]
    pub force: bool,
    /// How often to read the driver and /proc; the tracer's events come as they happen
    #[arg(long, default_value = "10ms", value_name = "TIME")]
    pub interval: Time,
    /// The job
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}

/// Serde's own form for a path refuses one that is not UTF-8.
mod any_path {
    use super::{Deserialize, OsString, PathBuf, Serialize};

    #[allow(clippy::ref_option, reason = "serde passes a reference to the field")]
    pub fn serialize<S: serde::Serializer>(path: &Option<PathBuf>, out: S) -> Result<S::Ok, S::Error> {
        path.as_ref().map(|path| path.as_os_str()).serialize(out)
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<PathBuf>, D::Error> {
        Ok(Option::<OsString>::deserialize(input)?.map(PathBuf::from))
    }
}
