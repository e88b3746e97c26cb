"""The command that uses a trained model: predict."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from raytrain.cli.options import settings_argument
from raytrain.cli.output import echo, printable, written
from raytrain.errors import UsageError

ERRORS_SHOWN = 20


@contextmanager
def _input(name: str) -> Iterator[Path]:
    """Yield a regular file. A pipe is copied to one, since readers look at a file's start twice."""
    path = Path(os.path.expanduser(name))
    if name != "-" and not (os.path.exists(path) and (path.is_fifo() or path.is_char_device())):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "input")
        with click.open_file(name, "rb") as source, copy.open("wb") as file:
            shutil.copyfileobj(source, file)
        try:
            yield copy
        except UsageError as error:
            shown = "standard input" if name == "-" else name
            raise UsageError(str(error).replace(str(copy), shown)) from None


@click.command()
@click.argument("run")
@click.argument("source", metavar="INPUT")
@settings_argument
@click.option("-o", "--output", metavar="FILE", help="Write the lines here instead of printing.")
def predict(run: str, source: str, settings: tuple[str, ...], output: str | None) -> int:
    """Print one line for each input of a file (- is stdin), from a run's best model.

    \b
    raytrain predict translation-7f3a sentences.txt predict.beam=1
    raytrain predict recommendation-7f3a users.txt -o lists.jsonl
    """
    from raytrain.resolve import parse_overrides
    from raytrain.runs import home
    from raytrain.search.ranking import standing_for

    found, changes = standing_for(home.find(run)), parse_overrides(settings)
    if output and source != "-" and os.path.realpath(output) == os.path.realpath(source):
        raise UsageError(f"-o {output} would replace the input.")
    failed = 0
    with written(output) as file, _input(source) as path:
        from raytrain.engine.inference import Trained

        trained, terminal = Trained(found, changes), file.isatty()
        for number, answer in enumerate(trained.answers(path), 1):
            line = trained.predictor.line(answer)
            file.write(f"{printable(line) if terminal else line}\n".encode(errors="replace"))
            file.flush()
            if problem := answer.get("error") or answer.get("warning"):
                failed += 1
                if failed <= ERRORS_SHOWN:
                    echo(f"Warning: input {number:,}: {problem}", err=True)
    if failed > ERRORS_SHOWN:
        echo(f"Warning: {failed - ERRORS_SHOWN:,} more inputs had problems.", err=True)
    return 0


COMMANDS = (predict,)
