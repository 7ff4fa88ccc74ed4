//! A job's output as plain lines: escape sequences are dropped, and a progress bar keeps only its latest state.

use std::{borrow::Cow, collections::VecDeque};

const MOST_LINES: usize = 2_000;
const LONGEST_LINE: usize = 1_000;

#[derive(Default)]
pub struct Output {
    finished: VecDeque<String>,
    current: Vec<u8>,
    /// After a carriage return, the next character starts the line again.
    returned: bool,
    escape: Escape,
}

#[derive(Clone, Copy, Default)]
enum Escape {
    #[default]
    Outside,
    Begun,
    /// `ESC [`, up to a letter.
    Control,
    /// `ESC ]` and its kin, up to a bell or another escape.
    Text,
}

impl Output {
    pub fn add(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.escape = match (self.escape, byte) {
                (_, b'\n') => {
                    self.finish_line();
                    Escape::Outside
                }
                (_, 0x1b) | (Escape::Begun, 0x20..=0x2f) => Escape::Begun,
                (Escape::Begun, b'[') | (Escape::Control, 0x20..=0x3f) => Escape::Control,
                (Escape::Text, 0x07) => Escape::Outside,
                (Escape::Begun, b']' | b'P' | b'_' | b'^') | (Escape::Text, _) => Escape::Text,
                (Escape::Begun | Escape::Control, _) => Escape::Outside,
                (Escape::Outside, _) => {
                    self.put(byte);
                    Escape::Outside
                }
            };
        }
    }

    pub fn lines(&self) -> impl DoubleEndedIterator<Item = Cow<'_, str>> {
        let unfinished = (!self.current.is_empty()).then(|| String::from_utf8_lossy(&self.current));
        self.finished.iter().map(|line| Cow::from(line.as_str())).chain(unfinished)
    }

    fn put(&mut self, byte: u8) {
        if byte == b'\r' {
            self.returned = true;
            return;
        }
        if std::mem::take(&mut self.returned) {
            self.current.clear();
        }
        match byte {
            0x08 => drop(self.current.pop()),
            _ if self.current.len() >= LONGEST_LINE => {}
            b'\t' => self.current.resize((self.current.len() / 8 + 1) * 8, b' '),
            _ if byte.is_ascii_control() => {}
            _ => self.current.push(byte),
        }
    }

    fn finish_line(&mut self) {
        if self.finished.len() >= MOST_LINES {
            self.finished.pop_front();
        }
        self.finished.push_back(String::from_utf8_lossy(&self.current).into_owned());
        self.current.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_go_and_a_progress_bar_keeps_its_last_state_however_the_bytes_are_cut() {
        let bytes = "\x1b[1;31mred\x1b[0m\r\n\x1b]0;title\x07a\tb\x1b(B\n 10%\r 55%\r100% é".as_bytes();
        for size in 1..bytes.len() {
            let mut output = Output::default();
            bytes.chunks(size).for_each(|chunk| output.add(chunk));
            assert_eq!(output.lines().collect::<Vec<_>>(), ["red", "a       b", "100% é"]);
        }
    }

    #[test]
    fn endless_output_takes_bounded_memory() {
        let mut output = Output::default();
        output.add(&b"line\n".repeat(3 * MOST_LINES));
        output.add(&b"x".repeat(5 * LONGEST_LINE));
        assert_eq!(output.lines().count(), MOST_LINES + 1);
        assert_eq!(output.lines().next_back().map(|line| line.len()), Some(LONGEST_LINE));
    }
}
