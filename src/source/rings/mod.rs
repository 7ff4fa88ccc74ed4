//! The collector's end of the tracer: takes each process's ring, and turns its records into events.

mod agent;
mod decode;
mod door;
mod library;
mod main_thread;
mod peer;
mod symbols;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, io};

use self::{door::Door, peer::Peer, symbols::Files};
pub use self::{
    library::{Preload, tracer_loads},
    peer::PendingMark,
};
use crate::{
    model::{
        event::{Event, EventKind, Trace},
        record::Exit,
        units::Bytes,
    },
    os::clock::Clock,
};

/// What a look at the rings found.
#[derive(Default)]
pub struct Haul {
    /// Processes that are to be described before `events` are applied: new ones, and those that run a new program.
    pub arrived: Vec<u32>,
    pub events: Vec<Event>,
    pub marks: Vec<PendingMark>,
}

/// The traced processes of one run.
pub struct Link {
    clock: Clock,
    door: Door,
    peers: BTreeMap<u32, Peer>,
    files: Files,
}

impl Link {
    pub fn open(clock: Clock) -> io::Result<Self> {
        Ok(Self { clock, door: Door::open()?, peers: BTreeMap::new(), files: Files::default() })
    }

    /// What the tracer is to connect to.
    pub fn name(&self) -> &str {
        self.door.name()
    }

    /// Keeps track of the job's first process, whether or not the tracer gets into it.
    pub fn expect(&mut self, pid: u32) {
        self.peers.insert(pid, Peer::new(pid, self.clock.now(), true));
    }

    pub fn has(&self, pid: u32) -> bool {
        self.peers.contains_key(&pid)
    }

    pub fn is_empty(&self) -> bool {
        self.peers.is_empty() && self.door.is_idle()
    }

    /// Takes in new processes and reads every ring. A process that has gone gives its `Exit`, with no status.
    pub fn drain(&mut self, haul: &mut Haul) {
        // Deaths first: whatever connects after this under a dead one's PID is a new process.
        let dead = peer::dead_among(self.peers.values());
        for (pid, ring) in self.door.arrivals() {
            let peer = self.peers.entry(pid).or_insert_with(|| Peer::new(pid, self.clock.now(), false));
            peer.attach(ring, self.clock, &mut self.files, haul);
        }
        for (pid, peer) in &mut self.peers {
            peer.drain(dead.contains(pid), self.clock, &mut self.files, haul);
        }
        for pid in dead {
            let Some(peer) = self.peers.remove(&pid) else { continue };
            let victim = peer.killed_for_memory();
            if let Some(victim) = victim {
                self.peers.values_mut().for_each(|other| other.discount_kill(victim));
            }
            if peer.is_announced() {
                let exit = Exit { status: None, oom_killed: victim.is_some() };
                haul.events.push(Event { time: self.clock.now(), kind: EventKind::Exit { pid, exit } });
            }
        }
    }

    /// Where the main thread is, if the resident set has moved enough since it was last looked at.
    pub fn sample_line(&mut self, pid: u32, resident: Bytes) -> Vec<Event> {
        let traces = self.peers.get_mut(&pid).map(|peer| peer.sample_line(resident)).unwrap_or_default();
        let event = |trace: Trace| Event { time: self.clock.now(), kind: EventKind::Trace { pid, thread: pid, trace } };
        traces.into_iter().map(event).collect()
    }

    /// Lets the mark's caller go on.
    pub fn acknowledge(&self, mark: &PendingMark) {
        self.peers.get(&mark.pid).inspect(|peer| peer.acknowledge(mark));
    }
}
