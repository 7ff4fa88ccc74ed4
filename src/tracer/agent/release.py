"""The frameworks' calls for `vramscope release`. They run on the tracer's thread, while new captures are held back."""

from __future__ import annotations

import gc

from .link import TYPE_CHECKING, class_in, encode, guarded, loaded, namespace, started_pytorch, with_instances
from .native import collect_garbage, release_fact, release_found
from .pools import counters, devices_in_use
from .segments import pool_of_graph

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any


def has_instances(module: str, name: str) -> bool:
    return with_instances([class_in(module, name)], bool)


def streams_are_capturing(torch: Any) -> bool:
    """Finds a capture that began before an attach, by the stream objects that the job has."""

    def is_capturing(stream: Any) -> bool:
        # An external stream may have been destroyed. PyTorch's own never are.
        if type(stream) is not torch.cuda.Stream:
            return False
        torch.cuda.set_stream(stream)
        answer = bool(torch.cuda.is_current_stream_capturing())
        torch.cuda.set_stream(torch.cuda.default_stream(stream.device))
        return answer

    if torch and with_instances([torch.cuda.Stream], lambda streams: any(map(is_capturing, streams))):
        return True
    kind = class_in("cupy.cuda", "Stream")
    return with_instances([kind], lambda streams: any(it.ptr and kind.is_capturing(it) for it in streams))


def find_unseen_capturer(torch: Any) -> str | None:
    """Names something with which the job may have begun a capture before the attach, on a stream that we cannot find.

    The tracer itself looks for native libraries that can.
    """

    def has_unfinished(graphs: list[Any]) -> bool:
        return any(pool_of_graph(torch, graph) is None for graph in graphs)

    def has_looked_up_capture(libraries: list[Any]) -> bool:
        # A library of ctypes keeps each function that it has been asked for.
        return any("StreamBeginCapture" in name for library in libraries for name in list(namespace(library)))

    if torch and with_instances([torch.cuda.CUDAGraph], has_unfinished):
        return "a torch.cuda.CUDAGraph that has not finished one"
    return "ctypes" if with_instances([class_in("ctypes", "CDLL")], has_looked_up_capture) else None


def has_pytorch_graph() -> bool:
    found = has_instances("torch.cuda", "CUDAGraph")
    if found:
        release_found(b"graph")
    return found


def rule_out_older_graphs() -> None:
    """A graph that CuPy or PyTorch captured before an attach is seen only as its Python object."""
    graph = class_in("cupy.cuda", "Graph")
    # The search finds only objects that the garbage collector tracks.
    can_be_found = graph is not None and graph.__flags__ & 1 << 14
    if can_be_found and not with_instances([graph, class_in("torch.cuda", "CUDAGraph")], bool):
        release_found(b"no older graph")


def cupy_devices() -> list[int]:
    """Empty if there may be a graph: it keeps no claim on the blocks that CuPy gave out during its capture."""
    return [] if release_fact(b"graphs") else [device for allocator, device in list(counters) if allocator == "cupy"]


def calls_for(request: bytes, torch: Any) -> Iterator[Callable[[], object]]:
    cupy = loaded("cupy")
    if request == b"check":
        has_pytorch_graph()
        if not release_fact(b"preloaded") and (capturer := find_unseen_capturer(torch)):
            release_found(encode("capturer", capturer))
    elif request == b"garbage":
        yield lambda: guarded(lambda: collect_garbage(gc.collect))
    elif request == b"shared" and torch:
        yield lambda: guarded(torch._C._cuda_ipc_collect)
    elif request == b"pytorch" and torch:
        # This leaves the private pools of live graphs alone.
        yield lambda: guarded(torch._C._cuda_emptyCache, is_slow=True)
    elif request == b"cupy" and cupy:
        for device in cupy_devices():
            cupy.cuda.runtime.setDevice(device)
            yield cupy.get_default_memory_pool().free_all_blocks
    elif request == b"pinned":
        # A graph may copy from a pinned block that has since gone back to the cache.
        empty = namespace(loaded("torch._C")).get("_host_emptyCache")
        if empty and not has_pytorch_graph():
            yield lambda: guarded(empty, is_slow=True)
        for device in cupy_devices()[:1]:
            cupy.cuda.runtime.setDevice(device)
            yield cupy.get_default_pinned_memory_pool().free_all_blocks


def carry_out_request() -> None:
    torch = started_pytorch()
    # A new thread is on device 0, where its first CUDA call would make a context if the job has none there.
    for device in devices_in_use()[:1] if torch else ():
        torch._C._cuda_setDevice(device)
    if not release_fact(b"preloaded"):
        if streams_are_capturing(torch):
            release_found(b"capture")
            return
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
