"""What PyTorch keeps for itself has its own owner, and advice that is true of it."""

import pytest
from conftest import TORCH, MiB


def test_autocast_keeps_copies_of_weights_and_of_nothing_else(run):
    job = run("""
        net = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048, bias=False, device="cuda") for _ in range(6)])
        rows = torch.ones(2048, 2048, device="cuda")
        with torch.no_grad(), torch.autocast("cuda", torch.float16):
            first, second = net(rows), net(rows)
            mark("inside")
        mark("after")
    """)
    inside, after = job.at("inside"), job.at("after")
    copies = inside.truth["allocated"] - after.truth["allocated"]
    assert inside.owner("workspace", "autocast") == inside.finding("autocast-copies")["bytes"] == copies == 48 * MiB
    assert after.owner("workspace", "autocast") == 0


def test_what_the_backward_pass_allocates_has_its_owner_and_line(run):
    moment = run("""
        leaf = torch.ones(16 * MiB, device="cuda", requires_grad=True)
        loss = (leaf * leaf).sum()
        loss.backward()
        mark("done")
    """).at("done")
    assert moment.owner("workspace", "backward") == 64 * MiB
    assert [line["bytes"] for line in moment.gpu["lines"] if line["line"] == 4] == [64 * MiB]


def test_the_pinned_cache_is_known_in_every_version_and_promised_only_where_a_call_returns_it(run):
    moment = run("""
        torch.ones(1, device="cuda")
        kept, dropped = (torch.ones(size * MiB, dtype=torch.uint8).pin_memory() for size in (32, 100))
        del dropped
        mark("freed", can_empty=hasattr(torch._C, "_host_emptyCache"))
    """).at("freed")
    found = moment.finding("pinned-cache", "host")
    assert found["bytes"] == 128 * MiB
    assert ("_host_emptyCache" in found["remedy"]) == moment.truth["can_empty"]
    assert "cupy" not in found["remedy"].lower()


def test_a_loop_is_told_what_it_needs_and_an_idle_cache_how_to_return(run):
    job = run("""
        import time
        kept = torch.ones(16 * MiB, device="cuda")
        for _ in range(8):
            torch.ones(128 * MiB, device="cuda")
            time.sleep(0.06)
        mark("looping")
        time.sleep(2.5)
        mark("idle")
    """)
    looping, idle = (job.at(name).finding("allocator-cache") for name in ("looping", "idle"))
    assert looping["bytes"] == idle["bytes"] == 512 * MiB
    assert "needs 1.1 GiB" in looping["remedy"] and "empty_cache" not in looping["remedy"]
    assert "empty_cache() returns it" in idle["remedy"]


def test_the_end_has_the_advice_of_a_mark_there(run):
    job = run("""
        import time
        net = torch.nn.Linear(4096, 4096).cuda()
        for _ in range(8):
            net(torch.ones(8192, 4096, device="cuda")).sum().backward()
            time.sleep(0.06)
        mark("last")
    """)
    at_mark, at_end = job.at("last").process, job.report["processes"][0]

    def advice(process):
        on_gpu = [it for it in process["findings"] if it["memory"] == "gpu" and it["kind"] != "context"]
        return [(it["kind"], it["bytes"], it["remedy"]) for it in on_gpu]

    assert advice(at_end) == advice(at_mark) != []


def test_a_setting_is_added_to_the_one_that_the_job_has(run):
    if TORCH < (2, 9):
        pytest.skip("PYTORCH_ALLOC_CONF is newer")
    source = """
        large = torch.ones(64 * MiB, device="cuda")
        del large
        small = torch.ones(4 * MiB, device="cuda")
        mark("split")
    """
    moment = run(source, env={"PYTORCH_ALLOC_CONF": "garbage_collection_threshold:0.8"}).at("split")
    wanted = "PYTORCH_ALLOC_CONF=garbage_collection_threshold:0.8,expandable_segments:True"
    assert wanted in moment.finding("fragmentation")["remedy"]


def test_a_live_graphs_pool_is_its_own(run):
    job = run("""
        graph, rows = torch.cuda.CUDAGraph(), torch.ones(32 * MiB, device="cuda")
        with torch.cuda.graph(graph):
            rows * 2
        torch.cuda.empty_cache()
        mark("captured")
        del graph
        torch.cuda.empty_cache()
        mark("deleted")
    """)
    captured = job.at("captured")
    returned = captured.truth["gpu"] - job.at("deleted").truth["gpu"]
    assert captured.owner("cached", "graph") == captured.finding("private-pool")["bytes"]
    assert 128 * MiB <= captured.finding("private-pool")["bytes"] <= returned
    assert captured.finding("allocator-cache") is None


SLEEPER = """
    library = ctypes.CDLL(os.environ["ALLOCATOR"])
    allocator = torch.cuda.memory.CUDAPluggableAllocator(library._name, "take", "give")
    pool = torch.cuda.MemPool(allocator.allocator())
    outside = torch.ones(MiB, device="cuda")
    with torch.cuda.use_mem_pool(pool):
        net = torch.nn.Linear(4096, 8192, bias=False, device="cuda")
        scratch, dropped = torch.ones(16 * MiB, device="cuda"), torch.ones(8 * MiB, device="cuda")
    del dropped
    mark("loaded")
    library.go_to_sleep()
    del scratch
    mark("asleep")
    library.wake_up()
    mark("awake")
    os._exit(0)
"""


def test_a_pool_with_its_own_allocator_sleeps_and_wakes(run, sleeping_allocator):
    job = run(SLEEPER)
    for name, model, workspace, free in [("loaded", 128, 68, 32), ("asleep", 0, 4, 0), ("awake", 128, 4, 96)]:
        moment = job.at(name)
        bands = moment.gpu["bands"]
        assert (bands["model"], bands["workspace"]) == (model * MiB, workspace * MiB), name
        assert moment.owner("cached", "MemPool") == free * MiB, name
        assert sum(line["bytes"] for line in moment.gpu["lines"]) <= bands["model"] + bands["workspace"]
        assert moment.finding("allocator-cache") is None
    assert not [notice for notice in job.report["notices"] if "In process" in notice]
