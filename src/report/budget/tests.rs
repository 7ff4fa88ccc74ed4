use std::convert::Infallible;

use super::*;
use crate::model::{
    bands::{Band, Bands},
    event::{
        Basis::{self, Estimate, EstimateToCheck, Reading},
        Resident, Share, Shares,
    },
    record::{Detail, Device, Job, Origin, Process, ProcessId, Sample, Series},
    units::Time,
};

const GPU: Memory = Memory::Gpu(0);
const NEIGHBOUR: u32 = 9;

/// Process 1 is the job, and 2 to 4 its children, of which 4 could not be traced.
fn verdict(budget: &str, story: &[Record]) -> (bool, String) {
    let start = Record::Start(Origin { job: Some(Job { pid: 1, ..Job::default() }), ..Origin::default() });
    let processes = [1, 2, 3, 4, NEIGHBOUR].map(|pid| {
        let process =
            Process { pid, parent: (2..5).contains(&pid).then_some(1), traced: pid < 4, ..Process::default() };
        Record::Process(ProcessId(pid), Box::new(process))
    });
    let all = [start].into_iter().chain(processes).chain(story.iter().cloned());
    let Ok(verdict) = budget.parse::<Budget>().unwrap().check(|each| {
        all.for_each(each);
        Ok::<_, Infallible>(())
    });
    (verdict.over, verdict.text.split_whitespace().collect::<Vec<_>>().join(" "))
}

fn sample(millis: u64, pid: u32, memory: Memory, workspace: u64, cached: u64) -> Sample {
    let mut bands = Bands::only(Band::Workspace, Bytes::mib(workspace));
    bands.add(Band::Cached, Bytes::mib(cached));
    Sample {
        time: Time::millis(millis),
        series: Series { process: ProcessId(pid), memory },
        bands,
        ..Sample::default()
    }
}

fn gpu(millis: u64, pid: u32, workspace: u64) -> Record {
    Record::Sample(sample(millis, pid, GPU, workspace, 0))
}

fn host(millis: u64, pid: u32, rss: u64, pss: u64, high_water: u64) -> Record {
    let (pss, high_water) = (Some(Bytes::mib(pss)), Some(Bytes::mib(high_water)));
    Record::Detail(Box::new(Detail {
        sample: sample(millis, pid, Memory::Host, rss, 0),
        pss,
        high_water,
        ..Detail::default()
    }))
}

#[test]
fn a_limit_that_cannot_be_read_is_refused() {
    for bad in ["", "8GiB", "vram=1GiB", "gpu=lots", "gpu=1GiB,gpu=2GiB", "gpu=1GiB,"] {
        assert!(bad.parse::<Budget>().is_err(), "{bad}");
    }
}

#[test]
fn a_peak_at_the_limit_passes_and_one_byte_more_does_not() {
    let story = [gpu(0, 1, 100), gpu(1, 1, 512), gpu(1, 1, 100), gpu(2, NEIGHBOUR, 9_000)];
    assert!(!verdict("gpu=512MiB", &story).0);
    let (over, text) = verdict("gpu=536870911", &story);
    assert!(
        over && text.contains("peaked at 512 MiB at 1 ms, 1 B too much. PID 1 () held 512 MiB: workspace 512 MiB."),
        "{text}"
    );
}

#[test]
fn processes_add_up_only_at_one_moment_even_when_written_out_of_order() {
    let in_turn = [gpu(0, 2, 600), gpu(21, 3, 600), gpu(20, 2, 100)];
    assert!(verdict("gpu=700MiB", &in_turn).1.contains("Within budget gpu=700 MiB: GPU 0 peaked at 700 MiB"));
    assert!(verdict("gpu=700MiB", &[gpu(0, 2, 600), gpu(19, 4, 600), gpu(20, 2, 100)]).0);
}

#[test]
fn each_device_has_the_whole_limit() {
    let story = [gpu(0, 2, 600), Record::Sample(sample(0, 3, Memory::Gpu(1), 600, 0))];
    assert!(!verdict("gpu=700MiB", &story).0);
}

#[test]
fn memory_in_use_peaks_at_its_own_moment() {
    let story = [sample(0, 1, GPU, 100, 800), sample(5, 1, GPU, 300, 0)].map(Record::Sample);
    let (over, text) = verdict("gpu-in-use=400MiB", &story);
    assert!(!over && text.contains("peaked at 300 MiB at 5 ms"), "{text}");
    assert!(verdict("gpu-in-use=400MiB,gpu=800MiB", &story).0);
}

#[test]
fn a_host_spike_between_samples_counts() {
    let (over, text) = verdict("host=500MiB", &[host(0, 1, 100, 100, 100), host(10, 1, 100, 100, 900)]);
    assert!(over && text.contains("peaked at 900 MiB by the kernel's high-water mark"), "{text}");
}

/// All of it anonymous, but for `mapped`.
fn resident(anonymous: u64, mapped: u64) -> Resident {
    Resident { total: Bytes::mib(anonymous + mapped), anonymous: Bytes::mib(anonymous) }
}

fn moved(pid: u32, anonymous: u64, mapped: u64) -> EventKind {
    EventKind::Resident { pid, resident: resident(anonymous, mapped) }
}

/// Processes 1, 2 and so on, each with 900 MiB of RSS and this PSS.
fn shares(each: &[u64], basis: Basis) -> EventKind {
    let share = |(pid, &pss)| Share { pid, resident: resident(900, 0), pss: Bytes::mib(pss), ..Share::default() };
    EventKind::Shares(Box::new(Shares { each: (1..).zip(each).map(share).collect(), basis, overlap: Bytes::ZERO }))
}

/// Process 1 has forked 2 and 3. Each event comes a second after the last.
fn live_verdict(budget: &str, story: &[EventKind]) -> Verdict {
    let mut check = BudgetCheck::new(budget.parse().unwrap(), 1);
    let forks = [2, 3].map(|pid| EventKind::Process(Box::new(Process { pid, parent: Some(1), ..Process::default() })));
    let residents = [1, 2, 3, NEIGHBOUR].map(|pid| moved(pid, 900, 0));
    for (second, kind) in (0..).zip(forks.into_iter().chain(residents).chain(story.iter().cloned())) {
        check.add_event(&Event { time: Time::seconds(second), kind });
    }
    let verdict = check.verdict(&History::default());
    Verdict { text: verdict.text.split_whitespace().collect::<Vec<_>>().join(" "), ..verdict }
}

#[test]
fn forked_workers_count_once_until_they_copy_or_grow() {
    let forked = [shares(&[900], Reading), shares(&[300; 3], Reading), moved(NEIGHBOUR, 9_000, 0)];
    assert!(live_verdict("host=900MiB", &forked).text.starts_with("Within"));
    let copied = live_verdict("host=900MiB", &[shares(&[300; 3], Reading), shares(&[300, 350, 350], Reading)]);
    assert!(copied.over && copied.text.contains("~1000 MiB"), "{}", copied.text);
    assert!(live_verdict("host=900MiB", &[shares(&[300; 3], Reading), moved(2, 901, 0), moved(2, 900, 0)]).over);
}

#[test]
fn pages_of_a_shared_mapping_count_only_once_they_have_been_read() {
    assert!(!live_verdict("host=900MiB", &[shares(&[300; 3], Reading), moved(2, 900, 500), moved(3, 900, 500)]).over);
}

#[test]
fn an_estimate_fails_a_budget_only_beyond_its_error() {
    assert!(!live_verdict("host=900MiB", &[shares(&[400; 3], Estimate), shares(&[290; 3], Reading)]).over);
    assert!(!live_verdict("host=900MiB", &[shares(&[290; 3], Estimate), moved(2, 950, 0)]).over);
    assert!(live_verdict("host=900MiB", &[shares(&[290; 3], Estimate), moved(2, 1_100, 0)]).over);
}

#[test]
fn an_estimate_over_the_limit_is_refuted_only_by_a_reading_of_the_same_processes() {
    let after =
        |reading: &[u64]| live_verdict("host=900MiB", &[shares(&[400; 3], EstimateToCheck), shares(reading, Reading)]);
    assert!(after(&[290; 3]).text.starts_with("Within"));
    assert!(after(&[290; 2]).unsure && after(&[310; 3]).over);
}

#[test]
fn a_stretch_that_was_not_measured_is_never_within_but_may_be_over() {
    let story = [shares(&[300; 3], Reading), EventKind::Notice { topic: topic::PAUSED.into(), text: "paused".into() }];
    let verdict = live_verdict("host=1GiB", &story);
    assert!(verdict.unsure && !verdict.text.contains("Within"), "{}", verdict.text);
    assert!(live_verdict("host=800MiB", &story).over);
    assert!(!live_verdict("gpu=1GiB", &story).unsure, "the rings keep a traced process's calls");
}

#[test]
fn a_limit_with_no_figure_says_that_it_was_not_checked() {
    assert!(verdict("gpu=1GiB", &[]).1.contains("not checked, for no GPU could be read"));
    let unmeasured = Box::new(Process { pid: 1, unmeasured: vec![0], ..Process::default() });
    let story = [Record::Device(Device::default()), Record::Process(ProcessId(1), unmeasured)];
    assert!(verdict("gpu=1GiB", &story).1.contains("the driver gives no figure"));
    assert!(verdict("gpu=1GiB", &story[..1]).1.contains("used no GPU memory"));
}
