"""system.jsonl: every node and GPU, and no step twice."""

import json
import time

from raytrain.runs.attempt import Attempt, Heartbeat
from raytrain.runs.system_metrics import SystemRecorder
from raytrain.storage.local import Folder


def beats(at, *nodes):
    """A rank's GPU is as busy as its number."""
    sample = {"cpu": 50.0, "time": at}
    return {
        rank: Heartbeat(rank, 1, node=node, system={**sample, "gpu_busy": rank})
        for rank, node in enumerate(nodes)
    }


def written(folder):
    return [json.loads(line) for line in folder.read("system.jsonl").splitlines()]


def test_each_node_and_each_of_its_gpus_has_a_curve_of_its_own(tmp_path):
    recorder = SystemRecorder(Attempt(run := Folder(tmp_path), 1), time.time(), 3)
    recorder.record(beats(1.0, "a (10.0.0.1)", "a (10.0.0.2)"))
    assert not written(run), "a rank has not said where it is"
    recorder.record(beats(1.0, "a (10.0.0.1)", "a (10.0.0.2)", "a (10.0.0.1)"))
    [record] = written(run)
    assert {key: value for key, value in record.items() if "/" in key} == {
        "system/a-10.0.0.1/cpu": 50,
        "system/a-10.0.0.1/gpu_0_busy": 0,
        "system/a-10.0.0.1/gpu_1_busy": 2,
        "system/a-10.0.0.2/cpu": 50,
        "system/a-10.0.0.2/gpu_0_busy": 1,
    }


def test_a_sample_is_written_once_and_no_attempt_repeats_a_step(tmp_path):
    run, created = Folder(tmp_path), time.time() + 1000  # as if this machine's clock were behind
    for number in (1, 2):
        recorder = SystemRecorder(Attempt(run, number), created, 2)
        for at in (1.0, 1.0, 2.0):
            recorder.record(beats(at, "a", "a"))
        late = beats(2.0, "a", "a") | beats(3.0, "a")
        recorder.record(late)
        assert len(written(run)) == 3 * number - 1, "it waits for the other rank"
        recorder.record(late, last=True)
    assert [each["step"] for each in written(run)] == list(range(6))
    assert set(written(run)[-1]) == {"step", "time", "system/cpu", "system/gpu_0_busy"}
