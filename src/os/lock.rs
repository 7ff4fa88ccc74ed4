//! Taking a lock, whatever became of the thread that had it last.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A thread's panic is reported where it happens, and must not take the others with it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
