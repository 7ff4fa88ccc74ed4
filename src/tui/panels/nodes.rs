//! Many nodes on one screen: a row for each, with a gauge for each GPU, and under them the selected process.

use std::collections::BTreeMap;

use ratatui::{buffer::Buffer, style::Style};

use super::{
    first_shown, footer,
    prose::{Prose, under_heading},
    table, timelines,
};
use crate::{
    findings::{
        Finding, Level,
        cluster::{Cluster, Group, SharedLead, short_ranges},
    },
    model::{
        bands::{Band, Bands},
        record::{Device, Load, Memory},
        units::Bytes,
    },
    tui::{
        draw::{Canvas, Theme, width_of},
        feed::Data,
        keys::{Action, Landmark, Way, name_of},
        state::{
            Drawn, Source, State, View,
            nodes::{self, NodeRow, Nodes},
        },
    },
};

/// The width that one list of nodes needs, and the rows that a chart and the answer do.
const LIST_WIDTH: i32 = 78;
const CHART_ROWS: i32 = 8;
const ANSWER_ROWS: i32 = 4;

/// `state` and `data` are those of the selected node.
pub fn draw(buffer: &mut Buffer, theme: Theme, nodes: &Nodes, cluster: &Cluster, state: &mut State, data: &Data) {
    state.settle(data);
    let (view, mut drawn, rows) = (View::new(state, data), Drawn::default(), nodes::rows(cluster));
    let mut screen = Canvas::new(buffer, theme);
    let height = screen.height();
    draw_header(&mut screen.rows(0, 1), cluster, &rows, view.state.source);
    let body = &mut screen.rows(1, height - 2);
    let hint = |action, what| (name_of(action), what);
    let mut hints = vec![hint(Action::Quit, "quit"), hint(Action::Help, "help")];
    if nodes.shows_ranks {
        drawn.last_scroll = draw_ranks(body, cluster, nodes.scroll);
        hints.extend([hint(Action::Back, "nodes"), ("↑↓".into(), "scroll")]);
    } else {
        let listed = draw_list(&mut body.rows(0, body.height() - ANSWER_ROWS), nodes, cluster, &rows);
        draw_selected(&mut body.rows(listed, body.height() - listed), nodes, cluster, &view);
        hints.extend([
            ("↑↓".into(), "node"),
            ("←→".into(), "rank"),
            hint(Action::Open, "open"),
            hint(Action::Ranks, "ranks"),
        ]);
        hints.push(hint(Action::Jump(Landmark::Finding, Way::Next), "next finding"));
        let live =
            [hint(Action::Inspect, "who holds it"), hint(Action::Attach, "attach"), hint(Action::Release, "release")];
        hints.extend(live.into_iter().filter(|_| view.state.source == Source::Watch));
    }
    footer::draw_hints(&mut screen.rows((height - 1).max(1), 1), &hints);
    theme.restrict(buffer);
    state.drawn = drawn;
}

fn draw_header(canvas: &mut Canvas, cluster: &Cluster, rows: &[NodeRow], source: Source) {
    let gpus: usize = rows.iter().map(|row| gpus(cluster, row).len()).sum();
    let x = canvas.text(1, 0, "vramscope", Theme::STRONG);
    let x = canvas.text(
        x + 2,
        0,
        &format!("{} nodes, {gpus} GPUs, {} ranks", rows.len(), cluster.ranks().count()),
        Theme::PLAIN,
    );
    let (status, style, what) = match source {
        Source::Watch => ("● live", canvas.theme.accent(), "not answering"),
        _ => ("replay", Theme::STRONG, "incomplete"),
    };
    let troubled = cluster.outlines.iter().filter(|outline| outline.problem.is_some()).count();
    if troubled > 0 {
        canvas.text(x + 2, 0, &format!("{troubled} {what}"), canvas.theme.warning());
    }
    canvas.right(canvas.width() - 1, 0, status, style);
}

fn gpus<'a>(cluster: &'a Cluster, row: &NodeRow) -> BTreeMap<u32, &'a (Device, Load)> {
    row.sources.iter().flat_map(|&source| &cluster.outlines[source].gpus).map(|gpu| (gpu.0.index, gpu)).collect()
}

/// Where each column of a list starts, and how wide a gauge is.
#[derive(Clone, Copy)]
struct Columns {
    gauges: i32,
    gauge: i32,
    ranks: i32,
    size_end: i32,
}

/// Gives the rows that it took. On a wide screen, a list that is too long stands in two or more columns.
fn draw_list(canvas: &mut Canvas, nodes: &Nodes, cluster: &Cluster, rows: &[NodeRow]) -> i32 {
    let (count, room) = (rows.len() as i32, (canvas.height() - 1).max(1));
    let across = ((count + room - 1) / room).min(canvas.width() / LIST_WIDTH).max(1);
    let (width, tall) = (canvas.width() / across, (count + across - 1) / across);
    let name = cluster.outlines.iter().map(|it| width_of(&it.node)).max().unwrap_or(0).clamp(4, width / 6 + 4);
    let most_gpus = rows.iter().map(|row| gpus(cluster, row).len() as i32).max().unwrap_or(0);
    let gauge = ((width - name - 42) / most_gpus.max(1)).clamp(2, 14);
    let ranks = name + 3 + gauge * most_gpus + 1;
    let columns = Columns { gauges: name + 3, gauge, ranks, size_end: ranks + 18 };
    let selected = rows.iter().position(|row| row.sources.contains(&nodes.source)).unwrap_or(0) as i32;
    let first = first_shown(selected % tall.max(1), tall, room);
    let mut findings = BTreeMap::new();
    for shared in cluster.leads.iter().rev() {
        let members = shared.members.iter().filter_map(|&it| Some((it.0, cluster.member(it)?.rank.id)));
        findings.extend(members.map(|address| (address, &shared.lead.finding)));
    }
    for list in 0..across {
        let head = &mut canvas.part(list * width, 0, width, 1);
        head.text(1, 0, "NODE", Theme::FAINT);
        head.fit(columns.gauges, 0, gauge * most_gpus, "GPUS, % USED", Theme::FAINT);
        head.text(ranks, 0, "RANKS", Theme::FAINT);
        head.right(columns.size_end, 0, "HEAVIEST", Theme::FAINT);
    }
    if tall > room {
        canvas.right(canvas.width() - 1, 0, &format!("{} of {count}", selected + 1), Theme::FAINT);
    }
    for (place, row) in (0..).zip(rows).filter(|(place, _)| (first..first + room).contains(&(place % tall))) {
        let line = &mut canvas.part(place / tall * width, 1 + place % tall - first, width, 1);
        draw_row(line, (nodes, cluster), row, &findings, columns);
        if place == selected {
            line.put(0, 0, '►', Theme::PLAIN);
            line.highlight(0, 0, name + 2);
        }
    }
    1 + tall.min(room)
}

fn style_of(finding: &Finding, theme: Theme) -> Style {
    if finding.level == Level::Alarm { theme.alarm() } else { theme.warning() }
}

type Findings<'a> = BTreeMap<crate::findings::cluster::Address, &'a Finding>;

fn draw_row(
    line: &mut Canvas,
    (nodes, cluster): (&Nodes, &Cluster),
    row: &NodeRow,
    findings: &Findings,
    columns: Columns,
) {
    let (outline, theme) = (&cluster.outlines[row.sources[0]], line.theme);
    line.fit(1, 0, columns.gauges - 2, &outline.node, Theme::STRONG);
    let problem = row.sources.iter().find_map(|&source| cluster.outlines[source].problem.as_ref());
    // A file that was cut short still has figures. Those of a node that does not answer would look current.
    if let Some(problem) = problem.filter(|_| row.members.is_empty() || outline.origin.job.is_none()) {
        line.text(columns.gauges, 0, problem, theme.warning());
        return;
    }
    let members: Vec<_> = row.members.iter().filter_map(|&it| Some((it, &cluster.member(it)?.rank))).collect();
    for (place, (index, (device, load))) in (0..).zip(gpus(cluster, row)) {
        let on_it = || {
            members
                .iter()
                .filter_map(|(at, rank)| Some((at, rank.demand(false).filter(|it| it.memory == Memory::Gpu(index))?)))
        };
        let mut bands = Bands::default();
        // A job that has ended is shown at its peaks.
        for (_, demand) in on_it() {
            let sample = if outline.origin.job.is_some() { demand.usage.peak } else { demand.usage.detail.sample };
            for band in Band::ALL {
                bands.add(band, sample.bands.get(band));
            }
        }
        bands.add(
            Band::Unattributed,
            load.used.filter(|_| outline.origin.job.is_none()).unwrap_or_default() - bands.total(),
        );
        let worst = on_it().filter_map(|(at, _)| findings.get(at)).max_by_key(|finding| finding.level);
        let gauge = &mut line.part(columns.gauges + place * columns.gauge, 0, columns.gauge - 1, 1);
        let total = device.total.filter(|_| device.problem.is_none());
        let label = draw_gauge(gauge, bands, total, worst.map_or(Theme::PLAIN, |it| style_of(it, theme)));
        if on_it().any(|(at, _)| Some(*at) == nodes.address()) {
            gauge.highlight(0, 0, label);
        }
    }
    let numbers: Vec<_> = members.iter().filter_map(|(_, rank)| rank.number).collect();
    line.fit(columns.ranks, 0, 9, &if numbers.is_empty() { "-".into() } else { short_ranges(numbers) }, Theme::PLAIN);
    let on_host = outline.gpus.is_empty();
    let heaviest = members
        .iter()
        .filter_map(|(_, rank)| rank.demand(on_host))
        .map(|it| it.bytes().unwrap_or(it.usage.peak.bands.total()));
    line.right(columns.size_end, 0, &heaviest.max().map_or("-".into(), |it| it.to_string()), Theme::PLAIN);
    let found = members.iter().filter_map(|(at, rank)| Some((*findings.get(at)?, rank)));
    let note = found
        .rev()
        .max_by_key(|(finding, _)| finding.level)
        .map(|(finding, rank)| (format!("{}: {}", rank.name, finding.kind.label()), style_of(finding, theme)));
    if let Some((text, style)) = note.or(problem.map(|_| ("incomplete".into(), theme.warning()))) {
        line.text(columns.size_end + 2, 0, &text, style);
    }
}

/// A percentage, and a bar if there is room. Gives the width of the percentage.
fn draw_gauge(gauge: &mut Canvas, bands: Bands, total: Option<Bytes>, style: Style) -> i32 {
    let width = gauge.width().min(2);
    let Some(total) = total else { return gauge.fit(0, 0, width, "?", gauge.theme.warning()) };
    let percent = (bands.total().as_mib() / total.as_mib().max(1.0) * 100.0).round().min(99.0) as u32;
    let text = if width == 1 { (percent / 10).to_string() } else { percent.to_string() };
    gauge.right(width, 0, &text, if bands.total() == Bytes::ZERO { Theme::FAINT } else { style });
    let bar = &mut gauge.part(width, 0, gauge.width() - width, 1);
    if bar.width() >= 4 {
        bar.repeat(0, 0, bar.width(), '·', Theme::FAINT);
        bar.bar(&Band::ALL.map(|band| bands.get(band)), &bar.theme.bands(), total);
    } else {
        let (ink, width) = (bar.theme.band(Band::Cached), bar.width());
        (0..width).for_each(|x| bar.column(x, &[bands.total()], &[ink], total));
    }
    width
}

/// What needs attention in the selected process, or else in the job, under its chart if there is room.
fn draw_selected(canvas: &mut Canvas, nodes: &Nodes, cluster: &Cluster, view: &View) {
    let Some((address, member)) = nodes.address().and_then(|it| Some((it, cluster.member(it)?))) else {
        let outline = cluster.outlines.get(nodes.source);
        canvas.heading(outline.map_or("", |it| &it.node));
        return under_heading(canvas, outline.and_then(|it| it.problem.as_deref()).unwrap_or_default(), Theme::PLAIN);
    };
    let x = canvas.heading(&cluster.who(&[address]));
    canvas.text(x, 0, &format!("PID {}, {} ", member.rank.pid, table::without_folders(&member.command)), Theme::FAINT);
    let mut prose = Prose::new(canvas);
    let is_its =
        |it: &&SharedLead| it.members.iter().any(|&(source, id)| source == address.0 && member.family.contains(&id));
    for shared in cluster.leads.iter().filter(is_its).take(2) {
        add_lead(
            &mut prose,
            cluster,
            shared,
            (shared.members[0].0 != address.0 || shared.members.len() > 1, canvas.theme),
        );
    }
    if prose.height() == 0 {
        prose.add(1, &cluster.headline().join(" "), Theme::PLAIN);
    }
    let spare = canvas.height() - 1 - prose.height().min(2 * ANSWER_ROWS);
    let charted = if spare >= CHART_ROWS && view.state.selection.process() == Some(address.1) { spare } else { 0 };
    if charted > 0 {
        timelines::draw(&mut canvas.rows(1, charted), view, &mut Drawn::default());
    }
    prose.draw(&mut canvas.rows(1 + charted, canvas.height() - 1 - charted), 0);
}

fn add_lead(
    prose: &mut Prose,
    cluster: &Cluster,
    SharedLead { lead, members }: &SharedLead,
    (names, theme): (bool, Theme),
) {
    let others =
        if members.len() > 1 { format!(" The same in {}.", cluster.who(&members[1..])) } else { String::new() };
    let who = if names { format!("{}: ", cluster.who(&members[..1])) } else { String::new() };
    let style = if lead.finding.level == Level::Alarm { theme.alarm() } else { Theme::PLAIN };
    prose.item(1, '!', &format!("{who}{}{others}", lead.finding.text), style);
    lead.quotes.iter().for_each(|quote| prose.code(3, quote));
    prose.item(3, '→', &lead.finding.remedy, theme.accent());
}

/// As the report has it: the answer, the ranks with like ones in one row, and the reasons. Gives how far it can scroll.
fn draw_ranks(canvas: &mut Canvas, cluster: &Cluster, scroll: i32) -> i32 {
    let (mut prose, groups) = (Prose::new(canvas), cluster.groups());
    prose.add(1, &cluster.headline().join(" "), Theme::STRONG);
    prose.gap();
    let heading = Group::HEADINGS.map(|heading| heading.trim_start_matches('<').to_owned());
    let rows: Vec<_> = [heading].into_iter().chain(groups.iter().take(200).map(|group| group.cells(cluster))).collect();
    let widths: [usize; 7] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0).min(24));
    for (index, row) in rows.iter().enumerate() {
        let cells = row.iter().zip(widths).zip(Group::HEADINGS).map(|((cell, width), heading)| {
            if heading.starts_with('<') { format!("{cell:width$.width$}") } else { format!("{cell:>width$}") }
        });
        prose.line(
            1,
            cells.collect::<Vec<_>>().join("  ").trim_end(),
            if index == 0 { Theme::FAINT } else { Theme::PLAIN },
        );
    }
    for shared in cluster.leads.iter().take(20) {
        prose.gap();
        add_lead(&mut prose, cluster, shared, (true, canvas.theme));
    }
    prose.draw(canvas, scroll)
}
