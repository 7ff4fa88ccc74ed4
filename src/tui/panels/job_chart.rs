//! The host memory of a process and its descendants over time, stacked by process.
//!
//! Each layer is a PSS, in which a shared page is split among its sharers. Unlike RSS, those add up to what the job
//! takes, and they rise when a forked worker copies a page.

use std::cmp::Reverse;

use super::{
    chart::{Chart, GUTTER, Peak},
    legend::{self, Layer},
};
use crate::{
    history::{
        Dropped, HostSums,
        family::{self, Member},
    },
    model::{
        record::{Memory, ProcessId},
        units::{Bytes, Time},
    },
    tui::{
        draw::Canvas,
        state::{View, Window, brief_title},
    },
};

/// The sixth layer is all the rest.
const NAMED: usize = 5;
/// Descendants that never held this much together, such as a compiler run at start-up, leave the chart in bands.
const LEAST_OF_DESCENDANTS: Bytes = Bytes::mib(32);

pub struct Job<'a> {
    /// The root, then the others in the order in which they started. The first `named` have layers of their own.
    members: Vec<Member<'a>>,
    named: usize,
    /// The descendants that the history no longer keeps one by one: how many, and what they held. They join the last layer.
    dropped: (usize, HostSums),
}

impl<'a> Job<'a> {
    /// `None` unless the process has descendants worth charting in this window.
    pub fn of(view: &View<'a>, root: ProcessId, window: Window) -> Option<Self> {
        let member = |id: ProcessId| {
            let process = view.history.processes.get(&id).filter(|process| process.alive_at(window.from))?;
            let member = Member { process, track: process.tracks.get(&Memory::Host)? };
            let highest = member.track.timeline.span(window.from, window.end())?.high.time.max(window.from);
            let last = (window.end() - Time(1)).min(view.history.now).min(member.track.last_held().detail.sample.time);
            let size = member.pss_at(highest).max(member.pss_at(last));
            (id == root || size > Bytes::ZERO).then_some((member, size))
        };
        let mut members = vec![member(root)?];
        let family = view.tree().family(root);
        members.extend(family.iter().copied().filter(|&id| id != root).filter_map(member));
        let dropped = Dropped::under(family.iter().filter_map(|id| view.history.processes.get(id)));

        // Workers that last are the job. A short helper is not, however many of them there were.
        let lasts = |member: &Member| {
            let start = member.track.timeline.start().unwrap_or_default();
            member.process.exit.map_or(view.history.now, |(exited, _)| exited) - start >= Time::seconds(2)
        };
        let descendants: Bytes = members[1..].iter().filter(|(member, _)| lasts(member)).map(|(_, size)| *size).sum();
        members[1..].sort_by_key(|(member, size)| Reverse((member.process.alive_at(view.at), *size)));
        // Like workers are one layer, since several thin ones of one size would only flicker.
        let live = || members[1..].iter().filter(|(member, _)| member.process.alive_at(view.at));
        let is_like = |(member, size): &(Member, Bytes)| {
            brief_title(member.process) == brief_title(members[1].0.process) && size.0 >= members[1].1.0 / 3 * 2
        };
        let named = if live().count() > 2 && live().all(is_like) { 1 } else { members.len().min(NAMED) };
        members[1..named].sort_by_key(|(member, _)| (member.track.timeline.start(), member.process.process.pid));
        let members = members.into_iter().map(|(member, _)| member).collect();
        (descendants >= LEAST_OF_DESCENDANTS).then(|| Self { members, named, dropped: (dropped.count, dropped.sums()) })
    }

    fn layers_at(&self, time: Time) -> [(Bytes, bool); 6] {
        let mut layers = [(Bytes::ZERO, false); 6];
        let dropped = self.dropped.1.at(time);
        layers[NAMED] = (dropped.pss, dropped.processes > 0);
        for (index, (size, estimated)) in family::pss_at(&self.members, time).into_iter().enumerate() {
            let layer = &mut layers[if index < self.named { index } else { NAMED }];
            *layer = (layer.0 + size, layer.1 || estimated);
        }
        layers
    }

    pub fn draw(&self, canvas: &mut Canvas, view: &View, window: Window, has_axis: bool) {
        let root = self.members[0].process;
        let total =
            |layers: [(Bytes, bool); 6]| (layers.iter().map(|it| it.0).sum::<Bytes>(), layers.iter().any(|it| it.1));
        // The members' highs need not coincide, so a column shows the one moment at which their sum was highest.
        let highest = |column| {
            let moments = self.members.iter().take(NAMED).map(|member| window.moment(&member.track.timeline, column));
            let mut moments: Vec<_> =
                moments.chain([(window.start_of(column + 1) - Time(1)).min(view.history.now)]).collect();
            moments.sort_unstable();
            moments.dedup();
            moments.into_iter().map(|time| (time, self.layers_at(time))).max_by_key(|(_, layers)| total(*layers).0)
        };
        let columns: Vec<_> = (0..window.columns).map(highest).collect();
        let moments = self.members.iter().take(NAMED).map(|member| member.track.now().peak.time);
        let peak = moments.map(|time| (time, self.layers_at(time))).chain(columns.iter().flatten().copied());
        let peak = peak.max_by_key(|&(time, layers)| (total(layers).0, Reverse(time)));
        let killed = self.members.iter().filter_map(|member| member.process.exit.filter(|(_, exit)| exit.oom_killed));
        let (mut inks, life, limit) = (canvas.theme.processes(), view.life(), root.process.host_limit);
        inks[NAMED] = inks[if self.named == 1 { 2 } else { NAMED }];
        let chart = Chart {
            title: "Host".into(),
            remark: limit.map_or("job, by PSS".into(), |limit| format!("limit {limit}")),
            window,
            columns: columns.iter().map(|column| column.map(|(_, layers)| layers.map(|(size, _)| size))).collect(),
            inks,
            peak_in_use: None,
            limit_name: "",
            peak: peak.map(|(time, layers)| Peak { time, total: total(layers).0 }),
            limit,
            failures: killed.map(|(time, _)| (time - Time(1), "killed: out of memory".into(), false)).collect(),
            labels: Vec::new(),
            has_axis,
        };
        let unit = chart.draw(canvas, view);

        let sides = [Some(self.layers_at(view.at.min(life.end - Time(1)))), peak.map(|(_, layers)| layers)];
        let layer = |index: usize, name: String| {
            let figures = sides.map(|side| side.map(|layers| layers[index]));
            Layer { ink: inks[index], name, figures, unknown: [false; 2], parts: Vec::new() }
        };
        let name = |member: &Member| format!("{} {}", member.process.process.pid, brief_title(member.process));
        let mut layers: Vec<_> =
            self.members.iter().take(self.named).enumerate().map(|(index, it)| layer(index, name(it))).collect();
        let more = self.members.len().saturating_sub(self.named) + self.dropped.0;
        let rest = if self.named == 1 { "workers" } else { "more" };
        layers.extend((more > 0).then(|| layer(NAMED, format!("{more} {rest}"))));
        layers.reverse();
        let x = GUTTER + window.columns;
        let legend = &mut canvas.part(x, 0, canvas.width() - x, canvas.height());
        legend::draw_with_total(
            legend,
            (view.moment_name(Some(root)), unit),
            "job's PSS",
            sides.map(|side| side.map(total)),
            layers,
        );
    }
}
