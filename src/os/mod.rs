//! Small services of the operating system that any stage with I/O may use.

pub mod clock;
pub mod folder;
pub mod job_mark;
pub mod lock;
pub mod memfd;
pub mod namespaces;
pub mod private_file;
pub mod signals;
pub mod title;
pub mod users;
pub mod xdg;

use std::io;

use procfs::{FromRead, process::Status};

/// `/proc/PID/status`. The name in it need not be UTF-8: the kernel cuts it at 15 bytes, even inside a character.
pub fn status_of(pid: u32) -> io::Result<Status> {
    let bytes = std::fs::read(format!("/proc/{pid}/status"))?;
    Status::from_read(String::from_utf8_lossy(&bytes).as_bytes()).map_err(io::Error::other)
}

pub fn host_name() -> String {
    sysinfo::System::host_name().unwrap_or_default()
}

/// Closes the descriptors, beyond the standard three, that the caller of `run` passed on for the job.
pub fn close_inherited_descriptors() {
    let listed = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let descriptors: Vec<i32> = listed.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in descriptors.into_iter().filter(|&descriptor| descriptor > 2) {
        // SAFETY: this program opens everything with close-on-exec, so nothing in it owns a descriptor without that.
        unsafe {
            if libc::fcntl(descriptor, libc::F_GETFD) == 0 {
                libc::close(descriptor);
            }
        }
    }
}
