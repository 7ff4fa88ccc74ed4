//! Names the container and the Slurm job that a process runs in.

use super::{environment::Environment, proc_text, read_text, stat};
use crate::model::record::Pod;

const DEEPEST_TREE: usize = 64;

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
    Some(pod_name(environment).or_else(docker).or_else(podman).unwrap_or_else(|| id[..12].to_owned()))
}

fn pod_name(environment: &Environment) -> Option<String> {
    environment.get("KUBERNETES_SERVICE_HOST").and(environment.first_of(&["POD_NAME", "HOSTNAME"])).map(str::to_owned)
}

pub fn pod(pid: u32, environment: &Environment) -> Option<Pod> {
    let name = pod_name(environment)?;
    let read = |path: &str| read_text(format!("/proc/{pid}/root/{path}"), 4096);
    let of_account = |folder| read(&format!("{folder}/secrets/kubernetes.io/serviceaccount/namespace"));
    let searched = || Some(read("etc/resolv.conf")?.split_once(".svc.")?.0.rsplit(' ').next()?.to_owned());
    let given = environment.get("POD_NAMESPACE").map(str::to_owned);
    let namespace = given.or_else(|| ["run", "var/run"].into_iter().find_map(of_account)).or_else(searched);
    // The pod chooses what is at those paths, so nothing but a namespace's name may be passed on.
    let is_name = |text: &String| text.len() < 64 && text.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'));
    Some(Pod { name, namespace: namespace.map(|text| text.trim().to_owned()).filter(is_name) })
}

/// Another user's environment cannot be read, but the cgroup can.
pub fn slurm_job(pid: u32, membership: &str, environment: &Environment) -> Option<String> {
    let in_cgroup =
        || parts(membership).find_map(|part| part.strip_prefix("job_")).filter(|_| membership.contains("slurm"));
    environment.get("SLURM_JOB_ID").or_else(in_cgroup).map(str::to_owned).or_else(|| {
        // From Slurm 26.05 on, the cgroup is named for the job's unique id, the SLUID, and not for its number.
        let sluid = parts(membership).skip_while(|part| !part.ends_with("slurmstepd.scope")).nth(1)?;
        (sluid.starts_with('s') && sluid != "system").then(|| job_of_step_daemon(pid).unwrap_or_else(|| sluid.into()))
    })
}

/// The ancestor that started the step has the title `slurmstepd: [JOB.STEP]`.
fn job_of_step_daemon(pid: u32) -> Option<String> {
    let ancestors = std::iter::successors(Some(pid), |&pid| Some(stat(pid)?.ppid as u32));
    ancestors.take(DEEPEST_TREE).find_map(|pid| {
        let title = proc_text(pid, "cmdline")?;
        let (job, _) = title.strip_prefix("slurmstepd: [")?.split_once('.')?;
        job.parse::<u32>().is_ok().then(|| job.into())
    })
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
    use std::{
        io::{BufRead, BufReader},
        os::unix::process::CommandExt,
        process::{Command, Stdio},
    };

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
    fn a_job_whose_cgroup_has_an_opaque_name_is_known_from_its_step_daemon() {
        let (unreadable, membership) =
            (Environment(String::new()), "0::/system.slice/n1_slurmstepd.scope/s5K1KKYAYG5D00/step_0\n");
        let script = "sleep 60 & echo $!; read line; kill $!";
        let mut daemon = Command::new("sh");
        daemon.arg0("slurmstepd: [812.batch]").args(["-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut daemon = daemon.spawn().unwrap();
        let task = BufReader::new(daemon.stdout.take().unwrap()).lines().next().unwrap().unwrap().parse().unwrap();
        let found = slurm_job(task, membership, &unreadable);
        daemon.wait().unwrap();
        assert_eq!(found.as_deref(), Some("812"));
        assert_eq!(slurm_job(0, membership, &unreadable).as_deref(), Some("s5K1KKYAYG5D00"));
        assert_eq!(slurm_job(0, "0::/system.slice/slurmstepd.scope/system\n", &unreadable), None);
    }

    #[test]
    fn another_users_slurm_job_is_known_from_its_cgroup() {
        let unreadable = Environment(String::new());
        assert_eq!(
            slurm_job(0, "0::/system.slice/slurmstepd.scope/job_77/step_0\n", &unreadable).as_deref(),
            Some("77")
        );
        assert_eq!(slurm_job(0, "0::/job_queue\n", &unreadable), None);
    }
}
