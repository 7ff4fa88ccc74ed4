//! The real tracer, loaded late into a job on the stand-in driver. The test plays the collector, and reads the ring.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{BufRead, IoSliceMut, Write},
    os::{
        fd::{AsRawFd, FromRawFd, RawFd},
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener},
    },
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use memmap2::MmapRaw;
use nix::{
    sys::socket::{ControlMessageOwned, MsgFlags, recvmsg},
    time::{ClockId, clock_gettime},
};

use crate::{
    Running, attach, proc_text,
    support::{Gpu, MIB, Sandbox, wait_for},
    system_calls::count_sleeps,
    wire::{self, AttachStatus, Control, Inventory, Message, Ring},
};

const TRACER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/tracer.so"));

/// It runs each line of its input. `start()` loads the CUDA runtime, which finds the driver as the real one does.
const JOB: &str = "
import ctypes as C, os, sys, threading
def start():
    global runtime
    runtime = C.CDLL('libcudart.so.13')
def allocate(mib):
    out = C.c_void_p()
    assert runtime.cudaMalloc(C.byref(out), C.c_size_t(mib << 20)) == 0
    return out
print('ready', flush=True)
for line in sys.stdin: exec(line); print('ready', flush=True)
";

pub struct Job {
    pub running: Running,
    pub sandbox: Sandbox,
}

impl Job {
    pub fn new(first: &str) -> Self {
        let sandbox = Sandbox::with_gpus(&[Gpu::default(), Gpu::default()]);
        let kernel = sandbox.install_cuda(&["-Wl,-z,now,-z,relro"]);
        sandbox.install("cuda_runtime.c", "libcudart.so.13", &["-std=gnu11", "-DCUDA_MAJOR=13", "-ldl", "-pthread"]);
        let mut python = sandbox.command("python3");
        python.args(["-c", JOB]).env("LD_PRELOAD", kernel).env("CUDA_VISIBLE_DEVICES", "1,0");
        let mut job = Self { running: Running::start(&mut python), sandbox };
        job.exec(first);
        job
    }

    pub fn exec(&mut self, line: &str) {
        writeln!(self.running.job.0.stdin.as_mut().unwrap(), "{line}").unwrap();
        let mut answer = String::new();
        self.running.output.read_line(&mut answer).unwrap();
        assert_eq!(answer, "ready\n", "{line}");
    }

    fn nvml(&self) -> u64 {
        let usage =
            |gpu| std::fs::read_to_string(self.sandbox.path(&format!("standin/usage/{gpu}/{}", self.running.pid())));
        (0..2).filter_map(|gpu| usage(gpu).ok()?.parse::<u64>().ok()).sum()
    }

    fn call(&self, entry: &std::ffi::CStr, argument: &str) -> i32 {
        let call =
            || attach::check(self.running.pid()).unwrap().load(TRACER, entry, argument.as_bytes()).unwrap().status;
        wait_for("the last errand to end", || Some(call()).filter(|&status| status != AttachStatus::Busy as i32))
    }

    fn attach(&self) -> Collector {
        self.attach_expecting(self.nvml())
    }

    /// `nvml` is the figure that NVML is said to have given for the job.
    fn attach_expecting(&self, nvml: u64) -> Collector {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("vramscope-test-{}-{}", std::process::id(), COUNT.fetch_add(1, Relaxed));
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
        assert_eq!(self.call(c"vramscope_attach", &format!("{name} {nvml}")), AttachStatus::Started as i32);
        let mut collector = Collector { mapping: receive_ring(&listener), seen: Seen::default(), listener };
        wait_for("the inventory", || collector.read().outcome);
        collector
    }

    pub fn wait_until_detached(&self) {
        wait_for("the ring to go", || {
            (!proc_text(self.running.pid(), "maps").contains("vramscope-ring")).then_some(())
        });
    }

    /// How many words in the writable or relocated data of other files point into the tracer.
    pub fn pointers_to_tracer(&self) -> usize {
        let (pid, mut tracer, mut data) = (self.running.pid(), Vec::new(), Vec::new());
        let (maps, mut follows_data) = (proc_text(pid, "maps"), false);
        for line in maps.lines() {
            let words: Vec<_> = line.split_whitespace().collect();
            let bounds: Vec<_> = words[0].split('-').map(|it| u64::from_str_radix(it, 16).unwrap()).collect();
            let is_watched = ["libcuda", "libc10", "_ctypes"].iter().any(|name| line.contains(name));
            if line.contains("libvramscope-") {
                tracer.push(bounds[0]..bounds[1]);
            } else if is_watched && words[1].starts_with('r') || follows_data && words.len() == 5 && words[1] == "rw-p"
            {
                // Anonymous memory just after a file's data starts with the rest of its `.bss`.
                data.push(bounds[0]..if is_watched { bounds[1] } else { bounds[0] + 8 });
            }
            follows_data = is_watched;
        }
        let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
        let count = |range: std::ops::Range<u64>| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            std::os::unix::fs::FileExt::read_exact_at(&memory, &mut bytes, range.start).unwrap();
            let words = bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word));
            words.filter(|word| tracer.iter().any(|range| range.contains(word))).count()
        };
        data.into_iter().map(count).sum()
    }
}

fn receive_ring(listener: &UnixListener) -> MmapRaw {
    let (stream, mut byte, mut room) = (listener.accept().unwrap().0, [0], nix::cmsg_space!(RawFd));
    let mut payload = [IoSliceMut::new(&mut byte)];
    let message = recvmsg::<()>(stream.as_raw_fd(), &mut payload, Some(&mut room), MsgFlags::MSG_CMSG_CLOEXEC).unwrap();
    let Some(ControlMessageOwned::ScmRights(files)) = message.cmsgs().unwrap().next() else { panic!("no ring came") };
    // SAFETY: the kernel has just given us this descriptor.
    MmapRaw::map_raw(&unsafe { File::from_raw_fd(files[0]) }).unwrap()
}

struct Collector {
    listener: UnixListener,
    mapping: MmapRaw,
    seen: Seen,
}

#[derive(Default)]
struct Seen {
    outcome: Option<Inventory>,
    /// By handle: the parent and the size.
    live: BTreeMap<u32, (u32, u64)>,
    instances: BTreeMap<u32, u32>,
    uuids: BTreeMap<u32, String>,
    /// Sizes, in MiB.
    mappings: Vec<u64>,
    buffers: Vec<u64>,
    blocks: Vec<u64>,
    objects: Vec<String>,
    marks: usize,
}

impl Collector {
    fn read(&mut self) -> &Seen {
        // SAFETY: the mapping has the ring's size, and starts on a page.
        let ring = Ring(unsafe { &*self.mapping.as_ptr().cast::<()>().cast() });
        let now = std::time::Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC).unwrap());
        ring.control(Control::Heartbeat).store(now.as_nanos() as u64, Relaxed);
        ring.control(Control::Marked).store(u64::MAX, Relaxed);
        let (mut words, seen) = (Vec::new(), &mut self.seen);
        ring.drain_into(false, &mut words);
        for (_, message) in wire::decode_all(&words) {
            match message.unwrap() {
                Message::FoundAllocation { parent, handle, size, in_host: false, .. }
                | Message::Allocate { parent, handle, size, in_host: false, .. } => {
                    seen.live.insert(handle, (parent, size));
                }
                Message::Free { handle, .. } => drop(seen.live.remove(&handle)),
                Message::DeviceHandle { handle, instance, .. } => drop(seen.instances.insert(handle, instance)),
                Message::GpuUuid { instance, uuid } => {
                    seen.uuids.insert(instance, String::from_utf8_lossy(uuid).into());
                }
                Message::FoundMapping { size, .. } => seen.mappings.push(size / MIB),
                Message::Buffer { size, .. } => seen.buffers.push(size / MIB),
                Message::Block { size, .. } => seen.blocks.push(size),
                Message::Object { path, .. } => seen.objects.push(String::from_utf8_lossy(path).into()),
                Message::Mark { .. } => seen.marks += 1,
                Message::InventoryEnd { outcome } => seen.outcome = Some(outcome),
                _ => {}
            }
        }
        seen
    }

    /// In MiB, by NVML's index.
    fn totals(&mut self) -> [u64; 2] {
        let seen = self.read();
        let on =
            |gpu| seen.live.values().filter(move |(parent, _)| seen.uuids[&seen.instances[parent]] == Gpu::uuid(gpu));
        [0, 1].map(|gpu| on(gpu).map(|(_, size)| size / MIB).sum())
    }
}

#[test]
fn older_memory_is_listed_and_later_changes_are_seen() {
    let mut job = Job::new("start(); old = allocate(64); allocate(10)");
    let mut collector = job.attach();
    assert_eq!((collector.seen.outcome, collector.totals()), (Some(Inventory::Whole), [0, 574]));
    collector.seen.mappings.sort_unstable();
    assert_eq!(collector.seen.mappings, [10, 64]);
    job.exec("runtime.cudaFree(old); allocate(20); runtime.cudaSetDevice(1); allocate(30)");
    assert_eq!(collector.totals(), [530, 530]);
    assert_eq!(collector.seen.buffers, [20, 30]);
    assert!(collector.seen.objects.iter().any(|name| name.starts_with("libvramscope-")));
    job.exec("C.CDLL(None).vramscope_mark(b'late')");
    assert_eq!((collector.read().marks, job.running.output()), (1, String::new()));
}

#[test]
fn libraries_loaded_later_are_hooked_too() {
    let mut job = Job::new("");
    let mut collector = job.attach();
    assert_eq!(collector.seen.outcome, Some(Inventory::NoCuda));
    job.exec("start(); allocate(64)");
    assert_eq!((collector.totals(), &collector.seen.buffers[..]), ([0, 564], &[64][..]));
    // This one is linked to the driver and to libc10.so, and binds its imports lazily.
    job.exec("C.CDLL('libcuda.so.1', C.RTLD_GLOBAL); core = C.CDLL('libc10.so', C.RTLD_GLOBAL)");
    job.exec("pool = C.CDLL('libc10_cuda.so'); pool.segment(2 << 20); pool.block(4096, C.c_int64(512))");
    job.exec("assert C.c_long.in_dll(core, 'reports').value == 1");
    assert_eq!((collector.totals(), &collector.seen.buffers[..]), ([0, 566], &[64, 2][..]));
    assert_eq!(collector.seen.blocks, [512]);
}

#[test]
fn the_inventory_is_exact_while_the_job_allocates_and_frees() {
    let mut job = Job::new("start(); kept = [allocate(2) for _ in range(300)]");
    job.exec("exec('def churn():\\n while going: runtime.cudaFree(kept.pop(0)); kept.append(allocate(2))')");
    for _ in 0..5 {
        job.exec("going = True; thread = threading.Thread(target=churn); thread.start()");
        let mut collector = job.attach();
        job.exec("going = False; thread.join()");
        assert_eq!(collector.totals(), [0, 1100]);
        assert_eq!(job.call(c"vramscope_detach", ""), AttachStatus::Started as i32);
        job.wait_until_detached();
    }
}

#[test]
fn the_inventory_crosses_a_gap_in_the_handles_though_the_job_has_grown_since_nvml_was_read() {
    // The stand-in never reuses a handle, so this leaves 600 unused numbers before the last allocation.
    let job = Job::new("start(); allocate(64); [runtime.cudaFree(allocate(2)) for _ in range(600)]; allocate(10)");
    assert_eq!(job.attach_expecting(510 * MIB).totals(), [0, 574]);
}

#[test]
fn detaching_takes_every_hook_out_and_attaching_again_works() {
    let mut job = Job::new("start(); allocate(64)");
    for total in [564, 566, 568] {
        let mut collector = job.attach();
        assert!(collector.totals() == [0, total] && job.pointers_to_tracer() > 5);
        assert_eq!(job.call(c"vramscope_detach", ""), AttachStatus::Started as i32);
        job.wait_until_detached();
        job.exec("allocate(2)");
        assert_eq!((job.pointers_to_tracer(), collector.totals()), (0, [0, total]));
    }
    assert_eq!(job.running.output(), "");
}

#[test]
fn a_detach_stops_only_the_tracers_own_thread() {
    let job = Job::new("start(); allocate(64)");
    let (pid, _collector) = (job.running.pid(), job.attach());
    let is_asleep = |thread: &str, number: i64| {
        let call = std::fs::read_to_string(format!("/proc/{pid}/task/{thread}/syscall")).unwrap_or_default();
        call.starts_with(&format!("{number} "))
    };
    wait_for("the main thread and the tracer's to be the only ones, and asleep", || {
        let tasks = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
        let threads: Vec<_> = tasks.flatten().map(|task| task.file_name().into_string().unwrap()).collect();
        matches!(&threads[..], [main, ours] if is_asleep(main, libc::SYS_read) && is_asleep(ours, libc::SYS_futex))
            .then_some(())
    });
    let before = count_sleeps(pid, pid);
    assert_eq!(job.call(c"vramscope_detach", ""), AttachStatus::Started as i32);
    job.wait_until_detached();
    assert_eq!(count_sleeps(pid, pid), before);
}

#[test]
fn attaching_twice_or_to_no_collector_changes_nothing() {
    let mut job = Job::new("start(); allocate(64)");
    assert_eq!(job.call(c"vramscope_attach", "vramscope-test-absent"), AttachStatus::NoCollector as i32);
    assert_eq!(job.pointers_to_tracer(), 0);
    let mut collector = job.attach();
    // SAFETY: as in `read`. A heartbeat in the future never goes stale, however slow this machine is.
    Ring(unsafe { &*collector.mapping.as_ptr().cast::<()>().cast() })
        .control(Control::Heartbeat)
        .store(u64::MAX, Relaxed);
    assert_eq!(job.call(c"vramscope_attach", "vramscope-test-absent"), AttachStatus::AlreadyTraced as i32);
    job.exec("allocate(2)");
    assert_eq!(collector.totals(), [0, 566]);
}

#[test]
fn an_unknown_driver_is_left_as_it_was() {
    let mut job = Job::new("start(); allocate(64); os.environ['STANDIN_ODD_LAYOUT'] = '1'");
    assert_eq!(job.attach().seen.outcome, Some(Inventory::UnknownLayout));
    job.wait_until_detached();
    job.exec("allocate(2)");
    assert_eq!(job.pointers_to_tracer(), 0);
}

#[test]
fn a_forked_child_comes_along() {
    let mut job = Job::new("");
    let collector = job.attach();
    job.exec("os.waitpid(os.fork() or os._exit(0), 0)");
    assert_eq!(receive_ring(&collector.listener).len(), wire::RING_WORDS * 8);
}

#[test]
fn a_child_forked_while_hooks_go_in_or_out_can_load_libraries() {
    let sandbox = Sandbox::new();
    let library = sandbox.install("attach_imports.c", "libtorch_cpu.so", &[]);
    let mut program = std::process::Command::new(&*crate::PROGRAM);
    let job = Job { running: Running::start(program.args(["fork", "2"]).env("LD_PRELOAD", library)), sandbox };
    for _ in 0..10 {
        assert_eq!(job.attach().seen.outcome, Some(Inventory::NoCuda));
        assert_eq!(job.call(c"vramscope_detach", ""), AttachStatus::Started as i32);
        job.wait_until_detached();
    }
    job.running.finish();
}

#[test]
fn hooking_a_job_that_loads_libraries_or_lives_in_malloc_is_harmless() {
    for arguments in [["dlopen", "2"], ["malloc", "3"]].repeat(10) {
        let job = Job { running: Running::mode(&arguments), sandbox: Sandbox::new() };
        assert_eq!(job.attach().seen.outcome, Some(Inventory::NoCuda));
        job.running.finish();
    }
}
