//! Watching, on the real binary against the stand-in driver.

#[path = "../support/mod.rs"]
mod support;

mod bench;
mod commands;
mod containers;
mod counters;
mod drivers;
mod processes;
mod rig;
mod runs;
