//! A process's place in a job of many ranks, as its launcher gives it in the environment.

use serde::{Deserialize, Serialize};

struct Launcher {
    rank: &'static str,
    count: &'static str,
    /// Variables that are the same in all ranks of one launch.
    shared: &'static [&'static str],
}

const RENDEZVOUS: &[&str] = &["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"];
/// The innermost first: the ranks of a `torchrun` that `srun` started have Slurm's variables too.
const LAUNCHERS: [Launcher; 6] = [
    Launcher { rank: "RANK", count: "WORLD_SIZE", shared: RENDEZVOUS },
    Launcher { rank: "OMPI_COMM_WORLD_RANK", count: "OMPI_COMM_WORLD_SIZE", shared: &["PMIX_NAMESPACE"] },
    Launcher { rank: "PMI_RANK", count: "PMI_SIZE", shared: &["SLURM_STEP_ID"] },
    Launcher { rank: "LOCAL_RANK", count: "LOCAL_WORLD_SIZE", shared: RENDEZVOUS },
    Launcher { rank: SLURM_RANK, count: "SLURM_NTASKS", shared: &["SLURM_STEP_ID"] },
    Launcher { rank: "PMIX_RANK", count: "PMIX_SIZE", shared: &["PMIX_NAMESPACE"] },
];
const SLURM_RANK: &str = "SLURM_PROCID";
const SCHEDULED_JOB: [&str; 4] = ["SLURM_JOB_ID", "SLURM_RESTART_COUNT", "PBS_JOBID", "LSB_JOBID"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Task {
    pub rank: u32,
    /// How many tasks the launcher started.
    pub count: Option<u32>,
    /// A hash that all tasks of one launch have. With no scheduler, the next launch may have it too.
    pub launch: u32,
}

impl Task {
    /// That of this process.
    pub fn own() -> Option<Self> {
        Self::of(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    }

    pub fn of(variable: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let number = |name: &str| variable(name)?.parse::<u32>().ok();
        // Slurm gives a rank to a job's only task too.
        let is_of_many = |it: &&Launcher| it.rank != SLURM_RANK || number(it.count).is_some_and(|count| count > 1);
        let (launcher, rank) = LAUNCHERS.iter().filter(is_of_many).find_map(|it| Some((it, number(it.rank)?)))?;
        let names = SCHEDULED_JOB.iter().chain(launcher.shared).chain([&launcher.count]);
        let settings: Vec<_> = names.map(|name| variable(name).unwrap_or_default()).collect();
        Some(Self { rank, count: number(launcher.count), launch: crc32fast::hash(settings.join(" ").as_bytes()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn task(variables: &str) -> Option<Task> {
        Task::of(|name| variables.split(' ').find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.into())))
    }

    #[test]
    fn ranks_of_one_launch_share_its_hash_and_the_next_step_does_not() {
        let of_step = |rank, step| task(&format!("SLURM_PROCID={rank} SLURM_NTASKS=4 SLURM_STEP_ID={step}")).unwrap();
        assert_eq!(of_step(3, 0), Task { rank: 3, count: Some(4), launch: of_step(0, 0).launch });
        assert_ne!(of_step(0, 1).launch, of_step(0, 0).launch);
        assert_eq!(task("SLURM_PROCID=0 SLURM_NTASKS=1"), None);
        let nested = task("SLURM_PROCID=1 SLURM_NTASKS=2 RANK=9 WORLD_SIZE=16").unwrap();
        assert_eq!((nested.rank, nested.count), (9, Some(16)));
    }
}
