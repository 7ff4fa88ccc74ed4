//! Reaches other nodes through the launcher that the cluster has. We run no daemon and open no port.
//!
//! The launcher runs `vramscope node` there, and all else goes over that command's standard streams. So the node's own
//! name, which is checked, is the only name on a command line that a shell may read.

mod launcher;
mod lines;
mod link;

pub use self::{
    launcher::{Launcher, NodeArgs},
    lines::{Sender, hello},
    link::{Event, Link, SILENCE_LIMIT},
};
