//! This process's ring: making it, handing it to the collector, and writing to it.

use std::{
    ffi::{CStr, CString},
    ptr, slice,
    sync::atomic::{
        AtomicBool, AtomicPtr, AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use crate::{
    sys::{self, Descriptor, abi, address, arch},
    wire::{
        Control, FILTERS_IN_NAME, Message, RING_FILE_PREFIX, RING_WORDS, Ring, SOCKET_VARIABLE, Stamp, seccomp_filters,
    },
};

const RING_BYTES: u64 = RING_WORDS as u64 * 8;
const SEEN_SLOTS: usize = 1 << 16;
const RECENT_SLOTS: usize = 1 << 10;

/// What a forked child must not inherit. The kernel zeroes it there, also after a fork that runs no handlers.
#[repr(C)]
pub struct Local {
    tried: AtomicBool,
    ring: AtomicPtr<[AtomicU64; RING_WORDS]>,
    /// The loader's count of loaded objects when they were last listed.
    pub objects_listed: AtomicU64,
    pub python_announced: AtomicBool,
    /// A call for a poll waits in the interpreter's queue.
    pub poll_queued: AtomicBool,
    /// How often the driver's total has changed. While it is 0, as in a forked child, the agent does not touch CUDA.
    pub driver_changes: AtomicU64,
    /// Blocks that are known to be cuBLAS's workspaces: it is told of one again before every call.
    pub workspaces: [AtomicU64; 8],
    pub marks: AtomicU64,
    /// The thread that answers requests has been started.
    pub listening: AtomicBool,
    /// Those of `seen` that are in steady use. Spread over that table, each would cost a page walk.
    recent: [AtomicU64; RECENT_SLOTS],
    /// Ids that the collector knows already. A collision only means that one is sent again.
    seen: [AtomicU64; SEEN_SLOTS],
}

struct Setting {
    /// A `sockaddr_un` in the abstract namespace.
    socket: Vec<u8>,
    /// What to call the ring's file.
    file_name: CString,
    local: &'static Local,
    wiped_on_fork: bool,
    /// A process with more seccomp filters than this does not connect: its own filter may kill it for trying.
    most_filters: u32,
    /// The collector's user as this process sees it, once an attach has reached it. In a container it has another id.
    collectors_user: AtomicU64,
}

/// In `collectors_user`: the next connection is the one that an attach was asked to make.
const ANY_USER: u64 = u64::MAX;

/// Each attach has a new one. None is ever freed: another thread may be in a hook.
static SETTING: AtomicPtr<Setting> = AtomicPtr::new(ptr::null_mut());

fn setting() -> Option<&'static Setting> {
    // SAFETY: the pointer is null or leaked.
    unsafe { SETTING.load(Acquire).as_ref() }
}

/// To the collector that the environment names.
pub fn open() {
    let Ok(variable) = CString::new(SOCKET_VARIABLE) else { return };
    // SAFETY: `getenv` gives null or a C string.
    if let Some(name) = unsafe { abi::getenv(variable.as_ptr()).as_ref().map(|name| CStr::from_ptr(name)) } {
        let filters = name.to_str().ok().and_then(|name| name.rsplit_once(FILTERS_IN_NAME)?.1.parse().ok());
        start(Setting::new(name.to_bytes(), filters.unwrap_or(0), 0));
    }
}

/// `/proc` is asked, because the loader has just made the same calls, and a filter may forbid `prctl`.
fn own_seccomp_filters() -> u32 {
    /// The list of the user's groups comes first, and may have 65,536 numbers.
    const LONGEST: u64 = 1 << 20;
    let read = |into: &mut [u8]| {
        let room = into.len();
        sys::read_file(c"/proc/thread-self/status", into)
            .map_or(Some(0), |it| (it.len() < room).then(|| seccomp_filters(it)))
    };
    let read_long = || {
        let pages = sys::map_anonymous(LONGEST)?;
        // SAFETY: the pages are ours alone, and are not used once they are unmapped.
        unsafe {
            let filters = read(slice::from_raw_parts_mut(pages as *mut u8, LONGEST as usize));
            sys::call(arch::MUNMAP, [pages, LONGEST]);
            filters
        }
    };
    read(&mut [0; 4096]).or_else(read_long).unwrap_or(u32::MAX)
}

/// In place of any earlier collector. Returns whether this one has the ring.
pub fn open_to(socket: &[u8]) -> bool {
    close();
    start(Setting::new(socket, own_seccomp_filters(), ANY_USER))
}

fn start(setting: Option<Setting>) -> bool {
    setting.map(|setting| SETTING.store(Box::leak(Box::new(setting)), Release)).and_then(|()| ring()).is_some()
}

/// The ring's addresses stay writable, for a thread that is still in a hook, but its memory and its name go.
pub fn close() {
    // SAFETY: the pointer is null or leaked, and the ring is replaced by memory of the same size.
    unsafe {
        let Some(setting) = SETTING.swap(ptr::null_mut(), Acquire).as_ref() else { return };
        let Some(ring) = setting.local.ring.load(Acquire).as_ref().map(Ring) else { return };
        // The request thread may be going to sleep on either the old memory or the new.
        wake_request_thread(ring);
        sys::map_zeroes_over(address(ring.0), RING_BYTES);
        wake_request_thread(ring);
    }
}

/// For a ring that is being closed. It also keeps the thread from going to sleep again.
fn wake_request_thread(ring: Ring) {
    ring.control(Control::Asked).store(u32::MAX.into(), Release);
    sys::futex_wake(ring.control(Control::Asked));
}

/// Whether a collector has looked at the ring within the last second.
pub fn has_live_collector() -> bool {
    ring().is_some_and(is_heard)
}

pub fn reopen_after_fork() {
    sys::forget_thread_id();
    if let Some(Setting { local, wiped_on_fork: false, .. }) = setting() {
        // SAFETY: this is the child's only thread, and nothing in it refers to the parent's ring any more.
        unsafe {
            let inherited = local.ring.load(Relaxed);
            ptr::from_ref::<Local>(local).cast_mut().write_bytes(0, 1);
            if !inherited.is_null() {
                sys::call(arch::MUNMAP, [address(inherited), RING_BYTES]);
            }
        }
    }
    ring();
}

pub fn local() -> Option<&'static Local> {
    setting().map(|setting| setting.local)
}

pub fn driver_changes() -> u64 {
    local().map_or(0, |local| local.driver_changes.load(Relaxed))
}

/// `None` where there is no collector to speak to.
pub fn ring() -> Option<Ring<'static>> {
    let setting = setting()?;
    let local = setting.local;
    if !local.tried.load(Relaxed) && !local.tried.swap(true, Relaxed) {
        local.ring.store(setting.connect()? as *mut _, Release);
    }
    open_ring()
}

/// As `ring`, but it does not connect.
pub fn open_ring() -> Option<Ring<'static>> {
    // SAFETY: the pointer is null or a mapping of that size, which is never unmapped in this process.
    unsafe { local()?.ring.load(Acquire).as_ref() }.map(Ring)
}

/// A collector that has not looked at the ring for a second is dead or stopped.
pub fn is_heard(ring: Ring) -> bool {
    sys::now().saturating_sub(ring.control(Control::Heartbeat).load(Relaxed)) <= 1_000_000_000
}

/// Returns false if the message was dropped, or there is no collector.
pub fn send(message: Message) -> bool {
    ring().is_some_and(|ring| ring.write(Stamp { time: sys::now(), thread: sys::thread_id() }, message))
}

/// As `send`, inside `malloc`: it neither connects nor names the thread, which takes a `thread_local`.
pub fn send_from_allocator(message: Message) -> bool {
    open_ring().is_some_and(|ring| ring.write(Stamp { time: sys::roughly_now(), thread: 0 }, message))
}

/// For the blocks of PyTorch's pool, by far the most frequent: the caller gets its own copy of the writer, with the size known.
#[inline(always)]
#[allow(clippy::inline_always, reason = "it runs for every block of the pool")]
pub fn send_often(time: u64, message: Message) {
    if let Some(ring) = ring() {
        ring.write(Stamp { time, thread: 0 }, message);
        // The collector's core had these cache lines last. Unless they are fetched early, the job's next lock waits.
        ring.ahead().into_iter().for_each(arch::prefetch_for_writing);
    }
}

fn slots(id: u64) -> Option<[&'static AtomicU64; 2]> {
    // Two to choose from, so that two ids in steady use do not evict each other at every step.
    local().map(|local| [id, id >> 32].map(|part| &local.seen[part as usize % SEEN_SLOTS]))
}

pub fn has_seen(id: u64) -> bool {
    let Some(recent) = local().map(|local| &local.recent[(id >> 16) as usize % RECENT_SLOTS]) else { return false };
    if recent.load(Acquire) == id {
        return true;
    }
    let seen = slots(id).is_some_and(|slots| slots.iter().any(|slot| slot.load(Acquire) == id));
    if seen {
        recent.store(id, Release);
    }
    seen
}

/// Runs `describe` unless it has succeeded for this id before. Returns whether the collector knows the id.
pub fn once(id: u64, describe: impl FnOnce() -> bool) -> bool {
    let Some(slots) = slots(id).filter(|_| !has_seen(id)) else { return local().is_some() };
    let described = describe();
    if described {
        slots[usize::from(slots[0].load(Relaxed) != 0)].store(id, Release);
    }
    described
}

impl Setting {
    fn new(name: &[u8], most_filters: u32, collectors_user: u64) -> Option<Self> {
        // SAFETY: zeroes are a valid `Local`, and the mapping is never unmapped.
        unsafe {
            let size = size_of::<Local>() as u64;
            let local = sys::map_anonymous(size)?;
            Some(Self {
                socket: [&(abi::AF_UNIX as u16).to_ne_bytes()[..], &[0], name].concat(),
                file_name: CString::new([RING_FILE_PREFIX.as_bytes(), name].concat()).ok()?,
                local: &*(local as *const Local),
                wiped_on_fork: sys::call(arch::MADVISE, [local, size, abi::MADV_WIPEONFORK]).is_some(),
                most_filters,
                collectors_user: collectors_user.into(),
            })
        }
    }

    /// Never waits: a collector that is gone, or too far behind to take the call, leaves this process untraced.
    #[cold]
    fn connect(&self) -> Option<u64> {
        if own_seccomp_filters() > self.most_filters {
            return None;
        }
        // SAFETY: every address is that of a live value of the size passed with it.
        unsafe {
            let socket = Descriptor(sys::call(
                arch::SOCKET,
                [abi::AF_UNIX, abi::SOCK_STREAM | abi::SOCK_NONBLOCK | abi::SOCK_CLOEXEC],
            )?);
            sys::call(arch::CONNECT, [socket.0, address(self.socket.as_ptr()), self.socket.len() as u64])?;
            let (mut peer, mut size) = (abi::ucred::default(), size_of::<abi::ucred>() as u32);
            sys::call(
                arch::GETSOCKOPT,
                [socket.0, abi::SOL_SOCKET, abi::SO_PEERCRED, address(&raw mut peer), address(&raw mut size)],
            )?;
            // Anyone may take the name once our collector is gone.
            let (collector, user) = (u64::from(peer.pid), u64::from(peer.uid));
            let known = self.collectors_user.compare_exchange(ANY_USER, user, Relaxed, Relaxed).err().unwrap_or(user);
            if user != known && Some(user) != sys::call(arch::GETEUID, []) {
                return None;
            }
            // Under Yama, only this lets a collector that is not our ancestor wake a process that keeps no thread of ours.
            sys::call(arch::PRCTL, [abi::PR_SET_PTRACER, collector]);
            let file = sealed_file(&self.file_name)?;
            let mapping = sys::call(arch::MMAP, [0, RING_BYTES, sys::READ_WRITE, abi::MAP_SHARED, file.0])?;
            if self.wiped_on_fork {
                sys::call(arch::MADVISE, [mapping, RING_BYTES, abi::MADV_DONTFORK]);
            }
            let ring = Ring(&*(mapping as *const _));
            ring.control(Control::Heartbeat).store(sys::now(), Relaxed);
            hand_over(&socket, &file).map(|_| mapping)
        }
    }
}

fn sealed_file(name: &CStr) -> Option<Descriptor> {
    let mut limit = abi::rlimit::default();
    // SAFETY: the first call writes one rlimit, and the name ends in NUL.
    unsafe {
        // Growing a file past this limit would kill the job with SIGXFSZ.
        sys::call(arch::GETRLIMIT, [abi::RLIMIT_FSIZE, address(&raw mut limit)])
            .filter(|_| limit.rlim_cur >= RING_BYTES)?;
        let file = Descriptor(sys::call(
            arch::MEMFD_CREATE,
            [address(name.as_ptr()), abi::MFD_CLOEXEC | abi::MFD_ALLOW_SEALING],
        )?);
        sys::call(arch::FTRUNCATE, [file.0, RING_BYTES])?;
        sys::call(arch::FCNTL, [file.0, abi::F_ADD_SEALS, abi::F_SEAL_SEAL | abi::F_SEAL_SHRINK | abi::F_SEAL_GROW])?;
        Some(file)
    }
}

/// Sends the ring's descriptor to the collector, with the one byte that such a message must have.
fn hand_over(socket: &Descriptor, file: &Descriptor) -> Option<u64> {
    #[repr(C)]
    struct Rights {
        header: abi::cmsghdr,
        descriptor: u32,
    }
    let cmsg_len = (size_of::<abi::cmsghdr>() + size_of::<u32>()) as u64;
    let header = abi::cmsghdr { cmsg_len, cmsg_level: abi::SOL_SOCKET as u32, cmsg_type: abi::SCM_RIGHTS as u32 };
    let rights = Rights { header, descriptor: file.0 as u32 };
    let payload = abi::iovec { iov_base: address(c"R".as_ptr()), iov_len: 1 };
    let message = abi::msghdr {
        msg_iov: address(&raw const payload),
        msg_iovlen: 1,
        msg_control: address(&raw const rights),
        msg_controllen: size_of::<Rights>() as u64,
        ..abi::msghdr::default()
    };
    // SAFETY: every address in the message is that of a live value of the size that is given with it.
    unsafe { sys::call(arch::SENDMSG, [socket.0, address(&raw const message), abi::MSG_NOSIGNAL]) }
}
