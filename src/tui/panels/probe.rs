//! The probe: our own process's rise and fall, and a waterfall of what each step cost.

use super::{
    chart::{Chart, GUTTER, Peak},
    prose::Prose,
    timelines,
};
use crate::{
    model::{
        bands::Band,
        record::Memory,
        units::{Bytes, Time},
    },
    probe::{Concerns, Step},
    tui::{
        draw::{Canvas, Theme, width_of},
        state::{Drawn, Probe, Stage, View, Window},
    },
};

pub fn draw(canvas: &mut Canvas, view: &View, probe: &Probe, drawn: &mut Drawn) {
    let name = view.history.devices.get(&probe.device).map_or("", |listed| &listed.device.name);
    let x = canvas.heading(&format!("Probe of GPU {} {name}", probe.device));

    let (mut prose, theme) = (Prose::new(canvas), canvas.theme);
    match &probe.stage {
        Stage::Checking => prose.add(1, "Checking that no job would be disturbed…", Theme::FAINT),
        Stage::Asking(concerns) => ask(&mut prose, concerns, probe.device, theme),
        Stage::Running if probe.steps.is_empty() => prose.add(1, "Making and destroying contexts…", theme.accent()),
        Stage::Running => prose.add(1, "Measuring libraries…", theme.accent()),
        Stage::Cancelling => prose.add(1, "Cancelling, and giving the memory back…", theme.warning()),
        Stage::Over(Ok(conclusion)) if canvas.height() < 36 => prose.add(1, &conclusion.join(" "), Theme::PLAIN),
        Stage::Over(Ok(conclusion)) => {
            prose.gap();
            for sentence in conclusion {
                prose.item(1, '•', sentence, Theme::PLAIN);
            }
        }
        Stage::Over(Err(error)) => prose.item(1, '!', &format!("The probe stopped: {error}"), theme.alarm()),
    }
    for step in probe.steps.iter().filter(|step| !note_fits(step, canvas.width())) {
        prose.item(1, '*', &format!("{}: {}", step.name, step.note), Theme::FAINT);
    }
    let (height, steps) = (canvas.height(), probe.steps.len() as i32);
    let table = if steps > 0 { steps + 1 } else { 0 };
    let mut y = 1;
    if !matches!(probe.stage, Stage::Checking | Stage::Asking(_)) {
        let spare = height - y - table - prose.height();
        let rows = if spare >= 4 { spare.min(height / 3 + 1) } else { 0 };
        y += draw_own(&mut canvas.rows(y, rows), view, probe);
        canvas.text(x, 0, if y > 1 { "in vramscope's own memory " } else { "" }, Theme::FAINT);
    }
    let table = table.min(height - y - 1);
    draw_waterfall(&mut canvas.rows(y, table), &probe.steps, probe.mapped_by);
    drawn.last_scroll = prose.draw(&mut canvas.rows(y + table, height - y - table), view.state.scroll);
}

fn ask(prose: &mut Prose, concerns: &Concerns, device: u32, theme: Theme) {
    prose.gap();
    prose.add(1, "The probe takes GPU memory for some seconds, and that could disturb a job:", Theme::PLAIN);
    concerns.reasons.iter().for_each(|reason| prose.item(1, '!', reason, theme.warning()));
    prose.gap();
    if let Some(twin) = concerns.idle_twin {
        prose.item(1, 'i', &format!(" probe GPU {twin}, which is idle and of the same model"), Theme::STRONG);
    }
    prose.item(1, 'y', &format!(" probe GPU {device} anyway"), Theme::STRONG);
    prose.item(1, 'n', " do not probe", Theme::STRONG);
}

/// Our own GPU and host memory, side by side. Gives the number of rows that it took.
fn draw_own(canvas: &mut Canvas, view: &View, probe: &Probe) -> i32 {
    let Some(own) = view.history.processes.values().rfind(|listed| listed.process.pid == view.state.pid) else {
        return 0;
    };
    let gpu = own.tracks.get(&Memory::Gpu(probe.device));
    // Libraries are measured in children, so the charts stop soon after our own last context.
    let last = gpu.and_then(|track| track.timeline.last()).map(|last| last.time).filter(|&last| last > probe.began);
    let end = probe.ended.unwrap_or(view.history.now).min(last.map_or(Time::MAX, |last| last + Time::millis(300)));
    let width = canvas.width() / 2;
    let start = own.start().unwrap_or_default().max(probe.began);
    let window = Window::covering(&(start..end.max(start) + Time(1)), width - GUTTER - 1);
    for (x, title, track) in [(0, "GPU", gpu), (width, "Host", own.tracks.get(&Memory::Host))] {
        let high = track.and_then(|track| track.timeline.span(window.from, window.end())).map(|span| span.high);
        let chart = Chart {
            title: title.into(),
            remark: String::new(),
            window,
            columns: track.map(|track| timelines::stack(own, track, window)).unwrap_or_default(),
            // Totals only: what rises and falls is the context, though the ledger cannot know that yet.
            inks: [canvas.theme.band(Band::Context); 6],
            peak_in_use: None,
            peak: high.map(|high| Peak { time: high.time, total: high.bands.total() }),
            limit: None,
            limit_name: "",
            failures: Vec::new(),
            labels: Vec::new(),
            has_axis: true,
        };
        chart.draw(&mut canvas.part(x, 0, width, canvas.height()), view);
    }
    canvas.height()
}

/// Where the columns of figures end.
const ENDS: [i32; 3] = [24, 33, 42];

fn bar_width(width: i32) -> i32 {
    (width - ENDS[2] - 32).clamp(0, (width - ENDS[2]).max(0) * 2 / 5)
}

fn note_start(step: &Step, width: i32) -> i32 {
    if step.gpu.or(step.host).is_some() { ENDS[2] + 2 + bar_width(width) } else { 17 }
}

/// One that does not is given under the table.
fn note_fits(step: &Step, width: i32) -> bool {
    width_of(&step.note) <= (width - note_start(step, width)).max(0)
}

fn draw_waterfall(canvas: &mut Canvas, steps: &[Step], mapped_by: Option<u32>) {
    let bar = bar_width(canvas.width());
    for (end, head) in ENDS.into_iter().zip(["GPU", "HOST", "RETURNED"]) {
        canvas.right(end, 0, head, Theme::FAINT);
    }
    canvas.text(1, 0, "STEP", Theme::FAINT);
    if let Some(pid) = mapped_by {
        canvas.text(ENDS[2] + 1, 0, &format!("libraries as PID {pid} has them"), Theme::FAINT);
    }
    let stacked: Bytes = steps.iter().filter(|step| step.stacks).filter_map(|step| step.gpu).sum();
    let full = steps.iter().filter_map(|step| step.gpu).fold(stacked, Bytes::max);
    let mut sum = Bytes::ZERO;
    for (y, step) in (1..).zip(steps) {
        let measured = step.gpu.or(step.host).is_some();
        canvas.fit(1, y, 15, &step.name, if measured { Theme::PLAIN } else { Theme::FAINT });
        let note = if note_fits(step, canvas.width()) { &step.note } else { "* see below" };
        canvas.text(note_start(step, canvas.width()), y, note, Theme::FAINT);
        if !measured {
            continue;
        }
        let host = step.host.map_or("n/a".into(), |host| host.to_string());
        for (end, figure) in ENDS.into_iter().zip([step.figure(step.gpu), host, step.figure(step.returned)]) {
            canvas.right(end, y, &figure, Theme::PLAIN);
        }
        let (before, size) = (if step.stacks { sum } else { Bytes::ZERO }, step.gpu.unwrap_or_default());
        let band = match (step.stacks, y) {
            (true, 1) => Band::Context,
            (true, _) => Band::Libraries,
            (false, _) => Band::Unattributed,
        };
        let (ink, offset) = (canvas.theme.band(band), (before.0 as f64 / full.0.max(1) as f64 * f64::from(bar)) as i32);
        canvas.part(ENDS[2] + 1 + offset.min(bar - 1), y, bar, 1).bar(&[size], &[ink], full);
        sum += if step.stacks { size } else { Bytes::ZERO };
    }
}
