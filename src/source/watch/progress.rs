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

/// The search for its PyTorch counters, and what was last sent of them.
#[derive(Default)]
pub struct Peek {
    /// Locked apart from the roster: a read waits for the job's memory-map lock.
    pub pools: Option<Arc<Mutex<Pools>>>,
    pub sent: Vec<Counters>,
    pub search_due: Time,
    pub pause: Time,
}

impl Peek {
    pub fn is_found(&self) -> bool {
        self.pools.is_some()
    }
}
