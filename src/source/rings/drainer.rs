//! The thread that only empties rings. A ring fills in a quarter of a second at worst, and the collector's own
//! thread can be busy for longer: with a mark's readings, with symbols, or with a slow disk.

use std::{
    io, mem,
    sync::{Arc, Mutex, Weak, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use super::listener::{Admission, RingListener, SharedRing};
use crate::{
    os::{clock::monotonic_ns, lock::lock},
    wire::{Control, Ring},
};

const BETWEEN_ROUNDS: Duration = Duration::from_millis(10);
/// In words: 64 MiB. Past this the ring is left to fill, and counts what it drops.
const LONGEST_BACKLOG: usize = 8 << 20;

/// A ring, and the messages that were taken from it but are not decoded yet.
pub struct BufferedRing {
    shared: SharedRing,
    backlog: Mutex<Vec<u64>>,
}

impl BufferedRing {
    pub fn ring(&self) -> Ring<'_> {
        self.shared.ring()
    }

    /// Every message up to this moment.
    pub fn take(&self, writers_gone: bool) -> Vec<u64> {
        let mut backlog = lock(&self.backlog);
        self.ring().drain_into(writers_gone, &mut backlog);
        mem::take(&mut backlog)
    }

    fn drain(&self) {
        self.ring().control(Control::Heartbeat).store(monotonic_ns(), Relaxed);
        let mut backlog = lock(&self.backlog);
        if backlog.len() < LONGEST_BACKLOG {
            self.ring().drain_into(false, &mut backlog);
        }
    }
}

/// A process that has connected, with its ring if it could make one.
pub type Arrival = (u32, Option<Arc<BufferedRing>>);

struct Shared {
    listener: RingListener,
    arrivals: Vec<Arrival>,
    rings: Vec<Weak<BufferedRing>>,
}

impl Shared {
    fn round(&mut self) {
        for (pid, shared) in self.listener.arrivals() {
            let ring = shared.map(|shared| Arc::new(BufferedRing { shared, backlog: Mutex::default() }));
            self.rings.extend(ring.as_ref().map(Arc::downgrade));
            self.arrivals.push((pid, ring));
        }
        self.rings.retain(|ring| ring.upgrade().map(|ring| ring.drain()).is_some());
    }
}

/// Takes in rings and empties them, until it is dropped.
pub struct Drainer {
    name: String,
    shared: Arc<Mutex<Shared>>,
}

impl Drainer {
    pub fn start() -> io::Result<Self> {
        let listener = RingListener::open()?;
        let name = listener.name().to_owned();
        let shared = Arc::new(Mutex::new(Shared { listener, arrivals: Vec::new(), rings: Vec::new() }));
        let weak = Arc::downgrade(&shared);
        let spawned = thread::Builder::new().name("drainer".into()).spawn(move || {
            while weak.upgrade().map(|shared| lock(&shared).round()).is_some() {
                thread::sleep(BETWEEN_ROUNDS);
            }
        });
        if let Err(error) = spawned {
            log::warn!("rings are emptied only between the collector's other work: cannot start a thread: {error}");
        }
        Ok(Self { name, shared })
    }

    /// The socket that the tracer is to connect to.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn admission(&self) -> Admission {
        lock(&self.shared).listener.admission()
    }

    /// No process is halfway through connecting, or waits to be taken by `arrivals`.
    pub fn is_idle(&self) -> bool {
        let shared = lock(&self.shared);
        shared.listener.is_idle() && shared.arrivals.is_empty()
    }

    /// Every process that has connected up to this moment, in order.
    pub fn arrivals(&self) -> Vec<Arrival> {
        let mut shared = lock(&self.shared);
        shared.round();
        mem::take(&mut shared.arrivals)
    }
}
