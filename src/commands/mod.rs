//! One module for each command. Only these join the stages together.

pub mod collect;
pub mod completions;
pub mod demo;
pub mod diff;
pub mod doctor;
pub mod help;
pub mod kernel;
pub mod live;
pub mod once;
pub mod probe;
pub mod record;
pub mod replay;
pub mod report;
pub mod run;
pub mod screen;
pub mod serve;
pub mod watch;
