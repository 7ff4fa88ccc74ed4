//! State and panels together, over made-up histories, with no terminal.

mod bench;
mod first_screen;
mod layout;
mod modules;
mod pages;
mod panics;
mod peak_in_use;
mod references;
mod release;
mod robustness;
mod script;
mod time;

use std::sync::mpsc;

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::{buffer::Buffer, layout::Rect};

use self::script::{Script, UID};
use super::{
    Feed, Source, Theme, panels,
    state::{Reply, State},
};

const OWN_PID: u32 = 777;

struct Rig {
    feed: Feed,
    state: State,
    theme: Theme,
    buffer: Buffer,
}

impl Rig {
    fn new(source: Source, script: Script) -> Self {
        let feed = Feed::new(mpsc::channel().0);
        feed.push(script.records);
        let (state, theme) = (State::new(source, UID, OWN_PID), Theme::detect(false, |_| None));
        Self { feed, state, theme, buffer: Buffer::default() }.sized(80, 24)
    }

    fn sized(mut self, columns: u16, rows: u16) -> Self {
        self.buffer = Buffer::empty(Rect::new(0, 0, columns, rows));
        self.draw();
        self
    }

    fn draw(&mut self) {
        self.buffer.reset();
        panels::draw(&mut self.buffer, self.theme, &mut self.state, &self.feed.lock());
    }

    /// Presses a key for each character. Gives the reply to the last.
    fn press(&mut self, keys: &str) -> Option<Reply> {
        let mut reply = None;
        for key in keys.chars() {
            let code = match key {
                '↑' => KeyCode::Up,
                '↓' => KeyCode::Down,
                '←' => KeyCode::Left,
                '→' => KeyCode::Right,
                '⇱' => KeyCode::Home,
                '⇲' => KeyCode::End,
                '\n' => KeyCode::Enter,
                '\t' => KeyCode::Tab,
                '\x1b' => KeyCode::Esc,
                '\x03' => KeyCode::Char('c'),
                letter => KeyCode::Char(letter),
            };
            let modifiers = if key == '\x03' { KeyModifiers::CONTROL } else { KeyModifiers::NONE };
            reply = self.state.press(KeyEvent::new(code, modifiers), &self.feed.lock());
            self.draw();
        }
        reply
    }

    fn text(&self) -> String {
        let row = |cells: &[ratatui::buffer::Cell]| cells.iter().map(ratatui::buffer::Cell::symbol).collect::<String>();
        self.buffer.content.chunks(self.buffer.area.width.into()).map(row).collect::<Vec<_>>().join("\n")
    }

    /// Whether a row has these words, however they are spaced.
    fn has(&self, words: &str) -> bool {
        self.text().lines().any(|row| row.split_whitespace().collect::<Vec<_>>().join(" ").contains(words))
    }

    #[track_caller]
    fn shows(&self, phrases: &[&str]) {
        for words in phrases {
            assert!(self.has(words), "no {words:?} in\n{}", self.text());
        }
    }

    #[track_caller]
    fn hides(&self, words: &str) {
        assert!(!self.has(words), "{words:?} in\n{}", self.text());
    }
}
