"""Runs the source in its first argument, dumps `job.pickle`, and prints PyTorch's own figures for that moment."""

import json
import random
import sys

import torch

MiB = 2**20
record = torch.cuda.memory._record_memory_history


def take(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def train(steps=3):
    layers = [layer for _ in range(3) for layer in (torch.nn.Linear(1024, 1024), torch.nn.ReLU())]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(4099, 1024, device="cuda")).sum().backward()
        optimizer.step()
    return model, optimizer


def churn(seed, turns=400):
    """Takes and frees odd sizes in no order, and empties the cache now and then."""
    chance, held = random.Random(seed), []
    for _ in range(turns):
        if len(held) > 20 or held and chance.random() < 0.4:
            held.pop(chance.randrange(len(held)))
        else:
            held.append(take(int(2 ** chance.uniform(4, 26.5))))
        if chance.random() < 0.03:
            torch.cuda.empty_cache()
    return held


exec(compile(sys.argv[1], "job.py", "exec"))
torch.cuda.memory._dump_snapshot("job.pickle")
truth = torch.cuda.memory_stats()
torch.cuda.empty_cache()
print(json.dumps(truth | {"returned": truth["reserved_bytes.all.current"] - torch.cuda.memory_reserved()}))
