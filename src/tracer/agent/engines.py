"""What the agent asks of inference engines. The collector's side is the table of engines."""

from __future__ import annotations

from .link import TYPE_CHECKING, attempt, encode, loaded, say
from .native import exception, inspect_and_wait

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

VLLM_WORKER = "vllm.v1.worker.gpu_worker"


def wrap(
    owner: Any, name: str, before: Callable[[], object] = bool, failed: Callable[..., object] = lambda *_: None
) -> None:
    """`failed` gets the arguments of a call that raises a ValueError. A version without the function is left alone."""
    original = vars(owner).get(name)
    if original is None:
        return

    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        attempt(before)
        try:
            return original(*arguments, **keywords)
        except BaseException as error:
            # The job's traceback is to have no frame of ours.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            if isinstance(error, ValueError):
                attempt(failed, *arguments, *keywords.values())
            raise

    vars(wrapper).update(vars(original), __wrapped__=original)
    setattr(owner, name, wrapper)


def say_teardown() -> None:
    inspect_and_wait(b"")
    say("teardown")


def hook_vllm_worker(module: Any) -> None:
    def say_share(snapshot: Any, config: Any, *_: object) -> None:
        share = int(snapshot.total_memory * config.gpu_memory_utilization)
        exception(encode("vLLM has no memory for its share of", share))

    wrap(module.Worker, "shutdown", before=say_teardown)
    wrap(module, "request_memory", failed=say_share)


def hook_vllm_cache(module: Any) -> None:
    def say_needed(_: int, needed: Callable[[], int], *__: object) -> None:
        exception(encode("vLLM has no memory for a KV cache of", needed()))

    wrap(module, "_check_enough_kv_cache_memory", failed=say_needed)


ENGINE_HOOKS = {VLLM_WORKER: hook_vllm_worker, "vllm.v1.core.kv_cache_utils": hook_vllm_cache}


def say_engine() -> None:
    if loaded(VLLM_WORKER) is not None:
        say("engine vllm")


def say_offloaded(cumem: Any) -> None:
    """vLLM's copies of what it has unmapped. The pinned pool rounds each up to a power of two."""
    allocations = list(getattr(cumem.CuMemAllocator.instance, "pointer_to_data", {}).values())
    sizes = [data.handle[1] for data in allocations if data.cpu_backup_tensor is not None]
    say("offloaded", sum(1 << (size - 1).bit_length() for size in sizes))
