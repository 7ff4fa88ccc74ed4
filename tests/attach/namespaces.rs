//! Jobs that share little with the loader: another user's, one in a container, one with an old glibc.

use std::{
    env, fs,
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
};

use nix::{sys::signal::Signal, unistd::geteuid};

use crate::{
    LIBRARY, LIBRARY_FLAGS, PROGRAM, Public, Running,
    attach::{self, Reason},
    load, proc_text,
    refusals::NOBODY,
    signal,
    support::{compile, skip, skip_unsupported},
};

#[test]
fn root_gives_a_users_job_none_of_its_files() {
    if !geteuid().is_root() {
        return skip_unsupported("it takes root to be two users");
    }
    let public = Public::new();
    let job = Running::start(Command::new(public.path("job")).arg("doze").uid(NOBODY).gid(NOBODY));
    assert_eq!(load(job.pid()).unwrap().status, 1007);
    let maps = proc_text(job.pid(), "maps");
    let range = maps.lines().find(|line| line.contains("libvramscope-")).unwrap().split(' ').next().unwrap();
    let file = fs::metadata(format!("/proc/{}/map_files/{range}", job.pid())).unwrap();
    assert_eq!(std::os::unix::fs::MetadataExt::uid(&file), NOBODY);
    job.finish();
}

/// Runs a shell script as PID 1 of new PID, mount and network namespaces, under one seccomp filter.
/// Gives the PID, as we see it, of the last process in its line of first children.
fn in_container(script: &str) -> Option<(Running, u32)> {
    let unshare = || {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc", "--net"]);
        command
    };
    unshare().arg("true").stderr(Stdio::null()).status().ok().filter(std::process::ExitStatus::success)?;
    let job = Running::start(unshare().arg(&*PROGRAM).args(["filtered", "sh", "-c", script]).arg(&*PROGRAM));
    let child = |pid: &u32| proc_text(*pid, &format!("task/{pid}/children")).split(' ').next()?.parse().ok();
    let pid = std::iter::successors(Some(job.pid()), child).last()?;
    Some((job, pid))
}

#[test]
fn a_job_in_a_container_under_the_containers_own_filter() {
    for script in [r#"exec "$0" doze"#, r#""$0" doze; exit"#] {
        let Some((job, pid)) = in_container(script) else { return skip_unsupported("no namespaces can be made here") };
        assert_eq!(load(pid).unwrap().status, 1007);
        signal(pid, Signal::SIGUSR1);
        assert_eq!(job.output(), "done\n");
    }
    for script in [r#"exec "$0" seccomp"#, r#""$0" seccomp; exit"#] {
        let (_job, pid) = in_container(script).unwrap();
        assert_eq!(load(pid).unwrap_err().reason, Reason::Seccomp);
    }
}

/// `TEST_OLD_SYSROOT` is a folder with glibc 2.17 in `lib64`, and its headers.
#[test]
fn glibc_2_17() {
    let Ok(root) = env::var("TEST_OLD_SYSROOT") else { return skip("TEST_OLD_SYSROOT is not set") };
    let old = [format!("--sysroot={root}"), format!("-B{root}/usr/lib64"), format!("-L{root}/usr/lib64")];
    let old: Vec<_> = old.iter().map(String::as_str).collect();
    let library = fs::read(compile("attach_library.c", &[&LIBRARY_FLAGS[..], &old].concat())).unwrap();
    let loader = format!("-Wl,--dynamic-linker={root}/lib64/ld-2.17.so");
    let program = compile("attach_job.c", &[&["-pthread", "-ldl", &loader], &old[..]].concat());
    for arguments in [["malloc", "3"], ["dlopen", "1"], ["doze", "1"], ["registers", "1"]].repeat(3) {
        println!("{arguments:?}");
        let job = Running::start(
            Command::new(&program).args(arguments).env("LD_LIBRARY_PATH", Path::new(&root).join("lib64")),
        );
        let target = attach::check(job.pid()).unwrap();
        let refusal = target.load(&LIBRARY, c"entry", b"7").unwrap_err();
        // On Arm, this glibc has some of the next version's symbols.
        assert!(matches!(refusal.reason, Reason::OldGlibc { has: 17 | 18, .. }), "{refusal}");
        assert_eq!(target.load(&library, c"entry", b"7").unwrap().status, 1007);
        job.finish();
    }
}
