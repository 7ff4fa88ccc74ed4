//! `vramscope node`: what a launcher starts on each node. It streams this machine to a viewer, and does what that asks.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    io::{self, Write},
    process::{self, ExitCode},
    sync::{Arc, Mutex, mpsc},
    thread,
};

use anyhow::Context;
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use super::{filters::Filters, screen::actions};
use crate::{
    collector::live::{self, Live},
    model::{
        masking::Masker,
        record::{Moment, MomentKind, ProcessId, Record},
    },
    nodes::{SILENCE_LIMIT, Sender, hello},
    os::lock::lock,
    tui::Update,
};

/// The viewer's first line. Each later one is a `ScreenRequest`, or empty to say that the viewer is still there.
#[derive(Clone, Serialize, Deserialize)]
pub struct Order {
    pub filters: Filters,
    pub once: bool,
}

pub fn run() -> anyhow::Result<ExitCode> {
    writeln!(io::stdout(), "\n{}", hello())?;
    let (sender, lines) = mpsc::channel();
    thread::Builder::new()
        .spawn(move || io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line)))?;
    let first =
        lines.recv_timeout(SILENCE_LIMIT).ok().context("the launcher does not pass its input on; give it -i")?;
    let Order { filters, once } = serde_json::from_str(&first).context("this command is for a viewer to start")?;
    let out = Mutex::new((Sender::new(io::stdout())?, Masker::new(geteuid().as_raw())));
    let tell = Arc::new(move |mut update: Update| {
        let (out, masker) = &mut *lock(&out);
        if let Update::Records(records) = &mut update {
            *records = records.drain(..).map(|record| masker.masked(Cow::Owned(record)).into_owned()).collect();
        }
        if out.send(&update).is_err() {
            process::exit(0);
        }
    });
    if once {
        let mut records = Vec::new();
        live::read_once(filters.checked()?, filters.interval, |record| {
            records.push(record);
            if records.len() >= 4_096 {
                tell(Update::Records(std::mem::take(&mut records)));
            }
        });
        tell(Update::Records(records));
        return Ok(ExitCode::SUCCESS);
    }
    let traced = Arc::new(Mutex::new(BTreeMap::new()));
    let (noted, stream) = (Arc::clone(&traced), Arc::clone(&tell));
    let live = Arc::new(Live::start(filters.checked()?, filters.interval, move |records| {
        for record in &records {
            note_traced(&mut lock(&noted), record);
        }
        stream(Update::Records(records));
    })?);
    actions::hold_attaches(move || Some(lock(&traced).values().copied().collect()));
    while let Ok(line) = lines.recv_timeout(SILENCE_LIMIT) {
        if let Ok(request) = serde_json::from_str(&line) {
            actions::carry_out(request, Some(&live), tell.clone());
        }
    }
    // The stream may be stuck in a write that nobody reads, so it is not waited for.
    process::exit(0)
}

fn note_traced(pids: &mut BTreeMap<ProcessId, u32>, record: &Record) {
    match record {
        Record::Process(id, process) if process.traced => _ = pids.insert(*id, process.pid),
        Record::Process(id, _) | Record::Moment(Moment { process: Some(id), kind: MomentKind::Exit(_), .. }) => {
            pids.remove(id);
        }
        _ => {}
    }
}
