//! Unpacks gzip as it is read, and stops at a stream that was made to be far larger than it looks.

use std::io::{self, ErrorKind, Read};

use flate2::read::MultiGzDecoder;

use crate::model::units::Bytes;

/// The format reaches 1,032 to 1, with one byte repeated. Snapshots and logs stay far below this.
const HIGHEST_RATIO: u64 = 400;
/// What may come out at any ratio.
const ALLOWANCE: Bytes = Bytes::mib(16);

pub fn is_gzip(first: &[u8]) -> bool {
    first.starts_with(&[0x1f, 0x8b])
}

pub fn unpack(packed: impl Read) -> impl Read {
    Unpacked { decoder: MultiGzDecoder::new(Counted { inner: packed, count: 0 }), count: 0 }
}

struct Counted<R> {
    inner: R,
    count: u64,
}

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.inner.read(buffer).inspect(|&count| self.count += count as u64)
    }
}

struct Unpacked<R> {
    decoder: MultiGzDecoder<Counted<R>>,
    count: u64,
}

impl<R: Read> Read for Unpacked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.decoder.read(buffer).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => {
                io::Error::new(ErrorKind::UnexpectedEof, "its gzip stream is cut short; `zcat` gives what there is")
            }
            ErrorKind::InvalidInput => io::Error::other(format!("its gzip stream is damaged ({error})")),
            _ => error,
        })?;
        self.count += count as u64;
        if self.count > ALLOWANCE.0 + self.decoder.get_ref().count * HIGHEST_RATIO {
            return Err(io::Error::other(format!(
                "its gzip stream unpacks to over {HIGHEST_RATIO} times its size, which is the limit; \
                 if you trust it, pipe it in through `zcat`"
            )));
        }
        Ok(count)
    }
}
