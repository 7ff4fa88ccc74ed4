//! Holds a job's peak against a limit.

mod shares;
mod tally;

use std::{cmp::Reverse, collections::BTreeMap, fmt, str::FromStr};

use self::tally::{Measure, PeakTally, Together};
use super::{
    layout::Page,
    view::in_job,
    words::{self, count, largest_parts, make_up, who},
};
use crate::{
    history::History,
    model::{
        record::{Memory, Record},
        units::Bytes,
    },
};

const MOST_NAMED: usize = 4;
const NAMES: [(&str, Measure); 3] = [("gpu", Measure::Gpu), ("gpu-in-use", Measure::GpuInUse), ("host", Measure::Host)];

/// `gpu=8GiB,gpu-in-use=6GiB,host=16GiB`, or any part of it. A GPU limit holds for each device.
#[derive(Clone, Debug, PartialEq)]
pub struct Budget(BTreeMap<Measure, Bytes>);

pub struct Verdict {
    pub over: bool,
    pub text: String,
}

impl FromStr for Budget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut limits = BTreeMap::new();
        for part in text.split(',') {
            let named = part
                .split_once('=')
                .and_then(|(name, size)| Some((NAMES.iter().find(|it| it.0 == name.trim())?, size)));
            let Some((&(name, measure), size)) = named else {
                return Err(format!("{part:?} is not a limit; write gpu=SIZE, gpu-in-use=SIZE or host=SIZE"));
            };
            if limits.insert(measure, size.parse()?).is_some() {
                return Err(format!("{name}= is given twice"));
            }
        }
        Ok(Self(limits))
    }
}

impl fmt::Display for Measure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(NAMES.iter().find(|(_, measure)| measure == self).map_or("", |(name, _)| name))
    }
}

impl Budget {
    /// `read` gives every record of the recording to the function that it is handed.
    pub fn check<E>(&self, read: impl FnOnce(&mut dyn FnMut(Record)) -> Result<(), E>) -> Result<Verdict, E> {
        let (mut history, mut tally) = (History::default(), PeakTally::default());
        read(&mut |record| {
            tally.apply(&history, &record);
            history.apply(record);
        })?;
        let peaks = tally.finish();
        let (mut page, mut over) = (Page::default(), false);
        for (&measure, &limit) in &self.0 {
            let mut reached = peaks.iter().filter(|((of, _), _)| *of == measure).peekable();
            if reached.peek().is_none() {
                page.hanging(0, 2, &format!("Budget {measure}={limit}: {}", why_no_figure(&history, measure)));
            }
            for (&(_, memory), peak) in reached {
                over |= peak.sum > limit;
                judge(&mut page, &history, (measure, limit), memory, peak);
            }
        }
        Ok(Verdict { over, text: page.finish() })
    }
}

fn why_no_figure(history: &History, measure: Measure) -> &'static str {
    let mut job = history.processes.values().filter(|past| in_job(history, &past.process));
    if measure == Measure::Host {
        "not checked, for the job's memory was never read."
    } else if history.devices.is_empty() {
        "not checked, for no GPU could be read."
    } else if job.any(|past| !past.process.unmeasured.is_empty()) {
        "not checked, for the driver gives no figure for the job."
    } else {
        "the job used no GPU memory."
    }
}

fn judge(page: &mut Page, history: &History, (measure, limit): (Measure, Bytes), memory: Memory, peak: &Together) {
    let what = match measure {
        Measure::Gpu => memory.to_string(),
        Measure::GpuInUse => format!("memory in use on {memory}"),
        Measure::Host => "host memory".into(),
    };
    let (word, margin) = if peak.sum > limit {
        ("Over", format!("{} too much", peak.sum - limit))
    } else {
        ("Within", format!("{} to spare", limit - peak.sum))
    };
    let is_shared = measure == Measure::Host && peak.parts.len() > 1;
    let when =
        if peak.between_samples { "by the kernel's high-water mark".into() } else { format!("at {}", peak.time) };
    let reached = words::figure(peak.sum, is_shared);
    page.hanging(0, 2, &format!("{word} budget {measure}={limit}: {what} peaked at {reached} {when}, {margin}."));
    if is_shared {
        page.hanging(2, 4, &format!("That is the PSS of {} processes: shared pages count once.", peak.parts.len()));
    }

    let mut parts = peak.parts.clone();
    parts.sort_by_key(|part| Reverse(part.bands.total()));
    for (index, part) in parts.iter().enumerate().take(MOST_NAMED) {
        let Some(past) = history.processes.get(&part.series.process) else { continue };
        let track = past.tracks.get(&memory);
        // The peak's own sample may have been amended since, by a role learnt late.
        let highest = track.map(|track| track.now().peak).filter(|it| peak.between_samples || it.time == part.time);
        let sample = highest.unwrap_or(*part);
        let held = if peak.between_samples { "was sampled at no more than" } else { "held" };
        page.hanging(2, 4, &format!("{} {held} {}: {}.", who(&past.process), sample.bands.total(), make_up(&sample)));
        let detail = track.and_then(|track| track.peak_detail.as_ref()).filter(|it| it.sample.bands == sample.bands);
        for sentence in detail.filter(|_| index == 0 && peak.sum > limit).iter().flat_map(|it| largest_parts(it, 3)) {
            page.hanging(2, 4, &sentence);
        }
    }
    if parts.len() > MOST_NAMED {
        page.line(&format!("  ({})", count(parts.len() - MOST_NAMED, "smaller process", "smaller processes")));
    }
}

#[cfg(test)]
mod tests;
