//! What is said under the charts: findings, who holds most, and the ways to place bytes that are unattributed.

use std::cmp::Reverse;

use super::{Source, View, brief_title, idle_for, is_present};
use crate::{
    findings::{
        self, Finding, Kind, Lead, Level,
        unattributed::{self, Offer, Way},
    },
    model::{
        bands::Band,
        parking::MAY_BE_LOST,
        record::{Memory, Series},
        units::Bytes,
    },
    tui::{draw::rough_time, keys::Action},
};

/// How many of the largest references are listed among the findings, and from what size on a GPU and on the host.
const MOST_HOLDERS: usize = 2;
const LEAST_HELD: [Bytes; 2] = [Bytes::mib(4), Bytes::mib(128)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Alarm,
    /// A note that needs attention.
    Advice,
    Offer,
    Note,
}

pub struct Advice {
    pub tone: Tone,
    pub title: String,
    /// What leads in place of its first sentence, if that is too long. With none, the sentence loses its last clauses.
    pub headline: String,
    /// The key that does what it advises.
    pub key: Option<(Action, &'static str)>,
    pub text: String,
    /// What to do, in short.
    pub remedy: String,
    /// What to do, at length, where that is more than the remedy.
    pub ways: Vec<Offer>,
    /// The lines that it names, with their text.
    pub quotes: Vec<String>,
}

/// The key for each command that advice may name.
const KEYS: [(&str, Action, &str); 6] = [
    ("`vramscope release", Action::Release, "release"),
    ("`vramscope inspect", Action::Inspect, "inspect"),
    ("`vramscope resume", Action::Park, "resume"),
    ("`vramscope park", Action::Park, "park"),
    ("a to attach", Action::Attach, "attach"),
    ("p to probe", Action::Probe, "probe"),
];

/// What stands under the charts: the answer for the selected process's job. A healthy job gets its make-up, its headroom
/// and its largest holder, and no advice.
pub fn in_brief(view: &View) -> Vec<Advice> {
    let Some((_, listed)) = view.process() else { return of_device(view) };
    let mut advice = leads(view);
    advice.extend(offer(view).filter(|offer| offer.tone == Tone::Offer));
    if advice.is_empty() {
        let is_unsplit = view.device().is_some_and(|device| listed.has_unsplit_overhead(Memory::Gpu(device)));
        let key = (is_unsplit && view.state.source == Source::Watch).then_some((Action::Probe, "split the overhead"));
        advice.push(Advice { key, ..Advice::note(String::new(), all_is_well(view), String::new()) });
        advice
            .extend(make_up(view).into_iter().chain(steps(view)).chain(largest_holders(view)).chain(long_lived(view)));
    }
    let can_act = matches!(view.state.source, Source::Watch | Source::Run) && listed.exit.is_none();
    let is_own = view.answer().first().is_none_or(|lead| Some(lead.process) == view.state.selection.process());
    let first = &mut advice[0];
    let named = KEYS.iter().find(|(words, ..)| first.remedy.contains(words)).filter(|_| can_act && is_own);
    first.key = first.key.or(named.map(|&(_, action, what)| (action, what)));
    advice
}

/// The page of its own: all that is known of the selected process, after what needs attention in any of its job's.
pub fn in_full(view: &View) -> Vec<Advice> {
    let mut advice = leads(view);
    let led: Vec<_> = advice.iter().map(|item| item.title.clone()).collect();
    advice.extend(offer(view).into_iter().chain(steps(view)).chain(largest_holders(view)).chain(long_lived(view)));
    // The largest holders are listed already.
    let notes = view.findings().into_iter().filter(|finding| finding.kind != Kind::HostHolder).map(of_finding);
    advice.extend(notes.filter(|item| !led.contains(&item.title)));
    advice
}

/// A leak takes up to a few minutes to show.
fn all_is_well(view: &View) -> String {
    format!("Nothing needs attention{}.", if view.data.is_live() { " so far" } else { "" })
}

fn leads(view: &View) -> Vec<Advice> {
    let of_lead = |Lead { process, finding, quotes }: &Lead| {
        let is_other = Some(*process) != view.state.selection.process();
        let other = is_other.then(|| format!("PID {}: ", view.history.processes[process].process.pid));
        let host = if finding.memory == Memory::Host { "Host: " } else { "" };
        let (other, item) = (other.unwrap_or_default(), of_finding(finding.clone()));
        let (text, headline) = (format!("{other}{host}{}", item.text), item.headline.clone());
        let headline = if headline.is_empty() { headline } else { other + &headline };
        Advice { text, headline, quotes: quotes.clone(), ..item }
    };
    parked(view).into_iter().chain(view.answer().iter().map(of_lead)).collect()
}

/// For a GPU: its processes that need attention, and then those that are idle.
fn of_device(view: &View) -> Vec<Advice> {
    let Some(memory) = view.device().map(Memory::Gpu) else { return Vec::new() };
    let (mut troubled, mut others) = (Vec::new(), Vec::new());
    for id in view.rows().into_iter().map(|row| row.id) {
        let listed = &view.history.processes[&id];
        let held = listed.tracks.get(&memory).and_then(|track| view.reading(&track.timeline));
        let Some(held) = held.filter(|_| is_present(listed, view.at)).map(|it| it.bands.total()) else { continue };
        let name = format!("{} {}", listed.process.pid, brief_title(listed));
        if let Some(finding) = view.state.selection.attention.of(id) {
            let text =
                format!("{name}: {}{}", if finding.memory == Memory::Host { "host: " } else { "" }, finding.text);
            troubled.push(Advice { text, ..of_finding(finding.clone()) });
        } else {
            let idle = idle_for(listed, view.at);
            let words = idle.map(|idle| format!(", and has been idle for {}", rough_time(idle))).unwrap_or_default();
            let note = Advice::note(String::new(), format!("{name} holds {held}{words}."), String::new());
            others.push((Reverse((idle.is_some(), held)), note));
        }
    }
    others.sort_by_key(|(order, _)| *order);
    let text = match troubled.len() {
        0 => all_is_well(view),
        1 => "1 process needs attention.".into(),
        count => format!("{count} processes need attention."),
    };
    let tone = troubled.first().map_or(Tone::Note, |first| first.tone);
    let first =
        Advice { tone, key: Some((Action::Move(1), "select")), ..Advice::note(String::new(), text, String::new()) };
    [first].into_iter().chain(troubled).chain(others.into_iter().map(|(_, note)| note)).collect()
}

fn make_up(view: &View) -> Option<Advice> {
    let series = view.memory_in_focus()?;
    let listed = view.process()?.1;
    let sample = listed.restated(view.sample(series)?);
    let parts = sample.make_up();
    let parts = if listed.has_unsplit_overhead(series.memory) { parts.replace("context", "overhead") } else { parts };
    let text = format!("{} on {}: {parts}.", sample.bands.total(), series.memory.in_a_sentence());
    Some(Advice::note(String::new(), text, String::new()))
}

fn steps(view: &View) -> Option<Advice> {
    Some(Advice::note("headroom".into(), view.steps()?, String::new()))
}

impl Advice {
    pub fn note(title: String, text: String, remedy: String) -> Self {
        Self {
            tone: Tone::Note,
            headline: title.clone(),
            key: None,
            title,
            text,
            remedy,
            ways: Vec::new(),
            quotes: Vec::new(),
        }
    }
}

fn long_lived(view: &View) -> Option<Advice> {
    let text = findings::about_model(view.detail(*view.memories().first()?)?)?;
    let remedy = view.attachable().map(|_| "Attach (a) to tell them apart.".into());
    Some(Advice::note("model, as seen from outside".into(), text, remedy.unwrap_or_default()))
}

fn parked(view: &View) -> Option<Advice> {
    let (process, listed) = view.process().filter(|(_, listed)| listed.alive_at(view.at))?;
    let bytes = view.detail(Series { process, memory: Memory::Host })?.parked;
    let text = format!("It is parked: {bytes} of GPU memory are on the host, and its CUDA calls wait.");
    let remedy = if listed.process.restore_failed {
        format!("A restore has failed. {MAY_BE_LOST}.")
    } else {
        format!("`vramscope resume {}` moves them back.", listed.process.pid)
    };
    (bytes > Bytes::ZERO)
        .then(|| Advice { tone: Tone::Offer, ..Advice::note(format!("parked: {bytes}"), text, remedy) })
}

fn of_finding(finding: Finding) -> Advice {
    let title = format!("{}: {} on {}", finding.kind.name(), finding.figure(), finding.memory.in_a_sentence());
    let tone = if finding.level == Level::Alarm {
        Tone::Alarm
    } else if finding.needs_attention {
        Tone::Advice
    } else {
        Tone::Note
    };
    let headline = match finding.kind {
        Kind::FailedAllocation => format!("Out of memory on {}", finding.memory.in_a_sentence()),
        Kind::Growth => String::new(),
        _ => title.clone(),
    };
    Advice { tone, headline, ..Advice::note(title, finding.text, finding.remedy) }
}

/// The largest holders in either memory that have a name or a library. Suspects are left out: `still-referenced` has those.
fn largest_holders(view: &View) -> Vec<Advice> {
    let mut largest = Vec::new();
    for (series, holders) in view.memories().into_iter().filter_map(|series| Some((series, view.holders(series)?))) {
        let age = holders.age.map(|age| format!(" That was {age} ago (i).")).unwrap_or_default();
        let (on_host, on) = (series.memory == Memory::Host, series.memory.in_a_sentence());
        for holder in holders.merged().into_iter().filter(|it| !it.is_suspect && !it.reference.paths().is_empty()) {
            let (bytes, text) = (holder.reference.bytes, format!("On {on}, {}{age}", holder.sentence()));
            let remedy = if holder.is_in_use { String::new() } else { holder.advice() };
            let quotes = Vec::from_iter(holder.reference.quote());
            if bytes >= LEAST_HELD[usize::from(on_host)] {
                largest
                    .push((bytes, Advice { quotes, ..Advice::note(format!("in use: {bytes} on {on}"), text, remedy) }));
            }
        }
    }
    largest.sort_by_key(|(bytes, _)| Reverse(*bytes));
    largest.into_iter().take(MOST_HOLDERS).map(|(_, advice)| advice).collect()
}

fn offer(view: &View) -> Option<Advice> {
    let (id, listed) = view.process()?;
    let (state, memory) = (view.state, Memory::Gpu(view.device()?));
    let sample = view.sample(Series { process: id, memory })?;
    let sample = if listed.has_unsplit_overhead(memory) { sample } else { listed.restated(sample) };
    let bands = Some(sample.bands).filter(|&bands| unattributed::is_notable(bands))?;
    let unplaced = bands.get(Band::Unattributed);
    let title = format!("unattributed: {unplaced} on {memory}");
    if listed.process.traced {
        let why = if listed.process.in_snapshot {
            "it is in use, but the snapshot has no stacks for it"
        } else {
            "the driver counts it, but no traced call accounts for it"
        };
        let text = format!("{unplaced} is unattributed: {why}.");
        return Some(Advice { tone: Tone::Offer, ..Advice::note(title, text, String::new()) });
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
    let remedy = format!("To place it: {}.", labels.join("; "));
    if listed.has_unsplit_overhead(memory) {
        let text = format!("~{unplaced} outside its pool is taken for context and libraries.");
        return Some(Advice { ways, ..Advice::note(format!("context and libraries: ~{unplaced}"), text, remedy) });
    }
    let text = format!("{unplaced} is unattributed{cause}.");
    Some(Advice { tone: Tone::Offer, ways, ..Advice::note(title, text, remedy) })
}
