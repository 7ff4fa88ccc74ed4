//! The one table of keys. Dispatch, the help page and the footer all read it.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// By this many rows.
    Move(i32),
    Switch,
    Filter,
    Unfold,
    NextGpu,
    /// By this many columns.
    Scrub(i32),
    ZoomIn,
    ZoomOut,
    ZoomAll,
    ToStart,
    ToNow,
    Pause,
    Slower,
    Faster,
    Jump(Landmark, Way),
    Open,
    Modules,
    Steps,
    Inside,
    Why,
    Inspect,
    Attach,
    Detach,
    Park,
    /// The page with this place among the tabs.
    Tab(usize),
    /// By this, or else by the next order.
    Sort(Option<Order>),
    Release,
    Ranks,
    Output,
    Mark,
    Compare,
    Probe,
    Help,
    Back,
    Quit,
    Interrupt,
    Suspend,
    Repaint,
}

impl Action {
    pub fn needs_a_process(self) -> bool {
        use Action::{Attach, Compare, Detach, Inside, Inspect, Modules, Open, Park, Ranks, Release, Steps, Why};
        matches!(
            self,
            Attach | Compare | Detach | Inside | Inspect | Modules | Open | Park | Ranks | Release | Steps | Why
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Landmark {
    Peak,
    Mark,
    Finding,
    UnusualStep,
}

/// How the table of processes is sorted. Live ones always come first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    /// Alarms, and then ranks in order, or the highest peak.
    #[default]
    Attention,
    Now,
    Host,
    Idle,
    Pid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Next,
    Previous,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Key {
    Char(char),
    Ctrl(char),
    Plain(KeyCode),
    Shift(KeyCode),
}

pub struct Binding {
    keys: &'static [(Key, Action)],
    pub help: &'static str,
}

const fn bind(keys: &'static [(Key, Action)], help: &'static str) -> Binding {
    Binding { keys, help }
}

pub const GROUPS: [(&str, &[Binding]); 5] = {
    use Action::{
        Attach, Back, Compare, Detach, Faster, Filter, Help, Inside, Inspect, Interrupt, Jump, Mark, Modules, Move,
        NextGpu, Open, Output, Park, Pause, Probe, Quit, Ranks, Release, Repaint, Scrub, Slower, Sort, Steps, Suspend,
        Switch, ToNow, ToStart, Unfold, Why, ZoomAll, ZoomIn, ZoomOut,
    };
    use Key::{Char, Ctrl, Plain, Shift};
    use KeyCode::{Down, End, Enter, Esc, Home, Left, PageDown, PageUp, Right, Tab, Up};
    use Way::{Next, Previous};

    const SELECT: &[Binding] = &[
        bind(
            &[(Plain(Up), Move(-1)), (Plain(Down), Move(1)), (Char('k'), Move(-1)), (Char('j'), Move(1))],
            "select, or scroll",
        ),
        bind(&[(Plain(PageUp), Move(-10)), (Plain(PageDown), Move(10))], "the same, by ten"),
        bind(&[(Plain(Tab), Switch)], "GPUs/processes; GPU/host"),
        bind(&[(Char('/'), Filter)], "filter the processes"),
        bind(&[(Char('O'), Sort(None))], "sort by the next column"),
        bind(&[(Char('x'), Unfold)], "unfold or fold workers"),
        bind(&[(Char('g'), NextGpu)], "this process's next GPU"),
        bind(&[(Plain(Esc), Back)], "back; cancel"),
    ];
    const TIME: &[Binding] = &[
        bind(&[(Plain(Left), Scrub(-1)), (Plain(Right), Scrub(1))], "move the cursor"),
        bind(&[(Shift(Left), Scrub(-10)), (Shift(Right), Scrub(10))], "the same, by ten"),
        bind(&[(Plain(Home), ToStart), (Plain(End), ToNow)], "to the start, to now"),
        bind(
            &[(Char('+'), ZoomIn), (Char('='), ZoomIn), (Char('-'), ZoomOut), (Char('0'), ZoomAll)],
            "zoom in, out; show all",
        ),
        bind(&[(Char(' '), Pause), (Char('<'), Slower), (Char('>'), Faster)], "pause; slower, faster"),
        bind(
            &[(Char('t'), Jump(Landmark::Peak, Next)), (Char('T'), Jump(Landmark::Peak, Previous))],
            "next, previous peak",
        ),
        bind(
            &[(Char('n'), Jump(Landmark::Mark, Next)), (Char('N'), Jump(Landmark::Mark, Previous))],
            "next, previous mark",
        ),
        bind(
            &[(Char('f'), Jump(Landmark::Finding, Next)), (Char('F'), Jump(Landmark::Finding, Previous))],
            "next, previous finding",
        ),
        bind(
            &[(Char('u'), Jump(Landmark::UnusualStep, Next)), (Char('U'), Jump(Landmark::UnusualStep, Previous))],
            "to an unusual step",
        ),
    ];
    const fn tab(index: u8) -> (Key, Action) {
        (Char((b'1' + index) as char), Action::Tab(index as usize))
    }
    const TAB_KEYS: [(Key, Action); 8] = [tab(0), tab(1), tab(2), tab(3), tab(4), tab(5), tab(6), tab(7)];
    const LOOK: &[Binding] = &[
        bind(&TAB_KEYS, "the page with that tab"),
        bind(&[(Plain(Enter), Open)], "details; open a line"),
        bind(&[(Char('s'), Steps), (Char('S'), Inside)], "steps; inside a step"),
        bind(&[(Char('M'), Modules)], "memory by module"),
        bind(&[(Char('w'), Why)], "findings, in full"),
        bind(&[(Char('i'), Inspect)], "who holds it: inspect"),
        bind(&[(Char('r'), Ranks)], "compare the job's ranks"),
        bind(&[(Char('m'), Mark)], "drop a mark"),
        bind(&[(Char('c'), Compare)], "compare two moments"),
        bind(&[(Char('o'), Output)], "the job's output"),
    ];
    const ACT: &[Binding] = &[
        bind(&[(Char('a'), Attach), (Char('D'), Detach)], "attach to it; detach"),
        bind(&[(Char('R'), Release)], "release what is unused"),
        bind(&[(Char('P'), Park)], "park it, or resume it"),
        bind(&[(Char('p'), Probe)], "probe the GPU"),
    ];
    const LEAVE: &[Binding] = &[
        bind(&[(Char('?'), Help), (Char('h'), Help)], "help"),
        bind(&[(Char('q'), Quit)], "quit; a job goes on"),
        bind(&[(Ctrl('c'), Interrupt)], "quit; interrupt a run"),
        bind(&[(Ctrl('z'), Suspend), (Ctrl('l'), Repaint)], "suspend; repaint"),
    ];
    [("Select", SELECT), ("Time", TIME), ("Look closer", LOOK), ("Act, after a y", ACT), ("Program", LEAVE)]
};

impl Key {
    fn of(event: KeyEvent) -> Self {
        match event.code {
            KeyCode::Char(letter) if event.modifiers.contains(KeyModifiers::CONTROL) => Self::Ctrl(letter),
            KeyCode::Char(letter) => Self::Char(letter),
            code if event.modifiers.contains(KeyModifiers::SHIFT) => Self::Shift(code),
            code => Self::Plain(code),
        }
    }

    fn name(self) -> String {
        match self {
            Self::Char(' ') => "Space".into(),
            Self::Char(letter) => letter.into(),
            Self::Ctrl(letter) => format!("Ctrl-{}", letter.to_ascii_uppercase()),
            Self::Plain(KeyCode::Up) => "↑".into(),
            Self::Plain(KeyCode::Down) => "↓".into(),
            Self::Plain(KeyCode::Left) => "←".into(),
            Self::Plain(KeyCode::Right) => "→".into(),
            Self::Plain(KeyCode::PageUp) => "PgUp".into(),
            Self::Plain(KeyCode::PageDown) => "PgDn".into(),
            Self::Plain(code) => code.to_string(),
            Self::Shift(code) => format!("Shift{}", Self::Plain(code).name()),
        }
    }
}

impl Binding {
    pub fn names(&self) -> String {
        if let [(first, Action::Tab(_)), .., (last, _)] = self.keys {
            return format!("{}-{}", first.name(), last.name());
        }
        self.keys.iter().map(|(key, _)| key.name()).collect::<Vec<_>>().join(" ")
    }
}

fn all() -> impl Iterator<Item = (Key, Action)> {
    GROUPS.into_iter().flat_map(|(_, bindings)| bindings).flat_map(|binding| binding.keys).copied()
}

pub fn action_for(event: KeyEvent) -> Option<Action> {
    all().find(|&(key, _)| key == Key::of(event)).map(|(_, action)| action)
}

/// The first key that does `action`.
pub fn name_of(action: Action) -> String {
    all().find(|&(_, bound)| bound == action).map(|(key, _)| key.name()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_key_is_bound_twice() {
        for (key, _) in all() {
            assert_eq!(all().filter(|&(other, _)| other == key).count(), 1, "{key:?}");
        }
    }

    #[test]
    fn the_manual_lists_every_key() {
        let manual = include_str!("../../assets/manual/screen.md");
        for (key, _) in all().filter(|(_, action)| !matches!(action, Action::Tab(1..7))) {
            assert!(manual.contains(&format!("`{}`", key.name())), "{}", key.name());
        }
    }
}
