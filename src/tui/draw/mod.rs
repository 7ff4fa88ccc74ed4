//! What panels draw with. Nothing here knows about processes or pages.

mod canvas;
mod scale;
mod stack;
mod theme;

pub use self::{
    canvas::{Area, Canvas, Lane, width_of, wrap},
    scale::{Scale, mib, short_time},
    theme::{Ink, Theme},
};
