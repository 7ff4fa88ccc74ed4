use super::*;
use crate::{
    findings::{Finding, Kind, fixture::*},
    model::record::{
        Allocator, Detail, Exit, Line, Memory, MomentKind, Name, Pool, Process, Reference, ReferenceKind, References,
    },
};

/// A job that takes ten steps a second.
struct Run {
    job: Job,
    memory: Memory,
    band: Band,
    /// The size of each step's temporary, and whether samples catch it.
    temporary: (u64, bool),
    inner: Place,
    owner: &'static str,
    cap: Option<Bytes>,
}

impl Run {
    fn new(job: Job, memory: Memory) -> Self {
        Self {
            job,
            memory,
            band: Band::Workspace,
            temporary: (512, true),
            inner: Place::default(),
            owner: "",
            cap: None,
        }
    }

    /// `kept` gives the MiB that `leak.py:12` holds at each time.
    fn lasting(mut self, seconds: u32, kept: impl Fn(f64) -> f64) -> Job {
        let (traced, (temporary, seen)) = (self.job.history.processes[&JOB].process.traced, self.temporary);
        let cache = if self.memory == GPU { temporary } else { 0 };
        self.job.sample(0.0, self.memory, &[(Band::Context, 20)]);
        for step in 1..=seconds * 10 {
            let second = f64::from(step) / 10.0;
            let kept = kept(second) as u64;
            let line = |number, bytes| {
                let inner = vec![(self.inner.clone(), bytes)];
                Line { place: place("leak.py", number), bytes, inner, ..Line::default() }
            };
            if seen {
                let sizes = [(Band::Context, 520), (self.band, kept), (Band::Workspace, temporary)];
                self.job.sample(second - 0.01, self.memory, &sizes);
            }
            let sizes = [(Band::Context, 520), (self.band, kept), (Band::Cached, cache)];
            if step % 10 > 0 {
                self.job.sample(second, self.memory, &sizes);
                continue;
            }
            self.job.set(second, self.memory, &sizes, |detail| {
                detail.owners = vec![owner(self.band, self.owner, kept)];
                detail.cap = self.cap;
                // A detail may catch the temporary, too.
                let lines = [(11, u64::from(step % 30 == 0) * temporary), (12, kept)].into_iter().filter(|_| traced);
                detail.lines.extend(lines.map(|(number, size)| line(number, Bytes::mib(size))));
            });
        }
        self.job
    }
}

fn at(job: &Job, second: u32) -> Option<Finding> {
    job.finding(second.into(), Kind::Growth)
}

#[track_caller]
fn assert_never(job: &Job, seconds: std::ops::RangeInclusive<u32>) {
    assert_eq!(seconds.into_iter().find_map(|second| Some((second, at(job, second)?))), None);
}

fn traced() -> Run {
    Run::new(Job::traced(), GPU)
}

fn both(memory: Memory) -> [Run; 2] {
    [Run::new(Job::traced(), memory), Run::new(Job::watched(), memory)]
}

#[test]
fn a_leak_is_told_from_start_up_and_from_larger_temporaries_whether_or_not_samples_catch_them() {
    for temporary in [(512, true), (512, false), (0, false)] {
        let job =
            Run { temporary, ..traced() }.lasting(15, |second| 80.0 * second + if second > 0.5 { 518.0 } else { 0.0 });
        let Finding { bytes, text, .. } = at(&job, 15).unwrap();
        assert!((Bytes::mib(850)..=Bytes::mib(1200)).contains(&bytes), "{bytes}");
        assert!(text.contains("~4.7 GiB a minute; the GPU is full in ~1") && text.contains("leak.py:12"), "{text}");
        assert_never(&job, 0..=9);
    }
}

#[test]
fn a_rise_is_counted_from_where_it_began_though_the_job_stood_still_in_it() {
    let kept = |second: f64| 900.0 + 100.0 * (second.min(12.0) + (second - 14.0).max(0.0));
    let job = traced().lasting(40, kept);
    for second in 33..=40 {
        let (told, truth) = (at(&job, second).unwrap().bytes, Bytes::mib(kept(second.into()) as u64 - 900));
        assert!(told <= truth && told.0 >= truth.0 / 8 * 7, "{told} of {truth} at {second} s");
    }
}

#[test]
fn a_pool_that_outgrows_its_own_rounding_gets_its_rise_and_its_own_call() {
    let mut job = Job::traced();
    for tenth in 0..=200 {
        let sizes = [(Band::Workspace, 2 * tenth + 30 * (tenth % 2)), (Band::Cached, 20 * tenth)];
        let pool = Pool { allocator: Allocator::CuPy, ..Pool::default() };
        job.set(tenth as f64 / 10.0, GPU, &sizes, |it| {
            (it.pools, it.owners) = (vec![pool], vec![owner(Band::Cached, "", 1)]);
        });
    }
    assert!(at(&job, 20).is_some_and(|it| it.bytes > Bytes::gib(3) && it.remedy.contains("free_all_blocks()")));
}

#[test]
fn a_leak_under_the_jobs_own_cap_gives_the_time_to_that() {
    let job = Run { cap: Some(Bytes::mib(4600)), ..traced() }.lasting(20, |second| 1000.0 + 40.0 * second);
    let text = at(&job, 20).unwrap().text;
    assert!(text.contains("the job's own cap is reached in ~70 s"), "{text}");
}

#[test]
fn a_host_leak_gives_the_time_to_the_cgroups_limit() {
    let job = Job::of(Process { traced: true, host_limit: Some(Bytes::mib(5120)), ..Process::default() });
    let text = at(&Run::new(job, Memory::Host).lasting(20, |second| 1000.0 + 40.0 * second), 20).unwrap().text;
    assert!(text.contains("from leak.py:12") && text.contains("the cgroup's limit is reached in ~70 s"), "{text}");
}

#[test]
fn a_slow_leak_in_uneven_steps_after_a_large_start_is_found_and_stays_found() {
    for run in both(GPU) {
        let job = run.lasting(900, |second| 400.0 * second.min(20.0) + 20.0 * (second / 17.0).floor());
        assert_eq!((400..=900).step_by(7).find(|&second| at(&job, second).is_none()), None);
    }
}

#[test]
fn warm_up_and_a_cache_that_levels_off_raise_nothing() {
    let warm_up = |second: f64| 512.0 * second.min(4.0).ceil() + 30.0 * (second * 7.0).sin();
    for kept in [warm_up, |second: f64| 1000.0 * (1.0 - (-second / 8.0).exp())] {
        for run in both(GPU).into_iter().chain(both(Memory::Host)) {
            assert_never(&run.lasting(120, kept), 0..=120);
        }
    }
}

#[test]
fn the_alarm_ends_when_the_rise_does_and_not_with_an_exit() {
    assert_never(&traced().lasting(60, |second| 80.0 * second.min(20.0)), 27..=60);
    let mut job = traced().lasting(20, |second| 80.0 * second);
    job.set(20.5, GPU, &[(Band::Context, 520), (Band::Cached, 2112)], |_| {});
    job.moment(21.0, MomentKind::Exit(Exit::default()));
    assert!(at(&job, 21).is_some_and(|it| it.text.contains("leak.py:12") && !it.text.contains("full")));
}

#[test]
fn a_sawtooth_raises_nothing_once_it_has_fallen() {
    for run in both(GPU).into_iter().chain(both(Memory::Host)) {
        assert_never(&run.lasting(200, |second| 2000.0 + 60.0 * (second % 30.0)), 31..=200);
    }
    assert_never(&traced().lasting(90, |second| 200.0 * (second % 7.0)), 0..=90);
}

#[test]
fn a_kv_cache_or_a_mapped_data_set_raises_nothing() {
    let grow = |second: f64| 2000.0 + 15.0 * (second % 50.0);
    for run in [Run { owner: "KV cache", ..traced() }, Run { inner: place("cache_utils.py", 9), ..traced() }] {
        assert_never(&run.lasting(120, grow), 0..=120);
    }
    assert_never(&Run::new(Job::watched(), GPU).lasting(120, |second| 2000.0 + 5.0 * (second % 50.0)), 0..=120);
    let paged_in = Run { owner: "mapped files", ..Run::new(Job::watched(), Memory::Host) };
    assert_never(&paged_in.lasting(120, |second| 50.0 * second), 0..=120);
}

#[test]
fn loading_code_a_model_or_a_data_set_raises_nothing() {
    let importing = Run { band: Band::Libraries, ..Run::new(Job::traced(), Memory::Host) };
    assert_never(&importing.lasting(120, |second| 50.0 * second), 0..=120);
    let reading = Run { temporary: (8, true), ..Run::new(Job::traced(), Memory::Host) };
    assert_never(&reading.lasting(120, |second| 50.0 * second), 0..=120);
    for run in both(GPU).into_iter().chain(both(Memory::Host)) {
        assert_never(&Run { temporary: (0, false), ..run }.lasting(200, |second| 300.0 * second), 0..=200);
    }
    let inner = Place { function: "load_state_dict".into(), ..place("module.py", 9) };
    for run in [Run { band: Band::Model, owner: "parameters", ..traced() }, Run { inner, ..traced() }] {
        assert_never(&run.lasting(200, |second| 60.0 * second), 0..=200);
    }
}

/// The times of a leak's steps, each up to `jitter` of the period early or late.
fn uneven_steps(period: f64, jitter: f64, mut seed: u64, seconds: f64) -> Vec<f64> {
    let mut random = move || {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (seed >> 33) as f64 / f64::from(1 << 30) - 1.0
    };
    std::iter::successors(Some(2.0), |time| Some(time + period * (1.0 + jitter * random())))
        .take_while(|&time| time < seconds)
        .collect()
}

#[test]
fn once_raised_it_stays_raised_through_uneven_steps_and_activations_that_fill_them() {
    for (seed, period) in (1..).zip([0.1, 0.27, 0.7, 1.0, 1.3, 2.0, 3.0, 4.5, 7.0]) {
        for (jitter, activations) in [(0.0, 0.0), (0.2, 0.0), (0.5, 0.0), (0.3, 3000.0)] {
            let seconds = (40.0 + 16.0 * period) as u32;
            let steps = uneven_steps(period, jitter, seed, seconds.into());
            let job = traced().lasting(seconds, |second| {
                let done = steps.partition_point(|&step| step <= second);
                // Activations build up from a tenth of a second into the step until its end.
                let into_step = (second - steps[done.saturating_sub(1)] - 0.1).max(0.0) / period;
                900.0 + 40.0 * period * done as f64 + activations * into_step
            });
            let first = (0..=seconds).find(|&second| at(&job, second).is_some()).unwrap();
            assert_eq!((first..=seconds).find(|&second| at(&job, second).is_none()), None, "{period} {jitter}");
        }
    }
}

#[test]
fn a_floor_that_varies_with_each_input_raises_nothing_and_hides_no_leak() {
    for (seed, period) in (1..).zip([0.2, 0.9, 1.7, 4.0]) {
        let lengths = uneven_steps(1.0, 1.0, seed, 4000.0);
        let noise = |second: f64| 500.0 * lengths[(second / period) as usize].fract();
        assert_never(&traced().lasting(300, noise), 0..=300);
        let job = traced().lasting(300, |second| noise(second) + 10.0 * second);
        assert_eq!((240..=300).find(|&second| at(&job, second).is_none()), None, "{period}");
    }
}

#[test]
fn a_watched_leak_takes_a_minute_and_neither_a_probe_nor_an_attach_resets_it() {
    let mut job = Job::watched();
    for second in 0..=120 {
        let total = 2000 + 10 * second;
        let (context, cached) = (if second < 46 { 0 } else { 520 }, if second < 78 { 0 } else { 300 });
        let rest = if second < 78 { Band::Unattributed } else { Band::Workspace };
        let sizes = [(Band::Context, context), (Band::Cached, cached), (rest, total - context - cached)];
        job.set(second as f64, GPU, &sizes, |_| {});
    }
    assert_never(&job, 0..=55);
    assert_eq!((66..=120).find(|&second| at(&job, second).is_none()), None);
}

/// A traced job that keeps `rate` MiB a second at `train.py:12`, from 5 s on. It is inspected at the given tenths of
/// a second, and `holder` says who holds so many MiB.
fn leaking(rate: u64, tenths: u64, inspected: &[u64], holder: impl Fn(u64) -> Reference) -> Job {
    let model = Reference { place: None, ..held_by(2000, [name(ReferenceKind::Variable, "net")]) };
    leaking_among(rate, tenths, inspected, |kept| vec![model.clone(), holder(kept)])
}

fn leaking_among(rate: u64, tenths: u64, inspected: &[u64], holders: impl Fn(u64) -> Vec<Reference>) -> Job {
    let (mut job, mut references) = (Job::traced(), None);
    for tenth in 0..=tenths {
        let (second, kept) = (tenth as f64 / 10.0, rate * tenth.saturating_sub(50) / 10);
        let sizes = [(Band::Context, 520), (Band::Model, 2000), (Band::Workspace, kept), (Band::Cached, 512)];
        if inspected.contains(&tenth) {
            let entries = holders(kept);
            references = Some(References { time: time(second), entries, ran_on: true, ..References::default() });
        } else if tenth % 10 > 0 {
            job.sample(second, GPU, &sizes);
            continue;
        }
        job.set(second, GPU, &sizes, |detail: &mut Detail| {
            detail.lines = vec![Line { place: place("train.py", 12), bytes: Bytes::mib(kept), ..Line::default() }];
            detail.references.clone_from(&references);
        });
    }
    job
}

fn list(size: u64) -> Reference {
    Reference { tensors: size as u32, ..held_by(size, [name(ReferenceKind::Variable, "outputs[*]")]) }
}

fn wants(job: &Job) -> bool {
    wants_inspection(&job.history, Series { process: JOB, memory: GPU }, job.history.now)
}

#[test]
fn the_entry_that_grew_between_inspections_is_named_whatever_line_made_most_of_it() {
    let job = leaking(80, 200, &[120, 200], |size| Reference { place: Some(place("load.py", 1)), ..list(3000 + size) });
    let Finding { text, remedy, .. } = at(&job, 20).unwrap();
    assert!(text.contains("outputs[*]") && !text.contains("net") && remedy.contains("outputs"), "{text}");
}

#[test]
fn a_name_that_is_left_alone_with_what_it_shared_is_not_named_as_growing() {
    let entry = |size: u64, names: &[&str]| Reference {
        names: names.iter().map(|it| name(ReferenceKind::Variable, it)).collect(),
        place: None,
        ..list(size)
    };
    let job = leaking_among(80, 200, &[120, 200], |kept| match kept {
        ..1000 => vec![list(kept), entry(1500, &["adam"]), entry(500, &["net", "adam"])],
        _ => vec![list(kept), entry(2000, &["adam"])],
    });
    let Finding { text, remedy, .. } = at(&job, 20).unwrap();
    assert!(text.contains("outputs[*]") && !text.contains("adam") && !remedy.contains("adam"), "{text}");
}

#[test]
fn a_leak_that_would_fill_the_gpu_in_seconds_asks_for_an_inspection_and_is_raised_by_it() {
    let suspected = leaking(8000, 68, &[], list);
    assert!(wants(&suspected) && suspected.finding(6.8, Kind::Growth).is_none());
    let job = leaking(8000, 140, &[69], list);
    assert_eq!((69..=140).find(|&tenth| job.finding(f64::from(tenth) / 10.0, Kind::Growth).is_none()), None);
    let text = job.finding(7.0, Kind::Growth).unwrap().text;
    assert!(text.contains("outputs[*]") && text.contains("the GPU is full in ~8 s"), "{text}");
}

#[test]
fn a_fast_rise_raises_nothing_in_a_forward_pass_or_a_load_or_far_from_full() {
    let loading =
        |size| held_by(size, [Name { function: Some("load_weights".into()), ..name(ReferenceKind::Local, "all") }]);
    for holder in [|size| Reference { in_forward: true, ..list(size) }, loading, |size| held_by(size, [])] {
        let job = leaking(8000, 71, &[70], holder);
        assert!(job.finding(7.1, Kind::Growth).is_none() && !wants(&job));
    }
    let slower = leaking(1000, 90, &[80], list);
    assert!(at(&slower, 9).is_none() && !wants(&slower) && !wants(&leaking(0, 300, &[], list)));
}
