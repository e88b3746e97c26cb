"""`raytrain check`: a diagnosis of any task, and then the promises in real runs."""

import pickle
import shlex
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace

import yaml

from raytrain.selftest.findings import RANKS, Diagnosis, Finding, lost_state
from raytrain.selftest.promises import PROMISES, TOLERANCES, Check, Trial
from raytrain.testing.commands import Commands

PREPARED_TWICE_S = 10.0
"""Data that takes longer to prepare is prepared once, and both processes use that."""


@dataclass
class Verdict:
    check: Check
    device: str
    findings: list[Finding]
    notes: list[str]
    runs: dict[str, str] = field(default_factory=dict)
    """What the real runs showed of each promise that failed in them."""


def _in_a_process(found: Diagnosis, commands: Commands, fresh: bool = False) -> Diagnosis:
    (file := commands.home.parent / "diagnosis").write_bytes(pickle.dumps(found))
    with closing(commands):
        line, module = shlex.quote(str(file)), "raytrain.selftest.diagnosis"
        command = commands.start(line, module=module, fresh=fresh)
        command.wait_for(lambda: command.exit_codes() == [0])
    result: Diagnosis = pickle.loads(file.read_bytes())
    if result.error:
        raise result.error
    return result


def diagnose(found: Diagnosis, commands: Commands) -> Diagnosis:
    found = _in_a_process(found, commands)
    if not found.digests:
        return found
    if found.prepare_s < PREPARED_TWICE_S:
        commands = Commands(commands.home.with_name("elsewhere"), commands.cwd)
    return _in_a_process(found, commands, fresh=True)


def _trial(found: Diagnosis, check: Check, commands: Commands) -> Trial:
    (file := commands.home.parent / "given.yaml").write_text(yaml.safe_dump(found.given))
    settings = (f"{key}={'' if value is None else value}" for key, value in found.settings.items())
    line = shlex.join(["--config", str(file), *settings])
    device, cuts = found.settings["train.device"], found.settings["train.micro_batches"]
    return Trial(check, line, device, RANKS, commands, cuts, found.most_scored, found.steps)


def _explain_runs(found: Diagnosis, verdict: Verdict, differing: tuple[str, ...]) -> None:
    """Blame what the diagnosis suspected, where runs have ended and differ."""
    if known := [each for each in found.findings if each.kind == "state"]:
        promises = tuple(sorted({*known[0].promises, *differing}, key=PROMISES.index))
        verdict.findings[found.findings.index(known[0])] = replace(known[0], promises=promises)
    elif differing == ("workers",) and found.warning:
        remedy = "Keep to one number of workers, or fill it alike on all, from `after_step`."
        verdict.findings.append(Finding("state", differing, found.warning, remedy))
    elif "crash" in differing and found.suspects:
        verdict.findings.append(lost_state(found.suspects, "", differing))
    elif differing == ("workers",):
        why = (
            "The same micro-batches train otherwise on another number of workers. Either the task "
            "counts or draws in each pass, which a worker does only for its own, or it asks for "
            "the rank, or rounding grows fast in this model."
        )
        remedy = "Change state only in `after_step`. train.precision=fp64 rules out rounding."
        verdict.findings.append(Finding("state", differing, why, remedy))
    elif found.unsaved and not verdict.runs:
        verdict.notes.append(
            f"This changes in training and is not checkpointed: {found.unsaved}. It changed no "
            "bit here. If a later step reads it, a resumed run will differ."
        )


def hold(found: Diagnosis, commands: Commands, say: Callable[[str], object]) -> Verdict:
    """Raises the task's own error, if it does not train at all."""
    say("Loading examples, building the model and making passes, several times each.")
    found = diagnose(found, commands)
    precision, device = found.settings["train.precision"], found.settings["train.device"]
    compiled = found.settings["train.compile"]
    check = Check(str(found.given["task"]), precision, compiled, TOLERANCES[precision])
    verdict = Verdict(check, device, list(found.findings), found.notes)
    if found.repeats:  # or no two runs could be compared
        say(f"Training ({device}, {precision}) on 1 worker, on {RANKS}, and through a kill.")
        (trial := _trial(found, check, commands)).run()
        verdict.runs = trial.reasons
        _explain_runs(found, verdict, tuple(trial.differing))
    for each in verdict.findings:
        check.promises |= dict.fromkeys(each.promises, "failed")
    return verdict
