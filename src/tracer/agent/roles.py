"""Which of PyTorch's storages are parameters, buffers, gradients and optimizer state."""

from __future__ import annotations

import _weakref
import gc
import itertools

from .link import TYPE_CHECKING, say, say_numbers

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

KV_CACHE_NAMES = ("kv_cache", "k_cache", "v_cache", "key_cache", "value_cache", "cache_k", "cache_v")

# Weak references to modules, not to tensors: `.to()` swaps tensors, and refuses one that has a weak reference.
known: dict[str, dict[int, Any]] = {"modules": {}, "optimizers": {}, "graphs": {}}


def with_subclasses(root: type) -> set[int]:
    found, waiting = set(), [root]
    while waiting:
        kind = waiting.pop()
        if id(kind) not in found:
            found.add(id(kind))
            waiting.extend(type.__subclasses__(kind))
    return found


def instances(kinds: set[int]) -> list[Any]:
    """All in one C call: a thread that ran while we held every object could fail to resize a tuple."""
    # The list of all objects is megabytes long, and a copy of it would stay in the job's heap.
    held: list[list[Any]] = []
    fill: Iterator[Any] = filter(None, map(held.append, map(gc.get_objects, (None,))))
    each, each_again = itertools.chain.from_iterable(held), itertools.chain.from_iterable(held)
    pick = itertools.compress(each, map(kinds.__contains__, map(id, map(type, each_again))))
    empty: Iterator[Any] = filter(None, map(list.clear, held))
    try:
        return list(itertools.chain(fill, pick, empty))
    finally:
        # It contains its holder, so left full it would keep all of the job's objects until the next collection.
        for everything in held:
            everything.clear()


def discover(torch: Any) -> None:
    """One pass over every object: copies and unpickled models fire no hook that would announce them."""
    graphs = with_subclasses(torch.cuda.CUDAGraph)
    if hasattr(torch.cuda, "MemPool"):
        graphs |= with_subclasses(torch.cuda.MemPool)
    kinds = {
        "modules": with_subclasses(torch.nn.Module),
        "optimizers": with_subclasses(torch.optim.Optimizer),
        "graphs": graphs,
    }
    found = instances(set().union(*kinds.values()))
    for name, ids in kinds.items():
        known[name] = {id(item): _weakref.ref(item) for item in found if id(type(item)) in ids}


def living(name: str) -> list[Any]:
    return [item for reference in list(known[name].values()) if (item := reference()) is not None]


def plain_tensors(torch: Any, values: Iterable[Any]) -> Iterator[Any]:
    """The tensors with storage of their own among `values`, and inside wrappers such as DTensor."""
    ordinary = (torch.Tensor, torch.nn.Parameter)
    for value in values:
        kind = type(value)
        if kind not in ordinary:
            if not issubclass(kind, torch.Tensor):
                continue
            if hasattr(kind, "__tensor_flatten__"):
                yield from plain_tensors(torch, [getattr(value, name) for name in value.__tensor_flatten__()[0]])
                continue
            if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                continue
        if torch._C._has_storage(value) and not torch._is_functional_tensor(value):
            yield value


def say_role(torch: Any, role: str, values: Iterable[Any]) -> None:
    say_numbers("role " + role, {tensor.data_ptr() for tensor in plain_tensors(torch, values) if tensor.is_cuda})


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in vars(optimizer).get("param_groups", ()) for parameter in group["params"]]


def gradients_of(torch: Any, parameters: list[Any]) -> list[Any]:
    return [item.grad for item in parameters if isinstance(item, torch.Tensor) and item.is_leaf]


def state_of(optimizer: Any) -> Iterator[Any]:
    for state in list(vars(optimizer).get("state", {}).values()):
        for value in list(state.values()) if isinstance(state, dict) else (state,):
            yield from value if isinstance(value, (list, tuple)) else (value,)


def say_gradients(torch: Any, optimizer: Any) -> None:
    with torch._C.DisableTorchFunction():
        say_role(torch, "gradients", gradients_of(torch, parameters_of(optimizer)))


def say_roles(torch: Any, just_discovered: bool) -> None:
    """With `just_discovered`, the lists are whole: a block that is in none of them has no role."""
    parameters: list[Any] = []
    buffers: list[Any] = []
    caches: list[Any] = []
    for module in living("modules"):
        fields = vars(module)
        # A scripted module's tables are not dicts, and a half-built one has none.
        parameters += [value for _, value in list(fields.get("_parameters", {}).items())]
        parameters.append(fields.get("_flat_param"))
        for name, value in list(fields.get("_buffers", {}).items()):
            (caches if name in KV_CACHE_NAMES else buffers).append(value)
        caches += [fields[name] for name in KV_CACHE_NAMES if name in fields]
    optimizers = living("optimizers")
    parameters += [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
    parameters = list({id(parameter): parameter for parameter in parameters}.values())
    with torch._C.DisableTorchFunction():
        # A later role wins: a compiled graph holds optimizer state as its buffers.
        say_role(torch, "buffers", buffers)
        say_role(torch, "gradients", gradients_of(torch, parameters))
        say_role(torch, "parameters", parameters)
