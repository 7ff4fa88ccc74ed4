//! `--once`: one reading, as text or JSON.

use std::io::{self, BufWriter, Write};

use anyhow::bail;

use super::filters::{Filters, NoSuchGpu};
use crate::{collector::live, history::History, model::topic, recording::Writer, report};

pub fn run(filters: &Filters, json: bool, mut record: Option<Writer>) -> anyhow::Result<()> {
    let mut history = History::default();
    let mut recorded = Ok(());
    live::read_once(filters.checked()?, filters.interval, |snapshot| {
        if let Some(writer) = record.as_mut().filter(|_| recorded.is_ok()) {
            recorded = writer.write(&snapshot);
        }
        history.apply(snapshot);
    });
    recorded.and_then(|()| record.map_or(Ok(()), Writer::finish)).map_err(super::record::cannot_write)?;
    if let Some(mistake) = history.notices.get(topic::FILTER) {
        bail!(NoSuchGpu(mistake.clone()));
    }
    let mut out = BufWriter::new(io::stdout().lock());
    if json {
        write!(out, "{}", report::json_text(&report::json(&history, &history.scene_now())))?;
    } else {
        write!(out, "{}", report::once_text(&history))?;
    }
    Ok(out.flush()?)
}
