//! `vramscope help`: the manual, which the binary carries, and each command's flags.

mod markdown;

use std::{
    io::{self, IsTerminal, Write},
    process::ExitCode,
};

use clap::Command;

const PAGES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/manual.rs"));
/// When piped, and the most that reads well.
const WIDTH: usize = 100;

#[derive(clap::Args)]
pub struct Args {
    /// A page or a section of the manual, or a command [default: list the pages and commands]
    topic: Option<String>,
}

pub fn pages() -> impl Iterator<Item = &'static str> {
    PAGES.iter().map(|(name, _)| *name)
}

/// Each page by its name, and then each section whose title is one word, by that word.
pub fn topics() -> impl Iterator<Item = (String, String)> {
    let sections = PAGES.iter().flat_map(|(_, page)| page.split("\n## ").skip(1)).filter_map(|section| {
        let title = section.lines().next().filter(|title| title.chars().all(char::is_alphabetic))?;
        Some((title.to_lowercase(), format!("# {section}")))
    });
    PAGES.iter().map(|&(name, page)| (name.into(), page.into())).chain(sections)
}

pub fn commands(cli: &Command) -> impl Iterator<Item = &Command> {
    cli.get_subcommands().filter(|command| !command.is_hide_set())
}

pub fn run(args: &Args, mut cli: Command) -> anyhow::Result<ExitCode> {
    cli.build();
    let mut out = io::stdout().lock();
    let Some(asked) = &args.topic else {
        write!(out, "{}\nManual (vramscope help TOPIC):\n", cli.after_help(None).render_help())?;
        for (topic, page) in PAGES {
            writeln!(out, "  {topic:14}{}", page.lines().next().unwrap_or_default().trim_start_matches(['#', ' ']))?;
        }
        return Ok(ExitCode::SUCCESS);
    };
    let name = asked.trim_end_matches(".md").to_lowercase();
    let page = topics().find(|(topic, _)| *topic == name).map(|(_, page)| {
        let columns = out.is_terminal().then(crossterm::terminal::size).and_then(Result::ok);
        markdown::render(
            &page,
            columns.filter(|size| size.0 > 0).map_or(WIDTH, |size| usize::from(size.0).clamp(40, WIDTH)),
        )
    });
    let flags = commands(&cli).find(|it| it.get_name() == name).map(|it| it.clone().render_long_help().to_string());
    let found: Vec<String> = page.into_iter().chain(flags).collect();
    anyhow::ensure!(
        !found.is_empty(),
        "there is no page or command {asked:?}; the pages are {}",
        pages().collect::<Vec<_>>().join(", ")
    );
    write!(out, "{}", found.join("\n"))?;
    Ok(ExitCode::SUCCESS)
}
