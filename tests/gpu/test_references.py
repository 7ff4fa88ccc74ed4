"""References that need a real GPU: other frameworks' arrays, other processes, and a job in the midst of its work."""

import pytest

MiB = 2**20
job = pytest.mark.job


def entries(moment):
    return [(e["kind"], e["paths"], e["bytes"] // MiB) for e in moment.gpu["references"] if e["bytes"] >= 8 * MiB]


@job("""
    import cupy
    table = {"weights": cupy.ones((256, 512, 512), "f4")}
    corner = cupy.ones(64 * MiB, "b")[:8]
    mark("held"); del table["weights"]; mark("dropped")
""")
def test_cupy_arrays(run):
    assert entries(run.at("held")) == [("variable", ["table['weights']"], 256), ("variable", ["corner"], 64)]
    assert run.at("held").gpu["references"][0]["shape"] == "float32[256, 512, 512]"
    assert entries(run.at("dropped")) == [("variable", ["corner"], 64)]


@job(
    """
    import jax.numpy as jnp
    params = [jnp.ones((4096, 4096), jnp.bfloat16).block_until_ready() for _ in range(3)]
    mark("held"); params.clear(); mark("dropped")
    """,
    env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
)
def test_jax_arrays(run):
    assert entries(run.at("held")) == [("variable", ["params[*]"], 96)]
    assert run.at("held").gpu["references"][0]["shape"] == "bfloat16[4096, 4096]"
    assert entries(run.at("dropped")) == []


@job("""
    import torch, torch.multiprocessing as mp
    def receive(inbox, outbox):
        held = inbox.get(); outbox.put("has it"); inbox.get()
        del held; outbox.put("dropped it"); inbox.get()
    if __name__ == "__main__":
        context = mp.get_context("spawn")
        inbox, outbox = context.SimpleQueue(), context.SimpleQueue()
        receiver = context.Process(target=receive, args=(inbox, outbox)); receiver.start()
        inbox.put(raw(300)); outbox.get()
        mark("sent", allocated=torch.cuda.memory_allocated())
        inbox.put(0); outbox.get(); torch.cuda.ipc_collect()
        mark("collected", allocated=torch.cuda.memory_allocated())
        inbox.put(0); receiver.join()
""")
def test_a_tensor_sent_to_another_process(request, runs):
    run = runs[request.node.name].result()
    assert entries(run.at("sent")) == [("ipc", [], 300)]
    assert "ipc_collect()" in run.at("sent").finding("still-referenced")["remedy"]
    assert run.at("sent").truth["allocated"] - run.at("collected").truth["allocated"] == 300 * MiB


@job("""
    import json, os, subprocess, threading, torch
    from transformers import GPT2Config, GPT2LMHeadModel
    def train(inspected):
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(n_layer=4, attn_implementation="eager")).cuda()
        optimizer, losses = torch.optim.AdamW(model.parameters()), []
        for step in range(150):
            tokens = torch.randint(50257, (4, 128), device="cuda")
            loss = model(tokens, labels=tokens).loss
            loss.backward(); optimizer.step(); optimizer.zero_grad(); losses.append(loss.item())
            if step == 2 and inspected: inspector.start()
        done.set()
        return losses
    def inspect():
        while not done.is_set():
            answer = json.loads(subprocess.check_output([os.environ["VRAMSCOPE"], "inspect", "--json", pid]))
            if not done.is_set(): answers.append(answer["processes"][0]["gpu"][0]["references"])
    torch.use_deterministic_algorithms(True); pid = str(os.getpid())
    answers, done, inspector = [], threading.Event(), threading.Thread(target=inspect)
    first = train(True); inspector.join()
    mark("done", same=first == train(False), answers=answers)
""")
def test_inspecting_a_training_job_names_its_model_and_changes_nothing(run):
    truth = run.at("done").truth
    assert truth["same"]
    assert len(truth["answers"]) >= 3
    for answer in truth["answers"]:
        parameters = [entry for entry in answer if entry.get("owner") == "parameters"]
        assert parameters and all("model, in train()" in entry["paths"] for entry in parameters), answer
        assert not [entry for entry in answer if entry.get("suspect")], answer
