//! Watching, on the real binary against the stand-in driver.

#[path = "../support/mod.rs"]
mod support;
