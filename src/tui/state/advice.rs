//! What is said under the charts: findings, and the ways to place bytes that are unattributed.

use super::{Source, View};
use crate::{
    findings::Level,
    history::ProcessHistory,
    model::{
        bands::Band,
        record::{Memory, Series},
        units::Bytes,
    },
};

/// `PR_SET_PTRACER`, which Python has no name for.
const SET_PTRACER: u32 = 0x5961_6d61;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Alarm,
    Offer,
    Note,
}

pub struct Advice {
    pub tone: Tone,
    pub title: String,
    pub text: String,
    /// What to do, in short.
    pub remedy: String,
    /// What to do, at length, where that is more than the remedy.
    pub ways: Vec<Way>,
}

pub struct Way {
    pub text: String,
    /// To be copied whole.
    pub paste: Option<String>,
}

/// Alarms, then the offer, then notes.
pub fn of(view: &View) -> Vec<Advice> {
    let findings = view.findings().into_iter().map(|finding| Advice {
        tone: if finding.level == Level::Alarm { Tone::Alarm } else { Tone::Note },
        title: match finding.memory {
            Memory::Gpu(index) => format!("{}: {} on GPU {index}", finding.kind.name(), finding.bytes),
            Memory::Host => format!("{}: {} on the host", finding.kind.name(), finding.bytes),
        },
        text: finding.text,
        remedy: finding.remedy,
        ways: Vec::new(),
    });
    let mut advice: Vec<_> = findings.collect();
    if let Some(offer) = offer(view) {
        advice.insert(advice.partition_point(|item| item.tone == Tone::Alarm), offer);
    }
    advice
}

fn offer(view: &View) -> Option<Advice> {
    let (id, listed) = view.process()?;
    let device = view.device()?;
    let bands = view.sample(Series { process: id, memory: Memory::Gpu(device) })?.bands;
    let unplaced = bands.get(Band::Unattributed);
    if unplaced == Bytes::ZERO || listed.process.traced && unplaced.0 < bands.total().0 / 20 {
        return None;
    }
    let title = format!("unattributed: {unplaced} on GPU {device}");
    if listed.process.traced {
        let text = format!("{unplaced} is unattributed: the driver counts it, but no traced call accounts for it.");
        return Some(Advice { tone: Tone::Offer, title, text, remedy: String::new(), ways: Vec::new() });
    }
    let cause = if listed.process.unreadable { ": no right to read this process's memory" } else { "" };
    let (short, ways): (Vec<_>, Vec<_>) =
        ways(view, listed, bands.get(Band::Context) == Bytes::ZERO).into_iter().unzip();
    let (text, remedy) = (format!("{unplaced} is unattributed{cause}."), format!("To place it: {}.", short.join("; ")));
    Some(Advice { tone: Tone::Offer, title, text, remedy, ways })
}

fn ways(view: &View, listed: &ProcessHistory, no_baseline: bool) -> Vec<(&'static str, Way)> {
    let (state, process) = (view.state, &listed.process);
    let way = |text: &str| Way { text: text.into(), paste: None };
    let mut ways = Vec::new();
    if no_baseline && state.source == Source::Watch {
        ways.push((
            "p to probe",
            way("Press p. The probe measures what a context costs on this GPU, and remembers it."),
        ));
    } else if no_baseline {
        ways.push(("vramscope probe", way("Run `vramscope probe` on that machine, to measure what a context costs.")));
    }
    if process.unreadable && state.uid != 0 {
        ways.push((
            "sudo",
            way("Run `sudo $(which vramscope)`. Root may read PyTorch's counters; the job is not touched."),
        ));
    }
    if process.unreadable && state.uid == 0 {
        ways.push(("SYS_PTRACE", way("Root in a container lacks the right: start it with `--cap-add SYS_PTRACE`.")));
    }
    // The kernel honours the call only between processes of one user.
    if process.unreadable && state.source == Source::Watch && process.uid == Some(state.uid) && listed.exit.is_none() {
        let text = format!(
            "Paste this into the live notebook or interpreter. It permits this vramscope (PID {}) and its children to \
             read, write and debug that process until either exits; vramscope only reads.",
            state.pid
        );
        let paste = format!("import ctypes; ctypes.CDLL(None).prctl({SET_PTRACER:#x}, {}, 0, 0, 0)", state.pid);
        ways.push(("a line to paste (w)", Way { text, paste: Some(paste) }));
    }
    ways.push((
        "vramscope run",
        way("Start the job as `vramscope run -- COMMAND`. Every band is measured, with no root."),
    ));
    ways
}
