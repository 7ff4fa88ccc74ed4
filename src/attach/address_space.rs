//! What is loaded where in the target: its libc, its dynamic loader, its allocators, and any tracer of ours.

use std::{collections::HashSet, fs::File, ops::Range};

use procfs::process::{LimitValue, Limits, MMPermissions, MMapPath, MemoryMap, MemoryMaps};

use super::{
    elf::{LoadedObject, newest_glibc},
    library::PREFIX,
    memory::{Memory, long},
    process::Process,
    refusal::Reason,
};

pub struct AddressSpace {
    pub memory: Memory,
    pub libc: LoadedObject,
    /// The minor version: 36 for glibc 2.36.
    pub glibc: u32,
    pub loader: LoadedObject,
    /// Part of libc from glibc 2.34.
    pub pthread: Option<LoadedObject>,
    /// The kernel's own code in the process.
    pub vdso: Option<Range<u64>>,
    /// Code that may run with `malloc`'s or the loader's data half changed.
    pub unsafe_code: Vec<Range<u64>>,
    /// `malloc` is not libc's, but that of a library such as jemalloc.
    pub has_other_allocator: bool,
    /// Our libraries, by name.
    pub tracers: Vec<(String, LoadedObject)>,
    /// The main thread's stack, down to the lowest address to which it may grow.
    pub main_stack: Range<u64>,
}

impl AddressSpace {
    pub fn survey(process: &Process, memory: File) -> Result<Self, Reason> {
        let memory = Memory(memory);
        let maps = process.parse::<MemoryMaps>("maps")?.0;
        let objects = objects(&memory, &maps)?;
        let defines = |object: &LoadedObject, name| object.symbol(&memory, name).is_some();

        let auxiliary = process.read("auxv")?;
        let given = |key| auxiliary.chunks_exact(16).find(|pair| long(pair, 0) == key).map(|pair| long(pair, 8));
        let (base, entry) = given(libc::AT_BASE).zip(given(libc::AT_ENTRY)).ok_or(Reason::Starting)?;
        // With no base, the program is static or is the loader itself, as in `ld.so ./program`.
        let is_loader =
            |object: &&LoadedObject| if base == 0 { object.code.contains(&entry) } else { object.bias == base };
        let loader = objects.iter().map(|(_, object)| object).find(is_loader).ok_or(Reason::Starting)?.clone();
        if !defines(&loader, "_rtld_global") {
            return Err(memory.unless_replaced(if base == 0 { Reason::Static } else { Reason::NotGlibc }));
        }
        // Mappings grow downwards, so the highest is the program's own where `dlmopen` has loaded more copies.
        let libc = objects.iter().rfind(|(_, object)| defines(object, "gnu_get_libc_version"));
        let libc = libc.ok_or(Reason::Starting)?.1.clone();

        let is_part_of_libc = |name: &str| ["libpthread", "libdl.", "libdl-"].iter().any(|it| name.starts_with(it));
        let unsafe_objects = objects.iter().filter(|(name, object)| is_part_of_libc(name) || defines(object, "malloc"));
        let vdso = maps.iter().find(|map| map.pathname == MMapPath::Vdso).map(span);
        let unsafe_code = unsafe_objects.map(|(_, object)| object).chain([&libc, &loader]).map(|it| it.code.clone());
        Ok(Self {
            glibc: newest_glibc(&libc.names(&memory).ok_or(Reason::Starting)?),
            unsafe_code: unsafe_code.chain(vdso.clone()).collect(),
            vdso,
            has_other_allocator: objects
                .iter()
                .any(|(_, it)| it.bias != libc.bias && it.bias != loader.bias && defines(it, "malloc")),
            pthread: objects.iter().rfind(|(name, _)| name.starts_with("libpthread")).map(|(_, it)| it.clone()),
            tracers: objects.iter().filter(|(name, _)| name.starts_with(PREFIX)).cloned().collect(),
            main_stack: main_stack(process, &maps)?,
            memory,
            libc,
            loader,
        })
    }

    /// The address of a function of libc, or of libpthread where that is separate.
    pub fn function(&self, name: &str) -> Option<u64> {
        let mut libraries = self.pthread.iter().chain([&self.libc]);
        libraries.find_map(|library| library.symbol(&self.memory, name)).map(|bytes| bytes.start)
    }

    pub fn required_function(&self, name: &str) -> Result<u64, Reason> {
        self.function(name)
            .ok_or_else(|| self.memory.unless_replaced(Reason::Failed(format!("its libc has no {name}"))))
    }
}

fn span(map: &MemoryMap) -> Range<u64> {
    map.address.0..map.address.1
}

/// The loaded objects with their file names, in order of address. A library that is merely mapped as data is left out.
fn objects(memory: &Memory, maps: &[MemoryMap]) -> Result<Vec<(String, LoadedObject)>, Reason> {
    let code: Vec<_> = maps.iter().filter(|map| map.perms.contains(MMPermissions::EXECUTE)).collect();
    let files: HashSet<_> = code.iter().map(|map| (map.dev, map.inode)).collect();
    let mut objects = Vec::new();
    for map in maps.iter().filter(|map| map.offset == 0 && files.contains(&(map.dev, map.inode))) {
        let MMapPath::Path(path) = &map.pathname else { continue };
        if objects.is_empty() && memory.some_bytes(map.address.0, 5) == b"\x7fELF\x01" {
            return Err(Reason::Architecture);
        }
        let runs = |object: &LoadedObject| {
            code.iter().any(|code| code.inode == map.inode && span(code).contains(&object.code.start))
        };
        if let Some(object) = LoadedObject::at(memory, map.address.0).filter(runs) {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            objects.push((name.trim_start_matches("memfd:").trim_end_matches(" (deleted)").to_owned(), object));
        }
    }
    Ok(objects)
}

fn main_stack(process: &Process, maps: &[MemoryMap]) -> Result<Range<u64>, Reason> {
    // The kernel keeps at least this much free below the stack, whatever the limit.
    const ALWAYS_FREE: u64 = 128 << 20;
    let Some(stack) = maps.iter().find(|map| map.pathname == MMapPath::Stack).map(span) else { return Ok(0..0) };
    let limit = match process.parse::<Limits>("limits")?.max_stack_size.soft_limit {
        LimitValue::Value(limit) => limit.min(ALWAYS_FREE),
        LimitValue::Unlimited => ALWAYS_FREE,
    };
    Ok(stack.start.min(stack.end.saturating_sub(limit))..stack.end)
}
