#!/usr/bin/env python3
"""Holds the probe's GPU figures within 4 MiB of NVML, read by this program while it makes the same calls.

    probe_check.py PATH/TO/vramscope [PROBE FLAGS]

Needs a GPU and pynvml. Every library that the probe finds must be measured; one that is not installed is left out.
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from glob import glob
from uuid import UUID

import pynvml

MiB = 2**20
SLACK = 4 * MiB
N = 256
MATRIX = N * N * 4
ONE, ZERO = byref(c_float(1)), byref(c_float(0))


class Checked:
    """A library whose functions must return 0."""

    def __init__(self, file):
        self.library = ctypes.CDLL(file)

    def __getattr__(self, name):
        def call(*arguments):
            status = getattr(self.library, name)(*arguments)
            assert status == 0, f"{name} gave {status}"

        return call


def made(create, *arguments, kind=c_void_p):
    thing = kind()
    create(byref(thing), *arguments)
    return thing


# Each makes a handle, works with it, and returns the call that destroys it.
def cublas(lib, at, _):
    handle = made(lib.cublasCreate_v2)
    lib.cublasSgemm_v2(handle, 0, 0, N, N, N, ONE, at(0), N, at(1), N, ZERO, at(2), N)
    return lambda: lib.cublasDestroy_v2(handle)


def cublas_lt(lib, at, _):
    handle, how = made(lib.cublasLtCreate), made(lib.cublasLtMatmulDescCreate, 68, 0)
    shape = made(lib.cublasLtMatrixLayoutCreate, 0, c_uint64(N), c_uint64(N), c_int64(N))
    operands = (at(0), shape, at(1), shape, ZERO, at(2), shape, at(2), shape)
    lib.cublasLtMatmul(handle, how, ONE, *operands, None, None, c_size_t(0), None)
    return lambda: lib.cublasLtDestroy(handle)


def cudnn(lib, at, _):
    handle, image = made(lib.cudnnCreate), made(lib.cudnnCreateTensorDescriptor)
    kernel, how = made(lib.cudnnCreateFilterDescriptor), made(lib.cudnnCreateConvolutionDescriptor)
    lib.cudnnSetTensor4dDescriptor(image, 0, 0, 1, 8, 32, 32)
    lib.cudnnSetFilter4dDescriptor(kernel, 0, 0, 8, 8, 3, 3)
    lib.cudnnSetConvolution2dDescriptor(how, 1, 1, 1, 1, 1, 1, 1, 0)
    lib.cudnnConvolutionForward(handle, ONE, image, at(0), kernel, at(1), how, 0, None, c_size_t(0), ZERO, image, at(2))
    return lambda: lib.cudnnDestroy(handle)


def cufft(lib, at, _):
    plan = made(lib.cufftPlan1d, 4096, 0x29, 1, kind=c_int)
    lib.cufftExecC2C(plan, at(0), at(2), -1)
    return lambda: lib.cufftDestroy(plan)


def cusolver(lib, at, _):
    handle = made(lib.cusolverDnCreate)
    lib.cusolverDnSgetrf_bufferSize(handle, N, N, at(2), N, byref(c_int()))
    lib.cusolverDnSgetrf(handle, N, N, at(2), N, at(4), at(3), at(3.5))
    return lambda: lib.cusolverDnDestroy(handle)


def cusparse(lib, at, _):
    handle = made(lib.cusparseCreate)
    lib.cusparseSnnz(handle, 0, N, N, made(lib.cusparseCreateMatDescr), at(0), N, at(3), byref(c_int()))
    return lambda: lib.cusparseDestroy(handle)


def curand(lib, at, _):
    handle = made(lib.curandCreateGenerator, 100)
    lib.curandGenerateUniform(handle, at(2), c_size_t(4096))
    return lambda: lib.curandDestroyGenerator(handle)


def nccl(lib, at, ordinal):
    handle = made(lib.ncclCommInitAll, 1, byref(c_int(ordinal)))
    lib.ncclAllReduce(at(0), at(2), c_size_t(4096), 7, 0, handle, None)
    return lambda: lib.ncclCommDestroy(handle)


USE = {"cuBLAS": cublas, "cuBLASLt": cublas_lt, "cuDNN": cudnn, "cuFFT": cufft}
USE |= {"cuSOLVER": cusolver, "cuSPARSE": cusparse, "cuRAND": curand, "NCCL": nccl}


def measure(device, task, files):
    """Runs in a process of its own. Gives each figure under its path in the probe's step."""
    pynvml.nvmlInit()
    gpu, cuda = pynvml.nvmlDeviceGetHandleByIndex(device["index"]), Checked("libcuda.so.1")

    def listed():
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
        return sum(process.usedGpuMemory for process in processes if process.pid == os.getpid())

    def used():
        cuda.cuCtxSetCurrent(context)
        cuda.cuCtxSynchronize()
        return listed()

    def uuid(ordinal):
        return f"GPU-{UUID(bytes=made(cuda.cuDeviceGetUuid, ordinal, kind=ctypes.c_char * 16).raw)}"

    def at(matrices):
        return c_void_p(buffer.value + int(matrices * MATRIX))

    cuda.cuInit(0)
    ordinal = next(n for n in range(made(cuda.cuDeviceGetCount, kind=c_int).value) if uuid(n) == device["uuid"])
    context = made(cuda.cuDevicePrimaryCtxRetain, ordinal)
    one_context = used()
    if task == "context":
        cuda.cuDevicePrimaryCtxRelease_v2(ordinal)
        return {"gpu": one_context, "left": listed()}
    if task == "second_context":
        second = made(cuda.cuCtxCreate_v2, 0, ordinal)
        both = used()
        cuda.cuCtxDestroy_v2(second)
        return {"gpu": both - one_context, "returned": both - used()}

    buffer = made(cuda.cuMemAlloc_v2, c_size_t(4 * MiB))
    cuda.cuMemsetD32_v2(buffer, 0, c_size_t(MiB))
    bare = used()
    if task in ("lazy", "eager"):
        for name, file in files.items():
            USE[name](Checked(file), at, ordinal)
            used()
        return {"gpu": one_context + used() - bare}

    lib, loaded = Checked(files[task]), used()
    destroy_first, one = USE[task](lib, at, ordinal), used()
    destroy_further, two = USE[task](lib, at, ordinal), used()
    destroy_further()
    one_again = used()
    destroy_first()
    parts = {"load": loaded - bare, "first_handle": one - loaded, "further_handle": two - one}
    return {"gpu": one - bare, **parts, "returned": one_again - used()}


def measure_apart(device, task, files):
    folders = [os.path.dirname(file) for file in files.values()]
    folders += [other for folder in folders if "/nvidia/" in folder for other in glob(f"{folder}/../../*/lib")]
    environment = os.environ | {
        "LD_LIBRARY_PATH": ":".join(filter(None, [*folders, os.environ.get("LD_LIBRARY_PATH")])),
        "CUDA_MODULE_LOADING": "EAGER" if task == "eager" else "LAZY",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_NET": "Socket",
        "NCCL_NET_PLUGIN": "none",
        "NCCL_RAS_ENABLE": "0",
    }
    command = [sys.executable, __file__, "--measure", json.dumps([device, task, files])]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    answers = [line.removeprefix("FIGURES ") for line in done.stdout.splitlines() if line.startswith("FIGURES ")]
    return json.loads(answers[0]) if answers else f"this program failed: {done.stderr.strip()[-300:]}"


def main():
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.argv[1], "probe", "--json", *sys.argv[2:]]
        probe = json.loads(subprocess.check_output(command, env=os.environ | {"XDG_CACHE_HOME": cache}))
    libraries = [step for step in probe["libraries"] if step["status"] != "missing"]
    working = {step["name"]: step["file"] for step in libraries if step["status"] == "measured"}
    tasks = [("context", probe["context"] | {"left": probe["after_destroy"]["gpu"], "status": "measured"}, {})]
    tasks += [(step["name"], step, {step["name"]: step["file"]}) for step in libraries]
    tasks += [("second_context", probe["second_context"], {})]
    tasks += [(loading, probe[loading], working) for loading in ("lazy", "eager")]
    with ThreadPoolExecutor(4) as pool:
        references = list(pool.map(lambda task: measure_apart(probe["device"], task[0], task[2]), tasks))

    print(f"{probe['device']['name']}, driver {probe['device']['driver']}; the probe took {probe['seconds']:.1f} s")
    results = []
    for (name, step, _), reference in zip(tasks, references):
        print(f"{name}: {step['seconds']:.1f} s, host {(step['host'] or 0) / MiB:.0f} MiB {step.get('file') or ''}")
        if step["status"] != "measured" or isinstance(reference, str):
            print(f"FAIL   {step['status']}: {step.get('note')}; reference: {reference}")
            results.append(False)
            continue
        for figure, want in reference.items():
            got = step[figure]["gpu"] if isinstance(step[figure], dict) else step[figure]
            results.append(got is not None and abs(got - want) <= SLACK)
            shown = "n/a" if got is None else f"{got / MiB:.1f}"
            print(f"{'ok  ' if results[-1] else 'FAIL'}   {figure:15} probe {shown:>7}  NVML {want / MiB:7.1f} MiB")
    print(f"{sum(results)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if sys.argv[1] == "--measure":
        print("\nFIGURES", json.dumps(measure(*json.loads(sys.argv[2]))), flush=True)
        os._exit(0)  # The libraries' exit handlers are slow, and no part of the measurement.
    sys.exit(main())
