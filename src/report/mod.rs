//! Explains a history.

pub mod change;
