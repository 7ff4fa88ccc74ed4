//! Keeps what a context and each library cost, by GPU model and driver, under `$XDG_CACHE_HOME/vramscope`.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{Read, Write},
    path::Path,
};

use anyhow::Context;
use serde::{Deserialize, Serialize};

use crate::{
    model::{event::Baseline, units::Bytes},
    os::{private_file::create_private_dir, xdg},
};

/// In the file's name too, so that two versions of vramscope can share a home.
const VERSION: u32 = 1;
const LARGEST_FILE: u64 = 64 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stored {
    version: u32,
    name: String,
    driver: String,
    pub context: Baseline,
    /// GPU bytes of loading each library, a first handle and a call.
    #[serde(default)]
    pub libraries: BTreeMap<String, Bytes>,
}

pub fn load(name: &str, driver: &str) -> Option<Baseline> {
    stored(name, driver).map(|stored| stored.context)
}

pub fn stored(name: &str, driver: &str) -> Option<Stored> {
    read(&xdg::cache()?, name, driver)
}

pub fn save(name: &str, driver: &str, baseline: Baseline) -> anyhow::Result<()> {
    let libraries = stored(name, driver).map(|old| old.libraries).unwrap_or_default();
    keep(&Stored { version: VERSION, name: name.into(), driver: driver.into(), context: baseline, libraries })
}

/// Adds to the entry that [`save`] made. Libraries not measured this time keep their figures.
pub(super) fn save_libraries(name: &str, driver: &str, costs: BTreeMap<String, Bytes>) -> anyhow::Result<()> {
    let mut entry = stored(name, driver).context("the stored baseline has gone")?;
    entry.libraries.extend(costs);
    keep(&entry)
}

fn keep(entry: &Stored) -> anyhow::Result<()> {
    let folder = xdg::cache().context("there is no cache folder; set XDG_CACHE_HOME")?;
    write(&folder, entry)
        .with_context(|| format!("cannot write in {} (XDG_CACHE_HOME chooses another folder)", folder.display()))
}

fn file_name(name: &str, driver: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || c == '.' { c } else { '-' };
    let key: String = format!("{name}-{driver}").chars().map(plain).take(200).collect();
    format!("baseline-v{VERSION}-{key}.json")
}

/// A damaged or foreign file is no baseline: the next probe replaces it.
fn read(folder: &Path, name: &str, driver: &str) -> Option<Stored> {
    let mut text = String::new();
    File::open(folder.join(file_name(name, driver))).ok()?.take(LARGEST_FILE).read_to_string(&mut text).ok()?;
    let entry: Stored = serde_json::from_str(&text).ok()?;
    (entry.version == VERSION && entry.name == name && entry.driver == driver).then_some(entry)
}

fn write(folder: &Path, entry: &Stored) -> anyhow::Result<()> {
    create_private_dir(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(file, "{}", serde_json::to_string_pretty(entry)?)?;
    file.persist(folder.join(file_name(&entry.name, &entry.driver)))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(name: &str) -> Stored {
        let context = Baseline { gpu: Bytes::mib(500), host: Bytes::mib(140) };
        Stored { version: VERSION, name: name.into(), driver: "580.1".into(), context, libraries: BTreeMap::new() }
    }

    #[test]
    fn a_baseline_serves_only_its_own_model_and_driver() {
        let folder = tempfile::tempdir().unwrap();
        write(folder.path(), &entry("../A/B")).unwrap();
        assert_eq!(read(folder.path(), "../A/B", "580.1"), Some(entry("../A/B")));
        assert_eq!(read(folder.path(), "../A/B", "580.2"), None);
        assert_eq!(read(folder.path(), "../A B", "580.1"), None);
    }

    #[test]
    fn a_damaged_file_is_no_baseline() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(file_name("A", "580.1")), "{\"version\": 1, \"na").unwrap();
        assert_eq!(read(folder.path(), "A", "580.1"), None);
    }
}
