"""The commands that use a trained model: evaluate, predict and export."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from raytrain.cli.commands.predict_input import WithFields, is_setting, regular_file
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
from raytrain.cli.options import address_option, run_argument, settings_argument, storage_option
from raytrain.errors import RaytrainError, UsageError
from raytrain.inference.spelled import Spelled
from raytrain.launch.cluster import log_stream

if TYPE_CHECKING:
    from raytrain.driver.predict import Query
    from raytrain.launch.cluster.uploads import UserFile
    from raytrain.launch.local import LocalLauncher

FORMATS = ("lines", "jsonl", "json", "csv", "tsv", "parquet")
SUFFIXES = {"ndjson": "jsonl", "pq": "parquet", **{name: name for name in FORMATS}}
UNWRITABLE = ("xlsx", "xls", "ods", "gz", "zip")

workers_option = click.option(
    "--workers", type=click.IntRange(1), help="Number of workers.  [default: 1]"
)
checkpoint_option = click.option(
    "--checkpoint", default="best", show_default=True, metavar="best|last|STEP"
)


def launcher_for(workers: int | None) -> closing[LocalLauncher]:
    """Under torchrun, only rank 0 comes back from here."""
    from raytrain.driver.ranks import inference_launcher

    with stdout_reserved(True):  # stdout is for rank 0's answers
        return closing(inference_launcher(workers))


def _opens_here(reference: str) -> bool:
    from raytrain.runs import exports, home

    try:
        return exports.is_export(reference) or bool(home.find(reference))
    except (RaytrainError, OSError):
        return False


def _cluster_for(reference: str, address: str | None) -> str | None:
    """Return the cluster to run on. RAYTRAIN_ADDRESS counts only for a model that is not here."""
    from raytrain.launch.resources import under_torchrun

    source = click.get_current_context().get_parameter_source("address")
    if not address or source is not ParameterSource.ENVIRONMENT:
        if address and under_torchrun():
            raise UsageError("Under torchrun its ranks are the workers. Leave out --address.")
        return address
    if under_torchrun():
        return None
    if not _opens_here(reference):
        return address
    echo(
        f"{reference} opens from this machine, so this runs here although RAYTRAIN_ADDRESS is set. "
        "For the cluster, give --address.",
        err=True,
    )
    return None


def _values() -> dict[str, Any]:
    """Return what the command gets on the head, where `remote/inference.py` adds its last ones."""
    return click.get_current_context().params | {"address": None}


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
@address_option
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
    address: str | None = None,
    users: Mapping[str, UserFile] = {},
) -> int:
    """Score a run's checkpoint on a split or on new data. The run stays as it is.

    \b
    raytrain evaluate vqa-7f3a --split val --checkpoint last
    raytrain evaluate translation-7f3a --data news.tsv decode.beam=1 --workers 2
    raytrain evaluate vqa-7f3a --workers 8 --address http://head:8265
    """
    from raytrain.cli.display.progress import Display
    from raytrain.runs import home
    from raytrain.settings.resolve import parse_overrides

    changes = parse_overrides(settings)
    if address := _cluster_for(run, address):
        from raytrain.cli.remote import inference

        return inference.evaluate(_values(), address)
    found = home.find(run)
    with (
        stdout_reserved(as_json),
        nullcontext() if log_stream.inside() else launcher_for(workers) as launcher,
        Display(stderr=True) as display,
    ):
        from raytrain.driver import evaluate as driver

        choice = driver.Choice(split, data, checkpoint, changes)
        if launcher:
            summary = driver.evaluate(found, choice, launcher, display, started)
        else:
            from raytrain.driver import on_cluster

            summary = on_cluster.evaluate(found, choice, workers or 1, users, display, started)
    echo(_scores_text(summary), err=as_json)
    if as_json:
        echo_json(summary)
    return 0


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
@address_option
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
    address: str | None = None,
    users: Mapping[str, UserFile] = {},
    probe: str | None = None,
    terminal: bool = False,
) -> int:
    """Answer each input of a file (- is stdin), or one that is given as the model's fields.

    RUN may also be the folder of an export.

    \b
    raytrain predict translation-7f3a sentences.txt predict.beam=1
    raytrain predict recommendation-7f3a users.txt -o lists.csv --workers 2
    raytrain predict vqa-7f3a --video clip.mp4 --question "What moves?"
    raytrain predict en-de s3://lab/news.en -o s3://lab/news.de --address http://head:8265
    """
    from raytrain.cli.display.progress import Display
    from raytrain.settings.resolve import parse_overrides

    if source and is_setting(source):
        settings = (source, *settings)
        source = None
    changes, form = parse_overrides(settings), _format(output, form)
    if output and source not in (None, "-") and _real(output) == _real(source or ""):
        raise UsageError(f"-o {output} would replace the input.")
    named = None if output == "-" else output

    def query(terminal: bool) -> Query:
        from raytrain.driver.predict import Query

        escape = printable if terminal else str
        return Query(run, checkpoint, changes, spelled, form, escape, counted=bool(named))

    if address := _cluster_for(run, address):
        from raytrain.cli.remote import inference

        given = {"source": source, "settings": settings, "form": form}
        return inference.predict(_values() | given, address)
    if log_stream.inside():
        from raytrain.cli.remote.answers import destination
        from raytrain.driver import on_cluster

        with destination(output, probe) as file, Display(stderr=True) as display:
            on_cluster.predict(query(terminal), source, workers or 1, users, display, file)
        return 0
    with (
        launcher_for(workers) as launcher,
        _output(output) as file,
        regular_file(source) as path,
        Display(stderr=True) as display,
    ):
        from raytrain.driver import predict as driver

        driver.predict(query(file.isatty()), path, launcher, display, file)
    if named:
        echo(f"Wrote the answers to {named}.", err=True)
    return 0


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
    help="The model's folder.  [default: RUN-model, or RUN-FORMAT]",
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["mlflow", "huggingface", "ctranslate2"]),
    default="mlflow",
    show_default=True,
)
@click.option(
    "--quantization",
    type=click.Choice(["int8", "float16", "bfloat16"]),
    help="ctranslate2: store the weights so.  [default: as trained]",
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
    quantization: str | None,
    name: str | None,
    checkpoint: str,
    as_json: bool,
) -> None:
    """Write a run's model for MLflow, Hugging Face or CTranslate2.

    \b
    raytrain export vqa-7f3a -o model
    raytrain export translation-7f3a predict.beam=1 --register en-de
    raytrain export mine-7f3a --format huggingface
    raytrain export translation-7f3a --format ctranslate2 --quantization int8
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
        from raytrain.driver.predict import unfinished
        from raytrain.search.ranking import best_run_of
        from raytrain.tracking import export as exporting
        from raytrain.tracking import sync

        if name is not None:
            exporting.check_name(name)
            sync.trusted_target(best_run_of(found))
        notes = write(found, folder, form, changes, checkpoint, quantization)
        if warning := unfinished(run, checkpoint):
            echo(f"Warning: {warning}", err=True)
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
    elif form == "ctranslate2":
        lines += [
            *notes,
            "Its raytrain.json has the options that decode as this run does.",
        ]
    else:
        lines += ["Next:", columns(commands, "  ")]
    echo("\n".join(lines), err=as_json)
    if as_json:
        about = {"run": found.name, "task": found.identity.task}
        echo_json(about | {"path": str(folder), "format": form, "registered": uri})


COMMANDS = (evaluate, predict, export)
