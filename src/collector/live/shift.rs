//! Moves a record to another timeline.

use crate::model::{
    record::{HostLoad, Load, Moment, Record, Sample},
    units::Time,
};

/// Replaces every moment that it names.
pub fn shift(record: &mut Record, to: impl Fn(Time) -> Time) {
    let shift = |time: &mut Time| *time = to(*time);
    match record {
        Record::Load(Load { time, .. })
        | Record::HostLoad(HostLoad { time, .. })
        | Record::Sample(Sample { time, .. })
        | Record::Moment(Moment { time, .. })
        | Record::Tick(time)
        | Record::End(time) => shift(time),
        Record::Detail(detail) | Record::Peak(detail) => {
            shift(&mut detail.sample.time);
            detail.lines.iter_mut().flat_map(|line| &mut line.blocks).for_each(|block| shift(&mut block.born));
            detail.references.iter_mut().for_each(|references| shift(&mut references.time));
            if let Some(release) = &mut detail.release {
                shift(&mut release.time);
                release.survivors.iter_mut().for_each(|survivor| shift(&mut survivor.born));
            }
        }
        Record::Start(_) | Record::Device(_) | Record::Process(..) | Record::Notice { .. } => {}
    }
}
