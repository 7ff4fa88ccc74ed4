//! What is said under the charts: findings, who holds most, and the ways to place bytes that are unattributed.

use super::{Source, View};
use crate::{
    findings::{
        Finding, Holder, Kind, Level,
        unattributed::{self, Offer, Way},
    },
    model::{
        bands::Band,
        record::{Memory, ReferenceKind, Series},
        units::Bytes,
    },
};

/// How many of the largest references are listed among the findings, and from what size.
const MOST_HOLDERS: usize = 2;
const LEAST_HELD: Bytes = Bytes::mib(4);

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
    /// Where rows are short, the text is cut so that the remedy shows.
    pub remedy_first: bool,
    /// What to do, at length, where that is more than the remedy.
    pub ways: Vec<Offer>,
}

/// Alarms; what is still referenced, and who holds most; the steps; the offer on unattributed bytes; then the other notes.
pub fn of(view: &View) -> Vec<Advice> {
    let holders = largest_holders(view);
    let is_inspected = view.holders().is_some();
    let leads =
        |finding: &Finding| finding.level == Level::Alarm || (is_inspected && finding.kind == Kind::StillReferenced);
    let (leading, notes): (Vec<_>, Vec<_>) = view.findings().into_iter().partition(leads);
    let (leading, notes) = (leading.into_iter().map(of_finding), notes.into_iter().map(of_finding));
    parked(view).into_iter().chain(leading).chain(holders).chain(steps(view)).chain(offer(view)).chain(notes).collect()
}

fn parked(view: &View) -> Option<Advice> {
    let (process, listed) = view.process().filter(|(_, listed)| listed.alive_at(view.at))?;
    let bytes = view.detail(Series { process, memory: Memory::Host })?.parked;
    (bytes > Bytes::ZERO).then(|| Advice {
        tone: Tone::Offer,
        title: format!("parked: {bytes}"),
        text: format!("It is parked: {bytes} of GPU memory are on the host, and its CUDA calls wait."),
        remedy: format!("`vramscope resume {}` moves them back.", listed.process.pid),
        remedy_first: true,
        ways: Vec::new(),
    })
}

fn steps(view: &View) -> Option<Advice> {
    let (title, text) = ("steps".into(), view.steps()?);
    Some(Advice { tone: Tone::Note, title, text, remedy: String::new(), remedy_first: false, ways: Vec::new() })
}

fn of_finding(finding: Finding) -> Advice {
    Advice {
        tone: if finding.level == Level::Alarm { Tone::Alarm } else { Tone::Note },
        title: match finding.memory {
            Memory::Gpu(index) => format!("{}: {} on GPU {index}", finding.kind.name(), finding.bytes),
            Memory::Host => format!("{}: {} on the host", finding.kind.name(), finding.bytes),
        },
        text: finding.text,
        remedy_first: finding.kind == Kind::StillReferenced || finding.level == Level::Alarm,
        remedy: finding.remedy,
        ways: Vec::new(),
    }
}

/// The suspect entries are left out: `still-referenced` names those.
fn largest_holders(view: &View) -> Vec<Advice> {
    let Some((holders, device)) = view.holders().zip(view.device()) else { return Vec::new() };
    let is_listed = |holder: &&Holder| {
        let reference = holder.reference;
        reference.suspicion.is_none() && reference.kind != ReferenceKind::Uninspected && reference.bytes >= LEAST_HELD
    };
    let age = holders.age.map(|age| format!(" That was {age} ago (i).")).unwrap_or_default();
    let advice = |holder: &Holder| Advice {
        tone: Tone::Note,
        title: format!("in use: {} on GPU {device}", holder.reference.bytes),
        text: format!("{}{age}", holder.sentence()),
        remedy: match &holder.remedy {
            Some(steps) if holder.can_be_freed => format!("If it is not needed: {steps}."),
            Some(reason) => format!("{reason}."),
            None => String::new(),
        },
        remedy_first: true,
        ways: Vec::new(),
    };
    holders.entries.iter().filter(is_listed).take(MOST_HOLDERS).map(advice).collect()
}

fn offer(view: &View) -> Option<Advice> {
    let (id, listed) = view.process()?;
    let (state, memory) = (view.state, Memory::Gpu(view.device()?));
    let bands =
        Some(view.sample(Series { process: id, memory })?.bands).filter(|&bands| unattributed::is_notable(bands))?;
    let unplaced = bands.get(Band::Unattributed);
    let title = format!("unattributed: {unplaced} on {memory}");
    if listed.process.traced {
        let why = if listed.process.in_snapshot {
            "it is in use, but the snapshot has no stacks for it"
        } else {
            "the driver counts it, but no traced call accounts for it"
        };
        let text = format!("{unplaced} is unattributed: {why}.");
        return Some(Advice {
            tone: Tone::Offer,
            title,
            text,
            remedy: String::new(),
            remedy_first: false,
            ways: Vec::new(),
        });
    }
    let watcher = (state.source == Source::Watch).then_some(state.pid);
    let ways = unattributed::ways(&listed.process, memory, bands.get(Band::Context) > Bytes::ZERO, state.uid);
    let needs_it_alive = |way: &Way| matches!(way, Way::Attach | Way::SudoAttach | Way::AllowPtrace);
    let ways = ways.into_iter().filter(|way| !needs_it_alive(way) || listed.exit.is_none());
    let mut ways: Vec<_> = ways.collect();
    if watcher.is_some() && ways.contains(&Way::SudoAttach) {
        // That offer covers plain sudo too.
        ways.retain(|&way| way != Way::Sudo);
    }
    let ways: Vec<_> = ways.into_iter().filter_map(|way| way.offer(listed.process.pid, watcher)).collect();
    let cause = if listed.process.unreadable { ": no right to read this process's memory" } else { "" };
    let labels: Vec<_> = ways.iter().map(|offer| offer.label.as_str()).collect();
    let (text, remedy) =
        (format!("{unplaced} is unattributed{cause}."), format!("To place it: {}.", labels.join("; ")));
    Some(Advice { tone: Tone::Offer, title, text, remedy, remedy_first: false, ways })
}
