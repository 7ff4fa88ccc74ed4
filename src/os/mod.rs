//! Small services of the operating system that any stage with I/O may use.

pub mod clock;
pub mod lock;
pub mod private_file;
pub mod signals;
pub mod title;
pub mod xdg;

pub fn host_name() -> String {
    sysinfo::System::host_name().unwrap_or_default()
}
