"""The counters of the frameworks' pools, read only from backends that the job has started itself."""

from __future__ import annotations

import gc

from .link import TYPE_CHECKING, encode, loaded, say, say_numbers
from .native import exception, follow

if TYPE_CHECKING:
    from typing import Any

# Each pool's key, by the module that brings it.
FRAMEWORKS = {"torch": "pytorch", "cupy": "cupy", "jax": "jax", "numba.cuda": "numba"}
# The variables that advice adds to, or must not contradict.
SETTINGS = (
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_ALLOC_CONF",
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
)

# What was last said of each pool, by its allocator and its device.
counters: dict[tuple[str, int], tuple[int, int]] = {}


def say_frameworks() -> None:
    for module, key in FRAMEWORKS.items():
        if loaded(module) is not None:
            say("loaded", key)
    # A script may have set them itself.
    environment = getattr(loaded("os"), "environ", {})
    for name in SETTINGS:
        if value := environment.get(name):
            say("setting", name, value)


def follow_arrays(module: Any, name: str) -> None:
    """Has the tracer note the line that makes each instance of a class."""
    if isinstance(kind := vars(module).get(name), type):
        follow(encode(id(kind)))


def native_allocator(torch: Any) -> bool:
    return bool(torch.cuda.get_allocator_backend() == "native")


def say_graph_pools(torch: Any, owners: list[Any]) -> None:
    """The segments that `empty_cache` would leave, however empty they are, by what keeps their pool."""
    keepers: dict[tuple[int, ...], str] = {}
    for owner in owners:
        try:
            if isinstance(owner, torch.cuda.CUDAGraph):
                keepers.setdefault(tuple(owner.pool()), "graph")
            elif hasattr(owner, "cuda_graphs_thread_pool"):
                # One that has been shut down has dropped its graph.
                if getattr(owner, "graph", None) is not None:
                    keepers[tuple(owner.cuda_graphs_thread_pool)] = "compiler"
            elif hasattr(owner, "id"):
                keepers[tuple(owner.id)] = "mempool"
        except RuntimeError:
            continue  # Not captured yet, or reset.
    segments = torch.cuda.memory_snapshot() if keepers and native_allocator(torch) else []
    kept = [(keepers.get(tuple(segment.get("segment_pool_id", ()))), segment) for segment in segments]
    held = [f"{keeper} {segment['address']} {segment['total_size']}" for keeper, segment in kept if keeper]
    say("private-pools", *held[:3000])


def say_blocks(torch: Any) -> None:
    """Every live block, for a collector that has lost track."""
    if not native_allocator(torch):
        return
    blocks: dict[int, list[int]] = {}
    for segment in torch.cuda.memory_snapshot():
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                blocks.setdefault(segment["device"], []).extend((address, block["size"]))
            address += block["size"]
    for device, numbers in blocks.items():
        say_numbers(f"blocks {device}", numbers)
    say("blocks-end")


def say_pinned_cache(torch: Any) -> None:
    # The public function says nothing until a tensor has been on the GPU.
    stats: Any = getattr(torch._C, "_cuda_hostMemoryStats", dict)()
    # The counters were renamed in PyTorch 2.9.
    names = ("allocated_bytes", "active_bytes") if "active_bytes" in stats else ("reserved_bytes", "allocated_bytes")
    held, used = (stats.get(name, {}).get("current", 0) for name in names)
    if not stats:
        # Before PyTorch 2.7 there are no counters.
        say("pinned-uncounted", int(hasattr(torch._C, "_host_emptyCache")))
    elif used and "active_bytes" in stats and torch.__version__ < "2.13":
        # These versions go on counting a block as in use if it is freed without ever having been on a stream.
        say("pinned-pool", held)
    else:
        say("pinned-cache", max(0, held - used))


def say_caps(torch: Any) -> None:
    """What `set_per_process_memory_fraction` allows. Asking of a device with no context would make one."""
    if hasattr(torch._C, "_cuda_getMemoryFraction") and torch.cuda.is_initialized() and native_allocator(torch):
        for device in filter(torch._C._cuda_hasPrimaryContext, range(torch._C._cuda_getDeviceCount())):
            fraction = torch._C._cuda_getMemoryFraction(device)
            say("cap", device, int(fraction * torch.cuda.get_device_properties(device).total_memory) * (fraction < 1))


def say_counters(allocator: str, device: int, size: int, used: int) -> None:
    if counters.get((allocator, device), (0, 0)) != (size, used):
        counters[allocator, device] = (size, used)
        say("pool", allocator, device, size, used)


def say_cupy(cupy: Any) -> None:
    """CuPy gives the counters of the calling thread's device."""
    pool = cupy.get_default_memory_pool()
    say_counters("cupy", cupy.cuda.runtime.getDevice(), pool.total_bytes(), pool.used_bytes())


def say_every_cupy(cupy: Any) -> None:
    """Only for a thread of ours. Choosing a device makes a context on it, so these are devices that have one."""
    say_cupy(cupy)
    for allocator, device in list(counters):
        if allocator == "cupy" and device != cupy.cuda.runtime.getDevice():
            cupy.cuda.runtime.setDevice(device)
            say_cupy(cupy)


def hook_cupy_refusals(memory: Any) -> None:
    """A request beyond the pool's own limit never reaches the driver."""
    original = memory.OutOfMemoryError.__init__

    def initialize(error: Exception, *arguments: Any, **keywords: Any) -> None:
        original(error, *arguments, **keywords)
        if getattr(error, "_limit", 0):
            exception(encode("CuPy has no memory under its limit for", getattr(error, "_size", "")))

    memory.OutOfMemoryError.__init__ = initialize


def say_cupy_pinned(cupy: Any) -> None:
    """The pool has no counter of bytes. Its free blocks are lists by their size, in its one dict."""
    for part in gc.get_referents(cupy.get_default_pinned_memory_pool()):
        if isinstance(part, dict):
            say("pinned-free cupy", sum(size * len(blocks) for size, blocks in list(part.items())))


def say_numba(driver: Any) -> None:
    """The buffers that the job has deleted, and that Numba will free with the next few."""
    addresses = []
    for device in list(vars(driver.driver).get("devices", {}).values()):
        manager = getattr(vars(device).get("primary_context"), "memory_manager", None)
        for _, handle, size in list(getattr(getattr(manager, "deallocations", None), "_cons", ())):
            if int(size):
                addresses.append(int(getattr(handle, "value", handle)))
    say_numbers("queued numba", addresses)


def say_jax(bridge: Any) -> None:
    # Asking JAX for its devices would start its backends.
    for name, backend in list(bridge._backends.items()):
        for device in backend.local_devices() if name in ("cuda", "gpu") else ():
            stats = device.memory_stats() or {}
            if stats.get("pool_bytes"):
                say_counters("jax", device.local_hardware_id, stats["pool_bytes"], stats["bytes_in_use"])
                say("pool-peak jax", device.local_hardware_id, stats.get("peak_bytes_in_use", 0))
