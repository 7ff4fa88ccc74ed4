//! Joins the sources to the ledger: for a traced job in a process of its own, and for the live view on a thread.

pub mod attached;
mod baselines;
pub mod control;
mod crash;
mod event_loop;
mod inspections;
pub mod job;
pub mod job_log;
pub mod live;
mod measures;
mod options;
mod recorder;
mod release;
pub mod requests;
mod start;
mod waiting;

pub use self::{options::Options, start::serve};
