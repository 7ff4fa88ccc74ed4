//! The event loop: sleeps until something happens, and decides when a frame is worth its cost.

use std::{
    collections::BTreeSet,
    io::{self, Write},
    sync::{
        Arc,
        mpsc::{self, Receiver},
    },
    time::{Duration, Instant},
};

use anyhow::Context;
use crossterm::event::Event;
use nix::{
    sys::signal::{Signal, kill, raise},
    unistd::{Pid, getuid},
};

use super::{
    Feed, ScreenRequest, Source, Sources, Theme, input, panels,
    state::{Control, Reply, State, Target, brief_title, nodes::Nodes},
    terminal::{self, Terminal},
    wakeups::{Input, RedrawReason, ScreenExit},
};
use crate::{
    findings::cluster::Cluster,
    history::ProcessHistory,
    model::{text::printable, units::Time},
};

/// After a total has moved, and while the chart is zoomed in.
const LIVE_FRAME: Duration = Duration::from_millis(400);
/// Once totals have moved in each of so many frames, they are taken never to stand still.
const RESTLESS: (u32, Duration) = (5, Duration::from_secs(1));
const STEADY_FRAME: Duration = Duration::from_secs(2);
/// While a recording plays or a probe runs, and in the first second, when the picture is still filling in.
const QUICK_FRAME: Duration = Duration::from_millis(100);
/// Bytes a second for frames in which only time has passed. Such a frame waits until it is paid for, but for the
/// clock on its axis, which shows that the screen is alive.
const QUIET_RATE: f64 = 130.0;

pub struct Screen {
    feed: Feed,
    inputs: Receiver<Input>,
    theme: Theme,
    /// With many nodes or tasks, `feed` is that of the one that is selected.
    sources: Option<Sources>,
}

/// Closes a screen from another thread, as `q` would.
pub struct Closer(Feed);

impl Closer {
    pub fn close(&self) {
        self.0.send(Input::End(ScreenExit::Quit));
    }
}

impl Screen {
    pub fn new(theme: Theme) -> Self {
        let (sender, inputs) = mpsc::channel();
        Self { feed: Feed::new(sender), inputs, theme, sources: None }
    }

    pub fn feed(&self) -> Feed {
        self.feed.clone()
    }

    /// Makes it a screen of many nodes or tasks.
    pub fn sources(&mut self) -> Sources {
        self.sources.insert(Sources::new(self.feed())).clone()
    }

    pub fn closer(&self) -> Closer {
        Closer(self.feed())
    }

    /// Shows the feed until the user leaves. The program must end soon after: the listening threads stay.
    pub fn run(self, source: Source, mut carry_out: impl FnMut(ScreenRequest)) -> anyhow::Result<ScreenExit> {
        self.run_with_sources(source, |_, request| carry_out(request))
    }

    /// The same, where each request comes with the number of the source that it is for.
    pub fn run_with_sources(
        self,
        source: Source,
        mut carry_out: impl FnMut(usize, ScreenRequest),
    ) -> anyhow::Result<ScreenExit> {
        input::listen_for_signals(&self.feed).context("cannot listen for signals")?;
        let feed = self.feed();
        terminal::guard_against_panics(move |message| feed.send(Input::Panic(message)));
        let unusable = "cannot read keys from the terminal; `vramscope --once` and `vramscope report` need none";
        let terminal = Terminal::take().context(unusable)?;
        input::listen_to_terminal(&self.feed).context(unusable)?;
        let now = Instant::now();
        let state = State::new(source, getuid().as_raw(), std::process::id());
        let mut session = Session {
            screen: self,
            terminal,
            state,
            nodes: Nodes::default(),
            shown: None,
            opened: now,
            drawn: now,
            earned: 0,
            changed_frames: 0,
            stale: false,
            attached: Vec::new(),
        };
        let ending = session.run(&mut carry_out).unwrap_or(ScreenExit::TerminalGone);
        let farewell = session.farewell();
        drop(session);
        let _ = io::stderr().write_all(farewell.as_bytes());
        Ok(ending)
    }
}

fn is_traced(listed: &ProcessHistory, pid: u32) -> bool {
    listed.process.pid == pid && listed.process.traced && listed.exit.is_none()
}

struct Session {
    screen: Screen,
    terminal: Terminal,
    state: State,
    nodes: Nodes,
    /// The source that `state` is about, and its generation.
    shown: Option<(usize, u32)>,
    opened: Instant,
    drawn: Instant,
    /// The bytes that a quiet frame may take.
    earned: usize,
    /// How many frames in a row have shown a change, since the last key.
    changed_frames: u32,
    stale: bool,
    /// The processes that this screen has attached to, each with the feed of its machine.
    attached: Vec<(Feed, u32)>,
}

impl Session {
    fn run(&mut self, carry_out: &mut impl FnMut(usize, ScreenRequest)) -> io::Result<ScreenExit> {
        let (mut urgent, mut reason) = (true, RedrawReason::Nothing);
        loop {
            let wait = self.next_frame(reason).map(|pause| pause.saturating_sub(self.drawn.elapsed()));
            if urgent || wait == Some(Duration::ZERO) {
                self.follow_selection(true, carry_out);
                self.frame(urgent)?;
                (urgent, reason) = (false, RedrawReason::Nothing);
                continue;
            }
            let inputs = &self.screen.inputs;
            let first = wait.map_or_else(|| inputs.recv().ok(), |wait| inputs.recv_timeout(wait).ok());
            // Keys that came faster than frames share one.
            for input in first.into_iter().chain(inputs.try_iter()).collect::<Vec<_>>() {
                match input {
                    Input::RedrawReason(more) => reason = reason.max(more),
                    _ => urgent = true,
                }
                if let Some(ending) = self.handle(input, carry_out)? {
                    return Ok(ending);
                }
            }
        }
    }

    /// With many sources, turns `feed` and `state` to the selected one. Only before a frame may the selection move by
    /// itself, so that a key acts on what the user saw.
    fn follow_selection(&mut self, may_move: bool, carry_out: &mut impl FnMut(usize, ScreenRequest)) {
        let Some(sources) = &self.screen.sources else { return };
        if may_move {
            self.nodes.settle(&sources.cluster());
        }
        let (source, feed) = (self.nodes.source, sources.feed(self.nodes.source));
        let shown = (source, feed.lock().generation);
        let former = self.shown.replace(shown);
        if former.is_none_or(|(former, _)| former != source) {
            carry_out(source, ScreenRequest::Load);
        }
        if former != Some(shown) {
            // A node that has rejoined numbers its processes afresh.
            if self.state.source == Source::Watch && former.is_some_and(|(former, _)| former == source) {
                (self.nodes.is_open, self.nodes.process) = (false, None);
            }
            self.state = State::new(self.state.source, self.state.uid, 0);
            self.state.is_of_many = true;
        }
        if let Some(id) = self.nodes.process.filter(|_| !self.nodes.is_open || former != Some(shown)) {
            self.state.selection.choose(Target::Process(id));
        }
        self.screen.feed = feed;
    }

    /// Says which jobs stay attached.
    fn farewell(&self) -> String {
        let line = |(feed, pid): &(Feed, u32)| {
            let history = &feed.lock().history;
            let title = brief_title(history.processes.values().find(|it| is_traced(it, *pid))?);
            let there =
                self.screen.sources.as_ref().map(|_| format!(" on {}", history.origin.host)).unwrap_or_default();
            let line = format!("Process {pid} ({title}) stays attached. `vramscope detach {pid}`{there} ends that.");
            Some(format!("{}\n", printable(&line)))
        };
        self.attached.iter().filter_map(line).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The cluster, while it is what the screen shows.
    fn overview(&self) -> Option<Arc<Cluster>> {
        self.screen.sources.as_ref().filter(|_| !self.nodes.is_open).map(Sources::cluster)
    }

    /// How long after the last frame the next is due, if one is.
    fn next_frame(&self, reason: RedrawReason) -> Option<Duration> {
        let lively = self.state.is_probing() || self.opened.elapsed() < Duration::from_secs(1);
        match reason {
            _ if self.state.playhead.playing => Some(QUICK_FRAME),
            // A source that has gone silent sends nothing that would wake us to say so.
            RedrawReason::Nothing => self.screen.feed.lock().is_live().then_some(STEADY_FRAME),
            _ if lively => Some(QUICK_FRAME),
            _ if self.state.playhead.is_close_up() => Some(LIVE_FRAME),
            RedrawReason::Change => Some(if self.changed_frames < RESTLESS.0 { LIVE_FRAME } else { RESTLESS.1 }),
            _ => Some(STEADY_FRAME),
        }
    }

    fn frame(&mut self, urgent: bool) -> io::Result<()> {
        let (playing, overview) = (self.state.playhead.playing, self.overview());
        let mut data = self.screen.feed.lock();
        let stale = data.silence().is_some();
        let changed =
            data.take_reason() > RedrawReason::TimePassed || std::mem::replace(&mut self.stale, stale) != stale;
        self.changed_frames = if changed && !urgent { self.changed_frames.saturating_add(1) } else { 0 };
        let passed = self.drawn.elapsed().min(2 * QUICK_FRAME);
        self.state.playhead.advance(Time(passed.as_micros() as u64), data.history.now);
        let (buffer, theme) = (self.terminal.blank_frame(), self.screen.theme);
        match &overview {
            Some(cluster) => panels::nodes::draw(buffer, theme, &self.nodes, cluster, &mut self.state, &data),
            None => panels::draw(buffer, theme, &mut self.state, &data),
        }
        // A slow terminal must not hold up the source.
        drop(data);

        self.earned += (self.drawn.elapsed().as_secs_f64() * QUIET_RATE) as usize;
        self.drawn = Instant::now();
        let is_quiet = !(urgent || changed || playing || overview.is_some());
        let most = if is_quiet { self.earned } else { usize::MAX };
        let spent = self.terminal.paint(most, self.state.drawn.clock.unwrap_or_default())?;
        self.earned = if is_quiet { self.earned.saturating_sub(spent) } else { 0 };
        self.terminal.capture_mouse(self.state.wants_mouse() && overview.is_none())
    }

    fn handle(
        &mut self,
        input: Input,
        carry_out: &mut impl FnMut(usize, ScreenRequest),
    ) -> io::Result<Option<ScreenExit>> {
        if let (Input::Terminal(Event::Key(key)), Some(sources)) = (&input, &self.screen.sources) {
            let cluster = sources.cluster();
            self.follow_selection(false, carry_out);
            if self.nodes.press(*key, &cluster, &self.state) {
                return Ok(None);
            }
        }
        let feed = &self.screen.feed;
        let reply = match input {
            Input::End(ending) => return Ok(Some(ending)),
            Input::Terminal(Event::Key(key)) => self.state.press(key, &feed.lock()),
            Input::Terminal(Event::Mouse(mouse)) => self.state.point(mouse, &feed.lock()),
            Input::Terminal(Event::Paste(text)) => {
                self.state.paste(&text);
                None
            }
            Input::Terminal(Event::Resize(..)) => Some(Reply::Repaint),
            Input::Terminal(_) | Input::RedrawReason(_) => None,
            Input::Probe(update) => self.state.hear_probe(update, feed.lock().history.now),
            Input::Panic(message) => {
                feed.notice("panic", format!("A part of vramscope failed; figures may be stale: {message}"));
                None
            }
            Input::Suspend => {
                terminal::give_back();
                raise(Signal::SIGSTOP)?;
                self.terminal.retake()?;
                None
            }
            Input::Resume => {
                self.terminal.retake()?;
                None
            }
        };
        match reply {
            Some(Reply::Quit) => return Ok(Some(ScreenExit::Quit)),
            // To the whole group, as the terminal would send it: the shell waits for all of a pipeline to stop.
            Some(Reply::Suspend) => kill(Pid::from_raw(0), Signal::SIGTSTP)?,
            Some(Reply::Repaint) => self.terminal.clear()?,
            Some(Reply::Request(request)) => {
                if let ScreenRequest::Control(Control::Attach, pid) | ScreenRequest::Release { pid, .. } = request
                    && !feed.lock().history.processes.values().any(|it| is_traced(it, pid))
                {
                    self.attached.push((feed.clone(), pid));
                }
                carry_out(self.nodes.source, request);
            }
            None => {}
        }
        Ok(None)
    }
}
