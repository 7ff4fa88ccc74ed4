//! The screen. `state` is what the user chose, `panels` draw it, and `screen` runs both on a terminal.

mod draw;
mod feed;
mod input;
mod keys;
mod news;
mod output;
mod panels;
mod screen;
mod state;
mod terminal;
#[cfg(test)]
mod tests;

pub use self::{
    draw::Theme,
    feed::Feed,
    news::{Ending, ProbeNews},
    screen::Screen,
    state::{Request, Source},
};
