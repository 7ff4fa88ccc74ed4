"""When the agent does what. The tracer calls `take_turn` on the main thread, and `inspect` on a thread of its own."""

from __future__ import annotations

import gc
import sys
import time

from .engines import ENGINE_HOOKS, say_engine, say_offloaded
from .gradients import say_gradients
from .hooks import hook_cells, hook_steps, watch_calls
from .link import TYPE_CHECKING, Budget, attempt, encode, loaded, say
from .native import blocks_wanted, driver_changes, inspect_and_wait, mark, older_wanted
from .older import say_older
from .pools import (
    follow_arrays,
    hook_cupy_refusals,
    say_blocks,
    say_caps,
    say_cupy,
    say_cupy_pinned,
    say_every_cupy,
    say_frameworks,
    say_jax,
    say_numba,
    say_pinned_cache,
)

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class Agent:
    def __init__(self) -> None:
        # One of the job's own threads is in the agent.
        self.busy = False
        self.hooked: set[str] = set()
        self.counted_at_change = 0
        self.cells_named = 0
        self.counters = Budget(0.001, 0.002, time.monotonic)
        self.gradients = Budget(0.0005, 0.001)
        self.cells = Budget(0.01, 5.0, time.monotonic)

    def hook(self, name: str, install: Callable[..., None], *arguments: object) -> None:
        module = loaded(name)
        if module is not None and name not in self.hooked:
            self.hooked.add(name)
            attempt(install, module, *arguments)

    def prepare(self) -> int:
        """Returns how often the driver's total has changed. A forked child, where it has not, must not touch CUDA."""
        self.hook("IPython.core.events", hook_cells, on_cell)
        self.hook("cupy._core.core", follow_arrays, "ndarray")
        self.hook("cupy.cuda.memory", hook_cupy_refusals)
        for module, install in ENGINE_HOOKS.items():
            self.hook(module, install)
        changes = int(driver_changes(b""))
        if changes:
            self.hook("jax._src.array", follow_arrays, "ArrayImpl")
            self.hook(gc.__name__, watch_calls, "collect")
        torch = loaded("torch")
        if changes and torch is not None and torch.cuda.is_initialized():
            self.hook("torch.optim.optimizer", hook_steps, on_step, (take_turn, enter))
            self.hook("torch._C", watch_calls, "_cuda_emptyCache", "_accelerator_emptyCache")
            if blocks_wanted(b""):
                attempt(say_blocks, torch)
        return changes

    def say_counters(self, read_cupy: Callable[[Any], None]) -> None:
        readers = {"cupy": read_cupy, "jax._src.xla_bridge": say_jax, "numba.cuda.cudadrv.driver": say_numba}
        for name, read in readers.items():
            if (module := loaded(name)) is not None:
                attempt(read, module)

    def turn(self) -> None:
        changes = self.prepare()
        if changes != self.counted_at_change:
            if not self.counted_at_change:
                attempt(say_frameworks)
                say_engine()
            self.counted_at_change = changes
            self.say_counters(say_cupy)
        elif changes:
            self.counters.spend(self.say_counters, say_cupy)

    def inspect(self) -> None:
        from .inspection import inspect_heap

        uses_gpu = bool(self.prepare())
        if older_wanted(b""):
            say_older()
        if uses_gpu:
            self.say_counters(say_every_cupy)
            if (torch := loaded("torch")) is not None:
                attempt(say_caps, torch)
            on_host = {"torch": say_pinned_cache, "cupy": say_cupy_pinned, "vllm.device_allocator.cumem": say_offloaded}
            for name, read in on_host.items():
                if (module := loaded(name)) is not None:
                    attempt(read, module)
            attempt(say_frameworks)
            say_engine()
        inspect_heap(uses_gpu)

    def step(self, optimizer: Any) -> None:
        if not self.gradients.spend(say_gradients, sys.modules["torch"], optimizer):
            say("step")

    def end_cell(self, shell: Any, result: Any) -> None:
        cells = list(getattr(shell.compile, "_filename_map", {}).items())
        for file, number in cells[self.cells_named :]:
            say("cell", number, file)
        self.cells_named = len(cells)
        number = getattr(result, "execution_count", None)
        if number is not None:
            self.cells.spend(inspect_and_wait, b"")
            mark(encode(f"In[{number}]"))


agent = Agent()


def enter(work: Callable[..., object], *arguments: object) -> bool:
    """Does the agent's work on one of the job's threads."""
    if agent.busy:
        return False
    # Inside a compiled function, TorchDynamo would try to compile the agent too.
    dynamo = getattr(getattr(sys.modules.get("torch._C"), "_dynamo", None), "eval_frame", None)
    compiler = dynamo.set_eval_frame(None) if dynamo else None
    agent.busy = True
    try:
        return attempt(work, *arguments)
    finally:
        agent.busy = False
        if dynamo:
            dynamo.set_eval_frame(compiler)


def take_turn() -> bool:
    return enter(agent.turn)


def count_pools() -> bool:
    return enter(agent.say_counters, say_cupy)


def on_step(optimizer: Any) -> None:
    enter(agent.step, optimizer)


def on_cell(shell: Any, result: Any) -> None:
    enter(agent.end_cell, shell, result)


def inspect() -> bool:
    return attempt(agent.inspect)


def release() -> bool:
    from .release import release

    return attempt(release)
