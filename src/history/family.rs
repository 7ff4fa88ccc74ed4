//! The PSS of related processes at one moment, in figures that add up.
//!
//! A fork or an exit moves shared pages between a parent's PSS and its children's, and leaves their sum as it was.
//! The parent's last reading may be from before that, or its next may have been thinned away.

use std::collections::BTreeMap;

use super::{ProcessHistory, Track};
use crate::model::units::{Bytes, Time};

pub struct Member<'a> {
    pub process: &'a ProcessHistory,
    /// The host's.
    pub track: &'a Track,
}

#[derive(Clone, Copy, Default)]
struct Reading {
    time: Time,
    rss: Bytes,
    /// With the change of RSS since `time` added.
    pss: Bytes,
    shared: Bytes,
    is_estimated: bool,
}

impl Member<'_> {
    fn is_there(&self, time: Time) -> bool {
        self.process.alive_at(time) && self.track.timeline.start().is_some_and(|start| start <= time)
    }

    fn rss_at(&self, time: Time) -> Option<Bytes> {
        Some(self.track.timeline.at(time).filter(|_| self.process.alive_at(time))?.bands.total())
    }

    fn reading_at(&self, time: Time) -> Option<Reading> {
        let (rss, detail) = (self.rss_at(time)?, &self.track.at(time)?.detail);
        let (pss, then) = (detail.pss?, detail.sample.bands.total());
        Some(Reading {
            time: detail.time_of_pss(),
            rss,
            pss: (pss + rss - then).min(rss),
            shared: detail.shared_pss().min(rss),
            is_estimated: detail.pss_estimated || rss.0.abs_diff(then.0) >= Bytes::mib(1).0,
        })
    }

    /// Its own figure, without regard to its relatives.
    pub fn pss_at(&self, time: Time) -> Bytes {
        self.reading_at(time).unwrap_or_default().pss
    }
}

/// Each member's PSS, and whether that is an estimate. The first member is the ancestor of the others.
pub fn pss_at(members: &[Member], time: Time) -> Vec<(Bytes, bool)> {
    let mut children = BTreeMap::<_, Vec<_>>::new();
    for member in members {
        children.entry(member.process.process.parent).or_default().push(member);
    }
    let children_of = |parent: &Member| children.get(&Some(parent.process.process.pid)).map_or(&[][..], Vec::as_slice);
    let figure = |(index, member): (usize, &Member)| match member.reading_at(time) {
        Some(reading) => with_children(children_of(member), reading, time),
        // A new child's pages are still counted in its parent's last reading.
        None => {
            member.rss_at(time).map_or((Bytes::ZERO, false), |rss| (if index == 0 { rss } else { Bytes::ZERO }, true))
        }
    };
    members.iter().enumerate().map(figure).collect()
}

/// Where children have come or gone since the parent's reading, it loses what they gained, and gains what they lost.
fn with_children(children: &[&Member], reading: Reading, time: Time) -> (Bytes, bool) {
    let children = || children.iter();
    if children().all(|child| child.is_there(reading.time) == child.is_there(time)) {
        return (reading.pss, reading.is_estimated);
    }
    let earlier = children().filter(|child| child.is_there(reading.time));
    let then: Bytes = earlier.filter_map(|child| Some(child.track.with_pss_from(reading.time)?.shared_pss())).sum();
    let now: Bytes = children().filter_map(|child| Some(child.reading_at(time)?.shared)).sum();
    // It cannot give up more than if every child shared every page.
    let sharers = 1 + children().filter(|child| child.is_there(time)).count() as u64;
    let least = Bytes(reading.rss.0 / sharers).min(reading.pss);
    ((reading.pss + then - now).clamp(least, reading.rss), true)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        history::History,
        model::{
            bands::{Band, Bands},
            record::{Detail, Exit, Memory, Moment, MomentKind, Process, ProcessId, Record, Sample, Series},
        },
    };

    /// Process 1, and its children.
    #[derive(Default)]
    struct Job(History);

    impl Job {
        /// In seconds and MiB: a detail at `second`, with a PSS that was read at `read`.
        fn holds(&mut self, pid: u32, [second, read]: [u64; 2], [rss, pss, private]: [u64; 3]) {
            let process = Process { pid, parent: (pid > 1).then_some(1), ..Process::default() };
            self.0.apply(Record::Process(ProcessId(pid), Box::new(process)));
            let series = Series { process: ProcessId(pid), memory: Memory::Host };
            let bands = Bands::only(Band::Workspace, Bytes::mib(rss));
            self.0.apply(Record::Detail(Box::new(Detail {
                sample: Sample { time: Time::seconds(second), series, bands, ..Sample::default() },
                pss: Some(Bytes::mib(pss)),
                pss_time: Some(Time::seconds(read)),
                private: Some(Bytes::mib(private)),
                ..Detail::default()
            })));
        }

        fn exits(&mut self, pid: u32, second: u64) {
            let kind = MomentKind::Exit(Exit::default());
            self.0.apply(Record::Moment(Moment { time: Time::seconds(second), process: Some(ProcessId(pid)), kind }));
        }

        fn at(&self, second: u64) -> Vec<(u64, bool)> {
            let member = |process| Member { process, track: &process.tracks[&Memory::Host] };
            let members: Vec<_> = self.0.processes.values().map(member).collect();
            pss_at(&members, Time::seconds(second)).into_iter().map(|(pss, about)| (pss.0 >> 20, about)).collect()
        }
    }

    #[test]
    fn a_fork_adds_only_what_the_children_hold_alone() {
        let mut job = Job::default();
        job.holds(1, [1, 1], [900, 900, 900]);
        job.holds(2, [2, 2], [910, 310, 10]);
        job.holds(3, [2, 2], [910, 310, 10]);
        let forked = [(300, true), (310, false), (310, false)];
        assert_eq!(job.at(2), forked);
        // A later detail can carry the same reading.
        job.holds(1, [3, 1], [900, 900, 900]);
        assert_eq!(job.at(3), forked);
        job.holds(1, [4, 4], [900, 305, 5]);
        assert_eq!(job.at(4)[0], (305, false));
    }

    #[test]
    fn an_exit_takes_away_only_what_the_child_held_alone() {
        let mut job = Job::default();
        job.holds(2, [0, 0], [910, 460, 10]);
        job.holds(3, [0, 0], [910, 460, 10]);
        job.holds(1, [2, 1], [900, 300, 0]);
        job.holds(2, [2, 1], [910, 310, 10]);
        job.holds(3, [2, 1], [910, 310, 10]);
        job.exits(2, 3);
        job.holds(3, [4, 4], [910, 460, 10]);
        job.exits(3, 5);
        let total = |second| job.at(second).iter().map(|(pss, _)| pss).sum::<u64>();
        assert_eq!([2, 3, 4, 5].map(total), [920, 910, 910, 900]);
    }

    #[test]
    fn a_launcher_gives_up_no_more_than_its_share_and_gains_no_more_than_its_rss() {
        let mut job = Job::default();
        job.holds(1, [1, 1], [30, 30, 30]);
        job.holds(2, [2, 2], [900, 700, 500]);
        job.holds(3, [2, 2], [900, 700, 500]);
        assert_eq!(job.at(2), [(10, true), (700, false), (700, false)]);
        job.holds(1, [3, 3], [30, 25, 20]);
        job.exits(2, 4);
        job.exits(3, 4);
        assert_eq!(job.at(4)[0], (30, true));
    }
}
