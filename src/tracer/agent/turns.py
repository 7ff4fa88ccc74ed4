"""When the agent does what. The tracer calls `take_turn` when memory has changed, and `before_mark`."""

from __future__ import annotations

import atexit
import sys
import time

from .link import TYPE_CHECKING, Budget, _mark, _status, _stop, attempt, encode, loaded, say
from .pools import say_blocks, say_cupy, say_cupy_blocks, say_graph_pools, say_jax, say_pinned_cache
from .roles import discover, say_gradients, say_roles

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# The pass over every object waits this long after the GPU is first used, to stay out of the job's start-up.
SETTLING = 0.5


class Agent:
    def __init__(self) -> None:
        self.busy = False
        self.hooked: set[str] = set()
        self.started: float | None = None
        self.driver_changes = 0
        self.surveyed_at_change = 0
        self.cells_named = 0
        self.counters = Budget(0.001, 0.002, time.monotonic)
        self.roles = Budget(0.0005)
        self.gradients = Budget(0.0005, 0.001)
        self.after_change = Budget(0.005, 0.3, time.monotonic)
        self.in_any_case = Budget(0.0005)

    def hook(self, name: str, install: Callable[[Any], None]) -> None:
        module = loaded(name)
        if module is not None and name not in self.hooked:
            self.hooked.add(name)
            attempt(install, module)

    def prepare(self) -> Any:
        """Returns PyTorch, if it has started on a GPU."""
        self.hook("IPython.core.events", hook_cells)
        self.driver_changes, blocks_wanted = divmod(_status(), 2)
        torch = loaded("torch")
        if torch is None or not self.driver_changes or not torch.cuda.is_initialized():
            return None
        self.hook("torch.optim.optimizer", hook_steps)
        if blocks_wanted:
            attempt(say_blocks, torch)
        return torch

    def say_counters(self) -> None:
        for name, read in (("cupy", say_cupy), ("jax._src.xla_bridge", say_jax)):
            if self.driver_changes and (module := loaded(name)) is not None:
                attempt(read, module)

    def survey(self, torch: Any) -> None:
        self.surveyed_at_change = self.driver_changes
        if self.driver_changes and (cupy := loaded("cupy")) is not None:
            attempt(say_cupy_blocks, cupy)
        if self.driver_changes and (pinning := loaded("torch")) is not None:
            attempt(say_pinned_cache, pinning)
        if torch is not None:
            discover(torch)
            attempt(say_roles, torch, True)
            attempt(say_graph_pools, torch)

    def turn(self) -> None:
        torch = self.prepare()
        if not self.driver_changes:
            return
        self.counters.spend(self.say_counters)
        self.started = self.started or time.monotonic()
        if time.monotonic() - self.started < SETTLING:
            return
        if self.driver_changes == self.surveyed_at_change:
            surveyed = self.in_any_case.spend(self.survey, torch)
        else:
            start = self.in_any_case.clock()
            if surveyed := self.after_change.spend(self.survey, torch):
                self.in_any_case.paid_off = 0.0
                self.in_any_case.charge(start)
        if not surveyed and torch is not None:
            self.roles.spend(say_roles, torch, False)

    def everything(self) -> None:
        torch = self.prepare()
        self.say_counters()
        self.survey(torch)
        if torch is None and (torch := loaded("torch")) is not None:
            # A model that is still on the host.
            discover(torch)
            say_roles(torch, True)

    def step(self, optimizer: Any) -> None:
        torch = sys.modules["torch"]
        if not self.gradients.spend(say_gradients, torch, optimizer):
            say("step")

    def end_cell(self, shell: Any, result: Any) -> None:
        cells = list(getattr(shell.compile, "_filename_map", {}).items())
        for file, number in cells[self.cells_named :]:
            say("cell", number, file)
        self.cells_named = len(cells)
        number = getattr(result, "execution_count", None)
        if number is not None:
            attempt(self.everything)
            _mark(encode(f"In[{number}]"))

    def end(self) -> None:
        """Before the interpreter takes the job's objects apart: this is what stayed at the end."""
        if self.prepare() is not None or self.driver_changes:
            attempt(self.everything)
            say("ending")


agent = Agent()


def enter(work: Callable[..., object], *arguments: object) -> None:
    if agent.busy:
        return
    # Inside a compiled function, TorchDynamo would try to compile the agent too.
    dynamo = getattr(getattr(sys.modules.get("torch._C"), "_dynamo", None), "eval_frame", None)
    compiler = dynamo.set_eval_frame(None) if dynamo else None
    agent.busy = True
    try:
        attempt(work, *arguments)
    finally:
        agent.busy = False
        if dynamo:
            dynamo.set_eval_frame(compiler)


def take_turn() -> None:
    enter(agent.turn)


def before_mark() -> None:
    enter(agent.everything)


def at_exit() -> None:
    enter(agent.end)
    _stop()


def hook_steps(optimizers: Any) -> None:
    torch = sys.modules["torch"]
    is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", bool)

    def before_step(optimizer: Any, *_: object) -> None:
        if not is_compiling():
            enter(agent.step, optimizer)

    optimizers.register_optimizer_step_pre_hook(before_step)
    frames = torch._C._dynamo.eval_frame
    for function in (take_turn, before_mark, before_step, enter):
        if hasattr(frames, "set_code_exec_strategy"):
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        else:
            frames.skip_code(function.__code__)


def hook_cells(events: Any) -> None:
    """On the class, since the shell itself may not have been made yet."""
    trigger = events.EventManager.trigger

    def trigger_and_mark(manager: Any, event: str, *arguments: Any, **keywords: Any) -> None:
        trigger(manager, event, *arguments, **keywords)
        if event == "post_run_cell" and arguments:
            enter(agent.end_cell, manager.shell, arguments[0])

    events.EventManager.trigger = trigger_and_mark


atexit.register(at_exit)
