"""Trains while a thread has it inspected again and again. Prints the answers."""

import json
import threading

import torch
from promises import references


def inspect():
    """Where in a step each one falls is chance, so it goes on until one has met a forward pass."""
    owners = set()
    while len(answers) < (25 if "forward" in owners else 500):
        answers.append(references())
        owners.update(entry.get("owner") for entry in answers[-1])


layer = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 6, enable_nested_tensor=False).cuda()
optimizer = torch.optim.AdamW(model.parameters())
answers, inspector = [], threading.Thread(target=inspect)
while not answers or inspector.is_alive():
    loss = model(src=torch.ones(8, 64, 256, device="cuda")).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if inspector.ident is None:
        inspector.start()
print(json.dumps(answers))
