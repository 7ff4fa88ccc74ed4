//! The vocabulary that every stage shares: sizes and times, bands, events, records, notices and the tables of pools and engines.

pub mod bands;
pub mod breakdown;
pub mod chart;
pub mod engines;
pub mod event;
pub mod frameworks;
mod holder;
pub mod known_holders;
pub mod masking;
pub mod measured;
pub mod parking;
pub mod pools;
pub mod record;
pub mod release;
pub mod shared_files;
pub mod snapshot;
pub mod task;
pub mod text;
pub mod topic;
pub mod units;
