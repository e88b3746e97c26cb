"""No command takes a simulated GPU that another holds. launch/test_queue.py has queued runs."""

import pytest
from harness import folder
from queue_kit import JOB, gpus_of, hold, seen, write_task

from raytrain.launch.claims import Claim, Need


def holding(machine, name, more="", **options):
    gate = hold(name)
    command = machine.start(f"submit {JOB} --name {name} {more}", WITNESS=name, **options)
    return command, gate


def waits(command, words):
    command.wait_for(lambda: words in command.text())


def test_runs_take_different_gpus_and_wait_when_all_are_held(machine, tmp_path):
    write_task()
    two = machine(2)
    first, _ = holding(two, "first")
    first.wait_for(lambda: seen("first"))
    stranger, gate = holding(two, "stranger", RAYTRAIN_HOME=str(tmp_path / "other"))
    stranger.wait_for(lambda: seen("stranger"))
    assert (gpus_of("first"), gpus_of("stranger")) == (["0"], ["1"])

    late = two.start(f"submit {JOB} --name late", WITNESS="late")
    waits(late, "1 GPU: 2 of 2 in use by first, a command of another RAYTRAIN_HOME")
    two.raytrain(f"submit {JOB} --name shares", WITNESS="shares", RAYTRAIN_SHARE_GPUS="1")
    two.raytrain(f"submit {JOB} --dry-run")
    # A GPU is known by its UUID, whatever its number is for this command.
    scoring = two.start("evaluate shares", CUDA_VISIBLE_DEVICES="1")
    waits(scoring, "Waiting for 1 GPU: 1 of 1 in use")
    assert not folder("late").exists()

    first.kill()
    late.wait().expect(0)
    assert gpus_of("late") == ["0"]
    assert not scoring.ended()
    gate.unlink()
    stranger.wait().expect(0)
    scoring.wait().expect(0)


@pytest.mark.ray
def test_the_workers_of_an_elastic_run_get_only_the_free_gpus(machine):
    write_task()
    three = machine(3)
    first, gate = holding(three, "first")
    first.wait_for(lambda: seen("first"))
    result = three.raytrain(f"submit {JOB} --workers 2:3 --json", WITNESS="wide")
    assert (result.json["workers"], gpus_of("wide")) == (2, ["1", "2"])
    gate.unlink()
    first.wait().expect(0)


class WaitedError(Exception):
    pass


def attempt(claim):
    """Return the places that it takes now, or else why it waits."""

    def say(text):
        raise WaitedError(text)

    try:
        return claim.take(say, share=False)
    except WaitedError as waited:
        return str(waited)


def test_a_search_takes_whole_trials_and_a_waiter_keeps_its_turn(tmp_path):
    gpus = [f"{tmp_path.name}-{id(tmp_path)}-{number}" for number in range(4)]
    one, search = Claim(Need(1, 1, gpus), "one"), Claim(Need(2, 4, gpus, multiple=2), "search")
    assert (attempt(one), attempt(search)) == ([0], [1, 2])
    large, small = Claim(Need(4, 4, gpus), "large"), Claim(Need(1, 1, gpus), "small")
    assert attempt(large) == "Waiting for 4 GPUs: 3 of 4 in use by one, search."
    assert attempt(small) == "Waiting for 1 GPU: large comes first."
    typed = Claim(Need(1, 1, gpus), None)
    assert attempt(typed) == [3]
    for claim in (one, search, typed):
        claim.release()
    assert attempt(large) == [0, 1, 2, 3]
    large.release()
    assert attempt(small) == [0]
    small.release()


def test_only_a_queued_run_waits_for_cores():
    typed, queued = Claim(Need(3, 3, cores=4), None), Claim(Need(2, 2, cores=4), "queued")
    assert attempt(typed) == []
    typed.rename("typed")
    assert attempt(queued) == "Waiting for 2 cores: 3 of 4 in use by typed."
    typed.release()
    assert attempt(queued) == []
    said = []
    assert Claim(Need(4, 4, cores=4), None).take(said.append, share=False) == []
    assert said == ["This shares 4 cores: 2 of 4 in use by queued."]
