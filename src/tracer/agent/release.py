"""The frameworks' calls for `vramscope release`. They run on the tracer's thread, while new captures are held back."""

from __future__ import annotations

import gc

from .inspection import class_in
from .link import TYPE_CHECKING, encode, loaded
from .native import instances, release_fact, release_found
from .pools import counters

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

# Modules through which a job can capture a graph that is no object of CuPy's or PyTorch's.
GRAPH_MAKERS = ("cuda.bindings.driver", "cuda.bindings.runtime", "cuda.core", "warp", "pycuda")


def started_pytorch() -> Any:
    torch = loaded("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


def find(module: str, name: str) -> list[Any]:
    """The live objects of a class, if the job has loaded it."""
    kind = class_in(module, name)
    references = instances(encode(id(kind))) if kind else []
    if not isinstance(references, list):
        raise TimeoutError
    return [found for reference in references if (found := reference()) is not None]


def use_a_device_with_a_context(torch: Any) -> None:
    """A new thread is on device 0, where its first CUDA call would make a context if the job has none there."""
    for device in range(torch._C._cuda_getDeviceCount()):
        if torch._C._cuda_hasPrimaryContext(device):
            torch.cuda.set_device(device)
            return


def streams_are_capturing(torch: Any) -> bool:
    """Finds a capture that began before an attach, by the stream objects that the job has."""
    # An external stream may have been destroyed. PyTorch's own never are.
    streams = [stream for stream in find("torch.cuda", "Stream") if type(stream) is torch.cuda.Stream] if torch else []
    for stream in streams:
        torch.cuda.set_stream(stream)
        is_capturing = torch.cuda.is_current_stream_capturing()
        torch.cuda.set_stream(torch.cuda.default_stream(stream.device))
        if is_capturing:
            return True
    return any(stream.ptr and stream.is_capturing() for stream in find("cupy.cuda", "Stream"))


def has_pytorch_graph() -> bool:
    found = bool(find("torch.cuda", "CUDAGraph"))
    if found:
        release_found(b"graph")
    return found


def rule_out_older_graphs() -> None:
    """A graph from before an attach is seen only as an object of CuPy's or PyTorch's: no one else may make one."""
    graph = class_in("cupy.cuda", "Graph")
    is_tracked = graph is not None and graph.__flags__ & 1 << 14
    has_other_maker = any(map(loaded, GRAPH_MAKERS))
    if is_tracked and not has_other_maker and not find("cupy.cuda", "Graph") and not find("torch.cuda", "CUDAGraph"):
        release_found(b"no older graph")


def cupy_devices() -> list[int]:
    """None if there may be a graph: it keeps no claim on the blocks that CuPy gave out during its capture."""
    return [] if release_fact(b"graphs") else [device for allocator, device in counters if allocator == "cupy"]


def calls_for(request: bytes, torch: Any) -> Iterator[Callable[[], object]]:
    cupy = loaded("cupy")
    if request == b"check":
        has_pytorch_graph()
    elif request == b"garbage":
        yield gc.collect
    elif request == b"shared" and torch:
        yield torch.cuda.ipc_collect
    elif request == b"pytorch" and torch:
        # This leaves the private pools of live graphs alone.
        yield torch.cuda.empty_cache
    elif request == b"cupy" and cupy:
        for device in cupy_devices():
            cupy.cuda.runtime.setDevice(device)
            yield cupy.get_default_memory_pool().free_all_blocks
    elif request == b"pinned":
        # A graph may copy from a pinned block that has since gone back to the cache.
        empty = getattr(loaded("torch._C"), "_host_emptyCache", None)
        if empty and not has_pytorch_graph():
            yield empty
        for device in cupy_devices()[:1]:
            cupy.cuda.runtime.setDevice(device)
            yield cupy.get_default_pinned_memory_pool().free_all_blocks


def release() -> None:
    torch = started_pytorch()
    if torch:
        use_a_device_with_a_context(torch)
    if not release_fact(b"preloaded") and streams_are_capturing(torch):
        release_found(b"capture")
        return
    if not release_fact(b"preloaded"):
        rule_out_older_graphs()
    for call in calls_for(release_fact(b"request"), torch):
        # A capture that is being held back has already told its allocator, and must not be kept waiting.
        if release_fact(b"capturing"):
            release_found(b"capture")
            return
        try:
            call()
        except RuntimeError:
            # Older versions of PyTorch refuse to empty the cache once a capture has told the allocator.
            if not release_fact(b"capturing"):
                raise
            release_found(b"capture")
