//! The live view and `--once` over nodes that a script stands in for: each has a stand-in driver of its own.

use std::fs;

use nix::sys::signal::Signal;

use crate::{
    machine, program,
    support::{Job, Sandbox, assert_has, python, report::items, signal, stderr, succeeded, wait_for},
    tty::Tty,
    variables,
};

struct Nodes {
    viewer: Sandbox,
    nodes: Vec<Sandbox>,
}

impl Nodes {
    /// `on NODE COMMAND...` prints a banner and runs the command there, with a label before each line of its output.
    fn new(count: usize) -> Self {
        let (viewer, nodes) = (machine(), (0..count).map(|_| machine()).collect::<Vec<_>>());
        for (index, node) in nodes.iter().enumerate() {
            program(
                &viewer,
                &format!("n{index}"),
                &format!("echo $$ >n{index}.pid; exec env -i {} \"$@\"", variables(node).join(" ")),
            );
        }
        program(
            &viewer,
            "on",
            "printf 'Welcome\\377\\nno newline'; echo notice >&2; \"$@\" | sed -u 's/^/0: /; s/$/\\r/'",
        );
        Self { viewer, nodes }
    }

    fn start_rank(&self, rank: usize) -> Job {
        let mut command = self.nodes[rank].command(python());
        command
            .arg("job.py")
            .env("RANK", rank.to_string())
            .env("LD_PRELOAD", self.nodes[rank].path("lib/libkernel.so"));
        // With no tracer there are no marks.
        let source = fs::read_to_string(self.nodes[rank].path("job.py"))
            .unwrap()
            .replace("mark('loaded')", "print(flush=True); input()");
        fs::write(self.nodes[rank].path("job.py"), source).unwrap();
        let mut job = Job::start_piped(&mut command);
        job.read_line().unwrap();
        job
    }

    fn shell(&self, arguments: &str) -> std::process::Output {
        self.viewer.command("sh").args(["-c", &format!("PATH=$PWD/bin:$PATH; vramscope {arguments}")]).output().unwrap()
    }

    fn screen(&self, arguments: &str) -> Tty {
        Tty::script(&self.viewer, &format!("PATH=$PWD/bin:$PATH; exec $V {arguments}"))
    }

    /// The PID of `vramscope node` on this node.
    fn pid(&self, node: usize) -> u32 {
        fs::read_to_string(self.viewer.path(&format!("n{node}.pid"))).unwrap().trim().parse().unwrap()
    }
}

fn is_traced(job: &Job) -> bool {
    crate::support::proc_text(job.pid(), "maps").contains("vramscope-ring")
}

pub fn wait_until_gone(pid: u32) {
    wait_for("the node's process to end", || {
        fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z")).then_some(())
    });
}

#[test]
fn one_reading_has_every_node_and_says_what_is_wrong_with_the_others() {
    let cluster = Nodes::new(5);
    let jobs = [0, 1].map(|rank| cluster.start_rank(rank));
    fs::remove_file(cluster.nodes[2].path("bin/vramscope")).unwrap();
    program(&cluster.nodes[3], "vramscope", "echo 'vramscope-node 9.9.9'; cat");
    program(&cluster.nodes[4], "vramscope", "echo \"error: unrecognized subcommand '$1'\" >&2; exit 2");
    let flags = "--nodes n0,n1,n2,n3,n4 --via 'on {node}'";
    let text = succeeded(&cluster.shell(&format!("--once {flags}")));
    assert_has(&text, &[&format!("n0 {} 0 0 1.5 GiB", jobs[0].pid()), &format!("n1 {} 1 0 1.8 GiB", jobs[1].pid())]);
    assert_has(
        &text,
        &["n2: has no vramscope", "n3: has another version of vramscope, 9.9.9", "n4: has another version"],
    );
    let report: serde_json::Value =
        serde_json::from_str(&succeeded(&cluster.shell(&format!("--json {flags}")))).unwrap();
    assert_eq!([&report["devices"], &report["processes"], &report["nodes"]].map(|list| items(list).len()), [2, 2, 5]);
    assert!(report["processes"][1]["node"].is_string() && report["nodes"][2]["problem"].is_string());
    assert_has(&stderr(&cluster.shell("--once --nodes n2 --via 'on {node}'")), &["no node answered"]);
}

#[test]
fn a_launchers_error_that_comes_in_pieces_is_read_whole() {
    let cluster = Nodes::new(1);
    program(
        &cluster.viewer,
        "on",
        "printf 'n0: Connection ' >&2; sleep 0.1; echo Bye; sleep 0.1; echo refused >&2; exit 255",
    );
    let output = cluster.shell("--once --nodes n0 --via 'on {node}' 2>&1");
    assert_has(&String::from_utf8_lossy(&output.stdout), &["lost: n0: Connection refused"]);
}

#[test]
fn no_name_becomes_shell_syntax() {
    let cluster = Nodes::new(1);
    program(&cluster.viewer, "ssh", "shift 3; sh -c \"$*\"");
    program(
        &cluster.viewer,
        "kubectl",
        "case $1 in get) echo 'pod/a;touch made'; echo pod/n0;; *) shift 2; n=$1; shift 2; sh -c \"$n $*\";; esac",
    );
    for name in ["n0;touch made", "$(touch made)", "-oProxyCommand=touch"] {
        assert_has(&stderr(&cluster.shell(&format!("--once '--ssh={name}'"))), &["is not a node's name"]);
    }
    assert_has(&stderr(&cluster.shell("--once --slurm '1;touch made'")), &["is not a Slurm job's number"]);
    assert_has(
        &succeeded(&cluster.shell("--once --kubectl 'app=$(touch made)'")),
        &["is not a node's name", "n0 0 Stand-in GPU"],
    );
    let output = cluster.shell("--once --ssh n0 --user '$(touch made)'");
    assert_has(&String::from_utf8_lossy(&output.stdout), &["there is no user \"$(touch made)\""]);
    assert!(!cluster.viewer.path("made").exists());
    assert_has(&stderr(&cluster.shell("--nodes n0 --via on")), &["needs {node}"]);
}

#[test]
fn keys_reach_the_selected_node_of_pods() {
    let cluster = Nodes::new(2);
    let jobs = [0, 1].map(|rank| cluster.start_rank(rank));
    program(
        &cluster.viewer,
        "kubectl",
        "case $* in 'get pods -l app=train -o name') echo pod/n0; echo pod/n1;;
        'exec -i '*' -- vramscope node') on $3 $5 $6;; *) exit 1;; esac",
    );
    let mut tty = cluster.screen("--kubectl app=train");
    tty.expect(&["2 nodes, 2 GPUs, 2 ranks", "1.5 GiB", "1.8 GiB"]);
    tty.press("jj");
    tty.expect(&["rank 1 on n1"]);
    tty.press("a");
    tty.expect(&[&format!("Load the tracer into process {}", jobs[1].pid())]);
    tty.press("y");
    tty.expect(&["traced"]);
    assert_eq!(jobs.each_ref().map(is_traced), [false, true]);
    tty.press("i");
    tty.expect(&["Inspected at"]);
    tty.press("R");
    tty.expect(&[&format!("PID {}", jobs[1].pid()), "has nothing that is safe to release"]);
    let pids = [0, 1].map(|node| cluster.pid(node));
    tty.quit();
    pids.into_iter().for_each(wait_until_gone);
}

#[test]
fn a_node_that_is_slow_or_lost_says_so_and_rejoins_and_none_outlives_a_killed_viewer() {
    let cluster = Nodes::new(2);
    let _jobs = [0, 1].map(|rank| cluster.start_rank(rank));
    let mut tty = cluster.screen("--nodes n0,n1 --via 'on {node}'");
    tty.expect(&["2 ranks"]);
    signal(cluster.pid(1), Signal::SIGSTOP);
    tty.expect(&["n1 slow: no answer for", "1 not answering", "1.5 GiB"]);
    signal(cluster.pid(1), Signal::SIGCONT);
    tty.wait_until("it to answer", |tty| !tty.has("not answering"));

    fs::remove_file(cluster.nodes[1].path("bin/vramscope")).unwrap();
    signal(cluster.pid(1), Signal::SIGKILL);
    tty.expect(&["n1 has no vramscope", "1 ranks"]);
    std::os::unix::fs::symlink(crate::support::BINARY, cluster.nodes[1].path("bin/vramscope")).unwrap();
    tty.expect(&["2 ranks", "1.8 GiB"]);
    tty.signal(Signal::SIGKILL);
    [0, 1].map(|node| cluster.pid(node)).into_iter().for_each(wait_until_gone);
}
