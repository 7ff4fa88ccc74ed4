//! Moves a snapshot to another timeline.

use crate::model::{
    record::{Load, Moment, Sample, Snapshot},
    units::Time,
};

/// Replaces every moment that it names.
pub fn shift(snapshot: &mut Snapshot, to: impl Fn(Time) -> Time) {
    let shift = |time: &mut Time| *time = to(*time);
    match snapshot {
        Snapshot::Load(Load { time, .. })
        | Snapshot::Sample(Sample { time, .. })
        | Snapshot::Moment(Moment { time, .. })
        | Snapshot::Tick(time)
        | Snapshot::End(time) => shift(time),
        Snapshot::Detail(detail) | Snapshot::Peak(detail) => {
            shift(&mut detail.sample.time);
            detail.lines.iter_mut().flat_map(|line| &mut line.blocks).for_each(|block| shift(&mut block.born));
            if let Some(release) = &mut detail.release {
                shift(&mut release.time);
                release.survivors.iter_mut().for_each(|survivor| shift(&mut survivor.born));
            }
        }
        Snapshot::Start(_) | Snapshot::Device(_) | Snapshot::Process(..) | Snapshot::Notice { .. } => {}
    }
}
