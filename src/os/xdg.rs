//! Where a user's own files go, by the XDG Base Directory Specification.

use std::{env, path::PathBuf};

pub fn cache() -> Option<PathBuf> {
    ours("XDG_CACHE_HOME", ".cache")
}

pub fn state() -> Option<PathBuf> {
    ours("XDG_STATE_HOME", ".local/state")
}

/// The folder itself, not one of ours inside it.
pub fn runtime() -> Option<PathBuf> {
    named("XDG_RUNTIME_DIR")
}

fn ours(variable: &str, in_home: &str) -> Option<PathBuf> {
    Some(named(variable).or_else(|| Some(named("HOME")?.join(in_home)))?.join("vramscope"))
}

/// A relative path is to be ignored.
fn named(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute())
}
