//! The registers and instructions of each processor. Both folders have the same names:
//!
//! - `Registers`, the general ones, and `Vectors`, the rest; `signal_frame`, which lays both out for `rt_sigreturn`.
//! - `find_call`, which reads from a stopped thread's registers which system call it is in.
//! - The instructions that `gadgets` looks for, and the `.s` files that `machine_code` copies into the job.

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub use self::aarch64::*;
#[cfg(target_arch = "x86_64")]
pub use self::x86_64::*;
