//! Which user another process runs as. It is always the effective user, by number.

use std::os::unix::net::UnixStream;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

/// The user and the PID of the process that connected, or that began to listen, at the other end of a socket.
pub fn of_peer(stream: &UnixStream) -> Option<(u32, u32)> {
    getsockopt(stream, PeerCredentials).ok().map(|peer| (peer.uid(), peer.pid() as u32))
}

pub fn of_process(pid: u32) -> Option<u32> {
    super::status_of(pid).ok().map(|status| status.euid)
}
