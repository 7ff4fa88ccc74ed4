//! An ELF object as it is loaded in another process.
//!
//! It is read from that process's memory, since its file may be in another mount namespace, or replaced by an upgrade.
//! The job controls every byte, so all sizes and loops have a limit.

use std::{fs::File, ops::Range, os::unix::fs::FileExt};

use super::Reason;

const PT_LOAD: u32 = 1;
const PT_DYNAMIC: u32 = 2;
const EXECUTABLE: u32 = 1;
const DT_HASH: u64 = 4;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_STRSZ: u64 = 10;
const DT_GNU_HASH: u64 = 0x6fff_fef5;
const LONGEST_READ: u64 = 16 << 20;
const LONGEST_CHAIN: usize = 4096;

/// The job's `/proc/PID/mem`.
pub struct Memory(pub File);

impl Memory {
    /// After an exec or an exit every read comes back empty, and a conclusion drawn from one is wrong.
    pub fn is_replaced(&self) -> bool {
        matches!(self.0.read_at(&mut [0], 0), Ok(0))
    }

    pub fn unless_replaced(&self, conclusion: Reason) -> Reason {
        if self.is_replaced() { Reason::Starting } else { conclusion }
    }

    pub fn bytes(&self, range: Range<u64>) -> Option<Vec<u8>> {
        let mut bytes = vec![0; range.end.checked_sub(range.start).filter(|&size| size <= LONGEST_READ)? as usize];
        self.0.read_exact_at(&mut bytes, range.start).ok().map(|()| bytes)
    }

    /// Up to `most` bytes: fewer where the mapping ends.
    pub fn some_bytes(&self, address: u64, most: usize) -> Vec<u8> {
        let mut bytes = vec![0; most];
        let length = self.0.read_at(&mut bytes, address).unwrap_or(0);
        bytes.truncate(length);
        bytes
    }

    fn array<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact_at(&mut bytes, address).ok().map(|()| bytes)
    }

    pub fn int(&self, address: u64) -> Option<u32> {
        self.array(address).map(u32::from_ne_bytes)
    }
}

pub fn int(bytes: &[u8], offset: usize) -> u32 {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |bytes| u32::from_ne_bytes(*bytes))
}

pub fn long(bytes: &[u8], offset: usize) -> u64 {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |bytes| u64::from_ne_bytes(*bytes))
}

/// The highest N of the versions `GLIBC_2.N` in a string table.
pub fn newest_glibc(names: &[u8]) -> u32 {
    let minor = |at: usize| {
        let digits = names[at + 8..].split(|byte| !byte.is_ascii_digit()).next()?;
        str::from_utf8(digits).ok()?.parse().ok()
    };
    memchr::memmem::find_iter(names, b"GLIBC_2.").filter_map(minor).max().unwrap_or(0)
}

#[derive(Clone)]
pub struct LoadedObject {
    /// What is added to the addresses in its file.
    pub bias: u64,
    pub code: Range<u64>,
    /// Its dynamic section: tags and values.
    dynamic: Vec<(u64, u64)>,
}

impl LoadedObject {
    /// `None` unless a 64-bit object with code starts at that address.
    pub fn at(memory: &Memory, start: u64) -> Option<Self> {
        let header = memory.array::<64>(start).filter(|header| header.starts_with(b"\x7fELF\x02"))?;
        let table = start.checked_add(long(&header, 32))?;
        let table = memory.bytes(table..table.checked_add(56 * u64::from(int(&header, 56) as u16))?)?;
        let segments = |kind| table.chunks_exact(56).filter(move |segment| int(segment, 0) == kind);
        let bias = start.wrapping_sub(long(segments(PT_LOAD).next()?, 16) & !0xfff);
        let span = |segment: &[u8]| {
            let start = bias.wrapping_add(long(segment, 16));
            start..start.wrapping_add(long(segment, 40))
        };
        let code = segments(PT_LOAD).filter(|segment| int(segment, 4) & EXECUTABLE != 0).map(span);
        let code = code.reduce(|first, later| first.start..later.end)?;
        let dynamic = segments(PT_DYNAMIC).next().and_then(|segment| memory.bytes(span(segment))).unwrap_or_default();
        let dynamic = dynamic.chunks_exact(16).map(|entry| (long(entry, 0), long(entry, 8)));
        Some(Self { bias, code, dynamic: dynamic.take_while(|&(tag, _)| tag != 0).collect() })
    }

    fn value(&self, wanted: u64) -> Option<u64> {
        self.dynamic.iter().find(|(tag, _)| *tag == wanted).map(|&(_, value)| value)
    }

    /// glibc adds the bias to these entries in place, unless the section is read-only.
    fn table(&self, tag: u64) -> Option<u64> {
        let address =
            self.value(tag).map(|value| if value < self.bias { value.wrapping_add(self.bias) } else { value });
        // Any user address is far below this, and what is added to it later cannot overflow.
        address.filter(|&address| address < 1 << 60)
    }

    pub fn names(&self, memory: &Memory) -> Option<Vec<u8>> {
        let start = self.table(DT_STRTAB)?;
        memory.bytes(start..start.checked_add(self.value(DT_STRSZ)?)?)
    }

    /// The bytes of a symbol that the object defines and exports.
    pub fn symbol(&self, memory: &Memory, name: &str) -> Option<Range<u64>> {
        let (symbols, names) = (self.table(DT_SYMTAB)?, self.table(DT_STRTAB)?);
        let wanted = [name.as_bytes(), &[0]].concat();
        self.same_hash(memory, name)?.into_iter().find_map(|index| {
            let symbol = memory.array::<24>(symbols + 24 * u64::from(index))?;
            let is_defined = int(&symbol, 4) >> 16 != 0;
            let start = self.bias.wrapping_add(long(&symbol, 8));
            (is_defined && memory.some_bytes(names + u64::from(int(&symbol, 0)), wanted.len()) == wanted)
                .then(|| start..start.saturating_add(long(&symbol, 16)))
        })
    }

    /// The indexes of the symbols in the hash bucket of `name`.
    fn same_hash(&self, memory: &Memory, name: &str) -> Option<Vec<u32>> {
        let word = |table: u64, index: u32| memory.int(table + 4 * u64::from(index));
        if let Some(table) = self.table(DT_GNU_HASH) {
            let (count, first, filter_words) = (word(table, 0)?, word(table, 1)?, word(table, 2)?);
            let buckets = table + 16 + 8 * u64::from(filter_words);
            let chains = buckets + 4 * u64::from(count);
            let start = word(buckets, object::elf::gnu_hash(name.as_bytes()).checked_rem(count)?)?;
            // A set low bit ends a chain.
            let next = |&index: &u32| (word(chains, index - first)? & 1 == 0).then(|| index.checked_add(1))?;
            let start = Some(start).filter(|&start| start != 0 && start >= first);
            return Some(std::iter::successors(start, next).take(LONGEST_CHAIN).collect());
        }
        let table = self.table(DT_HASH)?;
        let count = word(table, 0)?;
        let start = word(table + 8, object::elf::hash(name.as_bytes()).checked_rem(count)?);
        let chain = std::iter::successors(start, |&index| word(table + 8 + 4 * u64::from(count), index));
        Some(chain.take_while(|&index| index != 0).take(LONGEST_CHAIN).collect())
    }
}
