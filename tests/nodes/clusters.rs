//! Real sshd and real Slurm, with two nodes each, in namespaces of their own. See `cluster.sh`.

use std::{fs, process::Command};

use serde_json::Value;

use crate::{
    machine, program,
    support::{Job, Sandbox, assert_has, proc_text, python, report::items, skip, succeeded, wait_for},
    tty::Tty,
    variables,
};

const NAMESPACES: [&str; 6] = ["--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"];

struct Cluster {
    daemons: Job,
    head: Sandbox,
}

impl Cluster {
    fn start(head: Sandbox, kind: &str, daemon: &str) -> Option<Self> {
        let may_unshare =
            Command::new("unshare").args(NAMESPACES).arg("true").output().is_ok_and(|it| it.status.success());
        if !may_unshare || !fs::exists(daemon).unwrap() {
            skip(&format!("it needs root, and {daemon}"));
            return None;
        }
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/nodes/cluster.sh");
        let mut daemons = Job::start_piped(head.command("unshare").args(NAMESPACES).args(["sh", script, kind]));
        assert_eq!(daemons.read_line().as_deref(), Some("ready"));
        Some(Self { daemons, head })
    }

    /// The words that run a shell's line on the head node.
    fn words(&self, line: &str) -> Vec<String> {
        let pid = self.daemons.pid();
        let first = proc_text(pid, &format!("task/{pid}/children")).trim().to_owned();
        let enter =
            ["nsenter", "--target", &first, "--net", "--uts", "--pid", "--mount", "--wd", "env"].map(String::from);
        let shell = ["sh".into(), "-c".into(), format!("export SLURM_CONF=$PWD/slurm.conf; {line}")];
        [&enter[..], &variables(&self.head), &shell].concat()
    }

    fn command(&self, line: &str) -> Command {
        let words = self.words(line);
        let mut command = self.head.command(&words[0]);
        command.args(&words[1..]);
        command
    }

    fn stdout(&self, line: &str) -> String {
        succeeded(&self.command(line).output().unwrap())
    }

    fn screen(&self, line: &str) -> Tty {
        Tty::start(&self.head, &self.words(line).iter().map(String::as_str).collect::<Vec<_>>(), (80, 24))
    }

    fn wait_until_no_node_is_left(&self) {
        wait_for("the nodes to end", || {
            (self.stdout("pgrep -fc '[v]ramscope node' || true").trim() == "0").then_some(())
        });
    }
}

const WAIT: &str = "export THEN='print(flush=True); time.sleep(300)'";

#[test]
fn over_ssh_each_node_has_its_own_name_and_gets_its_own_requests() {
    let (head, nodes) = (machine(), [machine(), machine()]);
    for (number, node) in (1..).zip(&nodes) {
        fs::write(head.path(&format!("n{number}.env")), variables(node).join(" ")).unwrap();
        fs::write(node.path("home/.bashrc"), "echo Welcome to the cluster").unwrap();
        let source = fs::read_to_string(node.path("job.py")).unwrap().replace("mark('loaded')", "");
        fs::write(node.path("job.py"), source).unwrap();
    }
    program(&head, "ssh", "exec /usr/bin/ssh -F ssh_config \"$@\"");
    let Some(cluster) = Cluster::start(head, "ssh", "/usr/sbin/sshd") else { return };
    let _jobs = [0, 1].map(|rank| {
        let (job, python) = (nodes[rank].path("job.py"), python());
        let line = format!("ssh -q n{} \"{WAIT}; RANK={rank} {python} {}\"", rank + 1, job.display());
        let mut job = Job::start_piped(&mut cluster.command(&line));
        while !job.read_line().unwrap().is_empty() {}
        job
    });
    let traced = || {
        let report: Value = serde_json::from_str(&cluster.stdout("vramscope --ssh n1,n2 --json")).unwrap();
        let row = |it: &Value| format!("{} {} {}", it["node"].as_str().unwrap(), it["rank"], it["traced"]);
        items(&report["processes"]).iter().map(row).collect::<Vec<_>>()
    };
    assert_eq!(traced(), ["n1 0 false", "n2 1 false"]);

    let mut tty = cluster.screen("vramscope --ssh n1,n2,127.0.0.13");
    tty.expect(&["3 nodes, 2 GPUs, 2 ranks", "127.0.0.13 lost: ssh: connect to host", "Connection refused"]);
    tty.press("kkj");
    tty.expect(&["rank 1 on n2"]);
    tty.press("a");
    tty.expect(&["Load the tracer"]);
    tty.press("y");
    tty.expect(&["traced"]);
    assert_eq!(traced(), ["n1 0 false", "n2 1 true"]);
    tty.press("\x1b");
    cluster.stdout("pkill -KILL -f '[v]ramscope node'");
    tty.expect(&["n1 lost"]);
    tty.expect(&["2 ranks", "1 not answering"]);
    cluster.stdout("pkill -KILL -f '^vramscope --ssh'");
    cluster.wait_until_no_node_is_left();
}

#[test]
fn under_slurm_tasks_share_a_folder_and_the_jobs_nodes_are_watched() {
    let Some(cluster) = Cluster::start(machine(), "slurm", "/usr/sbin/slurmctld") else { return };
    let said = cluster.stdout(&format!("srun -N2 -n4 vramscope run --record job/ -- {} job.py 2>&1", python()));
    assert_eq!(said.matches("At the peak: context").count(), 2, "one for a GPU and one for the host in\n{said}");
    for report in ["vramscope report job/", "vramscope report"] {
        assert_has(&cluster.stdout(report), &["4 ranks", "Rank 1 on head is the heaviest", "job.py:6", "0, 2-3"]);
    }

    // The job takes every CPU of both nodes.
    let mut job =
        Job::start_piped(&mut cluster.command(&format!("{WAIT}; srun -N2 -n4 vramscope run -- {} job.py", python())));
    (0..4).for_each(|_| drop(job.read_line()));
    let number = cluster.stdout("squeue --noheader --format=%i --states=running").trim().to_owned();
    assert_has(
        &cluster.stdout(&format!("vramscope --once --slurm {number}")),
        &["on 2 nodes", "n1 0 Stand-in GPU", "n2 0 Stand-in GPU"],
    );
    let mut tty = cluster.screen(&format!("vramscope --slurm {number}"));
    tty.expect(&["2 nodes, 2 GPUs", "rank 1: imbalance"]);
    tty.press("i");
    tty.expect(&["Inspected at"]);
    tty.quit();
    cluster.wait_until_no_node_is_left();
    assert_eq!(cluster.stdout("squeue --noheader --format=%i --states=running").trim(), number);
    assert_has(&cluster.stdout("vramscope --slurm 999 2>&1 || true"), &["squeue failed", "Invalid job id"]);
}
