"""The three places at which the job itself calls the agent: a step, a cell's end, and a try at freeing memory."""

from __future__ import annotations

import sys

from .link import TYPE_CHECKING, encode
from .native import send, watch

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def hook_steps(optimizers: Any, on_step: Callable[[Any], object], entries: tuple[Any, ...]) -> None:
    """`entries` are the functions through which the agent is called, which TorchDynamo is to leave alone."""
    torch = sys.modules["torch"]
    is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", bool)

    def before_step(optimizer: Any, *_: object) -> None:
        if not is_compiling():
            on_step(optimizer)

    def after_step(*_: object) -> None:
        if not is_compiling():
            send(b"stepped")

    optimizers.register_optimizer_step_pre_hook(before_step)
    optimizers.register_optimizer_step_post_hook(after_step)
    frames = torch._C._dynamo.eval_frame
    for function in (before_step, after_step, on_step, *entries):
        if hasattr(frames, "set_code_exec_strategy"):
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        else:
            frames.skip_code(function.__code__)


def hook_cells(events: Any, on_cell: Callable[[Any, Any], object]) -> None:
    """On the class, since the shell itself may not have been made yet."""
    trigger = events.EventManager.trigger

    def trigger_and_mark(manager: Any, event: str, *arguments: Any, **keywords: Any) -> None:
        trigger(manager, event, *arguments, **keywords)
        if event == "post_run_cell" and arguments:
            on_cell(manager.shell, arguments[0])

    events.EventManager.trigger = trigger_and_mark


def watch_calls(module: Any, *names: str) -> None:
    for name in names:
        watch(encode(id(getattr(module, name, None))))
