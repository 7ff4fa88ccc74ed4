//! Many ranks and many nodes, on the real binary: files in a folder, and the live view through each launcher.

mod clusters;
mod files;
mod live;
#[path = "../support/mod.rs"]
mod support;
#[path = "../screen/tty.rs"]
#[allow(dead_code, reason = "the screen's own tests use the rest")]
mod tty;

use std::{fs, os::unix::fs::PermissionsExt};

use support::{Gpu, Sandbox};

/// A rank on the stand-in driver. Rank 1 keeps 300 MiB more on the GPU, in line 6.
const JOB: &str = "from prelude import *
rank = int(os.environ.get('RANK', os.environ.get('SLURM_PROCID')))
context()
weights = alloc(1000 * MiB)
if rank == 1:
    cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), 300 * MiB)
mark('loaded')
exec(os.environ.get('THEN', ''))
";

/// A machine with one GPU, `job.py`, and a folder `bin` that has vramscope.
fn machine() -> Sandbox {
    let sandbox = Sandbox::with_gpus(&[Gpu::default()]);
    sandbox.install_cuda(&[]);
    fs::write(sandbox.path("prelude.py"), include_str!("../traced/prelude.py")).unwrap();
    fs::write(sandbox.path("job.py"), JOB).unwrap();
    fs::create_dir(sandbox.path("bin")).unwrap();
    std::os::unix::fs::symlink(support::BINARY, sandbox.path("bin/vramscope")).unwrap();
    sandbox
}

/// Puts a shell script in `bin`.
fn program(sandbox: &Sandbox, name: &str, script: &str) {
    let path = sandbox.path("bin").join(name);
    let _ = fs::remove_file(&path);
    fs::write(&path, format!("#!/bin/sh\n{script}\n")).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

/// The variables of a process on this machine, as `NAME=value`.
fn variables(sandbox: &Sandbox) -> Vec<String> {
    let own = sandbox.environment().into_iter().filter(|(name, _)| *name != "PATH");
    let own = own.map(|(name, value)| format!("{name}={}", value.display()));
    let (bin, kernel) = (sandbox.path("bin"), sandbox.path("lib/libkernel.so"));
    own.chain([format!("PATH={}:/usr/bin:/bin", bin.display()), format!("LD_PRELOAD={}", kernel.display())]).collect()
}
