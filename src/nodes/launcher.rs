//! The flags that name nodes, and the command that starts `vramscope node` on one.

use std::process::{Command, Stdio};

use anyhow::{Context, bail, ensure};

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Many nodes")]
#[group(skip)]
pub struct NodeArgs {
    /// Watch these nodes over ssh
    #[arg(long, value_name = "NODES", value_delimiter = ',', group = "launcher")]
    ssh: Vec<String>,
    /// Watch the nodes of this Slurm job
    #[arg(long, value_name = "JOB", group = "launcher")]
    slurm: Option<String>,
    /// Watch the pods that this label selector matches
    #[arg(long, value_name = "SELECTOR", group = "launcher")]
    kubectl: Option<String>,
    /// Watch these nodes through the launcher of --via
    #[arg(long, value_name = "NODES", value_delimiter = ',', group = "launcher", requires = "via")]
    nodes: Vec<String>,
    /// A command that runs its further arguments on {node}, as in 'docker exec -i {node}'
    #[arg(long, value_name = "COMMAND", requires = "nodes")]
    via: Option<String>,
}

#[derive(Clone)]
pub struct Launcher {
    /// With `{node}` in them.
    words: Vec<String>,
    nodes: Nodes,
}

#[derive(Clone)]
enum Nodes {
    Given(Vec<String>),
    OfSlurmJob(String),
    Pods(String),
}

impl NodeArgs {
    /// `None` if they name no node.
    pub fn launcher(&self) -> anyhow::Result<Option<Launcher>> {
        let (template, nodes) = match self {
            Self { via: Some(via), nodes, .. } => (via.clone(), Nodes::Given(nodes.clone())),
            // A password or a question about a host's key could not be answered under the screen.
            Self { ssh, .. } if !ssh.is_empty() => ("ssh -T -o BatchMode=yes {node}".into(), Nodes::Given(ssh.clone())),
            Self { slurm: Some(job), .. } => {
                let is_number =
                    job.starts_with(|c: char| c.is_ascii_digit()) && job.chars().all(|c| "0123456789_+".contains(c));
                ensure!(is_number, "{job:?} is not a Slurm job's number; `squeue --me` lists yours");
                let step = "--overlap --nodes=1 --ntasks=1 --nodelist={node} --mpi=none --job-name=vramscope";
                (format!("srun --jobid={job} {step}"), Nodes::OfSlurmJob(job.clone()))
            }
            Self { kubectl: Some(selector), .. } => ("kubectl exec -i {node} --".into(), Nodes::Pods(selector.clone())),
            _ => return Ok(None),
        };
        let words = shlex::split(&template).context("--via has a quote that is not closed")?;
        ensure!(words.iter().any(|word| word.contains("{node}")), "--via needs {{node}} where the node's name goes");
        Ok(Some(Launcher { words, nodes }))
    }
}

impl Launcher {
    /// Whether `nodes` may give others later: a pod that is replaced has a new name.
    pub fn nodes_can_change(&self) -> bool {
        matches!(self.nodes, Nodes::Pods(_))
    }

    pub fn nodes(&self) -> anyhow::Result<Vec<String>> {
        let names = match &self.nodes {
            Nodes::Given(names) => {
                names.iter().try_for_each(|name| check_name(name.trim()))?;
                names.join("\n")
            }
            Nodes::OfSlurmJob(job) => {
                let list = output("squeue", &["--noheader", "--format=%N", &format!("--jobs={job}")])?;
                let list = list.split_whitespace().collect::<Vec<_>>().join(",");
                ensure!(!list.is_empty(), "Slurm job {job} has no nodes: it is still waiting, or has ended");
                output("scontrol", &["show", "hostnames", &list])?
            }
            Nodes::Pods(selector) => output("kubectl", &["get", "pods", "-l", selector, "-o", "name"])?,
        };
        let mut nodes = Vec::new();
        for name in names.lines().map(|line| line.trim().trim_start_matches("pod/").to_owned()) {
            nodes.extend((!name.is_empty() && !nodes.contains(&name)).then_some(name));
        }
        ensure!(!nodes.is_empty(), "no pod matches; `kubectl get pods --show-labels` lists those of this namespace");
        Ok(nodes)
    }

    pub(super) fn command(&self, node: &str) -> anyhow::Result<Command> {
        check_name(node)?;
        let mut words = self.words.iter().map(|word| word.replace("{node}", node));
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words).args(["vramscope", "node"]);
        if matches!(self.nodes, Nodes::OfSlurmJob(_)) {
            // Inside an allocation, its settings would be taken for those of our step.
            let is_setting =
                |name: &str| name.starts_with("SLURM_") && !name.starts_with("SLURM_CONF") && name != "SLURM_JWT";
            for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_setting)) {
                command.env_remove(name);
            }
        }
        Ok(command)
    }
}

/// A launcher may hand the name to a shell, or read it as a flag.
fn check_name(name: &str) -> anyhow::Result<()> {
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-@:/".contains(c));
    ensure!(
        is_plain && !name.is_empty() && !name.starts_with('-'),
        "{name:?} is not a node's name, which has only letters, digits and . _ - @ : /, and does not start with -"
    );
    Ok(())
}

fn output(program: &str, arguments: &[&str]) -> anyhow::Result<String> {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    if !output.status.success() {
        bail!("{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
