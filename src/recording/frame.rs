//! The file's header and its checksummed frames, and how to find the next frame after damage.

use anyhow::{bail, ensure};

const MAGIC: &[u8; 14] = b"\x89vramscope\r\n\x1a\n";
const VERSION: u16 = 1;
const FILE_HEADER: usize = MAGIC.len() + 2;
const SYNC: &[u8; 4] = b"\xf5VRS";
const FRAME_HEADER: usize = 25;
/// The most that a frame may hold, packed or unpacked.
pub const LARGEST_FRAME: usize = 2 << 20;

pub const CHECKPOINT: u8 = 1;
pub const ENTRIES: u8 = 2;
pub const SUMMARY: u8 = 3;

/// Whether a file that starts with these bytes is a recording, however short it was cut.
pub fn is_recording(first_bytes: &[u8]) -> bool {
    !first_bytes.is_empty() && first_bytes.iter().zip(MAGIC).all(|(byte, magic)| byte == magic)
}

pub fn file_header() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes()].concat()
}

#[derive(Clone, Debug)]
pub struct Frame {
    pub kind: u8,
    /// Wraps around.
    pub segment: u16,
    /// How many frames of entries its segment has before it.
    pub index: u16,
    pub unpacked: usize,
    pub payload: Vec<u8>,
}

impl Frame {
    pub fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend(SYNC);
        out.push(self.kind);
        out.extend(self.segment.to_le_bytes());
        out.extend(self.index.to_le_bytes());
        out.extend((self.payload.len() as u32).to_le_bytes());
        out.extend((self.unpacked as u32).to_le_bytes());
        out.extend(crc32fast::hash(&self.payload).to_le_bytes());
        out.extend(crc32fast::hash(&out[start..]).to_le_bytes());
        out.extend(&self.payload);
    }
}

#[derive(Clone, Debug)]
pub enum Piece {
    Frame(Frame),
    Damage,
    /// A frame that declares more than `LARGEST_FRAME`.
    Oversized,
}

enum Parsed {
    Whole(Frame),
    Incomplete,
    Bad(Piece),
}

fn parse(bytes: &[u8]) -> Parsed {
    if !bytes.iter().zip(SYNC).all(|(byte, sync)| byte == sync) {
        return Parsed::Bad(Piece::Damage);
    }
    let Some((header, rest)) = bytes.split_first_chunk::<FRAME_HEADER>() else { return Parsed::Incomplete };
    let short = |at: usize| u16::from_le_bytes([header[at], header[at + 1]]);
    let long = |at: usize| u32::from(short(at)) | u32::from(short(at + 2)) << 16;
    if crc32fast::hash(&header[..21]) != long(21) {
        return Parsed::Bad(Piece::Damage);
    }
    let (packed, unpacked) = (long(9) as usize, long(13) as usize);
    if packed.max(unpacked) > LARGEST_FRAME {
        return Parsed::Bad(Piece::Oversized);
    }
    let Some(payload) = rest.get(..packed) else { return Parsed::Incomplete };
    if crc32fast::hash(payload) != long(17) {
        return Parsed::Bad(Piece::Damage);
    }
    Parsed::Whole(Frame { kind: header[4], segment: short(5), index: short(7), unpacked, payload: payload.to_vec() })
}

/// Cuts bytes, as they arrive, into frames and stretches of damage.
#[derive(Default)]
pub struct Scanner {
    buffer: Vec<u8>,
    at: usize,
    past_header: bool,
    in_damage: bool,
}

impl Scanner {
    pub fn feed(&mut self, bytes: &[u8]) -> anyhow::Result<()> {
        self.buffer.drain(..std::mem::take(&mut self.at));
        self.buffer.extend_from_slice(bytes);
        if self.past_header || self.buffer.is_empty() {
            return Ok(());
        }
        ensure!(is_recording(&self.buffer), "it is not a recording; `vramscope record` and `vramscope run` make them");
        if let Some(&[.., low, high]) = self.buffer.first_chunk::<FILE_HEADER>() {
            let version = u16::from_le_bytes([low, high]);
            if version > VERSION {
                bail!("format {version} is newer than this build supports ({VERSION}); upgrade vramscope");
            }
            (self.at, self.past_header) = (FILE_HEADER, true);
        }
        Ok(())
    }

    /// `at_end` says that no more bytes will come. A frame that the end cuts short is no damage.
    pub fn next(&mut self, at_end: bool) -> Option<Piece> {
        while self.past_header && self.at < self.buffer.len() {
            let rest = &self.buffer[self.at..];
            let next_sync = || memchr::memmem::find(&rest[1..], SYNC).map(|found| found + 1);
            let fault = match parse(rest) {
                Parsed::Whole(frame) => {
                    self.at += FRAME_HEADER + frame.payload.len();
                    self.in_damage = false;
                    return Some(Piece::Frame(frame));
                }
                // A disk that was full for a while leaves half a frame with whole ones after it.
                Parsed::Incomplete if at_end && next_sync().is_some() => Piece::Damage,
                Parsed::Incomplete => return None,
                Parsed::Bad(fault) => fault,
            };
            self.at += next_sync().unwrap_or_else(|| rest.len().saturating_sub(SYNC.len() - 1).max(1));
            if !std::mem::replace(&mut self.in_damage, true) {
                return Some(fault);
            }
        }
        None
    }
}
