//! Lays out the little Markdown that the manual uses as plain text of a given width.

use textwrap::{Options, WordSeparator, WordSplitter, core::display_width};

pub fn render(page: &str, width: usize) -> String {
    let (mut out, mut lines) = (Vec::new(), page.lines().peekable());
    while let Some(line) = lines.next() {
        if is_fence(line) {
            out.extend(lines.by_ref().take_while(|line| !is_fence(line)).map(|line| format!("    {line}")));
        } else if line.starts_with('|') {
            let rows = std::iter::once(line).chain(std::iter::from_fn(|| lines.next_if(|it| it.starts_with('|'))));
            out.extend(table(&rows.map(cells).collect::<Vec<_>>(), width));
        } else if line.starts_with('#') {
            let title = inline(line.trim_start_matches(['#', ' ']));
            let rule = if line.starts_with("##") { "-" } else { "=" }.repeat(display_width(&title).min(width));
            out.extend([title, rule]);
        } else if line.starts_with("    ") && marker(line) == 0 {
            out.push(line.into());
        } else if line.trim().is_empty() {
            out.extend(out.last().is_some_and(|last| !last.is_empty()).then(String::new));
        } else if !line.starts_with("![") {
            let (bullet, first) = line.split_at(marker(line));
            let runs_on =
                |it: &&str| !(it.trim().is_empty() || it.starts_with(['|', '#']) || is_fence(it) || marker(it) > 0);
            let parts = std::iter::once(first).chain(std::iter::from_fn(|| lines.next_if(runs_on))).map(str::trim);
            out.push(wrap(&inline(&parts.collect::<Vec<_>>().join(" ")), width, bullet, &" ".repeat(bullet.len())));
        }
    }
    out.join("\n").trim_end().to_owned() + "\n"
}

fn is_fence(line: &str) -> bool {
    line.trim_start().starts_with("```")
}

/// The length of a list item's indent and bullet or number; 0 for any other line.
fn marker(line: &str) -> usize {
    let Some((word, rest)) = line.trim_start().split_once(' ') else { return 0 };
    let is_number = word.strip_suffix('.').is_some_and(|number| number.parse::<u8>().is_ok());
    if word == "-" || is_number { line.len() - rest.len() } else { 0 }
}

/// Never splits a word, so that flags and paths can be copied.
fn wrap(text: &str, width: usize, first: &str, rest: &str) -> String {
    let options = Options::new(width).initial_indent(first).subsequent_indent(rest).break_words(false);
    textwrap::fill(text, options.word_separator(WordSeparator::AsciiSpace).word_splitter(WordSplitter::NoHyphenation))
}

/// Drops bold marks, and turns a link to another page into the command that shows it.
fn inline(text: &str) -> String {
    let parts: Vec<_> =
        text.split('`').enumerate().map(|(n, it)| if n % 2 == 0 { it.replace("**", "") } else { it.into() }).collect();
    let (text, mut out) = (parts.join("`"), String::new());
    let mut rest = text.as_str();
    while let Some((before, after)) = rest.split_once("](")
        && let (Some((before, label)), Some((target, after))) = (before.rsplit_once('['), after.split_once(')'))
    {
        let page = target.split_once(".md").filter(|(topic, _)| !topic.contains('/'));
        let target = page.map_or_else(|| target.into(), |(topic, _)| format!("vramscope help {topic}"));
        out.extend([before, label]);
        if !target.starts_with('#') {
            out.extend([" (", &target, ")"]);
        }
        rest = after;
    }
    out + rest
}

fn cells(row: &str) -> Vec<String> {
    let row = row.trim().replace("\\|", "\0");
    let row = row.strip_prefix('|').and_then(|row| row.strip_suffix('|')).unwrap_or(&row);
    row.split('|').map(|cell| inline(cell.trim()).replace('\0', "|")).collect()
}

/// Columns, where all but the last leave it room to wrap in; otherwise a short entry for each row.
fn table(rows: &[Vec<String>], width: usize) -> Vec<String> {
    let [head, _rule, body @ ..] = rows else { return rows.iter().map(|row| row.join("  ")).collect() };
    let all = || std::iter::once(head).chain(body);
    let widest =
        |column| all().filter_map(|row| row.get(column)).map(|it: &String| display_width(it)).max().unwrap_or(0);
    let widths: Vec<usize> = (0..head.len()).map(widest).collect();
    let last = head.len() - 1;
    let start: usize = widths[..last].iter().map(|width| width + 2).sum();
    if start + widths[last].min(30) > width {
        let entry = |row: &Vec<String>| {
            let filled = head.iter().zip(row).skip(1).filter(|(_, cell)| !cell.is_empty());
            let fields = filled.map(|(name, cell)| wrap(&format!("{name}: {cell}"), width, "    ", "      "));
            std::iter::once(wrap(&row[0], width, "", "")).chain(fields).collect::<Vec<_>>()
        };
        return body.iter().flat_map(entry).collect();
    }
    let line = |row: &Vec<String>| {
        let pad = |(cell, width): (&String, &usize)| cell.clone() + &" ".repeat(width + 2 - display_width(cell));
        let lead: String = row.iter().zip(&widths[..last]).map(pad).collect();
        wrap(row.get(last).map_or("", String::as_str), width, &lead, &" ".repeat(start)).trim_end().to_owned()
    };
    let mut lines: Vec<String> = all().map(line).collect();
    lines.insert(1, "-".repeat((start + widths[last]).min(width)));
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prose_is_rewrapped_and_code_is_not() {
        let page =
            "# Title\n\n- one **two**\n  three four --lib-dir `**/x`\n\n```sh\na very long command line, kept\n```\n";
        let wanted = "Title\n=====\n\n- one two three four\n  --lib-dir `**/x`\n\n    a very long command line, kept\n";
        assert_eq!(render(page, 22), wanted);
    }

    #[test]
    fn a_link_to_a_page_becomes_its_command() {
        assert_eq!(
            render("See [the `probe`](probe.md#steps) [1].", 80),
            "See the `probe` (vramscope help probe) [1].\n"
        );
    }

    #[test]
    fn a_table_too_wide_for_columns_keeps_every_cell() {
        let page = "| Key | Does | Where |\n| --- | --- | --- |\n| `a\\|b` | one thing | here |\n";
        assert_eq!(render(page, 40), "Key    Does       Where\n-----------------------\n`a|b`  one thing  here\n");
        assert_eq!(render(page, 20), "`a|b`\n    Does: one thing\n    Where: here\n");
    }
}
