"""Advice is a promise: it is Python that runs, it frees what it names, and the job can go on afterwards."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from conftest import TORCH, VRAMSCOPE, MiB

TRAINING = """
        from advised import *
        net = torch.nn.Linear(2048, 2048).cuda()
        adam = torch.optim.Adam(net.parameters())
        def step(rows):
            loss = net(rows).relu().sum()
            loss.backward(); adam.step(); adam.zero_grad()
            return loss
"""
needs_libraries = pytest.mark.skipif(TORCH != (2, 11), reason="the libraries are installed beside one version")


def said(process):
    return " ".join(it["text"] + " " + it["remedy"] for it in process["findings"])


def test_each_statement_runs_and_frees_its_bytes(run):
    run("""
        from advised import *
        import concurrent.futures, queue, types
        def check(path, wanted, freed):
            statement = remedy(path)
            assert statement == wanted and frees(statement) == freed, statement

        by_id = {n: {"at": n, "cls": tensor()} for n in range(2)}
        each = "for item in list(by_id.values()) if item.get('cls') is not None"
        check("by_id", "[item.update({'cls': None}) " + each + "]", 64)
        assert by_id[1]["at"] == 1
        boxes = [types.SimpleNamespace(seen=tensor()), types.SimpleNamespace()]
        each = "for item in list(boxes) if getattr(item, 'seen', None) is not None"
        check("boxes", "[setattr(item, 'seen', None) " + each + "]", 32)
        nested = [[tensor()], [tensor()]]
        check("nested", "[item.clear() for item in list(nested)]", 64)
        mixed = [None, {"cls": tensor()}]
        assert remedy("mixed").startswith("Look for the last use of the items of mixed")

        losses = [tensor(requires_grad=True).exp().sum() for _ in range(2)]
        check("losses", "losses[:] = [item.detach() for item in losses]", 128)
        assert len(losses) == 2

        # A library's fields go with their object, and a field that the user has set on one is the user's.
        waiting = queue.Queue(); waiting.put(tensor())
        check("waiting.queue[*]", "del waiting", 32)
        done = [concurrent.futures.Future()]; done[0].set_result(tensor())
        check("done[*]._result", "done.clear()", 32)
        first = second = queue.Queue(); first.put(tensor())
        assert remedy("first.queue[*]").startswith("Look for the last use of first")
        first.mine = [tensor(64)]
        check("first.mine[*]", "first.mine.clear()", 64)

        class Node: pass
        node = Node(); node.me, node.kept = node, tensor(128); del node
        check("Node", "import gc; gc.collect()", 128)
    """)


def test_what_a_training_job_uses_is_never_offered_and_a_running_sum_is_detached(run):
    job = run(
        TRAINING
        + """
        data, total = tensor(64).view(-1, 2048), 0
        for index in range(6):
            batch = data[index * 1024 :][:1024] * 2
            step(batch)
            total = total + net(batch * 2).exp().sum()
            torch.cuda.empty_cache() if index == 2 else None
            mark(f"step {index}")
        for entry in entries():
            assert not (entry["remedy"] or "").startswith("del ") and ".clear()" not in str(entry), entry
        statement = remedy("total")
        assert statement == "total = total.detach()" and frees(statement) == 96, statement
        for index in range(4):
            step(batch)
            total = total + net(batch * 2).exp().sum()
            mark(f"again {index}")
        """
    )
    moment = job.at("step 5")
    assert "total = total.detach()" in moment.finding("still-referenced")["remedy"]
    assert not any(" del " in said(job.at(f"step {index}").process) for index in range(6))
    # Nothing can be typed into a job that has ended.
    ended = job.report["processes"][0]
    assert ".detach()" in said(ended) and "total = " not in said(ended)


def test_a_healthy_training_job_is_not_told_to_empty_the_cache_that_its_evaluation_takes(run):
    job = run(
        TRAINING
        + """
        for epoch in range(2):
            for _ in range(3):
                step(tensor(8).view(-1, 2048))
            with torch.no_grad():
                net(tensor(512).view(-1, 2048)).sum().item()
        step(tensor(8).view(-1, 2048))
        mark("training")
        del net, adam
        mark("deleted")
        """
    )
    for process in job.at("training").process, job.report["processes"][0]:
        assert not any(it["needs_attention"] for it in process["findings"]), process["findings"]
    assert "empty_cache" not in said(job.at("training").process)
    cache = job.at("deleted").finding("allocator-cache")
    assert cache["needs_attention"] and "empty_cache() returns it" in cache["remedy"]


def test_a_checkpoint_that_was_loaded_is_left_over_and_a_data_set_that_was_is_not(run):
    job = run(
        TRAINING
        + """
        torch.save({"model": net.state_dict(), "epoch": 1}, "net.pt"); torch.save(tensor(64), "rows.pt")
        saved = torch.load("net.pt")
        rows = torch.load("rows.pt")
        net.load_state_dict(saved["model"])
        for _ in range(3):
            step(rows.view(-1, 2048))
        mark("resumed")
        assert frees("del saved") == 16
        """
    )
    found = job.at("resumed").finding("still-referenced")
    assert found["bytes"] // MiB == 16 and found["remedy"].endswith("add del saved.")


@needs_libraries
def test_a_metric_is_reset_whole_and_so_is_one_of_the_users(run):
    run(
        TRAINING
        + """
        import torchmetrics
        class Median(torchmetrics.Metric):
            def __init__(self):
                super().__init__()
                self.add_state("seen", [])
                self.notes = []
            def update(self, values): self.seen.append(values)
            def compute(self): return torch.cat(self.seen).median()
        curve, median = torchmetrics.classification.BinaryAUROC(validate_args=False).cuda(), Median().cuda()
        for _ in range(4):
            step(tensor(8).view(-1, 2048))
            curve.update(tensor(8), tensor(8, dtype=torch.int32)); median.update(tensor(4))
        median.notes.append(tensor())
        assert [remedy("curve.preds[*]"), remedy("curve.target[*]")] == ["curve.reset()"] * 2
        assert frees(remedy("curve.target[*]")) == 64
        assert frees(remedy("median.seen[*]")) == 16
        assert "reset" not in remedy("median.notes[*]")
        """
    )


@needs_libraries
def test_accelerate_frees_a_deleted_model_but_not_beside_a_live_one(run):
    job = run("""
        from advised import *
        import accelerate
        helper = accelerate.Accelerator()
        def prepare():
            net = torch.nn.Linear(4096, 4096, bias=False)
            return helper.prepare(net, torch.optim.SGD(net.parameters(), 0.1))
        net, sgd = prepare()
        mark("live")
        del net, sgd
        mark("deleted")
        assert remedy("helper._models[*]") == "helper.free_memory()" and frees("helper.free_memory()") == 64
        prepare()
        net, sgd = prepare()
        mark("both")
    """)
    assert "free_memory" not in said(job.at("live").process)
    found = job.at("deleted").finding("still-referenced")
    assert found["bytes"] == 64 * MiB and found["remedy"].startswith("helper.free_memory(); then")
    assert job.at("both").finding("still-referenced")["remedy"].startswith("Call free_memory() on helper when")


def test_what_a_hook_keeps_goes_with_its_handle(run):
    run(
        TRAINING
        + """
        def watch(register):
            seen = []
            return register(lambda module, inputs, output: seen.append(output.detach()))
        for register in net.register_forward_hook, torch.nn.modules.module.register_module_forward_hook:
            handle = watch(register)
            for _ in range(4):
                step(tensor(8).view(-1, 2048))
            assert "remove()" in remedy("forward_hooks[*]") and frees("handle.remove()") == 32
        """
    )


@needs_libraries
def test_the_trainers_evaluation_is_named_in_the_except_block_and_its_option_is_enough(run):
    job = run("""
        import accelerate, gc, transformers
        # This would read sizes back from the stand-in, which gives 0.
        accelerate.Accelerator.pad_across_processes = lambda _, tensors, **options: tensors
        torch.cuda.set_per_process_memory_fraction(1 / 80)
        config = transformers.GPT2Config(vocab_size=16384, n_embd=32, n_layer=1, n_head=1)
        model, ids = transformers.GPT2LMHeadModel(config), torch.ones(128, dtype=torch.long)
        def evaluate(**options):
            arguments = transformers.TrainingArguments("out", report_to=[], disable_tqdm=True)
            trainer = transformers.Trainer(model, arguments, compute_metrics=lambda _: {}, **options)
            trainer.evaluate([{"input_ids": ids, "labels": ids}] * 128)
        try:
            evaluate()
        except torch.OutOfMemoryError:
            mark("failed")
        gc.collect()
        evaluate(preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1))
    """)
    words = said(job.at("failed").process)
    assert "all_preds" in words and "preprocess_logits_for_metrics" in words


def test_a_job_that_died_has_its_holders_named_by_its_variables(run):
    source = """
        from advised import *
        import types
        def score(rows):
            return torch.empty(100 << 30, dtype=torch.uint8, device="cuda")
        def main():
            net, log = torch.nn.Linear(4096, 4096, bias=False).cuda(), types.SimpleNamespace(outputs=[])
            log.outputs += [tensor(), tensor(), tensor()]
            score(log.outputs[0])
        main()
    """
    job = run(source, status=1)
    text = subprocess.check_output([VRAMSCOPE, "report", job.recording], text=True)
    assert "log.outputs[*], in main()" in text and "net, in main()" in text, text
    assert "sys.last_" not in text and "sys.last_" not in json.dumps(job.report["processes"])
    assert not any(it["kind"] == "still-referenced" for it in job.report["processes"][0]["findings"])


def test_a_saved_error_in_a_live_job_is_still_what_to_drop(run):
    job = run("""
        from advised import *
        def attempt():
            scratch = tensor()
            raise ValueError
        try:
            attempt()
        except ValueError as error:
            saved = error
        mark("saved")
        assert frees(remedy("saved")) == 32
    """)
    found = job.at("saved").finding("still-referenced")
    assert "scratch, in attempt()" in found["text"] and found["remedy"].startswith("del saved")


@pytest.mark.parametrize("traced", [True, False])
def test_a_model_deleted_at_the_prompt_is_warned_of_with_its_gradients(tmp_path, traced):
    lines = [
        "import ctypes, os, torch; ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0) and None",
        "net = torch.nn.Linear(4096, 4096, bias=False, device='cuda'); sgd = torch.optim.SGD(net.parameters(), 0.1)",
        "net(torch.ones(1, 4096, device='cuda')).sum().backward(); sgd.step(); del net; print(os.getpid())",
    ]
    prefix = [VRAMSCOPE, "run", "--no-tui", "--record", tmp_path / "job.vrs", "--"] * traced
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*prefix, sys.executable, "-u", "-i"], **pipes) as job:
        print(*lines, sep="\n", file=job.stdin, flush=True)
        pid = job.stdout.readline().strip()
        (process,) = json.loads(subprocess.check_output([VRAMSCOPE, "inspect", "--json", pid]))["processes"]
    (found,) = (it for it in process["findings"] if it["kind"] == "still-referenced")
    assert found["bytes"] == 128 * MiB and "parameters and gradients of a deleted" in found["text"]
    assert found["remedy"].startswith("del sgd")


def test_a_stray_context_names_its_line_though_a_tensor_came_with_it(run, tmp_path):
    machine = shutil.copytree(
        os.environ["STANDIN_DIR"], tmp_path / "standin", ignore=shutil.ignore_patterns("control-*")
    )
    (machine / "usage/1").mkdir()
    (machine / "gpu/1").write_text((machine / "gpu/0").read_text().replace("GPU-00000000", "GPU-00000001"))
    source = """
        flag = torch.zeros(1, device="cuda")
        torch.cuda.set_device(1)
        kept = torch.empty(64 * MiB, device="cuda")
    """
    job = run(source, env={"STANDIN_DIR": str(machine), "CUDA_VISIBLE_DEVICES": "0,1"})
    (found,) = (it for it in job.report["processes"][0]["findings"] if it["kind"] == "idle-context")
    assert "on GPU 0 (cuda:0), made at job.py:2" in found["text"] and found["needs_attention"]


def test_views_say_how_little_they_use_and_copies_of_them_free_the_rest(run):
    job = run("""
        from advised import *
        import numpy
        with torch.inference_mode():
            firsts = [tensor()[0] for _ in range(4)]
            recent = {n: {"cls": tensor(16)[0]} for n in range(5)}
        corners = [numpy.ones((2048, 4096))[:8] for _ in range(3)]
        whole_mark("views")
        assert frees(remedy("firsts")) == 128 and firsts[3].shape == (1024,)
        assert frees(remedy("recent")) == 80 and recent[4]["cls"].shape == (1024,)
        before = resident()
        exec(remedy("corners", "host"))
        assert before - resident() > 180 and corners[2].shape == (8, 4096)
    """)
    on_gpu, on_host = (job.at("views").finding("still-referenced", memory) for memory in ("gpu", "host"))
    assert "views that use only 16 KiB" in on_gpu["text"] and ".clone()" in on_gpu["remedy"]
    assert ".copy()" in on_host["remedy"] and "[*]" not in on_gpu["remedy"]


def test_the_hosts_three_largest_holders_and_its_garbage_are_told(run):
    job = run("""
        from advised import *
        class Rows(torch.utils.data.Dataset):
            def __init__(self): self.rows = torch.ones(80 * MiB)
        class Node: pass
        train_set, table, small = Rows(), b"x" * (256 * MiB), b"y" * (100 * MiB)
        import gc; gc.disable()
        node = Node(); node.me, node.kept = node, b"z" * (96 * MiB); del node
        whole_mark("held")
        before = resident()
        exec(remedy("Node", "host"))
        assert before - resident() > 90
    """)
    holders, garbage = (job.at("held").finding(kind, "host") for kind in ("host-holder", "still-referenced"))
    large = [it["bytes"] for it in job.at("held").host["references"] if it["bytes"] >= 128 * MiB]
    assert holders["bytes"] == sum(large[:3]) and not holders["needs_attention"]
    assert "train_set.rows: a data set" in holders["text"] and "table" in holders["text"]
    assert "small" not in holders["text"] and "del " not in holders["remedy"]
    assert garbage["bytes"] // MiB == 96 and "gc.collect()" in garbage["remedy"]


@needs_libraries
def test_pyplots_figures_are_closed(run):
    job = run("""
        from advised import *
        import matplotlib.pyplot, numpy
        for _ in range(5):
            matplotlib.pyplot.figure().add_subplot().imshow(numpy.ones((2048, 2048)))
        whole_mark("open")
        before = resident()
        exec(remedy("Gcf.figs", "host"))
        assert before - resident() > 150 and not matplotlib.pyplot.get_fignums()
    """)
    found = job.at("open").finding("still-referenced", "host")
    assert found["bytes"] > 150 * MiB and "plt.close" in found["remedy"]


@needs_libraries
def test_lightnings_predictions_go_with_its_option(run):
    job = run("""
        from advised import *
        import lightning
        class Wide(lightning.LightningModule):
            def forward(self, rows): return torch.ones(8 * MiB)
        def predict(**options):
            trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
            trainer.predict(Wide(), torch.utils.data.DataLoader(range(5)), **options)
            return trainer
        lean = predict(return_predictions=False)
        whole_mark("lean")
        full = predict()
        whole_mark("full")
    """)
    found = job.at("full").finding("host-holder", "host")
    assert "160 MiB is held by full.predict_loop._predictions" in found["text"] and found["needs_attention"]
    assert found["remedy"].startswith("Give predict() return_predictions=False")
    assert "_predictions" not in said(job.at("lean").process)


@pytest.mark.parametrize("trains", [True, False])
def test_pinned_memory_that_each_step_takes_again_needs_no_attention(run, trains):
    source = f"""
        net = torch.nn.Linear(8, 8, device="cuda")
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for step in range(5):
            torch.empty(512 * MiB, dtype=torch.uint8, pin_memory=True).zero_()
            if {trains}:
                net(torch.ones(8, device="cuda")).sum().backward()
                optimizer.step()
        mark("end")
    """
    assert run(source).at("end").finding("pinned-cache", "host")["needs_attention"] != trains
