//! The files of a run: nothing is lost, nothing is taken, and each is found again.

use std::{
    fs,
    os::unix::{
        fs::{MetadataExt, PermissionsExt, chown},
        process::CommandExt,
    },
    process::Stdio,
};

use super::{
    Rig, items, python, stderr,
    support::{self, BINARY, Job, skip_unsupported, succeeded, wait_for},
};

#[test]
fn force_replaces_files_only_once_the_job_has_started() {
    let rig = Rig::new();
    let (flags, files) =
        (["--force", "--record", "r.vrs", "--events", "e"], ["r.vrs", "e"].map(|it| rig.sandbox.path(it)));
    for file in &files {
        fs::write(file, "old").unwrap();
    }
    let count = || fs::read_dir(rig.sandbox.path("")).unwrap().count();
    let before = count();
    assert_eq!(rig.run(&flags).arg("no-such-program").output().unwrap().status.code(), Some(127));
    assert!(files.iter().all(|file| fs::read(file).unwrap() == b"old"));
    succeeded(&rig.run(&flags).arg("true").output().unwrap());
    assert!(files.iter().all(|file| fs::read(file).unwrap() != b"old"));
    assert_eq!((count(), &rig.report()["complete"]), (before, &true.into()));
}

#[test]
fn a_pipe_is_refused_before_the_job_starts() {
    let rig = Rig::new();
    nix::unistd::mkfifo(&rig.sandbox.path("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    for flags in [["--record", "pipe"], ["--events", "pipe"], ["--record", "/dev/stdout"]] {
        let output = rig.run(&flags).args(["echo", "ran"]).output().unwrap();
        assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
        assert!(stderr(&output).contains("needs a regular file"), "{}", stderr(&output));
    }
}

#[test]
fn root_leaves_nothing_in_a_users_home() {
    if !nix::unistd::geteuid().is_root() {
        return skip_unsupported("it needs root");
    }
    let rig = Rig::new();
    let theirs = ["home", "run"].map(|name| rig.sandbox.path(name));
    for folder in &theirs {
        chown(folder, Some(65534), None).unwrap();
    }
    fs::write(rig.sandbox.path("ipykernel.py"), "").unwrap();
    let sudo = |words: &[&str]| {
        let mut command = rig.sandbox.vramscope(words);
        command.env_remove("XDG_STATE_HOME").env_remove("XDG_CACHE_HOME").env_remove("XDG_DATA_HOME");
        command.env("LD_PRELOAD", &rig.kernel).env("VRAMSCOPE_LOG", "info").output().unwrap()
    };
    succeeded(&sudo(&["run", "--", python(), rig.script("context(); mark('made')")]));
    assert!(succeeded(&sudo(&["report"])).contains("made"));
    sudo(&["doctor"]);
    assert!(stderr(&sudo(&["kernel", "--python", python()])).contains("another user"));
    assert!(theirs.iter().all(|folder| fs::read_dir(folder).unwrap().count() == 0));
}

#[test]
fn report_inside_a_job_means_that_job() {
    let rig = Rig::new();
    let job = format!("{BINARY} run --no-tui -- true; {BINARY} report --json");
    let report: serde_json::Value =
        serde_json::from_str(&succeeded(&rig.run(&[]).args(["sh", "-c", &job]).output().unwrap())).unwrap();
    assert!(report["job"]["command"].as_str().unwrap().starts_with("sh -c"), "{}", report["job"]);
    assert_eq!(rig.report()["job"]["command"], "true");
}

#[test]
fn the_pid_of_run_or_of_its_shell_shows_the_job_traced() {
    let rig = Rig::new();
    let script = rig.script("mark('in'); open('ready', 'w').write(f'{os.getpid()} {os.getppid()}'); wait_for('go')");
    let line = format!("{BINARY} run --no-tui -- {} {script}; :", python());
    let mut shell = Job::start(rig.sandbox.command("sh").args(["-c", &line]).stderr(Stdio::null()));
    let pids = wait_for("the job", || fs::read_to_string(rig.sandbox.path("ready")).ok().filter(|it| !it.is_empty()));
    let (job, run) = pids.split_once(' ').unwrap();
    let seen = [run, &shell.pid().to_string()].map(|pid| rig.sandbox.json(&["--once", "--json", "-p", pid]));
    fs::write(rig.sandbox.path("go"), "").unwrap();
    shell.0.wait().unwrap();
    for once in seen {
        let rows: Vec<_> =
            items(&once["processes"]).iter().filter(|row| row["pid"] == job.parse::<u32>().unwrap()).collect();
        assert!(rows.len() == 1 && rows[0]["traced"] == true, "{once:#}");
    }
}

#[test]
fn the_diagnostic_log_has_the_collectors_lines_and_stays_off_the_streams() {
    let rig = Rig::new();
    let output = rig.run(&[]).args(["echo", "out"]).env("VRAMSCOPE_LOG", "debug:my.log").output().unwrap();
    assert!(succeeded(&output) == "out\n" && !stderr(&output).contains("DEBUG"));
    let log = fs::read_to_string(rig.sandbox.path("my.log")).unwrap();
    assert!(log.contains("collector::baselines: no baseline is stored"), "{log}");
    assert_eq!(fs::metadata(rig.sandbox.path("my.log")).unwrap().mode() & 0o777, 0o600);
    let output = rig.run(&[]).arg("true").env("VRAMSCOPE_LOG", "no/such/folder").output().unwrap();
    assert!(output.status.success() && stderr(&output).contains("there is no diagnostic log"));
}

#[test]
fn few_processes_allowed_give_a_run_or_a_clear_error() {
    const UNUSED_UID: u32 = 61_507;
    if !nix::unistd::geteuid().is_root() {
        return skip_unsupported("only root can become a user that has no other process");
    }
    let sandbox = support::Sandbox::new();
    fs::copy(BINARY, sandbox.path("vramscope")).unwrap();
    fs::set_permissions(sandbox.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    // A user each, so that no process of an earlier round counts against the limit.
    for limit in (1..=14).chain([40]) {
        let user = UNUSED_UID + limit;
        succeeded(&sandbox.command("chown").args(["-R", &user.to_string(), "state", "cache"]).output().unwrap());
        let line = format!("ulimit -u {limit}; exec ./vramscope run --no-tui -- /bin/sh -c 'exit 7'");
        let output = sandbox.command("/bin/bash").args(["-c", &line]).uid(user).gid(user).output().unwrap();
        let said = stderr(&output);
        assert!(!said.contains("panicked"), "{limit}: {said}");
        assert!(output.status.code() == Some(7) || (limit < 40 && said.contains("ulimit -u")), "{limit}: {said}");
    }
}
