"""Trains GPT-2 (124M, random weights) on random tokens, generates from it, and tidies up imperfectly.

finetune.py [STEPS]
"""

import ctypes
import gc
import sys
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel


def drop_mark(name):
    if drop := getattr(ctypes.CDLL(None), "vramscope_mark", None):
        drop(name.encode())


def train(model, optimizer, steps, length):
    for _ in range(steps):
        tokens = torch.randint(50257, (8, length), device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"{steps} steps of {length} tokens, loss {loss.item():.2f}")


@torch.no_grad()
def evaluate(model):
    model.eval()
    return [model(torch.randint(50257, (4, 512), device="cuda")).logits for _ in range(2)]


def main(steps, mark=drop_mark):
    global kept_logits
    model = GPT2LMHeadModel(GPT2Config()).cuda()
    mark("loaded")
    time.sleep(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    train(model, optimizer, steps, 256)
    train(model, optimizer, steps // 2, 512)
    mark("trained")
    kept_logits = evaluate(model)
    del optimizer
    gc.collect()
    torch.cuda.empty_cache()
    prompt = torch.randint(50257, (24, 128), device="cuda")
    model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=384, pad_token_id=0)
    mark("generated")
    time.sleep(1)
    del model, prompt
    gc.collect()
    torch.cuda.empty_cache()
    mark("deleted")
    time.sleep(3)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 120)
