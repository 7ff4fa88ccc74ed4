//! A diff as text, and the tables that its page has too.

use super::{Compared, Diff, Pair, Side, change_of};
use crate::{
    history::change::Shift,
    model::{
        record::{Detail, Memory},
        units::Bytes,
    },
    report::{
        layout::{Page, Table, shorten},
        words::{self, count, figure, or_absent},
    },
};

const MOST_IN_TEXT: usize = 8;
const MOST_UNDER_A_BAND: usize = 5;
const MOST_IN_A_SECTION: usize = 10;
const MOST_MODULES: usize = 10;
/// No two runs touch quite the same pages.
const HOST_NOISE: Bytes = Bytes::mib(1);

impl<'a> Diff<'a> {
    pub fn text(&'a self) -> String {
        let (mut page, verdict) = (Page::default(), self.verdict());
        self.sides().iter().for_each(|line| page.line(line));
        page.gap();
        verdict.sentences.iter().for_each(|sentence| page.paragraph(0, sentence));
        for (shift, cause) in &verdict.causes {
            page.hanging(0, 14, &format!("{:>12}  {cause}", shift.signed()));
        }
        let (processes, more) = self.tables();
        for (who, tables) in processes {
            page.heading(&who);
            for table in tables {
                page.gap();
                page.table(0, &table);
            }
        }
        page.gap();
        more.inspect(|more| page.line(more));
        format!("{}\n", page.finish().trim_end())
    }

    /// What is compared, in a line for each side.
    pub(in crate::report) fn sides(&self) -> Vec<String> {
        let line = |(word, side): (&str, &Side)| {
            let when = side.time.map_or_else(|| "each process at its peak".into(), |time| format!("at {time}"));
            format!("{word}  {} ({when})", shorten(side.name, 44))
        };
        let snapshots = self.0.iter().filter(|side| side.history.origin.snapshot.is_some()).count();
        let caveat = "The snapshot has only PyTorch's pool: it cannot see a context or libraries.";
        ["before", "after "].into_iter().zip(&self.0).map(line).chain((snapshots == 1).then(|| caveat.into())).collect()
    }

    /// Each process with a table for each of its memories, and a sentence on those that are left out.
    pub(in crate::report) fn tables(&'a self) -> (Vec<(String, Vec<Table>)>, Option<String>) {
        let pairs = self.pairs();
        let of_pair = |&pair: &Pair<'a>| {
            let who = match pair.map(|view| view.map(|view| view.process)) {
                [Some(before), Some(after)] if before.known_pid().is_some_and(|pid| pid != after.pid) => {
                    let rank = before.rank.filter(|_| before.rank != after.rank).map(|rank| format!(" (rank {rank})"));
                    format!("PID {}{} -> {}", before.pid, rank.unwrap_or_default(), words::who(after))
                }
                [Some(_), Some(after)] => words::who(after),
                [Some(before), None] => format!("{}, gone", words::who(before)),
                [None, after] => format!("{}, new", after.map(words::who).unwrap_or_default()),
            };
            let memories =
                self.compare(pair).into_iter().filter(|it| !self.has_a_snapshot() || it.memory != Memory::Host);
            (who, memories.map(|compared| self.table(&compared)).collect())
        };
        let more = match pairs.len() {
            0 => Some("No process is in either.".into()),
            1..=MOST_IN_TEXT => None,
            all => {
                Some(format!("({}; --json has them all)", count(all - MOST_IN_TEXT, "more process", "more processes")))
            }
        };
        (pairs.iter().take(MOST_IN_TEXT).map(of_pair).collect(), more)
    }

    fn table(&self, Compared { memory, held, peak, peak_in_use, .. }: &Compared) -> Table {
        let size = peak.iter().chain(held).flatten().map(|it| it.sample.bands.total().0).max().unwrap_or(0);
        let noise = match (*memory == Memory::Host, self.is_one_recording()) {
            (true, true) => HOST_NOISE,
            (true, false) => Bytes(size / 25).max(HOST_NOISE),
            (false, true) => Bytes(1),
            (false, false) => Bytes(size / 500 + 1),
        };
        let mut table = Table::new(&["<", "before", "after", "change"]);
        add_rows(&mut table, &memory.to_string(), held, Some(noise));
        if self.0.iter().all(|side| side.time.is_some()) {
            let name = if self.0.iter().all(|side| side.at_mark) { "peak since the last mark" } else { "peak" };
            table.add([]);
            add_rows(&mut table, name, peak, Some(noise).filter(|_| !self.is_one_recording()));
            // Its make-up is given unless it has just been, or both sides are one peak.
            let times = |sides: &[Option<Detail>; 2]| sides.each_ref().map(|it| it.as_ref().map(|it| it.sample.time));
            let is_news = if self.is_one_recording() {
                times(peak_in_use)[0] != times(peak_in_use)[1]
            } else {
                times(peak) != times(peak_in_use)
            };
            add_rows(
                &mut table,
                "peak in use",
                peak_in_use,
                Some(noise).filter(|_| is_news && *memory != Memory::Host),
            );
        }
        table
    }
}

/// With `noise`, the parts that changed by at least that much follow.
fn add_rows(table: &mut Table, name: &str, sides: &[Option<Detail>; 2], noise: Option<Bytes>) {
    let Some(change) = change_of(sides) else {
        let totals = sides.each_ref().map(|side| or_absent(side.as_ref().map(|it| it.sample.bands.total())));
        table.add([name.into()].into_iter().chain(totals).chain([or_absent(None)]));
        return;
    };
    let mut add_quoting = |name: String, shift: Shift, estimated: [bool; 2], source: Option<&str>| {
        let about = if estimated.contains(&true) { "~" } else { "" };
        let change = format!("{about}{}", shift.signed());
        table.add([name, figure(shift.before, estimated[0]), figure(shift.after, estimated[1]), change]).source =
            source.map(String::from);
    };
    let mut add = |name, shift, estimated| add_quoting(name, shift, estimated, None);
    add(name.into(), change.total, [false; 2]);
    let Some(noise) = noise else { return };
    let matters = |shift: Shift| shift.size() >= noise;
    for &(band, shift) in &change.bands {
        let estimated = sides.each_ref().map(|side| side.as_ref().is_some_and(|it| it.sample.estimated.contains(band)));
        let parts: Vec<_> = change.under(band).filter(|it| matters(it.shift())).take(MOST_UNDER_A_BAND).collect();
        if matters(shift) || !parts.is_empty() {
            add(format!("  {}", band.name()), shift, estimated);
        }
        for paired in parts {
            add(format!("    {}", paired.part.name()), paired.shift(), paired.estimated);
        }
    }
    let modules = change.top_modules(MOST_MODULES);
    for ((depth, branch), shift) in modules.iter().copied().filter(|_| modules.iter().any(|(_, it)| matters(*it))) {
        let lead =
            if depth == 0 && !branch.is_outside() { "in ".into() } else { " ".repeat(2 * depth + 3 * depth.min(1)) };
        add(format!("  {lead}{}", branch.label), shift, [false; 2]);
    }
    for (section, parts) in &change.sections {
        for paired in parts.iter().filter(|it| matters(it.shift())).take(MOST_IN_A_SECTION) {
            let name = format!("  {} {}", section.preposition, paired.name());
            add_quoting(name, paired.shift(), paired.estimated, paired.part.source());
        }
    }
}
