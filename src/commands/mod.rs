//! One module for each command, and a few for what they have in common. Only these join the stages together.

pub mod collect;
pub mod completions;
pub mod demo;
pub mod diff;
pub mod doctor;
mod filters;
pub mod help;
pub mod kernel;
mod live;
mod once;
pub mod probe;
pub mod record;
pub mod replay;
pub mod report;
pub mod run;
mod screen;
pub mod serve;
pub mod watch;
