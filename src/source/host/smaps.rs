//! Sorts a process's resident pages by what is mapped. Reading `smaps` is slow, and holds the job's memory-map lock.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    ops::Range,
};

use object::{
    Endianness, ReadCache,
    elf::{FileHeader64, PT_LOAD},
    read::elf::{FileHeader, ProgramHeader},
};
use rustc_hash::FxHashMap;

use super::{
    kib_field,
    mapping::{Mapping, classify},
    open_plain, proc_text,
};
use crate::model::{
    event::{Aliases, Mapped, MappingKind, Mappings},
    units::Bytes,
};

/// The size and alignment of each heap of glibc's other arenas.
const ARENA: u64 = 64 << 20;
/// The usual size of a thread's stack.
const STACK: u64 = 8 << 20;
/// A path is at most 4,096 bytes, each of which may be escaped to four.
const LONGEST_LINE: u64 = 32 << 10;
/// Below this, a library's zeroed data is not worth checking against its file.
const SMALL_BSS: Bytes = Bytes::mib(1);

/// The segments of a library overlap by a page or so in its file, which is not worth a correction.
const LEAST_ALIASED: Bytes = Bytes::mib(1);

/// `None` if we may not read it, or the process went meanwhile.
pub fn survey(pid: u32) -> Option<Mappings> {
    let file = File::open(format!("/proc/{pid}/smaps"));
    let file = file.inspect_err(|error| log::debug!("cannot read the mappings of {pid}: {error}")).ok()?;
    let bss_size = |path: &str| bss_size(open_plain(format!("/proc/{pid}/root{path}"))?);
    let mut mappings = read(BufReader::with_capacity(64 << 10, file), bss_size).ok()?;
    // An exit ends the file early, with no error; `status` then has no sizes.
    let status = proc_text(pid, "status")?;
    kib_field(&status, "VmSize:")?;
    mappings.high_water = kib_field(&status, "VmHWM:");
    (!mappings.parts.is_empty()).then_some(mappings)
}

fn bss_size(file: File) -> Option<Bytes> {
    let data = ReadCache::new(file);
    let header = FileHeader64::<Endianness>::parse(&data).ok()?;
    let endian = header.endian().ok()?;
    let loaded = header.program_headers(endian, &data).ok()?.iter().filter(|part| part.p_type(endian) == PT_LOAD);
    let size: Bytes = loaded.map(|part| Bytes(part.p_memsz(endian)) - Bytes(part.p_filesz(endian))).sum();
    Some(Bytes(size.0.checked_next_multiple_of(procfs::page_size())?))
}

#[derive(Default)]
struct SmapsRegion {
    mapping: Mapping,
    resident: Bytes,
    pss: Bytes,
    anonymous: Bytes,
    private: Bytes,
    /// Mapped with `MAP_NORESERVE`, as arenas are by some versions of glibc.
    unreserved: bool,
}

impl SmapsRegion {
    fn is_private_data(&self) -> bool {
        self.mapping.path.is_empty() && self.mapping.access == *b"rw-p"
    }

    fn is_closed(&self) -> bool {
        self.mapping.path.is_empty() && self.mapping.access == *b"---p"
    }

    /// An arena starts at a boundary. The kernel may merge it with a thread's stack just below, which follows a guard.
    fn bytes_that_may_start_an_arena(&self, previous: &Self) -> Option<Bytes> {
        let Mapping { start, end, .. } = self.mapping;
        let boundary = start.checked_next_multiple_of(ARENA).filter(|&boundary| boundary < end)?;
        let below = if previous.is_closed() && previous.mapping.end == start { STACK } else { 0 };
        (boundary - start <= below).then(|| self.resident.min(Bytes(end - boundary)))
    }

    /// An arena is filled to the next boundary, either by itself or by the part not yet opened for use.
    fn may_end_an_arena(&self, next: &Self) -> bool {
        let (end, rest) = (self.mapping.end, &next.mapping);
        let full = end.is_multiple_of(ARENA) && self.unreserved;
        full || next.is_closed() && rest.start == end && Some(rest.end) == end.checked_next_multiple_of(ARENA)
    }

    /// The loader puts an object's zeroed data straight after its writable part.
    fn may_be_bss_of(&self, previous: &Self) -> bool {
        let file = &previous.mapping;
        self.is_private_data()
            && !self.unreserved
            && file.path.starts_with('/')
            && file.access == *b"rw-p"
            && file.end == self.mapping.start
    }
}

#[derive(Default)]
struct FilePages {
    resident: Bytes,
    /// Written to, and so no longer the file's.
    copied: Bytes,
    bss: Bytes,
    runs: bool,
}

/// One mapping of a file, by its place in the file.
struct FileView {
    offsets: Range<u64>,
    resident: Bytes,
    pss: Bytes,
}

/// Adds up what is mapped more than once among the views of one file.
fn add_aliases(views: &mut [FileView], aliases: &mut Aliases) {
    views.sort_unstable_by_key(|view| view.offsets.start);
    let mut reached = 0;
    let overlaps_those_before = |a: &FileView, b: &FileView| {
        reached = reached.max(a.offsets.end);
        b.offsets.start < reached
    };
    for group in views.chunk_by(overlaps_those_before) {
        let covered = group.iter().map(|view| view.offsets.end).max().unwrap_or(0) - group[0].offsets.start;
        let mapped =
            group.iter().map(|view| Bytes(view.offsets.end - view.offsets.start)).sum::<Bytes>() - Bytes(covered);
        // PSS splits a page among all its mappings, so it adds up to the distinct pages, unless other processes map
        // them too. There are then still at least as many as the fullest view has.
        let fullest = group.iter().map(|view| view.resident).max().unwrap_or_default();
        let distinct = group.iter().map(|view| view.pss).sum::<Bytes>().max(fullest);
        if mapped >= LEAST_ALIASED {
            aliases.mapped += mapped;
            aliases.resident += (group.iter().map(|view| view.resident).sum::<Bytes>() - distinct).min(mapped);
        }
    }
}

#[derive(Default)]
struct MappingTally {
    mappings: Mappings,
    files: FxHashMap<String, FilePages>,
    /// By device and inode. Anonymous shared memory has those too, and the same path for every segment.
    views: FxHashMap<(u64, u64), Vec<FileView>>,
    arenas: Bytes,
    /// The part of `anonymous` that has followed on from an arena's boundary. NumPy's `madvise` splits an arena in pieces.
    arena_so_far: Option<Bytes>,
    anonymous: Bytes,
}

impl MappingTally {
    fn add(&mut self, previous: &SmapsRegion, region: &SmapsRegion, next: &SmapsRegion) {
        let (path, bytes) = (region.mapping.path.as_str(), region.resident);
        self.mappings.resident.total += bytes;
        self.mappings.resident.anonymous += region.anonymous.min(bytes);
        self.mappings.shared_anonymous += region.anonymous.min(bytes) - region.private;
        let Mapping { start, end, offset, device, inode, access, .. } = region.mapping;
        // The offsets in a driver's file do not name pages, and the loader's gaps cannot be read.
        if inode != 0 && access[0] == b'r' && !path.starts_with("/dev/nvidia") && path != "/dev/dxg" {
            let offsets = offset..offset.saturating_add(end.saturating_sub(start));
            self.views.entry((device, inode)).or_default().push(FileView { offsets, resident: bytes, pss: region.pss });
        }
        let follows_on = previous.mapping.end == start && previous.unreserved == region.unreserved;
        let arena = self.arena_so_far.take().filter(|_| follows_on).map(|earlier| earlier + bytes);
        let arena = arena.or(region.bytes_that_may_start_an_arena(previous)).filter(|_| region.is_private_data());
        if path == "[heap]" || path.ends_with("malloc arena]") {
            self.arenas += bytes;
        } else if let Some(arena) = arena.filter(|_| region.may_end_an_arena(next)) {
            self.anonymous = self.anonymous + bytes - arena;
            self.arenas += arena;
        } else if arena.is_none() && region.may_be_bss_of(previous) {
            self.files.entry(previous.mapping.path.clone()).or_default().bss += bytes;
        } else if path.starts_with('/') || path.starts_with("[anon_shmem:") {
            let file = self.files.entry(path.to_owned()).or_default();
            file.resident += bytes;
            file.copied += region.anonymous.min(bytes);
            file.runs |= region.mapping.access[2] == b'x';
        } else {
            self.anonymous += bytes;
            self.arena_so_far = arena;
        }
    }

    fn finish(mut self, bss_size: impl Fn(&str) -> Option<Bytes>) -> Mappings {
        self.views.values_mut().for_each(|views| add_aliases(views, &mut self.mappings.aliases));
        let mut parts = BTreeMap::<_, Bytes>::new();
        for (path, file) in self.files {
            let (kind, name) = classify(&path, file.runs);
            let bss = match file.bss {
                _ if !file.runs => Bytes::ZERO,
                // The kernel merges it with any anonymous neighbour, which may be a large tensor.
                large if large > SMALL_BSS => large.min(bss_size(&path).unwrap_or(SMALL_BSS)),
                small => small,
            };
            let copied =
                if matches!(kind, MappingKind::Weights | MappingKind::File) { file.copied } else { Bytes::ZERO };
            *parts.entry((kind, name)).or_default() += file.resident - copied + bss;
            self.anonymous += file.bss - bss + copied;
        }
        parts.insert((MappingKind::Arena, String::new()), self.arenas);
        parts.insert((MappingKind::Anonymous, String::new()), self.anonymous);
        let held = parts.into_iter().filter(|(_, bytes)| *bytes > Bytes::ZERO);
        Mappings { parts: held.map(|((kind, name), bytes)| Mapped { kind, name, bytes }).collect(), ..self.mappings }
    }
}

fn read(mut input: impl BufRead, bss_size: impl Fn(&str) -> Option<Bytes>) -> io::Result<Mappings> {
    let mut tally = MappingTally::default();
    let [mut previous, mut current, mut next] = <[SmapsRegion; 3]>::default();
    let mut line = Vec::new();
    while input.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? > 0 {
        let size = |name: &[u8]| {
            let digits = line.strip_prefix(name)?.trim_ascii().strip_suffix(b" kB")?;
            Some(Bytes(str::from_utf8(digits).ok()?.parse::<u64>().ok()?.saturating_mul(1024)))
        };
        // Fields start with a capital, and addresses never do.
        if !line[0].is_ascii_uppercase() {
            if let Some(mapping) = Mapping::parse(&line) {
                tally.add(&previous, &current, &next);
                (previous, current, next) = (current, next, SmapsRegion { mapping, ..SmapsRegion::default() });
            }
        } else if let Some(bytes) = size(b"Rss:") {
            next.resident = bytes;
        } else if let Some(bytes) = size(b"Pss:") {
            next.pss = bytes;
            *tally.mappings.pss.get_or_insert_default() += bytes;
        } else if let Some(bytes) = size(b"Private_Clean:").or_else(|| size(b"Private_Dirty:")) {
            next.private += bytes;
            *tally.mappings.private.get_or_insert_default() += bytes;
        } else if let Some(bytes) = size(b"Anonymous:") {
            next.anonymous = bytes;
        } else if let Some(flags) = line.strip_prefix(b"VmFlags:") {
            next.unreserved = flags.split(u8::is_ascii_whitespace).any(|flag| flag == b"nr");
        }
        line.clear();
    }
    tally.add(&previous, &current, &next);
    tally.add(&current, &next, &SmapsRegion::default());
    Ok(tally.finish(bss_size))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Addresses and sizes are in MiB.
    fn region(span: std::ops::Range<u64>, access: &str, path: &str, resident: u64, anonymous: u64) -> String {
        let (start, end, resident, anonymous) = (span.start << 20, span.end << 20, resident << 10, anonymous << 10);
        format!(
            "{start:x}-{end:x} {access} 00000000 00:00 0      {path}\n\
             Rss:  {resident} kB\nPss:  {resident} kB\nPss_Dirty:  4 kB\nAnonymous:  {anonymous} kB\nVmFlags: rd wr\n"
        )
    }

    fn parts(regions: &[String]) -> Vec<(MappingKind, String, u64)> {
        let mappings = read(regions.concat().as_bytes(), |_| Some(Bytes::mib(3))).unwrap();
        mappings.parts.into_iter().map(|part| (part.kind, part.name, part.bytes.0 >> 20)).collect()
    }

    #[test]
    fn a_library_takes_its_zeroed_data_but_not_the_tensor_merged_with_it() {
        let found = parts(&[
            region(1..2, "r--p", "/my libs/libx.so (deleted)", 1, 0),
            region(2..8, "r-xp", "/my libs/libx.so (deleted)", 5, 0),
            region(8..9, "rw-p", "/my libs/libx.so (deleted)", 1, 1),
            region(9..412, "rw-p", "", 403, 403),
        ]);
        assert_eq!(found, [(MappingKind::Library, "libx.so".into(), 10), (MappingKind::Anonymous, String::new(), 400)]);
    }

    #[test]
    fn an_arena_in_pieces_is_not_the_zeroed_data_of_the_library_below_it() {
        for flags in ["rd wr nr", "rd wr"] {
            let piece = |range, mib| region(range, "rw-p", "", mib, mib).replace("rd wr", flags);
            let library = [region(62..63, "r-xp", "/libx.so", 1, 0), region(63..64, "rw-p", "/libx.so", 1, 1)];
            let arena = [piece(64..66, 2), piece(66..74, 8), region(74..128, "---p", "", 0, 0)];
            let found = parts(&[&library[..], &arena].concat());
            assert!(found.contains(&(MappingKind::Arena, String::new(), 10)), "{found:?}");
        }
    }

    #[test]
    fn an_arena_is_told_from_the_stack_merged_with_it_but_a_tensor_across_a_boundary_is_none() {
        let found = parts(&[
            region(55..56, "---p", "", 0, 0),
            region(56..66, "rw-p", "", 3, 3),
            region(66..74, "rw-p", "", 8, 8),
            region(74..128, "---p", "", 0, 0),
            region(128..129, "---p", "", 0, 0),
            region(129..224, "rw-p", "", 95, 95),
            region(224..256, "---p", "", 0, 0),
        ]);
        assert_eq!(found, [(MappingKind::Arena, String::new(), 10), (MappingKind::Anonymous, String::new(), 96)]);
    }

    #[test]
    fn arenas_are_known_by_their_shape() {
        let found = parts(&[
            region(1..3, "rw-p", "[heap]", 2, 2),
            region(64..70, "rw-p", "", 6, 6),
            region(70..74, "rw-p", "", 4, 4),
            region(74..128, "---p", "", 0, 0),
            region(192..256, "rw-p", "", 64, 64).replace("rd wr", "rd wr nr"),
            region(320..384, "rw-p", "", 60, 60),
            region(449..450, "rw-p", "", 1, 1),
            region(450..512, "---p", "", 0, 0),
        ]);
        assert_eq!(found, [(MappingKind::Arena, String::new(), 76), (MappingKind::Anonymous, String::new(), 61)]);
    }

    #[test]
    fn weights_that_were_written_to_are_no_longer_the_files() {
        let found = parts(&[region(1..51, "rw-p", "/m/a.safetensors", 50, 20), region(51..52, "rw-p", "", 1, 1)]);
        let weights = (MappingKind::Weights, "a.safetensors".into(), 30);
        assert_eq!(found, [weights, (MappingKind::Anonymous, String::new(), 21)]);
    }

    #[test]
    fn our_own_pages_are_all_placed() {
        let mappings = survey(std::process::id()).unwrap();
        assert_eq!(mappings.parts.iter().map(|part| part.bytes).sum::<Bytes>(), mappings.resident.total);
        assert!(mappings.parts.iter().any(|part| part.kind == MappingKind::Library && part.name.starts_with("libc")));
    }

    fn any_line() -> impl Strategy<Value = Vec<u8>> {
        let address = || prop_oneof![any::<u64>(), (0..8u64).prop_map(|n| n * ARENA / 2), Just(u64::MAX)];
        let path = "(|\\[heap\\]|/a.so|/dev/zero|/m.gguf|/x/models/blobs/sha256é{20}|/\\PC{0,9})";
        let header = (address(), address(), "(rw-p|---p|r-xp|r)", path)
            .prop_map(|(start, end, access, path)| format!("{start:x}-{end:x} {access} 0 0:0 0 {path}\n"));
        let size = ("(Rss|Pss|Anonymous)", prop_oneof![0..9_000u64, any::<u64>()])
            .prop_map(|(name, size)| format!("{name}: {size} kB\n"));
        prop_oneof![
            3 => header.prop_map(String::into_bytes),
            4 => size.prop_map(String::into_bytes),
            1 => Just(b"VmFlags: nr\n".to_vec()),
            1 => prop::collection::vec(any::<u8>(), 0..40),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_input_gives_parts_that_add_up(lines in prop::collection::vec(any_line(), 0..40)) {
            let mappings = read(lines.concat().as_slice(), |_| None).unwrap();
            prop_assert_eq!(mappings.parts.iter().map(|part| part.bytes).sum::<Bytes>(), mappings.resident.total);
            prop_assert!(mappings.resident.anonymous <= mappings.resident.total);
        }
    }
}
