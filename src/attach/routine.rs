//! What the borrowed thread does: it makes a memfd, which we fill with the library and a page of our own code.
//! That code loads the library, calls its entry point, and cleans up, all without our help.
//!
//! It first takes the loader's locks, and gives up if they are not free soon. Inside `dlopen` it could not give up, and
//! the thread that holds them may be waiting for something that the borrowed thread holds.

use std::{
    fs::{self, OpenOptions},
    io,
    mem::offset_of,
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    },
    slice,
    time::{Duration, SystemTime},
};

use super::{
    address_space::AddressSpace,
    borrowed::Borrowed,
    fork_guard::{self, ForkGuard},
    gadgets::Gadgets,
    library::Library,
    loader::Loader,
    machine_code::machine_code,
    memory::long,
    process::Process,
    processor::LARGEST_PAGE,
    refusal::Reason,
    tracee::Tracee,
};

/// How long the loader's locks are waited for, and then how long forks that are under way.
const LOCK_TIMEOUT: Duration = Duration::from_millis(20);
const TEXT_SIZE: usize = 64;
const ARGUMENT_SIZE: usize = 1024;

// The values of `Request::outcome`.
const BUSY: u64 = 0;
const NOT_LOADED: u64 = 1;
const CALLED: u64 = 2;

/// The routine's arguments and results, on the thread's stack. Functions and strings are addresses in the job.
#[repr(C)]
#[derive(Clone, Copy)]
struct Request {
    errno_location: u64,
    /// 0 if the library is loaded already. `entry` is then an address, and otherwise an offset in the library.
    dlopen: u64,
    mode: u64,
    /// 0 if libc has none.
    dlerror: u64,
    entry: u64,
    descriptor: u64,
    system_call: u64,
    /// `pthread_mutex_timedlock` and `pthread_mutex_unlock`.
    lock: u64,
    unlock: u64,
    /// The loader's locks. One that is 0 is not taken.
    load_lock: u64,
    list_lock: u64,
    /// Two `timespec`s: the time of day at which to give up on the locks, and one millisecond.
    deadline: [u64; 2],
    millisecond: [u64; 2],
    /// The address of the fork guard's state. In a job with one thread it is that of `no_guard`.
    guard: u64,
    no_guard: fork_guard::State,
    outcome: u64,
    /// The entry point's status, or else the address of the loader's message.
    result: u64,
    name: [u8; TEXT_SIZE],
    path: [u8; TEXT_SIZE],
    argument: [u8; ARGUMENT_SIZE],
}

// It takes the address of a `Request`.
machine_code! {
    routine,
    errno_location = offset_of!(Request, errno_location),
    dlopen = offset_of!(Request, dlopen),
    mode = offset_of!(Request, mode),
    dlerror = offset_of!(Request, dlerror),
    entry = offset_of!(Request, entry),
    descriptor = offset_of!(Request, descriptor),
    system_call = offset_of!(Request, system_call),
    lock = offset_of!(Request, lock),
    unlock = offset_of!(Request, unlock),
    load_lock = offset_of!(Request, load_lock),
    list_lock = offset_of!(Request, list_lock),
    deadline = offset_of!(Request, deadline),
    millisecond = offset_of!(Request, millisecond),
    guard = offset_of!(Request, guard),
    outcome = offset_of!(Request, outcome),
    result = offset_of!(Request, result),
    path = offset_of!(Request, path),
    argument = offset_of!(Request, argument),
    is_loading = offset_of!(fork_guard::State, is_loading),
    forks = offset_of!(fork_guard::State, forks),
    most_waits = LOCK_TIMEOUT.as_millis() as u32,
    not_loaded = NOT_LOADED,
    called = CALLED,
    futex = libc::SYS_futex,
    wait = libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG,
    wake = libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG,
    close = libc::SYS_close,
    munmap = libc::SYS_munmap,
    page = LARGEST_PAGE,
}

pub struct Routine<'a> {
    space: &'a AddressSpace,
    gadgets: &'a Gadgets,
    /// Empty if the job has the library already.
    library: &'a [u8],
    request: Request,
}

impl<'a> Routine<'a> {
    pub fn new(
        space: &'a AddressSpace,
        gadgets: &'a Gadgets,
        loader: &Loader,
        library: &'a Library,
        argument: &[u8],
    ) -> Result<Self, Reason> {
        // Marks a call of `__libc_dlopen_mode` as an ordinary `dlopen`.
        const RTLD_DLOPEN: u64 = 0x8000_0000;
        if space.glibc < library.glibc {
            return Err(Reason::OldGlibc { has: space.glibc, needs: library.glibc });
        }
        if space.tracers.iter().any(|(name, _)| *name != library.name) {
            return Err(Reason::OtherTracer);
        }
        let (function, required) = (|name| space.function(name), |name| space.required_function(name));
        let loaded = space.tracers.first().map(|(_, object)| object.bias);
        // Before glibc 2.34, `dlopen` is in libdl, which the job may not have.
        let (dlopen, mode) = match (loaded, function("dlopen")) {
            (Some(_), _) => (0, 0),
            (None, Some(dlopen)) => (dlopen, 0),
            (None, None) => (required("__libc_dlopen_mode")?, RTLD_DLOPEN),
        };
        // Without libpthread, an old glibc lacks this function, and the job has no other thread.
        let lock = function("pthread_mutex_timedlock");
        let request = Request {
            errno_location: required("__errno_location")?,
            dlopen,
            mode: mode | libc::RTLD_NOW as u64,
            dlerror: function("dlerror").unwrap_or(0),
            entry: library.entry.wrapping_add(loaded.unwrap_or(0)),
            descriptor: 0,
            system_call: gadgets.system_call,
            lock: lock.unwrap_or(0),
            unlock: required("pthread_mutex_unlock")?,
            load_lock: lock.map_or(0, |_| loader.load_lock),
            // tcmalloc takes this lock for a stack trace while it holds its own, which `dlopen` is going to need.
            list_lock: lock.filter(|_| !space.has_other_allocator).map_or(0, |_| loader.list_lock),
            deadline: [0; 2],
            millisecond: [0, 1_000_000],
            guard: 0,
            no_guard: fork_guard::State::default(),
            outcome: BUSY,
            result: 0,
            name: c_string(library.name.as_bytes())?,
            path: [0; TEXT_SIZE],
            argument: c_string(argument)?,
        };
        Ok(Self { space, gadgets, library: if loaded.is_some() { &[] } else { library.bytes }, request })
    }

    pub fn calls_dlopen(&self) -> bool {
        self.request.dlopen != 0
    }

    /// Gives the entry point's status, or `None` if the job was forking or using its loader, and nothing was done.
    pub fn run(&self, process: &Process, tracee: &Tracee, guard: Option<&ForkGuard>) -> Result<Option<i32>, Reason> {
        let thread = Borrowed::new(tracee, &self.space.memory, self.gadgets, size_of::<Request>())?;
        let outcome = self.make_calls(process, &thread, guard)?;
        thread.give_back()?;
        outcome.map_err(Reason::Failed)
    }

    /// After an inner error the thread can still be given back; after an outer one it cannot.
    fn make_calls(
        &self,
        process: &Process,
        thread: &Borrowed,
        guard: Option<&ForkGuard>,
    ) -> Result<Result<Option<i32>, String>, Reason> {
        let field = |offset: usize| thread.data + offset as u64;
        let name = field(offset_of!(Request, name));
        thread.write(name, &self.request.name)?;
        let flags = libc::MFD_CLOEXEC.into();
        let descriptor = match thread.system_call(libc::SYS_memfd_create, [name, flags, 0, 0, 0, 0])? {
            Ok(descriptor) => descriptor,
            Err(error) => return Ok(Err(format!("it cannot make a memfd: {error}"))),
        };
        let (protection, private) = ((libc::PROT_READ | libc::PROT_EXEC) as u64, libc::MAP_PRIVATE as u64);
        let page = match self.fill(process, thread.id(), descriptor) {
            Ok(offset) => {
                thread.system_call(libc::SYS_mmap, [0, LARGEST_PAGE, protection, private, descriptor, offset])?
            }
            Err(error) => Err(error),
        };
        let page = match page {
            Ok(page) => page,
            Err(error) => {
                let closed = thread.system_call(libc::SYS_close, [descriptor, 0, 0, 0, 0, 0])?;
                log::debug!("closing the memfd: {closed:?}");
                return Ok(Err(format!("cannot put the tracer into its memory: {error}")));
            }
        };
        // The loader remembers this name. Spelled the usual way, a later `dlopen` of the job's own could match it.
        // The tracer also knows by this spelling that it is being attached.
        let path = c_string(format!("/proc/thread-self/./fd/{descriptor}").as_bytes())?;
        let guard = guard.map_or_else(|| field(offset_of!(Request, no_guard)), ForkGuard::state);
        let deadline = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + LOCK_TIMEOUT;
        let deadline = [deadline.as_secs(), deadline.subsec_nanos().into()];
        let request = Request { descriptor, deadline, guard, path, ..self.request };
        // SAFETY: it is integers and bytes, with no padding.
        thread.write(field(0), unsafe { slice::from_raw_parts((&raw const request).cast(), size_of::<Request>()) })?;
        thread.call(page, field(0))?;

        let answer = self.space.memory.some_bytes(field(0), size_of::<Request>());
        let result = long(&answer, offset_of!(Request, result));
        match long(&answer, offset_of!(Request, outcome)) {
            BUSY => return Ok(Ok(None)),
            CALLED => return Ok(Ok(Some(result as i32))),
            _ => {}
        }
        let message = self.space.memory.some_bytes(result, 512);
        let message = String::from_utf8_lossy(message.split(|&byte| byte == 0).next().unwrap_or_default());
        let message = if message.is_empty() { "no reason given".into() } else { message };
        Ok(Err(format!("its dynamic loader refused the tracer ({message})")))
    }

    /// Writes the library and then the code to the job's memfd, and gives the code's offset.
    fn fill(&self, process: &Process, thread: u32, descriptor: u64) -> io::Result<u64> {
        // Another of the job's threads could swap in any file, for root to overwrite. So first look, without opening.
        let link = process.path(&format!("task/{thread}/fd/{descriptor}"));
        let found = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(link)?;
        let (file, link) = (found.metadata()?, format!("/proc/self/fd/{}", found.as_raw_fd()));
        let is_memfd = fs::read_link(&link)?.to_string_lossy().starts_with("/memfd:libvramscope-");
        if !(is_memfd && file.is_file() && file.nlink() == 0 && file.len() == 0) {
            return Err(io::Error::other("the job has replaced the descriptor"));
        }
        let file = OpenOptions::new().write(true).open(link)?;
        let offset = (self.library.len() as u64).next_multiple_of(LARGEST_PAGE);
        file.write_all_at(self.library, 0)?;
        file.write_all_at(routine(), offset)?;
        Ok(offset)
    }
}

fn c_string<const N: usize>(text: &[u8]) -> Result<[u8; N], Reason> {
    let mut bytes = [0; N];
    let room = bytes[..N - 1].get_mut(..text.len()).ok_or_else(|| Reason::Failed("an argument is too long".into()))?;
    room.copy_from_slice(text);
    Ok(bytes)
}
