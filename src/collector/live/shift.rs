//! Moves a record to another timeline.

use crate::model::{
    record::{Detail, HostLoad, Load, Moment, MomentKind, Record, Sample},
    units::Time,
};

/// Replaces every moment that it names.
pub fn shift(record: &mut Record, to: impl Fn(Time) -> Time) {
    let shift = |time: &mut Time| *time = to(*time);
    let shift_detail = |detail: &mut Detail| {
        shift(&mut detail.sample.time);
        detail.pss_time.iter_mut().for_each(shift);
        detail.lines.iter_mut().flat_map(|line| &mut line.blocks).for_each(|block| shift(&mut block.born));
        detail.references.iter_mut().for_each(|references| shift(&mut references.time));
        if let Some(release) = &mut detail.release {
            shift(&mut release.time);
            release.survivors.iter_mut().for_each(|survivor| shift(&mut survivor.born));
        }
    };
    match record {
        Record::Moment(Moment { time, kind: MomentKind::Amended(_, detail), .. }) => {
            shift(time);
            shift_detail(detail);
        }
        Record::Load(Load { time, .. })
        | Record::HostLoad(HostLoad { time, .. })
        | Record::Sample(Sample { time, .. })
        | Record::Moment(Moment { time, .. })
        | Record::Tick(time)
        | Record::End(time) => shift(time),
        Record::Detail(detail) | Record::Peak(detail) => shift_detail(detail),
        Record::Steps(steps) => {
            shift(&mut steps.time);
            let runs = steps.runs.iter_mut().chain(steps.insides.iter_mut().map(|inside| &mut inside.step));
            runs.flat_map(|run| [&mut run.start, &mut run.end]).for_each(shift);
        }
        Record::Process(_, process) => process.idle_since.iter_mut().for_each(shift),
        Record::Start(_) | Record::HostPeak(_) | Record::Device(_) | Record::Notice { .. } => {}
    }
}
