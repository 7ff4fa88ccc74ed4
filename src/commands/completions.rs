//! `vramscope completions`: shell completions and the man page, made from the command line's own definition.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{Command, ValueEnum, builder::PossibleValuesParser};
use clap_complete::Shell;
use clap_mangen::Man;

use super::help;

#[derive(clap::Args)]
pub struct Args {
    /// A shell, or `man` for the man page
    #[arg(value_name = "FOR")]
    target: Target,
}

#[derive(Clone, Copy, ValueEnum)]
enum Target {
    Bash,
    Zsh,
    Fish,
    Man,
}

pub fn run(args: &Args, cli: Command) -> anyhow::Result<ExitCode> {
    // The generators panic on a write that fails, so they write to memory.
    let mut text = Vec::new();
    match args.target {
        Target::Bash => script(Shell::Bash, &cli, &mut text),
        Target::Zsh => script(Shell::Zsh, &cli, &mut text),
        Target::Fish => script(Shell::Fish, &cli, &mut text),
        Target::Man => man_page(cli, &mut text)?,
    }
    io::stdout().write_all(&text)?;
    Ok(ExitCode::SUCCESS)
}

fn script(shell: Shell, cli: &Command, out: &mut Vec<u8>) {
    // The generators would offer hidden commands and flags too.
    let shown = |command: &Command| {
        let name: &'static str = command.get_name().to_owned().leak();
        let flags = command.get_arguments().filter(|flag| !flag.is_hide_set()).cloned();
        Command::new(name).about(command.get_about().cloned().unwrap_or_default()).args(flags)
    };
    let topics = PossibleValuesParser::new(help::topics().map(|(topic, _)| &*topic.leak()));
    let mut copy = shown(cli)
        .version(env!("CARGO_PKG_VERSION"))
        .disable_help_subcommand(true)
        .subcommands(help::commands(cli).map(shown))
        .mut_subcommand("help", |help| help.mut_arg("topic", |topic| topic.value_parser(topics)));
    clap_complete::generate(shell, &mut copy, cli.get_name(), out);
}

/// One page with every command in it, since only one file is installed.
fn man_page(mut cli: Command, out: &mut Vec<u8>) -> io::Result<()> {
    cli.build();
    let page = Man::new(cli.clone());
    page.render_title(out)?;
    page.render_name_section(out)?;
    page.render_synopsis_section(out)?;
    page.render_description_section(out)?;
    page.render_options_section(out)?;
    writeln!(out, ".SH COMMANDS")?;
    for command in help::commands(&cli) {
        let (page, mut body) = (Man::new(command.clone().disable_help_flag(true)), Vec::new());
        page.render_synopsis_section(&mut body)?;
        writeln!(body, ".PP")?;
        page.render_description_section(&mut body)?;
        page.render_options_section(&mut body)?;
        writeln!(out, ".SS {}", command.get_name())?;
        for line in String::from_utf8_lossy(&body).lines().filter(|line| !line.starts_with(".SH")) {
            writeln!(out, "{line}")?;
        }
    }
    let topics = help::pages().collect::<Vec<_>>().join(", ");
    writeln!(out, ".SH \"SEE ALSO\"\n\\fBvramscope help\\fR \\fITOPIC\\fR shows the manual: {topics}.")
}
