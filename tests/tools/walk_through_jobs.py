"""The jobs of walk_through.py. Each prints its PID once it is worth a look, and goes on until it is ended."""

import itertools
import os
import sys
import time

import torch
from torch import nn


def ready():
    print(os.getpid(), flush=True)


def encoder():
    layer = nn.TransformerEncoderLayer(1024, 8, 4096, batch_first=True)
    return nn.TransformerEncoder(layer, 6, enable_nested_tensor=False).cuda()


def step(model, optimizer, batch):
    model(torch.randn(batch, 256, 1024, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    time.sleep(0.1)


def train():
    model = encoder()
    optimizer = torch.optim.AdamW(model.parameters())
    step(model, optimizer, 16)
    ready()
    while True:
        step(model, optimizer, 16)


def fail():
    torch.cuda.set_per_process_memory_fraction(8 * 2**30 / torch.cuda.get_device_properties(0).total_memory)
    model = encoder()
    optimizer = torch.optim.AdamW(model.parameters())
    try:
        for batch in [8] * 10 + [128]:
            step(model, optimizer, batch)
    except torch.cuda.OutOfMemoryError:
        ready()
        time.sleep(600)


class Server:
    def __init__(self):
        self.model, self.answered = encoder().eval(), {}

    @torch.no_grad()
    def handle(self, request):
        self.answered[request] = self.model(torch.randn(4, 256, 1024, device="cuda"))


def serve():
    server = Server()
    ready()
    for request in itertools.count():
        server.handle(request)
        time.sleep(0.1)


class Captions(torch.utils.data.Dataset):
    """Reading a Python object writes its reference count, so each worker ends up with a copy."""

    def __init__(self):
        self.captions = [f"{index:0200}" for index in range(1_500_000)]

    def __len__(self):
        return len(self.captions)

    def __getitem__(self, index):
        return len(self.captions[index])


def load():
    loader = torch.utils.data.DataLoader(Captions(), batch_size=512, shuffle=True, num_workers=4)
    model = nn.Linear(512, 512).cuda()
    ready()
    for lengths in loader:
        model(lengths.float().cuda())
        time.sleep(0.05)


globals()[sys.argv[1]]()
