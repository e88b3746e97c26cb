"""Answering a file of inputs, or one that is spelled as options, and writing the answers."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from raytrain.data.writing import WRITERS
from raytrain.driver.ranks import holding, ranks
from raytrain.driver.reporter import Reporter
from raytrain.engine.group import Group
from raytrain.errors import UsageError
from raytrain.inference.model import Changes, SavedModel
from raytrain.inference.predict import Answer, InferenceModel
from raytrain.inference.spelled import Spelled, record_of, takes_text
from raytrain.launch.local import LocalLauncher
from raytrain.runs import home
from raytrain.runs.exports import is_export
from raytrain.search.ranking import best_run_of

ERRORS_SHOWN = 20


@dataclass(frozen=True)
class Query:
    model: str
    """A run or an export, as `SavedModel.find` takes it."""
    checkpoint: str = "best"
    changes: Changes = None
    spelled: Spelled = field(default_factory=list)
    form: str = "lines"
    escape: Callable[[str], str] = str
    """For lines that go to a terminal."""
    counted: bool = False
    """Whether progress is shown, which would get between answers on a terminal."""
    copies: Mapping[str, str] = field(default_factory=dict)
    """On a cluster: where this node has the files that the user has named."""
    uploaded: bool = False
    """Whether the file of inputs came with the job, and so has no media beside it."""


def unfinished(reference: str, checkpoint: str) -> str | None:
    """Return a warning, if a run may yet get a better model."""
    if checkpoint == "best" and not is_export(reference):
        run = best_run_of(home.find(reference))
        if run.state().status != "finished":
            return f"{run.name} has not finished, so this is its best model so far."
    return None


def _answers(
    model: InferenceModel, group: Group, path: Path | None, query: Query
) -> Iterable[Answer]:
    """A bad row of a file is answered in its place. A bad input in options is a mistake."""
    takes = model.predictor.takes
    if path and not query.spelled:
        if not os.path.lexists(path):
            raise UsageError(f"There is no file {path}. {takes_text(takes)}")
        return model.answer(model.predictor.read(path), group)
    record = record_of(query.spelled, takes, path, query.copies)
    [answer] = model.answer([model.request(record, files=True)], group)
    if error := answer.get("error"):
        raise UsageError(f"{error}\n{takes_text(takes)}")
    return [answer]


def _told(answers: Iterable[Answer], counted: bool, reporter: Reporter) -> Iterator[Answer]:
    """Pass the answers on, and show those with a problem."""
    problems = errors = number = 0
    for number, answer in enumerate(answers, 1):
        yield answer
        if counted:
            reporter.progress("Answering", number, 0)
        if problem := answer.get("error") or answer.get("warning"):
            problems, errors = problems + 1, errors + bool(answer.get("error"))
            if problems <= ERRORS_SHOWN:
                reporter.say(f"input {number:,}: {problem}", "warning")
    if problems > ERRORS_SHOWN:
        reporter.say(f"{problems - ERRORS_SHOWN:,} more inputs had problems.", "warning")
    if errors:
        reporter.say(f"{errors:,} of {number:,} inputs could not be answered.", "warning")


def _write(answers: Iterable[Answer], model: InferenceModel, query: Query, file: IO[bytes]) -> None:
    if query.form != "lines":
        WRITERS[query.form](answers, model.predictor.gives, file)
        return
    for line in map(model.predictor.line, answers):
        file.write(f"{query.escape(line)}\n".encode(errors="replace"))
        file.flush()


def predict(
    query: Query, path: Path | None, launcher: LocalLauncher, reporter: Reporter, file: IO[bytes]
) -> None:
    """Be rank 0: read the inputs at `path`, and write each answer as it comes."""
    saved = SavedModel.find(query.model, query.changes, query.checkpoint)
    with (
        holding(launcher.resources, saved.task, reporter),
        ranks(launcher, saved, reporter) as group,
    ):
        model = InferenceModel(saved, device=group.device)
        del saved  # its copy of the weights
        if warning := unfinished(query.model, query.checkpoint):
            reporter.say(warning, "warning")
        if query.uploaded and not query.spelled:
            for media in (each for each in model.predictor.takes if each.kind == "bytes"):
                reporter.say(
                    f"The input was uploaded alone. A file that its {media.name} names must be "
                    "at an absolute path that all nodes have.",
                    "warning",
                )
        answers = _told(_answers(model, group, path, query), query.counted, reporter)
        _write(answers, model, query, file)
