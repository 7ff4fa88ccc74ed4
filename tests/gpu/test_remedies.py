"""Each remedy that promises bytes is applied, and must return them within 2% or 4 MiB."""

import pytest

MiB = 2**20
job = pytest.mark.job


def kept(run, kind, memory="gpu", at_least=32 * MiB):
    before, after = run.at("before"), run.at("after")
    returned = before.truth[memory] - after.truth[memory]
    assert returned >= at_least
    assert before.finding(kind, memory)["bytes"] == pytest.approx(returned, rel=0.02, abs=4 * MiB)
    return before


PINNED_SEGMENT = """
    import torch
    whole = raw(1024); del whole
    spacer, pin = raw(300), raw(2)
    other = raw(2048); del other, spacer
    mark("before"); torch.cuda.empty_cache(); mark("after")
"""


@job(PINNED_SEGMENT)
def test_cache_leaves_out_pinned_segments(run):
    fragmentation = kept(run, "allocator-cache").finding("fragmentation")
    assert fragmentation["bytes"] == 1022 * MiB
    assert "truth.py:" in fragmentation["text"]


@job(PINNED_SEGMENT, env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
def test_cache_of_expandable_segments(run):
    kept(run, "allocator-cache")


@job("""
    import torch
    static = torch.ones(2**20, device="cuda")
    live, dead = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    for graph in (live, dead):
        with torch.cuda.graph(graph):
            static += static.repeat(128).sum()
    del graph, dead
    spare = raw(700); del spare
    mark("before"); torch.cuda.empty_cache(); mark("after")
    live.replay()
""")
def test_cache_leaves_out_a_live_graphs_pool(run):
    before = kept(run, "allocator-cache")
    assert before.gpu["bands"]["cached"] - before.finding("allocator-cache")["bytes"] >= 512 * MiB


@job("""
    import torch
    side, spare, waiting = torch.cuda.Stream(), raw(100), raw(600)
    with torch.cuda.stream(side):
        torch.cuda._sleep(6 * 10**9)
    waiting.record_stream(side)
    del waiting, spare
    mark("before", busy=not side.query()); torch.cuda.empty_cache(); mark("after")
""")
def test_cache_with_a_block_that_waits_for_a_stream(run):
    assert kept(run, "allocator-cache").truth["busy"]


@job("""
    import cupy
    first = cupy.empty(512 * MiB, "b"); del first
    pin, other = cupy.empty(8 * MiB, "b"), cupy.empty(900 * MiB, "b")
    del other
    mark("before"); cupy.get_default_memory_pool().free_all_blocks(); mark("after")
""")
def test_cache_of_cupy_leaves_out_split_chunks(run):
    kept(run, "allocator-cache")


@job("""
    import torch
    layer = torch.nn.Linear(512, 512).cuda()
    for stream in [torch.cuda.Stream() for _ in range(4)]:
        with torch.cuda.stream(stream):
            layer(torch.ones(64, 512, device="cuda")).sum().backward()
    torch.cuda.synchronize()
    del layer
    torch.cuda.empty_cache()
    mark("before", allocated=torch.cuda.memory_allocated())
    torch._C._cuda_clearCublasWorkspaces(); torch.cuda.empty_cache()
    mark("after")
""")
def test_cublas_workspaces(run):
    before = kept(run, "cublas-workspace")
    assert before.finding("cublas-workspace")["bytes"] == before.truth["allocated"]


@job("""
    import ctypes, cupy
    source = 'extern "C" __global__ void deep(int *o, int n) { volatile int f[1024]; '
    source += 'for (int i = 0; i < 1024; i++) f[i] = i * n; *o = f[n & 1023]; }'
    cupy.RawKernel(source, "deep")((1,), (1,), (cupy.empty(1, "i"), 3))
    cupy.cuda.Device().synchronize()
    mark("before")
    assert ctypes.CDLL("libcuda.so.1").cuCtxSetLimit(0, ctypes.c_size_t(1024)) == 0
    mark("after")
""")
def test_stack_reservation(run):
    assert "job.py:6" in kept(run, "stack-reservation").finding("stack-reservation")["text"]


@job("""
    import torch
    used, dropped = (torch.empty(size * MiB, dtype=torch.uint8, pin_memory=True) for size in (100, 300))
    del dropped
    mark("before"); torch._C._host_emptyCache(); mark("after")
""")
def test_pinned_cache(run):
    kept(run, "pinned-cache", "host")


@job("""
    import ctypes
    pieces = [bytes([1]) * 60_000 for _ in range(10_000)]
    pieces = pieces[::20] + pieces[-1:]
    mark("before"); ctypes.CDLL(None).malloc_trim(0); mark("after")
""")
def test_malloc_retained(run):
    kept(run, "malloc-retained", "host")
    assert run.at("after").finding("malloc-retained", "host")["bytes"] == 0


@job("""
    import gc, torch
    def validate():
        logits = raw(200)
        raise ValueError
    history = [raw(100) for _ in range(3)]
    try:
        validate()
    except ValueError as error:
        saved = error
    batch = raw(4096); del batch
    torch.cuda.empty_cache()
    mark("before"); del history, saved; gc.collect(); torch.cuda.empty_cache(); mark("after")
""")
def test_still_referenced(run):
    finding = kept(run, "still-referenced").finding("still-referenced")
    for words in ("history", "truth.py:", "saved, through its traceback"):
        assert words in finding["text"] + finding["remedy"]


@job(
    """
    import os, subprocess, sys
    import jax.numpy as jnp
    array = jnp.ones((8192, 8192)).block_until_ready()
    mark(sys.argv[1] if len(sys.argv) > 1 else "before")
    if len(sys.argv) == 1:
        subprocess.run([sys.executable, __file__, "after"], env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    """,
    env={"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.3"},
)
def test_preallocated_pool(run):
    kept(run, "preallocated-pool")


@job(
    """
    import torch
    held = raw(512)
    mark("holding")
    raw(4 * 1024 * 1024)
    """,
    status=1,
)
def test_failed_allocation(run):
    (process,) = [process for process in run.report["processes"] if process["traced"] and process["gpu"]]
    (finding,) = [finding for finding in process["findings"] if finding["kind"] == "failed-allocation"]
    assert (finding["bytes"], finding["level"]) == (2**42, "alarm")
    assert "4.0 TiB" in run.job.stderr.split("Out of memory at ")[1].split("vramscope: ")[0]


@job("""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel
    model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=256, n_head=4)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    losses = []
    for step in range(3000):
        tokens = torch.randint(50257, (4, 32 + step * 37 % 225), device="cuda")
        loss = model(tokens, labels=tokens).loss
        loss.backward(); optimizer.step(); optimizer.zero_grad()
        losses.append(loss.item())
        if step % 250 == 249:
            mark(f"step {step}")
""")
def test_healthy_training_raises_no_alarm(run):
    processes = run.report["processes"] + [process for mark in run.report["marks"] for process in mark["processes"]]
    # A neighbour on the GPU may well be leaking.
    processes = [process for process in processes if process["traced"]]
    assert len(processes) >= len(run.report["marks"]) == 12
    assert not [finding for process in processes for finding in process["findings"] if finding["level"] == "alarm"]
