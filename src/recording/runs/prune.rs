//! Removes old recordings from the folder of runs. The recordings of one job's ranks go together or not at all.

use std::{fs, path::Path};

use jiff::SignedDuration;

use super::name::{Category, Entry, entries};
use crate::{
    model::{
        record::{Moment, MomentKind, Record},
        units::Bytes,
    },
    recording::{file::is_live, reader::read},
};

/// What is kept of each category of recordings.
#[derive(Clone, Copy)]
pub struct Limits {
    jobs: usize,
    bytes: Bytes,
}

pub const LIMITS: Limits = Limits { jobs: 50, bytes: Bytes::gib(1) };
/// A job is large if it has a node's worth of ranks, or takes a quarter of the bytes that are allowed.
const RANKS_OF_A_LARGE_JOB: usize = 8;
/// With no scheduler to number the jobs, ranks that start this close to each other belong to the same one.
const LONGEST_GAP_BETWEEN_RANKS: SignedDuration = SignedDuration::from_mins(1);

/// The extensions of the files that go with a recording. The first is the job's output, and the others are empty.
const LOG: &str = "log";
const FAILED_FLAG: &str = "failed";
const RUN_FLAG: &str = "run";

/// Has an automatic recording kept as a run's is. It cannot be renamed, because screens follow it by its name.
pub fn count_as_run(recording: &Path) {
    if let Err(error) = fs::write(recording.with_extension(RUN_FLAG), "") {
        log::warn!("{} is still counted as automatic: {error}", recording.display());
    }
}

/// Removes old jobs of the same category until the recording `new`, which is about to be made, is within the limits.
///
/// Jobs that went well go first, and then those that failed. Some never go: a live one, the new recording's own, the
/// one before that, and the latest large one. The large one's bytes are not counted, or it would push out all others.
pub fn make_room(new: &Path, limits: Limits) {
    let (Some(folder), Some(new)) = (new.parent(), Entry::parse(new)) else { return };
    let category = |entry: &Entry| match entry.category {
        Category::Automatic if entry.path.with_extension(RUN_FLAG).exists() => Category::Run,
        category => category,
    };
    let mut recordings = entries(&[folder.into()]);
    recordings.retain(|entry| category(entry) == new.category);
    recordings.push(new);

    let mut jobs: Vec<_> = group_by_job(recordings).into_iter().map(|job| (size(&job), job)).collect();
    let (mut count, mut bytes) = (jobs.len(), jobs.iter().map(|(size, _)| *size).sum::<Bytes>());
    // The new recording's job comes last. Should it be large, the one that was large before it is still spared.
    jobs.pop();
    let is_large = |(size, job): &(Bytes, Vec<Entry>)| job.len() >= RANKS_OF_A_LARGE_JOB || size.0 > limits.bytes.0 / 4;
    let large = jobs.iter().rposition(is_large);
    bytes -= large.map_or(Bytes::ZERO, |index| jobs[index].0);
    jobs.pop();
    if let Some(index) = large.filter(|&index| index < jobs.len()) {
        jobs.remove(index);
    }
    for spare_failed in [true, false] {
        jobs.retain(|(size, job)| {
            let any = |holds: fn(&Path) -> bool| job.iter().any(|entry| holds(&entry.path));
            if (count <= limits.jobs && bytes <= limits.bytes) || any(is_live) || (spare_failed && any(failed)) {
                return true;
            }
            (count, bytes) = (count - 1, bytes - *size);
            for entry in job {
                for extension in ["vrs", LOG, FAILED_FLAG, RUN_FLAG] {
                    let _ = fs::remove_file(entry.path.with_extension(extension));
                }
            }
            false
        });
    }
}

/// Takes recordings oldest first, and gives the jobs in the order of their latest recordings.
pub fn group_by_job(recordings: Vec<Entry>) -> Vec<Vec<Entry>> {
    let mut jobs: Vec<Vec<Entry>> = Vec::new();
    for entry in recordings {
        let is_same_job = |latest: &Entry| {
            let is_close = entry.started.duration_since(latest.started) <= LONGEST_GAP_BETWEEN_RANKS;
            entry.job.is_some() && entry.job == latest.job && (is_close || !entry.has_reusable_job())
        };
        let index = jobs.iter().rposition(|job| job.last().is_some_and(is_same_job));
        let mut job = index.map(|index| jobs.remove(index)).unwrap_or_default();
        job.push(entry);
        jobs.push(job);
    }
    jobs
}

fn size(job: &[Entry]) -> Bytes {
    let files = job.iter().flat_map(|entry| [entry.path.clone(), entry.path.with_extension(LOG)]);
    files.flat_map(fs::symlink_metadata).map(|file| Bytes(file.len())).sum()
}

/// A failed run stays for long, so an empty file beside it saves reading it again before every new run.
fn failed(run: &Path) -> bool {
    let flag = run.with_extension(FAILED_FLAG);
    if !run.is_file() || flag.exists() {
        return run.is_file();
    }
    let (mut ended, mut bad_exit, mut refusals) = (false, false, 0);
    let _ = read(run, |record| match record {
        Record::End(_) => ended = true,
        Record::Moment(Moment { kind, .. }) => match kind {
            MomentKind::Exit(exit) => bad_exit |= exit.oom_killed || exit.status.is_some_and(|status| status != 0),
            MomentKind::Failure(failure) => refusals += i32::from(!failure.handled),
            MomentKind::Retried => refusals -= 1,
            _ => {}
        },
        _ => {}
    });
    let failed = !ended || bad_exit || refusals > 0;
    if failed {
        let _ = fs::write(flag, "");
    }
    failed
}

#[cfg(test)]
mod tests {
    use std::{os::unix::fs::symlink, path::PathBuf};

    use super::*;
    use crate::{
        model::{
            record::{Exit, ProcessId},
            units::Time,
        },
        recording::Writer,
    };

    struct Folder(tempfile::TempDir);

    impl Folder {
        fn new() -> Self {
            Self(tempfile::tempdir().unwrap())
        }

        /// `rest` is what follows the time in the name.
        fn path(&self, day: u32, rest: &str) -> PathBuf {
            self.0.path().join(format!("host_202601{day:02}T000000.000Z_{rest}.vrs"))
        }

        fn add(&self, day: u32, rest: &str, status: i32) -> PathBuf {
            let (path, kind) =
                (self.path(day, rest), MomentKind::Exit(Exit { status: Some(status), oom_killed: false }));
            let mut writer = Writer::create(&path, false).unwrap();
            writer.write(&Record::Moment(Moment { time: Time(1), process: Some(ProcessId(0)), kind })).unwrap();
            writer.write(&Record::End(Time(1))).unwrap();
            writer.finish().unwrap();
            path
        }

        fn add_ranks(&self, day: u32, job: &str, ranks: u32) {
            (0..ranks).for_each(|rank| drop(self.add(day, &format!("{job}_{rank}"), 0)));
        }

        /// The day of each recording that is left after making room for one more.
        fn left(&self, rest: &str, jobs: usize, bytes: Bytes) -> Vec<i8> {
            make_room(&self.path(31, rest), Limits { jobs, bytes });
            entries(&[self.0.path().into()]).iter().map(|entry| entry.started.day()).collect()
        }
    }

    #[test]
    fn old_runs_go_first_failed_ones_last_and_live_ones_never() {
        let folder = Folder::new();
        let _live = Writer::create(&folder.path(1, "1"), false).unwrap();
        for (day, status) in [(2, 1), (3, 0), (5, 0), (6, 0)] {
            fs::write(folder.add(day, "1", status).with_extension(LOG), "output").unwrap();
        }
        let saved = folder.0.path().join("saved.vrs");
        fs::copy(folder.path(3, "1"), &saved).unwrap();
        symlink(&saved, folder.path(4, "1")).unwrap();

        assert_eq!(folder.left("1", 5, Bytes::gib(1)), [1, 2, 5, 6]);
        assert_eq!(folder.left("1", 50, Bytes(1)), [1, 6]);
        // The newest run's log, and the file that the link led to, are there too.
        assert!(saved.exists() && fs::read_dir(folder.0.path()).unwrap().count() == 4);
    }

    #[test]
    fn a_job_counts_once_and_goes_whole_unless_a_rank_is_live() {
        let folder = Folder::new();
        folder.add_ranks(1, "slurm7", 2);
        let _live = Writer::create(&folder.path(1, "slurm7_9"), false).unwrap();
        folder.add_ranks(2, "slurm8", 2);
        folder.add_ranks(3, "slurm8", 1);
        // A launcher's settings on two days are two jobs.
        folder.add_ranks(4, "ranks0a", 2);
        folder.add_ranks(5, "ranks0a", 2);
        assert_eq!(folder.left("1", 5, Bytes::gib(1)).len(), 10);
        assert_eq!(folder.left("1", 4, Bytes::gib(1)), [1, 1, 1, 4, 4, 5, 5]);
        assert_eq!(folder.left("1", 3, Bytes::gib(1)), [1, 1, 1, 5, 5]);
    }

    #[test]
    fn the_latest_job_of_many_ranks_stays_and_so_do_the_new_runs_own_ranks() {
        let folder = Folder::new();
        folder.add_ranks(1, "slurm9", 1);
        folder.add_ranks(2, "slurm7", 8);
        folder.add_ranks(3, "slurm8", 8);
        folder.add_ranks(4, "slurm6", 7);
        folder.add(5, "1", 0);
        assert_eq!(folder.left("slurm9_5", 1, Bytes::gib(1)), [1, 3, 3, 3, 3, 3, 3, 3, 3, 5]);
    }

    #[test]
    fn the_latest_job_of_many_bytes_stays_and_pushes_out_no_others() {
        let folder = Folder::new();
        (1..6).for_each(|day| drop(folder.add(day, "1", 0)));
        for day in [1, 3] {
            fs::write(folder.path(day, "1").with_extension(LOG), vec![b'x'; 20_000]).unwrap();
        }
        assert_eq!(folder.left("1", 50, Bytes(10_000)), [2, 3, 4, 5]);
    }

    #[test]
    fn automatic_recordings_and_runs_push_out_only_their_own_kind() {
        let folder = Folder::new();
        folder.add(1, "1", 0);
        count_as_run(&folder.add(2, "auto_1", 0));
        (3..7).for_each(|day| drop(folder.add(day, "auto_1", 0)));
        assert_eq!(folder.left("auto_1", 3, Bytes::gib(1)), [1, 2, 5, 6]);
        assert_eq!(folder.left("1", 2, Bytes::gib(1)), [2, 5, 6]);
    }
}
