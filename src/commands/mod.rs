//! One module for each command, and a few for what they have in common.

pub mod attach;
pub mod cli;
pub mod collect;
pub mod completions;
pub mod demo;
pub mod detach;
mod diagnostics;
pub mod diff;
pub mod doctor;
mod filters;
pub mod help;
mod input;
pub mod inspect;
pub mod kernel;
mod many;
pub mod node;
mod once;
pub mod package;
pub mod park;
pub mod probe;
pub mod record;
pub mod release;
pub mod replay;
pub mod report;
pub mod resume;
pub mod run;
mod screen;
pub mod serve;
mod tasks;
pub mod watch;

use clap::builder::RangedI64ValueParser;
use textwrap::{Options, WordSeparator, WordSplitter};

const NO_THREAD: &str = "cannot start a thread; check `ulimit -u`";

/// To `kill`, a PID of 0, or one that is negative as an `i32`, would mean a whole group of processes.
fn pid_parser() -> RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=i64::from(i32::MAX))
}

/// Never splits a word, so that flags and paths can be copied.
fn wrap(text: &str, width: usize, first: &str, rest: &str) -> String {
    let options = Options::new(width).initial_indent(first).subsequent_indent(rest).break_words(false);
    textwrap::fill(text, options.word_separator(WordSeparator::AsciiSpace).word_splitter(WordSplitter::NoHyphenation))
}
