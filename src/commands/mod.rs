//! One module for each command, and a few for what they have in common. They hold arguments and wiring only.

pub mod attach;
pub mod cli;
pub mod collect;
pub mod completions;
pub mod demo;
pub mod detach;
mod diagnostics;
pub mod diff;
pub mod doctor;
mod filters;
pub mod help;
mod input;
pub mod inspect;
pub mod kernel;
mod once;
pub mod package;
pub mod park;
pub mod probe;
pub mod record;
pub mod release;
pub mod replay;
pub mod report;
pub mod resume;
pub mod run;
mod screen;
pub mod serve;
pub mod watch;
