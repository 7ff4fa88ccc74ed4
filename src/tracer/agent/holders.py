"""A bounded search for the Python names that keep GPU tensors alive."""

from __future__ import annotations

import itertools
import sys

from .link import TYPE_CHECKING, say
from .roles import plain_tensors

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

MOST_VISITED = 20_000
MOST_ITEMS = 500
DEEPEST = 6
LONGEST_NAME = 80
DEALT_WITH = (str, bytes, int, float, bool, type, type(None), type(sys), type(len))


def from_traceback(lead: str, step: Any) -> Iterator[tuple[str, Any]]:
    running = set()
    for frame in sys._current_frames().values():
        while frame is not None:
            running.add(id(frame))
            frame = frame.f_back  # type: ignore[assignment]
    while step is not None:
        frame = step.tb_frame
        # Asking a running frame for its locals would copy them, and so keep them alive.
        if id(frame) not in running and frame.f_locals is not frame.f_globals:
            for name, value in list(frame.f_locals.items()):
                yield f"{lead}: {name} in {frame.f_code.co_name}()", value
        step = step.tb_next


def roots() -> Iterator[tuple[str, Any]]:
    names = dict(vars(sys.modules["__main__"]))
    # IPython's `_`, `_7` and `_oh` are other names for what is in `Out`.
    yield from ((name, value) for name, value in names.items() if not name.startswith("_") and name != "Out")
    if isinstance(names.get("Out"), dict):
        yield from ((f"Out[{number}]", value) for number, value in list(names["Out"].items()))
    yield from from_traceback("the last traceback", getattr(sys, "last_traceback", None))
    for module_name, module in list(sys.modules.items()):
        fields = vars(module) if type(module) is type(sys) and module_name != "__main__" else {}
        if type(file := fields.get("__file__")) is str and "/lib/python3" not in file and "-packages/" not in file:
            public = [(name, value) for name, value in list(fields.items()) if not name.startswith("__")]
            yield from ((f"{module_name}.{name}", value) for name, value in public)
    yield from ((name, value) for name, value in names.items() if name.startswith("_") and name != "__builtins__")


def parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What an object refers to, read without running any code of the job's."""
    kind = type(value)
    if issubclass(kind, dict):
        for key, item in list(itertools.islice(dict.items(value), MOST_ITEMS)):
            yield f"{name}[{key!r}]" if type(key) in (str, int) else f"{name}[...]", item
    elif issubclass(kind, (list, tuple)):
        items = list.__iter__(value) if issubclass(kind, list) else tuple.__iter__(value)
        yield from ((f"{name}[{index}]", item) for index, item in enumerate(list(itertools.islice(items, MOST_ITEMS))))
    elif kind in (set, frozenset) or (kind.__module__, kind.__name__) == ("collections", "deque"):
        yield from ((f"{name}[...]", item) for item in list(itertools.islice(value, MOST_ITEMS)))
    elif issubclass(kind, BaseException):
        yield from from_traceback(f"the traceback of {name}", value.__traceback__)
    elif not leads_everywhere(kind):
        yield from ((f"{name}.{key}", item) for key, item in list(itertools.islice(fields_of(value), MOST_ITEMS)))


def fields_of(value: Any) -> Iterable[tuple[str, Any]]:
    """Past any `__getattribute__` or property of the object's own."""
    slot = next((vars(base)["__dict__"] for base in type(value).__mro__ if "__dict__" in vars(base)), None)
    fields = slot.__get__(value) if slot is not None and type(slot) is type(vars(type)["__dict__"]) else {}
    return dict.items(fields) if isinstance(fields, dict) else ()


def leads_everywhere(kind: type) -> bool:
    """Functions and IPython's own objects lead everywhere, and name nothing that a user would recognise."""
    return kind is type(roots) or str(kind.__module__).startswith(("IPython", "ipykernel"))


def may_lead_somewhere(value: Any) -> bool:
    kind = type(value)
    return bool(dict.__len__(value)) if issubclass(kind, dict) else not issubclass(kind, DEALT_WITH)


def search(torch: Any) -> dict[int, str]:
    """Breadth first, so that each tensor gets its shortest name."""
    seen: set[int] = set()
    found: dict[int, str] = {}
    waiting = [(name, value, 0, False) for name, value in roots()]
    for name, value, depth, named in waiting:
        kind = type(value)
        if id(value) in seen or not may_lead_somewhere(value):
            continue
        seen.add(id(value))
        if issubclass(kind, torch.Tensor):
            for tensor in plain_tensors(torch, (value,)):
                if tensor.is_cuda:
                    found.setdefault(tensor.data_ptr(), name)
        elif depth < DEEPEST and len(waiting) < MOST_VISITED:
            # A model or an optimizer is name enough for all that is inside it, however deep.
            whole = named or issubclass(kind, (torch.nn.Module, torch.optim.Optimizer))
            waiting += [
                (name, item, depth, True) if whole else (path, item, depth + 1, False)
                for path, item in parts(name, value)
                if may_lead_somewhere(item)
            ]
    return found


def say_holders(torch: Any) -> None:
    names: dict[str, list[int]] = {}
    with torch._C.DisableTorchFunction():
        for address, name in search(torch).items():
            names.setdefault(name[:LONGEST_NAME], []).append(address)
    say("holders begin")
    for name, addresses in itertools.islice(names.items(), 4 * MOST_ITEMS):
        say("holder", ",".join(map(str, addresses[:5000])), name)
