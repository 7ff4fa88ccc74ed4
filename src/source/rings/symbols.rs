//! Turns return addresses into names, outside the job.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs::{self, File},
    ops::Range,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use addr2line::Loader;
use object::{Object as _, ObjectSymbol, ReadCache};
use rustc_hash::{FxHashMap, FxHashSet};

use super::interfaces::{self, Functions};
use crate::{
    cpython::mix,
    model::{
        event::{CalledFor, Callers, Trace},
        record::Place,
        text::file_name,
    },
    wire::is_tensorrt,
};

const MOST_FRAMES: usize = 16;
/// Vendors' and the system's objects have no lines of the user's, and some take seconds to read.
const NOT_WORTH_READING: [&str; 7] = ["libcu", "libnv", "libnccl", "libc.", "libc-", "libpthread", "libstdc++"];

/// How the mangled names in `c10d::symmetric_memory` begin.
const SYMMETRIC_MEMORY: &str = "_ZN4c10d16symmetric_memory";

type Exports = Vec<(Range<u64>, String)>;

/// What has been read from files, by device and inode. The processes of a job share most of them.
#[derive(Default)]
pub struct Files {
    exports: FxHashMap<(u64, u64), Exports>,
    interfaces: FxHashMap<(u64, u64), Functions>,
    loaders: FxHashMap<(u64, u64), Option<Loader>>,
}

struct Object {
    end: u64,
    bias: u64,
    /// Where we can open it, and what to show.
    path: PathBuf,
    shown: String,
    /// As `Callers::objects` has it.
    name: String,
}

/// The objects that one process has loaded, by their first address.
pub struct Objects {
    pid: u32,
    loaded: BTreeMap<u64, Object>,
    callers: FxHashMap<u64, Arc<Callers>>,
    described: FxHashSet<u64>,
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    fs::metadata(path).ok().filter(fs::Metadata::is_file).map(|file| (file.dev(), file.ino()))
}

fn hash(addresses: &[u64]) -> u64 {
    addresses.iter().fold(0, |hash, &address| mix(hash, address))
}

impl Object {
    fn is_driver(&self) -> bool {
        self.name.starts_with("libcuda.so")
    }

    fn is_installed(&self) -> bool {
        let folders = ["/site-packages/", "/dist-packages/", "/usr/lib", "/usr/bin/", "/lib/x86_64-", "/lib/aarch64-"];
        folders.iter().any(|folder| self.shown.contains(folder))
    }

    fn is_worth_reading(&self) -> bool {
        !self.is_ours_or_the_drivers() && !NOT_WORTH_READING.iter().any(|start| self.name.starts_with(start))
    }

    fn is_ours_or_the_drivers(&self) -> bool {
        self.is_driver() || self.name.starts_with("libnvidia-") || self.name.starts_with("libvramscope-")
    }
}

impl Objects {
    pub fn new(pid: u32) -> Self {
        Self { pid, loaded: BTreeMap::new(), callers: FxHashMap::default(), described: FxHashSet::default() }
    }

    /// The program itself has an empty path.
    pub fn add(&mut self, range: Range<u64>, bias: u64, path: &[u8]) {
        let (process, given) = (PathBuf::from(format!("/proc/{}", self.pid)), Path::new(OsStr::from_bytes(path)));
        let reach = match given.strip_prefix("/") {
            _ if path.is_empty() => process.join("exe"),
            // In a container, the path means another file than it does here.
            Ok(below_root) if process.join("root").exists() => process.join("root").join(below_root),
            _ => process.join("cwd").join(given),
        };
        let program = fs::read_link(&reach).unwrap_or_else(|_| reach.clone());
        let shown = if path.is_empty() { &program } else { given }.to_string_lossy().into_owned();
        // The real path still opens when the process is gone.
        let path_now = fs::canonicalize(&reach).ok().filter(|real| identity(real) == identity(&reach)).unwrap_or(reach);
        let in_cupy = ["/cupy/", "/cupy_backends/"].iter().find_map(|package| shown.rfind(package));
        let name = if path.is_empty() { "" } else { in_cupy.map_or_else(|| file_name(&shown), |at| &shown[at + 1..]) };
        let object = Object { end: range.end, bias, path: path_now, name: name.into(), shown };
        if self.loaded.insert(range.start, object).is_some() {
            self.callers.clear();
        }
    }

    /// A return address points just past its call.
    fn locate(&self, address: u64) -> Option<(&Object, u64)> {
        let call = address.checked_sub(1)?;
        let (_, object) = self.loaded.range(..=call).next_back().filter(|(_, object)| call < object.end)?;
        Some((object, call.wrapping_sub(object.bias)))
    }

    pub fn callers(&mut self, addresses: &[u64], files: &mut Files) -> Arc<Callers> {
        if let Some(known) = self.callers.get(&hash(addresses)) {
            return Arc::clone(known);
        }
        let frames: Vec<_> = addresses.iter().filter_map(|&address| self.locate(address)).collect();
        let mut in_driver = frames.iter().rev().filter(|(object, _)| object.is_driver());
        let entry = in_driver.find_map(|&(object, offset)| files.export_at(&object.path, offset)).unwrap_or_default();
        let outside = frames.iter().filter(|(object, _)| !object.is_ours_or_the_drivers());
        let mut objects: Vec<_> = outside.map(|(object, _)| object.name.clone()).collect();
        objects.dedup();
        let (call, place) = library_call(&frames, files);
        let is_symmetric = ["", "cuMemCreate"].contains(&entry.as_str())
            && objects.first().is_some_and(|object| object.starts_with("libtorch"))
            && self.exports(addresses, files).iter().any(|name| name.starts_with(SYMMETRIC_MEMORY));
        let called_for = is_symmetric.then_some(CalledFor::SymmetricMemory).or_else(|| tensorrt_call(&frames, files));
        let called_for = called_for.map(|purpose| (purpose, hash(addresses)));
        let callers = Arc::new(Callers { entry, objects, call, place, called_for });
        self.callers.insert(hash(addresses), Arc::clone(&callers));
        callers
    }

    /// The mangled names of the functions on this stack that PyTorch's libraries export, innermost first.
    pub fn exports(&self, addresses: &[u64], files: &mut Files) -> Vec<String> {
        let located = addresses.iter().filter_map(|&address| self.locate(address));
        let in_pytorch = located.filter(|(object, _)| ["libtorch_cpu.so", "libtorch_cuda.so"].contains(&&*object.name));
        in_pytorch.filter_map(|(object, offset)| files.export_at(&object.path, offset)).collect()
    }

    /// The file names of the objects on a stack of the host's, from the first that does more than pass the call on.
    pub fn names(&self, addresses: &[u64]) -> Vec<String> {
        const PASSING_ON: [&str; 7] = ["libc.", "libc-", "libstdc++", "libc++", "libffi", "_ctypes", "libvramscope-"];
        let objects = addresses.iter().filter_map(|&address| self.locate(address));
        let mut names: Vec<_> = objects.map(|(object, _)| file_name(&object.shown).to_owned()).collect();
        names.dedup();
        let passing_on = names.iter().take_while(|name| PASSING_ON.iter().any(|start| name.starts_with(start))).count();
        names.split_off(passing_on.min(names.len().saturating_sub(1)))
    }

    /// The frames of such a stack that can be the user's. Any program allocates, so no installed one is read.
    pub fn users_frames(&self, addresses: &[u64], files: &mut Files) -> Vec<Place> {
        let located = addresses.iter().filter_map(|&address| self.locate(address));
        let readable = located.filter(|(object, _)| object.is_worth_reading() && !object.is_installed());
        readable.flat_map(|(object, offset)| files.places(object, offset)).collect()
    }

    /// The id of the stack above the CUDA runtime, which is described the first time.
    pub fn stack(&mut self, addresses: &[u64], files: &mut Files, out: &mut Vec<Trace>) -> u64 {
        let id = hash(addresses);
        if self.described.insert(id) {
            let located = addresses.iter().filter_map(|&address| self.locate(address));
            let readable = located.filter(|(object, _)| object.is_worth_reading());
            let mut frames: Vec<_> =
                readable.take(MOST_FRAMES).flat_map(|(object, offset)| files.places(object, offset)).collect();
            frames.drain(..frames.iter().rposition(is_static_runtime).map_or(0, |last| last + 1));
            out.push(Trace::Stack { id, frames });
        }
        id
    }
}

/// The outermost function of a CUDA library among these frames, and the user's line that called it.
fn library_call(frames: &[(&Object, u64)], files: &mut Files) -> (String, Option<Place>) {
    let is_library = |(object, _): &(&Object, u64)| {
        ["libcu", "libnccl"].iter().any(|start| object.name.starts_with(start))
            && !["libcuda", "libcurl"].iter().any(|start| object.name.starts_with(start))
    };
    let Some(outermost) = frames.iter().rposition(is_library) else { return Default::default() };
    let (library, offset) = frames[outermost];
    let caller = frames.get(outermost + 1).filter(|(object, _)| !object.is_installed());
    let places = caller.map(|&(object, offset)| files.places(object, offset));
    let place = places.into_iter().flatten().next().filter(|place| place.line > 0);
    (files.export_at(&library.path, offset).unwrap_or_default(), place)
}

/// What the program called TensorRT for. A stack that is cut off inside TensorRT does not say.
fn tensorrt_call(frames: &[(&Object, u64)], files: &mut Files) -> Option<CalledFor> {
    let outermost = frames.iter().rposition(|(object, _)| is_tensorrt(object.name.as_bytes()))?;
    let [(library, offset), _, ..] = frames[outermost..] else { return None };
    let read = || interfaces::read(&library.path).unwrap_or_default();
    let functions = files.interfaces.entry(identity(&library.path)?).or_insert_with(read);
    functions.iter().find(|(range, _)| range.contains(&offset)).map(|&(_, purpose)| purpose)
}

fn is_static_runtime(place: &Place) -> bool {
    let function = place.function.as_str();
    function.strip_prefix("cuda").is_some_and(|rest| rest.starts_with(char::is_uppercase))
        || ["__cuda", "libcudart_static", "__device_stub", "cudart::"].iter().any(|start| function.starts_with(start))
}

impl Files {
    fn export_at(&mut self, path: &Path, offset: u64) -> Option<String> {
        let exports = self.exports.entry(identity(path)?).or_insert_with(|| read_exports(path).unwrap_or_default());
        exports.iter().find(|(range, _)| range.contains(&offset)).map(|(_, name)| name.clone())
    }

    /// Innermost first, inlined calls included.
    fn places(&mut self, object: &Object, offset: u64) -> Vec<Place> {
        let loader = identity(&object.path)
            .map(|file| &*self.loaders.entry(file).or_insert_with(|| Loader::new(&object.path).ok()));
        let loader = loader.and_then(Option::as_ref);
        let mut places = Vec::new();
        if let Some(mut frames) = loader.and_then(|loader| loader.find_frames(offset).ok()) {
            while let Ok(Some(frame)) = frames.next() {
                let function = frame.function.as_ref().and_then(|name| name.demangle().ok()).unwrap_or_default();
                if let Some((file, line)) = frame.location.and_then(|location| location.file.zip(location.line)) {
                    places.push(Place::new(file, line, without_arguments(&function)));
                }
            }
        }
        if places.is_empty() {
            let symbol = loader.and_then(|loader| loader.find_symbol(offset));
            let function = symbol.map(|name| without_arguments(&addr2line::demangle_auto(name.into(), None)));
            places.push(Place::new(object.shown.clone(), 0, function.unwrap_or_default()));
        }
        places
    }
}

fn without_arguments(function: &str) -> String {
    let function = function.replace("(anonymous namespace)::", "");
    function.split('(').next().unwrap_or_default().to_owned()
}

fn read_exports(path: &Path) -> Option<Exports> {
    let data = ReadCache::new(File::open(path).ok()?);
    let file = object::File::parse(&data).ok()?;
    let exports = file.dynamic_symbols().filter(ObjectSymbol::is_definition).filter_map(|symbol| {
        Some((symbol.address()..symbol.address().saturating_add(symbol.size()), symbol.name().ok()?.to_owned()))
    });
    Some(exports.collect())
}
