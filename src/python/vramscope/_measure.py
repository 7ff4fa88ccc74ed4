"""`measure()`: the memory that a block or a function needs."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast, overload

from ._collector import Collector, attached
from ._figures import Figures, explain, read
from ._pools import Pools
from ._program import Error

Function = TypeVar("Function", bound=Callable[..., Any])


class Measurement:
    """The figures of a `with` block once it has ended, or of a decorated function's latest call.

    gpu:     the Figures of the GPU that was needed most. They are None on a machine with no GPU
    gpus:    those of each GPU that the process has used, by its index in `nvidia-smi`
    host:    those of the resident set
    problem: why there are no figures, if there are none
    """

    def __init__(self, then: Callable[[Measurement], object] | None = None) -> None:
        self._then = then
        self._open: tuple[Collector, Pools, int, int] | None = None
        self._set([], "nothing has been measured yet")

    def _set(self, memories: list[Figures], problem: str | None = None) -> None:
        self.gpus = {it.device: it for it in memories if it.device is not None}
        self.gpu = max(self.gpus.values(), key=lambda it: (it.needed, it.peak), default=Figures())
        self.host = next((it for it in memories if it.device is None), Figures())
        self.problem = problem

    def __enter__(self) -> Measurement:
        if self._open is not None:
            raise Error("this measurement is open already; call measure() again to nest another in it")
        collector = attached()
        pools = Pools(collector.tracer)
        self._set([], "the measurement has not ended yet")
        self._open = (collector, pools, collector.ask("BeginSpan")["span"], os.getpid())
        pools.follow()
        return self

    def __exit__(self, *_: object) -> None:
        if self._open is None:
            return
        is_ours = self._open[3] == os.getpid()
        try:
            self._read(end=True)
        finally:
            self._open = None
        # The work is done, and is worth more than its figures.
        if is_ours and self.problem:
            warnings.warn(f"there are no figures: {self.problem}", RuntimeWarning, stacklevel=2)
        if is_ours and self._then is not None:
            self._then(self)

    def _read(self, *, end: bool = False) -> None:
        """Takes the figures so far."""
        if self._open is None:
            return
        collector, pools, span, pid = self._open
        if pid != os.getpid():
            return self._set([], "the measurement belongs to the process that this one was forked from")
        if end:
            pools.stop_following()
        pools.count_if_loaded()
        try:
            *gpus, host = map(read, collector.ask("ReadSpan", span=span, end=end)["measured"])
            self._set([*pools.correct(gpus), host])
        except Error as error:
            self._set([], str(error))

    def _discount(self, size: int, seconds: float) -> None:
        """The host memory that was taken in the last `seconds` is a cost of first use."""
        if self._open is not None:
            # If the collector is gone, the end of the measurement says so.
            with contextlib.suppress(Error):
                self._open[0].ask("DiscountSpan", span=self._open[2], bytes=size, lasted=int(seconds * 1e6))

    @contextlib.contextmanager
    def _one_call(self) -> Iterator[None]:
        """Calls can overlap, by recursion or on threads, so each has a measurement of its own."""

        def keep(call: Measurement) -> None:
            self.gpus, self.gpu, self.host, self.problem = call.gpus, call.gpu, call.host, call.problem
            if self._then is not None:
                self._then(call)

        with Measurement(keep):
            yield

    def __call__(self, function: Function) -> Function:
        """Measures each call. A coroutine or a generator is measured from its first step to its last."""

        def call(*arguments: Any, **keywords: Any) -> Any:
            with self._one_call():
                return function(*arguments, **keywords)

        async def coroutine(*arguments: Any, **keywords: Any) -> Any:
            with self._one_call():
                return await function(*arguments, **keywords)

        def generator(*arguments: Any, **keywords: Any) -> Any:
            with self._one_call():
                return (yield from function(*arguments, **keywords))

        if not callable(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"measure() cannot decorate {function!r}; use `with vramscope.measure()` around its use")
        wrapper: Any = call
        if inspect.iscoroutinefunction(function):
            wrapper = coroutine
        elif inspect.isgeneratorfunction(function):
            wrapper = generator
        functools.update_wrapper(wrapper, function)
        wrapper.measurement = self
        return cast(Function, wrapper)

    def as_dict(self) -> dict[str, int]:
        """`gpu_needed`, `host_peak` and so on, with `gpu0_needed` too for several GPUs. Unknown ones are left out."""
        each = {f"gpu{device}": figures for device, figures in self.gpus.items() if len(self.gpus) > 1}
        memories = {"gpu": self.gpu, **each, "host": self.host}
        return {f"{name}_{key}": size for name, figures in memories.items() for key, size in figures.as_dict().items()}

    def __repr__(self) -> str:
        if self.problem:
            return f"No figures: {self.problem}."
        return explain([*self.gpus.values(), self.host]) + ("" if self.gpus else "\nNo GPU was found.")


@overload
def measure(*, then: Callable[[Measurement], object] | None = None) -> Measurement: ...
@overload
def measure(function: Function, /) -> Function: ...
def measure(function: Any = None, /, *, then: Callable[[Measurement], object] | None = None) -> Any:
    """Measures a `with` block, or as a decorator each call of a function. `then` is called with each result.

    The figures are the whole process's, whichever thread took the memory. Measurements can nest and overlap.
    A decorated function has its latest result in the attribute `measurement`.
    """
    return Measurement(then) if function is None else Measurement(then)(function)
