//! What `/proc` shows that stands in the way of parking a process. `park` refuses for it, and no finding advises it.

use std::{collections::HashSet, fs, path::Path, sync::LazyLock};

use super::{environment::Environment, is_in_pid_namespace, mapping};
use crate::wire::parking::{EXPORTED_SIGN, MANAGED_SIGN};

/// Something that the driver cannot checkpoint.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ParkingObstacle {
    Nccl,
    /// It has the files that the driver makes when PyTorch gives out or opens a handle to memory or to an event.
    Ipc,
    /// The tracer has seen it give out a handle to memory that it still has.
    Exported,
    /// The tracer has seen it allocate managed memory, which it may have freed since.
    UsedManagedMemory,
}

pub fn obstacle(pid: u32) -> Option<ParkingObstacle> {
    let paths: HashSet<_> = mapping::all(pid).map(|mapping| mapping.path).collect();
    let maps = |name: &str| paths.iter().any(|path| path.contains(name));
    if maps("/shm/nccl-") || has_nccl_thread(pid) || communicators(pid) > 0 {
        Some(ParkingObstacle::Nccl)
    } else if maps("/shm/cuda.shm.") {
        Some(ParkingObstacle::Ipc)
    } else if maps(&EXPORTED_SIGN.to_string_lossy()) {
        Some(ParkingObstacle::Exported)
    } else {
        maps(&MANAGED_SIGN.to_string_lossy()).then_some(ParkingObstacle::UsedManagedMemory)
    }
}

/// Whether the process is in a container that has only some of the machine's GPUs, or in one where we cannot tell.
pub(super) fn may_lack_gpus(pid: u32, is_in_container: bool, environment: &Environment) -> bool {
    // The PCI bus shows all of the machine's GPUs, also from inside a container. NVML shows only the container's.
    static ON_THE_BUS: LazyLock<usize> = LazyLock::new(|| count_pci_addresses("/sys/bus/pci/drivers/nvidia"));
    if *ON_THE_BUS > 0 {
        return (0..*ON_THE_BUS).any(|minor| !Path::new(&format!("/proc/{pid}/root/dev/nvidia{minor}")).exists());
    }
    match environment.get("NVIDIA_VISIBLE_DEVICES") {
        Some(devices) => devices != "all",
        None => is_in_container || is_in_pid_namespace(&pid.to_string()),
    }
}

fn count_pci_addresses(folder: &str) -> usize {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().to_string_lossy().contains(':')).count()
}

/// Every PyTorch process loads NCCL's library. These threads exist only beside a communicator.
fn has_nccl_thread(pid: u32) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let mut names = threads.filter_map(|thread| fs::read(thread.path().join("comm")).ok());
    names.any(|name| name.starts_with(b"pt_nccl") || name.starts_with(b"NCCL"))
}

/// Counts NCCL's communicators by their proxies, each of which listens on a Unix socket.
pub fn communicators(pid: u32) -> u32 {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let own: HashSet<_> = descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok()).collect();
    let table = fs::read(format!("/proc/{pid}/net/unix")).unwrap_or_default();
    let is_own = |line: &str| {
        line.split_whitespace().nth(6).is_some_and(|inode| own.contains(Path::new(&format!("socket:[{inode}]"))))
    };
    String::from_utf8_lossy(&table).lines().filter(|line| line.contains("nccl-socket-") && is_own(line)).count() as u32
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    #[test]
    fn only_a_processs_own_communicators_are_counted() {
        let folder = tempfile::tempdir().unwrap();
        let names = ["nccl-socket-0-1f", "nccl-socket-0-2e", "other"];
        let _sockets = names.map(|name| UnixListener::bind(folder.path().join(name)).unwrap());
        assert_eq!(super::communicators(std::process::id()), 2);
        assert_eq!(super::communicators(std::os::unix::process::parent_id()), 0);
    }
}
