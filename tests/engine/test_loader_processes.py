"""`train.loaders`: their number changes no bit, and their faults end a run with a message."""

import os
import signal
import zipfile
from contextlib import closing

import psutil
import pytest
import torch
from harness import assert_same_bits, heartbeat, raytrain, reach, start
from torch_kit import NOISY, write

from raytrain.config import TrainConfig
from raytrain.engine.loader import load_ahead, loader_count
from raytrain.errors import RaytrainError
from raytrain.simple.examples import Examples

CPU, DATA = torch.device("cpu"), Examples([], "train", list, 0)
JOB = "submit task=own.py train.steps=10 train.eval_every=5 train.micro_batches=3"


def loaded(load, count, keys=range(9)):
    with closing(load_ahead(load, keys, DATA, TrainConfig(loaders=count), CPU)) as batches:
        return list(batches)


def test_their_number_changes_no_bit_and_the_models_generator_is_its_own():
    write(NOISY, "def network(self):\n    return nn.Sequential(nn.Dropout(), nn.Linear(4, 2))")
    for count in (0, 3):
        raytrain(f"{JOB} train.loaders={count} --name with{count}")
    assert_same_bits("with0", "with3")


def test_they_serve_any_task():
    for count in (0, 2):
        raytrain(f"submit task=toy train.steps=9 train.loaders={count} --name with{count}")
    assert_same_bits("with0", "with2")


def test_the_steps_own_thread_loads_as_a_process_does_with_one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert loaded(lambda key: torch.get_num_threads(), 0, [1]) == [1]
        assert torch.get_num_threads() == 3
        assert loaded(lambda key: torch.get_num_threads(), 1, [1]) == [1]
        torch.set_num_threads(12)
        counts = [loader_count(DATA, TrainConfig(), torch.device(e)) for e in ("cpu", "cuda")]
        assert counts == [3, 8]
    finally:
        torch.set_num_threads(before)


def test_loaders_of_one_open_zip_file_do_not_move_each_others_position():
    with zipfile.ZipFile("data.zip", "w") as file:
        for number in range(300):
            file.writestr(str(number), str(number) * 9000)
    with zipfile.ZipFile("data.zip") as file:
        sizes = loaded(lambda key: len(file.read(str(key))), 3, range(300))
    assert sizes == [9000 * len(str(number)) for number in range(300)]


@pytest.mark.parametrize(
    ("load", "words"),
    [
        (lambda key: key == 4 and os.kill(os.getpid(), signal.SIGKILL), "ended by SIGKILL"),
        (lambda key: key == 4 and os._exit(3), "exited with 3"),
        (lambda key: 1 / (key - 4), "ZeroDivisionError"),
        (lambda key: lambda: None, "It must pickle"),
    ],
)
def test_a_fault_of_a_loader_is_raised(load, words):
    with pytest.raises(RaytrainError, match=words):
        loaded(load, 2)


@pytest.mark.parametrize("count", [0, 2])
def test_an_example_that_raises_is_named(count):
    write(
        """
        def dataset(self, split):
            class Broken(Points):
                def __getitem__(self, index):
                    assert index != 2, "a damaged file"
                    return super().__getitem__(index)
            return Broken(53) if split == "train" else Points(5)
        """
    )
    err = raytrain(f"{JOB} train.loaders={count}", status=1).err
    assert "Loading example 2 of dataset('train') failed" in err
    assert "a damaged file" in err


def test_sigterm_to_every_process_saves_the_run():
    write(NOISY)
    command = start(f"{JOB} train.steps=100000 train.eval_every=100000 train.loaders=2 --name run")
    reach(command, "run", 3)
    rank = psutil.Process(heartbeat("run")["pid"])
    assert len(rank.children()) == 2
    for each in (*rank.children(), rank):
        each.terminate()
    command.wait().expect(143)
    assert raytrain("show run --json").json["status"] == "stopped"
