//! What keys and the mouse do.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers, MouseButton, MouseEvent, MouseEventKind};

use super::{
    Control, Modules, Page, Pin, Prompt, Reply, ScreenRequest, Source, State, TABS, Target, View, When, Window,
    landmarks,
};
use crate::{
    model::{record::Memory, units::Time},
    tui::{
        draw::Area,
        feed::Data,
        keys::{Action, Landmark, Order, Way, action_for},
    },
};

const LONGEST_FILTER: usize = 200;

impl State {
    pub fn press(&mut self, key: KeyEvent, data: &Data) -> Option<Reply> {
        self.message = None;
        self.settle(data);
        let action = action_for(key);
        if matches!(action, Some(Action::Suspend | Action::Repaint)) {
            return self.act(action?, data);
        }
        match self.prompt.take() {
            Some(Prompt::Filter) => self.edit_filter(key),
            Some(Prompt::Interrupt) if key.code == KeyCode::Char('y') || action == Some(Action::Interrupt) => {
                self.show_message("Sent SIGINT to the job.");
                return Some(Reply::Request(ScreenRequest::InterruptJob));
            }
            Some(Prompt::Interrupt) => return (action == Some(Action::Quit)).then_some(Reply::Quit),
            Some(Prompt::Control(control, id, pid)) => {
                return (key.code == KeyCode::Char('y')).then(|| self.carry_out(control, id, pid, data));
            }
            None if self.probe_is_asking() && !matches!(action, Some(Action::Quit | Action::Interrupt)) => {
                return self.answer_probe(key.code, data.history.now);
            }
            None if self.answers_release(key.code, data) => return self.answer_release(key.code, data),
            None => return self.act(action?, data),
        }
        None
    }

    /// Only the filter takes pasted text.
    pub fn paste(&mut self, text: &str) {
        if self.prompt == Some(Prompt::Filter) {
            text.trim().chars().for_each(|letter| self.edit_filter(KeyCode::Char(letter).into()));
        }
    }

    pub fn point(&mut self, mouse: MouseEvent, data: &Data) -> Option<Reply> {
        let (x, y) = (i32::from(mouse.column), i32::from(mouse.row));
        let over = |area: &Area| area.contains(x, y);
        match (mouse.kind, self.drawn.plot.filter(over)) {
            (MouseEventKind::ScrollUp, Some(_)) => return self.act(Action::ZoomIn, data),
            (MouseEventKind::ScrollDown, Some(_)) => return self.act(Action::ZoomOut, data),
            (MouseEventKind::ScrollUp, None) => return self.act(Action::Move(-1), data),
            (MouseEventKind::ScrollDown, None) => return self.act(Action::Move(1), data),
            (MouseEventKind::Down(MouseButton::Left), Some(plot)) if !self.drawn.shown.is_empty() => {
                self.choose_shown(*self.drawn.shown.get((x - plot.x) as usize)?, data);
            }
            (MouseEventKind::Down(MouseButton::Left), Some(plot)) => self.stop_at_column(x - plot.x, data),
            (MouseEventKind::Down(MouseButton::Left), None) => {
                if let Some(&(_, action)) = self.drawn.buttons.iter().find(|(area, _)| over(area)) {
                    return self.act(action, data);
                }
                self.selection.choose(self.drawn.targets.iter().find(|(area, _)| over(area))?.1);
            }
            _ => {}
        }
        None
    }

    fn act(&mut self, action: Action, data: &Data) -> Option<Reply> {
        if action.needs_a_process() && self.selection.process().is_none() {
            self.select_a_process(data);
        }
        let (life, now) = (View::new(self, data).life(), data.history.now);
        self.selection.chosen |= self.selection.process().is_some();
        let moves_cursor = matches!(action, Action::Scrub(_) | Action::Jump(..) | Action::ToStart | Action::ToNow);
        if moves_cursor && self.page == Page::Modules {
            self.modules.when = Some(When::Cursor);
        }
        match action {
            _ if self.act_on_steps(action, data).is_some() => {}
            Action::Move(rows) => self.step(rows, data),
            Action::Switch => self.switch(data),
            Action::Filter => {
                self.prompt = Some(Prompt::Filter);
                self.open_page(Page::Charts);
            }
            Action::Unfold => self.selection.unfolded ^= true,
            Action::NextGpu => return self.next_gpu(data),
            Action::Scrub(columns) => self.scrub(columns, data),
            Action::ZoomIn | Action::ZoomOut => self.playhead.zoom(action == Action::ZoomIn, life, data.is_live()),
            Action::ZoomAll => self.playhead.show_all(),
            Action::ToStart => self.playhead.go_to(life.start, now),
            Action::ToNow => self.playhead.go_to_now(),
            Action::Pause => self.pause(life.start, data),
            Action::Slower | Action::Faster => {
                self.playhead.change_speed(if action == Action::Faster { 1 } else { -1 });
                self.playhead.playing = self.playhead.cursor.is_some();
                return self.show_message(&format!("Play speed ×{}.", self.playhead.speed()));
            }
            Action::Jump(kind, way) => return self.jump(kind, way, data),
            Action::Open => return self.open(),
            Action::Modules => self.show_modules(data),
            Action::Steps => self.toggle(Page::Steps),
            Action::Inside if self.page == Page::Inside => self.open_page(Page::Charts),
            Action::Inside => self.show_inside(""),
            Action::Why => self.toggle(Page::Why),
            Action::Inspect => return self.inspect(data),
            Action::Attach => return self.ask_to(Control::Attach, data),
            Action::Detach => return self.ask_to(Control::Detach, data),
            Action::Park => return self.ask_to(Control::Park, data),
            Action::Tab(index) => return self.open_tab(TABS[index].0, data),
            Action::Sort(order) => return self.sort(order),
            Action::Release => return self.ask_for_release(data),
            Action::Help => self.toggle(Page::Help),
            Action::Ranks => return self.show_ranks(data),
            Action::Output if self.source == Source::Run => self.toggle(Page::Output),
            Action::Output => return self.show_message("Only the screen of `vramscope run` has the job's output."),
            Action::Mark => return self.mark(data),
            Action::Compare => return self.compare(data),
            Action::Probe => return self.ask_for_probe(data),
            Action::Back => return self.back(data),
            Action::Interrupt if View::new(self, data).job_is_running() => self.prompt = Some(Prompt::Interrupt),
            Action::Quit if self.page == Page::Help => self.open_page(Page::Charts),
            Action::Quit | Action::Interrupt => return Some(Reply::Quit),
            Action::Suspend => return Some(Reply::Suspend),
            Action::Repaint => return Some(Reply::Repaint),
        }
        None
    }

    pub(super) fn show_message(&mut self, message: &str) -> Option<Reply> {
        self.message = Some(message.into());
        None
    }

    pub(super) fn open_page(&mut self, page: Page) {
        (self.page, self.scroll) = (page, 0);
    }

    fn toggle(&mut self, page: Page) {
        self.open_page(if self.page == page { Page::Charts } else { page });
    }

    fn open_tab(&mut self, page: Page, data: &Data) -> Option<Reply> {
        self.open_page(Page::Charts);
        let action = match page {
            Page::Why => Action::Why,
            Page::References => Action::Inspect,
            Page::Details => Action::Open,
            Page::Steps => Action::Steps,
            Page::Modules => Action::Modules,
            Page::Ranks => Action::Ranks,
            Page::Output => Action::Output,
            _ => return None,
        };
        self.act(action, data)
    }

    fn sort(&mut self, order: Option<Order>) -> Option<Reply> {
        const ORDERS: [(Order, &str); 5] = [
            (Order::Attention, "alarms, and then by peak"),
            (Order::Now, "the memory held now"),
            (Order::Host, "host memory"),
            (Order::Idle, "how long each has been idle"),
            (Order::Pid, "PID"),
        ];
        let place = |order| ORDERS.iter().position(|&(it, _)| it == order).unwrap_or(0);
        let (order, name) = ORDERS[order.map_or((place(self.selection.order) + 1) % ORDERS.len(), place)];
        self.selection.order = order;
        self.show_message(&format!("Sorted by {name}."))
    }

    fn edit_filter(&mut self, key: KeyEvent) {
        let (filter, control) = (&mut self.selection.filter, key.modifiers.contains(KeyModifiers::CONTROL));
        match key.code {
            KeyCode::Enter | KeyCode::Up | KeyCode::Down => return,
            KeyCode::Esc => return filter.clear(),
            KeyCode::Char('c') if control => return filter.clear(),
            KeyCode::Char('u') if control => filter.clear(),
            KeyCode::Backspace => drop(filter.pop()),
            KeyCode::Char('h') if control => drop(filter.pop()),
            KeyCode::Char(letter) if !control && filter.len() < LONGEST_FILTER => filter.push(letter),
            _ => {}
        }
        // The selection moves to the largest match.
        self.selection.chosen &= self.selection.process().is_some();
        self.prompt = Some(Prompt::Filter);
    }

    fn step(&mut self, rows: i32, data: &Data) {
        if !matches!(self.page, Page::Charts | Page::Ranks) {
            let rows = if self.page == Page::Output { -rows } else { rows };
            self.scroll = (self.scroll.min(self.drawn.last_scroll) + rows).min(self.drawn.last_scroll).max(0);
            return;
        }
        let devices = data.history.devices.keys().map(|&index| Target::Device(index));
        let targets: Vec<_> =
            devices.chain(View::new(self, data).rows().iter().map(|row| Target::Process(row.id))).collect();
        let index = targets.iter().position(|&target| Some(target) == self.selection.target).unwrap_or(0);
        if let Some(&target) = targets.get(index.saturating_add_signed(rows as isize)).or(targets.last()) {
            self.selection.choose(target);
        }
    }

    fn switch(&mut self, data: &Data) {
        if matches!(self.page, Page::Details | Page::Compare | Page::References) {
            let shown = View::new(self, data).memory_in_focus();
            (self.on_host, self.scroll) = (Some(shown.is_some_and(|series| series.memory != Memory::Host)), 0);
            return;
        }
        let view = View::new(self, data);
        if self.page == Page::Modules {
            self.modules.when = Modules::of(&view).and_then(|modules| modules.next_moment());
            return;
        }
        if view.process().is_none() {
            self.select_a_process(data);
        } else if let Some(device) = view.device().or(data.history.devices.keys().next().copied()) {
            self.selection.choose(Target::Device(device));
        }
    }

    /// From a GPU to the process on it that was last selected, or else to its first.
    fn select_a_process(&mut self, data: &Data) {
        let view = View::new(self, data);
        let ids: Vec<_> = view.rows().iter().map(|row| row.id).collect();
        let holds = |id: &&_| data.history.processes[*id].gpus().any(|(device, _)| Some(device) == view.device());
        let favourite = ids.iter().filter(|&&id| Some(id) == self.selection.favourite);
        if let Some(&id) = favourite.chain(&ids).find(holds).or(ids.first()) {
            self.selection.choose(Target::Process(id));
        }
    }

    fn next_gpu(&mut self, data: &Data) -> Option<Reply> {
        let view = View::new(self, data);
        let gpus: Vec<_> =
            view.process().iter().flat_map(|(_, process)| process.gpus()).map(|(index, _)| index).collect();
        if gpus.len() < 2 {
            return self.show_message("Select a process that uses several GPUs.");
        }
        self.selection.gpu = gpus.iter().find(|&&index| Some(index) > view.device()).or(gpus.first()).copied();
        None
    }

    fn charted(&self, view: &View) -> Window {
        view.window(self.drawn.plot.map_or(100, |plot| plot.width))
    }

    fn scrub(&mut self, columns: i32, data: &Data) {
        let view = View::new(self, data);
        let window = self.charted(&view);
        let edge = if view.at < window.from { 0 } else { window.columns - 1 };
        self.stop_at_column(window.column_of(view.at).unwrap_or(edge) + columns, data);
    }

    fn stop_at_column(&mut self, column: i32, data: &Data) {
        let view = View::new(self, data);
        let (window, life) = (self.charted(&view), view.life());
        let time = view.timeline().map_or(window.start_of(column), |timeline| window.moment(timeline, column));
        if time >= life.end {
            self.playhead.go_to_now();
        } else {
            self.playhead.go_to(time.max(life.start), data.history.now);
        }
    }

    fn pause(&mut self, start: Time, data: &Data) {
        let (playhead, now) = (&mut self.playhead, data.history.now);
        match (playhead.cursor, data.is_live()) {
            (Some(cursor), _) if playhead.playing => playhead.go_to(cursor, now),
            (None, true) => playhead.go_to(now, now),
            (Some(_), true) => playhead.go_to_now(),
            (cursor, false) => (playhead.cursor, playhead.playing) = (cursor.or(Some(start)), true),
        }
    }

    pub(super) fn jump(&mut self, kind: Landmark, way: Way, data: &Data) -> Option<Reply> {
        let view = View::new(self, data);
        let found = landmarks::of(kind, &view);
        let landmark = match way {
            Way::Next => found.iter().find(|(time, _)| *time > view.at).or(found.first()),
            Way::Previous => found.iter().rfind(|(time, _)| *time < view.at).or(found.last()),
        };
        let Some((time, what)) = landmark else {
            return self.show_message(match kind {
                Landmark::Peak => "There is no peak yet.",
                Landmark::Mark => "There is no mark yet: m drops one.",
                Landmark::Finding => "The selection has no finding.",
                Landmark::UnusualStep => "No step stands out from the others.",
            });
        };
        self.playhead.go_to(*time, data.history.now);
        // The page of steps says as much itself.
        self.message = (self.page != Page::Steps).then(|| format!("{what}, at {time}."));
        None
    }

    fn open(&mut self) -> Option<Reply> {
        match (self.page, self.drawn.line.clone()) {
            (Page::Details, Some(place)) if self.toggled.contains(&place) => drop(self.toggled.remove(&place)),
            (Page::Details, Some(place)) => drop(self.toggled.insert(place)),
            (Page::Details, None) => return self.show_message("Enter opens a source line. Esc goes back."),
            (Page::Modules, _) => {
                self.modules.is_open.extend(self.drawn.branch.take().map(|(name, is_open)| (name, !is_open)));
            }
            (Page::Charts | Page::Ranks, _) if self.selection.process().is_none() => {
                return self.show_message("Select a process to see its details.");
            }
            (Page::Charts | Page::Ranks, _) => self.open_page(Page::Details),
            (Page::Probe, _) if self.is_probing() => self.open_page(Page::Charts),
            (Page::Probe, _) => return self.leave_probe(),
            _ => self.open_page(Page::Charts),
        }
        None
    }

    /// It opens at the end of the heaviest branch.
    fn show_modules(&mut self, data: &Data) {
        self.toggle(Page::Modules);
        self.modules = super::ModuleChoices::default();
        let depth = Modules::of(&View::new(self, data)).map_or(1, |modules| modules.tree.heaviest().count());
        self.scroll = depth as i32 - 1;
    }

    fn show_ranks(&mut self, data: &Data) -> Option<Reply> {
        let view = View::new(self, data);
        if self.page != Page::Ranks && view.process().is_none_or(|(id, _)| view.tree().ranks(id).is_empty()) {
            return self.show_message("Select a job that has several GPU processes.");
        }
        self.toggle(Page::Ranks);
        None
    }

    /// Opens the page of references. While the screen follows a live traced job, it asks for a fresh inspection too.
    fn inspect(&mut self, data: &Data) -> Option<Reply> {
        let view = View::new(self, data);
        let Some((id, listed)) = view.process() else {
            return self.show_message("Select a process to see who holds its memory.");
        };
        let is_here_and_now = view.can_act() && view.is_following();
        let asked = (is_here_and_now && listed.process.traced && listed.exit.is_none()).then_some(listed.process.pid);
        self.prompt =
            view.attachable().filter(|_| is_here_and_now).map(|(id, pid)| Prompt::Control(Control::Attach, id, pid));
        self.open_page(Page::References);
        asked.map(|pid| {
            self.inspection_asked = Some((id, data.history.now));
            Reply::Request(ScreenRequest::Inspect(pid))
        })
    }

    fn mark(&mut self, data: &Data) -> Option<Reply> {
        // An earlier screen of this run may have dropped some.
        let numbers = data.history.marks.iter().filter_map(|mark| mark.name.strip_prefix("mark ")?.parse().ok());
        self.marks_dropped = numbers.fold(self.marks_dropped, u32::max).saturating_add(1);
        let name = format!("mark {}", self.marks_dropped);
        let is_recorded = self.source == Source::Watch || View::new(self, data).job_is_running();
        if is_recorded && self.playhead.cursor.is_none() {
            self.show_message(&format!("Dropped {name}."));
            return Some(Reply::Request(ScreenRequest::Mark(name)));
        }
        self.show_message(&format!("Dropped {name}, on this screen only."));
        self.marks.push((self.playhead.cursor.unwrap_or(data.history.now), name));
        None
    }

    fn compare(&mut self, data: &Data) -> Option<Reply> {
        let view = View::new(self, data);
        if view.process().is_none() {
            return self.show_message("Select a process to compare two of its moments.");
        }
        if self.pin.is_some() && self.page != Page::Compare {
            self.open_page(Page::Compare);
        } else {
            self.pin = Some(Pin { time: view.at, scene: view.scene().clone() });
            self.open_page(Page::Charts);
        }
        None
    }

    /// Undoes the most recent kind of choice first.
    fn back(&mut self, data: &Data) -> Option<Reply> {
        match self.page {
            Page::Probe => return self.leave_probe(),
            Page::Charts | Page::Compare if self.pin.is_some() => self.pin = None,
            Page::Charts if !self.selection.filter.is_empty() => self.selection.filter.clear(),
            Page::Charts if data.is_live() => self.playhead.go_to_now(),
            _ => {}
        }
        self.open_page(Page::Charts);
        None
    }
}
