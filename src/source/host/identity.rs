//! Who a process is: its command, user, launcher and surroundings.

use std::{
    collections::BTreeMap,
    fs::File,
    io::ErrorKind,
    sync::{LazyLock, Mutex},
    time::Duration,
};

use nix::{
    time::{ClockId, clock_gettime},
    unistd::{Uid, User},
};
use procfs::process::{Stat, StatFlags};
use sysinfo::Users;

use super::{
    cgroup::{Cgroup, OomCounter},
    container,
    environment::Environment,
    field, is_dead,
    launcher::Worker,
    machine, parking, proc_text, read_text, stat,
};
use crate::{
    model::{masking, record::Process, units::Time},
    os::lock::lock,
};

const LONGEST_COMMAND: u64 = 4096;

#[derive(Clone)]
#[allow(clippy::struct_excessive_bools, reason = "separate facts, not states")]
pub struct Identity {
    pub process: Process,
    /// In clock ticks since boot. With the PID, it tells a process from a later one.
    pub started: u64,
    pub oom: Option<OomCounter>,
    /// `CUDA_VISIBLE_DEVICES`, as it was started with.
    pub visible_devices: Option<String>,
    /// It asked CUDA to number devices as NVML does.
    pub bus_order: bool,
    pub worker: Option<Worker>,
    /// It is a copy of its parent, with no `exec` since.
    pub forked: bool,
    /// It was caught exiting or in mid-`exec`, with no command line or environment to read.
    pub blank: bool,
}

impl Identity {
    /// The time since it started.
    pub fn age(&self) -> Time {
        let now = clock_gettime(ClockId::CLOCK_BOOTTIME).map_or(0, |now| Duration::from(now).as_micros() as u64);
        Time(now) - Time::millis(self.started * 1_000 / procfs::ticks_per_second())
    }
}

/// `None` if there is no such live process, or it is hidden from us.
pub fn describe(pid: u32) -> Option<Identity> {
    let before = stat(pid).filter(|stat| !is_dead(stat))?;
    let status = proc_text(pid, "status")?;
    // `/proc` also answers for the ID of a thread.
    if field(&status, "Tgid:")?.parse() != Ok(pid) {
        return None;
    }
    let uid = field(&status, "Uid:")?.parse().ok()?;
    let command = command(pid, &before);
    let environment = Environment(proc_text(pid, "environ").unwrap_or_default());
    let membership = proc_text(pid, "cgroup").unwrap_or_default();
    let cgroup = Cgroup::of(&membership);
    let parent = Some(before.ppid as u32).filter(|&parent| parent > 0);
    let worker = Worker::of(&before, &command, &environment);
    let container = container::name(pid, &membership, &environment);
    let task = environment.task();
    let process = Process {
        pid,
        parent,
        uid: Some(uid),
        user: user_name(uid),
        notebook: environment.notebook(&command),
        command,
        may_lack_gpus: parking::may_lack_gpus(pid, container.is_some(), &environment),
        container,
        slurm_job: container::slurm_job(pid, &membership, &environment),
        pod: container::pod(pid, &environment),
        rank: task.map(|task| task.rank),
        launch: task.map(|task| task.launch),
        host_limit: cgroup.as_ref().and_then(Cgroup::limit),
        host_total: machine::total_memory(),
        unreadable: is_unreadable(pid),
        orphan: worker.is_some_and(|worker| worker.is_orphan(&before)),
        eager_loading: environment.get("CUDA_MODULE_LOADING").is_some_and(|mode| mode.eq_ignore_ascii_case("EAGER")),
        settings: environment.pool_settings(),
        ..Process::default()
    };
    // If it went while we read, the parts may be missing, or another process's.
    let after = stat(pid).filter(|after| after.starttime == before.starttime && !is_dead(after))?;
    let mid_exec =
        environment.0.is_empty() && !process.unreadable && (before.env_end == Some(0) || after.env_end == Some(0));
    Some(Identity {
        blank: before.vsize == 0 || after.vsize == 0 || mid_exec,
        process,
        started: before.starttime,
        oom: cgroup.as_ref().and_then(Cgroup::oom_counter),
        visible_devices: environment.get("CUDA_VISIBLE_DEVICES").map(str::to_owned),
        bus_order: environment.get("CUDA_DEVICE_ORDER") == Some("PCI_BUS_ID"),
        worker,
        forked: before.flags & StatFlags::PF_FORKNOEXEC.bits() != 0,
    })
}

/// Stands for a PID that the driver lists and `describe` does not find.
pub fn unseen(pid: u32) -> Process {
    let zombie = stat(pid).filter(is_dead).map(|stat| format!("[{}] <defunct>", stat.comm));
    Process { pid, command: zombie.unwrap_or_else(|| masking::NOT_VISIBLE.into()), ..Process::default() }
}

/// Whether what is cheap to read still agrees with `identity`.
pub fn still_describes(identity: &Identity, stat: &Stat) -> bool {
    let process = &identity.process;
    // Such a worker keeps its parent, the server, when it loses its launcher.
    let has_lost_launcher = |stat: &Stat| {
        identity.worker == Some(Worker::OfForkServer) && !process.orphan && Worker::OfForkServer.is_orphan(stat)
    };
    process.parent.unwrap_or(0) == stat.ppid as u32
        && process.command == command(process.pid, stat)
        && !has_lost_launcher(stat)
        && (!process.unreadable || is_unreadable(process.pid))
}

/// Secrets are masked here already, since only here is it known where each argument ends.
fn command(pid: u32, stat: &Stat) -> String {
    let mut words = read_text(format!("/proc/{pid}/cmdline"), LONGEST_COMMAND).unwrap_or_default();
    if words.len() as u64 >= LONGEST_COMMAND {
        // The last word was cut short, perhaps before the part by which it would be known for a secret.
        words.truncate(words.rfind(['\0', ' ']).unwrap_or(words.len()));
    }
    match words.trim_end_matches(['\0', ' ']) {
        "" => format!("[{}]", stat.comm),
        words => masking::without_secrets(words),
    }
}

fn is_unreadable(pid: u32) -> bool {
    File::open(format!("/proc/{pid}/mem")).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
}

/// `sysinfo` gives the local users. The others, as on a cluster, come from a directory server, and are remembered.
fn user_name(uid: u32) -> String {
    static NAMES: LazyLock<Mutex<BTreeMap<u32, String>>> = LazyLock::new(|| {
        let local = Users::new_with_refreshed_list();
        Mutex::new(local.iter().flat_map(|users| users.iter()).map(|user| (**user.id(), user.name().into())).collect())
    });
    if let Some(name) = lock(&NAMES).get(&uid) {
        return name.clone();
    }
    let name = User::from_uid(Uid::from_raw(uid)).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name);
    lock(&NAMES).insert(uid, name.clone());
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lone_slurm_task_is_no_rank() {
        let rank = |text: &str| Environment(text.into()).task().map(|task| task.rank);
        assert_eq!(rank("LOCAL_RANK=1\0RANK=9\0SLURM_PROCID=0"), Some(9));
        assert_eq!(rank("SLURM_PROCID=3\0SLURM_NTASKS=4"), Some(3));
        assert_eq!(rank("SLURM_PROCID=0\0SLURM_NTASKS=1\0RANKING=2"), None);
    }

    #[test]
    fn only_the_kernel_is_named_for_its_notebook() {
        let environment = Environment("JPY_SESSION_NAME=/home/dev/tuning.ipynb".into());
        assert_eq!(environment.notebook("python -m ipykernel_launcher -f k.json").as_deref(), Some("tuning.ipynb"));
        assert_eq!(environment.notebook("python train.py"), None);
    }
}
