//! Checks the imports in `src/`: which part may import which, and that no files import each other in a circle.
//!
//! Unit tests are left out, since a test of one stage may well look at the result through a later one.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

/// Each part of `src/` (a folder, or a file without its `.rs`), and the parts that it may import. Those must come
/// earlier in the table. A file belongs to the innermost part that contains it. Any part of the program may import
/// `model`, and `./name` is short for a neighbour in the same folder.
const LAYERS: &[(&str, &[&str])] = &[
    ("model", &[]),
    ("wire", &[]),
    ("cpython", &[]),
    ("os", &[]),
    ("tensorrt", &[]),
    ("attach", &["os"]),
    ("source", &["os", "wire", "cpython"]),
    ("ledger/builder", &[]),
    ("ledger/downsampler", &[]),
    ("ledger/machine", &[]),
    ("ledger/host", &["./builder"]),
    ("ledger/traced/scope", &["ledger/downsampler", "ledger/machine"]),
    ("ledger/traced/account", &["ledger/builder", "ledger/downsampler", "ledger/machine", "./scope"]),
    ("ledger/traced/stacks", &["cpython", "./account"]),
    ("ledger/traced/details", &["ledger/builder", "ledger/downsampler", "./scope", "./account", "./stacks"]),
    ("ledger/traced/host", &["ledger/host", "./account", "./stacks"]),
    ("ledger/traced/program", &["./scope"]),
    ("ledger/traced/pools", &["./scope", "./account"]),
    ("ledger/traced/driver", &["ledger/machine", "./scope", "./account", "./stacks", "./host"]),
    ("ledger/traced/attach", &["./scope", "./account", "./pools", "./driver"]),
    ("ledger/traced/inspection", &["./scope", "./account", "./stacks", "./details", "./host"]),
    ("ledger/traced/steps", &["ledger/downsampler", "ledger/downsampler", "./scope", "./account", "./stacks"]),
    ("ledger/traced/refusals", &["./scope", "./account", "./stacks", "./details", "./inspection", "./steps"]),
    ("ledger/traced/spans", &["./account", "./stacks", "./details"]),
    ("ledger/traced", &["./downsampler", "./host"]),
    ("ledger/snapshot", &["./builder", "./downsampler", "./traced/account", "./traced/stacks"]),
    ("ledger", &[]),
    ("nodes", &["os"]),
    ("recording", &["os"]),
    ("history", &[]),
    ("findings", &["history"]),
    ("probe", &["os", "source"]),
    ("park", &["os", "wire", "attach", "source"]),
    ("report", &["history", "findings"]),
    ("tui", &["os", "history", "findings", "probe"]),
    ("client", &["os", "wire", "attach", "source", "recording", "history", "park", "report"]),
    ("release", &["os", "source", "recording", "history", "park", "client"]),
    (
        "collector",
        &[
            "os",
            "wire",
            "attach",
            "source",
            "ledger",
            "recording",
            "history",
            "findings",
            "probe",
            "park",
            "report",
            "client",
        ],
    ),
    (
        "commands",
        &[
            "os",
            "tensorrt",
            "attach",
            "source",
            "ledger/snapshot",
            "ledger",
            "nodes",
            "recording",
            "history",
            "findings",
            "probe",
            "park",
            "report",
            "tui",
            "client",
            "release",
            "collector",
        ],
    ),
    ("tracer/sys", &["cpython"]),
    ("tracer/channel", &["wire", "./sys"]),
    ("tracer/patch", &["cpython", "./sys"]),
    ("tracer/python", &["wire", "cpython", "./sys", "./channel"]),
    ("tracer/process", &["wire", "cpython", "./sys", "./channel", "./patch", "./python"]),
    ("tracer/inspect", &["wire", "cpython", "./sys", "./channel", "./python", "./process"]),
    ("tracer/agent", &["wire", "cpython", "./sys", "./channel", "./patch", "./python", "./process", "./inspect"]),
    ("tracer/hooks", &["wire", "cpython", "./sys", "./channel", "./patch", "./python", "./process", "./agent"]),
    ("tracer/attach", &["wire", "./sys", "./channel", "./patch", "./python", "./process", "./agent", "./hooks"]),
    ("tracer", &["wire", "cpython"]),
];

/// For each module, the modules that it imports. A module is named by its path: `ledger/traced`, or `ledger/host`.
type Imports = BTreeMap<String, BTreeSet<String>>;

fn read_modules(folder: &Path, module: &str, sources: &mut BTreeMap<String, String>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let stem = path.file_stem().unwrap().to_str().unwrap();
        let name = if matches!(stem, "mod" | "lib") { module.to_owned() } else { join(module, stem) };
        if matches!(stem, "tests" | "fixture" | "bench" | "fuzz") || matches!(&*name, "" | "main" | "build") {
        } else if path.is_dir() {
            read_modules(&path, &name, sources);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            sources.insert(name, fs::read_to_string(path).unwrap());
        }
    }
}

fn join(module: &str, name: &str) -> String {
    if module.is_empty() { name.to_owned() } else { format!("{module}/{name}") }
}

fn parent(module: &str) -> &str {
    module.rsplit_once('/').map_or("", |(parent, _)| parent)
}

fn is_within(module: &str, outer: &str) -> bool {
    module.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// Every path in a file, such as `crate::model::units`, with the braces of `use` lists multiplied out.
fn paths_in(source: &str) -> Vec<Vec<&str>> {
    let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let (mut paths, mut prefixes, mut path) = (Vec::new(), Vec::<Vec<&str>>::new(), Vec::new());
    for mut rest in code.lines().map(|line| line.split("//").next().unwrap()) {
        while let Some(first) = rest.chars().next() {
            let word = rest.find(|it: char| !it.is_alphanumeric() && it != '_').unwrap_or(rest.len());
            let (token, after) = rest.split_at(word.max(first.len_utf8()));
            rest = after;
            if word == 0 {
                prefixes.truncate(prefixes.len().saturating_sub(usize::from(token == "}")));
                continue;
            }
            if path.is_empty() {
                path = prefixes.last().cloned().unwrap_or_default();
            }
            path.push(token);
            if let Some(after) = rest.strip_prefix("::{") {
                prefixes.push(std::mem::take(&mut path));
                rest = after;
            } else if let Some(after) = rest.strip_prefix("::").filter(|it| it.starts_with(char::is_alphabetic)) {
                rest = after;
            } else {
                paths.push(std::mem::take(&mut path));
            }
        }
    }
    paths
}

fn imports_of(sources: &BTreeMap<String, String>) -> Imports {
    let imported_by = |module: &str| {
        // The tracer is a crate of its own, which also compiles two folders of the program's.
        let root = if is_within(module, "tracer") { "tracer" } else { "" };
        let (mut imported, mut aliases) = (BTreeSet::new(), BTreeMap::<&str, String>::new());
        for path in paths_in(&sources[module]).into_iter().filter(|path| path.len() > 1) {
            let mut target = match path[0] {
                "crate" if matches!(path[1], "wire" | "cpython") => String::new(),
                "crate" => root.to_owned(),
                "super" => parent(module).to_owned(),
                "self" => module.to_owned(),
                name => aliases.get(name).cloned().unwrap_or_else(|| join(module, name)),
            };
            if !target.is_empty() && !sources.contains_key(&target) {
                continue;
            }
            for &name in path[1..].iter().filter(|&&name| name != "self") {
                let next = if name == "super" { parent(&target).to_owned() } else { join(&target, name) };
                if !next.is_empty() && !sources.contains_key(&next) {
                    break;
                }
                aliases.insert(name, next.clone());
                target = next;
            }
            imported.extend((!target.is_empty() && target != module).then_some(target));
        }
        imported
    };
    sources.keys().map(|module| (module.clone(), imported_by(module))).collect()
}

fn imports() -> Imports {
    let mut sources = BTreeMap::new();
    read_modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), "", &mut sources);
    imports_of(&sources)
}

/// The groups of modules that import each other.
///
/// A folder's `mod.rs` and the files in it are one unit, and may use each other. So a circle may go down into a folder,
/// or up to its `mod.rs`, but not both.
fn circles(imports: &Imports) -> BTreeSet<Vec<&str>> {
    let mut circles = circles_without(imports, is_within);
    circles.extend(circles_without(imports, |module, target| is_within(target, module)));
    circles
}

fn circles_without(imports: &Imports, is_ignored: fn(&str, &str) -> bool) -> BTreeSet<Vec<&str>> {
    let reached_from = |start: &String| {
        let (mut reached, mut waiting) = (BTreeSet::new(), vec![start.clone()]);
        while let Some(module) = waiting.pop() {
            let outside = imports[&module].iter().filter(|target| !is_ignored(&module, target));
            waiting.extend(outside.filter(|&target| reached.insert(target.as_str())).cloned());
        }
        reached
    };
    let reached: BTreeMap<_, _> = imports.keys().map(|module| (module.as_str(), reached_from(module))).collect();
    let circle = |module| reached[module].iter().copied().filter(|other| reached[other].contains(module)).collect();
    reached.keys().copied().map(circle).filter(|circle: &Vec<_>| !circle.is_empty()).collect()
}

/// The position in `LAYERS` of the part that a module belongs to.
fn layer_of(module: &str) -> usize {
    let containing = (0..LAYERS.len()).filter(|&index| is_within(module, LAYERS[index].0));
    containing.max_by_key(|&index| LAYERS[index].0.len()).unwrap_or_else(|| panic!("add src/{module} to LAYERS"))
}

fn allowed_for(layer: usize) -> impl Iterator<Item = String> {
    let (part, allowed) = LAYERS[layer];
    let is_compiled_into_jobs = ["tracer", "wire", "cpython"].iter().any(|outer| is_within(part, outer));
    let spelled_out = move |name: &&str| name.strip_prefix("./").map_or(name.to_string(), |it| join(parent(part), it));
    allowed.iter().map(spelled_out).chain((!is_compiled_into_jobs && part != "model").then(|| "model".into()))
}

#[test]
fn each_part_imports_only_what_the_table_allows() {
    let mut wrong = BTreeSet::new();
    for (module, imported) in imports() {
        let layer = layer_of(&module);
        for part in imported.iter().map(|target| LAYERS[layer_of(target)].0) {
            if !is_within(part, LAYERS[layer].0) && !allowed_for(layer).any(|allowed| allowed == part) {
                wrong.insert((module.clone(), part));
            }
        }
    }
    assert!(wrong.is_empty(), "each pair is a module, and a part that it must not import: {wrong:#?}");
}

#[test]
fn the_table_itself_has_no_circle() {
    for (layer, (part, _)) in LAYERS.iter().enumerate() {
        for allowed in allowed_for(layer) {
            assert!(LAYERS[..layer].iter().any(|row| row.0 == allowed), "{allowed} must come before {part}");
        }
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let imports = imports();
    let circles = circles(&imports);
    assert!(circles.is_empty(), "{circles:#?}");
}

#[test]
fn imports_are_found_however_they_are_written() {
    let sources = [
        ("a", "mod one; use self::one::X; // crate::b"),
        ("a/one", "use super::{Y, two::{self, Z}};"),
        ("a/two", "use crate::b;\nfn f() { b::deep::g() }\n#[cfg(test)]\nmod tests {\nuse crate::c; }"),
        ("b", ""),
        ("b/deep", "fn g() { crate::a::one::h::<u8>() }"),
        ("c", "use crate::{\n    a::*,\n    b::T,\n};"),
    ];
    let imports = imports_of(&sources.map(|(name, source)| (name.to_owned(), source.to_owned())).into());
    let of = |module: &str| imports[module].iter().cloned().collect::<Vec<_>>().join(" ");
    assert_eq!(["a", "a/one", "a/two", "b/deep", "c"].map(of), ["a/one", "a a/two", "b b/deep", "a/one", "a b"]);
    assert_eq!(circles(&imports), [vec!["a/one", "a/two", "b/deep"]].into());
}
