//! Keeps a watcher that is left running for weeks as small as it was on its first day.

use super::History;
use crate::model::units::Time;

/// What ended less than this long ago is kept whole.
const RECENT: Time = Time::seconds(3_600);
const BETWEEN_ROUNDS: Time = Time::seconds(300);
/// The points that all older processes share, and the fewest that a timeline is left with.
const POINTS_OF_THE_OLD: usize = 6_000;
const FEWEST_POINTS: usize = 12;
const OLD_FAILURES: usize = 20;

impl History {
    /// Thins every timeline to so many points, with details in proportion. It is for one of many nodes.
    pub fn thin_to(&mut self, points: usize) {
        let tracks = self.processes.values_mut().flat_map(|process| process.tracks.values_mut());
        tracks.for_each(|track| track.thin_to(points, self.now));
    }

    /// Thins the processes that exited long ago, and drops old failed allocations. No peak and no mark is lost.
    ///
    /// It is for the live view alone: a recording is shown as it was made. Most calls do nothing.
    pub fn age(&mut self) {
        if self.now < self.aged + BETWEEN_ROUNDS {
            return;
        }
        self.aged = self.now;
        let (now, long_ago) = (self.now, self.now - RECENT);
        let old = self.failures.partition_point(|refusal| refusal.time < long_ago);
        self.failures.drain(..old.saturating_sub(OLD_FAILURES));

        let old = self.processes.values_mut().filter(|process| !process.alive_at(long_ago));
        let tracks: Vec<_> = old.flat_map(|process| process.tracks.values_mut()).collect();
        let total = |most: usize| tracks.iter().map(|track| track.timeline.size().min(most)).sum::<usize>();
        let mut most = POINTS_OF_THE_OLD;
        while total(most) > POINTS_OF_THE_OLD && most > FEWEST_POINTS {
            most = (most * 3 / 4).max(FEWEST_POINTS);
        }
        for track in tracks {
            track.thin_to(most, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        history::Timeline,
        model::{
            bands::{Band, Bands},
            record::{Detail, Exit, Failure, Memory, Moment, MomentKind, ProcessId, Record, Sample, Series},
            units::Bytes,
        },
    };

    const SAMPLES: u64 = 1_000;
    const SPIKE: Bytes = Bytes::gib(9);

    /// Jobs of 1,000 s, one after another. Each has a spike, and a failed allocation.
    fn after_jobs(count: u32) -> History {
        let mut history = History::default();
        for process in (0..count).map(ProcessId) {
            history.apply(Record::Process(process, Box::default()));
            let start = history.now;
            for second in 1..=SAMPLES {
                let bands = Bands::only(Band::Workspace, if second == 333 { SPIKE } else { Bytes::mib(second) });
                let (time, series) = (start + Time::seconds(second), Series { process, memory: Memory::Host });
                let sample = Sample { time, series, bands, ..Sample::default() };
                history.apply(Record::Detail(Box::new(Detail { sample, ..Detail::default() })));
                history.age();
            }
            for kind in [MomentKind::Failure(Failure::default()), MomentKind::Exit(Exit::default())] {
                history.apply(Record::Moment(Moment { time: history.now, process: Some(process), kind }));
            }
        }
        history
    }

    fn timelines(history: &History) -> Vec<&Timeline> {
        history.processes.values().map(|process| &process.tracks[&Memory::Host].timeline).collect()
    }

    #[test]
    fn a_few_old_jobs_lose_nothing() {
        let history = after_jobs(8);
        assert!(timelines(&history).iter().all(|timeline| timeline.size() == SAMPLES as usize));
        assert_eq!(history.failures.len(), 8);
    }

    #[test]
    fn many_old_jobs_share_a_fixed_room_and_keep_their_peaks() {
        let history = after_jobs(60);
        let timelines = timelines(&history);
        let (old, recent) = timelines.split_at(55);
        assert!(old.iter().map(|timeline| timeline.size()).sum::<usize>() <= POINTS_OF_THE_OLD);
        assert!(recent[1..].iter().all(|timeline| timeline.size() == SAMPLES as usize));
        for (job, timeline) in (0..).zip(&timelines) {
            let high = timeline.span(Time::ZERO, Time::MAX).unwrap().high;
            assert_eq!((high.time, high.bands.total()), (Time::seconds(job * SAMPLES + 333), SPIKE));
        }
        let first = &history.processes[&ProcessId(0)].tracks[&Memory::Host];
        assert_eq!(first.last_held().detail.sample.bands.total(), Bytes::mib(SAMPLES));
        assert_eq!(history.failures.len(), OLD_FAILURES + 4);
    }
}
