"""What every job of these tests imports: `mark`, which also notes the job's own figures for the test to compare."""

import ctypes
import json
import os

import pynvml
import torch

MiB = 2**20
pynvml.nvmlInit()


def gpu_used():
    listed = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    return sum(process.usedGpuMemory for process in listed if process.pid == os.getpid())


def mark(name, **figures):
    truth = {"mark": name, "pid": os.getpid(), "gpu": gpu_used()}
    truth |= {"allocated": torch.cuda.memory_allocated(), "reserved": torch.cuda.memory_reserved()}
    ctypes.CDLL(None).vramscope_mark(name.encode())
    with open(os.environ["TRUTH"], "a") as file:
        print(json.dumps(truth | figures), file=file)
