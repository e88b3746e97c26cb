"""The commands that use a trained model: evaluate, predict and export."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from raytrain.cli.commands.predict_input import (
    Spelled,
    WithFields,
    is_setting,
    record_of,
    regular_file,
    takes_text,
)
from raytrain.cli.completion import files
from raytrain.cli.display.output import (
    columns,
    duration,
    echo,
    echo_json,
    json_option,
    metrics_table,
    printable,
    scores_of,
    stdout_reserved,
    written,
)
from raytrain.cli.options import run_argument, settings_argument, storage_option
from raytrain.errors import UsageError

if TYPE_CHECKING:
    from raytrain.engine.group import Group
    from raytrain.inference.predict import InferenceModel
    from raytrain.launch.local import LocalLauncher

ERRORS_SHOWN = 20
FORMATS = ("lines", "jsonl", "json", "csv", "tsv", "parquet")
SUFFIXES = {"ndjson": "jsonl", "pq": "parquet", **{name: name for name in FORMATS}}
UNWRITABLE = ("xlsx", "xls", "ods", "gz", "zip")

workers_option = click.option(
    "--workers", type=click.IntRange(1), help="Number of workers.  [default: 1]"
)
checkpoint_option = click.option(
    "--checkpoint", default="best", show_default=True, metavar="best|last|STEP"
)


def _launcher(workers: int | None) -> closing[LocalLauncher]:
    """Under torchrun, only rank 0 comes back from here."""
    from raytrain.driver.ranks import inference_launcher

    with stdout_reserved(True):  # stdout is for rank 0's answers
        return closing(inference_launcher(workers))


def _scores_text(summary: Mapping[str, Any]) -> str:
    steps, split = summary["checkpoint_steps"], summary["split"]
    weights = f"{'the mean of steps' if steps[1:] else 'step'} {', '.join(map(str, steps))}"
    data = "synthetic data (the built-in sample)" if summary["synthetic"] else summary["data"]
    return "\n".join(
        [
            f"{summary['run']}, {weights}, on {summary['examples'][split]:,} {split} examples"
            + (f" of {data}:" if data else ":"),
            metrics_table(scores_of(summary)),
            *(f"  {name}: {text}" for name, text in summary["protocol"].items()),
            f"Time: {duration(summary['seconds']['total'])} in all.",
        ]
    )


@click.command()
@run_argument
@settings_argument
@click.option("--split", type=click.Choice(["train", "val", "test"]), help="[default: test]")
@click.option(
    "--data",
    metavar="PATH",
    shell_complete=files,
    help="Score this labelled data, and not the run's own.",
)
@checkpoint_option
@workers_option
@storage_option
@json_option
@click.pass_obj
def evaluate(
    started: float,
    run: str,
    settings: tuple[str, ...],
    split: str | None,
    data: str | None,
    checkpoint: str,
    workers: int | None,
    as_json: bool,
) -> None:
    """Score a run's checkpoint on a split or on new data. The run stays as it is.

    \b
    raytrain evaluate vqa-7f3a --split val --checkpoint last
    raytrain evaluate translation-7f3a --data news.tsv decode.beam=1 --workers 2
    """
    from raytrain.cli.display.progress import Display
    from raytrain.runs import home
    from raytrain.settings.resolve import parse_overrides

    found, changes = home.find(run), parse_overrides(settings)
    with stdout_reserved(as_json), _launcher(workers) as launcher, Display(stderr=True) as display:
        from raytrain.driver import evaluate as driver

        choice = driver.Choice(split, data, checkpoint, changes)
        summary = driver.evaluate(found, choice, launcher, display, started)
    echo(_scores_text(summary), err=as_json)
    if as_json:
        echo_json(summary)


def _format(output: str | None, wanted: str | None) -> str:
    suffix = Path(output or "").suffix.lower()[1:]
    if not wanted and suffix in UNWRITABLE:
        raise UsageError(
            f"-o cannot write .{suffix}. Choose .csv, .tsv, .jsonl, .json or .parquet."
        )
    if wanted == "parquet" and output in (None, "-") and sys.stdout.isatty():
        raise UsageError("Parquet is not for a terminal. Name a file with -o.")
    return wanted or SUFFIXES.get(suffix, "lines")


@contextmanager
def _output(name: str | None) -> Iterator[IO[bytes]]:
    """Whatever a task prints goes to stderr, so that stdout holds only answers."""
    if name not in (None, "-"):
        with written(name) as file, stdout_reserved(True):
            yield file
    else:
        with os.fdopen(os.dup(1), "wb") as file, stdout_reserved(True):
            yield file


def _told(answers: Iterable[dict[str, Any]], output: str | None) -> Iterator[dict[str, Any]]:
    """Pass the answers on. Show those with a problem and, if a file takes them, how many."""
    from raytrain.cli.display.progress import Display

    problems = errors = number = 0
    with Display(stderr=True) as display:
        for number, answer in enumerate(answers, 1):
            yield answer
            if output:
                display.progress("Answering", number, 0)
            if problem := answer.get("error") or answer.get("warning"):
                problems, errors = problems + 1, errors + bool(answer.get("error"))
                if problems <= ERRORS_SHOWN:
                    display.say(f"input {number:,}: {problem}", "warning")
    if problems > ERRORS_SHOWN:
        echo(f"Warning: {problems - ERRORS_SHOWN:,} more inputs had problems.", err=True)
    if errors:
        echo(f"Warning: {errors:,} of {number:,} inputs could not be answered.", err=True)


def _warn_if_unfinished(reference: str, checkpoint: str) -> None:
    from raytrain.inference.model import is_export
    from raytrain.runs import home
    from raytrain.search.ranking import best_run_of

    if checkpoint == "best" and not is_export(reference):
        run = best_run_of(home.find(reference))
        if run.state().status != "finished":
            echo(
                f"Warning: {run.name} has not finished, so this is its best model so far.", err=True
            )


def _answers(
    model: InferenceModel, group: Group, path: Path | None, spelled: Spelled
) -> Iterable[dict[str, Any]]:
    """A bad row of a file is answered in its place. A bad input in options is a mistake."""
    if path and not spelled:
        if not os.path.lexists(path):
            raise UsageError(f"There is no file {path}. {takes_text(model.predictor.takes)}")
        return model.answer(model.predictor.read(path), group)
    record = record_of(spelled, model.predictor.takes, path)
    [answer] = model.answer([model.request(record, files=True)], group)
    if error := answer.get("error"):
        raise UsageError(f"{error}\n{takes_text(model.predictor.takes)}")
    return [answer]


def _write(
    answers: Iterable[dict[str, Any]], model: InferenceModel, form: str, file: IO[bytes]
) -> None:
    from raytrain.data.writing import WRITERS

    if form != "lines":
        WRITERS[form](answers, model.predictor.gives, file)
        return
    terminal = file.isatty()
    for line in map(model.predictor.line, answers):
        file.write(f"{printable(line) if terminal else line}\n".encode(errors="replace"))
        file.flush()


@click.command(
    cls=WithFields,
    options_metavar="[OPTIONS] [--FIELD VALUE]...",
    short_help="Answer a file of inputs, or one input.",
)
@run_argument
@click.argument("source", metavar="[INPUT]", required=False, shell_complete=files)
@settings_argument
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    shell_complete=files,
    help="Write here, as its name says, like x.csv.",
)
@click.option("--format", "form", type=click.Choice(FORMATS), help="[default: by -o, or lines]")
@checkpoint_option
@workers_option
@storage_option
def predict(
    run: str,
    source: str | None,
    settings: tuple[str, ...],
    output: str | None,
    form: str | None,
    checkpoint: str,
    workers: int | None,
    spelled: Spelled,
) -> None:
    """Answer each input of a file (- is stdin), or one that is given as the model's fields.

    RUN may also be the folder of an export.

    \b
    raytrain predict translation-7f3a sentences.txt predict.beam=1
    raytrain predict recommendation-7f3a users.txt -o lists.csv --workers 2
    raytrain predict vqa-7f3a --video clip.mp4 --question "What moves?"
    """
    from raytrain.settings.resolve import parse_overrides

    if source and is_setting(source):
        settings = (source, *settings)
        source = None
    changes, form = parse_overrides(settings), _format(output, form)
    if output and source not in (None, "-") and _real(output) == _real(source or ""):
        raise UsageError(f"-o {output} would replace the input.")
    with _launcher(workers) as launcher, _output(output) as file, regular_file(source) as path:
        from raytrain.driver.ranks import ranks
        from raytrain.driver.reporter import Printer
        from raytrain.inference.model import SavedModel
        from raytrain.inference.predict import InferenceModel

        saved, named = SavedModel.find(run, changes, checkpoint), None if output == "-" else output
        with ranks(launcher, saved, Printer(quiet=True)) as group:
            model = InferenceModel(saved, device=group.device)
            del saved  # its copy of the weights
            _warn_if_unfinished(run, checkpoint)
            _write(_told(_answers(model, group, path, spelled), named), model, form, file)
    if named:
        echo(f"Wrote the answers to {named}.", err=True)


def _real(name: str) -> str:
    return os.path.realpath(os.path.expanduser(name))


@click.command()
@run_argument
@settings_argument
@click.option(
    "-o",
    "--output",
    metavar="DIR",
    shell_complete=files,
    help="The model's folder.  [default: RUN-model, or RUN-huggingface]",
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["mlflow", "huggingface"]),
    default="mlflow",
    show_default=True,
)
@click.option("--register", "name", metavar="NAME", help="Also put it in MLflow's registry.")
@checkpoint_option
@storage_option
@json_option
def export(
    run: str,
    settings: tuple[str, ...],
    output: str | None,
    form: str,
    name: str | None,
    checkpoint: str,
    as_json: bool,
) -> None:
    """Write a run's model as a self-contained MLflow model, or for Hugging Face's transformers.

    \b
    raytrain export vqa-7f3a -o model
    raytrain export translation-7f3a predict.beam=1 --register en-de
    raytrain export mine-7f3a --format huggingface
    """
    from raytrain.runs import home
    from raytrain.settings.resolve import parse_overrides

    found, changes = home.find(run), parse_overrides(settings)
    if output and "://" in output:
        raise UsageError("-o takes a folder on this machine. Copy it from there, or --register it.")
    if name is not None and form != "mlflow":
        raise UsageError(f"--register takes an MLflow model, and not --format {form}.")
    folder = Path(_real(output or f"{found.name}-{'model' if form == 'mlflow' else form}"))
    with stdout_reserved(as_json):
        from raytrain.driver.export import export as write
        from raytrain.search.ranking import best_run_of
        from raytrain.tracking import export as exporting
        from raytrain.tracking import sync

        if name is not None:
            exporting.check_name(name)
            sync.trusted_target(best_run_of(found))
        notes = write(found, folder, form, changes, checkpoint)
        _warn_if_unfinished(run, checkpoint)
        uri = exporting.register(found, folder, name) if name else None
    shown = shlex.quote(output or folder.name)
    lines = [
        f"Exported {found.name} to {folder}" + (f", and registered it as {uri}." if uri else ".")
    ]
    commands = [
        (f"mlflow models serve -m {shown} --env-manager local -p 5001", "answer over HTTP"),
        (f"raytrain predict {shown} INPUT", "answer a file"),
    ]
    if form == "huggingface":
        lines += [*notes, f"transformers loads it with from_pretrained({output or folder.name!r})."]
    else:
        lines += ["Next:", columns(commands, "  ")]
    echo("\n".join(lines), err=as_json)
    if as_json:
        about = {"run": found.name, "task": found.identity.task}
        echo_json(about | {"path": str(folder), "format": form, "registered": uri})


COMMANDS = (evaluate, predict, export)
