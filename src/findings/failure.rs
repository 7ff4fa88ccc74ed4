//! An allocation that was refused, and who held what at that moment.

use std::cmp::Reverse;

use super::input::{Claim, figure, first_few};
use crate::{
    history::{History, Refusal},
    model::{
        bands::Band,
        record::{Memory, ProcessId, Sample, Series},
        units::{Bytes, Time},
    },
};

/// An allocator frees its cache and asks again within this time, perhaps more than once.
const ONE_ATTEMPT: Time = Time::seconds(1);

pub fn failed_allocation(history: &History, process: ProcessId, on_host: bool, at: Time) -> Option<(Memory, Claim)> {
    let is_ours = |refusal: &&Refusal| {
        refusal.process == process && refusal.time <= at && (refusal.failure.memory == Memory::Host) == on_host
    };
    let mut granted: Option<&Refusal> = None;
    let refusal = history.failures.iter().rev().filter(is_ours).find(|refusal| {
        let led_to =
            |later: &Refusal| later.failure.asked == refusal.failure.asked && later.time - refusal.time < ONE_ATTEMPT;
        let is_cancelled = refusal.retried.is_some_and(|retried| retried <= at) || granted.is_some_and(led_to);
        granted = Some(*refusal);
        !is_cancelled
    })?;

    let (failure, memory) = (&refusal.failure, refusal.failure.memory);
    let sample = |process| refusal.scene.get(&Series { process, memory }).map(|usage| usage.detail.sample);
    let own = sample(process).unwrap_or_default();
    let mut others: Vec<_> = (history.processes.iter().filter(|(id, _)| **id != process))
        .filter_map(|(&id, other)| Some((Reverse(sample(id)?.bands.total()), other.process.pid)))
        .filter(|(bytes, _)| bytes.0 > Bytes::ZERO)
        .collect();
    others.sort_unstable();
    let held_by_others: Bytes = others.iter().map(|(bytes, _)| bytes.0).sum();

    let by = if failure.by.is_empty() { String::new() } else { format!(" by {}", failure.by) };
    let place = failure.place.as_ref().map(|place| format!(" at {place}")).unwrap_or_default();
    let others = match first_few(others.iter().map(|(bytes, pid)| format!("PID {pid} {}", bytes.0)), ", ") {
        none if none.is_empty() => none,
        some => format!("; others: {some}"),
    };
    let text = format!("{} was refused{by}{place}. This process held {}{others}.", failure.asked, make_up(&own));
    Some((memory, Claim::new(failure.asked, text, remedy(history, refusal, &own, held_by_others))))
}

fn make_up(sample: &Sample) -> String {
    let mut bands = Band::ALL.map(|band| (Reverse(sample.bands.get(band)), band));
    bands.sort_unstable();
    let parts = bands.iter().filter(|(bytes, _)| bytes.0 > Bytes::ZERO).take(3);
    let parts =
        parts.map(|&(bytes, band)| format!("{} {}", band.name(), figure(bytes.0, sample.estimated.contains(band))));
    match parts.collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => "nothing".into(),
        parts => format!("{} ({parts})", sample.bands.total()),
    }
}

fn remedy(history: &History, refusal: &Refusal, own: &Sample, others: Bytes) -> String {
    let (asked, process) = (refusal.failure.asked, &history.processes[&refusal.process].process);
    let Memory::Gpu(index) = refusal.failure.memory else {
        return "Pin or hold less host memory, or raise the job's limit.".into();
    };
    // A snapshot knows only what was free, so whatever else the device held counts as not being there.
    let within_reach = refusal.failure.device_free.map(|free| free + own.bands.total());
    let Some(total) = history.devices.get(&index).and_then(|device| device.device.total).or(within_reach) else {
        return "Use a smaller batch, or free something first.".into();
    };
    let reserved = refusal.load.and_then(|load| load.reserved).unwrap_or_default();
    let unlisted = refusal.load.and_then(|load| load.unlisted).unwrap_or_default();
    let room_if_alone = total - reserved - own.bands.total();
    let free = room_if_alone - others - unlisted;
    if let Some(remedy) = super::engines::refusal_remedy(process, refusal, free, room_if_alone) {
        return remedy;
    }
    let remedy = if asked > total && within_reach.is_some() {
        "That is more than the pool and the free memory together: check the tensor's shape, and what else is on the GPU."
    } else if asked > total {
        "That is more than the whole GPU: check the tensor's shape."
    } else if asked + Bytes::mib(64) <= free {
        "The GPU had room, so a limit refused it: look for set_per_process_memory_fraction, or the pool's own limit."
    } else if asked <= free + own.bands.get(Band::Cached) {
        let usage = refusal.scene.get(&Series { process: refusal.process, memory: refusal.failure.memory });
        let pool = usage.and_then(|usage| usage.detail.pools.iter().max_by_key(|pool| pool.free));
        match pool.filter(|pool| !pool.expandable).and_then(|pool| pool.allocator.row().fragmentation_setting(process))
        {
            Some(setting) => return format!("The pool had enough free, but in pieces: start with {setting}."),
            None => "The pool had enough free, but in pieces: allocate what lives long before what does not.",
        }
    } else if asked <= room_if_alone {
        "It would have fitted but for the other processes: use another GPU, or end them."
    } else if own.bands.get(Band::Workspace) > own.bands.get(Band::Model) {
        "Use a smaller batch or activation checkpointing, or free something first."
    } else {
        "Most is the model: use a lower precision, or shard or offload it."
    };
    remedy.into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        findings::{Kind, fixture::*},
        model::{
            bands::Bands,
            record::{Detail, Failure, MomentKind, Process, Record},
        },
    };

    fn refuse(job: &mut Job, second: f64, size: u64) {
        let (by, place) = ("PyTorch".into(), Some(place("train.py", 12)));
        job.moment(
            second,
            MomentKind::Failure(Failure { memory: GPU, asked: Bytes::mib(size), by, place, ..Failure::default() }),
        );
    }

    fn crowded() -> Job {
        let mut job = Job::traced();
        job.set(0.0, GPU, &[(Band::Workspace, 30 << 10), (Band::Cached, 1024)], |_| {});
        let series = Series { process: ProcessId(2), memory: GPU };
        let sample = Sample { series, bands: Bands::only(Band::Unattributed, Bytes::gib(49)), ..Sample::default() };
        job.history.apply(Record::Process(series.process, Box::new(Process { pid: 90, ..Process::default() })));
        job.history.apply(Record::Detail(Box::new(Detail { sample, ..Detail::default() })));
        job
    }

    #[test]
    fn the_latest_refusal_is_told_once_with_who_held_what_and_what_would_help() {
        let mut job = crowded();
        for (second, size) in [(1.0, 512), (3.0, 4096), (5.0, 60 << 10), (7.0, 100 << 10)] {
            refuse(&mut job, second, size);
        }
        let at = |second| job.finding(second, Kind::FailedAllocation);
        assert_says(at(2.0), 512, &["by PyTorch at train.py:12", "workspace 30.0 GiB", "PID 90 49.0 GiB", "in pieces"]);
        assert_says(at(4.0), 4096, &["other processes"]);
        assert_says(at(6.0), 60 << 10, &["smaller batch"]);
        assert_says(at(8.0), 100 << 10, &["whole GPU"]);
        assert_eq!(job.findings(8.0).iter().filter(|finding| finding.kind == Kind::FailedAllocation).count(), 1);
    }

    #[test]
    fn a_granted_retry_cancels_its_own_refusals_and_no_others() {
        let mut job = crowded();
        refuse(&mut job, 1.0, 512);
        refuse(&mut job, 1.1, 512);
        job.moment(1.2, MomentKind::Retried);
        refuse(&mut job, 3.0, 4096);
        refuse(&mut job, 5.0, 512);
        job.moment(5.1, MomentKind::Retried);
        assert_eq!([0.5, 2.0].map(|second| job.finding(second, Kind::FailedAllocation)), [None, None]);
        assert_says(job.finding(6.0, Kind::FailedAllocation), 4096, &[]);
    }
}
