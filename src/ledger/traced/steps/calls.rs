//! The calls of outermost modules in the step under way, and whether they are evaluation.
//!
//! A call without `no_grad` may be evaluation, and one with it may be a teacher's part in a training step. So calls are
//! judged by how the same modules were used in the latest training steps, and only once the next batch begins.

use rustc_hash::FxHashMap;

use super::log::Log;
use crate::{
    ledger::traced::account::ModuleId,
    model::{event::ModuleCall, record::Shape, units::Bytes},
};

/// A module that this many training steps have not called no longer counts as a part of training.
const STEPS_REMEMBERED: u64 = 16;
const MAX_MODULES: usize = 256;

#[derive(Clone, Copy, Default)]
struct Use {
    step: u64,
    records_graph: bool,
    in_eval_mode: bool,
}

/// How the latest training steps used each outermost module.
#[derive(Default)]
pub struct Training {
    used: FxHashMap<ModuleId, Use>,
    /// The modules that were called outside training: between the last two training steps, and since.
    between: [FxHashMap<ModuleId, Use>; 2],
}

#[derive(Default)]
#[allow(clippy::struct_excessive_bools, reason = "independent facts")]
pub struct Calls {
    used: FxHashMap<ModuleId, Use>,
    /// The module that the step began with, its largest and its latest input, and its calls since the last backward pass.
    pub first: ModuleId,
    pub input: Option<Shape>,
    pub latest_input: Option<Shape>,
    pub rounds: u32,
    /// The number of blocks that the first of those calls had logged when the second began, and their live bytes.
    first_round: (usize, Bytes),
    pub records_graph: bool,
    pub has_backward: bool,
    /// Of the latest call.
    pub in_eval_mode: bool,
    /// A module that trains has been called in `eval()` mode, or in its usual mode.
    has_switched_mode: bool,
    has_usual_mode: bool,
    /// It began with a module in `eval()` mode that takes no part in training, such as an average of the weights.
    is_outsider: bool,
}

impl Training {
    pub fn note_other_step(&mut self, calls: &Calls) {
        self.between[1].extend(calls.used.iter().take(MAX_MODULES.saturating_sub(self.between[1].len())));
    }

    pub fn learn(&mut self, calls: &Calls, step: u64) {
        // An outsider that is called before one step after another is a helper of theirs after all.
        for (&module, used) in self.between[1].iter().filter(|(module, _)| self.between[0].contains_key(module)) {
            self.used.entry(module).or_insert(Use { step, ..*used });
        }
        self.between = [std::mem::take(&mut self.between[1]), FxHashMap::default()];
        self.used.retain(|_, known| known.step + STEPS_REMEMBERED > step);
        for (&module, used) in &calls.used {
            let records_graph = used.records_graph || self.used.get(&module).is_some_and(|known| known.records_graph);
            self.used.insert(module, Use { step, records_graph, ..*used });
        }
    }

    pub fn calls(&self, module: ModuleId) -> bool {
        self.used.contains_key(&module)
    }

    /// Whether this is a call in `eval()` mode of a module that training calls in `train()` mode.
    pub fn is_switched(&self, module: ModuleId, call: &ModuleCall) -> bool {
        call.in_eval_mode && self.used.get(&module).is_some_and(|known| !known.in_eval_mode)
    }

    fn is_usual(&self, module: ModuleId, call: &ModuleCall) -> bool {
        !call.no_grad
            && self.used.get(&module).is_some_and(|it| it.records_graph && it.in_eval_mode == call.in_eval_mode)
    }

    /// Whether training calls it only for its results, as it does a teacher or a frozen encoder.
    fn is_helper(&self, module: ModuleId) -> bool {
        self.used.get(&module).is_some_and(|known| !known.records_graph)
    }
}

impl Calls {
    pub fn add(&mut self, module: ModuleId, call: &ModuleCall, log: &Log, training: &Training) {
        if !self.first.is_some() {
            self.first = module;
            self.is_outsider = call.in_eval_mode && !training.used.is_empty() && !training.calls(module);
        }
        if module == self.first {
            self.rounds = self.rounds.saturating_add(1);
            self.input = self.input.take().into_iter().chain(call.input.clone()).max_by_key(Shape::elements);
            self.latest_input.clone_from(&call.input);
            if self.rounds == 2 {
                self.first_round = (log.entries().len(), log.alive_among_first(usize::MAX));
            }
        }
        self.in_eval_mode = call.in_eval_mode;
        self.has_switched_mode |= training.is_switched(module, call);
        self.has_usual_mode |= training.is_usual(module, call);
        if self.used.len() < MAX_MODULES {
            self.used.entry(module).or_default().in_eval_mode = call.in_eval_mode;
        }
    }

    pub fn note_graph(&mut self, module: ModuleId) {
        self.records_graph = true;
        self.used.entry(module).and_modify(|used| used.records_graph = true);
    }

    /// Whether the calls so far are evaluation, as far as can be told before the next one.
    pub fn are_evaluation(&self, follows_evaluation: bool, training: &Training) -> bool {
        let is_idle = !self.records_graph && self.first.is_some() && !training.is_helper(self.first);
        !self.has_usual_mode && (self.has_switched_mode || is_idle && (self.is_outsider || follows_evaluation))
    }

    /// Whether they were batches of evaluation, which end with the call `next`. `follows` says that the last step was
    /// evaluation too.
    pub fn end_evaluation(&self, next: (ModuleId, &ModuleCall), log: &Log, follows: bool, training: &Training) -> bool {
        if next.0 != self.first {
            return self.is_outsider && !self.records_graph && training.is_usual(next.0, next.1);
        }
        // A training step may call its model several times too, but then it keeps each graph for the backward pass.
        let (count, alive) = self.first_round;
        let has_dropped_graph = || !log.is_partial() && log.alive_among_first(count).0 <= alive.0 / 2;
        let is_untrained = || if self.records_graph { has_dropped_graph() } else { !training.is_helper(self.first) };
        self.are_evaluation(follows, training) || self.rounds >= 2 && !self.has_backward && is_untrained()
    }
}
