//! `vramscope doctor`: what works on this machine, what is lost where it does not, and how to fix it.

mod driver;
mod machine;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use serde::Serialize;

use crate::{model::text::printable, report::json_text};

const WIDTH: usize = 80;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    /// There was nothing to check it on.
    Skip,
    /// Something is missing from the picture.
    Warn,
    /// A whole command does not work.
    Fail,
}

#[derive(Debug, Serialize)]
struct Check {
    name: &'static str,
    level: Level,
    found: String,
    lost: Option<String>,
    fix: Option<String>,
}

impl Check {
    fn ok(name: &'static str, found: impl Into<String>) -> Self {
        Self { name, level: Level::Ok, found: found.into(), lost: None, fix: None }
    }

    fn skip(name: &'static str, why: &str) -> Self {
        Self { level: Level::Skip, ..Self::ok(name, why) }
    }

    fn warn(name: &'static str, found: impl Into<String>, lost: &str, fix: &str) -> Self {
        Self { name, level: Level::Warn, found: found.into(), lost: Some(lost.into()), fix: Some(fix.into()) }
    }

    fn fail(name: &'static str, found: impl Into<String>, lost: &str, fix: &str) -> Self {
        Self { level: Level::Fail, ..Self::warn(name, found, lost, fix) }
    }

    fn text(&self) -> String {
        let level = match self.level {
            Level::Ok => "ok",
            Level::Skip => "--",
            Level::Warn => "warn",
            Level::Fail => "FAIL",
        };
        let indent = " ".repeat(21);
        let wrap = |start: &str, text: &str| super::wrap(&printable(text), WIDTH, start, &indent) + "\n";
        let advice = [("lost: ", &self.lost), ("fix: ", &self.fix)].into_iter();
        let advice = advice.filter_map(|(label, text)| Some(wrap(&format!("{label:>21}"), text.as_ref()?)));
        wrap(&format!("{level:6}{:15}", self.name), &self.found) + &advice.collect::<String>()
    }
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let (mut checks, gpu_processes) = driver::checks();
    checks.extend(machine::checks(&gpu_processes));
    let mut out = io::stdout().lock();
    if args.json {
        write!(out, "{}", json_text(&serde_json::json!({ "schema": 1, "checks": checks })))?;
    } else {
        write!(out, "{}", checks.iter().map(Check::text).collect::<String>())?;
    }
    Ok(if checks.iter().any(|check| check.level == Level::Fail) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
