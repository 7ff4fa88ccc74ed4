//! Tells a leak from the other things that lift a floor: start-up, a saw, and a cache that fills.
//!
//! For a while they all look alike. So the less evidence there is of a loop that keeps memory, the longer a rise
//! must last before it is an alarm.

mod climb;
#[cfg(test)]
mod tests;

use self::climb::Climb;
use super::input::{Claim, RuleInput, figure};
use crate::{
    history::Track,
    model::{
        bands::Band,
        record::{Detail, Line, Memory, Place},
        units::{Bytes, Time},
    },
};

/// The host's bands that grow while a job starts.
const CODE_AND_WEIGHTS: [Band; 3] = [Band::Context, Band::Libraries, Band::Model];
const LEAST_RISE: Bytes = Bytes::mib(64);
/// In bytes a second. Few leaks are faster, and few loads from disk slower.
const LOADING_RATE: f64 = Bytes::mib(128).0 as f64;
/// Parts of the paths, and of the function names, of code that fills memory once, at the start.
const LOADER_FILES: [&str; 6] =
    ["importlib", "safetensors", "serialization.py", "modeling_utils.py", "model_loading", "model_loader"];
const LOADER_FUNCTIONS: [&str; 4] = ["load_state", "load_weight", "load_model", "load_checkpoint"];
/// Owners that grow by design: the kernel reclaims the one, and the other goes with its request.
const HARMLESS_OWNERS: [&str; 2] = ["mapped files", "KV cache"];

pub fn growth(input: &RuleInput) -> Option<Claim> {
    let track = input.history.track(input.series)?;
    let (to, latest) = last_moment(input, track);
    let ignored: &[Band] = if input.on_host() { &CODE_AND_WEIGHTS } else { &[Band::Context] };
    let climb = Climb::find(&track.timeline, to, ignored, LEAST_RISE)?;
    // A healthy heap creeps.
    let least =
        if input.on_host() { Bytes(climb.first_floor().0 / 20).max(LEAST_RISE + LEAST_RISE) } else { LEAST_RISE };
    if climb.rise < least || climb.is_levelling_off() || climb.repeats(&track.timeline) {
        return None;
    }

    let none = Detail::default();
    let detail_at = |time| track.at(time).map_or(&none, |usage| &usage.detail);
    let details = [detail_at(climb.from), detail_at(climb.from + Time(climb.length().0 / 2)), latest];
    let harmless = |detail: &Detail| {
        let owners =
            detail.owners.iter().filter(|owner| HARMLESS_OWNERS.iter().any(|name| owner.name.starts_with(name)));
        owners.map(|owner| owner.bytes).sum::<Bytes>()
    };
    let line = growing_line(details, climb.rise);
    let is_kv_cache =
        line.is_some_and(|line| line.inner.first().is_some_and(|(place, _)| place.file.ends_with("cache_utils.py")));
    if is_kv_cache
        || is_most_of(harmless(latest) - harmless(details[0]), climb.rise)
        || climb.length() < patience(input, &climb, line)
    {
        return None;
    }

    let place = line.map(|line| format!(", {} {}", if input.on_host() { "mostly during" } else { "from" }, line.place));
    let left = time_left(input, climb.rate(), to).unwrap_or_default();
    let text = format!(
        "{} more is held than {} ago, step after step{}: {} a minute{left}.",
        climb.rise,
        climb.length(),
        place.unwrap_or_default(),
        figure(Bytes((climb.rate() * 60.0) as u64), true),
    );
    let remedy = match line {
        Some(line) => format!(
            "Find what keeps the results of {}: a list or a sum that needs .detach() or .item(), or a cache with no bound.",
            line.place
        ),
        None if input.life.process.traced => {
            "Look for a list or a cache with no bound; `vramscope diff` of two marks shows what grew.".into()
        }
        None => "Look for a list or a cache with no bound; `vramscope run` names the line.".into(),
    };
    Some(Claim::new(climb.rise, text, remedy))
}

/// The moment to judge by. A process that has exited freed everything on the way, so it is judged by its peak, if
/// that came at the end.
fn last_moment<'a>(input: &'a RuleInput, track: &'a Track) -> (Time, &'a Detail) {
    let Some((exited, _)) = input.life.exit.filter(|&(exited, _)| exited <= input.at) else {
        return (input.at, input.detail());
    };
    let peak = input.usage.peak.time;
    let before_exit = if exited - peak <= climb::SHORTEST { peak } else { exited - climb::SHORTEST };
    (before_exit, track.at(before_exit).map_or(input.detail(), |usage| &usage.detail))
}

fn is_most_of(part: Bytes, whole: Bytes) -> bool {
    part.0 >= whole.0 / 2
}

/// The line that gained most, if it explains much of the rise. It must gain in both halves, as no temporary does.
fn growing_line(details: [&Detail; 3], rise: Bytes) -> Option<&Line> {
    let held = |detail: &Detail, place: &Place| {
        detail.lines.iter().find(|line| line.place == *place).map_or(Bytes::ZERO, |line| line.bytes)
    };
    let gain = |line: &Line| {
        let [first, middle] = [details[0], details[1]].map(|detail| held(detail, &line.place));
        (middle - first).min(line.bytes - middle)
    };
    details[2].lines.iter().max_by_key(|line| gain(line)).filter(|line| gain(line).0 >= rise.0 / 8)
}

/// How long this rise must have lasted.
fn patience(input: &RuleInput, climb: &Climb, line: Option<&Line>) -> Time {
    let is_loader = |place: &Place| {
        LOADER_FILES.iter().any(|word| place.file.contains(word))
            || LOADER_FUNCTIONS.iter().any(|word| place.function.contains(word))
    };
    let by_a_loader = line
        .is_some_and(|line| is_loader(&line.place) || line.inner.first().is_some_and(|(place, _)| is_loader(place)));
    let is_starting_up = if input.on_host() {
        CODE_AND_WEIGHTS.iter().map(|&band| climb.late_gain(band)).sum::<Bytes>().0 >= climb.rise.0 / 20
    } else {
        input.life.process.traced && is_most_of(climb.gain(Band::Model), climb.rise)
    };
    if by_a_loader || is_starting_up {
        return Time::seconds(1_800);
    }
    let (is_fast, loops) = (climb.rate() > LOADING_RATE, loops(input, climb));
    let is_large = climb.rise >= Bytes::mib(512);
    let seconds = match (input.on_host(), line.is_some(), loops, is_fast) {
        // Libraries load kernels and tune themselves during the first steps.
        (false, ..) if input.life.process.traced && is_most_of(climb.gain(Band::Libraries), climb.rise) => 120,
        (false, true, true, _) | (false, true, _, false) => 0,
        (_, _, true, false) if is_large => 0,
        (_, _, true, _) | (false, _, false, false) => 60,
        (true, _, false, false) => 300,
        (_, _, false, true) => 1_800,
    };
    Time::seconds(seconds)
}

/// Whether the job is in a loop that makes and frees temporaries.
fn loops(input: &RuleInput, climb: &Climb) -> bool {
    let swing = climb::swing(&climb.spans);
    if input.on_host() {
        // Reading a data set in makes small temporaries too.
        return swing >= Bytes::mib(32)
            || input.life.gpus().any(|(_, track)| climb.swing_of(&track.timeline) >= Bytes::mib(1));
    }
    if swing >= Bytes::mib(1) {
        return true;
    }
    // Temporaries too brief for any sample still leave their room in the cache. A load uses that room up.
    let cached: Vec<_> =
        climb.spans.iter().map(|span| span.high.bands.get(Band::Cached).max(span.low.get(Band::Cached))).collect();
    cached[1..].iter().all(|&room| room >= Bytes::mib(64) && !is_most_of(cached[1] - room, climb.rise))
}

fn time_left(input: &RuleInput, rate: f64, at: Time) -> Option<String> {
    let process = &input.life.process;
    let (room, limit) = match input.series.memory {
        Memory::Gpu(index) => {
            let device = input.history.devices.get(&index)?;
            let used = device.used.at(at).map_or(Bytes::ZERO, |sample| sample.bands.total()).max(input.bands().total());
            (device.device.total? - device.load.reserved.unwrap_or_default() - used, "the GPU is full")
        }
        Memory::Host => {
            let shares_the_limit = |id| {
                input.history.processes.get(id).is_some_and(|other| {
                    let other = &other.process;
                    process.host_limit.is_none()
                        || (other.host_limit, &other.container, &other.slurm_job)
                            == (process.host_limit, &process.container, &process.slurm_job)
                })
            };
            let sharers = input
                .scene
                .iter()
                .filter(|(series, _)| series.memory == Memory::Host && shares_the_limit(&series.process));
            let used: Bytes =
                sharers.map(|(_, usage)| usage.detail.pss.unwrap_or(usage.detail.sample.bands.total())).sum();
            match process.host_limit {
                Some(limit) => (limit - used, "the cgroup's limit is reached"),
                None => (process.host_total? - used, "RAM is full"),
            }
        }
    };
    input.life.alive_at(input.at).then(|| format!("; {limit} in ~{}", Time((room.0 as f64 / rate * 1e6) as u64)))
}
