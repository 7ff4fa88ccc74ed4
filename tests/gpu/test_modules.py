"""Modules, fit and failures where the stand-in driver cannot follow: cuDNN, compiled code, NCCL and a Trainer."""

import re

import pytest
from conftest import MiB, Run

LAYERS = """
    import torch

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = torch.nn.Linear(1024, 4096, bias=False), torch.nn.Linear(4096, 1024, bias=False)

        def forward(self, rows):
            return self.down(self.up(rows).sin())

    model = torch.nn.Sequential(*[Layer() for _ in range(4)]).cuda()
"""
ONE_RANK = """
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
"""
TRAIN = """
    adam = torch.optim.Adam(model.parameters())
    for step in range(4):
        loss = model(torch.ones(8192, 1024, device="cuda")).sum()
        if step == 3:
            mark("forward")
        loss.backward()
        adam.step()
        if step == 3:
            mark("stepped")
        adam.zero_grad()
"""
DDP = "\n    model = torch.nn.parallel.DistributedDataParallel(model)\n"
FSDP = """
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap
    model = FullyShardedDataParallel(model, auto_wrap_policy=wrap.ModuleWrapPolicy([Layer]))
"""
FSDP2 = """
    from torch.distributed.fsdp import fully_shard
    for module in (*model, model):
        fully_shard(module)
"""


def modules(usage):
    return {module["name"].removeprefix("FSDP"): module for module in usage["modules"]}


def check_layers(run):
    forward, stepped = (modules(run.at(name).gpu)["Sequential.*"] for name in ("forward", "stepped"))
    assert forward["workspace"] == pytest.approx(4 * 288 * MiB, abs=100 * MiB)
    assert [stepped[key] // MiB for key in ("weights", "gradients", "optimizer")] == [128, 128, 256]
    assert (stepped["count"], run.at("stepped").gpu["steps"]) == (4, 4)


@pytest.mark.job(LAYERS + ONE_RANK + DDP + TRAIN)
def test_modules_under_ddp(run):
    check_layers(run)


@pytest.mark.job(LAYERS + ONE_RANK + FSDP + TRAIN)
def test_modules_under_fsdp(run):
    check_layers(run)


@pytest.mark.job(LAYERS + ONE_RANK + FSDP2 + TRAIN)
def test_modules_under_fully_shard(run):
    check_layers(run)


@pytest.mark.job(LAYERS + "\n    model = torch.compile(model)\n" + TRAIN)
def test_a_compiled_model_is_one_unit_with_its_weights_by_module(run):
    named = modules(run.at("forward").gpu)
    assert named["Sequential"]["compiled"] and named["Sequential"]["workspace"] >= 512 * MiB
    assert (named["Sequential.*.up"]["weights"], named["Sequential.*.up"]["workspace"]) == (64 * MiB, 0)


@pytest.mark.job("""
    import torch
    from transformers import ResNetConfig, ResNetForImageClassification
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000)).cuda()
    sgd = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for name, batch in (("small", 16), ("large", 64)):
        for step in range(4):
            if step == 1:
                torch.cuda.reset_peak_memory_stats()
            images, labels = torch.ones(batch, 3, 224, 224, device="cuda"), torch.zeros(batch, dtype=torch.long).cuda()
            model(images, labels=labels).loss.backward()
            sgd.step()
            sgd.zero_grad()
        print(torch.cuda.max_memory_allocated())
        mark(name, reserved=torch.cuda.memory_reserved())
""")
def test_a_small_batch_foretells_a_convolutional_nets_need(run):
    outside = run.at("large").gpu["total"] - run.at("large").truth["reserved"]
    foretold = next(at["in_use"] for at in run.at("small").gpu["fit"]["at"] if at["factor"] == 4)
    assert foretold == pytest.approx(int(run.job.stdout.split()[1]) + outside, rel=0.1)


LORA = """
    import lora
    mark("imported")
    lora.main({})
"""


@pytest.mark.job(LORA.format(16), status=1)
def test_the_first_advice_makes_a_failed_trainer_fit(run, tmp_path):
    (failure,) = [failure for failure in run.report["failures"] if failure["retried"] is None]
    assert (failure["step"], failure["phase"]) == (1, "forward") and ".layers.*" in failure["module"]
    parts = int(re.search(r"\. Use 1/(\d+) of the batch", " ".join(run.job.stderr.split()))[1])
    assert parts <= 16
    assert not Run("advised_trainer", tmp_path, LORA.format(16 // parts)).report["failures"]
