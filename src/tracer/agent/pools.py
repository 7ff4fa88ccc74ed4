"""The counters of the frameworks' pools, read only from backends that the job has started itself."""

from __future__ import annotations

from .link import NUMBERS_IN_A_MESSAGE, TYPE_CHECKING, say, say_numbers
from .roles import instances, living, plain_tensors, with_subclasses

if TYPE_CHECKING:
    from typing import Any


def native_allocator(torch: Any) -> bool:
    return bool(torch.cuda.get_allocator_backend() == "native")


def say_graph_pools(torch: Any) -> None:
    """The segments that `empty_cache` would leave, however empty they are."""
    pools = set()
    for owner in living("graphs"):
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
        used = pinned_in_tensors(torch)
    say("pinned-cache", max(0, held - used))


def pinned_in_tensors(torch: Any) -> int:
    with torch._C.DisableTorchFunction():
        tensors = plain_tensors(torch, instances(with_subclasses(torch.Tensor)))
        storages = [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and tensor.is_pinned()]
    sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
    return sum(1 << (size - 1).bit_length() for size in sizes.values())


def say_cupy(cupy: Any) -> None:
    pool = cupy.get_default_memory_pool()
    say("pool cupy", cupy.cuda.runtime.getDevice(), pool.total_bytes(), pool.used_bytes())


def say_cupy_blocks(cupy: Any) -> None:
    """The blocks of live arrays, if they account for all that is in use: they tell what `free_all_blocks` leaves."""
    device = cupy.cuda.runtime.getDevice()
    memories = [array.data.mem for array in instances(with_subclasses(cupy.ndarray)) if array.data is not None]
    pooled = [memory for memory in memories if isinstance(memory, cupy.cuda.memory.PooledMemory)]
    blocks = {memory.ptr: memory.size for memory in pooled if memory.device_id == device}
    if len(blocks) <= NUMBERS_IN_A_MESSAGE and sum(blocks.values()) == cupy.get_default_memory_pool().used_bytes():
        say_cupy(cupy)


def say_jax(bridge: Any) -> None:
    # Asking JAX for its devices would start its backends.
    for name, backend in list(bridge._backends.items()):
        for device in backend.local_devices() if name in ("cuda", "gpu") else ():
            stats = device.memory_stats() or {}
            if stats.get("pool_bytes"):
                say("pool jax", device.local_hardware_id, stats["pool_bytes"], stats["bytes_in_use"])
