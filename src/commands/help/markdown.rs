//! Lays out the manual's Markdown as plain text of a given width.

use pulldown_cmark::{Event, HeadingLevel, Parser, Tag, TagEnd};
use textwrap::core::display_width;

use crate::commands::wrap;

pub fn render(page: &str, width: usize) -> String {
    let mut layout = Layout { width, ..Layout::default() };
    for event in Parser::new_ext(page, pulldown_cmark::Options::ENABLE_TABLES) {
        match event {
            Event::Start(tag) => layout.start(tag),
            Event::End(tag) => layout.end(tag),
            Event::Text(text) | Event::InlineHtml(text) | Event::Html(text) => layout.text.push_str(&text),
            Event::Code(code) => layout.text.extend(["`", &code, "`"]),
            Event::SoftBreak | Event::HardBreak => layout.text.push(' '),
            _ => {}
        }
    }
    layout.lines.join("\n").trim_end().to_owned() + "\n"
}

#[derive(Default)]
struct Layout {
    width: usize,
    lines: Vec<String>,
    /// The text of the paragraph, heading, cell or code block that is open.
    text: String,
    /// The open lists, outermost first, each with its next number if it is numbered.
    lists: Vec<Option<u64>>,
    /// The width of each open item's bullet.
    indents: Vec<usize>,
    /// The bullet of an item whose first line has not been written yet.
    bullet: Option<String>,
    /// What follows the text of the open link.
    link_target: String,
    /// Where in `text` the open image's description starts. A terminal shows no images.
    image_start: usize,
    table_rows: Vec<Vec<String>>,
}

impl Layout {
    fn start(&mut self, tag: Tag) {
        match tag {
            Tag::List(first) => {
                self.write_paragraph();
                self.lists.push(first);
            }
            Tag::Item => {
                let number =
                    self.lists.last_mut().and_then(Option::as_mut).map(|next| std::mem::replace(next, *next + 1));
                let bullet = number.map_or_else(|| "- ".into(), |number| format!("{number}. "));
                self.indents.push(bullet.len());
                self.bullet = Some(bullet);
            }
            Tag::CodeBlock(_) | Tag::Table(_) => self.write_paragraph(),
            Tag::TableHead | Tag::TableRow => self.table_rows.push(Vec::new()),
            Tag::Link { dest_url, .. } => self.link_target = link_target(&dest_url),
            Tag::Image { .. } => self.image_start = self.text.len(),
            _ => {}
        }
    }

    fn end(&mut self, tag: TagEnd) {
        match tag {
            TagEnd::Paragraph | TagEnd::HtmlBlock => self.write_paragraph(),
            TagEnd::Heading(level) => {
                let rule = if level == HeadingLevel::H1 { "=" } else { "-" };
                let rule = rule.repeat(display_width(&self.text).min(self.width));
                self.lines.extend([std::mem::take(&mut self.text), rule]);
            }
            TagEnd::CodeBlock => {
                let code = std::mem::take(&mut self.text);
                self.lines.extend(code.lines().map(|line| format!("    {line}")));
            }
            TagEnd::Table => self.lines.extend(table(&std::mem::take(&mut self.table_rows), self.width)),
            TagEnd::List(_) => {
                self.lists.pop();
                if !self.lists.is_empty() {
                    return;
                }
            }
            inner => return self.end_inside_block(inner),
        }
        // An empty line follows each block.
        self.lines.extend(self.lines.last().is_some_and(|last| !last.is_empty()).then(String::new));
    }

    fn end_inside_block(&mut self, tag: TagEnd) {
        match tag {
            TagEnd::Item => {
                self.write_paragraph();
                self.indents.pop();
            }
            TagEnd::TableCell => {
                let cell = std::mem::take(&mut self.text);
                self.table_rows.last_mut().into_iter().for_each(|row| row.push(cell.clone()));
            }
            TagEnd::Link => self.text.push_str(&self.link_target),
            TagEnd::Image => self.text.truncate(self.image_start),
            _ => {}
        }
    }

    fn write_paragraph(&mut self) {
        let text = std::mem::take(&mut self.text);
        if !text.is_empty() {
            let indent: usize = self.indents.iter().sum();
            let first = format!("{:>indent$}", self.bullet.take().unwrap_or_default());
            self.lines.push(wrap(&text, self.width, &first, &" ".repeat(indent)));
        }
    }
}

/// A link to another page becomes the command that shows it, and one within the page is dropped.
fn link_target(url: &str) -> String {
    match url.split_once(".md").filter(|(topic, _)| !topic.contains('/')) {
        Some((topic, _)) => format!(" (vramscope help {topic})"),
        None if url.starts_with('#') => String::new(),
        None => format!(" ({url})"),
    }
}

/// Columns, where all but the last leave it room to wrap in; otherwise a short entry for each row.
fn table(rows: &[Vec<String>], width: usize) -> Vec<String> {
    let [head, body @ ..] = rows else { return Vec::new() };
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
    fn lists_nest_and_count_and_an_image_is_left_out() {
        let page = "![the screen](a.png)\n\n9. one\n   - inner item\n10. two\n\nEnd.\n";
        assert_eq!(render(page, 12), "9. one\n   - inner\n     item\n10. two\n\nEnd.\n");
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
