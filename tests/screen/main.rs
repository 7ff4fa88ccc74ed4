//! The real binary on a pseudo-terminal.

mod behind_the_screen;
mod bench;
mod recordings;
mod running;
#[path = "../support/mod.rs"]
mod support;
mod terminal;
mod tty;
mod watching;
