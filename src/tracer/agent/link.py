"""The agent's line to the tracer, and the guards that keep its work from touching the job."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import sys
import time

from .native import send

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

NUMBERS_IN_A_MESSAGE = 8000


def encode(*words: object) -> bytes:
    return " ".join(map(str, words)).encode("utf-8", "replace")


def say(*words: object) -> None:
    send(encode(*words))


def say_numbers(lead: str, numbers: Iterable[int]) -> None:
    listed = list(numbers)
    for start in range(0, len(listed), NUMBERS_IN_A_MESSAGE):
        say(lead, *listed[start : start + NUMBERS_IN_A_MESSAGE])


def loaded(name: str) -> Any:
    """A module that the job has finished importing, or None."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def raised_by_signal_handler(error: Exception) -> bool:
    handlers = set()
    for number in range(1, _signal.NSIG):
        handler = _signal.getsignal(number)
        handler = getattr(handler, "func", handler)
        handlers.add(getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None))
    step = error.__traceback__
    while step is not None and step.tb_frame.f_code not in handlers:
        step = step.tb_next
    return step is not None


def attempt(work: Callable[..., object], *arguments: object) -> bool:
    """Keeps the agent's own failures from the job, but not what the job's signal handlers raise meanwhile."""
    try:
        work(*arguments)
    except Exception as error:
        if raised_by_signal_handler(error):
            raise
        say("trouble", work.__name__, type(error).__name__)
        return False
    return True


class Budget:
    """Lets a piece of work take no more than a share of the time, beyond a small allowance.

    Routine work goes by the thread's own running time, so that a job that has waited does not pay for it afterwards.
    """

    def __init__(self, share: float, allowance: float = 0.0, clock: Callable[[], float] = time.thread_time) -> None:
        self.share = share
        self.allowance = allowance
        self.clock = clock
        self.paid_off = 0.0

    def charge(self, start: float) -> None:
        self.paid_off = max(self.paid_off, start) + (self.clock() - start) / self.share

    def spend(self, work: Callable[..., object], *arguments: object) -> bool:
        start = self.clock()
        if start + self.allowance / self.share < self.paid_off:
            return False
        attempt(work, *arguments)
        self.charge(start)
        return True
