"""`release` on a real GPU: it changes no result, spoils no capture, and keeps its promise in every pool."""

import json
import textwrap

import pytest
from conftest import VRAMSCOPE, MiB

HELPERS = """
import gc, json, os, subprocess, threading, time
def release():
    command = [os.environ["VRAMSCOPE"], "release", "--json", str(os.getpid())]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {step["name"]: step for step in json.loads(done.stdout)["steps"] if step["memory"] == "gpu"}
def with_releases(work, pause):
    stop, answers = threading.Event(), []
    def repeat():
        while not stop.wait(pause):
            try:
                answers.append(release())
            except AssertionError as error:
                answers.append(str(error))
    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        return work(), answers
    finally:
        stop.set()
        thread.join()
"""


def job(source, **env):
    return pytest.mark.job(HELPERS + textwrap.dedent(source), env={"VRAMSCOPE": VRAMSCOPE, **env})


@job(
    """
    import torch
    torch.use_deterministic_algorithms(True)
    gc.disable()
    def train():
        torch.manual_seed(0)
        nn = torch.nn
        layers = [layer for _ in range(4) for layer in (nn.Linear(2048, 2048), nn.GELU(), nn.Dropout())]
        model = torch.nn.Sequential(*layers).cuda()
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-4), []
        for step in range(200):
            batch = torch.randn(256 + step % 7 * 128, 2048).pin_memory().cuda(non_blocking=True)
            loss = (model(batch) - batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            cycle = [batch]
            cycle.append(cycle)
            time.sleep(pause)
        return losses
    pause = 0
    plain = train()
    pause = 0.04
    released, answers = with_releases(train, 0.7)
    mark("trained", plain=plain, released=released, answers=answers)
    """,
    CUBLAS_WORKSPACE_CONFIG=":4096:8",
)
def test_a_release_every_second_leaves_the_losses_unchanged(run):
    truth = run.at("trained").truth
    assert len(set(truth["plain"])) == 200 and truth["released"] == truth["plain"]
    assert len(truth["answers"]) >= 6 and all(isinstance(answer, dict) for answer in truth["answers"]), truth["answers"]
    assert sum(answer["garbage"]["returned"] > 0 for answer in truth["answers"] if "garbage" in answer) >= 3
    print(len(truth["answers"]), "releases")


@job("""
    import torch
    counter = torch.zeros(1, device="cuda")
    counter += 0
    def capture_and_replay():
        stream, count, end = torch.cuda.Stream(), 0, time.time() + 8
        while time.time() < end:
            raw(32 + count % 5 * 32)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream):
                graph.capture_begin()
                counter.add_(torch.ones(MiB, device="cuda")[0])
                time.sleep(0.004)
                graph.capture_end()
            time.sleep(0.004)
            graph.replay()
            torch.cuda.synchronize()
            count += 1
        return count
    count, answers = with_releases(capture_and_replay, 0.01)
    mark("replayed", count=count, counter=counter.item(), answers=answers)
""")
def test_releases_among_captures_spoil_none(run):
    truth = run.at("replayed").truth
    assert truth["count"] == truth["counter"] > 100
    emptied = [answer for answer in truth["answers"] if isinstance(answer, dict) and "PyTorch pool" in answer]
    assert len(emptied) >= 3, truth["answers"]
    print(truth["count"], "captures,", len(truth["answers"]), "releases")


@job("""
    import cupy
    live = cupy.ones(64 * MiB, "uint8")
    cupy.empty(256 * MiB, "uint8")
    first = release()
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        stream.begin_capture()
        live.fill(2)
        graph = stream.end_capture()
    cupy.empty(256 * MiB, "uint8")
    mark("released", first=first, second=release())
""")
def test_cupys_pool_is_emptied_until_a_graph_is_captured(run):
    truth = run.at("released").truth
    step = truth["first"]["CuPy pool"]
    assert (step["promised"], step["returned"], truth["second"]) == (256 * MiB, 256 * MiB, {})


@job(
    """
    import torch
    live = raw(64)
    raw(512)
    torch.cuda.synchronize()
    mark("released", steps=release())
    """,
    PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync",
)
def test_the_drivers_pool_is_trimmed(run):
    step = run.at("released").truth["steps"]["cudaMallocAsync pool"]
    assert 480 * MiB <= step["returned"] <= step["promised"], json.dumps(step)
