//! How each thing that an object holds is written in Python, and whether the job can drop it by itself.

use super::{
    classes::Class,
    limits::Map,
    names::Step,
    objects::{Flag, Object, Python, Type, members},
};

const ANY: Step = Step::Borrowed("[*]");
/// More keys than this that lead to GPU memory are siblings, and are folded.
const MOST_KEYS: usize = 4;
const MOST_OUTPUTS: usize = 16;
const LONGEST_KEY: usize = 24;

/// What a dict or a cell is to the name that leads to it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Style {
    Plain,
    Attributes,
    ModuleAttributes,
    Submodules,
    /// IPython's `Out`.
    Outputs,
    /// The cell of a running function's variable.
    Variable,
}

pub struct Spelling {
    pub target: Object,
    /// `None` where the target goes by its holder's own name, as an instance's dict does.
    pub step: Option<Step>,
    /// The job can `del` it.
    pub droppable: bool,
    pub style: Style,
}

pub struct Speller {
    python: Python,
    /// Whether a class has a say in what is deleted from its instances.
    guarded: Map<Type, bool>,
}

impl Speller {
    pub fn new(python: Python) -> Self {
        Self { python, guarded: Map::default() }
    }

    /// Spells those of the object's referents that `matters` accepts. The rest of them have the returned step, if
    /// any, which is droppable or not.
    pub fn spell(
        &mut self,
        object: Object,
        class: Class,
        style: Style,
        matters: impl Fn(Object) -> bool,
        out: &mut Vec<Spelling>,
    ) -> Option<(Step, bool)> {
        let python = self.python;
        let items = || python.items(object).filter(|&(_, value)| matters(value));
        match (class, style) {
            (Class::Dict, Style::Attributes | Style::ModuleAttributes) => {
                out.extend(items().filter_map(|item| self.attribute(item, style)));
                return None;
            }
            (Class::Dict, Style::Submodules) => {
                let step = |key| identifier(python, key).map_or(ANY, |name| format!(".{name}").into());
                out.extend(items().map(|(key, target)| Spelling {
                    target,
                    step: Some(step(key)),
                    droppable: false,
                    style: Style::Plain,
                }));
                return None;
            }
            (Class::Dict | Class::Collection | Class::Other, _) if self.is_guarded(object.kind()) => return None,
            (Class::Dict, _) => self.keys(&items().take(MOST_OUTPUTS + 1).collect::<Vec<_>>(), style, out),
            (
                Class::Collection
                | Class::Tuple
                | Class::Other
                | Class::Module
                | Class::ParallelModule
                | Class::Function
                | Class::LruCache
                | Class::Type,
                _,
            ) => {}
            // A tensor or an optimizer is dropped whole, and nobody reaches into a closure or a frame.
            _ => return None,
        }
        let style = if class.is_module() { Style::ModuleAttributes } else { Style::Attributes };
        let dict = object.as_type().map_or_else(|| python.dict_of(object), Type::dict);
        out.extend(dict.map(|target| Spelling { target, step: None, droppable: false, style }));
        if !matches!(class, Class::Function | Class::Type) {
            out.extend(
                python
                    .inline_attributes(object)
                    .filter(|&(_, value)| matters(value))
                    .filter_map(|item| self.attribute(item, style)),
            );
            out.extend(members(object).filter(|member| matters(member.value) && Some(member.value) != dict).map(
                |member| {
                    let step = Some(format!(".{}", member.name.to_string_lossy()).into());
                    Spelling { target: member.value, step, droppable: !member.read_only, style: Style::Plain }
                },
            ));
        }
        matches!(class, Class::Dict | Class::Collection | Class::Tuple).then_some((ANY, class != Class::Tuple))
    }

    fn attribute(&self, (name, target): (Object, Object), style: Style) -> Option<Spelling> {
        let name = self.python.text(name)?;
        match (style, &*name) {
            (Style::ModuleAttributes, "_parameters" | "_buffers") => None,
            // What `torch.jit.trace` returns is a shell around this.
            (Style::ModuleAttributes, "_actual_script_module") => {
                Some(Spelling { target, step: None, droppable: false, style: Style::Plain })
            }
            (Style::ModuleAttributes, "_modules") => {
                Some(Spelling { target, step: None, droppable: false, style: Style::Submodules })
            }
            _ => {
                let step = if is_identifier(&name) { format!(".{name}") } else { ".__dict__[*]".into() };
                Some(Spelling { target, step: Some(step.into()), droppable: true, style: Style::Plain })
            }
        }
    }

    fn keys(&self, items: &[(Object, Object)], style: Style, out: &mut Vec<Spelling>) {
        let python = self.python;
        let step = |key: Object| match style {
            Style::Outputs if key.kind().full_name() == b"int" && items.len() <= MOST_OUTPUTS => {
                // SAFETY: it is an int, and the call only reads it.
                Some(format!("[{}]", unsafe { (python.api.PyLong_AsUnsignedLongLongMask)(key.pointer()) }))
            }
            // Recordings get shared, so a key that may be a user's id or a token is not spelled out.
            _ => identifier(python, key)
                .filter(|key| {
                    items.len() <= MOST_KEYS
                        && key.len() <= LONGEST_KEY
                        && key.bytes().filter(u8::is_ascii_digit).count() <= 3
                })
                .map(|key| format!("['{key}']")),
        };
        let spelling = |&(key, target): &(Object, Object)| {
            Some(Spelling { target, step: Some(step(key)?.into()), droppable: true, style: Style::Plain })
        };
        out.extend(items.iter().filter_map(spelling));
    }

    /// A frozen dataclass or a model's output refuses `del`, so the name stops at the object.
    fn is_guarded(&mut self, kind: Type) -> bool {
        let python = self.python;
        *self.guarded.entry(kind).or_insert_with(|| {
            let mut methods = kind
                .mro()
                .filter(|base| base.has(Flag::HeapType))
                .filter_map(Type::dict)
                .flat_map(|dict| python.items(dict));
            methods.any(|(name, method)| {
                matches!(python.ascii(name), Some("__delitem__" | "__delattr__"))
                    && method.kind().full_name() == b"function"
            })
        })
    }
}

fn identifier(python: Python, key: Object) -> Option<String> {
    python.text(key).filter(|key| is_identifier(key))
}

pub fn is_identifier(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_numeric()) && text.chars().all(|c| c.is_alphanumeric() || c == '_')
}
