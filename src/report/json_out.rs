//! Writing JSON: anonymous objects, lists that are streamed, and escaping that is safe for terminals and pages.

use std::io::{self, BufWriter, Write};

use serde::{Serialize, Serializer};

use crate::model::text::printable;

/// An object with its keys in the order written.
macro_rules! object {
    ($($key:ident: $value:expr),* $(,)?) => {{
        #[allow(non_camel_case_types)]
        mod shape {
            #[derive(serde::Serialize)]
            pub struct Object<$($key),*> { $(pub $key: $key),* }
        }
        shape::Object { $($key: $value),* }
    }};
}
pub(super) use object;

/// A list that is computed while it is written, so that a long one is never whole in memory.
pub struct Lazy<F>(pub F);

impl<F: Fn() -> I, I: Iterator<Item: Serialize>> Serialize for Lazy<F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0())
    }
}

/// An object whose keys are chosen at run time, and written in the order given.
pub struct Keys<T>(pub Vec<(&'static str, T)>);

impl<T: Serialize> Serialize for Keys<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

/// The keys of two objects in one.
pub struct Joined<A, B>(pub A, pub B);

impl<A: Serialize, B: Serialize> Serialize for Joined<A, B> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Flat<A, B> {
            #[serde(flatten)]
            first: A,
            #[serde(flatten)]
            second: B,
        }
        Flat { first: &self.0, second: &self.1 }.serialize(serializer)
    }
}

/// Indented, with a last newline, and with no character that could act on a terminal or end a `<script>`.
pub fn write_json(out: impl Write, value: &impl Serialize) -> io::Result<()> {
    let mut out = Inert(BufWriter::new(out));
    serde_json::to_writer_pretty(&mut out, value)?;
    writeln!(out)?;
    out.flush()
}

/// What `write_json` writes.
pub fn json_text(value: &impl Serialize) -> String {
    let mut bytes = Vec::new();
    if let Err(error) = write_json(&mut bytes, value) {
        log::warn!("cannot write JSON: {error}");
        return String::new();
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Escapes what `serde_json` leaves raw. Such characters can only be inside strings, which come in whole characters.
struct Inert<W>(W);

impl<W: Write> Write for Inert<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.iter().all(|&byte| byte != b'<' && byte <= b'~') {
            return self.0.write(bytes);
        }
        for c in String::from_utf8_lossy(bytes).chars() {
            if c == '<' || (c > '~' && printable(c.encode_utf8(&mut [0; 4])).starts_with('\\')) {
                write!(self.0, "\\u{:04x}", u32::from(c))?;
            } else {
                write!(self.0, "{c}")?;
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
