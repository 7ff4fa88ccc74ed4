"""A job for the demo: trains GPT-2 (random weights), keeps a view of each step's logits, and tidies up in two goes.

In this folder: vramscope run --no-tui --record demo.vrs -- python train.py
"""

import gc
import time

import torch
from finetune import drop_mark
from transformers import GPT2Config, GPT2LMHeadModel

model = GPT2LMHeadModel(GPT2Config(use_cache=False)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
predictions = []
drop_mark("loaded")


def train(length):
    ids = torch.randint(0, 50257, (4, length)).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        out = model(input_ids=ids, labels=ids)
    out.loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    predictions.append(out.logits[:, -1].detach())


for step in range(45):
    train(1024 if step == 24 else 384 + step % 3 * 64)
    # As if it waited for its data.
    time.sleep(0.4)
drop_mark("trained")

time.sleep(2)
model = optimizer = None
gc.collect()
torch.cuda.empty_cache()
drop_mark("model deleted")

time.sleep(4)
predictions.clear()
torch.cuda.empty_cache()
drop_mark("all released")
time.sleep(3)
