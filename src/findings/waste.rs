//! Memory that does no work for anyone.

use super::input::{Claim, RuleInput, at_least};
use crate::model::{
    bands::{Band, Bands},
    pools::POOLS,
    record::Memory,
    units::{Bytes, Time},
};

/// How long a context must be bare, unless it always was and the process works on another GPU.
const IDLE_FOR: Time = Time::seconds(30);
/// A stray context often comes with a tensor or two, made before the device was chosen.
const STRAY_TENSORS: Bytes = Bytes(64 << 10);

fn in_tensors(bands: Bands) -> Bytes {
    bands.get(Band::Model) + bands.get(Band::Workspace)
}

/// A baseline from a probe is a little short of a context that has run a kernel.
fn is_bare(bands: Bands) -> bool {
    let (context, overhead) = (bands.get(Band::Context), bands.get(Band::Libraries) + bands.get(Band::Unattributed));
    context > Bytes::ZERO && in_tensors(bands) <= STRAY_TENSORS && overhead.0 <= context.0 / 4
}

pub fn idle_context(input: &RuleInput) -> Option<Claim> {
    let (Memory::Gpu(index), None, true) = (input.series.memory, &input.detail().steps, is_bare(input.bands())) else {
        return None;
    };
    let (timeline, until) = (&input.history.track(input.series)?.timeline, input.until());
    let age = until - timeline.start()?;
    let lately = timeline.span(until - IDLE_FOR, until).filter(|_| age >= IDLE_FOR);
    let is_still = lately.is_some_and(|it| is_bare(it.high.bands) && in_tensors(it.high.bands) == in_tensors(it.low));
    let was_never_used = is_bare(input.usage.peak.bands) && input.usage.peak.bands.get(Band::Cached) <= Bytes::mib(2);
    let others = input.gpus().filter(|&(other, usage)| other != index && !is_bare(usage.peak.bands));
    let (rest, remedy) = match others.max_by_key(|(_, usage)| usage.peak.bands.total()) {
        Some((other, usage)) if was_never_used || is_still && !is_bare(usage.detail.sample.bands) => {
            let choice = POOLS.iter().filter(|row| input.uses(row.allocator)).find_map(|row| row.choose_device);
            let choice = choice.unwrap_or("Choose the device before any other CUDA call");
            let remedy = format!("{choice}, or hide this GPU with CUDA_VISIBLE_DEVICES.");
            (format!("while the process works on {}", input.life.name_of(Memory::Gpu(other))), remedy)
        }
        // From outside, a small job without counters looks the same.
        None if was_never_used && is_still && input.bands().get(Band::Unattributed) == Bytes::ZERO => {
            let call = input.detail().context_place.as_ref().map(|place| format!("keep it from running {place}, or "));
            let hide = "start it with CUDA_VISIBLE_DEVICES empty";
            (format!("unused for {age}"), format!("If this process needs no GPU, {}{hide}.", call.unwrap_or_default()))
        }
        _ => return None,
    };
    let bytes = input.bands().total();
    let made = input.detail().context_place.as_ref().map(|place| format!(", made at {place}")).unwrap_or_default();
    let gpu = input.life.name_of(input.series.memory);
    let text = format!("{} is a bare context on {gpu}{made}, {rest}.", input.figure(bytes, Band::Context));
    Some(input.claim(bytes, Band::Context, text, remedy).needing_attention_if(true))
}

pub fn orphan_holder(input: &RuleInput) -> Option<Claim> {
    let process = &input.life.process;
    // Workers often outlast their launcher by a moment, and that is over once they have exited too.
    if !process.orphan || !input.life.alive_at(input.at) {
        return None;
    }
    let launcher = input.history.processes.values().filter(|other| Some(other.process.pid) == process.parent);
    if launcher.filter_map(|launcher| launcher.exit).next_back().is_some_and(|(exited, _)| input.at < exited) {
        return None;
    }
    let bytes = at_least(input.bands().total(), if input.on_host() { 32 } else { 1 })?;
    let text = format!("{bytes} is held by PID {}, a worker whose parent is gone.", process.pid);
    Some(Claim::new(bytes, text, format!("If its job is over, end it: kill {}", process.pid)))
}
