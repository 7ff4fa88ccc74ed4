//! How many steps a process has finished, and what batch would fit.

use super::{Fit, growth};
use crate::{
    history::{History, Scene},
    model::{
        record::{Series, Steps},
        units::Time,
    },
};

/// `None` under a leak, which fills the GPU at any size of batch.
pub fn fit<'a>(history: &History, scene: &'a Scene, series: Series, at: Time) -> Option<Fit<'a>> {
    Fit::of(history, scene, series).filter(|_| !growth::is_raised(history, scene, series, at))
}

/// `None` until a step has finished.
pub fn sentence(history: &History, scene: &Scene, series: Series, at: Time) -> Option<String> {
    let finished = |scene: &Scene| Some(scene.get(&series)?.detail.steps.as_ref()?.finished);
    let &Steps { finished: count, since_attach, .. } = scene.get(&series)?.detail.steps.as_ref()?;
    // The whole steps say nothing of one that came after them and did not fit.
    let mut failures = history.failures.iter().filter(|it| it.process == series.process && it.retried.is_none());
    let has_failed = failures.any(|it| it.failure.memory == series.memory && finished(&it.scene) == Some(count));
    let fit = fit(history, scene, series, at).filter(|_| !has_failed).map(|fit| format!(" {}", fit.sentence()));
    let (plural, since) = (if count == 1 { "" } else { "s" }, if since_attach { " since the attach" } else { "" });
    Some(format!("{count} step{plural} finished{since}.{}", fit.unwrap_or_default()))
}
