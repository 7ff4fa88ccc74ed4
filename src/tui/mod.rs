//! The screen. `state` is what the user chose, `panels` draw it, and `screen` runs both on a terminal.

mod draw;
mod feed;
mod input;
mod keys;
mod output;
mod panels;
mod screen;
mod sources;
mod state;
mod terminal;
#[cfg(test)]
mod tests;
mod wakeups;

pub use self::{
    draw::Theme,
    feed::{Feed, Update},
    screen::{Closer, Screen},
    sources::Sources,
    state::{Control, ReleaseProgress, ScreenRequest, Source},
    wakeups::{ProbeUpdate, ScreenExit},
};

/// The topic of the notice that says why a [`ScreenRequest::Inspect`] was not answered. The page of references shows it.
pub const INSPECT_TOPIC: &str = "inspect";
