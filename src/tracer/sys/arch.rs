//! All that depends on the processor: system call numbers, prefetches, the thread's pointer, and stubs that tail-jump.

/// The integer arguments of an intercepted call, as its stub saved them.
#[cfg(target_arch = "x86_64")]
#[repr(C)]
pub struct Call {
    registers: [u64; 6],
    padding: u64,
    pub caller: u64,
}

#[cfg(target_arch = "aarch64")]
#[repr(C)]
pub struct Call {
    registers: [u64; 8],
    /// `x8`, which points to the place for a large result.
    result: u64,
    pub caller: u64,
}

impl Call {
    /// # Safety
    /// `call` is what a stub passed, and the intercepted function has an argument at `index`.
    pub unsafe fn argument(call: *const Self, index: usize) -> u64 {
        // SAFETY: the arguments that did not fit in registers lie right after the saved ones.
        unsafe {
            let registers = &(*call).registers;
            registers.get(index).copied().unwrap_or_else(|| *call.add(1).cast::<u64>().add(index - registers.len()))
        }
    }

    /// The first six, which are in registers on every processor.
    ///
    /// # Safety
    /// `call` is what a stub passed.
    pub unsafe fn arguments(call: *const Self) -> [u64; 6] {
        // SAFETY: the caller's promise.
        std::array::from_fn(|index| unsafe { (*call).registers[index] })
    }

    /// For a C++ function that returns a class: the place for that, and the first five arguments.
    ///
    /// # Safety
    /// `call` is what a stub passed.
    pub unsafe fn place_and_arguments(call: *const Self) -> (*mut u64, [u64; 5]) {
        // SAFETY: the caller's promise.
        let call = unsafe { &*call };
        #[cfg(target_arch = "x86_64")]
        let (place, arguments) = (call.registers[0], &call.registers[1..]);
        #[cfg(target_arch = "aarch64")]
        let (place, arguments) = (call.result, &call.registers);
        (place as *mut u64, std::array::from_fn(|index| arguments[index]))
    }

    /// For a router that has made the call itself: the target that only returns `result`.
    ///
    /// # Safety
    /// `call` is what a stub passed.
    pub unsafe fn answer(call: *mut Self, result: u64) -> u64 {
        extern "C" fn first_argument(value: u64) -> u64 {
            value
        }
        // SAFETY: the caller's promise. The stub loads the arguments from there again.
        unsafe { (*call).registers[0] = result };
        first_argument as *const () as u64
    }
}

/// Exports `$name` as a jump to `$target`. The compiler would take a plain function of that name for the one that the
/// tracer itself is to call, where after an attach that must be the job's.
macro_rules! exported {
    ($name:ident, $target:path) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!(".cfi_startproc", "jmp {}", ".cfi_endproc", sym $target);
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(".cfi_startproc", "b {}", ".cfi_endproc", sym $target);
        }
    };
}
pub(crate) use exported;

/// A return address from the stack, less the signature that pointer authentication keeps in its top bits.
#[inline]
pub fn unsigned(address: u64) -> u64 {
    if cfg!(target_arch = "aarch64") { address & ((1 << 48) - 1) } else { address }
}

/// Differs between live threads. Unlike a `thread_local`, it takes one instruction and no call of the loader.
#[inline]
pub fn thread_pointer() -> u64 {
    let pointer;
    // SAFETY: it reads the word or the register that each processor's ABI keeps for this.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, preserves_flags, pure, nomem));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, preserves_flags, pure, nomem));
    }
    pointer
}

/// Exports `$name` as a stub that calls `$router(*const Call) -> target` and then jumps to the target.
///
/// The target sees the original caller and arguments, and no frame of ours lies under what it throws.
/// Only integer arguments are kept.
macro_rules! routed {
    ($name:ident, $router:path) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!(
                ".cfi_startproc",
                "sub rsp, 56", ".cfi_adjust_cfa_offset 56",
                "mov [rsp], rdi", "mov [rsp + 8], rsi", "mov [rsp + 16], rdx",
                "mov [rsp + 24], rcx", "mov [rsp + 32], r8", "mov [rsp + 40], r9",
                "mov rdi, rsp", "call {}",
                "mov rdi, [rsp]", "mov rsi, [rsp + 8]", "mov rdx, [rsp + 16]",
                "mov rcx, [rsp + 24]", "mov r8, [rsp + 32]", "mov r9, [rsp + 40]",
                "add rsp, 56", ".cfi_adjust_cfa_offset -56",
                "jmp rax",
                ".cfi_endproc",
                sym $router,
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(
                ".cfi_startproc",
                "stp x0, x1, [sp, -80]!", ".cfi_adjust_cfa_offset 80",
                "stp x2, x3, [sp, 16]", "stp x4, x5, [sp, 32]", "stp x6, x7, [sp, 48]",
                "stp x8, x30, [sp, 64]", ".cfi_rel_offset x30, 72",
                "mov x0, sp", "bl {}", "mov x16, x0",
                "ldp x8, x30, [sp, 64]", ".cfi_restore x30",
                "ldp x2, x3, [sp, 16]", "ldp x4, x5, [sp, 32]", "ldp x6, x7, [sp, 48]",
                "ldp x0, x1, [sp], 80", ".cfi_adjust_cfa_offset -80",
                "br x16",
                ".cfi_endproc",
                sym $router,
            );
        }
    };
}
pub(crate) use routed;

/// Calls a C++ function that returns a class, which it builds at `place`.
///
/// # Safety
/// There is such a function at the address, its result fits, and these are its arguments.
pub unsafe fn call_with_place(function: u64, place: *mut u64, arguments: [u64; 5]) {
    let [first, second, third, fourth, fifth] = arguments;
    // SAFETY: the caller's promise. The place goes where each processor's C++ ABI wants it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::mem::transmute::<u64, unsafe extern "C-unwind" fn(*mut u64, u64, u64, u64, u64, u64)>(function)(
            place, first, second, third, fourth, fifth,
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!(
            "blr {}", in(reg) function, in("x8") place,
            in("x0") first, in("x1") second, in("x2") third, in("x3") fourth, in("x4") fifth, clobber_abi("C"),
        );
    }
}

/// The same for one that takes nothing. The words of the result that it does not write are zero.
///
/// # Safety
/// As above.
pub unsafe fn call_for_large_result(function: u64) -> [u64; 3] {
    let mut result = [0; 3];
    // SAFETY: the caller's promise.
    unsafe { call_with_place(function, result.as_mut_ptr(), [0; 5]) };
    result
}

/// Starts to take over a cache line that is about to be written, and does not wait for it.
pub fn prefetch_for_writing<T>(place: &T) {
    // SAFETY: a prefetch changes nothing that a program can see, and never faults.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) place, options(nostack, preserves_flags, readonly));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) place, options(nostack, preserves_flags, readonly));
    }
}

/// Starts to fetch what is at any address at all.
pub fn prefetch(address: u64) {
    // SAFETY: as above.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht0 [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
}

/// The versions under which libc has had `dlsym`.
pub const DLSYM_VERSIONS: [&std::ffi::CStr; 3] = [c"GLIBC_2.2.5", c"GLIBC_2.17", c"GLIBC_2.34"];

macro_rules! system_calls {
    ($($name:ident $in_libc:ident $x86_64:literal $aarch64:literal,)*) => {
        $(pub const $name: i64 = if cfg!(target_arch = "x86_64") { $x86_64 } else { $aarch64 };)*

        #[test]
        fn system_calls_have_the_numbers_of_libc() {
            $(assert_eq!($name, libc::$in_libc, stringify!($name));)*
        }
    };
}

// Each with its name in `libc`, and its number on x86-64 and on aarch64.
system_calls! {
    CLONE SYS_clone 56 220,
    CLOSE SYS_close 3 57,
    CONNECT SYS_connect 42 203,
    FCNTL SYS_fcntl 72 25,
    FTRUNCATE SYS_ftruncate 77 46,
    FUTEX SYS_futex 202 98,
    GETEUID SYS_geteuid 107 175,
    GETPID SYS_getpid 39 172,
    GETRLIMIT SYS_getrlimit 97 163,
    GETSOCKOPT SYS_getsockopt 55 209,
    GETTID SYS_gettid 186 178,
    IOCTL SYS_ioctl 16 29,
    MADVISE SYS_madvise 28 233,
    MEMFD_CREATE SYS_memfd_create 319 279,
    MINCORE SYS_mincore 27 232,
    MMAP SYS_mmap 9 222,
    MREMAP SYS_mremap 25 216,
    MUNMAP SYS_munmap 11 215,
    NANOSLEEP SYS_nanosleep 35 101,
    OPENAT SYS_openat 257 56,
    PRCTL SYS_prctl 157 167,
    PREAD SYS_pread64 17 67,
    PROCESS_VM_READV SYS_process_vm_readv 310 270,
    READ SYS_read 0 63,
    SCHED_YIELD SYS_sched_yield 24 124,
    SENDMSG SYS_sendmsg 46 211,
    SOCKET SYS_socket 41 198,
    TGKILL SYS_tgkill 234 131,
    WAIT4 SYS_wait4 61 260,
}
