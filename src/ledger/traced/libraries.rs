//! The buffers that CUDA's libraries hold for themselves, by the call and the line that made them.

use std::collections::BTreeMap;

use super::{
    owners::Name,
    sites::{SiteId, Sites},
    tally::largest,
};
use crate::model::{
    record::{Allocator, LibraryCall, Place},
    units::Bytes,
};

const MOST_CALLS: usize = 20;

#[derive(Clone)]
pub struct Call {
    pub library: Name,
    pub function: String,
    /// The caller's line in native code. Without one, the site gives the line.
    pub place: Option<Place>,
    pub site: SiteId,
    pub by: Option<Allocator>,
}

#[derive(Default)]
pub struct LibraryBuffers(BTreeMap<u64, (Call, Bytes)>);

impl LibraryBuffers {
    pub fn add(&mut self, address: u64, size: Bytes, call: Call) {
        self.0.insert(address, (call, size));
    }

    pub fn has(&self, address: u64) -> bool {
        self.0.contains_key(&address)
    }

    pub fn remove(&mut self, address: u64, size: Bytes) {
        self.0.extract_if(address..address.saturating_add(size.0), |_, _| true).for_each(drop);
    }

    pub fn describe(&self, sites: &Sites) -> Vec<LibraryCall> {
        let mut calls = BTreeMap::<_, BTreeMap<Bytes, u32>>::new();
        for (call, size) in self.0.values() {
            let place = call.place.as_ref().or_else(|| sites.line(call.site));
            *calls
                .entry((call.library.text(), &call.function, place, call.by))
                .or_default()
                .entry(*size)
                .or_default() += 1;
        }
        let calls = calls.into_iter().map(|((library, function, place, by), counts)| LibraryCall {
            library: library.into(),
            function: function.clone(),
            place: place.map(|place| sites.shown(place)),
            bytes: counts.iter().map(|(size, &count)| Bytes(size.0.saturating_mul(count.into()))).sum(),
            // Every handle takes the same few sizes.
            handles: counts.values().copied().min().filter(|_| makes_a_handle(function)),
            by,
        });
        largest(calls, MOST_CALLS, |call| call.bytes).collect()
    }
}

fn makes_a_handle(function: &str) -> bool {
    function.trim_end_matches("_v2").ends_with("Create")
}
