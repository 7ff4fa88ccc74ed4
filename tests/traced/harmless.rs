//! A job does the same traced as untraced.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Command, Output},
};

use super::{Rig, at, has_notice, python, stderr, support};

/// Runs the words both ways. The summary must be all that the traced run adds.
fn same_both_ways(rig: &Rig, words: &[&str], adjust: impl Fn(&mut Command) -> &mut Command) -> Output {
    let bare = adjust(rig.sandbox.command(words[0]).args(&words[1..]).env("LD_PRELOAD", &rig.kernel)).output().unwrap();
    let traced = adjust(rig.run(&[]).args(words)).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&traced.stdout), String::from_utf8_lossy(&bare.stdout), "{}", stderr(&traced));
    assert_eq!(traced.status.code(), bare.status.code());
    assert!(stderr(&traced).starts_with(&(stderr(&bare) + "vramscope: ")), "{}", stderr(&traced));
    traced
}

fn hazards(flags: &[&str]) -> String {
    support::compile("traced_hazards.c", &[&["-pthread"], flags].concat()).to_str().unwrap().to_owned()
}

#[test]
fn forks_vforks_closed_descriptors_and_lookups_are_undisturbed() {
    let rig = Rig::new();
    for (what, result) in [("threads", 400), ("vfork", 10), ("clone", 5), ("descriptors", 13), ("lookups", 63)] {
        let output = same_both_ways(&rig, &[&hazards(&[]), what], |command| command.env_remove("LD_PRELOAD"));
        assert_eq!((output.status.code(), output.stdout), (Some(42), format!("{what} {result}\n").into_bytes()));
    }
}

#[test]
fn address_sanitizer_accepts_the_tracer() {
    let probe = Command::new("cc").arg("-print-file-name=libasan.so").output().unwrap();
    if !probe.stdout.starts_with(b"/") {
        return support::skip("this compiler has no AddressSanitizer");
    }
    let (rig, program) = (Rig::new(), hazards(&["-fsanitize=address"]));
    // On aarch64 the sanitizer's own `vfork` spoils the result, with or without us.
    let [_, output] = ["vfork", "clone"].map(|what| {
        same_both_ways(&rig, &[&program, what], |command| {
            command.env_remove("LD_PRELOAD").env("ASAN_OPTIONS", "detect_leaks=0")
        })
    });
    assert_eq!(output.stdout, b"clone 5\n");
}

#[test]
fn the_jobs_own_allocator_stays_preloaded() {
    let rig = Rig::new();
    let script = rig.script("context(); print(sys.argv[1] in open('/proc/self/maps').read())");
    for name in ["libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libkernel.so"] {
        if name != "libkernel.so"
            && !Path::new(&format!("/usr/lib/{}-linux-gnu/{name}", std::env::consts::ARCH)).exists()
        {
            support::skip(&format!("{name} is not installed"));
            continue;
        }
        let preload = format!("{name} {}", rig.kernel.display());
        let output = same_both_ways(&rig, &[python(), script, name], |command| command.env("LD_PRELOAD", &preload));
        assert_eq!(output.stdout, b"True\n");
        assert_eq!(rig.report()["processes"][0]["gpu"][0]["bands"]["context"], 500 << 20);
    }
}

#[test]
fn the_tracer_brings_no_libgcc_to_shadow_the_jobs() {
    let output = same_both_ways(&Rig::new(), &["sh", "-c", "grep -c libgcc_s /proc/$$/maps"], |command| command);
    assert_eq!(output.stdout, b"0\n");
}

#[test]
fn streams_and_inherited_descriptors_are_the_jobs_alone() {
    let rig = Rig::new();
    let run = format!("{} run --no-tui --", support::BINARY);
    let script = format!("echo in | {run} sh -c 'cat; echo extra >&7; echo said >&2' 7>&1 | tr a-z A-Z");
    let output = rig.sandbox.command("sh").args(["-c", &script]).output().unwrap();
    assert_eq!(output.stdout, b"IN\nEXTRA\n");
    assert!(stderr(&output).starts_with("said\n"));
}

#[test]
fn a_cleared_environment_runs_untraced() {
    let output =
        same_both_ways(&Rig::new(), &["env", "-i", "/bin/sh", "-c", "echo ${LD_PRELOAD:-none}"], |command| command);
    assert_eq!(output.stdout, b"none\n");
}

#[test]
fn a_static_program_is_watched_with_a_notice() {
    let (rig, folder) = (Rig::new(), tempfile::tempdir().unwrap());
    fs::write(folder.path().join("a.c"), "int main(void) { return 7; }").unwrap();
    if !Command::new("cc").args(["-static", "a.c"]).current_dir(&folder).output().unwrap().status.success() {
        return support::skip("this compiler cannot link statically");
    }
    let output = same_both_ways(&rig, &[folder.path().join("a.out").to_str().unwrap()], |command| command);
    assert_eq!(output.status.code(), Some(7));
    assert!(has_notice(&rig.report(), "is watched, not traced"));
}

#[test]
fn a_program_linked_to_musl_runs_as_the_job_or_as_its_grandchild() {
    let (rig, source) = (Rig::new(), "#include <stdio.h>\nint main(void) { puts(\"musl\"); return 7; }");
    fs::write(rig.sandbox.path("a.c"), source).unwrap();
    if !rig.sandbox.command("musl-gcc").arg("a.c").status().is_ok_and(|status| status.success()) {
        return support::skip("musl-gcc is not installed");
    }
    for words in [&["./a.out"][..], &["sh", "-c", "env ./a.out; exit $?"]] {
        let output = same_both_ways(&rig, words, |command| command.env_remove("LD_PRELOAD"));
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(7), &b"musl\n"[..]));
    }
    assert_eq!(rig.report()["processes"][0]["traced"], true);
}

#[test]
fn a_script_with_no_interpreter_line_goes_to_the_shell() {
    let rig = Rig::new();
    fs::write(rig.sandbox.path("job"), "echo $1").unwrap();
    fs::set_permissions(rig.sandbox.path("job"), fs::Permissions::from_mode(0o755)).unwrap();
    assert_eq!(support::succeeded(&rig.run(&[]).args(["./job", "hi"]).output().unwrap()), "hi\n");
}

#[test]
fn a_setuid_program_is_watched_with_a_notice() {
    if !nix::unistd::geteuid().is_root() {
        return support::skip_unsupported("only root can make a program that runs as another user");
    }
    let (rig, folder) = (Rig::new(), tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    let program = folder.path().join("setuid");
    fs::copy(hazards(&[]), &program).unwrap();
    std::os::unix::fs::chown(&program, Some(65534), None).unwrap();
    fs::set_permissions(&program, fs::Permissions::from_mode(0o4755)).unwrap();
    same_both_ways(&rig, &[program.to_str().unwrap(), "vfork"], |command| command.env_remove("LD_PRELOAD"));
    assert!(has_notice(&rig.report(), "is watched, not traced"));
}

#[test]
fn a_low_file_size_limit_kills_no_one() {
    let rig = Rig::new();
    for blocks in [1, 2000] {
        let script = format!("ulimit -f {blocks}; exec {} run --no-tui -- sh -c 'echo fine; exit 5'", support::BINARY);
        let output = rig.sandbox.command("sh").args(["-c", &script]).output().unwrap();
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(5), &b"fine\n"[..]), "{}", stderr(&output));
        assert!(stderr(&output).contains("ulimit -f"), "{}", stderr(&output));
    }
}

#[test]
fn a_nested_run_takes_the_job_over() {
    let rig = Rig::new();
    let inner = [support::BINARY, "run", "--no-tui", "--record", "inner.vrs", "--", python()];
    let script = rig.script("context(); mark('inside'); print(os.environ['LD_PRELOAD'].count('libvramscope'))");
    assert_eq!(support::succeeded(&rig.run(&[]).args(inner).arg(script).output().unwrap()), "1\n");
    let report = rig.sandbox.json(&["report", "--json", "inner.vrs"]);
    assert_eq!(at(&report, "inside")["gpu"][0]["bands"]["context"], 500 << 20);
}

#[test]
fn a_killed_or_stopped_collector_neither_kills_nor_holds_the_job() {
    for signal in ["SIGKILL", "SIGSTOP"] {
        let rig = Rig::new();
        let script = rig.script(&format!(
            "
            context(); pool = segment(64 * MiB); mark('before')
            victim = collector()
            os.kill(victim, signal.{signal})
            start = time.monotonic()
            churn(pool, MiB, 200_000)
            for _ in range(200): mark('alone'); cuda.cuMemFree_v2(alloc(MiB))
            print(os.system('exit 3') >> 8, time.monotonic() - start < 30)
            os.kill(victim, signal.SIGCONT)
            "
        ));
        assert_eq!(support::succeeded(&rig.run(&[]).args([python(), script]).output().unwrap()), "3 True\n");
        assert_eq!(at(&rig.report(), "before")["gpu"][0]["total"], 564 << 20);
    }
}

#[test]
fn awkward_folders_still_give_a_traced_run() {
    let rig = Rig::new();
    let (spaced, open) = (rig.sandbox.path("with space"), rig.sandbox.path("open"));
    fs::create_dir(&open).unwrap();
    fs::set_permissions(&open, fs::Permissions::from_mode(0o777)).unwrap();
    for folder in [&spaced, &open, Path::new("/proc/none")] {
        let mut run = rig.run(&[]);
        run.args([python(), rig.script("mark('in'); print(os.environ['LD_PRELOAD'].split(':')[0])")]);
        run.envs(["HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR"].map(|name| (name, folder)));
        let output = run.output().unwrap();
        let tracer = support::succeeded(&output);
        assert!(!Path::new(tracer.trim()).starts_with(folder), "{tracer}");
        assert_eq!(
            fs::metadata(Path::new(tracer.trim()).parent().unwrap()).unwrap().permissions().mode() & 0o777,
            0o700
        );
        let said = stderr(&output);
        let recording = said.lines().last().unwrap().strip_prefix("Recording: ").unwrap();
        assert_eq!(fs::metadata(recording).unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(at(&rig.sandbox.json(&["report", "--json", recording]), "in")["traced"], true);
    }
}

#[test]
fn noexec_and_full_folders_are_passed_over() {
    let rig = Rig::new();
    for options in ["noexec", "size=4k"] {
        let job = format!("{} run --no-tui --record r.vrs --force -- sh -c 'echo $LD_PRELOAD'", support::BINARY);
        let script = format!("mount -t tmpfs -o {options},mode=700 none cache || exit 77; exec {job}");
        let output = rig.sandbox.command("unshare").args(["-rm", "sh", "-c", &script]).output();
        let Some(output) = output.ok().filter(|output| stderr(output).contains("vramscope")) else {
            return support::skip_unsupported("no mount namespace can be made here");
        };
        assert!(support::succeeded(&output).contains("/run/vramscope/tracer/"), "{}", stderr(&output));
    }
}

#[test]
fn another_user_cannot_write_events_into_a_run() {
    if !nix::unistd::geteuid().is_root() {
        return support::skip_unsupported("only root can become another user");
    }
    let report = Rig::new().python(
        "
        if os.fork() == 0:
            os.setuid(65534)
            if os.fork() == 0:
                mark('stranger'); os._exit(0)
            os.wait(); os._exit(0)
        os.wait(); mark('owner')
        ",
    );
    let names: Vec<_> = super::items(&report["marks"]).iter().map(|mark| &mark["name"]).collect();
    assert_eq!(names, ["owner"]);
}

#[test]
fn a_child_whose_seccomp_filter_kills_on_socket_still_runs() {
    let (rig, sandboxed) = (Rig::new(), crate::support::compile("no_sockets.c", &[]));
    let output = rig.run(&[]).arg(sandboxed).args(["sh", "-c", "(echo forked); echo ran"]).output().unwrap();
    assert_eq!(crate::support::succeeded(&output), "forked\nran\n");
}

#[test]
fn the_filter_is_seen_behind_a_long_list_of_groups() {
    if !nix::unistd::geteuid().is_root() {
        return crate::support::skip_unsupported("it needs root");
    }
    let (rig, sandboxed) = (Rig::new(), crate::support::compile("no_sockets.c", &[]));
    let job = "import os, sys; os.setgroups(range(10**9, 10**9 + 1000)); os.execv(sys.argv[1], sys.argv[1:])";
    let output = rig.run(&[]).args(["python3", "-c", job]).arg(sandboxed).args(["sh", "-c", "echo ran"]).output();
    assert_eq!(crate::support::succeeded(&output.unwrap()), "ran\n");
}
