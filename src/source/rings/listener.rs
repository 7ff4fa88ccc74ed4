//! The socket at which traced processes hand over their rings. Only this user's are taken, and those of a
//! user whose job has been attached to.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    fs::{self, File},
    hash::{BuildHasher, RandomState},
    io::{self, IoSliceMut},
    os::{
        fd::{AsRawFd, FromRawFd, RawFd},
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use memmap2::MmapRaw;
use nix::{
    errno::Errno,
    fcntl::{FcntlArg, SealFlag, fcntl},
    sys::socket::{ControlMessageOwned, MsgFlags, getsockopt, recvmsg, sockopt::PeerCredentials},
    unistd::geteuid,
};

use crate::{
    os::{lock::lock, namespaces},
    wire::{FILTERS_IN_NAME, RING_WORDS, Ring, seccomp_filters},
};

/// How long a process may take between connecting and sending.
const SEND_TIMEOUT: Duration = Duration::from_secs(10);

pub struct SharedRing(MmapRaw);

impl SharedRing {
    /// The file must be unable to shrink: reading past its end would kill the collector.
    fn map(file: &File) -> Option<Self> {
        let seals = SealFlag::from_bits_truncate(fcntl(file, FcntlArg::F_GET_SEALS).ok()?);
        let mapping = seals.contains(SealFlag::F_SEAL_SHRINK).then(|| MmapRaw::map_raw(file).ok())??;
        (mapping.len() == RING_WORDS * 8).then_some(Self(mapping))
    }

    #[allow(clippy::cast_ptr_alignment, reason = "a mapping starts on a page")]
    pub fn ring(&self) -> Ring<'_> {
        // SAFETY: the mapping has the ring's size for as long as `self` lives, and any bits are valid atomics.
        Ring(unsafe { &*self.0.as_ptr().cast() })
    }
}

struct Sockets {
    /// By the inode of the network namespace, since an abstract name is known only in one.
    listeners: BTreeMap<u64, UnixListener>,
    users: BTreeSet<u32>,
}

/// Lets more processes reach a listener.
#[derive(Clone)]
pub struct Admission {
    name: String,
    sockets: Arc<Mutex<Sockets>>,
}

impl Admission {
    pub fn has_user(&self, user: u32) -> bool {
        lock(&self.sockets).users.contains(&user)
    }

    /// Listens in the process's network namespace too, and takes its user's rings.
    pub fn admit(&self, pid: u32) -> io::Result<()> {
        let (namespace, mut sockets) = (namespaces::network_of(pid)?, lock(&self.sockets));
        if let Entry::Vacant(entry) = sockets.listeners.entry(namespace) {
            let listener = namespaces::listen_beside(pid, &self.name)?;
            listener.set_nonblocking(true)?;
            entry.insert(listener);
        }
        sockets.users.insert(crate::os::status_of(pid)?.euid);
        Ok(())
    }
}

fn bind(name: &str) -> io::Result<UnixListener> {
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    listener.set_nonblocking(true).map(|()| listener)
}

pub struct RingListener {
    admission: Admission,
    waiting: Vec<(u32, UnixStream, Instant)>,
}

impl RingListener {
    /// The abstract namespace needs no folder, so a full or read-only disk cannot stop a run.
    pub fn open() -> io::Result<Self> {
        let filters = seccomp_filters(&fs::read("/proc/self/status").unwrap_or_default());
        let name =
            format!("vramscope-{:016x}{FILTERS_IN_NAME}{filters}", RandomState::new().hash_one(std::process::id()));
        let namespace = namespaces::network_of(std::process::id()).unwrap_or(0);
        let sockets = Sockets { listeners: [(namespace, bind(&name)?)].into(), users: [geteuid().as_raw()].into() };
        Ok(Self { admission: Admission { name, sockets: Arc::new(Mutex::new(sockets)) }, waiting: Vec::new() })
    }

    pub fn name(&self) -> &str {
        &self.admission.name
    }

    pub fn admission(&self) -> Admission {
        self.admission.clone()
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Each process that has come, in order, with its ring if it could make one.
    pub fn arrivals(&mut self) -> Vec<(u32, Option<SharedRing>)> {
        let sockets = lock(&self.admission.sockets);
        for stream in sockets.listeners.values().flat_map(|listener| listener.incoming().map_while(Result::ok)) {
            let peer = getsockopt(&stream, PeerCredentials).ok().filter(|peer| sockets.users.contains(&peer.uid()));
            self.waiting
                .extend(peer.filter(|peer| peer.pid() > 0).map(|peer| (peer.pid() as u32, stream, Instant::now())));
        }
        let mut arrived = Vec::new();
        self.waiting.retain(|(pid, stream, since)| match receive(stream) {
            Err(Errno::EAGAIN) => since.elapsed() < SEND_TIMEOUT,
            received => {
                arrived.push((*pid, received.ok().flatten().as_ref().and_then(SharedRing::map)));
                false
            }
        });
        arrived
    }
}

fn receive(stream: &UnixStream) -> nix::Result<Option<File>> {
    let (mut byte, mut room) = ([0], nix::cmsg_space!(RawFd));
    let mut payload = [IoSliceMut::new(&mut byte)];
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(stream.as_raw_fd(), &mut payload, Some(&mut room), flags)?;
    let descriptors = message.cmsgs()?.flat_map(|control| match control {
        ControlMessageOwned::ScmRights(descriptors) => descriptors,
        _ => Vec::new(),
    });
    // SAFETY: the kernel has just given us these descriptors, and nothing else owns them.
    Ok(descriptors.map(|descriptor| unsafe { File::from_raw_fd(descriptor) }).last())
}
