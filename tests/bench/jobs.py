"""The jobs that bench.py measures on. Each prints a line when it is ready, and then obeys its standard input."""

import contextlib
import ctypes
import gc
import itertools
import json
import mmap
import os
import select
import sys
import threading
import time
import types

import torch

MiB = 2**20


def say(*words):
    print(*words, flush=True)


def trainer(width, length, layers=12):
    layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, layers, enable_nested_tensor=False).cuda()
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        model(torch.randn(8, length, width, device="cuda")).square().mean().backward()
        optimizer.step()

    return step


def train():
    """Trains until it is killed. After an order, every step empties the cache and takes another size on the host."""
    step = trainer(768, 256)
    step()
    say("ready")
    while not select.select([sys.stdin], [], [], 0)[0]:
        step()
    say("restless")
    for size in itertools.cycle(range(40, 64)):
        _batch = b"x" * (size * MiB)
        step()
        torch.cuda.empty_cache()


@contextlib.contextmanager
def history(stacks):
    torch.cuda.memory._record_memory_history(stacks=stacks, max_entries=100_000)
    yield
    torch.cuda.memory._record_memory_history(None)


CALL = torch.nn.Module.__call__
# The tracer knows a module's call by its function's name, so a copy under another is the same work, unseen.
HIDDEN_CALL = types.FunctionType(CALL.__code__.replace(co_name="call"), CALL.__globals__)


@contextlib.contextmanager
def modules_hidden():
    torch.nn.Module.__call__ = HIDDEN_CALL
    yield
    torch.nn.Module.__call__ = CALL


@contextlib.contextmanager
def tracker():
    from torch.distributed._tools.mem_tracker import MemTracker

    with MemTracker() as tracking:
        yield tracking.reset_mod_stats


def steps():
    """A model so small that launching its kernels takes longer than running them. Answers with seconds a step."""
    step = trainer(64, 16)
    recorders = {
        "plain": contextlib.nullcontext,
        "modules hidden": modules_hidden,
        "python stacks": lambda: history("python"),
        "all stacks": lambda: history("all"),
        "tracker": tracker,
    }
    for recorder in ("plain", "modules hidden") * 10:
        with recorders[recorder]():
            step()
    say(os.getpid())
    for order in sys.stdin:
        count, recorder = order.strip().split(" ", 1)
        with recorders[recorder]() as after_step:
            # The first step warms the caches, and is not timed.
            for index in range(1 + int(count)):
                step()
                if after_step:
                    after_step()
                if index == 0:
                    start = time.perf_counter()
            torch.cuda.synchronize()
            spent = time.perf_counter() - start
        say(spent / int(count))


def first_kernel():
    torch.ones(1, device="cuda").item()
    say("done")
    os._exit(0)


def spikes():
    """Each order is the MiB of a spike and how many seconds to hold it. Under the tracer a mark follows it."""
    _held = torch.ones(1, device="cuda")
    mark = getattr(ctypes.CDLL(None), "vramscope_mark", len)
    say(os.getpid())
    for order in sys.stdin:
        size, seconds = order.split()
        spike = torch.empty(int(size) * MiB, dtype=torch.uint8, device="cuda")
        time.sleep(float(seconds))
        del spike
        torch.cuda.empty_cache()
        mark(size.encode())
        say("done")


def restless_spikes():
    def churn():
        for size in itertools.cycle(range(40, 64)):
            _batch = mmap.mmap(-1, size * MiB // 16, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
            time.sleep(0.02)

    threading.Thread(target=churn, daemon=True).start()
    spikes()


def inspected():
    """Has a transformer, and two forked workers. An order is how many million objects to add to its heap. It then
    spins until the next line, and answers with the longest time for which it was kept from running."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model, heap = GPT2LMHeadModel(GPT2Config()).cuda(), []
    model(torch.zeros(1, 8, dtype=torch.int64, device="cuda"))
    for order in sys.stdin:
        gc.disable()
        heap.append([[index] for index in range(int(order) * 10**6)])
        workers = [os.fork() or time.sleep(60) or os._exit(0) for _ in range(2)]
        say(os.getpid(), *workers)
        longest, last = 0, time.perf_counter()
        while not select.select([sys.stdin], [], [], 0)[0]:
            before, last = last, time.perf_counter()
            longest = max(longest, last - before)
        sys.stdin.readline()
        for worker in workers:
            os.kill(worker, 9)
        say(longest)


def measured():
    """Answers with the seconds that each empty measurement took, between steps of training."""
    import vramscope

    step, times = trainer(64, 16), []
    for _ in range(201):
        step()
        start = time.perf_counter()
        with vramscope.measure():
            pass
        times.append(time.perf_counter() - start)
    say(times)


def sized():
    """An order is its layers, its steps, and how many tensors it keeps. At the next, it times the package's calls."""
    import vramscope

    layers, steps, tensors = map(int, sys.stdin.readline().split())
    step, kept = trainer(128, 32, layers), []
    for index in range(steps):
        step()
        kept += [{"loss": torch.empty(256, device="cuda")} for _ in range(tensors // steps)]
        if index == steps // 2:
            vramscope.mark("half")
    say(os.getpid())

    def seconds(call):
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    calls = {"mark": lambda: vramscope.mark("late"), "measure": vramscope.measure()(int)}
    calls |= {"inspect": vramscope.inspect, "release": vramscope.release}
    for _ in sys.stdin:
        say(json.dumps({name: seconds(call) for name, call in calls.items()}))


globals()[sys.argv[1]]()
