//! Names the container and the Slurm job that a process runs in.

use super::{environment::Environment, read_text};

/// Its name where we may learn that, or else its short id. `membership` is the text of `/proc/PID/cgroup`.
pub fn name(pid: u32, membership: &str, environment: &Environment) -> Option<String> {
    let Some(id) = id(membership) else {
        let lxc = parts(membership).find_map(|part| part.strip_prefix("lxc.payload."));
        return lxc.or_else(|| environment.first_of(&["APPTAINER_NAME", "SINGULARITY_NAME"])).map(str::to_owned);
    };
    let docker = || {
        let config = read_text(format!("/var/lib/docker/containers/{id}/config.v2.json"), 1 << 20)?;
        let config: serde_json::Value = serde_json::from_str(&config).ok()?;
        Some(config["Name"].as_str()?.trim_start_matches('/').to_owned())
    };
    let podman = || {
        let facts = read_text(format!("/proc/{pid}/root/run/.containerenv"), 4096)?;
        Some(facts.lines().find_map(|line| line.strip_prefix("name="))?.trim_matches('"').to_owned())
    };
    let pod = || environment.get("KUBERNETES_SERVICE_HOST").and(environment.get("HOSTNAME")).map(str::to_owned);
    Some(pod().or_else(docker).or_else(podman).unwrap_or_else(|| id[..12].to_owned()))
}

pub fn slurm_job(membership: &str, environment: &Environment) -> Option<String> {
    let in_cgroup =
        || parts(membership).find_map(|part| part.strip_prefix("job_")).filter(|_| membership.contains("slurm"));
    environment.get("SLURM_JOB_ID").or_else(in_cgroup).map(str::to_owned)
}

/// Every runtime names the cgroup for the id: `docker-ID.scope`, `/docker/ID`, `cri-containerd-ID.scope`.
fn id(membership: &str) -> Option<&str> {
    let mut words =
        parts(membership).filter(|part| !part.contains("conmon")).flat_map(|part| part.split(['-', '.', ':']));
    words.rfind(|word| word.len() == 64 && word.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

fn parts(membership: &str) -> impl DoubleEndedIterator<Item = &str> {
    membership.split(['/', '\n'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_runtime_gives_a_name_or_a_short_id() {
        let id = "0123456789abcdef".repeat(4);
        let named = |membership: &str, environment: &str| name(0, membership, &Environment(environment.into()));
        for path in [format!("0::/system.slice/docker-{id}.scope\n"), format!("4:memory:/docker/{id}\n")] {
            assert_eq!(named(&path, "").as_deref(), Some("0123456789ab"));
        }
        let pod = format!("0::/kubepods.slice/cri-containerd-{id}.scope");
        assert_eq!(named(&pod, "HOSTNAME=train-0\0KUBERNETES_SERVICE_HOST=x").as_deref(), Some("train-0"));
        assert_eq!(named("0::/lxc.payload.box/init.scope", "").as_deref(), Some("box"));
        assert_eq!(named("0::/user.slice", "APPTAINER_NAME=torch.sif").as_deref(), Some("torch.sif"));
        assert_eq!(named("0::/user.slice/session-3.scope", "HOSTNAME=box"), None);
    }

    #[test]
    fn another_users_slurm_job_is_known_from_its_cgroup() {
        let unreadable = Environment(String::new());
        assert_eq!(slurm_job("0::/system.slice/slurmstepd.scope/job_77/step_0\n", &unreadable).as_deref(), Some("77"));
        assert_eq!(slurm_job("0::/job_queue\n", &unreadable), None);
    }
}
