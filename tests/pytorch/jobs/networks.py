"""Small networks whose memory can be worked out by hand."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Feed(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(1024, 4096, bias=False), nn.GELU(), nn.Linear(4096, 1024, bias=False)

    def forward(self, rows):
        return self.down(self.act(self.up(rows)))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.feed = nn.Linear(1024, 1024, bias=False), Feed()

    def forward(self, rows):
        return self.feed(self.mix(rows))


class Stack(nn.Module):
    """With `reentrant` true or false, its layers are checkpointed."""

    def __init__(self, depth=4, reentrant=None):
        super().__init__()
        self.layers, self.reentrant = nn.ModuleList(Layer() for _ in range(depth)), reentrant

    def forward(self, rows):
        for layer in self.layers:
            rows = layer(rows) if self.reentrant is None else checkpoint(layer, rows, use_reentrant=self.reentrant)
        return rows


def convolutions():
    torch.backends.cudnn.enabled = False
    widths = [3, 32, 64, 64, 128, 128]
    stages = [nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.ReLU()) for a, b in zip(widths, widths[1:])]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def train(model, optimizer, shape, steps=3, autocast=False):
    """Returns the most that PyTorch had in use."""
    torch.cuda.reset_peak_memory_stats()
    for _ in range(steps):
        with torch.autocast("cuda", torch.float16, enabled=autocast):
            loss = model(torch.ones(shape, device="cuda", requires_grad=True)).float().square().mean()
        loss.backward()
        if optimizer:
            optimizer.step()
        model.zero_grad()
    return torch.cuda.max_memory_allocated()
