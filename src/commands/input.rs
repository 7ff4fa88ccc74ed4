//! A file that a command was given: what kind it is, by its first bytes, and what it holds once it is unpacked.

#[cfg(test)]
mod fuzz;
mod gzip;

use std::{
    fs::File,
    io::{self, Cursor, ErrorKind, Read},
    path::Path,
};

use anyhow::{Context, bail};

use crate::{
    history::History,
    ledger,
    model::{record::Record, units::Bytes},
    recording,
    source::snapshot,
};

/// Enough to tell each kind by.
const FIRST_BYTES: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Empty,
    Recording,
    Snapshot,
    /// Perhaps a TensorRT log, which can start with anything.
    Other,
}

pub struct Input {
    pub name: String,
    pub kind: Kind,
    first: Vec<u8>,
    rest: Rest,
    is_brief: bool,
}

enum Rest {
    Plain(File),
    Packed(Box<dyn Read + Send>),
}

impl Input {
    /// `-` is standard input.
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let name = if path == Path::new("-") { "standard input".into() } else { path.display().to_string() };
        let (kind, first, rest) = sniff(path).with_context(|| format!("cannot read {name}"))?;
        Ok(Self { name, kind, first, rest, is_brief: false })
    }

    /// See `recording::read_briefly`.
    pub fn briefly(self) -> Self {
        Self { is_brief: true, ..self }
    }

    /// Whether it is a recording that is not packed, which may still be being written.
    pub fn can_grow(&self) -> bool {
        matches!((self.kind, &self.rest), (Kind::Recording | Kind::Empty, Rest::Plain(_)))
    }

    /// See `recording::follow`. It is for one that `can_grow`.
    pub fn follow(self, each: impl FnMut(Vec<Record>) -> bool) -> anyhow::Result<()> {
        let Rest::Plain(file) = self.rest else { bail!("cannot follow {}: it is packed", self.name) };
        recording::follow_from(&self.first, file, each).with_context(|| format!("cannot read {}", self.name))
    }

    pub fn into_bytes(self) -> impl Read {
        Cursor::new(self.first).chain(match self.rest {
            Rest::Plain(file) => Box::new(file) as Box<dyn Read>,
            Rest::Packed(unpacked) => unpacked,
        })
    }

    /// For a recording or a snapshot.
    pub fn read(self, each: &mut dyn FnMut(Record)) -> anyhow::Result<()> {
        let name = self.name.clone();
        let read = || match self.kind {
            Kind::Recording if self.is_brief => recording::read_briefly(UpToTheCut(self.into_bytes()), each),
            Kind::Recording | Kind::Empty => recording::read_from(UpToTheCut(self.into_bytes()), each),
            Kind::Snapshot => ledger::snapshot::records(snapshot::read(self.into_bytes())?, &name, each),
            Kind::Other => bail!(
                "it is not a recording or a PyTorch snapshot; `vramscope record` and `vramscope run` make recordings"
            ),
        };
        read().with_context(|| format!("cannot read {name}"))
    }

    pub fn into_history(self) -> anyhow::Result<History> {
        let mut history = History::default();
        self.read(&mut |record| history.apply(record))?;
        Ok(history)
    }
}

/// A recording that was cut short is read as far as it goes, and says so itself.
struct UpToTheCut<R>(R);

impl<R: Read> Read for UpToTheCut<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).or_else(|error| if error.kind() == ErrorKind::UnexpectedEof { Ok(0) } else { Err(error) })
    }
}

fn sniff(path: &Path) -> anyhow::Result<(Kind, Vec<u8>, Rest)> {
    let mut file = recording::open(path)?;
    let first = first_bytes(&mut file)?;
    if gzip::is_gzip(&first) {
        let mut unpacked = gzip::unpack(Cursor::new(first).chain(file));
        let first = first_bytes(&mut unpacked)?;
        return Ok((kind_of(&first)?, first, Rest::Packed(Box::new(unpacked))));
    }
    let kind = kind_of(&first)?;
    if kind == Kind::Snapshot {
        snapshot::check_size(Bytes(file.metadata()?.len()))?;
    }
    Ok((kind, first, Rest::Plain(file)))
}

fn first_bytes(input: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut first = Vec::new();
    input.take(FIRST_BYTES).read_to_end(&mut first)?;
    Ok(first)
}

fn kind_of(first: &[u8]) -> anyhow::Result<Kind> {
    Ok(match first {
        [] => Kind::Empty,
        _ if recording::is_recording(first) => Kind::Recording,
        _ if snapshot::is_pickle(first) => Kind::Snapshot,
        _ if gzip::is_gzip(first) => bail!("it was packed with gzip twice; pipe it in through `zcat`"),
        b"PK\x03\x04" => bail!("it is a zip archive, as torch.save() writes; unpack it, or save with pickle.dump()"),
        [0x28, 0xb5, 0x2f, 0xfd] => bail!("it is packed with Zstandard; pipe it in through `zstdcat`"),
        b"\xfd7zX" => bail!("it is packed with xz; pipe it in through `xzcat`"),
        [b'B', b'Z', b'h', b'1'..=b'9'] => bail!("it is packed with bzip2; pipe it in through `bzcat`"),
        _ => Kind::Other,
    })
}
