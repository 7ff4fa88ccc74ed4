//! Makes and destroys a context in this process, several times.

use std::{
    process,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread::sleep,
    time::Instant,
};

use anyhow::Context;
use serde::Serialize;

use super::{
    HOLD,
    driver::Driver,
    meter::{Meter, Reading, resident, rise},
    since,
};
use crate::model::units::{Bytes, Time};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Cost {
    pub gpu: Option<Bytes>,
    pub host: Option<Bytes>,
}

/// The host memory that the driver has left in this process so far. The driver is never unloaded, so without this
/// every round but the first, and every later probe from the screen, would miss what a fresh process pays.
static LEFT_ON_HOST: AtomicU64 = AtomicU64::new(0);

/// If the device's figure moves by this much more than our own, another process has changed it.
const MOST_UNLISTED: Bytes = Bytes::mib(64);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ContextCost {
    /// The median of the rounds. The host figure includes starting the driver.
    pub cost: Cost,
    /// The highest round less the lowest.
    pub spread: Cost,
    pub after_destroy: Cost,
    pub rounds: Vec<Cost>,
    /// The median time to make one.
    pub making: Time,
    /// What the device's figure gains for each process, beyond the process's own.
    pub unlisted: Bytes,
    /// The driver gave no figure for this process, so GPU costs are changes in the whole device's.
    pub estimated: bool,
}

struct Round {
    before: Reading,
    held: Reading,
    after: Reading,
    host_held: Option<Bytes>,
    making: Time,
}

pub fn start_driver() -> anyhow::Result<Driver> {
    let before = resident(process::id());
    let driver = Driver::start()?;
    LEFT_ON_HOST.fetch_add(rise(before, resident(process::id())).unwrap_or_default().0, Relaxed);
    Ok(driver)
}

pub fn measure(meter: &Meter, count: u32, cancel: &AtomicBool) -> anyhow::Result<ContextCost> {
    let device = start_driver()?.device(&meter.gpu.uuid)?;
    let mut rounds = Vec::new();
    for _ in (0..count).take_while(|_| !cancel.load(Relaxed)) {
        let left = Bytes(LEFT_ON_HOST.load(Relaxed));
        let before = meter.read(process::id());
        let began = Instant::now();
        let context =
            device.primary_context().with_context(|| format!("cannot make a context on GPU {}", meter.gpu.index))?;
        let making = since(began);
        sleep(2 * HOLD);
        let held = meter.read(process::id());
        drop(context);
        sleep(HOLD);
        let after = meter.read(process::id());
        let in_all = |now: Reading| Some(left + now.host? - before.host?);
        LEFT_ON_HOST.store(in_all(after).unwrap_or(left).0, Relaxed);
        rounds.push(Round { before, held, after, host_held: in_all(held), making });
    }
    summarise(&rounds, Bytes(LEFT_ON_HOST.load(Relaxed))).context("the probe was cancelled before it made a context")
}

fn summarise(rounds: &[Round], left_on_host: Bytes) -> Option<ContextCost> {
    let (first, last) = (rounds.first()?, rounds.last()?);
    // A context always costs memory. So if our own figure does not move, the driver gives none, or gives another
    // namespace's under our PID.
    let estimated = rise(first.before.own, first.held.own).is_none_or(|bytes| bytes == Bytes::ZERO);
    let gpu = |reading: Reading| if estimated { reading.device } else { reading.own };
    let start = |round: &Round| gpu(if estimated { round.before } else { first.before });
    let costs: Vec<Cost> = rounds
        .iter()
        .map(|round| Cost {
            gpu: rise(start(round), gpu(round.held)).filter(|&bytes| bytes > Bytes::ZERO),
            host: round.host_held,
        })
        .collect();
    let each = |sum_up: fn(Vec<Bytes>) -> Option<Bytes>| Cost {
        gpu: sum_up(costs.iter().filter_map(|cost| cost.gpu).collect()),
        host: sum_up(costs.iter().filter_map(|cost| cost.host).collect()),
    };
    let cost = each(median);
    let on_device = median(rounds.iter().filter_map(|round| rise(round.before.device, round.held.device)).collect());
    Some(ContextCost {
        cost,
        spread: each(|all| Some(*all.iter().max()? - *all.iter().min()?)),
        after_destroy: Cost {
            gpu: cost.gpu.and(rise(start(last), gpu(last.after))),
            host: cost.host.and(Some(left_on_host)),
        },
        making: median(rounds.iter().map(|round| round.making).collect())?,
        unlisted: rise(cost.gpu, on_device).filter(|&extra| extra <= MOST_UNLISTED).unwrap_or_default(),
        rounds: costs,
        estimated,
    })
}

/// Of an even count, the higher of the middle two, so that it is always a figure that was read.
fn median<T: Ord + Copy>(mut values: Vec<T>) -> Option<T> {
    values.sort_unstable();
    values.get(values.len() / 2).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round(own: Option<u64>, on_device: u64) -> Round {
        let idle = Reading { own: own.and(Some(Bytes::ZERO)), device: Some(Bytes::mib(1000)), host: None };
        let held = Reading { own: own.map(Bytes::mib), device: Some(Bytes::mib(1000 + on_device)), host: None };
        Round { before: idle, held, after: idle, host_held: None, making: Time::millis(150) }
    }

    #[test]
    fn another_jobs_allocation_does_not_move_the_cost() {
        let rounds = [round(Some(500), 509), round(Some(504), 4000), round(Some(500), 509)];
        let context = summarise(&rounds, Bytes::ZERO).unwrap();
        assert_eq!((context.cost.gpu, context.spread.gpu), (Some(Bytes::mib(500)), Some(Bytes::mib(4))));
        assert_eq!((context.unlisted, context.estimated), (Bytes::mib(9), false));
    }

    #[test]
    fn with_no_figure_of_our_own_the_devices_is_an_estimate() {
        for own in [None, Some(0)] {
            let context = summarise(&[round(own, 509)], Bytes::ZERO).unwrap();
            assert_eq!((context.cost.gpu, context.estimated), (Some(Bytes::mib(509)), true));
        }
    }

    #[test]
    fn a_context_that_shows_nowhere_has_no_figure_and_not_zero() {
        let context = summarise(&[round(None, 0)], Bytes::ZERO).unwrap();
        assert_eq!((context.cost.gpu, context.after_destroy.gpu), (None, None));
    }
}
