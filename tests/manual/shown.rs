//! What the binary shows of itself.

use std::fs;

use crate::{
    commands, pages,
    support::{Sandbox, succeeded},
};

#[test]
fn help_lists_and_shows_every_page_and_command() {
    let sandbox = Sandbox::new();
    let index = sandbox.stdout(&["help"]);
    for (topic, page) in pages() {
        let title = page.lines().next().unwrap().strip_prefix("# ").unwrap();
        assert!(index.lines().any(|line| line.trim_start().starts_with(&topic) && line.ends_with(title)), "{topic}");
        let shown = sandbox.stdout(&["help", &topic]);
        assert!(shown.starts_with(title) && !shown.contains("```") && !shown.contains("| ---"), "{shown}");
    }
    for command in commands().keys().filter(|command| !command.is_empty()) {
        assert!(sandbox.stdout(&["help", command]).contains(&format!("Usage: vramscope {command}")), "{command}");
    }
}

#[test]
fn a_section_is_a_topic_too() {
    for title in ["References", "Release", "Parking", "Probe", "TensorRT", "Snapshots"] {
        let shown = Sandbox::new().stdout(&["help", &title.to_lowercase()]);
        assert!(shown.starts_with(&format!("{title}\n=")) && shown.len() > 500, "{shown}");
    }
}

#[test]
fn the_docs_are_short() {
    let documents = crate::documents();
    let words: usize = documents.values().map(|document| document.split_whitespace().count()).sum();
    assert!(documents.len() <= 17 && words <= 18_000, "{} pages, {words} words", documents.len());
}

#[test]
fn an_unknown_topic_gets_the_list_of_pages() {
    let (status, said) = Sandbox::new().failure(&["help", "collect"]);
    assert!(status == 1 && pages().keys().all(|topic| said.contains(topic)), "{said}");
}

#[test]
fn completions_and_the_man_page_have_every_flag_and_nothing_hidden() {
    let (sandbox, commands) = (Sandbox::new(), commands());
    for target in ["bash", "zsh", "fish", "man"] {
        let text = sandbox.stdout(&["completions", target]).replace("\\-", "-").replace("-l ", "--");
        let long_flags = commands.values().flatten().filter_map(|spellings| spellings.last());
        for word in commands.keys().chain(long_flags) {
            assert!(text.contains(word), "{target} lacks {word}");
        }
        assert!(
            !text.contains("--child") && !text.split(|c: char| !c.is_alphabetic()).any(|it| it == "collect"),
            "{target}"
        );
    }
}

#[test]
fn bash_completes_flags_and_topics() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("completions"), sandbox.stdout(&["completions", "bash"])).unwrap();
    let complete = |command: &str, start: &str| {
        let script = format!(
            ". ./completions; COMP_WORDS=(vramscope {command} {start}) COMP_CWORD=2
             _vramscope vramscope {start} {command}; echo ${{COMPREPLY[*]}}"
        );
        succeeded(&sandbox.command("bash").args(["-c", &script]).output().unwrap())
    };
    assert_eq!(complete("probe", "--con"), "--context-only\n");
    assert_eq!(complete("help", "tens"), "tensorrt\n");
}

#[test]
fn a_closed_pipe_is_no_failure() {
    let sandbox = Sandbox::new();
    for args in [&["help"][..], &["help", "probe"], &["completions", "zsh"], &["completions", "man"], &["doctor"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = sandbox.vramscope(args).stdout(writer).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stderr), "", "{args:?}");
    }
}
