//! What panels draw with. Nothing here knows about processes or pages.

mod canvas;
mod scale;
mod stack;
mod theme;

pub use self::{
    canvas::{Area, Canvas, Lane, width_of, wrap},
    scale::{Scale, mib, rough_time, short_time},
    stack::RISING,
    theme::{Ink, Theme},
};
