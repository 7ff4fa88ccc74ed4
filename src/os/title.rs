//! The command line and name by which `ps` and `pkill` know this process.

use std::{
    env,
    ffi::{CString, c_char},
    sync::LazyLock,
};

unsafe extern "C" {
    /// The C library's copy of `argv[0]`.
    static program_invocation_name: *mut c_char;
}

/// The size of the original arguments, each with its NUL.
static ROOM: LazyLock<usize> = LazyLock::new(|| env::args_os().map(|word| word.len() + 1).sum());

/// Overwrites the command line, cutting `title` to fit. `env::args` gives nothing useful afterwards.
pub fn set_command_line(title: &str) {
    // SAFETY: the kernel lays the arguments out end to end, in writable memory that lasts as long as the process.
    // They were parsed at the start, and no reference into them is kept.
    let arguments = unsafe { std::slice::from_raw_parts_mut(program_invocation_name.cast::<u8>(), *ROOM) };
    let length = title.len().min(arguments.len().saturating_sub(1));
    arguments.fill(0);
    arguments[..length].copy_from_slice(&title.as_bytes()[..length]);
}

/// Sets both the command line and the short name, so that `pkill vramscope` passes this process by.
pub fn rename(name: &str) {
    set_command_line(name);
    if let Ok(name) = CString::new(name) {
        let _ = nix::sys::prctl::set_name(&name);
    }
}
