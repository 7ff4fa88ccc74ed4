//! How much a process may have of a GPU, and what multiple of its batch would fit in that.

use crate::{
    history::{DeviceHistory, History, Scene, Timeline},
    model::{
        bands::Band,
        record::{Detail, Load, Memory, Need, Process, Series},
        units::{Bytes, Time},
    },
};

/// The highest total that a process can reach on a GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limit {
    pub bytes: Bytes,
    /// It is the job's own cap on its pool, with what the job has outside that pool.
    pub is_cap: bool,
    /// What it would be if no other process used the GPU.
    pub if_alone: Bytes,
}

impl Limit {
    /// The GPU less its other users, or the job's own cap. `load` is the device's figures at the time of `scene`.
    pub fn of(history: &History, scene: &Scene, series: Series, load: Option<Load>) -> Option<Self> {
        let others = scene.iter().filter(|(other, _)| other.memory == series.memory && **other != series);
        let others: Bytes = others.map(|(_, usage)| usage.detail.sample.bands.total()).sum();
        let load = load.unwrap_or(device_of(history, series)?.load);
        Self::beside(others + load.unlisted.unwrap_or_default(), history, scene, series)
    }

    /// The same at the moment `at`, for a scene that may also have processes which had ended by then.
    pub fn at(history: &History, scene: &Scene, series: Series, at: Time) -> Option<Self> {
        let (device, own) = (device_of(history, series)?, scene.get(&series)?.detail.sample);
        // A process that has ended is shown as it was when it last held its memory.
        let at = if history.processes.get(&series.process)?.alive_at(at) { at } else { own.time };
        let held = |timeline: &Timeline| timeline.at(at).map(|sample| sample.bands.total());
        let others = history.processes.iter().filter(|&(&id, other)| id != series.process && other.alive_at(at));
        let others: Bytes = others.filter_map(|(_, other)| held(&other.tracks.get(&series.memory)?.timeline)).sum();
        let unlisted = if device.unlisted.last().is_some() { held(&device.unlisted) } else { device.load.unlisted };
        Self::beside(others + unlisted.unwrap_or_default(), history, scene, series)
    }

    fn beside(others: Bytes, history: &History, scene: &Scene, series: Series) -> Option<Self> {
        let device = device_of(history, series)?;
        let usable = device.device.total? - device.load.reserved.unwrap_or_default();
        let (left, cap) = (usable - others, scene.get(&series).and_then(|usage| Self::cap_of(&usage.detail)));
        let capped = |room: Bytes| cap.map_or(room, |cap| cap.min(room));
        Some(Self { bytes: capped(left), is_cap: cap.is_some_and(|cap| cap <= left), if_alone: capped(usable) })
    }

    /// The total at which a process meets its own cap, if it has one.
    pub fn cap_of(detail: &Detail) -> Option<Bytes> {
        let bands = detail.sample.bands;
        Some(detail.cap? + bands.get(Band::Context) + (bands.get(Band::Libraries) - detail.cublas_workspaces))
    }

    /// `the job's own cap of 9.8 GiB`
    pub fn words(self) -> String {
        match self {
            Self { is_cap: true, .. } => format!("the job's own cap of {}", self.bytes),
            _ if self.if_alone - self.bytes >= Bytes::mib(64) => format!("the {} that others leave", self.bytes),
            _ => format!("the GPU's {}", self.bytes),
        }
    }
}

fn device_of(history: &History, series: Series) -> Option<&DeviceHistory> {
    let Memory::Gpu(index) = series.memory else { return None };
    history.devices.get(&index)
}

/// An estimate of the peak in use at other sizes of batch.
pub struct Fit<'a> {
    pub limit: Limit,
    needs: &'a [Need],
    /// The largest multiple of the batch that fits on all of the job's GPUs, and the GPU that allows no more.
    pub factor: f64,
    pub tightest: Memory,
}

impl<'a> Fit<'a> {
    /// The multiples of the batch that reports list.
    pub const FACTORS: [f64; 5] = [0.25, 0.5, 1.0, 2.0, 4.0];

    /// `None` until a step has finished, and for an inference engine.
    pub fn of(history: &History, scene: &'a Scene, series: Series, at: Time) -> Option<Self> {
        let alone = |series: Series| {
            let needs = &scene.get(&series)?.detail.steps.as_ref()?.needs;
            let limit =
                Limit::at(history, scene, series, at).filter(|_| needs.iter().any(|it| it.scaling > Bytes::ZERO))?;
            let factor = needs.iter().map(|&need| largest_factor(need, limit.bytes)).fold(f64::INFINITY, f64::min);
            Some(Self { limit, needs, factor, tightest: series.memory })
        };
        // An engine makes its own batches, within the room that it took at the start.
        let own = &history.processes.get(&series.process).filter(|life| life.process.engine.is_none())?.process;
        let shares_the_batch = |other: &&Series| {
            let is_fellow_rank = |it: &Process| it.rank.is_some() && own.rank.is_some() && it.parent == own.parent;
            other.process == series.process
                || history.processes.get(&other.process).is_some_and(|life| is_fellow_rank(&life.process))
        };
        let all = scene.keys().filter(shares_the_batch).filter_map(|&other| alone(other));
        let tighter = |fit: Self, other: Self| {
            if other.factor < fit.factor { Self { limit: fit.limit, needs: fit.needs, ..other } } else { fit }
        };
        Some(all.fold(alone(series)?, tighter))
    }

    pub fn in_use(&self, factor: f64) -> Bytes {
        self.needs.iter().map(|need| need.at(factor)).max().unwrap_or_default()
    }

    /// `memory` is the GPU that this is the fit of.
    pub fn sentence(&self, memory: Memory) -> String {
        let fits = match self.factor {
            factor @ 10.0.. => format!("about {} times the batch fits", two_digits(factor)),
            factor @ 1.1.. => format!("about {} times the batch fits", (factor * 10.0).floor() / 10.0),
            1.0.. => "no larger batch fits".to_owned(),
            factor @ 0.01.. => format!("about {:.0}% of the batch fits", (factor * 100.0).floor()),
            _ => "no batch fits".to_owned(),
        };
        let room = if self.tightest == memory {
            format!("in {}", self.limit.words())
        } else {
            format!("on {}, the tightest", self.tightest)
        };
        format!("At this batch you need {}; {fits} {room} (an estimate).", self.in_use(1.0))
    }
}

fn largest_factor(need: Need, limit: Bytes) -> f64 {
    if need.fixed > limit { 0.0 } else { (limit - need.fixed).0.max(1) as f64 / need.scaling.0 as f64 }
}

/// Rounded down, since more digits would claim more than an estimate knows.
fn two_digits(number: f64) -> f64 {
    let unit = 10f64.powf(number.log10().floor() - 1.0);
    (number / unit).floor() * unit
}
