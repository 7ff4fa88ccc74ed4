"""What a test job measures for itself at each of its marks."""

import ctypes
import json
import os

import pynvml

__all__ = ["GiB", "MiB", "gpu_used", "mark", "raw"]

MiB = 2**20
GiB = 2**30


def gpu_used():
    pynvml.nvmlInit()
    listed = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    return sum(process.usedGpuMemory for process in listed if process.pid == os.getpid())


def rss():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def mark(name, **figures):
    truth = {"mark": name, "pid": os.getpid(), "gpu": gpu_used(), "host": rss(), **figures}
    ctypes.CDLL(None).vramscope_mark(name.encode())
    with open(os.environ["TRUTH"], "a") as out:
        print(json.dumps(truth), file=out)


def raw(mebibytes):
    import torch

    return torch.empty(mebibytes * MiB, dtype=torch.uint8, device="cuda")
