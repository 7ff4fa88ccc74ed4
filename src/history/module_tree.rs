//! The modules of one or more details as one tree, in which every branch is the sum of those under it.

use std::{cmp::Reverse, collections::BTreeMap};

use crate::model::{
    record::{Detail, ModuleUse},
    units::Bytes,
};

/// What a module's bytes are to it, in the order of [`Held::roles`].
pub const ROLES: [&str; 4] = ["weights", "gradients", "optimizer", "activations"];

/// Deeper modules are left inside their ancestors.
const DEEPEST: usize = 48;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Held {
    pub total: Bytes,
    /// `None` for the bytes outside any module.
    pub roles: Option<[Bytes; 4]>,
}

impl Held {
    fn of(roles: [Bytes; 4]) -> Self {
        Self { total: roles.into_iter().sum(), roles: Some(roles) }
    }
}

#[derive(Debug)]
pub struct Branch<const SIDES: usize> {
    /// The module's whole name. That of what a module holds beside its children ends in a dot.
    pub name: String,
    /// Its name below the branch above. Modules that only wrap one other share a branch, as in `model.layers.*`.
    pub label: String,
    /// Enough of its name to stand alone in a sentence.
    pub short_name: String,
    /// Its class, how many modules it stands for, and whether it is compiled.
    pub aside: String,
    pub is_compiled: bool,
    /// `None` on a side whose modules are not known.
    pub sides: [Option<Held>; SIDES],
    /// The largest first.
    pub children: Vec<Self>,
}

/// A branch, and how many are above it.
pub type Row<'a, const SIDES: usize> = (usize, &'a Branch<SIDES>);

impl<const SIDES: usize> Branch<SIDES> {
    pub fn sizes(&self) -> [Option<Bytes>; SIDES] {
        self.sides.map(|side| side.map(|held| held.total))
    }

    /// On the side where it is largest.
    pub fn size(&self) -> Bytes {
        self.sizes().into_iter().max().flatten().unwrap_or_default()
    }

    /// It stands for the bytes that are in no module.
    pub fn is_outside(&self) -> bool {
        self.name == "."
    }

    fn leaf(name: String, label: &str, short_name: String, sides: [Option<Held>; SIDES]) -> Self {
        let (label, aside) = (label.into(), String::new());
        Self { name, label, short_name, aside, is_compiled: false, sides, children: Vec::new() }
    }
}

#[derive(Debug, Default)]
pub struct ModuleTree<const SIDES: usize> {
    /// The outermost modules, the largest first, and then what is outside them all. Empty if no side has a module.
    pub roots: Vec<Branch<SIDES>>,
}

impl<const SIDES: usize> ModuleTree<SIDES> {
    pub fn of(sides: [Option<&Detail>; SIDES]) -> Self {
        let index = Index::of(sides);
        let mut roots = index.branches(None, 0);
        let outside = std::array::from_fn(|side| {
            let inside: Bytes = roots.iter().filter_map(|root| root.sizes()[side]).sum();
            Some(Held { total: live(sides[side].filter(|_| index.is_known[side])?) - inside, roles: None })
        });
        let outside = Branch::leaf(".".into(), "(outside any module)", "no module".into(), outside);
        if !roots.is_empty() && outside.size() > Bytes::ZERO {
            roots.push(outside);
        }
        Self { roots }
    }

    /// Each branch before its children, which are listed if it `is_open`.
    pub fn rows(&self, is_open: impl Fn(&Branch<SIDES>) -> bool) -> Vec<Row<'_, SIDES>> {
        let (mut rows, mut waiting) = (Vec::new(), self.roots.iter().rev().map(|root| (0, root)).collect::<Vec<_>>());
        while let Some((depth, branch)) = waiting.pop() {
            rows.push((depth, branch));
            if is_open(branch) {
                waiting.extend(branch.children.iter().rev().map(|child| (depth + 1, child)));
            }
        }
        rows
    }

    /// The largest root, its largest child, and so on.
    pub fn heaviest(&self) -> impl Iterator<Item = &Branch<SIDES>> {
        std::iter::successors(self.roots.first(), |branch| branch.children.first())
    }

    /// The rows that weigh most, with all that are above them. None weighs nothing.
    pub fn top(&self, most: usize, weight: impl Fn(&Branch<SIDES>) -> Bytes) -> Vec<Row<'_, SIDES>> {
        fn rank<const SIDES: usize>(branch: &Branch<SIDES>, weight: &impl Fn(&Branch<SIDES>) -> Bytes) -> Bytes {
            branch.children.iter().map(|child| rank(child, weight)).fold(weight(branch), Bytes::max)
        }
        let mut ranked: Vec<_> =
            self.rows(|_| true).into_iter().map(|row| (rank(row.1, &weight), row)).zip(0..).collect();
        ranked.retain(|((rank, _), _)| *rank > Bytes::ZERO);
        ranked.sort_by_key(|((rank, _), _)| Reverse(*rank));
        ranked.truncate(most);
        ranked.sort_by_key(|(_, place): &(_, usize)| *place);
        ranked.into_iter().map(|((_, row), _)| row).collect()
    }

    /// Branches that do not overlap, the largest first. One is split where a child has a third of it or more.
    pub fn parts(&self) -> Vec<&Branch<SIDES>> {
        let is_split = |branch: &Branch<SIDES>| {
            let is_root = !branch.name.contains('.');
            branch.children.first().is_some_and(|child| is_root || child.size().0 >= branch.size().0 / 3)
        };
        let mut parts: Vec<_> = self.rows(is_split).into_iter().map(|(_, it)| it).filter(|it| !is_split(it)).collect();
        parts.sort_by_key(|part| Reverse(part.size()));
        parts
    }

    /// A sentence, if any module is compiled.
    pub fn about_compiled(&self) -> Option<String> {
        let rows = self.rows(|branch| !branch.is_compiled);
        let mut units = rows.iter().filter(|(_, branch)| branch.is_compiled);
        let first = &units.next()?.1.short_name;
        let subject = match units.count() {
            0 => format!("{first} is compiled"),
            more => format!("{first} and {more} more are compiled"),
        };
        Some(format!("{subject}: activations are known by compiled unit, not by the modules inside."))
    }
}

/// `model` and `workspace`, which is what modules split.
pub fn live(detail: &Detail) -> Bytes {
    detail.sample.bands.model_and_workspace()
}

struct Index<'a, const SIDES: usize> {
    is_known: [bool; SIDES],
    modules: BTreeMap<&'a str, (&'a ModuleUse, [[Bytes; 4]; SIDES])>,
    /// Each module is under the nearest of its ancestors that is listed.
    children: BTreeMap<Option<&'a str>, Vec<&'a str>>,
}

impl<'a, const SIDES: usize> Index<'a, SIDES> {
    fn of(sides: [Option<&'a Detail>; SIDES]) -> Self {
        let mut modules = BTreeMap::new();
        for (side, detail) in sides.into_iter().enumerate() {
            for module in detail.iter().flat_map(|detail| detail.modules.iter().flatten()) {
                let (_, held) = modules.entry(module.name.as_str()).or_insert((module, [[Bytes::ZERO; 4]; SIDES]));
                held[side] = [module.weights, module.gradients, module.optimizer, module.activations];
            }
        }
        let mut children = BTreeMap::<_, Vec<_>>::new();
        for &name in modules.keys() {
            let mut ancestors = name.rmatch_indices('.').take(DEEPEST).map(|(dot, _)| &name[..dot]);
            children.entry(ancestors.find(|it| modules.contains_key(it))).or_default().push(name);
        }
        let is_known = sides.map(|side| side.is_some_and(|it| it.modules.is_some() || live(it) == Bytes::ZERO));
        Self { is_known, modules, children }
    }

    fn branches(&self, parent: Option<&'a str>, depth: usize) -> Vec<Branch<SIDES>> {
        let names = self.children.get(&parent).filter(|_| depth < DEEPEST).into_iter().flatten();
        let mut branches: Vec<_> = names.map(|name| self.branch(name, parent, depth)).collect();
        branches.retain(|branch| branch.size() > Bytes::ZERO);
        branches.sort_by_key(|branch| Reverse(branch.size()));
        branches
    }

    fn branch(&self, name: &'a str, parent: Option<&str>, depth: usize) -> Branch<SIDES> {
        let (module, roles) = self.modules[name];
        let sides = std::array::from_fn(|side| self.is_known[side].then(|| Held::of(roles[side])));
        let label = &name[parent.map_or(0, |parent| parent.len() + 1)..];
        let mut children = self.branches(Some(name), depth + 1);
        let rest = std::array::from_fn(|side| {
            let mut left = sides[side]?.roles?;
            for taken in children.iter().filter_map(|child| child.sides[side]?.roles) {
                left.iter_mut().zip(taken).for_each(|(left, taken)| *left -= taken);
            }
            Some(Held::of(left))
        });
        let own_label = if module.compiled { "(compiled code)" } else { "(itself)" };
        let rest = Branch::leaf(format!("{name}."), own_label, format!("{} itself", module.short_name()), rest);
        if rest.size() == Bytes::ZERO && children.len() == 1 && parent.is_some() && !module.compiled {
            let only = children.remove(0);
            return Branch { label: format!("{label}.{}", only.label), ..only };
        }
        if rest.size() > Bytes::ZERO && !children.is_empty() {
            children.insert(children.partition_point(|child| child.size() >= rest.size()), rest);
        }
        let asides = [
            module.compiled.then(|| "compiled".to_owned()),
            (module.count > 1).then(|| format!("{} ×", module.count)).filter(|_| !module.class.is_empty()),
            Some(module.class.clone()).filter(|class| !class.is_empty() && class != label),
        ];
        Branch {
            aside: asides.into_iter().flatten().collect::<Vec<_>>().join(" "),
            is_compiled: module.compiled,
            children,
            ..Branch::leaf(name.into(), label, module.short_name().into(), sides)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        bands::{Band, Bands},
        record::Sample,
    };

    fn detail(workspace: u64, modules: &[(&str, u64)]) -> Detail {
        let module = |&(name, size): &(&str, u64)| ModuleUse {
            name: name.into(),
            activations: Bytes(size),
            ..ModuleUse::default()
        };
        let sample = Sample { bands: Bands::only(Band::Workspace, Bytes(workspace)), ..Sample::default() };
        Detail { sample, modules: Some(modules.iter().map(module).collect()), ..Detail::default() }
    }

    fn net(mix: u64, act: u64) -> Detail {
        let (feed, all) = (act + 120, mix + act + 120);
        detail(
            all + 75,
            &[
                ("Net", all + 70),
                ("Net.blocks", all),
                ("Net.blocks.*", all),
                ("Net.blocks.*.feed", feed),
                ("Net.blocks.*.feed.act", act),
                ("Net.blocks.*.feed.up", 60),
                ("Net.blocks.*.feed.down", 60),
                ("Net.blocks.*.mix", mix),
            ],
        )
    }

    fn outline<const SIDES: usize>(rows: &[Row<SIDES>]) -> Vec<String> {
        rows.iter().map(|(depth, it)| format!("{}{} {}", " ".repeat(*depth), it.label, it.size().0)).collect()
    }

    #[test]
    fn wrappers_share_a_row_and_every_branch_is_the_sum_of_those_under_it() {
        let tree = ModuleTree::of([Some(&net(40, 65))]);
        let rows = [
            "Net 295",
            " blocks.* 225",
            "  feed 185",
            "   act 65",
            "   down 60",
            "   up 60",
            "  mix 40",
            " (itself) 70",
            "(outside any module) 5",
        ];
        assert_eq!(outline(&tree.rows(|_| true)), rows);
        assert_eq!(tree.heaviest().last().unwrap().name, "Net.blocks.*.feed.act");
    }

    #[test]
    fn a_module_that_is_spread_evenly_is_one_part() {
        let parts = |act| {
            let detail = detail(
                0,
                &[
                    ("Net", 90 + act),
                    ("Net.feed", 90 + act),
                    ("Net.feed.act", act),
                    ("Net.feed.a", 30),
                    ("Net.feed.b", 30),
                    ("Net.feed.c", 30),
                ],
            );
            ModuleTree::of([Some(&detail)]).parts().iter().map(|it| it.short_name.clone()).collect::<Vec<_>>()
        };
        assert_eq!(parts(30), ["Net.feed"]);
        assert_eq!(parts(300), ["feed.act", "feed.a", "feed.b", "feed.c"]);
    }

    #[test]
    fn changes_that_cancel_out_keep_the_branches_above_them() {
        let tree = ModuleTree::of([Some(&net(40, 65)), Some(&net(90, 15))]);
        let change = |it: &Branch<2>| Bytes(it.sizes()[0].unwrap().0.abs_diff(it.sizes()[1].unwrap().0));
        assert_eq!(outline(&tree.top(9, change)), ["Net 295", " blocks.* 225", "  feed 185", "   act 65", "  mix 90"]);
    }

    #[test]
    fn a_side_with_memory_and_no_modules_is_unknown_and_an_empty_one_is_zero() {
        let bare = |size| Detail { modules: None, ..detail(size, &[]) };
        let tree = ModuleTree::of([Some(&net(40, 65)), Some(&bare(9)), Some(&bare(0))]);
        assert_eq!(tree.roots[0].sizes(), [Some(Bytes(295)), None, Some(Bytes::ZERO)]);
    }
}
