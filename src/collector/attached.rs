//! Puts the tracer into a job that is already running, and into each of its descendants that has Python or CUDA, and
//! takes it out again.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::CStr,
    sync::{Arc, Mutex, Weak},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};

use crate::{
    attach::{self, Enter, Reason, Refusal},
    client::{
        Channel, CollectorClient,
        launch::{AttachOrder, Reply},
    },
    model::{topic, units::Time},
    os::lock::{lock, try_lock},
    park,
    source::{
        gpu::{self, Gpu},
        host::{self, mapping, process_tree::ProcessTree},
        rings::{Admission, TRACER},
    },
    wire::{AttachStatus, RING_FILE_PREFIX},
};

const SEARCH_INTERVAL: Duration = Duration::from_secs(1);
/// The tracer takes its collector for dead after a second of silence.
const HEARTBEAT_EXPIRY: Duration = Duration::from_millis(1_100);
/// How long the tracer may take to finish an earlier attach or detach, and to take its hooks out.
const TRACER_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Attached {
    pub duration: Option<Time>,
    /// `Some` while the attach is temporary. It then ends after this long with no request and no screen on it.
    pub idle_timeout: Option<Time>,
    /// When a request, a mark, a measurement or a screen last needed the attach.
    pub last_used: Time,
    loader: Arc<Mutex<Loader>>,
}

struct Loader {
    job: u32,
    socket: String,
    admission: Admission,
    gpus: Vec<Gpu>,
    tree: ProcessTree,
    /// The processes that an attach has been tried on, by PID, with the start of each one's stack. That address
    /// changes when a process runs a new program, which is then tried again.
    tried: BTreeMap<u32, u64>,
    notices: Vec<(String, String)>,
    is_detached: bool,
}

impl Attached {
    /// Fails, having changed nothing, if the job's own process cannot be attached to.
    pub fn start(
        AttachOrder { pid, duration, idle_timeout, is_invited, .. }: AttachOrder,
        socket: &str,
        admission: Admission,
        control: &mut Channel,
    ) -> anyhow::Result<Self> {
        let gpus = gpu::open().inspect_err(|reason| log::info!("no figure to check an inventory by: {reason}"));
        let (tree, tried, notices) = Default::default();
        let (socket, gpus) = (socket.to_owned(), gpus.unwrap_or_default());
        let mut loader = Loader { job: pid, socket, admission, gpus, tree, tried, notices, is_detached: false };
        if is_invited {
            loader.attach_by(pid, &mut |_, argument| {
                control.send(&Reply::Load(argument.into()))?;
                control.receive().context("it did not load the tracer")
            })?;
            return Ok(Self { duration, idle_timeout, last_used: Time::ZERO, loader: Arc::new(Mutex::new(loader)) });
        }
        loader.attach(pid)?;
        loader.attach_descendants();
        let loader = Arc::new(Mutex::new(loader));
        let shared = Arc::downgrade(&loader);
        if let Err(error) = thread::Builder::new().name("descendants".into()).spawn(move || search(&shared)) {
            log::warn!("programs that the job starts later will not be traced: cannot start a thread: {error}");
        }
        Ok(Self { duration, idle_timeout, last_used: Time::ZERO, loader })
    }

    /// A topic and a text for each process that has been refused since the last call.
    pub fn take_notices(&self) -> Vec<(String, String)> {
        try_lock(&self.loader).map(|mut loader| std::mem::take(&mut loader.notices)).unwrap_or_default()
    }

    /// Takes the hooks out of `pids` and of the job's descendants. Gives a sentence for each that keeps them.
    pub fn detach(&self, pids: impl Iterator<Item = u32>) -> Vec<String> {
        let mut loader = lock(&self.loader);
        loader.is_detached = true;
        let (mut waiting, mut done, mut failures) = (pids.collect::<BTreeSet<_>>(), BTreeSet::new(), Vec::new());
        // A process may fork while its hooks are being taken out, so the search is repeated.
        while let Some(pid) = waiting.pop_first() {
            done.insert(pid);
            if let Err(error) = loader.detach(pid) {
                failures.push(format!("process {pid} keeps its hooks, which now only pass calls on ({error:#})"));
            }
            if waiting.is_empty() {
                let family = loader.family().into_iter();
                waiting.extend(family.filter(|pid| !done.contains(pid) && loader.has_our_ring(*pid)));
            }
        }
        failures
    }
}

fn search(loader: &Weak<Mutex<Loader>>) {
    thread::sleep(SEARCH_INTERVAL);
    while loader.upgrade().map(|loader| lock(&loader).attach_descendants()).is_some() {
        thread::sleep(SEARCH_INTERVAL);
    }
}

impl Loader {
    fn family(&mut self) -> Vec<u32> {
        self.tree.update();
        let descendants = self.tree.descendants(&[self.job]).into_iter().map(|(pid, _)| pid);
        [self.job].into_iter().chain(descendants).collect()
    }

    fn has_our_ring(&self, pid: u32) -> bool {
        let name = format!("{RING_FILE_PREFIX}{}", self.socket);
        mapping::all(pid).any(|mapping| mapping.path.contains(&name))
    }

    /// A forked child has the tracer already. One that runs a new program gets it once that has Python or CUDA.
    fn attach_descendants(&mut self) {
        let family = if self.is_detached { Vec::new() } else { self.family() };
        self.tried.retain(|pid, _| family.contains(pid));
        for pid in family {
            if self.tried.get(&pid).copied() == stack_start(pid)
                || shares_parents_memory(pid)
                || is_our_reaper(pid)
                || !(mapping::uses_a_gpu(pid) || mapping::has_python(pid))
            {
                continue;
            }
            if self.has_our_ring(pid) || matches!(CollectorClient::of(pid), Ok(Some(_))) {
                self.note_tried(pid);
            } else if let Err(error) = self.attach(pid) {
                log::info!("{error:#}");
                match error.downcast_ref::<Refusal>().map(|refusal| &refusal.reason) {
                    Some(Reason::Ours | Reason::Gone) => {}
                    Some(Reason::Starting | Reason::Stopped | Reason::Busy) => drop(self.tried.remove(&pid)),
                    _ => self.notices.push((format!("{} {pid}", topic::ATTACH), format!("Watched only: {error:#}."))),
                }
            }
        }
    }

    fn note_tried(&mut self, pid: u32) {
        self.tried.extend(stack_start(pid).map(|start| (pid, start)));
    }

    fn attach(&mut self, pid: u32) -> anyhow::Result<()> {
        self.note_tried(pid);
        self.attach_by(pid, &mut attach::check(pid)?.entering(TRACER))
    }

    fn attach_by(&mut self, pid: u32, enter: &mut Enter) -> anyhow::Result<()> {
        let cannot = || format!("cannot attach to process {pid}");
        let listed = self
            .gpus
            .iter_mut()
            .filter_map(|gpu| {
                // A GPU is connected to by its first reading.
                gpu.figures();
                gpu.gpu_processes(true).inspect_err(|error| log::debug!("a GPU lists no processes: {error}")).ok()
            })
            .flatten();
        let held: u64 = listed.filter(|listed| listed.pid == pid).filter_map(|listed| Some(listed.bytes?.0)).sum();
        let is_parked = held == 0 && mapping::uses_a_gpu(pid) && park::is_parked(pid);
        ensure!(!is_parked, "{}: it is parked. Run `vramscope resume {pid}` first", cannot());
        self.admission.admit(pid).map_err(|error| match error.kind() {
            std::io::ErrorKind::PermissionDenied => Refusal { pid, reason: Reason::OtherNetwork }.into(),
            _ => anyhow::Error::new(error).context(cannot()),
        })?;
        let mut load = || call(enter, c"vramscope_attach", &format!("{} {held}", self.socket));
        let mut status = load()?;
        if status == AttachStatus::AlreadyTraced && !matches!(CollectorClient::of(pid), Ok(Some(_))) {
            thread::sleep(HEARTBEAT_EXPIRY);
            status = load()?;
        }
        let cause = match status {
            AttachStatus::Started => return Ok(()),
            AttachStatus::AlreadyTraced => {
                "another vramscope is tracing it, perhaps inside its container. Run the command there"
            }
            AttachStatus::Busy => "an earlier attach is still waiting for its driver. Try again",
            AttachStatus::NoCollector => {
                "it cannot open a socket or an 11 MiB file to share with vramscope; check its `ulimit -n` and `ulimit -f`"
            }
            AttachStatus::Failed => "it cannot start a thread; check its `ulimit -u`",
        };
        bail!("{}: {cause}", cannot())
    }

    fn detach(&self, pid: u32) -> anyhow::Result<()> {
        if !self.has_our_ring(pid) {
            return Ok(());
        }
        let called = attach::check(pid)
            .map_err(Into::into)
            .and_then(|it| call(&mut it.entering(TRACER), c"vramscope_detach", ""));
        let began = Instant::now();
        while self.has_our_ring(pid) {
            ensure!(*called.as_ref().map_err(|it| anyhow::anyhow!("{it}"))? == AttachStatus::Started, "it is busy");
            ensure!(began.elapsed() < TRACER_TIMEOUT, "it is taking long; they will go when it goes on");
            thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }
}

fn call(enter: &mut Enter, entry: &CStr, argument: &str) -> anyhow::Result<AttachStatus> {
    use AttachStatus::{AlreadyTraced, Busy, Failed, NoCollector, Started};
    let began = Instant::now();
    loop {
        let given = enter(entry, argument)?;
        let status = [Started, AlreadyTraced, Busy, NoCollector].into_iter().find(|&it| it as i32 == given);
        if status != Some(Busy) || began.elapsed() > TRACER_TIMEOUT {
            return Ok(status.unwrap_or(Failed));
        }
        thread::sleep(Duration::from_millis(100));
    }
}

/// The tracer's reaper has the job's libraries mapped, but has given up their data, so nothing can be loaded into it.
fn is_our_reaper(pid: u32) -> bool {
    host::stat(pid).is_some_and(|stat| stat.comm == "vramscope-reap")
}

fn stack_start(pid: u32) -> Option<u64> {
    host::stat(pid).map(|stat| stat.startstack)
}

/// Between `vfork` and `exec` a child runs in its parent's memory, so a library loaded there would be the parent's.
/// It shows its parent's ring too, if that has one, but a parent that was refused has none.
fn shares_parents_memory(pid: u32) -> bool {
    const KCMP_VM: i32 = 1;
    // SAFETY: the call takes only numbers.
    host::stat(pid).is_some_and(|stat| unsafe { libc::syscall(libc::SYS_kcmp, pid, stat.ppid, KCMP_VM, 0, 0) } == 0)
}
