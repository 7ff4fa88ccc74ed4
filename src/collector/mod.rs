//! Joins the sources to the ledger: for a traced job in a process of its own, and for the live view on a thread.

mod baselines;
pub mod control;
mod event_loop;
pub mod job;
pub mod live;
mod options;
mod recorder;
mod start;

pub use self::{options::Options, start::serve};
