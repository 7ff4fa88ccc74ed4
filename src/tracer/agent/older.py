"""Lists the frameworks' pools in a job that has just been attached to, whose collector has not seen them grow."""

from __future__ import annotations

from .link import TYPE_CHECKING, attempt, loaded, say, say_numbers
from .pools import counters, native_allocator, say_blocks, say_every_cupy, say_jax

if TYPE_CHECKING:
    from typing import Any


def say_older_pytorch(torch: Any) -> None:
    if not native_allocator(torch):
        for device in range(torch.cuda.device_count()):
            # The counters of a device that has no context would make one.
            if torch._C._cuda_hasPrimaryContext(device):
                say("older-pool async", device, torch.cuda.memory_reserved(device), torch.cuda.memory_allocated(device))
        say("blocks-end")
        return
    segments: dict[str, list[int]] = {}
    for segment in torch.cuda.memory_snapshot():
        lead = f"older-segments {segment['device']} {int(segment.get('is_expandable', False))}"
        segments.setdefault(lead, []).extend((segment["address"], segment["total_size"]))
    for lead, numbers in segments.items():
        say_numbers(lead, numbers)
    say_blocks(torch)


def say_older() -> None:
    if (torch := loaded("torch")) is not None and torch.cuda.is_initialized():
        attempt(say_older_pytorch, torch)
    else:
        say("blocks-end")
    # An earlier collector may have been told of them.
    counters.update(dict.fromkeys(counters, (0, 0)))
    for name, read in (("cupy", say_every_cupy), ("jax._src.xla_bridge", say_jax)):
        if (module := loaded(name)) is not None:
            attempt(read, module)
    for (allocator, device), (size, used) in list(counters.items()):
        say("older-pool", allocator, device, size, used)
