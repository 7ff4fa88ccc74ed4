//! The processes, as a tree.

use ratatui::style::Style;

use super::{first_shown, trend};
use crate::{
    findings::Level,
    history::{Dropped, ProcessHistory, Track},
    model::{
        bands::{Band, Bands},
        chart::Unit,
        record::{HostSum, Memory, ProcessId},
        units::Bytes,
    },
    tui::{
        draw::{Canvas, Theme, rough_time, width_of},
        keys::{Action, Order},
        state::{Drawn, Row, Target, View, idle_for, is_present, main_gpu},
    },
};

/// Where each column ends. One that the width has no room for ends where it starts.
struct Columns {
    pid: i32,
    user: i32,
    gpu: i32,
    now: i32,
    peak: i32,
    host: i32,
    trend: i32,
    bands: i32,
    /// That of every size in the table.
    unit: Unit,
}

impl Columns {
    fn new(canvas: &Canvas, view: &View) -> Self {
        let (width, listed) = (canvas.width(), || view.history.processes.values().map(|listed| &listed.process));
        let pid = 2 + listed().map(|process| process.pid.max(100).ilog10() as i32 + 1).max().unwrap_or(3);
        let longest_user = listed().map(|process| process.user.len().min(99) as i32).max().unwrap_or(0);
        let has_several_users = listed().zip(listed().skip(1)).any(|(one, next)| one.user != next.user);
        let shows_user = width >= 100 || width >= 70 && has_several_users;
        let user = pid + if shows_user { 1 + longest_user.clamp(4, if width >= 110 { 12 } else { 6 }) } else { 0 };
        let has_gpus = !view.history.devices.is_empty();
        let gpu = user + if has_gpus { 4 } else { 0 };
        let (now, peak) = (gpu + 7, gpu + if width >= 50 { 14 } else { 7 });
        let host = peak + if width >= 60 && has_gpus { 7 } else { 0 };
        let trend = host + if width >= 78 { 2 + (width / 10).min(16) } else { 0 };
        let bands = trend + if width >= 110 { 2 + (width - 72) / 4 } else { 0 };
        let tracks = view.history.processes.values().flat_map(|listed| listed.tracks.values());
        let unit = Unit::of(tracks.map(Track::peak_total).max().unwrap_or_default());
        Self { pid, user, gpu, now, peak, host, trend, bands, unit }
    }

    fn size(&self, bytes: Bytes) -> String {
        match (self.unit, bytes.as_mib() / 1024.0) {
            (Unit::MiB, _) => format!("{}M", self.unit.figure(bytes)),
            (Unit::GiB, ..0.05) if bytes > Bytes::ZERO => "<0.1G".into(),
            (Unit::GiB, gib) => format!("{gib:.1}G"),
        }
    }

    fn write(&self, canvas: &mut Canvas, y: i32, texts: [&str; 6], style: Style) {
        let [pid, user, gpu, now, peak, host] = texts;
        canvas.right(self.pid, y, pid, style);
        canvas.fit(self.pid + 1, y, self.user - self.pid - 1, user, style);
        for (start, end, text) in [
            (self.user, self.gpu, gpu),
            (self.gpu, self.now, now),
            (self.now, self.peak, peak),
            (self.peak, self.host, host),
        ] {
            canvas.part(start, y, end - start, 1).right(end - start, 0, text, style);
        }
    }

    /// A click on a heading sorts by it, and the one that is sorted by stands out.
    fn draw_headings(&self, canvas: &mut Canvas, view: &View, drawn: &mut Drawn) {
        let now = match (view.history.devices.is_empty(), view.is_following()) {
            (true, _) => "HOST",
            (false, true) => "NOW",
            (false, false) => "CURSOR",
        };
        self.write(canvas, 0, ["PID", "USER", "GPU", now, "PEAK", "HOST"], Theme::FAINT);
        canvas.fit(self.host + 2, 0, self.trend - self.host - 2, "TREND", Theme::FAINT);
        canvas.fit(self.trend + 2, 0, self.bands - self.trend - 2, "BANDS", Theme::FAINT);
        canvas.text(self.bands + 1, 0, "COMMAND", Theme::FAINT);
        for (start, end, order) in [
            (1, self.pid, Order::Pid),
            (self.gpu + 1, self.now, Order::Now),
            (self.now + 1, self.peak, Order::Attention),
            (self.peak + 1, self.host, Order::Host),
            (self.host + 2, self.trend, Order::Idle),
        ] {
            drawn.buttons.push((canvas.part(start, 0, end - start, 1).area, Action::Sort(Some(order))));
            if order == view.state.selection.order && order != Order::Attention {
                canvas.highlight(start, 0, end - start);
            }
        }
    }
}

pub fn draw(canvas: &mut Canvas, view: &View, rows: &[Row], drawn: &mut Drawn) {
    let (columns, selection) = (Columns::new(canvas, view), &view.state.selection);
    columns.draw_headings(canvas, view, drawn);

    let (count, shown) = (rows.len() as i32, (canvas.height() - 1).max(0));
    let wanted = rows.iter().position(|row| Some(row.id) == selection.process()).unwrap_or(0) as i32;
    let first = first_shown(wanted, count, shown);
    let mut end = canvas.width() - 1;
    if count > shown {
        end = canvas.right(end, 0, &format!(" {}-{} of {count}", first + 1, first + shown), Theme::FAINT);
    }
    if !selection.filter.is_empty() {
        canvas.right(end, 0, &format!(" /{}", selection.filter), canvas.theme.warning());
    }
    if rows.is_empty() {
        canvas.text(2, 1, why_empty(view), Theme::FAINT);
    }
    let totals = rows.iter().filter_map(|row| held(view, &view.history.processes[&row.id])).map(|held| held.total());
    let largest = totals.max().unwrap_or_default();
    for (y, row) in (1..=shown).zip(&rows[first as usize..]) {
        let line = &mut canvas.rows(y, 1);
        draw_row(line, view, row, &columns, largest);
        drawn.targets.push((line.area, Target::Process(row.id)));
    }
}

fn why_empty(view: &View) -> &'static str {
    if !view.state.selection.filter.is_empty() {
        "No process matches the filter. Esc clears it."
    } else if view.history.devices.is_empty() && view.history.notices.is_empty() && view.data.is_live() {
        "Waiting for the first reading…"
    } else {
        "No process to show. One appears here as soon as it uses a GPU."
    }
}

/// On all its GPUs together, or on the host where there is no GPU.
fn held(view: &View, process: &ProcessHistory) -> Option<Bands> {
    let tracks =
        process.tracks.iter().filter(|&(&memory, _)| (memory == Memory::Host) == view.history.devices.is_empty());
    let samples = tracks.filter_map(|(_, track)| Some(process.restated(view.reading(&track.timeline)?)));
    let add = |sum: Bands, more: Bands| Bands::new(Band::ALL.map(|band| sum.get(band) + more.get(band)));
    samples.map(|sample| sample.bands).reduce(add).filter(|_| process.alive_at(view.at))
}

fn draw_row(line: &mut Canvas, view: &View, row: &Row, columns: &Columns, largest: Bytes) {
    let listed = &view.history.processes[&row.id];
    let (process, alive) = (&listed.process, is_present(listed, view.at));
    let style = if alive { Theme::PLAIN } else { Theme::FAINT };
    let (held, peak) = (held(view, listed), listed.gpu_peak());
    let resident = listed.tracks.get(&Memory::Host).and_then(|track| view.reading(&track.timeline)).filter(|_| alive);
    let gpus = listed.gpus().filter(|(_, track)| track.peak_total() > Bytes::ZERO).count();
    let absent = if process.unmeasured.is_empty() { "-" } else { "n/a" };
    let gpu = match main_gpu(listed).or(process.unmeasured.first().copied()) {
        Some(device) if gpus > 1 => format!("{device}+{}", gpus - 1),
        device => device.map_or("-".into(), |device| device.to_string()),
    };
    // The peaks of several GPUs need not be from one moment, so only a lower bound of their sum's peak is known.
    let peak = match gpus {
        0 => absent.into(),
        _ if process.peaks_unknown => "n/a".into(),
        1 => columns.size(peak),
        _ => format!("≥{}", columns.size(peak.max(held.unwrap_or_default().total()))),
    };
    let now = held.filter(|_| gpus > 0).map_or(absent.into(), |held| columns.size(held.total()));
    let unread = if alive && !listed.tracks.contains_key(&Memory::Host) { "n/a" } else { "-" };
    let host = resident.map_or(unread.into(), |sample| columns.size(sample.bands.total()));
    let (now, peak) = match listed.tracks.get(&Memory::Host).filter(|_| view.history.devices.is_empty()) {
        Some(track) => (host.clone(), columns.size(track.peak_total())),
        None => (now, peak),
    };
    let pid = process.known_pid().map_or("-".into(), |pid| pid.to_string());
    columns.write(line, 0, [&pid, &process.user, &gpu, &now, &peak, &host], style);

    // The trend is that of the memory which needs attention.
    let finding = view.state.selection.attention.of(row.id);
    let memory = finding.map(|it| it.memory).or(main_gpu(listed).map(Memory::Gpu)).unwrap_or(Memory::Host);
    if let Some(track) = listed.tracks.get(&memory).filter(|_| alive) {
        let is_alarm = view.state.selection.attention.has_alarm(row.id);
        trend::draw(
            &mut line.part(columns.host + 2, 0, columns.trend - columns.host - 2, 1),
            &track.timeline,
            view.at,
            is_alarm,
        );
    }
    let bar = &mut line.part(columns.trend + 2, 0, columns.bands - columns.trend - 2, 1);
    let bands = held.unwrap_or_default();
    bar.bar(&Band::ALL.map(|band| bands.get(band)), &bar.theme.bands(), largest);

    let selected = view.state.selection.process() == Some(row.id);
    draw_command(&mut line.part(columns.bands + 1, 0, line.width() - columns.bands - 2, 1), view, row, selected);
    if selected {
        line.put(0, 0, '►', Theme::PLAIN);
        line.highlight(0, 0, columns.host + 1);
    }
}

fn draw_command(cell: &mut Canvas, view: &View, row: &Row, selected: bool) {
    let listed = &view.history.processes[&row.id];
    let title = title(listed);
    let (mut x, mut end) = (0, cell.width());
    if row.depth > 0 {
        x = cell.text(2 * (row.depth - 1).min(3), 0, "└ ", Theme::FAINT);
    }
    let is_wide = end - x >= 56;
    let asides = asides(view, row, listed, is_wide);
    let aside_width = if asides.is_empty() { 0 } else { width_of(&asides) + 1 };
    // The command keeps some columns, and the tags that matter least give way to it.
    let mut tags = tags(view, row, cell.theme);
    let first = tags.first().map_or(0, |(tag, _)| width_of(tag)).min(end - x - 7);
    let mut room = (end - x - 14).max(end / 2).min(end * 3 / 5).max(first);
    let needed = width_of(title).min(30) + aside_width + tags.iter().map(|(tag, _)| width_of(tag) + 2).sum::<i32>();
    tags.pop_if(|(tag, _)| tag == "watched" && needed > end - x + 1);
    tags.retain(|(tag, _)| {
        room -= width_of(tag) + 2;
        room >= -2
    });
    for (tag, style) in tags.iter().rev() {
        end = cell.right(end, 0, tag, *style) - 2;
    }
    end += i32::from(!tags.is_empty());
    let style = match (is_present(listed, view.at), selected) {
        (false, _) => Theme::FAINT,
        (true, true) => Theme::STRONG,
        (true, false) => Theme::PLAIN,
    };
    let room = end - x - aside_width.min((end - x) / 2);
    x = cell.fit(x, 0, room, &if width_of(title) > room { without_folders(title) } else { title.into() }, style);
    cell.fit(x + 1, 0, end - x - 1, &asides, Theme::FAINT);
}

/// Without the folder of the program, which would push its arguments out of sight.
pub fn title(listed: &ProcessHistory) -> &str {
    let title = listed.process.title();
    let program = title.split(' ').next().unwrap_or_default();
    &title[program.rfind('/').filter(|&slash| slash + 1 < program.len()).map_or(0, |slash| slash + 1)..]
}

/// `python /very/long/path/train.py` becomes `python …/train.py`.
pub fn without_folders(command: &str) -> String {
    let shortened = |word: &str| match word.rsplit_once('/') {
        Some((folder, file)) if folder.len() > 1 && !file.is_empty() && !folder.contains('=') => format!("…/{file}"),
        _ => word.to_owned(),
    };
    command.split(' ').take(100).map(shortened).collect::<Vec<_>>().join(" ")
}

/// What state it is in, the most important first.
fn tags(view: &View, row: &Row, theme: Theme) -> Vec<(String, Style)> {
    let listed = &view.history.processes[&row.id];
    let exit = listed.exit.filter(|_| !listed.alive_at(view.at)).map(|(_, exit)| (exit.oom_killed, exit.status));
    let finding = view.state.selection.attention.of(row.id).filter(|it| it.level == Level::Alarm || exit.is_none());
    let finding = finding.filter(|_| !matches!(exit, Some((true, _)))).map(|it| {
        let text = format!("! {}{}", if it.memory == Memory::Host { "host " } else { "" }, it.kind.label());
        (text, if it.level == Level::Alarm { theme.alarm() } else { theme.warning() })
    });
    let idle = idle_for(listed, view.at).map(|idle| (format!("idle {}", rough_time(idle)), theme.warning()));
    let state = match exit {
        Some((true, _)) => ("OOM-killed".into(), theme.alarm()),
        Some((_, Some(status @ 1..))) => (format!("exit {status}"), theme.alarm()),
        Some(_) => ("exited".into(), Theme::FAINT),
        None if view.is_parked(listed) => ("parked".into(), theme.warning()),
        None if listed.process.traced => (listed.process.seen_how().into(), theme.accent()),
        None => ("watched".into(), Theme::FAINT),
    };
    finding.into_iter().chain(idle).chain([state]).collect()
}

fn asides(view: &View, row: &Row, listed: &ProcessHistory, is_wide: bool) -> String {
    let process = &listed.process;
    let mut asides: Vec<_> =
        process.rank.map(|rank| format!("{}{rank}", if is_wide { "rank " } else { "r" })).into_iter().collect();
    let dropped = dropped_under(view, row.folded.iter().chain([&row.id]));
    match row.folded.len() + dropped.processes {
        0 => {}
        count if !is_wide => asides.push(format!("+{count}")),
        count => {
            let sum = proportional(view, &row.folded, dropped).map(|sum| format!(", {sum} PSS")).unwrap_or_default();
            asides.push(format!("+{count} worker{}{sum}", if count == 1 { "" } else { "s" }));
        }
    }
    asides.extend(process.container.as_ref().map(|container| format!("in {container}")));
    asides.extend(process.slurm_job.as_ref().filter(|_| is_wide).map(|job| format!("job {job}")));
    asides.join(if is_wide { " · " } else { " " })
}

/// What those descendants of these processes held at this moment that the history no longer keeps one by one.
pub fn dropped_under<'a>(view: &View, ids: impl Iterator<Item = &'a ProcessId>) -> HostSum {
    Dropped::under(ids.filter_map(|id| view.history.processes.get(id))).sums().at(view.at)
}

/// Host memory of several processes, counting shared pages once, as a figure. `None` unless it is known of all.
pub fn proportional(view: &View, ids: &[ProcessId], dropped: HostSum) -> Option<String> {
    let detail = |id| Some(&view.history.processes.get(id)?.tracks.get(&Memory::Host)?.at(view.at)?.detail);
    let details: Vec<_> = ids.iter().map(detail).collect::<Option<_>>()?;
    let sum = details.iter().map(|detail| detail.pss).sum::<Option<Bytes>>()? + dropped.pss;
    Some(format!(
        "{}{sum}",
        if dropped.processes > 0 || details.iter().any(|detail| detail.pss_estimated) { "~" } else { "" }
    ))
}
