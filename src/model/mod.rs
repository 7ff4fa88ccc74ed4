//! The vocabulary that every stage shares: sizes and times, bands, events, records, notices and the table of pools.

pub mod bands;
pub mod event;
pub mod pools;
pub mod record;
pub mod text;
pub mod topic;
pub mod units;
