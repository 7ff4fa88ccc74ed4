//! How each thing that an object holds is written in Python, and whether the job can drop it by itself.
//!
//! A name is used in advice, so it must be an expression that gives the thing, and `del` of it must work. Where that is
//! not certain, or the name may be data, the thing gets no name, and goes by that of its holder.

use super::{
    classes::Class,
    limits::{Map, Set},
    names::{ANY_ITEM, PRIVATE, Step},
    objects::{Flag, Object, Python, Type},
    privacy::{self, MOST_SIBLINGS, is_identifier},
    vocabulary::Vocabulary,
};

const MOST_OUTPUTS: usize = 16;

/// What an object is to the name that leads to it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Style {
    Plain,
    /// The name cannot be continued into it.
    End,
    /// The dict of an instance of the class at this address.
    Attributes(u64),
    ModuleAttributes(u64),
    /// The dict of a class whose metaclass is at this address.
    ClassAttributes(u64),
    Submodules,
    /// IPython's `Out`.
    Outputs,
    /// The cell of a running function's variable.
    Variable,
    /// A `staticmethod` or a `classmethod`, whose name gives the function in it.
    WrappedMethod,
}

pub struct Spelling<'heap> {
    pub target: Object<'heap>,
    /// `None` where the target goes by its holder's own name, as an instance's dict does.
    pub step: Option<Step>,
    /// The job can `del` it.
    pub droppable: bool,
    pub style: Style,
}

impl<'heap> Spelling<'heap> {
    fn droppable(target: Object<'heap>, step: String, style: Style) -> Self {
        Self { target, step: Some(step.into()), droppable: true, style }
    }

    fn same_name(target: Object<'heap>, style: Style) -> Self {
        Self { target, step: None, droppable: false, style }
    }
}

/// How a class changes the meaning of the syntax for its instances.
#[derive(Default)]
struct Overrides<'heap> {
    /// It has a say in what is deleted from them, as a frozen dataclass or a model's output has.
    deleting: bool,
    /// It has its own `__getattribute__`.
    reading_attributes: bool,
    /// It has its own `__getitem__` or `clear`.
    reading_items: bool,
    /// The names of its properties and the like, which hide an instance's own attribute.
    hiding: Set<&'heap str>,
}

pub struct Speller<'a, 'heap> {
    python: Python<'heap>,
    vocabulary: &'a Vocabulary<'a, 'heap>,
    overrides: Map<u64, Overrides<'heap>>,
}

impl<'a, 'heap> Speller<'a, 'heap> {
    pub fn new(python: Python<'heap>, vocabulary: &'a Vocabulary<'a, 'heap>) -> Self {
        Self { python, vocabulary, overrides: Map::default() }
    }

    /// Spells those of the object's referents that `matters` accepts. The rest of them have the returned step, if
    /// any, which is droppable or not.
    pub fn spell(
        &mut self,
        object: Object<'heap>,
        class: Class,
        style: Style,
        matters: impl Fn(Object) -> bool,
        out: &mut Vec<Spelling<'heap>>,
    ) -> Option<(Step, bool)> {
        let (python, kind) = (self.python, object.kind());
        let items = || python.items(object).filter(|&(_, value)| matters(value));
        let overrides = self.overrides.entry(kind.address()).or_insert_with(|| Overrides::of(kind, python));
        let (reads_attributes, reads_items) = (overrides.reading_attributes, overrides.reading_items);
        match (class, style) {
            (Class::Dict, Style::Attributes(_) | Style::ModuleAttributes(_) | Style::ClassAttributes(_)) => {
                self.attributes(items(), style, out);
                return None;
            }
            (Class::Dict, Style::Submodules) => {
                out.extend(self.allowed(items()).into_iter().map(|(name, target)| {
                    let step =
                        name.filter(|name| is_identifier(name)).map_or(ANY_ITEM, |name| format!(".{name}").into());
                    Spelling { target, step: Some(step), droppable: false, style: Style::Plain }
                }));
                return None;
            }
            (_, Style::WrappedMethod) => {
                out.extend(object.member("__func__").map(|function| Spelling::same_name(function, Style::Plain)));
                return None;
            }
            (Class::Dict | Class::Collection | Class::Other | Class::Type, _) if overrides.deleting => return None,
            (Class::Dict, _) if !reads_items => {
                self.keys(&items().take(MOST_OUTPUTS + 1).collect::<Vec<_>>(), style, out);
            }
            (
                Class::Dict
                | Class::Collection
                | Class::Tuple
                | Class::Other
                | Class::Type
                | Class::Module
                | Class::ParallelModule
                | Class::Function
                | Class::LruCache,
                _,
            ) => {}
            // A tensor or an optimizer is dropped whole, and nobody reaches into a closure or a frame.
            _ => return None,
        }
        let first_attribute = out.len();
        if let Some(own) = object.as_type() {
            out.extend(own.dict().map(|dict| Spelling::same_name(dict, Style::ClassAttributes(kind.address()))));
            for (base, step) in own.base_attributes().into_iter().zip([".__base__", ".__bases__"]) {
                out.extend(base.map(|target| Spelling {
                    target,
                    step: Some(step.into()),
                    droppable: false,
                    style: Style::Plain,
                }));
            }
        } else {
            let style = if class.is_module() { Style::ModuleAttributes } else { Style::Attributes }(kind.address());
            let dict = python.dict_of(object);
            out.extend(dict.map(|dict| Spelling::same_name(dict, style)));
            if class != Class::Function {
                self.attributes(python.inline_attributes(object).filter(|&(_, value)| matters(value)), style, out);
                self.slots(object, |value| matters(value) && Some(value) != dict, out);
            }
        }
        if reads_attributes {
            out[first_attribute..].iter_mut().for_each(|it| *it = Spelling::same_name(it.target, Style::End));
        }
        let has_items = matches!(class, Class::Dict | Class::Collection | Class::Tuple) && !reads_items;
        has_items.then_some((ANY_ITEM, class != Class::Tuple))
    }

    /// Each value with its name, if that may be written down.
    fn allowed(
        &self,
        items: impl Iterator<Item = (Object<'heap>, Object<'heap>)>,
    ) -> Vec<(Option<String>, Object<'heap>)> {
        let items: Vec<_> = items.map(|(name, value)| (self.python.text(name).unwrap_or_default(), value)).collect();
        let allowed = self.vocabulary.allows_each(&items.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>());
        items.into_iter().zip(allowed).map(|((name, value), allowed)| (allowed.then_some(name), value)).collect()
    }

    fn attributes(
        &self,
        items: impl Iterator<Item = (Object<'heap>, Object<'heap>)>,
        style: Style,
        out: &mut Vec<Spelling<'heap>>,
    ) {
        let (Style::Attributes(owner) | Style::ModuleAttributes(owner) | Style::ClassAttributes(owner)) = style else {
            return;
        };
        let is_direct = |name: &str| is_identifier(name) && !self.overrides[&owner].hiding.contains(name);
        out.extend(self.allowed(items).into_iter().map(|(name, target)| match (style, name.as_deref()) {
            (Style::ModuleAttributes(_), Some("_parameters" | "_buffers")) => Spelling::same_name(target, Style::End),
            // What `torch.jit.trace` returns is a shell around this.
            (Style::ModuleAttributes(_), Some("_actual_script_module")) => Spelling::same_name(target, Style::Plain),
            (Style::ModuleAttributes(_), Some("_modules")) => Spelling::same_name(target, Style::Submodules),
            (Style::ClassAttributes(_), Some(name)) if is_direct(name) => {
                Spelling::droppable(target, format!(".{name}"), style_in_class(target))
            }
            // A class may be a root, and then there is no name before this one to fall back on.
            (Style::ClassAttributes(_), _) => Spelling::droppable(target, format!(".{PRIVATE}"), Style::End),
            (_, Some(name)) if is_direct(name) => Spelling::droppable(target, format!(".{name}"), Style::Plain),
            (_, Some(name)) => Spelling::droppable(target, format!(".__dict__['{name}']"), Style::Plain),
            (_, None) => Spelling::same_name(target, Style::End),
        }));
    }

    fn slots(&self, object: Object<'heap>, matters: impl Fn(Object<'heap>) -> bool, out: &mut Vec<Spelling<'heap>>) {
        let hiding = &self.overrides[&object.kind().address()].hiding;
        for member in object.members().filter(|member| matters(member.value)) {
            let name = member.name.to_string_lossy();
            out.push(if is_identifier(&name) && !hiding.contains(&*name) && self.vocabulary.allows_variable(&name) {
                Spelling {
                    droppable: !member.read_only,
                    ..Spelling::droppable(member.value, format!(".{name}"), Style::Plain)
                }
            } else {
                Spelling::same_name(member.value, Style::End)
            });
        }
    }

    fn keys(&self, items: &[(Object<'heap>, Object<'heap>)], style: Style, out: &mut Vec<Spelling<'heap>>) {
        let step = |key: Object| match style {
            Style::Outputs if key.is_exactly("int") && items.len() <= MOST_OUTPUTS => {
                Some(format!("[{}]", self.python.integer(key)?))
            }
            _ => (self.python.text(key))
                .filter(|key| items.len() <= MOST_SIBLINGS && privacy::is_plain_key(key))
                .map(|key| format!("['{key}']")),
        };
        out.extend(
            items.iter().filter_map(|&(key, target)| Some(Spelling::droppable(target, step(key)?, Style::Plain))),
        );
    }
}

/// Reading a class's attribute gives what the value's `__get__` returns, which is not always the value.
fn style_in_class(value: Object) -> Style {
    let is_memoised = |object: Object| object.kind().full_name() == b"functools._lru_cache_wrapper";
    let gives_itself = value.is_exactly("function") || value.is_exactly("property") || is_memoised(value);
    match () {
        () if !value.kind().has_get() || gives_itself => Style::Plain,
        () if value.is_exactly("staticmethod") => Style::WrappedMethod,
        // A bound method passes `cache_clear` on to its function, but not a `del`.
        () if value.is_exactly("classmethod") && value.member("__func__").is_some_and(is_memoised) => {
            Style::WrappedMethod
        }
        () => Style::End,
    }
}

impl<'heap> Overrides<'heap> {
    fn of(kind: Type<'heap>, python: Python<'heap>) -> Self {
        let mut found = Self::default();
        let dicts = python.mro(kind).filter(|base| base.has(Flag::HeapType)).filter_map(Type::dict);
        for (name, value) in dicts.flat_map(|dict| python.items(dict)) {
            let Some(name) = python.ascii(name) else { continue };
            match name {
                "__delitem__" | "__delattr__" => found.deleting |= value.is_exactly("function"),
                "__getattribute__" => found.reading_attributes |= value.is_exactly("function"),
                "__getitem__" | "clear" => found.reading_items |= value.is_exactly("function"),
                _ if value.kind().has_set() && !value.is_exactly("member_descriptor") => {
                    found.hiding.insert(name);
                }
                _ => {}
            }
        }
        found
    }
}
