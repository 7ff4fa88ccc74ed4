//! `vramscope diff`: what changed between two recordings, snapshots or marks.

use std::{
    ffi::OsString,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    rc::Rc,
};

use anyhow::Context;

use super::{
    report::{load, write_page},
    tasks::{Tasks, find_rank, rank_in},
};
use crate::{
    history::History,
    model::record::ProcessId,
    report::{
        diff::{Diff, Side},
        diff_html, json_text,
    },
};

#[derive(clap::Args)]
#[command(
    after_help = "NAME is a mark, `peak`, `peak-in-use` or `end`; or a rank, as in `F:rank2` and `F:rank2:peak`. With no F, as in `:NAME`, it is taken from the last job."
)]
pub struct Args {
    /// Before: a recording, folder or PyTorch snapshot F, or a moment in one, F:NAME
    #[arg(value_name = "A")]
    before: OsString,
    /// After, in the same form
    #[arg(value_name = "B")]
    after: OsString,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Write one web page that needs nothing else; - for standard output
    #[arg(long, value_name = "OUT", conflicts_with = "json")]
    html: Option<PathBuf>,
    /// Replace OUT if it exists
    #[arg(long, requires = "html")]
    force: bool,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let first = Chosen::of(&args.before, None)?;
    let second = Chosen::of(&args.after, Some(&first))?;
    let names = [&args.before, &args.after].map(|name| name.to_string_lossy());
    let diff = Diff([first.side(&names[0])?, second.side(&names[1])?]);
    match &args.html {
        Some(path) => write_page(path, &diff_html(&diff), args.force)?,
        None => write!(io::stdout(), "{}", if args.json { json_text(&diff.json()) } else { diff.text() })?,
    }
    Ok(ExitCode::SUCCESS)
}

/// One argument's history, with the rank and the moment that it names.
struct Chosen {
    paths: Vec<PathBuf>,
    history: Rc<History>,
    rank: Option<ProcessId>,
    moment: Option<String>,
}

impl Chosen {
    /// Of many tasks with no rank named, it is the one that a report would explain. A pipe can be read only once, so
    /// the same file as `other` has is not read again.
    fn of(argument: &OsString, other: Option<&Self>) -> anyhow::Result<Self> {
        let mut tasks = Tasks::of(std::slice::from_ref(argument))?;
        let (history, rank) = if let Some(path) = tasks.only() {
            let known = other.filter(|other| other.paths == tasks.paths).map(|other| Rc::clone(&other.history));
            let history = known.map_or_else(|| load(path).map(Rc::new), Ok)?;
            let rank = tasks.take_rank(Some(&history)).map(|rank| rank_in(&history, rank)).transpose()?;
            (history, rank)
        } else {
            let cluster = tasks.cluster()?;
            let named = tasks.take_rank(None).map(|rank| find_rank(&cluster, rank)).transpose()?;
            let (source, id) = named.or(cluster.focus()).context("no process was recorded")?;
            (Rc::new(tasks.load(&cluster, source)?), Some(id))
        };
        Ok(Self { paths: tasks.paths, history, rank, moment: tasks.moment })
    }

    fn side<'a>(&'a self, name: &'a str) -> anyhow::Result<Side<'a>> {
        let side = Side::new(name, &self.history, self.moment.as_deref());
        Ok(side.with_context(|| format!("cannot compare {name}"))?.only(self.rank))
    }
}
