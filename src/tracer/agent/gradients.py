"""Which of PyTorch's storages are gradients. They come and go with each step, between two inspections."""

from __future__ import annotations

from .link import TYPE_CHECKING, say_numbers

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any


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


def say_gradients(torch: Any, optimizer: Any) -> None:
    parameters = [parameter for group in vars(optimizer).get("param_groups", ()) for parameter in group["params"]]
    with torch._C.DisableTorchFunction():
        gradients = [item.grad for item in parameters if isinstance(item, torch.Tensor) and item.is_leaf]
        say_numbers("role gradients", {item.data_ptr() for item in plain_tensors(torch, gradients) if item.is_cuda})
