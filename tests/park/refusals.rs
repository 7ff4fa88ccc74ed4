//! Where parking could do harm, the driver is not asked.

use std::{fs, os::unix::process::CommandExt, path::Path};

use nix::{
    sys::signal::{Signal, kill},
    unistd::{Pid, geteuid},
};

use crate::{
    CHECKPOINTING, FAILED, LOCKED, Machine, RESTORING,
    support::{BINARY, Gpu, MIB, Sandbox, skip_unsupported, succeeded, wait_for},
};

#[test]
fn no_such_process_and_one_with_no_cuda() {
    let machine = Machine::new();
    let sleeper = machine.sandbox.sleeper();
    for command in ["park", "resume"] {
        assert!(machine.sandbox.failure(&[command, "2147483647"]).1.contains("there is no such process"));
        assert!(machine.sandbox.failure(&[command, &sleeper.pid().to_string()]).1.contains("has not started CUDA"));
    }
    assert_eq!((machine.calls(), machine.notes()), (String::new(), 0));
}

#[test]
fn no_driver_and_an_old_one() {
    let sandbox = Sandbox::new();
    assert!(sandbox.failure(&["park", &sandbox.sleeper().pid().to_string()]).1.contains("No NVIDIA driver"));
    let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
    sandbox.install("traced_cuda.c", "libcuda.so.1", &["-Wl,-Bsymbolic"]);
    sandbox.set_driver("550.54.15", 0);
    let said = sandbox.failure(&["park", &sandbox.sleeper().pid().to_string()]).1;
    let first = if cfg!(target_arch = "aarch64") { 595 } else { 570 };
    assert!(said.contains(&format!("needs driver {first} or later, and this machine has 550.54.15")), "{said}");
}

#[test]
fn a_gpu_that_shares_the_hosts_memory() {
    let machine = Machine::new();
    machine.sandbox.set_gpu(0, &Gpu { memory_error: crate::support::status::NOT_SUPPORTED, ..Gpu::default() });
    machine.refuses("park", "would give nothing back");
}

#[test]
fn another_users_process() {
    if !geteuid().is_root() {
        return skip_unsupported("it takes root to be two users");
    }
    let machine = Machine::new();
    let copy = machine.sandbox.path("vramscope");
    succeeded(&machine.sandbox.command("cp").arg(BINARY).arg(&copy).output().unwrap());
    succeeded(&machine.sandbox.command("chmod").args(["a+rx", "."]).output().unwrap());
    let output = machine.sandbox.command(copy).args(["park", &machine.pid]).uid(65534).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("it is another user's") && machine.calls().is_empty());
}

#[test]
fn managed_memory() {
    let mut machine = Machine::new();
    machine.exec("cuda.cuMemAllocManaged(C.byref(out), C.c_size_t(1 << 20), 1)");
    machine.refuses("park", "it has managed memory");
}

#[test]
fn imported_memory_until_it_is_closed() {
    let mut machine = Machine::new();
    machine.exec("Handle = type('Handle', (C.Structure,), {'_fields_': [('words', C.c_uint64 * 8)]})");
    machine.exec("cuda.cuIpcOpenMemHandle_v2(C.byref(out), Handle((300 << 20,)), 1)");
    machine.refuses("park", "it has 300 MiB of another process's GPU memory");
    machine.exec("cuda.cuIpcCloseMemHandle(out)");
    machine.does("park", "Parked");
}

#[test]
fn signs_of_ipc_and_nccl() {
    let map = |name| {
        format!(
            "import mmap; os.mkdir('shm'); file = open('shm/{name}', 'w+b'); file.truncate(1); \
             kept = mmap.mmap(file.fileno(), 1)"
        )
    };
    let listen = "import socket; kept = socket.socket(socket.AF_UNIX); kept.bind('nccl-socket-0-1f')";
    for (line, words) in [
        (map("cuda.shm.0.1f.1"), "(CUDA IPC)"),
        (map("nccl-Ab3xYz"), "it uses NCCL"),
        ("C.CDLL(None).prctl(15, b'pt_nccl_watchdg')".into(), "it uses NCCL"),
        (listen.into(), "it uses NCCL"),
    ] {
        let mut machine = Machine::new();
        machine.exec(&line);
        machine.refuses("park", words);
        let mut machine = Machine::traced();
        machine.exec(&line);
        assert!(!machine.advises_parking(), "{line}");
    }
}

#[test]
fn exported_memory_until_it_is_freed() {
    let mut machine = Machine::traced();
    machine
        .exec("def export(): allocate(2); cuda.cuIpcGetMemHandle(C.create_string_buffer(64), out); return out.value");
    assert!(machine.advises_parking());
    machine.exec("first, second = export(), export(); cuda.cuMemFree_v2(C.c_uint64(first))");
    machine.refuses("park", "it has exported GPU memory");
    assert!(!machine.advises_parking());
    machine.exec("cuda.cuMemFree_v2(C.c_uint64(second))");
    assert!(machine.advises_parking());
    machine.does("park", "Parked");
    machine.does("resume", "Resumed");
    // More exports than the tracer can follow one by one: the last is still there when the others have been freed.
    machine.exec("many = [export() for _ in range(70)]; [cuda.cuMemFree_v2(C.c_uint64(it)) for it in many[:-1]]");
    machine.refuses("park", "it has exported GPU memory");
}

#[test]
fn memory_that_is_exported_after_an_attach_also_once_detached() {
    let mut machine = Machine::new();
    machine.sandbox.stdout(&["inspect", &machine.pid]);
    machine.exec("cuda.cuIpcGetMemHandle(C.create_string_buffer(64), out)");
    machine.refuses("park", "it has exported GPU memory");
    machine.sandbox.stdout(&["detach", &machine.pid]);
    machine.refuses("park", "it has exported GPU memory");
}

#[test]
fn a_traced_job_with_managed_memory_is_not_advised_to_park() {
    let mut machine = Machine::traced();
    machine.exec("cuda.cuMemAllocManaged(C.byref(out), C.c_size_t(1 << 20), 1)");
    assert!(!machine.advises_parking());
    machine.refuses("park", "it has managed memory");
}

#[test]
fn a_container_with_some_of_the_gpus_on_a_driver_that_may_not_restore_it() {
    if Path::new("/sys/bus/pci/drivers/nvidia").exists() {
        return skip_unsupported("this machine's real GPUs say how many a container has");
    }
    for (driver, devices, is_refused) in
        [("570.86.15", "1", true), ("570.86.15", "all", false), ("575.57.08", "1", false)]
    {
        let machine = Machine::with(&[Gpu::default()], |sandbox| {
            sandbox.set_driver(driver, 0);
            let mut python = sandbox.command("python3");
            python.env("NVIDIA_VISIBLE_DEVICES", devices);
            python
        });
        if cfg!(target_arch = "aarch64") {
            machine.refuses("park", "needs driver 595 or later");
        } else if is_refused {
            machine
                .refuses("park", "only some of the machine's GPUs, and driver 570.86.15 can then fail to restore it");
        } else {
            machine.does("park", "Parked");
        }
    }
}

#[test]
fn a_process_that_another_tool_is_moving() {
    let machine = Machine::new();
    for (state, words) in
        [(CHECKPOINTING, "another tool is checkpointing it"), (RESTORING, "another tool is restoring it")]
    {
        machine.set_state(state);
        machine.refuses("park", words);
        machine.refuses("resume", words);
    }
}

#[test]
fn a_process_that_cannot_be_looked_into() {
    let machine = Machine::new();
    kill(Pid::from_raw(machine.pid.parse().unwrap()), Signal::SIGSTOP).unwrap();
    let status = format!("/proc/{}/status", machine.pid);
    wait_for("the stop", || fs::read_to_string(&status).unwrap().contains("stopped").then_some(()));
    machine.refuses("park", "cannot tell whether it has managed or shared GPU memory: cannot attach");
}

#[test]
fn a_driver_whose_answers_are_not_understood() {
    let mut machine = Machine::new();
    machine.exec("os.environ['STANDIN_ODD_LAYOUT'] = '1'");
    machine.refuses("park", "laid out in a way that is not known");
    machine.exec("del os.environ['STANDIN_ODD_LAYOUT']");
    machine.sandbox.hold(0, machine.pid.parse().unwrap(), 700 * MIB);
    machine.refuses("park", "only 600 MiB of its 700 MiB were found");
}

#[test]
fn too_little_host_memory() {
    let mut machine = Machine::new();
    machine.exec("[allocate(64 << 10) for _ in range(256)]");
    machine.refuses("park", "of host memory with a margin, and the machine has only");
}

#[test]
fn too_little_room_in_its_cgroup() {
    let machine = Machine::new();
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap();
    let version_1 = membership.lines().find_map(|line| line.split_once(":memory:/"));
    let (parent, limit) = match version_1 {
        Some((_, path)) => (Path::new("/sys/fs/cgroup/memory").join(path), "memory.limit_in_bytes"),
        None => (Path::new("/sys/fs/cgroup").join(membership.trim().rsplit_once("::/").unwrap().1), "memory.max"),
    };
    let group = parent.join(format!("vramscope-test-{}", machine.pid));
    let made = fs::create_dir(&group).is_ok()
        && group.join(limit).exists()
        && fs::write(group.join(limit), (1024 * MIB).to_string()).is_ok()
        && fs::write(group.join("cgroup.procs"), &machine.pid).is_ok();
    let output = made.then(|| machine.sandbox.vramscope(&["park", &machine.pid]).output().unwrap());
    let calls = machine.calls();
    drop(machine);
    wait_for("the cgroup to go", || (fs::remove_dir(&group).is_ok() || !group.exists()).then_some(()));
    let Some(output) = output else { return skip_unsupported("no memory cgroup can be made here") };
    assert!(String::from_utf8_lossy(&output.stderr).contains("its cgroup's limit leaves only") && calls.is_empty());
}

#[test]
fn a_locked_process_and_a_failed_one() {
    let machine = Machine::new();
    machine.set_state(LOCKED);
    machine.refuses("park", &format!("`vramscope resume {}` unlocks", machine.pid));
    machine.set_state(FAILED);
    machine.refuses("park", "must be restarted");
    machine.refuses("resume", "must be restarted");
}

#[test]
fn the_worker_cannot_be_used_to_skip_the_checks() {
    let machine = Machine::new();
    let output = machine.sandbox.vramscope(&["park", &machine.pid, "--worker"]).output().unwrap();
    assert!(!output.status.success() && machine.calls().is_empty());
}
