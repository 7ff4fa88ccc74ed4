//! What `model` and `workspace` were made of, as a flame graph: by stack, or by module.

use std::fmt::Write;

use anyhow::ensure;

use super::view::{by_importance, in_depth};
use crate::{
    history::{
        History,
        module_tree::{Branch, ModuleTree, ROLES, live},
    },
    model::{
        record::{Detail, Memory, Place},
        text::printable,
        units::Bytes,
    },
};

const MOST_PROCESSES: usize = 16;
const DEEPEST: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum By {
    Stack,
    Module,
}

/// A box of the graph. Each is followed by those inside it, which add up to no more than it.
pub struct Flame {
    pub depth: usize,
    pub label: String,
    pub aside: String,
    pub bytes: Bytes,
    /// For a module, in the order of `ROLES`.
    pub roles: Option<[Bytes; 4]>,
}

/// Empty where the detail has nothing of the kind.
pub fn flames(detail: &Detail, by: By) -> Vec<Flame> {
    match by {
        By::Stack => by_stack(detail),
        By::Module => ModuleTree::of([Some(detail)]).rows(|_| true).into_iter().map(of_branch).collect(),
    }
}

fn of_branch((depth, branch): (usize, &Branch<1>)) -> Flame {
    let roles = branch.sides[0].and_then(|held| held.roles);
    Flame { depth, label: branch.label.clone(), aside: branch.aside.clone(), bytes: branch.size(), roles }
}

fn by_stack(detail: &Detail) -> Vec<Flame> {
    let flame = |depth: usize, place: &Place, bytes: Bytes| {
        let has_both = place.line > 0 && !place.function.is_empty();
        let label = if has_both { format!("{} ({place})", place.function) } else { place.to_string() };
        Flame { depth, label, aside: place.file.clone(), bytes, roles: None }
    };
    let mut flames = Vec::new();
    // Whole stacks are known for PyTorch's blocks alone. Where those are the smaller part, the lines say more.
    let in_stacks: Bytes = detail.stacks.iter().filter(|frame| frame.depth == 0).map(|frame| frame.bytes).sum();
    if in_stacks.0 > detail.lines.iter().map(|line| line.bytes).sum::<Bytes>().0 / 2 {
        flames.extend(detail.stacks.iter().map(|frame| flame(frame.depth as usize, &frame.place, frame.bytes)));
    } else {
        for line in &detail.lines {
            flames.push(flame(0, &line.place, line.bytes));
            flames.extend(line.inner.iter().map(|(place, bytes)| flame(1, place, *bytes)));
        }
    }
    let rest = live(detail) - flames.iter().filter(|it| it.depth == 0).map(|it| it.bytes).sum();
    if rest > Bytes::ZERO && !flames.is_empty() {
        flames.push(Flame {
            depth: 0,
            label: "(other or unknown)".into(),
            aside: String::new(),
            bytes: rest,
            roles: None,
        });
    }
    flames
}

/// For flame-graph tools: a line for each stack, with its frames from the outermost, and then its bytes.
pub fn folded(history: &History, pids: &[u32], by: By) -> anyhow::Result<String> {
    let everyone = by_importance(history, &history.scene_last_held());
    let mut graphs = Vec::new();
    for view in in_depth(history, &everyone, pids, MOST_PROCESSES) {
        for memory in view.gpus().map(|(device, _)| Memory::Gpu(device)) {
            let flames = view.fullest(memory).map(|(detail, _)| flames(detail, by)).filter(|it| !it.is_empty());
            graphs.extend(flames.map(|flames| (format!("PID {} on {memory}", view.process.pid), flames)));
        }
    }
    let (what, needs) = match by {
        By::Stack => ("stacks", "a job that allocates on a GPU"),
        By::Module => ("modules", "a job that runs a torch.nn.Module on a GPU"),
    };
    ensure!(!graphs.is_empty(), "the recording has no {what}; they come from `vramscope run` or `attach`, on {needs}");
    let mut text = String::new();
    for (name, flames) in &graphs {
        fold(&mut text, Some(name.as_str()).filter(|_| graphs.len() > 1), flames);
    }
    Ok(text)
}

fn fold(text: &mut String, root: Option<&str>, flames: &[Flame]) {
    let mut path: Vec<String> = root.into_iter().map(String::from).collect();
    let base = path.len();
    for (index, flame) in flames.iter().enumerate().filter(|(_, flame)| flame.depth < DEEPEST) {
        path.truncate(base + flame.depth);
        path.push(printable(&flame.label).replace(';', ","));
        let inside = flames[index + 1..].iter().take_while(|it| it.depth > flame.depth);
        let own = flame.bytes - inside.filter(|it| it.depth == flame.depth + 1).map(|it| it.bytes).sum();
        let parts = match flame.roles.filter(|_| own == flame.bytes) {
            Some(roles) => ROLES.map(|role| format!(";{role}")).into_iter().zip(roles).collect(),
            None => vec![(String::new(), own)],
        };
        for (role, bytes) in parts.into_iter().filter(|(_, bytes)| *bytes > Bytes::ZERO) {
            let _ = writeln!(text, "{}{role} {}", path.join(";"), bytes.0);
        }
    }
}
