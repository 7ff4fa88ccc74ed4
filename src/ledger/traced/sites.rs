//! Reduces each stack to what is shown of it: the user's line, the frame inside packages, and a hint at the purpose.

use rustc_hash::FxHashMap;

use super::{
    modules::{ModuleId, Modules},
    owners::Owner,
    stacks::Calls,
};
use crate::{
    cpython::in_torch,
    model::{
        event::{Role, StackId, Within},
        record::Place,
        text::file_name,
    },
};

/// An index into `Sites`. The default is "unknown".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SiteId(u32);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Site {
    line: Option<Place>,
    inner: Option<Place>,
    /// The owner of a PyTorch block allocated here, until the agent knows better.
    owner: Owner,
    /// The line only starts a package's own work, or says nothing of itself.
    is_entry_point: bool,
    /// Compiled code asked, with no module between.
    is_compiled: bool,
}

pub struct Sites {
    all: Vec<Site>,
    by_content: FxHashMap<Site, SiteId>,
    by_stack: FxHashMap<StackId, SiteId>,
    /// IPython's cells, by the file names that it made up for them.
    cells: FxHashMap<String, u32>,
    pub modules: Modules,
    pub calls: Calls,
}

impl Default for Sites {
    fn default() -> Self {
        Self {
            all: vec![Site {
                line: None,
                inner: None,
                owner: Owner::TENSORS,
                is_entry_point: false,
                is_compiled: false,
            }],
            modules: Modules::default(),
            calls: Calls::default(),
            by_content: FxHashMap::default(),
            by_stack: FxHashMap::default(),
            cells: FxHashMap::default(),
        }
    }
}

impl Sites {
    pub fn learn(&mut self, stack: StackId, frames: &[Place]) {
        let user = frames.iter().position(|frame| is_users(frame) && !is_launcher_or_generated(frame, frames));
        let inside = &frames[..user.unwrap_or(frames.len())];
        // A model's own code says more than the layer of PyTorch that it called.
        let telling = inside.iter().find(|frame| !in_torch(&frame.file) && !is_generated(frame));
        let inner = telling.or(inside.iter().find(|frame| !frame.file.starts_with('<'))).cloned();
        let (line, inner) = user.map_or((inner.clone(), None), |user| (Some(frames[user].clone()), inner));
        let is_entry_point = inner.is_some() && user.is_some_and(|user| is_entry_point(&frames[user], inside));
        let site = Site { line, inner, owner: purpose(frames), is_entry_point, is_compiled: is_compiled(frames) };
        let id = *self.by_content.entry(site).or_insert_with_key(|site| {
            self.all.push(site.clone());
            SiteId(self.all.len() as u32 - 1)
        });
        self.by_stack.insert(stack, id);
        self.calls.learn(stack, frames);
    }

    pub fn name_cell(&mut self, file: String, number: u32) {
        self.cells.insert(file, number);
    }

    pub fn of(&self, stack: StackId) -> SiteId {
        self.by_stack.get(&stack).copied().unwrap_or_default()
    }

    pub fn owner(&self, site: SiteId) -> Owner {
        self.all[site.0 as usize].owner.clone()
    }

    pub fn line(&self, site: SiteId) -> Option<&Place> {
        self.all[site.0 as usize].line.as_ref()
    }

    pub fn inner(&self, site: SiteId) -> Option<&Place> {
        self.all[site.0 as usize].inner.as_ref()
    }

    /// The inner frame, where that says more than the line.
    pub fn telling_inner(&self, site: SiteId) -> Option<&Place> {
        self.inner(site).filter(|_| self.all[site.0 as usize].is_entry_point)
    }

    /// The module that a block from this site is for.
    pub fn module(&mut self, site: SiteId, within: Within, backward: bool) -> ModuleId {
        let site = &self.all[site.0 as usize];
        let compiled = site.line.as_ref().filter(|_| site.is_compiled).map(|line| line.function.as_str());
        self.modules.of_block(within, backward, compiled)
    }

    /// A line as it is shown: one in an IPython cell is in `In[3]`.
    pub fn shown(&self, place: &Place) -> Place {
        let in_name = || place.file.strip_prefix("<ipython-input-")?.split('-').next()?.parse().ok();
        match self.cells.get(&place.file).copied().or_else(in_name) {
            Some(number) => Place { file: format!("In[{number}]"), ..place.clone() },
            None => place.clone(),
        }
    }

    pub fn shown_line(&self, site: SiteId) -> Option<Place> {
        self.line(site).map(|place| self.shown(place))
    }
}

/// Whether a frame is outside installed packages, the standard library and generated code.
fn is_users(frame: &Place) -> bool {
    const INSTALLED: [&str; 7] = [
        "/site-packages/",
        "/dist-packages/",
        "/lib/python3",
        "/lib64/python3",
        "/usr/include/",
        "/usr/local/cuda",
        "/rustc/",
    ];
    let file = frame.file.as_str();
    if file.starts_with('<') {
        return ["<ipython-input-", "<stdin", "<string>", "<python-input-"].iter().any(|typed| file.starts_with(typed))
            && frame.function != "__init__";
    }
    let shared_object = frame.line == 0 && file_name(file).contains(".so");
    !shared_object && !is_generated(frame) && !INSTALLED.iter().any(|folder| file.contains(folder))
}

fn is_generated(frame: &Place) -> bool {
    // Inductor names each file by a hash, wherever its cache is.
    let is_hashed = |name: &str| name.len() == 52 && name.bytes().all(|it| matches!(it, b'a'..=b'z' | b'2'..=b'7'));
    let file = frame.file.as_str();
    file.starts_with('<')
        || ["/torchinductor_", "/torch_compile_cache/"].iter().any(|folder| file.contains(folder))
        || file_name(file).strip_suffix(".py").is_some_and(is_hashed)
}

/// Whether a frame only looks like the user's: a command that pip installed, or a string that no one typed.
fn is_launcher_or_generated(frame: &Place, frames: &[Place]) -> bool {
    let [.., called, outermost] = frames else { return false };
    if frame.file == "<string>" {
        return outermost.file != frame.file || called.file.contains("/multiprocessing/");
    }
    let is_command = frame.file.rsplit_once("/bin/").is_some_and(|(_, name)| !name.contains(['.', '/']));
    frame == outermost && is_command && frame.function == "<module>" && !is_users(called) && called.function == "main"
}

/// Whether a user's line says little of what is taken under it. `inside` are the frames that it led to.
fn is_entry_point(line: &Place, inside: &[Place]) -> bool {
    /// A call that goes through this many of a package's files is a program of its own.
    const MANY_FILES: usize = 4;
    let starts_a_pass = |frame: &Place| {
        in_torch(&frame.file) && matches!(frame.function.as_str(), "_wrapped_call_impl" | "backward" | "step")
    };
    let outer = &inside[inside.iter().rposition(starts_a_pass).map_or(0, |pass| pass + 1)..];
    let mut files: Vec<_> = outer.iter().filter(|frame| !in_torch(&frame.file)).map(|frame| &frame.file).collect();
    files.dedup();
    // An import, and the loading or moving of a model, say what they are for.
    let loads = inside.last().is_some_and(|called| {
        called.function == "from_pretrained"
            || called.file.starts_with("<frozen importlib")
            || in_torch(&called.file) && matches!(called.function.as_str(), "cuda" | "to")
    });
    let is_typed = ["<string>", "<stdin>"].contains(&line.file.as_str());
    !loads && (is_typed || files.len() >= if outer.len() < inside.len() { 1 } else { MANY_FILES })
}

fn is_compiled(frames: &[Place]) -> bool {
    const RUNTIMES: [&str; 2] = ["/torchinductor_", "/torch/_functorch/_aot_autograd/runtime_wrappers.py"];
    let mut inside = frames.iter().take_while(|frame| frame.function != "_wrapped_call_impl");
    inside.any(|frame| RUNTIMES.iter().any(|runtime| frame.file.contains(runtime)))
}

/// What the innermost frame that says anything says. The model's owners are guesses until the agent confirms them.
fn purpose(frames: &[Place]) -> Owner {
    // An engine does much else while it sets up its KV cache.
    let maker = frames.iter().position(|frame| !in_torch(&frame.file) && !frame.function.starts_with('<'));
    let says = |(depth, frame): (usize, &Place)| {
        let (file, function) = (frame.file.as_str(), frame.function.as_str());
        let within = |folder: &str| file.contains(folder);
        let loads_weights = within("/torch/nn/modules/") && matches!(function, "_apply" | "__init__")
            || within("/torch/nn/parameter.py")
            || within("/vllm/") && function == "create_weights"
            || within("/onnxruntime/") && function == "_create_inference_session"
            || within("/transformers/") && (function == "from_pretrained" || file.ends_with("model_loading.py"));
        if loads_weights {
            Some(Owner::of(Role::Parameters).guessed())
        } else if within("/torch/optim/") && function == "_init_group" {
            Some(Owner::of(Role::OptimizerState).guessed())
        } else if within("/torch/optim/") {
            Some(Owner::OPTIMIZER_STEP)
        } else if depth == 0 && within("/torch/nn/parallel/") && matches!(function, "_ddp_init_helper" | "_pre_forward")
        {
            Some(Owner::BUCKETS)
        } else if depth < 4 && within("/fsdp/") && within("/torch/distributed/") && function != "forward" {
            Some(Owner::GATHERED)
        } else if file.ends_with("/cache_utils.py") || function.contains("kv_cache") && Some(depth) == maker {
            Some(Owner::of(Role::KvCache))
        } else if within("/torch/autograd/") && matches!(function, "backward" | "grad") {
            Some(Owner::BACKWARD)
        } else {
            matches!(function, "forward" | "_call_impl").then_some(Owner::FORWARD)
        }
    };
    frames.iter().enumerate().find_map(says).unwrap_or(Owner::TENSORS)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn learnt(frames: &[(&str, u32, &str)]) -> (Sites, SiteId) {
        let place =
            |&(file, line, function): &(&str, u32, &str)| Place { file: file.into(), line, function: function.into() };
        let mut sites = Sites::default();
        sites.learn(7, &frames.iter().map(place).collect::<Vec<_>>());
        let site = sites.of(7);
        (sites, site)
    }

    #[test]
    fn the_line_is_the_innermost_outside_packages() {
        let (sites, site) = learnt(&[
            ("/venv/lib/python3.12/site-packages/torch/nn/modules/linear.py", 134, "forward"),
            ("/venv/lib/python3.12/site-packages/transformers/models/gpt2.py", 300, "forward"),
            ("/home/me/train.py", 12, "main"),
            ("/home/me/train.py", 40, "<module>"),
        ]);
        assert_eq!(sites.shown_line(site).unwrap().to_string(), "train.py:12");
        assert_eq!(sites.inner(site).unwrap().to_string(), "gpt2.py:300");
        assert_eq!(sites.owner(site), Owner::FORWARD);
    }

    #[test]
    fn launchers_and_generated_code_are_no_lines_of_the_users() {
        let hashed = format!("/home/me/.cache/xy/{}.py", "c2".repeat(26));
        let model = ("/venv/lib/python3.12/site-packages/vllm/models/llama.py", 90, "forward");
        let spawn = ("/usr/lib/python3.12/multiprocessing/spawn.py", 122, "spawn_main");
        let command = ("/venv/lib/python3.12/site-packages/vllm/cli.py", 5, "main");
        let typed = ("<string>", 1, "<module>");
        for (frames, line) in [
            (&[(&*hashed, 7, "call"), ("<string>", 3, "run"), model, spawn, typed][..], "llama.py:90"),
            (&[model, command, ("/venv/bin/vllm", 8, "<module>")], "llama.py:90"),
            (&[model, ("/home/me/bin/serve", 8, "<module>")], "serve:8"),
            (&[model, typed], "<string>:1"),
        ] {
            let (sites, site) = learnt(frames);
            assert_eq!(sites.shown_line(site).unwrap().to_string(), line);
        }
    }

    #[test]
    fn a_typed_line_that_moves_a_model_speaks_for_itself() {
        let module = "/venv/lib/python3.12/site-packages/torch/nn/modules/module.py";
        for (function, is_entry_point) in [("cuda", false), ("to", false), ("_wrapped_call_impl", true)] {
            let (sites, site) = learnt(&[(module, 1097, function), ("<stdin>", 1, "<module>")]);
            assert_eq!(sites.telling_inner(site).is_some(), is_entry_point, "{function}");
        }
    }

    #[test]
    fn a_line_in_a_notebook_names_its_cell() {
        let (mut sites, site) = learnt(&[("/tmp/ipykernel_9/1234.py", 2, "<module>")]);
        sites.name_cell("/tmp/ipykernel_9/1234.py".into(), 5);
        assert_eq!(sites.shown_line(site).unwrap().to_string(), "In[5]:2");
        let (sites, site) = learnt(&[("<ipython-input-3-abcdef>", 1, "<module>")]);
        assert_eq!(sites.shown_line(site).unwrap().to_string(), "In[3]:1");
    }
}
