//! The Python statements that free an entry of an inspection. Every output takes them from here.

use crate::model::{
    pools::{POOLS, Usage},
    record::{Detail, Name, Process, Reference, ReferenceKind},
};

const ANY_ITEM: &str = "[*]";
/// `%reset` forgets the shell's own copies of `_`, `__` and `___`, which keep the last three outputs alive.
pub const CLEAR_OUTPUTS: &str =
    "%reset -f out, and on a new line get_ipython().user_ns_hidden.update(_='', __='', ___='')";

/// One statement that drops a name.
#[derive(PartialEq)]
enum Statement {
    /// `del` of this target. Neighbouring ones are joined into one `del`.
    Delete(String),
    Other(String),
}

fn statement(name: &Name) -> Option<Statement> {
    let expression = name.expression.as_str();
    let root = expression.split(['.', '[']).next().unwrap_or_default();
    let other = |text: &str| Statement::Other(text.into());
    Some(match name.kind {
        // These have no name to drop: a call that follows frees them.
        ReferenceKind::Garbage | ReferenceKind::Ipc | ReferenceKind::Native | ReferenceKind::Uninspected => {
            return None;
        }
        _ if name.is_ipython_output() => other(CLEAR_OUTPUTS),
        // The exception and its traceback lead to each other, so all three must go.
        _ if expression.starts_with("sys.last_") => other("sys.last_value = sys.last_traceback = sys.last_exc = None"),
        // The prompt keeps its last result in `builtins`, where `del _` does not reach.
        _ if root == "builtins" && expression.split(['.', '[']).nth(1) == Some("_") => {
            other("import builtins; builtins._ = None")
        }
        ReferenceKind::Cache => other(&format!("{expression}.cache_clear()")),
        // Only the innermost container is known to be one that can be cleared.
        _ if expression.ends_with(ANY_ITEM) => {
            other(&format!("{}.clear()", &expression[..expression.len() - ANY_ITEM.len()]))
        }
        // `del items[3]` would renumber the items after it, which the job and the other names rely on.
        _ if ends_in_index(expression) => other(&format!("{expression} = None")),
        _ => Statement::Delete(expression.into()),
    })
}

/// What is to be said of a name that no statement drops.
pub fn instead_of_dropping(name: &Name) -> Option<String> {
    Some(match name.expression.as_str() {
        "<temporary>" => "It goes when the statement that is running ends".into(),
        "<loop>" => "It goes when the loop over that generator ends".into(),
        "sys.exception()" => "It goes when the except block ends: retry after the block, not inside it".into(),
        "self" if name.function.is_some() => "It goes when that method returns".into(),
        _ if name.kind == ReferenceKind::Cache && name.through.is_none() && !name.is_ipython_output() => {
            "It is in a compiler's cache, which is not to be changed by hand".into()
        }
        _ => return None,
    })
}

/// The advice for an entry that only a framework's own caches lead to.
pub fn for_frameworks_caches(reference: &Reference) -> Option<&'static str> {
    let names = || reference.names.iter().chain(&reference.also);
    names().next()?;
    let holds_it = |(start, _): &(&str, &str)| {
        names().all(|name| name.kind == ReferenceKind::Cache && name.expression.starts_with(start))
    };
    POOLS.iter().filter_map(|row| row.caches).find(holds_it).map(|(_, advice)| advice)
}

fn ends_in_index(expression: &str) -> bool {
    let subscript = expression.strip_suffix(']').and_then(|rest| rest.rsplit_once('['));
    subscript.is_some_and(|(_, index)| index.parse::<i64>().is_ok())
}

/// What frees all these entries, in the order in which it must be done: `del first, second; gc.collect()`.
pub fn steps(references: &[&Reference]) -> String {
    // Names in one scope are dropped together: globals under `None`, and locals under their function.
    let mut scopes: Vec<(Option<String>, Vec<Statement>)> = Vec::new();
    let names = || references.iter().flat_map(|reference| &reference.names);
    for (scope, statement) in names().filter_map(|name| Some((name.scope(), statement(name)?))) {
        match scopes.iter_mut().find(|(other, _)| *other == scope) {
            Some((_, statements)) if statements.contains(&statement) => {}
            Some((_, statements)) => statements.push(statement),
            None => scopes.push((scope, vec![statement])),
        }
    }
    let mut steps: Vec<_> = scopes.into_iter().map(|(scope, statements)| in_scope(scope, statements)).collect();

    let any = |test: fn(&Reference) -> bool| references.iter().any(|reference| test(reference));
    if any(|it| it.frozen) {
        steps.push("gc.unfreeze()".into());
    }
    if any(|it| it.frozen || it.needs_collect || it.kind == ReferenceKind::Garbage)
        || names().any(|name| name.kind == ReferenceKind::Garbage)
    {
        steps.push("gc.collect()".into());
    }
    if any(|it| it.sent || it.kind == ReferenceKind::Ipc) {
        steps.push("torch.cuda.ipc_collect(), once the receiving process has dropped them".into());
    }
    steps.join("; ")
}

fn in_scope(scope: Option<String>, statements: Vec<Statement>) -> String {
    let (mut deleted, mut others) = (Vec::new(), Vec::new());
    for statement in statements {
        match statement {
            Statement::Delete(target) => deleted.push(target),
            Statement::Other(text) => others.push(text),
        }
    }
    // `del` comes last, since another statement may go through a name that it removes. For the same reason, a
    // target inside another target is left out.
    let outermost =
        deleted.iter().filter(|inner| !deleted.iter().any(|outer| outer != *inner && is_within(inner, outer)));
    let targets: Vec<_> = outermost.map(String::as_str).collect();
    others.extend((!targets.is_empty()).then(|| format!("del {}", targets.join(", "))));
    let code = others.join("; ");
    let each = if code.contains(ANY_ITEM) { " for every [*]" } else { "" };
    format!("{code}{each}{}", scope.map(|scope| format!(" {scope}")).unwrap_or_default())
}

/// Whether `inner` is `outer` itself, or an attribute or item somewhere inside it.
fn is_within(inner: &str, outer: &str) -> bool {
    inner.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
}

/// Whether the statement that drops `dropped` also drops `other`.
pub fn also_drops(dropped: &Name, other: &Name) -> bool {
    // Where one side has `[*]`, it may stand for any item that the other side spells out.
    let folded = |expression: &str| {
        let mut pieces = expression.split('[');
        let head = pieces.next().unwrap_or_default().to_owned();
        pieces.fold(head, |all, piece| format!("{all}{ANY_ITEM}{}", piece.split_once(']').map_or("", |(_, rest)| rest)))
    };
    let (outer, inner) = (dropped.expression.trim_end_matches(ANY_ITEM), other.expression.as_str());
    let has_wildcard = outer.contains(ANY_ITEM) || inner.contains(ANY_ITEM);
    dropped.scope() == other.scope()
        && if has_wildcard { is_within(&folded(inner), &folded(outer)) } else { is_within(inner, outer) }
}

/// The calls that give freed bytes back to the driver, for the pools that this process has.
pub fn release_calls(process: &Process, detail: &Detail) -> Option<String> {
    // No Python name leads into an arena.
    let rows = detail.pools.iter().map(|pool| pool.allocator.row()).filter(|row| row.usage != Usage::Arena);
    rows.filter_map(|row| row.release_in(process)).map(str::to_owned).reduce(|all, call| format!("{all} and {call}"))
}

#[cfg(test)]
mod tests {
    use super::{ReferenceKind::*, *};
    use crate::findings::fixture::{held_by, name};

    #[test]
    fn each_kind_of_name_gets_the_statement_that_drops_it() {
        for (kind, expression, wanted) in [
            (Variable, "adam", "del adam"),
            (Variable, "session['state']", "del session['state']"),
            (Variable, "history[3]", "history[3] = None"),
            (Variable, "items[*][*]", "items[*].clear() for every [*]"),
            (Variable, "ensemble[*].last_seen", "del ensemble[*].last_seen for every [*]"),
            (Variable, "builtins._", "import builtins; builtins._ = None"),
            (Variable, "_", "del _"),
            (Variable, "Output[0].x", "del Output[0].x"),
            (Autograd, "score", "del score"),
            (Cache, "trainable", "trainable.cache_clear()"),
            (Cache, "_lookup", "_lookup.cache_clear()"),
            (Cache, "Out[7]", CLEAR_OUTPUTS),
            (Cache, "_7", CLEAR_OUTPUTS),
            (Traceback, "sys.last_value", "sys.last_value = sys.last_traceback = sys.last_exc = None"),
            (Traceback, "saved", "del saved"),
            (Garbage, "Scorer", "gc.collect()"),
        ] {
            assert_eq!(steps(&[&held_by(1, [name(kind, expression)])]), wanted);
        }
    }

    #[test]
    fn names_go_first_each_in_its_scope_and_then_the_calls() {
        let local = Name { function: Some("serve".into()), thread: Some("Thread-1".into()), ..name(Local, "open[*]") };
        let first = Reference { frozen: true, ..held_by(1, [name(Variable, "a"), name(Variable, "b"), local]) };
        let second = Reference { sent: true, ..held_by(1, [name(Variable, "a.x"), name(Variable, "b")]) };
        assert_eq!(
            steps(&[&first, &second]),
            "del a, b; open.clear() in serve() on Thread-1; gc.unfreeze(); gc.collect(); \
             torch.cuda.ipc_collect(), once the receiving process has dropped them"
        );
    }

    #[test]
    fn dropping_a_name_drops_what_is_inside_it_and_nothing_beside_it() {
        for (dropped, other, wanted) in [
            ("state", "state.model", true),
            ("nets[*]", "nets['live']", true),
            ("nets[0]", "nets[*]", true),
            ("nets[0]", "nets[1]", false),
            ("net", "net2", false),
            ("nets[*].last_seen", "nets[*]", false),
        ] {
            assert_eq!(also_drops(&name(Variable, dropped), &name(Variable, other)), wanted, "{dropped}, {other}");
        }
    }
}
