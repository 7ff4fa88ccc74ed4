//! Reads a recording from a file or a pipe, to its end or as it grows.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, ErrorKind, IsTerminal, Read},
    mem,
    os::fd::AsFd,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use nix::poll::{PollFd, PollFlags, poll};

use super::{
    decoder::Decoder,
    file::has_writer,
    frame::{self, Piece, Scanner},
};
use crate::model::record::{Origin, Record};

/// How much of a recording's end is read in full, by `effort`. What comes before is read from summaries.
const IN_FULL: usize = 48 << 20;
const CHUNK: usize = 256 << 10;
const LARGEST_BATCH: usize = 4_096;
const WAIT_MS: u8 = 50;
const HEARTBEAT: Duration = Duration::from_millis(300);

/// Opens a file to read; `-` is standard input.
pub fn open(path: &Path) -> anyhow::Result<File> {
    if path != Path::new("-") {
        return Ok(File::open(path)?);
    }
    ensure!(!io::stdin().is_terminal(), "standard input is a terminal; pipe a recording in, or name a file");
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

pub fn read(path: &Path, each: impl FnMut(Record)) -> anyhow::Result<()> {
    open(path).and_then(|file| read_from(file, each)).with_context(|| cannot_read(path))
}

pub fn read_from(input: impl Read, mut each: impl FnMut(Record)) -> anyhow::Result<()> {
    read_within(IN_FULL, input, &mut each)
}

/// Reads every sample, however long that takes: for sums over processes at one moment, which summaries blur.
pub fn read_in_full(path: &Path, mut each: impl FnMut(Record)) -> anyhow::Result<()> {
    open(path).and_then(|file| read_within(0, file, &mut each)).with_context(|| cannot_read(path))
}

/// Reads summaries wherever there are any, which is many times as fast. Peaks, marks, failures and steps are the same.
pub fn read_briefly(input: impl Read, each: &mut dyn FnMut(Record)) -> anyhow::Result<()> {
    Reader { is_brief: true, ..Reader::new(IN_FULL)? }.read(input, each)
}

/// Reads no more than it takes to find the first record. `None` until that is written.
pub fn origin_of(path: &Path) -> Option<Origin> {
    // A command line may be long.
    [1 << 10, 64 << 10].into_iter().find_map(|length| {
        let mut found = None;
        let _ = read_from(File::open(path).ok()?.take(length), |record| {
            if let Record::Start(origin) = record {
                found = Some(origin);
            }
        });
        found
    })
}

/// `in_full` is as `IN_FULL`, but 0 reads everything in full: with no frames held back, each is decoded before the
/// summary that could stand in for it has come.
pub(super) fn read_within(in_full: usize, input: impl Read, each: &mut dyn FnMut(Record)) -> anyhow::Result<()> {
    Reader::new(in_full)?.read(input, each)
}

/// Gives what is there and then what comes, until the end, until the writer is gone, or until `each` says false.
/// While nothing comes, `each` gets an empty batch a few times a second.
pub fn follow(path: &Path, each: impl FnMut(Vec<Record>) -> bool) -> anyhow::Result<()> {
    open(path).and_then(|file| follow_from(&[], file, each)).with_context(|| cannot_read(path))
}

/// As `follow`, for a file whose `first` bytes have been read already.
pub fn follow_from(first: &[u8], file: File, mut each: impl FnMut(Vec<Record>) -> bool) -> anyhow::Result<()> {
    tail(first, file, &mut Batches { each: &mut each, batch: Vec::new(), sent: Instant::now(), wanted: true })
}

fn cannot_read(path: &Path) -> String {
    if path == Path::new("-") { "cannot read standard input".into() } else { format!("cannot read {}", path.display()) }
}

fn tail(first: &[u8], mut file: File, batches: &mut Batches) -> anyhow::Result<()> {
    let is_pipe = !file.metadata()?.is_file();
    let mut reader = Reader::new(IN_FULL)?;
    reader.scanner.feed(first)?;
    let (mut writer_gone, mut caught_up) = (is_pipe, Instant::now());
    while batches.wanted && !reader.decoder.ended() {
        let each = &mut |record| batches.push(record);
        let ready = !is_pipe || poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLIN)], WAIT_MS).unwrap_or(0) > 0;
        let count = if ready { Some(reader.take_from(&mut file, each)?) } else { None };
        let over = count == Some(0) && writer_gone;
        if count.unwrap_or(0) == 0 || (is_pipe && caught_up.elapsed() > 2 * HEARTBEAT) {
            reader.scan(over, each);
            reader.catch_up(each);
            caught_up = Instant::now();
        }
        if !batches.batch.is_empty() || batches.sent.elapsed() >= HEARTBEAT {
            batches.send();
        }
        if over {
            break;
        }
        if count == Some(0) && !reader.decoder.ended() {
            // One more read follows, for what it wrote just before it went.
            writer_gone = !has_writer(&file);
            if !writer_gone {
                thread::sleep(Duration::from_millis(WAIT_MS.into()));
            }
        }
    }
    Ok(())
}

struct Batches<'a> {
    each: &'a mut dyn FnMut(Vec<Record>) -> bool,
    batch: Vec<Record>,
    sent: Instant,
    wanted: bool,
}

impl Batches<'_> {
    fn push(&mut self, record: Record) {
        self.batch.push(record);
        if self.batch.len() >= LARGEST_BATCH {
            self.send();
        }
    }

    fn send(&mut self) {
        let batch = mem::take(&mut self.batch);
        self.wanted = self.wanted && (self.each)(batch);
        self.sent = Instant::now();
    }
}

/// Holds frames back, still packed, until it is known whether they are near the end.
struct Reader {
    chunk: Vec<u8>,
    scanner: Scanner,
    held: VecDeque<Piece>,
    effort: usize,
    in_full: usize,
    /// A summary is used as soon as it comes.
    is_brief: bool,
    decoder: Decoder,
}

/// About what a piece costs to hold and to decode. Packed bytes weigh more, for they are mostly samples.
fn effort(piece: &Piece) -> usize {
    size_of::<Piece>() + if let Piece::Frame(frame) = piece { frame.unpacked + 4 * frame.payload.len() } else { 0 }
}

impl Reader {
    fn new(in_full: usize) -> io::Result<Self> {
        let (scanner, decoder) = (Scanner::default(), Decoder::new()?);
        Ok(Self { chunk: vec![0; CHUNK], scanner, held: VecDeque::new(), effort: 0, in_full, is_brief: false, decoder })
    }

    fn read(mut self, mut input: impl Read, each: &mut dyn FnMut(Record)) -> anyhow::Result<()> {
        while self.take_from(&mut input, each)? > 0 {}
        self.scan(true, each);
        self.catch_up(each);
        Ok(())
    }

    fn take_from(&mut self, input: &mut dyn Read, each: &mut dyn FnMut(Record)) -> anyhow::Result<usize> {
        let count = loop {
            match input.read(&mut self.chunk) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                outcome => break outcome?,
            }
        };
        self.scanner.feed(&self.chunk[..count])?;
        self.scan(false, each);
        Ok(count)
    }

    fn scan(&mut self, at_end: bool, each: &mut dyn FnMut(Record)) {
        while let Some(piece) = self.scanner.next(at_end) {
            self.effort += effort(&piece);
            let is_due = self.is_brief && matches!(&piece, Piece::Frame(frame) if frame.kind == frame::SUMMARY);
            self.held.push_back(piece);
            while self.effort > if is_due { 0 } else { self.in_full } {
                self.release_oldest(each);
            }
        }
    }

    /// Passes over the oldest run of entries if its summary follows, and else decodes it.
    fn release_oldest(&mut self, each: &mut dyn FnMut(Record)) {
        let label =
            |piece: &Piece| if let Piece::Frame(frame) = piece { Some((frame.kind, frame.segment)) } else { None };
        let segment = self.held.front().and_then(label).map_or(0, |(_, segment)| segment);
        let run = self.held.iter().take_while(|piece| label(piece) == Some((frame::ENTRIES, segment))).count();
        let summarised = run > 0 && self.held.get(run).and_then(label) == Some((frame::SUMMARY, segment));
        for piece in self.held.drain(..run.max(1)) {
            self.effort -= effort(&piece);
            if !summarised {
                self.decoder.take(&piece, each);
            }
        }
    }

    fn catch_up(&mut self, each: &mut dyn FnMut(Record)) {
        self.effort = 0;
        self.held.drain(..).for_each(|piece| self.decoder.take(&piece, each));
    }
}
