"""train.compile. Tracing alone shows what is compiled anew; one model goes through Inductor too."""

import json
import os
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import assert_same_bits, curve, folder, raytrain, refused, weights
from model_zoo import line_of

from raytrain.engine.checkpoint.init import new_model
from raytrain.engine.compile import Compiled
from raytrain.engine.group import Group
from raytrain.engine.plan import Plan
from raytrain.engine.prepare import prepare
from raytrain.engine.step import GradientStep
from raytrain.runs.attempt import Heartbeat
from raytrain.settings import registry
from raytrain.settings.resolve import parse_overrides

BATCHES = {
    "vqa": "",
    "transformer": "train.batch_tokens=150",
    "hybrid": "train.batch_tokens=150",
    "table": "train.batch_size=300",
    **dict.fromkeys(["bpr", "neumf", "lightgcn"], "train.batch_size=90 train.fit_batch=false"),
    "multivae": "train.batch_size=7",
    **dict.fromkeys(["sasrec", "narm", "stamp"], "train.batch_tokens=150"),
    "episode_mem": "",
}
QUICK_BUILDS = {
    "ATEN_CPU_CAPABILITY": "default",
    "TORCHINDUCTOR_VEC_ISA_OK": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
"""Without vector instructions, their probes or a pool of compilers."""


@contextmanager
def graphs():
    """Yield the list of the graphs that torch.compile traces, which then run as they are."""
    traced = []

    def backend(graph, inputs, **options):
        traced.append(graph)
        return graph

    with mock.patch("torch.compile", partial(torch.compile, backend=backend)):
        yield traced


def losses_of(line, compiled, after_step=lambda: None):
    task = registry.configure(parse_overrides([*line.split()[1:], f"train.compile={compiled}"]))
    prepared = prepare(task, lambda *progress: None)
    task = registry.amend(task, prepared.settings)
    data, model = task.open(prepared.folder, "train"), new_model(task, prepared.assets)
    group = Group(0, 1, torch.device("cpu"), Heartbeat(0, os.getpid()))
    update = task.update(model, group) or GradientStep(task, model, group)
    plan, methods = Plan(task.config, len(data), data.lengths()), Compiled(task, model)
    for step in range(1, 13):
        with methods.active():
            yield update.apply(step, update.load(data, plan, step), 1.0).loss_total
        after_step()


@pytest.mark.parametrize("name", BATCHES)
def test_a_model_is_traced_once_for_all_lengths_and_computes_the_same(name):
    line, counts = f"{line_of(name)} {BATCHES[name]} train.precision=fp64", []
    with graphs() as traced:
        compiled = list(losses_of(line, True, lambda: counts.append(len(traced))))
    assert counts[0] > 0
    assert counts[-1] == counts[0]
    assert compiled == pytest.approx(list(losses_of(line, False)), rel=1e-7)


@pytest.mark.long
def test_a_compiled_run_keeps_its_keys_its_promises_and_may_resume_uncompiled(tmp_path):
    raytrain("new mine")
    line = "submit task=mine.py train.log_every=1 train.micro_batches=2 train.threads=1"
    line += " train.eval_every=4 data.test=none"
    cache = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "inductor", **QUICK_BUILDS}
    raytrain(f"{line} train.steps=8 --name eager")
    line += " train.compile=true"
    out = raytrain(f"{line} train.steps=4 --name one", **cache).out
    assert "Warning" not in out
    assert list(tmp_path.glob("inductor/**/*.so"))
    assert weights("one").keys() == weights("eager").keys()

    raytrain("resume one train.steps=8", **cache)
    raytrain(f"{line} train.steps=8 --name unbroken", **cache)
    assert_same_bits("unbroken", "one")
    raytrain(f"{line} train.steps=8 --name two", ranks=2, **cache)
    assert curve("two") == pytest.approx(curve("one"), abs=1e-5)
    assert raytrain("resume one train.steps=9 train.compile=false --json").json["steps"] == 9


def test_without_a_compiler_it_is_refused_and_without_effect_it_says_so():
    refused("submit task=toy train.compile=true", "needs a C++ compiler", "g++", CXX="absent")
    Path("other.py").write_text(
        "from toy_task import Toy\nclass Other(Toy):\n    compiled_methods = ('absent',)\n"
    )
    out = raytrain("submit task=other.py train.compile=true train.steps=3").out
    assert out.count("train.compile has no effect: a step does not call the model's absent") == 1


def test_a_run_from_before_the_setting_may_change_it_in_mlflow_too(store):
    raytrain("submit task=toy train.steps=1 --name run")
    file = folder("run") / "run.json"
    identity = json.loads(file.read_text())
    identity["resumable"].remove("train.compile")
    file.write_text(json.dumps(identity))
    [sent] = raytrain("sync run --json").json
    data = store.get_run(sent["mlflow_run_id"]).data
    assert data.tags["train.compile"] == "false"
    assert "train.compile" not in data.params
