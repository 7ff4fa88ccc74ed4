//! A folder with one recording for each task of a job.

use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process,
};

use anyhow::Context;

use super::{origin_of, runs::name::host};
use crate::model::task::Task;

/// How the names of recordings and of PyTorch's snapshots end, perhaps before a `.gz`.
const EXTENSIONS: [&str; 3] = [".vrs", ".pickle", ".pkl"];

pub fn is_folder(path: &Path) -> bool {
    path.as_os_str().as_bytes().ends_with(b"/") || path.is_dir()
}

/// `NODE_rank3.vrs`. A job that is started again must not fail for its recording, so the next is `NODE_rank3.2.vrs`.
pub fn new_path(folder: &Path, task: Option<Task>, replaces: bool) -> anyhow::Result<PathBuf> {
    fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;
    let name = task.map_or_else(|| format!("pid{}", process::id()), |task| format!("rank{}", task.rank));
    let (host, mut number) = (host(), 1);
    let mut path = folder.join(format!("{host}_{name}.vrs"));
    while path.symlink_metadata().is_ok() && (!replaces || super::is_live(&path)) {
        number += 1;
        path = folder.join(format!("{host}_{name}.{number}.vrs"));
    }
    Ok(path)
}

/// The recordings and snapshots in a folder, by name.
pub fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        !name.starts_with('.')
            && EXTENSIONS.iter().any(|it| name.trim_end_matches(".gz").ends_with(it))
            && path.is_file()
    });
    paths.sort();
    Ok(paths)
}

/// Keeps the latest recording of each task of the launch that started last, in the order of ranks. Also gives how many
/// of earlier launches it left out. With `keeps_others`, files that are of no task follow.
pub fn of_last_launch(paths: Vec<PathBuf>, keeps_others: bool) -> (Vec<PathBuf>, usize) {
    let (mut tasks, mut others) = (Vec::new(), Vec::new());
    for path in paths {
        match origin_of(&path).and_then(|origin| Some((origin.started, origin.job?.task?))) {
            Some((started, task)) => tasks.push((started, task, path)),
            None => others.extend(keeps_others.then_some(path)),
        }
    }
    tasks.sort_by_key(|(started, ..)| *started);
    let (count, launch) = (tasks.len(), tasks.last().map(|(_, task, _)| task.launch));
    let of_launch = tasks.into_iter().filter(|(_, task, _)| Some(task.launch) == launch);
    let latest: BTreeMap<_, _> = of_launch.map(|(_, task, path)| (task.rank, path)).collect();
    let earlier = count - latest.len();
    (latest.into_values().chain(others).collect(), earlier)
}
