//! A job that uses the package while commands from outside attach to it.

use std::{
    fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::Path,
    process::Command,
};

use nix::unistd::{Uid, chown, geteuid};

use crate::{
    Rig,
    support::{self, BINARY, Gpu, Job, assert_has, report::items, succeeded, wait_for},
};

/// Made-up users.
const OWNER: u32 = 61_001;
const STRANGER: u32 = 61_002;

#[test]
fn the_end_of_a_duration_costs_one_measurement() {
    Rig::new().python_that_allows_ptrace(
        "
        import warnings; warnings.simplefilter('ignore')
        context(); outside('attach', '--duration', '5s')
        with vramscope.measure() as m: until(lambda: not is_traced())
        assert m.gpu.needed is None and 'has ended' in m.problem, m
        with vramscope.measure() as m: alloc(8 * MiB)
        equal(m.gpu.needed, 8 * MiB)
        ",
    );
}

#[test]
fn an_attach_that_a_command_made_by_itself_lapses_but_not_under_a_measurement() {
    Rig::new().python_that_allows_ptrace(
        "
        context(); os.environ['VRAMSCOPE_IDLE_DETACH'] = '500ms'
        for command in ('inspect', 'release'):
            outside(command); until(lambda: not is_traced())
        os.environ['VRAMSCOPE_IDLE_DETACH'] = '3s'
        measure = vramscope.measure; outside('inspect')
        with measure() as m: time.sleep(4); alloc(8 * MiB)
        equal(m.gpu.needed, 8 * MiB)
        until(lambda: not is_traced())
        ",
    );
}

#[test]
fn an_explicit_attach_makes_a_temporary_one_permanent() {
    Rig::with(0).python_that_allows_ptrace(
        "
        os.environ['VRAMSCOPE_IDLE_DETACH'] = '3s'
        def by_command(): assert 'until it exits' in outside('attach')
        for attach in (by_command, vramscope.attach):
            outside('inspect'); attach(); time.sleep(4)
            assert is_traced()
            outside('detach')
        equal(len([name for name in os.listdir('state/vramscope') if name.endswith('.run')]), 2)
        ",
    );
}

#[test]
fn a_job_is_inspected_and_released_after_its_recording_has_been_removed() {
    Rig::new().python_that_allows_ptrace(
        "
        context(); outside('attach', '--record', 'job.vrs'); os.remove('job.vrs')
        from arrays import Array
        kept = Array()
        assert 'kept' in outside('inspect') and 'kept' in outside('release')
        equal(vramscope.inspect().references[0].paths, ('kept',))
        ",
    );
}

/// A rig whose programs any user can run. `None` unless the test may act as other users.
fn public_rig() -> Option<Rig> {
    if !geteuid().is_root() || !Path::new("/usr/bin/python3").exists() {
        support::skip_unsupported("it needs root, and a Python that any user can run");
        return None;
    }
    let rig = Rig::with(0);
    fs::set_permissions(rig.sandbox.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    let package = concat!(env!("CARGO_MANIFEST_DIR"), "/src/python");
    succeeded(&rig.sandbox.command("cp").args(["-r", BINARY, package, "."]).output().unwrap());
    Some(rig)
}

fn as_user(rig: &Rig, user: u32, program: &str) -> Command {
    let home = rig.sandbox.path(&format!("home{user}"));
    fs::create_dir_all(&home).unwrap();
    chown(&home, Some(Uid::from_raw(user)), None).unwrap();
    let mut command = rig.sandbox.command(program);
    command.uid(user).gid(user).env("XDG_STATE_HOME", &home).env("XDG_CACHE_HOME", &home);
    command.env("PYTHONPATH", "python").env("VRAMSCOPE_BINARY", "./vramscope").env("PYTHONDONTWRITEBYTECODE", "1");
    command
}

/// A Python that prints the value of each line that it is given.
fn evaluator(rig: &Rig, user: u32) -> Job {
    rig.write("job.py", "import sys\nfor line in sys.stdin: print(eval(line), flush=True)");
    let mut job = Job::start_piped(as_user(rig, user, "/usr/bin/python3").args(["-W", "ignore", "job.py"]));
    assert_eq!(job.ask("1"), "1");
    job
}

#[test]
fn after_roots_inspect_the_jobs_user_is_heard_and_gets_only_its_own_processes() {
    let Some(rig) = public_rig() else { return };
    let (mut job, mut stranger, roots) = (evaluator(&rig, OWNER), evaluator(&rig, STRANGER), rig.sandbox.sleeper());
    let pid = job.pid().to_string();
    rig.sandbox.install("nvml.c", "libnvidia-ml.so.1", &[]);
    rig.sandbox.set_driver(support::DRIVER_VERSION, 0);
    rig.sandbox.set_gpu(0, &Gpu::default().holding(roots.pid(), support::GIB));
    rig.sandbox.stdout(&["inspect", &pid]);
    let pids = |report: &serde_json::Value| items(&report["processes"]).iter().map(|it| it["pid"].clone()).collect();
    let recorded: Vec<_> = pids(&rig.sandbox.json(&["report", "--json"]));
    assert!(recorded.contains(&roots.pid().into()));

    assert_eq!(job.ask("75 < mib(measured(lambda: b'x' * (80 * MiB)).host)[0] < 85"), "True");
    assert_eq!(job.ask("vramscope.inspect().as_dict()['processes'][0]['pid']"), pid);
    succeeded(&as_user(&rig, OWNER, "./vramscope").args(["inspect", &pid]).output().unwrap());
    assert_eq!(job.ask("os.access(vramscope.attach(), os.R_OK)"), "False");

    // What the collector hands over is a copy, which has the job and not root's own process.
    assert_eq!(job.ask("ask_collector(socket_name(), 'Flush', 'home61001/copy.vrs')['failures']"), "[]");
    let copied: Vec<_> = pids(&rig.sandbox.json(&["report", "--json", "home61001/copy.vrs"]));
    assert!(copied.contains(&job.pid().into()) && !copied.contains(&roots.pid().into()), "{copied:?}");
    let about_root = format!("ask_collector(socket_name(), {{'Inspect': {{'pid': {}}}}})['failures']", roots.pid());
    assert_has(&job.ask(&about_root), &["is another user's"]);
    let name = job.ask("socket_name()");
    assert_eq!(stranger.ask(&format!("ask_collector('{name}', 'Flush')")), "None");
}

#[test]
fn another_users_socket_in_the_place_of_a_dead_collector_is_not_believed() {
    let Some(rig) = public_rig() else { return };
    let (mut job, mut stranger) = (evaluator(&rig, OWNER), evaluator(&rig, STRANGER));
    let pid = job.pid().to_string();
    for by_the_job in [true, false] {
        job.ask("vramscope.attach()");
        let name = job.ask("socket_name()");
        job.ask("kill_own_collector()");
        stranger.ask(&format!("globals().update(server=listen('{name}'))"));
        if by_the_job {
            assert_eq!(job.ask("measured(list).problem"), "None");
        } else {
            assert_has(&rig.sandbox.stdout(&["attach", &pid]), &["Attached to process"]);
        }
        assert_eq!(stranger.ask("received_by(server)"), "b''");
        wait_for("a new collector", || (job.ask("socket_name()") != name).then_some(()));
    }
}

#[test]
fn a_job_in_a_container_measures_itself_through_a_collector_outside() {
    let flags = ["--pid", "--fork", "--kill-child", "--mount-proc", "--net"];
    if !Command::new("unshare").args(flags).arg("true").output().is_ok_and(|it| it.status.success()) {
        return support::skip_unsupported("it takes root to make namespaces");
    }
    let rig = Rig::new();
    let neighbour = rig.sandbox.sleeper();
    rig.sandbox.hold(0, neighbour.pid(), support::GIB);
    rig.write(
        "job.py",
        "
        print('ready'); input(); context()
        equal(measured(lambda: alloc(8 * MiB)).gpu.needed, 8 * MiB)
        with raises(vramscope.Error, 'outside its container'): vramscope.inspect()
        ask_collector(socket_name(), 'Flush', 'copy.vrs'); print('done')
        ",
    );
    let mut unshare = Job::start_piped(rig.allowing_ptrace("unshare").args(flags).args([support::python(), "job.py"]));
    assert_eq!(unshare.read_line().unwrap(), "ready");
    let pid = support::proc_text(unshare.pid(), &format!("task/{}/children", unshare.pid()));
    rig.sandbox.stdout(&["inspect", pid.trim()]);
    assert_eq!(unshare.ask(""), "done");
    let lists_neighbour = |words: &[&str]| rig.sandbox.stdout(words).contains("sleep");
    assert!(lists_neighbour(&["report", "--json"]) && !lists_neighbour(&["report", "--json", "copy.vrs"]));
}
