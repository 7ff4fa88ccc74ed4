"""Learns where PyTorch's C++ objects keep their fields, from small samples on the host.

The offsets differ between versions and builds, and a wrong one would give wrong answers. So each is found by
looking for a value that Python knows, such as a tensor's address, in the words of an object that must have it.
"""

from __future__ import annotations

import sys

from .link import TYPE_CHECKING, attempt, encode
from .native import peek, saved_offsets

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# In bytes. No object that is searched is larger.
LARGEST = 1024
# Where a pybind11 object keeps the address of its value, and the other Python objects that of their C++ half.
VALUE = 16


def word(address: int) -> int:
    return int.from_bytes(peek(encode(address)), sys.byteorder)


def where(start: int, is_wanted: Callable[[int], bool], size: int = LARGEST) -> int:
    """The offset of the first word that is wanted."""
    for offset in range(0, size, 8):
        if is_wanted(word(start + offset)):
            return offset
    raise LookupError


def offset_of(value: int, start: int, size: int = LARGEST) -> int:
    return where(start, value.__eq__, size)


class Layout:
    """Its `lines` are for `inspect/settings.rs`. It raises without the basic facts. Others that fail are notices."""

    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.facts: dict[str, int] = {}
        self.lines: list[bytes] = []
        with torch.enable_grad():
            self.tensors()
            for learn in (
                self.graphs,
                self.views,
                self.functions,
                self.saved_tensors,
                self.saving_hooks,
                self.saved_objects,
            ):
                attempt(learn)
        self.lines += [encode("layout", name, value) for name, value in self.facts.items()]

    def sample(self, *sizes: int, dtype: Any = None, leaf: bool = False) -> Any:
        return self.torch.zeros(sizes, dtype=dtype or self.torch.float32, device="cpu", requires_grad=leaf)

    def node_of(self, tensor: Any) -> int:
        return word(word(tensor._cdata + self.facts["tensor.autograd"]) + self.facts["autograd.node"])

    def tensors(self) -> None:
        torch, facts, tensor = self.torch, self.facts, self.sample(2, 3, 7)
        address = tensor._cdata
        facts["wrapper.tensor"] = offset_of(address, id(tensor), 64)
        facts["tensor.sizes"] = offset_of(7, address) - 24
        if [word(address + facts["tensor.sizes"] + 8 * index) for index in range(4)] != [3, 2, 3, 7]:
            raise LookupError
        others = {4: self.sample(1, dtype=torch.int64), 7: self.sample(1, dtype=torch.float64), 6: tensor}
        facts["tensor.dtype"] = next(
            offset
            for offset in range(facts["tensor.sizes"], LARGEST, 2)
            if all(word(other._cdata + offset) & 0xFFFF == number for number, other in others.items())
        )

        # From PyTorch 2.10, C++ holders add one to the count of the Python object.
        before = sys.getrefcount(tensor)
        view = tensor[0]
        facts["tensor.counted_in_wrapper"] = sys.getrefcount(tensor) - before
        storage = view.untyped_storage()
        alone = torch.UntypedStorage(8, device="cpu")
        before = sys.getrefcount(alone)
        view.set_(alone)
        facts["storage.counted_in_wrapper"] = sys.getrefcount(alone) - before

        facts["wrapper.storage"] = offset_of(storage._cdata, id(storage), 64)
        facts["tensor.storage"] = offset_of(storage._cdata, address)
        facts["storage.size"] = offset_of(storage.nbytes(), storage._cdata)
        facts["storage.data"] = data = offset_of(storage.data_ptr(), storage._cdata)
        # The next two words are a deleter and its argument, which for memory of its own is the data again.
        facts["storage.context"] = data + 8 + offset_of(storage.data_ptr(), storage._cdata + data + 8, 16)
        facts["storage.deleter"] = 2 * data + 24 - facts["storage.context"]

    def graphs(self) -> None:
        facts, first, second = self.facts, self.sample(3, leaf=True), self.sample(3, leaf=True)
        first.grad = self.sample(3)
        grad = first.grad._cdata
        meta = where(first._cdata, lambda found: any(word(found + offset) == grad for offset in range(0, 128, 8)))
        facts["autograd.grad"] = offset_of(grad, word(first._cdata + meta))
        facts["tensor.autograd"] = meta
        flags = word(second._cdata + meta)
        before = [word(flags + offset) & 0xFF for offset in range(256)]
        second.requires_grad_(False)
        facts["autograd.wanted"] = next(at for at, was in enumerate(before) if (was, word(flags + at) & 0xFF) == (1, 0))
        second.requires_grad_(True)

        product = first * second
        wrappers = [product.grad_fn, *[wrapper for wrapper, _ in product.grad_fn.next_functions]]
        node, left, right = [word(id(wrapper) + VALUE) for wrapper in wrappers]
        facts["autograd.node"] = offset_of(node, word(product._cdata + meta))
        facts["wrapper.node"] = VALUE
        edges = where(node, lambda found: word(found) == left)
        facts["edge.size"] = offset_of(right, word(node + edges), 64)
        facts["node.next"] = edges
        facts["leaf.tensor"] = offset_of(first._cdata, left)
        self.lines.append(encode("type node", id(type(product.grad_fn))))

    def views(self) -> None:
        facts, leaf = self.facts, self.sample(2, 3, leaf=True)
        view = leaf[0]
        facts["view.base"] = offset_of(leaf._cdata, word(view._cdata + facts["tensor.autograd"]))
        # Changing a view in place hides the change's own node inside one of another class.
        changed, product = leaf.clone(), view * view
        changed[0].mul_(view)
        table = word(self.node_of(product))
        facts["slices.node"] = where(self.node_of(changed), lambda found: word(found) == table)

    def functions(self) -> None:
        def forward(context: Any, tensor: Any) -> Any:
            context.save_for_backward(tensor, tensor)
            return tensor.clone()

        facts, leaf = self.facts, self.sample(3, leaf=True)
        result = type("Sample", (self.torch.autograd.Function,), {"forward": staticmethod(forward)}).apply(leaf)  # type: ignore[attr-defined]
        context = result.grad_fn
        first, second = [word(id(saved) + VALUE) for saved in context._raw_saved_tensors]
        facts["saved.tensor"] = offset_of(leaf._cdata, first, second - first)
        facts["saved.size"] = second - first
        facts["context.saved"] = offset_of(first, id(context))
        facts["function.context"] = offset_of(id(context), self.node_of(result))

    def saved_tensors(self) -> None:
        leaf = self.sample(3, leaf=True)
        product = leaf * leaf
        node = product.grad_fn
        real = sorted(
            word(id(saved) + VALUE) - self.node_of(product) for saved in (node._raw_saved_self, node._raw_saved_other)
        )

        def offsets(kind: type) -> bytes:
            return saved_offsets(encode(id(kind), real[0], self.facts["saved.size"]))

        if sorted(map(int, offsets(type(node)).split())) != real:
            raise LookupError
        for kind in type.__subclasses__(object):
            if not kind.__flags__ & 1 << 9 and "next_functions" in vars(kind) and kind.__module__ == "builtins":
                self.lines.append(encode("saved", kind.__name__, offsets(kind).decode()))

    def saving_hooks(self) -> None:
        facts, leaf, packed = self.facts, self.sample(3, leaf=True), object()
        functions = {"hooks.pack": lambda _: packed, "hooks.unpack": lambda _: leaf}
        with self.torch.autograd.graph.saved_tensors_hooks(*functions.values()):
            result = leaf.sin()
        wrapper = result.grad_fn._raw_saved_self
        saved = word(id(wrapper) + VALUE)
        hooks = where(
            saved, lambda found: id(packed) in [word(found + 8 * index) for index in range(8)], facts["saved.size"]
        )
        for name, value in (functions | {"hooks.packed": packed}).items():
            facts[name] = offset_of(id(value), word(saved + hooks), 64)
        facts["saved.hooks"] = hooks

    def saved_objects(self) -> None:
        make = getattr(self.torch._C._autograd, "_make_saved_tensor", None)
        if make is not None:
            owner = make(self.sample(3), is_output=False)
            # The value's address comes a second time, as a smart pointer, only in an object that owns it.
            self.facts["wrapper.saved"] = VALUE + 8 + offset_of(word(id(owner) + VALUE), id(owner) + VALUE + 8, 16)
            self.lines.append(encode("type saved", id(type(owner))))
