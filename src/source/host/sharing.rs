//! Estimates how related processes share their pages, from a sample of those pages in `/proc/PID/pagemap`.
//!
//! Reading `smaps` costs time in proportion to a process's size. This costs about the same for any size. `pagemap`
//! says whether a page is resident and whether another process maps it, but not how many do. So the same pages are
//! looked up in every process: anonymous ones by address, which a fork preserves, and a file's by their offset.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    time::{Duration, Instant},
};

use rustc_hash::FxHashMap;

use super::{mapping, resident, stat};
use crate::{
    cpython::mix,
    model::{event::Resident, units::Bytes},
    os::clock::thread_time,
};

/// Resident pages to look at in an average process, for each of its two kinds of memory. The error is then a few percent.
const WANTED: u64 = 400;
/// The most lookups for each kind in an average process, where little of what is mapped is resident.
const MOST: u64 = 3_000;

const PRESENT: u64 = 1 << 63;
const FILE_OR_SHARED: u64 = 1 << 61;
const EXCLUSIVE: u64 = 1 << 56;

/// How much of a process's resident set is its own.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sharing {
    /// The resident set that the other figures belong to.
    pub resident: Resident,
    pub pss: Bytes,
    pub private: Bytes,
    /// Anonymous pages that it still has in common with its relatives by `fork`.
    pub shared_anonymous: Bytes,
    pub private_anonymous: Bytes,
}

/// Names a page the same way in each process that maps it: a file and an offset, or a line of forks and an address.
type PageId = (u64, u64);

struct SampledPage {
    id: PageId,
    is_anonymous: bool,
    is_exclusive: bool,
}

/// Readable pages, all of one file or all anonymous.
struct Extent {
    /// The number of its first page in the address space.
    start: u64,
    /// The same in its file, or `start` again if there is none.
    first: u64,
    length: u64,
    /// Zero for anonymous memory.
    inode: u64,
}

/// A process's mappings. With tens of thousands, listing them costs far more than a sample does, so they are kept.
struct AddressSpace {
    extents: Vec<Extent>,
    /// The start of its first stack, which is random for each `exec` and so tells relatives by `fork`.
    lineage: u64,
    virtual_size: u64,
    read: Instant,
    cost: Duration,
}

struct SampledProcess<'a> {
    pid: u32,
    resident: Resident,
    address_space: &'a AddressSpace,
    pagemap: File,
}

#[derive(Default)]
pub struct Estimator(FxHashMap<u32, AddressSpace>);

impl Estimator {
    /// Lists the mappings of new processes, and those of others again where that is due. Call it before `estimate`.
    pub fn prepare(&mut self, pids: &[u32]) {
        self.0 = pids.iter().filter_map(|pid| Some((*pid, AddressSpace::renewed(*pid, self.0.remove(pid))?))).collect();
    }

    /// Leaves out the processes that cannot be read.
    pub fn estimate(&self) -> Vec<(u32, Sharing)> {
        estimate(
            &self
                .0
                .iter()
                .filter_map(|(&pid, address_space)| SampledProcess::open(pid, address_space))
                .collect::<Vec<_>>(),
        )
    }
}

impl AddressSpace {
    fn renewed(pid: u32, old: Option<Self>) -> Option<Self> {
        let (stat, began) = (stat(pid)?, thread_time());
        // Mappings can change while their sum does not, but that is rarer.
        let rest = |old: &Self| old.cost * if old.virtual_size == stat.vsize { 200 } else { 20 };
        if let Some(old) = old.filter(|old| old.lineage == stat.startstack && old.read.elapsed() < rest(old)) {
            return Some(old);
        }
        let (page_size, mut extents) = (procfs::page_size(), Vec::<Extent>::new());
        // Reserved address space, of which CUDA has terabytes, and devices have no pages to count.
        for it in mapping::all(pid).filter(|it| it.access[0] == b'r' && !it.path.starts_with("/dev/nvidia")) {
            let [start, offset, length] = [it.start, it.offset, it.end - it.start].map(|bytes| bytes / page_size);
            let (first, inode) = (if it.inode == 0 { start } else { offset }, it.inode);
            match extents.last_mut() {
                Some(last)
                    if (last.inode, last.start + last.length, last.first + last.length) == (inode, start, first) =>
                {
                    last.length += length;
                }
                _ => extents.push(Extent { start, first, length, inode }),
            }
        }
        Some(Self {
            extents,
            lineage: stat.startstack,
            virtual_size: stat.vsize,
            read: Instant::now(),
            cost: (thread_time() - began).into(),
        })
    }
}

fn estimate(targets: &[SampledProcess]) -> Vec<(u32, Sharing)> {
    let strides = [false, true].map(|of_files| stride(targets, of_files));
    let sampled: Vec<_> = targets.iter().map(|target| target.sample(strides)).collect();
    let mut sharers = FxHashMap::<PageId, u32>::default();
    for page in sampled.iter().flatten().filter(|page| !page.is_exclusive) {
        *sharers.entry(page.id).or_default() += 1;
    }
    // Sandboxes that imitate the kernel may show no page as resident.
    if sampled.iter().all(Vec::is_empty) {
        return Vec::new();
    }
    targets.iter().zip(&sampled).map(|(target, pages)| (target.pid, scale(target.resident, pages, &sharers))).collect()
}

/// One page is looked up in each stretch of this many. A power of two, so that it seldom changes between samples.
fn stride(targets: &[SampledProcess], of_files: bool) -> u64 {
    let part = |resident: Resident| if of_files { resident.mapped() } else { resident.anonymous };
    let resident: u64 = targets.iter().map(|target| part(target.resident).0).sum();
    let extents =
        targets.iter().flat_map(|target| &target.address_space.extents).filter(|it| (it.inode != 0) == of_files);
    let mapped = extents.map(|it| it.length).sum::<u64>();
    let in_all = (resident / procfs::page_size() / WANTED).max(mapped / MOST);
    (in_all / targets.len().max(1) as u64).next_power_of_two()
}

/// Applies the proportions in the sample to the kernel's counts of resident pages.
fn scale(resident: Resident, pages: &[SampledPage], sharers: &FxHashMap<PageId, u32>) -> Sharing {
    let [anonymous, mapped] = [(true, resident.anonymous), (false, resident.mapped())].map(|(is_anonymous, bytes)| {
        let (mut count, mut exclusive, mut share) = (0.0, 0.0, 0.0);
        for page in pages.iter().filter(|page| page.is_anonymous == is_anonymous) {
            count += 1.0;
            exclusive += f64::from(page.is_exclusive);
            // A page that is shared, but with none of these processes, has at least one other owner.
            share += if page.is_exclusive { 1.0 } else { 1.0 / f64::from(sharers[&page.id].max(2)) };
        }
        let part = |part: f64| if count > 0.0 { Bytes((bytes.0 as f64 * part / count) as u64) } else { bytes };
        (part(share), part(exclusive))
    });
    Sharing {
        resident,
        pss: anonymous.0 + mapped.0,
        private: anonymous.1 + mapped.1,
        shared_anonymous: resident.anonymous - anonymous.1,
        private_anonymous: anonymous.1,
    }
}

impl<'a> SampledProcess<'a> {
    fn open(pid: u32, address_space: &'a AddressSpace) -> Option<Self> {
        let pagemap = File::open(format!("/proc/{pid}/pagemap"));
        let pagemap = pagemap.inspect_err(|error| log::debug!("cannot sample the pages of {pid}: {error}")).ok()?;
        Some(Self { pid, resident: resident::read(pid)?, address_space, pagemap })
    }

    /// `strides` is for anonymous mappings, and then for those of files.
    fn sample(&self, strides: [u64; 2]) -> Vec<SampledPage> {
        let mut pages = Vec::new();
        for &Extent { start, first, length, inode } in &self.address_space.extents {
            let is_file = inode != 0;
            let stride = strides[usize::from(is_file)];
            // A fixed but irregular place in each stretch, so that no regular layout can hide from the sample.
            let chosen = (first / stride..=(first + length) / stride)
                .map(|stretch| stretch * stride + mix(inode, stretch) % stride)
                .filter(|index| (first..first + length).contains(index));
            for index in chosen {
                let (number, mut entry) = (start + index - first, [0; 8]);
                let flags =
                    self.pagemap.read_exact_at(&mut entry, number * 8).map_or(0, |()| u64::from_ne_bytes(entry));
                let is_anonymous = flags & FILE_OR_SHARED == 0;
                // A file's page that was written to is anonymous, but was not chosen at the rate of the others.
                if flags & PRESENT != 0 && is_anonymous != is_file {
                    let id = if is_anonymous { (self.address_space.lineage, number) } else { (inode, index) };
                    pages.push(SampledPage { id, is_anonymous, is_exclusive: flags & EXCLUSIVE != 0 });
                }
            }
        }
        pages
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::{BufRead, BufReader},
        process::{Command, Stdio},
    };

    use super::*;
    use crate::source::host::smaps;

    /// Three workers copy none, a third and two thirds of the heap, and map as much of a shared segment.
    const JOB: &str = "
import mmap, os, sys
size = 96 << 20
heap = bytearray(b'x') * size
segment = mmap.mmap(-1, size); segment.write(heap)
for worker in range(3):
    if not os.fork():
        for at in range(0, size * worker // 3, 4096): heap[at] = segment[at]
        break
os.write(1, b'%d\\n' % os.getpid()); sys.stdin.read()";

    #[test]
    fn the_estimate_is_near_the_kernels_figure_for_copied_and_shared_pages() {
        let mut job =
            Command::new("python3").args(["-c", JOB]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(job.stdout.take().unwrap()).lines();
        let pids: Vec<u32> = lines.take(4).map(|line| line.unwrap().parse().unwrap()).collect();
        let mut estimator = Estimator::default();
        estimator.prepare(&pids);
        let estimates = estimator.estimate();
        assert_eq!(estimates.len(), 4);
        for (pid, estimate) in estimates {
            let read = smaps::survey(pid).unwrap();
            for (estimated, exact) in [
                (estimate.pss, read.pss.unwrap()),
                (estimate.private, read.private.unwrap()),
                (estimate.shared_anonymous, read.shared_anonymous),
            ] {
                assert!(estimated.0.abs_diff(exact.0) < 8 << 20, "{estimate:?} against {read:?}");
            }
        }
        job.wait().unwrap();
    }
}
