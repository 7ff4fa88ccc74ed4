//! One reading, as text.

use super::{
    layout::{Page, Table},
    text::{write_findings, write_holders, write_leads, write_notices},
    together,
    view::{ProcessView, by_importance},
    words::{self, or_absent},
};
use crate::{
    findings::{about_model, answer},
    history::{History, Usage},
    model::{breakdown::MODULES, parking::MAY_BE_LOST, record::Memory, units::Bytes},
};

const MOST_HOLDERS: usize = 12;
const MOST_MODULES: usize = 3;

pub fn once_text(history: &History) -> String {
    let mut page = Page::default();
    let driver = history.devices.values().map(|known| &known.device.driver).find(|driver| !driver.is_empty());
    let driver = driver.map(|driver| format!(", driver {driver}")).unwrap_or_default();
    page.line(&format!("vramscope on {}{driver}", history.origin.host));
    // With no device to show, the reason comes first.
    if history.devices.is_empty() {
        write_notices(&mut page, history);
    }
    devices(&mut page, history);

    let scene = history.scene_now();
    let everyone = by_importance(history, &scene);
    page.gap();
    page.table(0, &processes(&everyone));
    if everyone.is_empty() {
        page.line("No process to show.");
    }
    let leads = answer(history, &scene, everyone.iter().map(|view| view.id), history.now);
    page.gap();
    write_leads(&mut page, history, &leads, everyone.len() > 1);
    for group in together::folded(&everyone).iter().filter(|group| !group[0].usages.is_empty()) {
        let view = group[0];
        page.gap();
        page.line(format!("{} {}", words::who(view.process), together::others(group)).trim_end());
        if view.process.restore_failed {
            page.paragraph(2, &format!("Parked, and a restore has failed. {MAY_BE_LOST}."));
        } else if let Some(bytes) = view.parked() {
            let pid = view.process.pid;
            page.paragraph(2, &format!("Parked: `vramscope resume {pid}` moves its {bytes} back to the GPU."));
        }
        for (&memory, usage) in &view.usages {
            page.hanging(
                2,
                4,
                &format!("{} {}: {}", view.past.name_of(memory), total(usage), usage.detail.sample.make_up()),
            );
            let modules = words::largest_of(&MODULES, &usage.detail, MOST_MODULES);
            for sentence in [about_model(&usage.detail), modules, view.steps(history, &scene, memory)].iter().flatten()
            {
                page.hanging(4, 6, sentence);
            }
        }
        for (&memory, holders) in view.usages.keys().filter_map(|memory| Some((memory, view.holders(*memory)?))) {
            write_holders(&mut page, memory, &holders, MOST_HOLDERS);
            page.gap();
        }
        write_findings(&mut page, view.notes(history, &scene, &leads));
    }
    if !history.devices.is_empty() {
        write_notices(&mut page, history);
    }
    page.finish()
}

fn total(usage: &Usage) -> Bytes {
    usage.detail.sample.bands.total()
}

fn devices(page: &mut Page, history: &History) {
    let mut table = Table::new(&["GPU", "<name", "used", "total", "reserved", "unlisted", "busy"]);
    for known in history.devices.values() {
        let (device, load) = (&known.device, known.load);
        let sizes = [load.used, device.total, load.reserved, load.unlisted].map(or_absent);
        let busy = load.busy.map_or_else(|| or_absent(None), |busy| format!("{busy}%"));
        table.add([device.index.to_string(), device.name.clone()].into_iter().chain(sizes).chain([busy]));
    }
    page.gap();
    page.table(0, &table);
    for device in history.devices.values().map(|known| &known.device) {
        if let Some(problem) = &device.problem {
            page.hanging(0, 2, &format!("GPU {}: {problem}", device.index));
        }
    }
}

fn processes(everyone: &[ProcessView]) -> Table {
    let mut table = Table::new(&["PID", "<user", "GPU", "GPU memory", "host", "<command"]);
    for view in everyone {
        let process = view.process;
        let held = |device: u32| or_absent(view.usages.get(&Memory::Gpu(device)).map(total));
        let mut gpus: Vec<_> = view.devices().map(|device| [device.to_string(), held(device)]).collect();
        if gpus.is_empty() {
            gpus.push(["-".into(), "-".into()]);
        }
        let container = process.container.as_ref().map(|name| format!("[{name}] ")).unwrap_or_default();
        let parked = if view.parked().is_some() { "(parked) " } else { "" };
        for gpu in gpus {
            let rest =
                [or_absent(view.host().map(total)), format!("{parked}{container}{}", words::brief(process.title()))];
            table.add([process.pid.to_string(), process.user.clone()].into_iter().chain(gpu).chain(rest));
        }
    }
    table
}
