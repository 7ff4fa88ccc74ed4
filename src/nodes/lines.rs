//! A node's messages as short lines of text.
//!
//! Launchers wait for a newline, tear long lines, put labels before them, and let banners in between. Lines that carry
//! a marker pass through all of that. They hold one Zstandard stream of `MessagePack`, in Base64.

use std::io::{self, Write};

use anyhow::{Context, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Serialize, de::DeserializeOwned};
use zstd::stream::write::{Decoder, Encoder};

const HELLO: &str = "vramscope-node ";
/// Before each line of a message but the last, and before the last.
const MORE: &str = "vramscope+";
const LAST: &str = "vramscope=";
const BYTES_A_LINE: usize = 720;
const LARGEST_MESSAGE: usize = 256 << 20;

/// A node's first line. Both ends must be of one version, since messages are not a stored format.
pub fn hello() -> String {
    format!("{HELLO}{}", env!("CARGO_PKG_VERSION"))
}

pub struct Sender<W> {
    out: W,
    stream: Encoder<'static, Vec<u8>>,
}

impl<W: Write> Sender<W> {
    pub fn new(out: W) -> io::Result<Self> {
        let mut stream = Encoder::new(Vec::new(), 3)?;
        stream.window_log(19)?;
        Ok(Self { out, stream })
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.stream.write_all(&rmp_serde::to_vec_named(message).map_err(io::Error::other)?)?;
        self.stream.flush()?;
        let (packed, mut text) = (std::mem::take(self.stream.get_mut()), String::new());
        let mut parts = packed.chunks(BYTES_A_LINE).peekable();
        while let Some(part) = parts.next() {
            text.extend([if parts.peek().is_some() { MORE } else { LAST }, &STANDARD.encode(part), "\n"]);
        }
        self.out.write_all(text.as_bytes())?;
        self.out.flush()
    }
}

pub enum Line<T> {
    Hello,
    Message(T),
    /// A part of a message.
    Part,
    /// The launcher's own, or a banner.
    Other,
}

pub struct Receiver(Decoder<'static, Vec<u8>>);

impl Receiver {
    pub fn new() -> io::Result<Self> {
        Decoder::new(Vec::new()).map(Self)
    }

    pub fn read<T: DeserializeOwned>(&mut self, line: &str) -> anyhow::Result<Line<T>> {
        if let Some((_, version)) = line.trim_end().split_once(HELLO) {
            let own = env!("CARGO_PKG_VERSION");
            ensure!(version == own, "has another version of vramscope, {version}; install {own} there");
            return Ok(Line::Hello);
        }
        let marked = |marker| line.trim_end().split_once(marker).map(|(_, part)| (marker, part));
        let Some((marker, part)) = marked(LAST).or_else(|| marked(MORE)) else { return Ok(Line::Other) };
        let mut unpack = || {
            self.0.write_all(&STANDARD.decode(part)?)?;
            self.0.flush()?;
            ensure!(self.0.get_ref().len() <= LARGEST_MESSAGE, "a message is too long");
            Ok(if marker == MORE {
                Line::Part
            } else {
                Line::Message(rmp_serde::from_slice(&std::mem::take(self.0.get_mut()))?)
            })
        };
        unpack().context("its answer is garbled")
    }
}
