//! How far the slow work on one process has got.

use std::sync::{Arc, Mutex};

use crate::{
    event::{Counters, Resident},
    source::pytorch::Pools,
    units::Time,
};

/// When a process's mappings were last read.
#[derive(Default)]
pub struct Survey {
    pub asked: bool,
    pub count: u32,
    /// The time, what it cost, and the resident set then.
    pub last: Option<(Time, Time, Resident)>,
}

/// Locked apart from the roster: a read waits for the job's memory-map lock.
pub type SharedPools = Arc<Mutex<Pools>>;

/// The search for its PyTorch counters, and what was last sent of them.
#[derive(Default)]
pub struct Peek {
    pub pools: Option<SharedPools>,
    pub sent: Vec<Counters>,
    pub search_due: Time,
    pub pause: Time,
}

impl Peek {
    pub fn is_found(&self) -> bool {
        self.pools.is_some()
    }

    /// Whether these are still the process's: it may have gone, or called `exec`, while they were read.
    pub fn has(&self, pools: &SharedPools) -> bool {
        self.pools.as_ref().is_some_and(|current| Arc::ptr_eq(current, pools))
    }
}
