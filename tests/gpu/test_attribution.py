"""Bands and owners of the programs that people run, held against the frameworks' own figures."""

import pytest

MiB = 2**20
job = pytest.mark.job
WEIGHTS = 4 * (2048 * 2048 + 2048) * 4

TRAIN = """
    import torch
    def network():
        return torch.nn.Sequential(*[torch.nn.Linear(2048, 2048) for _ in range(4)])
    def train(model, steps=30, compile_step=False):
        global optimizer
        optimizer = torch.optim.Adam(model.parameters())
        step = torch.compile(optimizer.step, backend="eager") if compile_step else optimizer.step
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(torch.randn(512, 2048, device="cuda")).sum()
            loss.backward()
            step()
        torch.cuda.synchronize()
        mark("trained", allocated=torch.cuda.memory_allocated(), reserved=torch.cuda.memory_reserved())
"""
GROUP = """
    import torch.distributed as dist
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
"""
LOCAL = {"NCCL_SOCKET_IFNAME": "lo"}


def near(value):
    return pytest.approx(value, abs=4 * MiB)


def has_every_role(run):
    trained = run.at("trained")
    roles = [trained.owner("model", name) for name in ("parameters", "gradients", "optimizer state")]
    assert roles == near([WEIGHTS, WEIGHTS, 2 * WEIGHTS])
    assert "model" not in trained.gpu["estimated"]
    assert trained.gpu["bands"]["cached"] == near(trained.truth["reserved"] - trained.truth["allocated"])
    return trained


@job(TRAIN + "    train(network().cuda())", env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
def test_async_allocator(run):
    has_every_role(run)


@job(TRAIN + "    train(torch.compile(network().cuda(), fullgraph=True), 300, compile_step=True)")
def test_compiled(run):
    has_every_role(run)
    assert "<vramscope agent>" not in run.job.stderr


@job(TRAIN + GROUP + "    train(torch.nn.parallel.DistributedDataParallel(network().cuda()))", env=LOCAL)
def test_ddp(run):
    trained = has_every_role(run)
    assert trained.owner("model", "gradient buckets") == near(WEIGHTS)
    assert trained.owner("libraries", "NCCL") > 32 * MiB


@job(TRAIN + GROUP + "    from torch.distributed.fsdp import fully_shard\n    train(fully_shard(network()))", env=LOCAL)
def test_fsdp2(run):
    has_every_role(run)


@job(
    TRAIN
    + GROUP
    + "    from torch.distributed.fsdp import FullyShardedDataParallel as F\n    train(F(network().cuda()))",
    env=LOCAL,
)
def test_fsdp1(run):
    has_every_role(run)


@job(
    TRAIN
    + """
    import copy
    with torch.device("cuda"):
        built = network()
    built[1].weight = built[0].weight
    built[2].weight = torch.nn.Parameter(built[0].weight.detach()[:1024])
    mark("tied")
    copied = copy.deepcopy(network().cuda())
    torch.save(copied, "model.pt")
    loaded = torch.load("model.pt", weights_only=False)
    mark("copied and loaded")
    copied.cpu(); loaded.half()
    mark("moved")
    """
)
def test_models_however_made(run):
    models = [run.at(name).gpu["bands"]["model"] for name in ("tied", "copied and loaded", "moved")]
    assert models == near([0.5 * WEIGHTS, 2.5 * WEIGHTS, WEIGHTS])
    assert run.at("moved").owner("model", "parameters", "host") == near(WEIGHTS)


@job(
    TRAIN
    + """
    torch.cuda.memory._record_memory_history()
    with torch.profiler.profile(profile_memory=True) as profile:
        train(network().cuda(), 3)
    events = profile.key_averages()
    kernels, memory = sum(e.self_device_time_total > 0 for e in events), sum(e.device_memory_usage > 0 for e in events)
    mark("profiled", kernels=kernels, memory=memory, history=len(torch.cuda.memory._snapshot()["device_traces"][0]))
    """
)
def test_pytorchs_own_recorders_still_work(run):
    truth = run.at("profiled").truth
    assert min(truth["kernels"], truth["memory"], truth["history"]) > 0


@job("""
    import torch
    image = torch.randn(8, 64, 128, 128, device="cuda") + 1
    mark("start")
    torch.nn.functional.conv2d(image, torch.randn(64, 64, 3, 3, device="cuda"))
    torch.eye(512, device="cuda").to_sparse_csr() @ torch.ones(512, 512, device="cuda")
    mark("libraries")
    streams = [torch.cuda.Stream() for _ in range(64)]
    mark("streams")
    graphs = [torch.cuda.CUDAGraph() for _ in range(20)]
    for graph in graphs:
        with torch.cuda.graph(graph):
            for _ in range(300):
                image += 1
        graph.replay()
    mark("graphs")
""")
def test_libraries_by_name_and_context_by_part(run):
    assert run.at("libraries").owner("libraries", "cuDNN") > 0
    grown = run.at("streams").truth["gpu"] - run.at("libraries").truth["gpu"]
    assert run.at("streams").owner("context", "streams") - run.at("libraries").owner("context", "streams") == grown > 0
    assert run.at("graphs").owner("context", "graphs") > 0
    assert run.at("start").owner("context", "stack reservation") > run.at("start").owner("context", "base") > 0


@job("""
    import finetune
    finetune.main(12, mark)
""")
def test_transformer(run):
    weights = 124_439_808 * 4
    assert run.at("loaded").owner("model", "parameters") == pytest.approx(weights, rel=0.02)
    assert run.at("trained").owner("model", "optimizer state") == pytest.approx(2 * weights, rel=0.02)
    assert run.at("deleted").gpu["bands"]["model"] == 0
    assert "finetune.kept_logits" in run.at("deleted").finding("still-referenced")["text"]
    lines = run.at("trained").gpu["lines"]
    assert {line["file"].rsplit("/")[-1] for line in lines} == {"finetune.py"}


@job("""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel
    model = GPT2LMHeadModel(GPT2Config(n_layer=4)).cuda().eval()
    tokens = torch.randint(50257, (16, 512), device="cuda")
    with torch.no_grad():
        cache = model(tokens, use_cache=True).past_key_values
    mark("cached", size=sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers))
    loss = model.train()(tokens, labels=tokens).loss
    mark("forward")
""")
def test_kv_cache_and_forward(run):
    assert run.at("cached").owner("workspace", "KV cache") == near(run.at("cached").truth["size"])
    assert run.at("forward").owner("workspace", "forward") > 1024 * MiB


@job(
    """
    import os, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    held = raw(256 * (rank + 1))
    for index, batch in enumerate(torch.utils.data.DataLoader(torch.ones(64, 2**18), num_workers=2, pin_memory=True)):
        if index == 20:
            dist.barrier(); mark(f"rank {rank}"); dist.barrier()
    """,
    launcher=["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29611"],
    env={"GLOO_SOCKET_IFNAME": "lo"},
)
def test_ranks_and_their_workers(run):
    ranks = [run.at(f"rank {rank}") for rank in (0, 1)]
    assert [rank.gpu["bands"]["workspace"] for rank in ranks] == [256 * MiB, 512 * MiB]
    everyone = run.report["marks"][0]["processes"]
    for rank in ranks:
        workers = [process for process in everyone if process["parent"] == rank.process["pid"]]
        assert [(worker["traced"], worker["gpu"]) for worker in workers] == [(True, [])] * 2


@job(
    TRAIN
    + """
    import gc
    torch.optim.SGD([torch.ones(1)])  # The first optimizer is caught in a cycle, by the imports that it sets off.
    gc.disable()
    model = network().cuda()
    train(model, 300)
    del model, optimizer
    torch._C._cuda_clearCublasWorkspaces()
    mark("deleted", allocated=torch.cuda.memory_allocated())
    """
)
def test_the_agent_keeps_nothing_alive(run):
    assert run.at("deleted").truth["allocated"] == 0


@job("""
    import IPython
    shell = IPython.InteractiveShell.instance()
    for cell in [
        "import torch; from truth import *",
        "torch.ones(100 * MiB, device='cuda')",
        "batch = raw(2048)",
        "del batch; torch.cuda.empty_cache()",
        "mark('tidied')",
    ]:
        shell.run_cell(cell, store_history=True).raise_error()
""")
def test_a_notebooks_output_is_named_as_the_holder(run):
    assert [mark["name"] for mark in run.report["marks"]] == ["In[1]", "In[2]", "In[3]", "In[4]", "tidied", "In[5]"]
    text = run.at("tidied").finding("still-referenced")["text"]
    assert "400 MiB is held by Out[2]" in text and "from In[2]:1" in text


@job("""
    import signal, time, psutil, torch
    model = torch.nn.Linear(4096, 4096, bias=False, device="cuda")
    doomed = raw(300)
    mark("before")
    collector = next(child for child in psutil.Process().parent().children() if "collect" in child.cmdline())
    collector.send_signal(signal.SIGSTOP)
    for _ in range(40_000):
        torch.empty(8, device="cuda")
    del doomed
    unseen = raw(100)
    collector.send_signal(signal.SIGCONT)
    time.sleep(1)
    mark("after", allocated=torch.cuda.memory_allocated(), reserved=torch.cuda.memory_reserved())
""")
def test_blocks_are_listed_again_after_a_flood(request, runs):
    run = runs[request.node.name].result()
    after = run.at("after")
    assert any("have been listed again" in notice for notice in run.report["notices"])
    assert (after.gpu["total"], after.gpu["estimated"]) == (after.truth["gpu"], [])
    assert after.owner("model", "parameters") == 64 * MiB
    assert after.gpu["bands"]["workspace"] == after.truth["allocated"] - 64 * MiB == 100 * MiB
    assert after.gpu["bands"]["cached"] == after.truth["reserved"] - after.truth["allocated"]


@job("""
    import torch
    torch.ones(1, device="cuda")
    mark("before")
    matrix = torch.eye(2048, device="cuda").to_sparse_csr()
    (matrix @ matrix).values().sum().item()
    mark("after")
""")
def test_cusparse_owns_its_kernels(run):
    assert run.at("after").owner("libraries", "cuSPARSE") > run.at("before").owner("libraries", "cuSPARSE")
