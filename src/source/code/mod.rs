//! Reads the text of the user's lines from the job's source files.
//!
//! The wrong text beside a line number would mislead, so a file that has changed since the job could have read it
//! gives none. A file is read once, and so keeps its text though it is edited later.

mod masked;

use std::{
    fs,
    io::Read,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    rc::Rc,
    time::{Duration, SystemTime},
};

use nix::unistd::geteuid;
use rustc_hash::FxHashMap;

use self::masked::{Language, masked_lines};
use super::host::{identity, open_plain};
use crate::model::{frameworks::is_users, record::Place};

const LARGEST_FILE: u64 = 2 << 20;
/// No more files are read once this many bytes have been.
const MOST_READ: u64 = 32 << 20;
/// A process's start is known only to a tick of the kernel's clock.
const CLOCK_SLACK: Duration = Duration::from_millis(50);

type Lines = Rc<[String]>;

#[derive(Default)]
pub struct SourceFiles {
    /// By PID and path, with no lines for a file that cannot be shown.
    by_process: FxHashMap<u32, FxHashMap<String, Lines>>,
    /// By device, inode and time of change. The processes of a job share most of their files.
    by_identity: FxHashMap<(u64, u64, SystemTime), Lines>,
    bytes_read: u64,
}

impl SourceFiles {
    /// Sets `Place::source` in each of these frames that is the user's own.
    pub fn fill(&mut self, pid: u32, frames: &mut [Place]) {
        for frame in frames.iter_mut().filter(|frame| frame.line > 0 && is_users(frame)) {
            let known = self.by_process.get(&pid).and_then(|files| files.get(&frame.file)).cloned();
            let lines = known.unwrap_or_else(|| {
                let lines = self.read(pid, &frame.file).unwrap_or_default();
                self.by_process.entry(pid).or_default().insert(frame.file.clone(), Rc::clone(&lines));
                lines
            });
            frame.source = lines.get(frame.line as usize - 1).cloned().unwrap_or_default();
        }
    }

    pub fn forget(&mut self, pid: u32) {
        self.by_process.remove(&pid);
    }

    fn read(&mut self, pid: u32, name: &str) -> Option<Lines> {
        let language = Language::of(Path::new(name))?;
        // A fork runs the code that its parent read.
        let ancestors = std::iter::successors(identity::describe(pid), |child| {
            identity::describe(child.process.parent.filter(|_| child.forked)?)
        });
        let reader = ancestors.last()?;
        let process = PathBuf::from(format!("/proc/{pid}"));
        let code_read_at = match language {
            Language::Python => SystemTime::now() - Duration::from_micros(reader.age().0) + CLOCK_SLACK,
            Language::C => fs::metadata(process.join("exe")).ok()?.modified().ok()?,
        };
        // In a container, the path means another file than it does here. A relative path may be from another folder.
        let path = process.join("root").join(name.strip_prefix('/')?);
        let file = open_plain(path)?;
        let about = file.metadata().ok()?;
        // Unlike the time of modification, this one is not kept by a copy or a checkout.
        let changed = SystemTime::UNIX_EPOCH + Duration::new(about.ctime() as u64, about.ctime_nsec() as u32);
        // The job chooses the name, and must not be able to have root read it someone else's file.
        let may_read = [geteuid().as_raw(), about.uid()].map(Some).contains(&reader.process.uid);
        if !may_read || changed > code_read_at || about.len() > LARGEST_FILE {
            return None;
        }
        let identity = (about.dev(), about.ino(), changed);
        if !self.by_identity.contains_key(&identity) && self.bytes_read < MOST_READ {
            let mut bytes = Vec::new();
            self.bytes_read += file.take(LARGEST_FILE).read_to_end(&mut bytes).ok()? as u64;
            self.by_identity.insert(identity, masked_lines(&String::from_utf8_lossy(&bytes), language).into());
        }
        self.by_identity.get(&identity).cloned()
    }
}
