"""What frameworks keep for themselves, where the stand-in driver cannot follow. Each remedy is applied."""

import pytest

MiB = 2**20
job = pytest.mark.job


def returned(run, memory="gpu"):
    return run.at("before").truth[memory] - run.at("after").truth[memory]


@job(
    """
    import gc, torch
    def once():
        layers = [torch.nn.Linear(256, 8192, bias=False), torch.nn.Linear(8192, 256, bias=False)]
        compiled = torch.compile(torch.nn.Sequential(*layers).cuda(), mode="reduce-overhead")
        with torch.no_grad():
            for _ in range(3):
                compiled(torch.zeros(8192, 256, device="cuda"))
    once(); gc.collect(); torch.cuda.empty_cache()
    mark("before"); torch.compiler.reset(); gc.collect(); torch.cuda.empty_cache(); mark("after")
    """,
    env={"TORCHINDUCTOR_COMPILE_THREADS": "1"},
)
def test_a_reset_returns_a_compiled_graphs_pool(run):
    before = run.at("before")
    assert 256 * MiB <= before.finding("private-pool")["bytes"] <= returned(run)
    assert before.finding("allocator-cache")["bytes"] == 0


@job("""
    from numba import cuda
    cuda.device_array(300 * MiB, "b")
    mark("before"); cuda.current_context().memory_manager.deallocations.clear(); mark("after")
""")
def test_numbas_queue_returns_its_bytes(run):
    assert run.at("before").finding("allocator-cache")["bytes"] == returned(run) == 300 * MiB


@job("""
    import cupy, cupyx
    live = cupy.zeros(48 * MiB, "b")
    cupyx.zeros_pinned(256 * MiB, "b")
    mark("before"); cupy.get_default_pinned_memory_pool().free_all_blocks(); mark("after")
""")
def test_cupy_has_lines_and_a_pinned_cache(run):
    before = run.at("before")
    assert [(line["line"], line["bytes"]) for line in before.gpu["lines"]] == [(4, 48 * MiB)]
    assert before.finding("pinned-cache", "host")["bytes"] == pytest.approx(returned(run, "host"), abs=8 * MiB)


@job(
    """
    import jax.numpy as jnp
    live = jnp.zeros(64 * MiB, "int8").block_until_ready()
    mark("made")
    try:
        jnp.zeros(2 * GiB, "float32").block_until_ready()
    except Exception:
        mark("refused")
    """,
    env={"XLA_CLIENT_MEM_FRACTION": ".02"},
)
def test_jax_has_lines_and_refusals_and_keeps_to_the_jobs_variable(run):
    made = run.at("made")
    assert (made.gpu["lines"][0]["line"], made.gpu["lines"][0]["bytes"]) == (4, 64 * MiB)
    assert "lower XLA_CLIENT_MEM_FRACTION" in made.finding("preallocated-pool")["remedy"]
    refused = run.at("refused").finding("failed-allocation")
    assert refused["bytes"] == 8192 * MiB and "raise XLA_CLIENT_MEM_FRACTION" in refused["remedy"]
