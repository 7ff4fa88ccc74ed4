"""The tracer and its agent give PyTorch's blocks the right owners."""

import pytest
from conftest import TORCH, MiB

TRAINING = """
    model = torch.nn.Sequential(torch.nn.Linear(2048, 4096, bias=False), torch.nn.Linear(4096, 1024, bias=False)).cuda()
    model.register_buffer("table", torch.ones(3 * MiB, device="cuda"))
    optimizer = torch.optim.AdamW(model.parameters())
    mark("built")
    model(torch.ones(512, 2048, device="cuda")).sum().backward()
    optimizer.step()
    mark("stepped")
    optimizer.zero_grad()
    mark("cleared")
"""
WEIGHTS = 48 * MiB


@pytest.mark.parametrize("allocator", ["expandable_segments:False", "expandable_segments:True"])
def test_parameters_gradients_and_optimizer_state_are_told_apart(run, allocator):
    job = run(TRAINING, env={"PYTORCH_CUDA_ALLOC_CONF": allocator})
    for name, gradients, state in [("built", 0, 0), ("stepped", WEIGHTS, 2 * WEIGHTS), ("cleared", 0, 2 * WEIGHTS)]:
        moment = job.at(name)
        roles = [moment.owner("model", role) for role in ("parameters", "buffers", "gradients", "optimizer state")]
        assert roles == [WEIGHTS, 12 * MiB, gradients, state], name
        assert moment.gpu["bands"]["context"] == 500 * MiB
        assert moment.owner("cached", "PyTorch") == moment.truth["reserved"] - moment.truth["allocated"]


def test_a_freed_tensor_is_cached_until_the_cache_is_emptied(run):
    job = run("""
        data = torch.ones(64 * MiB, device="cuda")
        mark("held")
        del data
        mark("deleted")
        torch.cuda.empty_cache()
        mark("emptied")
    """)
    bands = [job.at(name).gpu["bands"] for name in ("held", "deleted", "emptied")]
    assert [(band["workspace"], band["cached"]) for band in bands] == [(256 * MiB, 0), (0, 256 * MiB), (0, 0)]
    lines = [(line["line"], line["bytes"]) for line in job.at("held").gpu["lines"] if line["file"].endswith("job.py")]
    assert (2, 256 * MiB) in lines


def test_cublas_workspaces_are_a_finding_only_where_pytorch_keeps_them(run):
    finished = run("""
        x = torch.ones(512, 512, device="cuda")
        x @ x
        mark("used")
        torch._C._cuda_clearCublasWorkspaces()
        mark("cleared")
    """)
    used, cleared = finished.at("used"), finished.at("cleared")
    kept = used.truth["allocated"] - cleared.truth["allocated"]
    assert (kept == 0) == (TORCH >= (2, 16))
    assert (used.finding("cublas-workspace") or {"bytes": 0})["bytes"] == kept
    assert cleared.finding("cublas-workspace") is None
