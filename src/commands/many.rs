//! The live view, or one reading, over many nodes.

use std::{
    io::{self, Write},
    sync::{
        Arc, Mutex,
        mpsc::{self, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};

use super::{
    NO_THREAD,
    filters::Filters,
    node::Order,
    screen::{self, Looks},
};
use crate::{
    findings::cluster::{Cluster, Outline},
    history::History,
    model::units::Time,
    nodes::{Event, Launcher, Link},
    os::lock::lock,
    report::{self, JsonPart, Overview},
    tui::{Feed, INSPECT_TOPIC, ReleaseProgress, ScreenRequest, Source, Sources, Update},
};

/// How long one reading waits for a node that says nothing.
const ONCE_TIMEOUT: Duration = Duration::from_secs(10);
const ROUND: Duration = Duration::from_millis(500);
const LISTING_INTERVAL: Duration = Duration::from_secs(10);
/// The points that all nodes' timelines share, and the fewest that one is left with.
const POINTS: usize = 24_000;
const FEWEST_POINTS: usize = 400;

pub fn once(launcher: &Launcher, filters: &Filters, json: bool) -> anyhow::Result<()> {
    let (order, nodes) = (Order { filters: filters.clone(), once: true }, launcher.nodes()?);
    let read = |node: &str| {
        let mut history = History::default();
        let ended = Link::default().connect((launcher, node), &order, ONCE_TIMEOUT, |event| {
            if let Event::Message(Update::Records(records)) = event {
                for record in records {
                    history.apply(record);
                }
            }
        });
        let problem = ended.err().filter(|_| !history.ended).map(|error| format!("{error:#}"));
        (Arc::new(Outline { problem, ..Outline::of_node(node, &history) }), history)
    };
    let (outlines, histories): (Vec<_>, Vec<_>) = thread::scope(|scope| {
        let readers = nodes.iter().map(|node| thread::Builder::new().spawn_scoped(scope, || read(node)));
        let readers = readers.collect::<io::Result<Vec<_>>>().context(NO_THREAD)?;
        readers.into_iter().map(|reader| reader.join().ok().context("a node's reader failed")).collect::<Result<_, _>>()
    })?;
    let (cluster, has_answer) = (Cluster::of(outlines), histories.iter().any(|history| history.ended));
    if json {
        let part = |(source, history): (usize, History)| {
            let history = history.with_medians(cluster.medians_in(source));
            JsonPart::of(&history, &history.scene_now())
        };
        let parts: Vec<_> = histories.into_iter().enumerate().map(part).collect();
        let gaps =
            cluster.outlines.iter().filter_map(|it| Some(format!("{}: {}", it.node, it.problem.as_ref()?))).collect();
        report::write_json(io::stdout().lock(), &report::cluster_json(&Overview { cluster: &cluster, gaps }, &parts))?;
    } else {
        write!(io::stdout(), "{}", report::nodes_text(&cluster))?;
    }
    ensure!(has_answer, "no node answered");
    Ok(())
}

pub fn watch(launcher: &Launcher, filters: &Filters, looks: &Looks) -> anyhow::Result<()> {
    let (names, mut screen) = (launcher.nodes()?, looks.screen());
    let order = Order { filters: filters.clone(), once: false };
    let viewer =
        Arc::new(Viewer { launcher: launcher.clone(), order, sources: screen.sources(), nodes: Mutex::default() });
    names.iter().try_for_each(|name| viewer.add(name))?;
    viewer.compare();
    let ((stop, stopped), comparer, lister) = (mpsc::channel::<()>(), Arc::clone(&viewer), Arc::downgrade(&viewer));
    let compare = move || {
        while stopped.recv_timeout(ROUND) == Err(RecvTimeoutError::Timeout) {
            comparer.compare();
        }
    };
    thread::Builder::new().name("compare".into()).spawn(compare).context(NO_THREAD)?;
    let list = move || loop {
        thread::sleep(LISTING_INTERVAL);
        let Some(viewer) = lister.upgrade() else { return };
        let _ = viewer.launcher.nodes().map(|names| names.iter().try_for_each(|name| viewer.add(name)));
    };
    if launcher.nodes_can_change() {
        thread::Builder::new().name("pods".into()).spawn(list).context(NO_THREAD)?;
    }
    let ending = screen.run_with_sources(Source::Watch, |source, request| viewer.request(source, &request));
    drop(stop);
    let nodes = std::mem::take(&mut *lock(&viewer.nodes));
    for (node, _) in &nodes {
        node.link.close();
    }
    for (_, reader) in nodes {
        let _ = reader.join();
    }
    screen::pass_on_signal(ending?);
    Ok(())
}

struct Viewer {
    launcher: Launcher,
    order: Order,
    sources: Sources,
    nodes: Mutex<Vec<(Arc<Node>, JoinHandle<()>)>>,
}

struct Node {
    name: String,
    link: Link,
    feed: Feed,
    outline: Mutex<Arc<Outline>>,
}

impl Viewer {
    fn add(&self, name: &str) -> anyhow::Result<()> {
        let mut nodes = lock(&self.nodes);
        if nodes.iter().any(|(node, _)| node.name == name) {
            return Ok(());
        }
        let outline = Outline { node: name.into(), problem: Some("connecting".into()), ..Outline::default() };
        let (link, outline) = (Link::default(), Mutex::new(Arc::new(outline)));
        let node = Arc::new(Node { name: name.into(), link, feed: self.sources.add(), outline });
        let (theirs, launcher, order, sources) =
            (Arc::clone(&node), self.launcher.clone(), self.order.clone(), self.sources.clone());
        let reader =
            thread::Builder::new().name("node".into()).spawn(move || theirs.follow(&launcher, &order, &sources));
        nodes.push((node, reader.context(NO_THREAD)?));
        Ok(())
    }

    fn compare(&self) {
        let nodes: Vec<_> = lock(&self.nodes).iter().map(|(node, _)| Arc::clone(node)).collect();
        let outlines: Vec<_> = nodes.iter().map(|node| Arc::clone(&lock(&node.outline))).collect();
        let shown = self.sources.cluster();
        if shown.outlines.len() == outlines.len()
            && shown.outlines.iter().zip(&outlines).all(|(a, b)| Arc::ptr_eq(a, b))
        {
            return;
        }
        let cluster = Cluster::of(outlines);
        for (source, node) in nodes.iter().enumerate() {
            node.feed.change(|history| history.medians = cluster.medians_in(source).collect());
        }
        self.sources.show(cluster);
    }

    fn request(&self, source: usize, request: &ScreenRequest) {
        let Some(node) = lock(&self.nodes).get(source).map(|(node, _)| Arc::clone(node)) else { return };
        if *request != ScreenRequest::Load && !node.link.send(request) {
            let failure = format!("{} is not connected, so nothing was asked of it.", node.name);
            node.feed.update(match request {
                ScreenRequest::Release { .. } => {
                    Update::Release(ReleaseProgress::Over { text: String::new(), failure: Some(failure) })
                }
                _ => Update::notice(INSPECT_TOPIC, failure),
            });
        }
    }
}

impl Node {
    fn follow(&self, launcher: &Launcher, order: &Order, sources: &Sources) {
        let (mut outline_due, mut connected, mut thinned) = (Instant::now(), Instant::now(), Time::ZERO);
        self.link.keep_connected((launcher, &self.name), order, |event| match event {
            Ok(Event::Connected) => {
                (connected, thinned) = (Instant::now(), Time::ZERO);
                self.feed.replace(History::default(), false);
            }
            Ok(Event::Message(update)) => {
                self.feed.update(update);
                if Instant::now() < outline_due && lock(&self.outline).problem.is_none() {
                    return;
                }
                let nodes = sources.cluster().outlines.len().max(1);
                self.feed.change(|history| {
                    history.age();
                    if history.now - thinned >= Time::seconds(60) {
                        thinned = history.now;
                        history.thin_to((POINTS / nodes).max(FEWEST_POINTS));
                    }
                    *lock(&self.outline) = Arc::new(Outline::of_node(&self.name, history));
                });
                // The findings of all nodes together may take only so much time.
                let is_new = connected.elapsed() < Duration::from_secs(2);
                outline_due =
                    Instant::now() + if is_new { ROUND } else { Duration::from_millis(60 * nodes as u64).max(ROUND) };
            }
            Ok(Event::Slow(silence)) => self.set_problem(format!("slow: no answer for {} s", silence.as_secs()), true),
            Err(error) => self.set_problem(format!("{error:#}"), false),
        });
    }

    /// The last figures of a node that is only slow still count.
    fn set_problem(&self, problem: String, keeps_figures: bool) {
        let mut outline = lock(&self.outline);
        if outline.problem.as_ref() != Some(&problem) {
            let known = if keeps_figures {
                Outline::clone(&outline)
            } else {
                Outline { node: self.name.clone(), ..Outline::default() }
            };
            *outline = Arc::new(Outline { problem: Some(problem), ..known });
        }
    }
}
