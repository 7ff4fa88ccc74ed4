//! What the borrowed thread does: it makes a memfd, which we fill with the library and a page of our own code.
//! That code loads the library, calls its entry point, and cleans up, all without our help.

use std::{
    arch::global_asm,
    fs::{self, OpenOptions},
    io,
    mem::offset_of,
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    },
    slice,
};

use super::{
    super::{address_space::AddressSpace, elf::long, library::Library, process::Process},
    Reason,
    borrowed::{Borrowed, DATA_SIZE},
};

const PAGE: u64 = 4096;
const TEXT_SIZE: usize = 64;
const ARGUMENT_SIZE: usize = 1024;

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
    was_called: u64,
    /// The entry point's status, or else the address of the loader's message.
    result: u64,
    name: [u8; TEXT_SIZE],
    path: [u8; TEXT_SIZE],
    argument: [u8; ARGUMENT_SIZE],
}

const _: () = assert!(size_of::<Request>() <= DATA_SIZE);

// It keeps no register: the thread's own come back from the frame. It is only ever copied, so it is data here.
global_asm!(
    ".pushsection .rodata",
    ".globl vramscope_routine_start, vramscope_routine_end",
    ".hidden vramscope_routine_start, vramscope_routine_end",
    "vramscope_routine_start:",
    "2:  mov rbx, rdi",
    "    push rax",
    "    call [rbx + {errno_location}]",
    "    mov r12, rax",
    "    mov r13d, [rax]",
    "    mov r14, [rbx + {entry}]",
    "    cmp qword ptr [rbx + {dlopen}], 0",
    "    je 3f",
    "    lea rdi, [rbx + {path}]",
    "    mov rsi, [rbx + {mode}]",
    "    call [rbx + {dlopen}]",
    "    test rax, rax",
    "    jz 4f",
    // A handle is a `link_map`, which starts with the library's bias.
    "    add r14, [rax]",
    "3:  lea rdi, [rbx + {argument}]",
    "    call r14",
    "    mov qword ptr [rbx + {was_called}], 1",
    "    jmp 5f",
    "4:  mov rax, [rbx + {dlerror}]",
    "    test rax, rax",
    "    jz 5f",
    "    call rax",
    "5:  mov [rbx + {result}], rax",
    "    mov [r12], r13d",
    "    mov eax, {close}",
    "    mov rdi, [rbx + {descriptor}]",
    "    syscall",
    // This page cannot unmap itself, so libc's `syscall; ret` does, and returns into the frame.
    "    pop rax",
    "    mov eax, {munmap}",
    "    lea rdi, [rip + 2b]",
    "    mov esi, {page}",
    "    jmp [rbx + {system_call}]",
    "vramscope_routine_end:",
    ".popsection",
    errno_location = const offset_of!(Request, errno_location),
    dlopen = const offset_of!(Request, dlopen),
    mode = const offset_of!(Request, mode),
    dlerror = const offset_of!(Request, dlerror),
    entry = const offset_of!(Request, entry),
    descriptor = const offset_of!(Request, descriptor),
    system_call = const offset_of!(Request, system_call),
    was_called = const offset_of!(Request, was_called),
    result = const offset_of!(Request, result),
    path = const offset_of!(Request, path),
    argument = const offset_of!(Request, argument),
    close = const libc::SYS_close,
    munmap = const libc::SYS_munmap,
    page = const PAGE,
);

fn machine_code() -> &'static [u8] {
    unsafe extern "C" {
        static vramscope_routine_start: u8;
        static vramscope_routine_end: u8;
    }
    let (start, end) = (&raw const vramscope_routine_start, &raw const vramscope_routine_end);
    // SAFETY: the two labels enclose read-only bytes of this program.
    unsafe { slice::from_raw_parts(start, end.addr() - start.addr()) }
}

pub struct Routine<'a> {
    space: &'a AddressSpace,
    /// Empty if the job has the library already.
    library: &'a [u8],
    request: Request,
}

impl<'a> Routine<'a> {
    pub fn new(space: &'a AddressSpace, library: &'a Library, argument: &[u8]) -> Result<Self, Reason> {
        // Marks a call of `__libc_dlopen_mode` as an ordinary `dlopen`.
        const RTLD_DLOPEN: u64 = 0x8000_0000;
        if space.glibc < library.glibc {
            return Err(Reason::OldGlibc { has: space.glibc, needs: library.glibc });
        }
        if space.tracers.iter().any(|(name, _)| *name != library.name) {
            return Err(Reason::OtherTracer);
        }
        let function = |name| space.libc.symbol(&space.memory, name).map(|bytes| bytes.start);
        let required = |name| function(name).ok_or_else(|| Reason::Failed(format!("its libc has no {name}")));
        let loaded = space.tracers.first().map(|(_, object)| object.bias);
        // Before glibc 2.34, `dlopen` is in libdl, which the job may not have.
        let (dlopen, mode) = match (loaded, function("dlopen")) {
            (Some(_), _) => (0, 0),
            (None, Some(dlopen)) => (dlopen, 0),
            (None, None) => (required("__libc_dlopen_mode")?, RTLD_DLOPEN),
        };
        let request = Request {
            errno_location: required("__errno_location")?,
            dlopen,
            mode: mode | libc::RTLD_NOW as u64,
            dlerror: function("dlerror").unwrap_or(0),
            entry: library.entry.wrapping_add(loaded.unwrap_or(0)),
            descriptor: 0,
            system_call: 0,
            was_called: 0,
            result: 0,
            name: c_string(library.name.as_bytes())?,
            path: [0; TEXT_SIZE],
            argument: c_string(argument)?,
        };
        Ok(Self { space, library: if loaded.is_some() { &[] } else { library.bytes }, request })
    }

    /// Gives the entry point's status.
    pub fn run(&self, process: &Process, thread: Borrowed) -> Result<i32, Reason> {
        let outcome = self.make_calls(process, &thread)?;
        thread.give_back()?;
        outcome.map_err(Reason::Failed)
    }

    /// After an inner error the thread is still in our hands; after an outer one it is not.
    fn make_calls(&self, process: &Process, thread: &Borrowed) -> Result<Result<i32, String>, Reason> {
        let field = |offset: usize| thread.data() + offset as u64;
        let name = field(offset_of!(Request, name));
        thread.write(name, &self.request.name)?;
        let flags = libc::MFD_CLOEXEC.into();
        let descriptor = match thread.system_call(libc::SYS_memfd_create, [name, flags, 0, 0, 0, 0])? {
            Ok(descriptor) => descriptor,
            Err(error) => return Ok(Err(format!("it cannot make a memfd: {error}"))),
        };
        let (protection, private) = ((libc::PROT_READ | libc::PROT_EXEC) as u64, libc::MAP_PRIVATE as u64);
        let page = match self.fill(process, thread.id(), descriptor) {
            Ok(offset) => thread.system_call(libc::SYS_mmap, [0, PAGE, protection, private, descriptor, offset])?,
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
        let path = c_string(format!("/proc/thread-self/./fd/{descriptor}").as_bytes())?;
        let request = Request { descriptor, path, system_call: thread.system_call_gadget(), ..self.request };
        // SAFETY: it is integers and bytes, with no padding.
        thread.write(field(0), unsafe { slice::from_raw_parts((&raw const request).cast(), size_of::<Request>()) })?;
        thread.call(page, field(0))?;

        let answer = self.space.memory.some_bytes(field(0), size_of::<Request>());
        let result = long(&answer, offset_of!(Request, result));
        if long(&answer, offset_of!(Request, was_called)) != 0 {
            return Ok(Ok(result as i32));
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
        let offset = (self.library.len() as u64).next_multiple_of(PAGE);
        file.write_all_at(self.library, 0)?;
        file.write_all_at(machine_code(), offset)?;
        Ok(offset)
    }
}

fn c_string<const N: usize>(text: &[u8]) -> Result<[u8; N], Reason> {
    let mut bytes = [0; N];
    let room = bytes[..N - 1].get_mut(..text.len()).ok_or_else(|| Reason::Failed("an argument is too long".into()))?;
    room.copy_from_slice(text);
    Ok(bytes)
}
