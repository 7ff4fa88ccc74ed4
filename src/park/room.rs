//! Whether the memory fits where it is going, with a margin: in the host and the job's cgroup, or back on its GPUs.

use std::{fs, path::Path};

use anyhow::{Context, ensure};
use procfs::{Current, Meminfo};

use crate::{
    model::{
        parking::{GpuShare, MARGIN, ParkingNote, host_room_needed},
        units::Bytes,
    },
    source::gpu::Gpu,
};

pub fn check_host(pid: u32, held: Bytes) -> anyhow::Result<()> {
    let needed = host_room_needed(held);
    let available =
        Meminfo::current()?.mem_available.context("the kernel does not say how much memory is available")?;
    let lack = |place: &str, room| format!("its {held} need {needed} of host memory with a margin, and {place} {room}");
    ensure!(Bytes(available) >= needed, lack("the machine has only", Bytes(available)));
    let membership = fs::read_to_string(format!("/proc/{pid}/cgroup")).context("cannot read its cgroup")?;
    if let Some(room) = cgroup_room(Path::new("/sys/fs/cgroup"), &membership) {
        ensure!(room >= needed, lack("its cgroup's limit leaves only", room));
    }
    Ok(())
}

/// The least that any limit on the cgroup or above it leaves. The inactive page cache gives way, so it counts as room.
fn cgroup_room(mount: &Path, membership: &str) -> Option<Bytes> {
    let path_of = |controller: &str| {
        let mut rows = membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        rows.find(|(names, _)| names.split(',').any(|name| name == controller)).map(|(_, path)| path)
    };
    let (mount, path, [limit, usage, cache]) = match path_of("memory") {
        Some(path) => {
            (mount.join("memory"), path, ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file "])
        }
        None => (mount.to_owned(), path_of("")?, ["memory.max", "memory.current", "inactive_file "]),
    };
    let room = |part: &Path| {
        let text = |name: &str| fs::read_to_string(mount.join(part).join(name)).ok();
        let number = |text: &str| text.trim().parse().ok().map(Bytes);
        let cache =
            text("memory.stat").and_then(|stat| number(stat.lines().find_map(|line| line.strip_prefix(cache))?));
        Some(number(&text(limit)?)? - (number(&text(usage)?)? - cache.unwrap_or_default()))
    };
    Path::new(path.trim_start_matches('/')).ancestors().filter_map(room).min()
}

pub fn free_on(gpu: &mut Gpu) -> Option<Bytes> {
    gpu.figures().map(|figures| figures.total - figures.used - figures.reserved.unwrap_or_default())
}

/// A sentence on the first GPU that lacks the room for a resume.
pub fn lack_on_gpus(pid: u32, note: Option<&ParkingNote>, gpus: &mut [Gpu]) -> anyhow::Result<Option<String>> {
    let free: Vec<_> = gpus.iter_mut().map(free_on).collect();
    let needs: Vec<(usize, Bytes, &str)> = if let Some(note) = note.filter(|note| !note.shares.is_empty()) {
        let need = |share: &GpuShare| {
            let index = gpus.iter().position(|gpu| gpu.device.uuid == share.uuid);
            // A job that had nearly filled its GPU would otherwise never fit again.
            let margin = MARGIN.min(Bytes(share.free.0 / 2));
            Ok((
                index.with_context(|| format!("its GPU, {}, is not there", share.uuid))?,
                share.bytes + margin,
                "needs",
            ))
        };
        note.shares.iter().map(need).collect::<anyhow::Result<_>>()?
    } else {
        // Something else parked it. Its GPU is not known, but the copy is somewhere in its host memory.
        let status = crate::os::status_of(pid)?;
        let most = Bytes((status.vmrss.unwrap_or(0) + status.vmswap.unwrap_or(0)) << 10) + MARGIN;
        (0..gpus.len()).map(|index| (index, most, "was not parked by this user's vramscope, so may need")).collect()
    };
    for (index, needed, needs) in needs {
        let free = free[index].with_context(|| format!("GPU {index} does not say how much is free"))?;
        if free < needed {
            return Ok(Some(format!("it {needs} {needed} with a margin, and GPU {index} has only {free} free")));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_room_is_the_least_that_any_ancestor_leaves() {
        let mount = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("job/memory.max", "1000\n"),
            ("job/memory.current", "900\n"),
            ("job/memory.stat", "active_file 7\ninactive_file 200\n"),
            ("job/step/memory.max", "800\n"),
            ("job/step/memory.current", "100\n"),
            ("free/memory.max", "max\n"),
            ("free/memory.current", "100\n"),
            ("memory/old/memory.limit_in_bytes", "500\n"),
            ("memory/old/memory.usage_in_bytes", "450\n"),
            ("memory/old/memory.stat", "inactive_file 1\ntotal_inactive_file 10\n"),
        ] {
            fs::create_dir_all(mount.path().join(file).parent().unwrap()).unwrap();
            fs::write(mount.path().join(file), text).unwrap();
        }
        let rooms =
            ["0::/job/step\n", "4:cpu,memory:/old\n0::/job\n", "0::/free\n"].map(|it| cgroup_room(mount.path(), it));
        assert_eq!(rooms, [Some(Bytes(300)), Some(Bytes(60)), None]);
    }
}
