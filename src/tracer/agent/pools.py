"""The counters of the frameworks' pools, read only from backends that the job has started itself."""

from __future__ import annotations

from .link import TYPE_CHECKING, say, say_numbers

if TYPE_CHECKING:
    from typing import Any

# What was last said of each pool, by its allocator and its device.
counters: dict[tuple[str, int], tuple[int, int]] = {}


def native_allocator(torch: Any) -> bool:
    return bool(torch.cuda.get_allocator_backend() == "native")


def say_graph_pools(torch: Any, owners: list[Any]) -> None:
    """The segments that `empty_cache` would leave, however empty they are."""
    pools = set()
    for owner in owners:
        try:
            pools.add(tuple(owner.pool() if isinstance(owner, torch.cuda.CUDAGraph) else owner.id))
        except RuntimeError:
            continue  # Not captured yet, or reset.
    segments = torch.cuda.memory_snapshot() if pools and native_allocator(torch) else []
    held = [segment for segment in segments if tuple(segment.get("segment_pool_id", ())) in pools]
    say("graph-pools", *[number for segment in held[:4000] for number in (segment["address"], segment["total_size"])])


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
    if used and "active_bytes" in stats and torch.__version__ < "2.13":
        # These versions go on counting a block as in use if it is freed without ever having been on a stream.
        say("pinned-pool", held)
    else:
        say("pinned-cache", max(0, held - used))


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


def say_jax(bridge: Any) -> None:
    # Asking JAX for its devices would start its backends.
    for name, backend in list(bridge._backends.items()):
        for device in backend.local_devices() if name in ("cuda", "gpu") else ():
            stats = device.memory_stats() or {}
            if stats.get("pool_bytes"):
                say_counters("jax", device.local_hardware_id, stats["pool_bytes"], stats["bytes_in_use"])
