//! Compiles the tracer into a shared object, and lists the manual's pages, for the binary to embed.

use std::{
    env,
    ffi::OsString,
    fmt::Write,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

fn main() {
    let out = PathBuf::from(cargo_gives("OUT_DIR"));
    compile_tracer(&out.join("tracer.so"));
    list_manual(&out.join("manual.rs"));
    for source in ["src/tracer", "src/wire", "src/cpython", "assets/manual"] {
        println!("cargo::rerun-if-changed={source}");
    }
}

fn cargo_gives(name: &str) -> OsString {
    env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}"))
}

/// Optimised in every profile: it runs inside other people's jobs.
fn compile_tracer(library: &Path) {
    let mut rustc = Command::new(cargo_gives("RUSTC"));
    rustc
        .args(["src/tracer/lib.rs", "--crate-name=tracer", "--crate-type=cdylib", "--edition=2024"])
        .args(["--cap-lints=allow", "-Copt-level=3", "-Clto", "-Ccodegen-units=1", "-Cstrip=symbols"])
        .arg("-Clink-arg=-Wl,-z,nodelete")
        .arg("--target")
        .arg(cargo_gives("TARGET"))
        .arg("-o")
        .arg(library);
    let linker = env::var("RUSTC_LINKER").ok();
    // A shared libgcc_s would shadow a newer one that the job brings. Zig links its own unwinder statically.
    if !linker.as_ref().is_some_and(|linker| linker.contains("zig")) {
        rustc.args(["-l", "static:-bundle=gcc_eh"]);
    }
    rustc.args(linker.map(|linker| format!("-Clinker={linker}")));
    assert!(rustc.status().expect("rustc starts").success(), "the tracer did not compile");
}

fn list_manual(list: &Path) {
    let folder = Path::new(&cargo_gives("CARGO_MANIFEST_DIR")).join("assets/manual");
    let mut pages: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|page| page.path()).collect();
    pages.retain(|page| page.extension().is_some_and(|extension| extension == "md"));
    pages.sort();
    let mut text = String::from("&[");
    for page in pages {
        let (topic, path) = (page.file_stem().unwrap_or_default().to_string_lossy(), page.to_string_lossy());
        write!(text, "({topic:?}, include_str!({path:?})),").expect("a string takes any text");
    }
    fs::write(list, text + "]").expect("OUT_DIR is writable");
}
