//! Gives a row to each process that `vramscope park` has parked, though the driver does not list it.

use super::{Watch, entry::Reason};
use crate::{
    model::{event::EventKind, units::Bytes},
    source::{host::identity, parked},
};

pub fn update(watch: &Watch) {
    let noted = parked::noted();
    for &pid in noted.keys() {
        let is_chosen = watch.table().entries.get(&pid).is_some_and(|entry| entry.reason >= Reason::Chosen);
        let identity = (!is_chosen).then(|| identity::describe(pid)).flatten();
        if let Some(identity) = identity.filter(|identity| watch.filter.takes(&identity.process)) {
            watch.table().admit(identity, Reason::Chosen, &watch.sink);
        }
    }
    for (&pid, entry) in &mut watch.table().entries {
        // The note is written just before the process leaves the driver's list, and another tool may resume it.
        let bytes = noted.get(&pid).copied().filter(|_| entry.held.is_empty()).unwrap_or(Bytes::ZERO);
        if std::mem::replace(&mut entry.parked, bytes) != bytes {
            watch.sink.send([EventKind::Parked { pid, bytes }]);
        }
    }
}
