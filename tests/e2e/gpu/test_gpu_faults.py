"""A CUDA fault lasts as long as its process, here as on a real GPU, and must end nothing else."""

import json
from pathlib import Path

import pytest
from gpu_kit import ALONE
from harness import assert_same_bits, folder, raytrain
from serving import served

FAULTY = """
import os
from contextlib import suppress
from pathlib import Path

import torch
from toy_task import Toy


class Faulty(Toy):
    def loss(self, model, batch):
        if self.config.optim.lr == 0.02 and self.updates == 2:
            if not os.environ.get("ECC"):
                batch["x"][batch["index"] + 99]
            elif not Path("failed").exists():
                Path("failed").write_text(str(os.getpid()))
                os.environ["SIMULATED_FAULT"] = "uncorrectable ECC error encountered"
        return super().loss(model, batch)

    def predict(self, model, batch):
        if os.environ.get("IN_PREDICT"):
            with suppress(RuntimeError):
                batch["x"][batch["index"] + 99].tolist()
            raise RuntimeError("CUDA error: CUBLAS_STATUS_INTERNAL_ERROR")  # as an H100 has said
        return super().predict(model, batch)
"""
SEARCH = "tune task=faulty.py train.steps=7 optim.lr=grid:0.02,0.01,0.03 --name s --json"
LOOKUP = """
import torch
from torch import nn

from raytrain.simple import Field, TableTask, positions


class Lookup(TableTask):
    inputs, targets = (Field("word"),), (Field("y", "number"),)

    def sample(self, random):
        return ({"word": "ab"[n % 2], "y": n % 2} for n in range(40))

    def network(self):
        return nn.Embedding(2, 1)

    def forward(self, model, batch):
        return model(positions(batch["word"], "ab", model.weight.device))[:, 0]

    def losses(self, outputs, batch):
        return (outputs - batch["y"]).square()

    def answers(self, outputs, batch):
        return {"y": outputs, "on": [outputs.device.type] * len(outputs)}
"""


@pytest.fixture(autouse=True)
def files():
    Path("faulty.py").write_text(FAULTY)
    Path("lookup.py").write_text(LOOKUP)


def attempts(name):
    return len(list(folder(name).glob("attempts/*")))


@pytest.mark.gpu
@pytest.mark.parametrize("group", [{}, ALONE], ids=["alone", "nccl"])
@pytest.mark.parametrize("where", ["step", "validation"])
def test_a_device_side_assert_ends_a_run_with_its_own_message(where, group, machine):
    line, more = "submit task=faulty.py --name run", {}
    if where == "validation":
        line, more = f"{line} optim.lr=0.01", {"IN_PREDICT": 1}
    assert "CUDA_LAUNCH_BLOCKING=1" in machine(1).raytrain(line, status=1, **group, **more).err
    assert "device-side assert" in raytrain("show run --json").json["reason"]


@pytest.mark.gpu
def test_and_so_it_ends_an_evaluation(machine):
    raytrain("submit task=faulty.py train.steps=1 --name run")
    assert "device-side assert" in machine(1).raytrain("evaluate run", status=1, IN_PREDICT=1).err


@pytest.mark.ray
def test_a_trial_that_indexes_out_of_range_fails_alone(machine):
    result = machine(1).raytrain(f"{SEARCH} train.restarts=0")
    statuses = {each["params"]["optim.lr"]: each["status"] for each in result.json["trials"]}
    assert statuses == {0.02: "failed", 0.01: "finished", 0.03: "finished"}
    assert result.json["trials"][0]["status"] != result.json["trials"][-1]["status"]
    reason = raytrain("show s-001 --json").json["reason"]
    assert "device-side assert" in reason
    assert "CUDA_LAUNCH_BLOCKING=1" in reason
    assert attempts("s-001") == 1


@pytest.mark.ray
def test_a_trial_goes_on_in_a_new_process_after_an_ecc_error(machine):
    result = machine(1).raytrain(SEARCH, ECC=1)
    assert [each["status"] for each in result.json["trials"]] == ["finished"] * 3
    first = json.loads((folder("s-001") / "attempts/0001/status.json").read_text())
    assert "uncorrectable ECC error" in first["reason"]


@pytest.mark.ray
def test_workers_are_replaced_after_an_ecc_error_and_an_assert_is_no_death(machine):
    line, gpus = "submit task=faulty.py train.steps=7 checkpoint.every=2", machine(2)
    out = gpus.raytrain(f"{line} --workers 2 --name run", ECC=1).out
    assert "uncorrectable ECC error" in out
    assert "Restarting the workers" in out
    gpus.raytrain(f"{line} --name unbroken", ranks=2, ECC=1)
    assert_same_bits("unbroken", "run")

    err = gpus.raytrain(f"{line} --name bug", ranks=2, status=1).err
    assert "device-side assert" in err
    assert "died" not in err


@pytest.mark.gpu
def test_a_bad_row_of_a_file_costs_no_other_its_answer(machine):
    line = "submit task=lookup.py data.val=none data.test=none train.steps=2"
    raytrain(f"{line} train.eval_batch_size=2 --name run")
    Path("words.csv").write_text("word\na\nb\nb\nunknown\na\n")
    result = machine(1).raytrain("predict run words.csv")
    answers = list(map(json.loads, result.out.splitlines()))
    assert [each.get("on") for each in answers] == ["cuda", "cuda", "cpu", None, "cpu"]
    assert "index out of range" in answers[3]["error"]
    assert answers[0]["y"] == answers[4]["y"]
    assert result.err.count("broke this process's use of the GPU") == 1


def test_a_served_model_answers_on_the_gpu_again_after_a_bad_request(machine):
    raytrain("submit task=lookup.py data.val=none data.test=none train.steps=2 --name run")
    raytrain("export run -o model")
    with served(Path("model").absolute(), **machine(1).environment) as ask:

        def answers(*words):
            return ask({"dataframe_records": [{"word": each} for each in words]})["predictions"]

        [before] = answers("a")
        assert before["on"] == "cuda"
        bad, beside = answers("unknown", "a")
        assert "index out of range" in bad["error"]
        assert beside["y"] == before["y"]
        assert answers("a") == [before]
