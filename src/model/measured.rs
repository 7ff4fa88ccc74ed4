//! What a span of a process's life needed: the answer to the Python package's `measure()`.

use serde::Serialize;

use super::{
    record::{Detail, Memory},
    units::Bytes,
};

/// Names an open span.
pub type SpanId = u64;

/// Bytes in use at the start of a span, at their highest, and at its end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Course {
    pub start: Bytes,
    pub peak: Bytes,
    pub end: Bytes,
}

/// One memory over one span.
#[derive(Clone, Debug, Default)]
pub struct Measured {
    pub memory: Memory,
    /// The highest total.
    pub peak: Bytes,
    pub in_use: Course,
    /// In use, less what the context and libraries hold. It has a peak of its own.
    pub own: Course,
    /// How much of the peak of `own` may be a cost of first use all the same.
    pub unsure: Bytes,
    /// What had grown since the start, at the peak of `own` and at the end.
    pub grown_at_peak: Detail,
    pub grown_at_end: Detail,
    /// Why the figures may be wrong.
    pub caveat: Option<&'static str>,
}
