//! How much further a process's memory can grow.

use crate::{
    findings::{Limit, input::RuleInput},
    model::{
        bands::Band,
        record::{Memory, Series},
        units::{Bytes, Time},
    },
};

pub struct RoomLeft {
    pub bytes: Bytes,
    /// What is so once it is used up: "the GPU is full".
    pub when_gone: &'static str,
}

/// `is_cached` says that what grows is a pool's free part, which is then no room.
pub fn headroom(input: &RuleInput, at: Time, is_cached: bool) -> Option<RoomLeft> {
    let process = &input.life.process;
    let (bytes, when_gone) = match input.series.memory {
        Memory::Gpu(index) => {
            let device = input.history.devices.get(&index)?;
            let own = input.history.track(input.series)?.timeline.at(at).map_or(input.bands(), |sample| sample.bands);
            let used = device.used.at(at).map_or(Bytes::ZERO, |sample| sample.bands.total()).max(own.total());
            // The pool's free bytes are used up before the driver is asked for more.
            let cached = if is_cached { Bytes::ZERO } else { own.get(Band::Cached) };
            if input.detail().pools.iter().any(|pool| pool.preallocated) {
                return Some(RoomLeft { bytes: cached, when_gone: "the pool is full" });
            }
            let free = device.device.total? - device.load.reserved.unwrap_or_default() - used;
            match Limit::cap_of(input.detail()).map(|cap| cap - own.total()) {
                Some(left) if left < free => (left + cached, "the job's own cap is reached"),
                _ => (free + cached, "the GPU is full"),
            }
        }
        Memory::Host => {
            let Some(limit) = process.host_limit else {
                let load = input.history.host_load_at(at)?;
                return Some(RoomLeft { bytes: load.total - load.used, when_gone: "RAM is full" });
            };
            let cgroup = |id| {
                input
                    .history
                    .processes
                    .get(&id)
                    .map(|it| &it.process)
                    .map(|it| (it.host_limit, &it.container, &it.slurm_job))
            };
            let shares_it =
                |it: &Series| it.memory == Memory::Host && cgroup(it.process) == cgroup(input.series.process);
            let sharers = input.scene.iter().filter(|(series, _)| shares_it(series)).map(|(_, usage)| &usage.detail);
            let used: Bytes = sharers.map(|it| it.pss.unwrap_or(it.sample.bands.total())).sum();
            (limit - used, "the cgroup's limit is reached")
        }
    };
    Some(RoomLeft { bytes, when_gone })
}
