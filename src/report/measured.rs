//! One memory over a measured span, as the Python package reads it.

use serde_json::{Value, json};

use super::json::device_of;
use crate::model::{
    breakdown::{BREAKDOWNS, Part},
    measured::Measured,
    record::Detail,
    text::printable,
};

pub fn measured_json(measured: &Measured) -> Value {
    json!({
        "device": device_of(measured.memory),
        "peak": measured.peak,
        "in_use": measured.in_use,
        "own": measured.own,
        "unsure": measured.unsure,
        "at_peak": breakdowns(&measured.grown_at_peak),
        "at_end": breakdowns(&measured.grown_at_end),
        "caveat": measured.caveat,
    })
}

fn breakdowns(detail: &Detail) -> Value {
    let part = |part: &dyn Part| {
        let (name, aside) = (part.name(), part.aside());
        json!({
            "name": printable(&name),
            "aside": printable(aside),
            "bytes": part.bytes(),
            "band": part.band(),
            "place": part.opens_into(),
        })
    };
    let parts = BREAKDOWNS
        .iter()
        .filter(|breakdown| breakdown.in_peaks)
        .map(|breakdown| (breakdown.key, (breakdown.parts)(detail).into_iter().flatten().map(part).collect::<Value>()));
    parts.collect()
}
