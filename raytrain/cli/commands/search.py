"""The commands that weigh settings against each other: tune and compare."""

import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from raytrain.cli import completion
from raytrain.cli import options as shared
from raytrain.cli.commands.model import launcher_for
from raytrain.cli.commands.runs import correct_record
from raytrain.cli.commands.train import report
from raytrain.cli.display.output import (
    columns,
    echo,
    json_option,
    printable,
    stdout_reserved,
    written,
)
from raytrain.errors import UsageError

if TYPE_CHECKING:
    from raytrain.runs.run import RunDir
    from raytrain.runs.terms import UnitTerms

COUNT = click.IntRange(1, 10_000)
FORMATS = {".md": "markdown", ".csv": "csv", ".tex": "latex", ".json": "json", ".txt": "table"}
PICTURES = ("png", "svg", "pdf")


@shared.anywhere
@click.command(short_help="Search for the best settings, and test the winner.")
@shared.settings_argument
@click.option(
    "--space",
    metavar="NAME|FILE",
    shell_complete=completion.files,
    help="What to search.  [default: the task's space]",
)
@shared.config_option
@click.option("--trials", type=COUNT, help="Points to try.  [default: 12 a cell of a grid]")
@click.option(
    "--time", "seconds", type=shared.seconds_in, metavar="TIME", help="A limit, like 45m or 2h."
)
@click.option(
    "--search",
    type=click.Choice(["optuna", "random", "grid"]),
    help="How points are chosen.  [default: optuna; under PBT, random]",
)
@click.option(
    "--scheduler",
    type=click.Choice(["none", "asha", "pbt"]),
    default="none",
    help="asha stops weak trials early; pbt has them take over from strong ones.",
)
@click.option("--interval", type=COUNT, help="Validations before the scheduler decides.")
@click.option("--seeds", type=click.IntRange(1, 1000), default=1, help="Runs of each point.")
@click.option("--test-all", is_flag=True, help="Test every finished trial, not only the winner.")
@click.option("--workers", type=COUNT, default=1, help="Workers of each trial.  [default: 1]")
@click.option("--parallel", type=COUNT, help="Trials at a time.  [default: as many as fit]")
@click.option("--name", help="Name of the search.  [default: made up]")
@shared.experiment_option
@shared.tag_option
@shared.detach_option
@json_option
@click.pass_obj
def tune(
    started: float,
    /,
    settings: tuple[str, ...],
    files: tuple[str, ...],
    space: str | None,
    search: str | None,
    name: str | None,
    experiment: str | None,
    tags: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> int:
    """Search for the settings with the best validation score, and test the winner.

    KEY=VALUE fixes a setting. KEY=KIND:A,B searches it, where KIND is uniform, loguniform, int,
    choice or grid. With any of those and no --space, nothing else is searched.

    \b
    raytrain tune
    raytrain tune task=vqa data.path=questions.csv --trials 30 --scheduler asha
    raytrain tune task=translation optim.lr=loguniform:1e-3,1e-2 model.dropout=choice:0.1,0.3
    """
    from raytrain.cli.display.leaderboard import Leaderboard
    from raytrain.search.request import gather
    from raytrain.settings.files import read_configs
    from raytrain.settings.resolve import parse_overrides

    given, tagged = parse_overrides(settings), shared.read_tags(tags)
    with stdout_reserved(as_json), Leaderboard(stderr=as_json) as board:
        request = gather(read_configs(files), space, given)
        from raytrain.driver.plan import Labels
        from raytrain.tuning import submit as tuning
        from raytrain.tuning.validate import Options

        labels = Labels(name, experiment, tagged)
        ended = tuning.tune(request, Options(search, **options), labels, board, started)
    return report(*ended, as_json)


def _test_again(run: "RunDir", changes: Mapping[str, Any]) -> "UnitTerms | None":
    from raytrain.cli.display.progress import Display

    with stdout_reserved(True), launcher_for(None) as launcher, Display(stderr=True) as display:
        from raytrain.driver.evaluate import terms_of_test

        return terms_of_test(launcher, display, run, changes)


@shared.anywhere
@click.command(short_help="Tabulate runs or searches, side by side.")
@click.argument(
    "names", nargs=-1, required=True, metavar="RUN...", shell_complete=completion.run_names
)
@click.option("--metric", "asked", multiple=True, help="A score to show.  [default: the monitor]")
@click.option("--rows", metavar="KEY", help="One row for each value: its best on validation.")
@click.option("--columns", "across", metavar="KEY", help="With --rows: a column for each value.")
@click.option(
    "--significance", is_flag=True, help="Intervals of the test scores, and a paired test."
)
@click.option(
    "--baseline",
    metavar="RUN",
    shell_complete=completion.run_names,
    help="What --significance tests against.  [default: the first tested row]",
)
@click.option(
    "--format",
    "form",
    type=click.Choice(sorted(FORMATS.values())),
    help="[default: table, or as -o's file ends]",
)
@click.option("--digits", type=click.IntRange(0, 15), default=4, help="Decimals.  [default: 4]")
@click.option(
    "--plot",
    metavar="FILE",
    shell_complete=completion.files,
    help="Draw the curves into a PNG, SVG or PDF file.",
)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    shell_complete=completion.files,
    help="Write the table here instead of printing.",
)
@json_option
def compare(
    names: tuple[str, ...],
    asked: tuple[str, ...],
    rows: str | None,
    across: str | None,
    form: str | None,
    digits: int,
    plot: str | None,
    output: str | None,
    as_json: bool,
    significance: bool = False,
    baseline: str | None = None,
) -> None:
    """Tabulate runs or searches: the settings that differ, and mean ± deviation over seeds.

    \b
    raytrain compare first second --plot curves.png
    raytrain compare first second --significance
    raytrain compare sweep --rows federated.algorithm --columns federated.heterogeneity -o table.tex
    """
    from raytrain.runs import home
    from raytrain.search.report import plots, tables
    from raytrain.search.report.compare import Comparison

    if as_json and form not in (None, "json"):
        raise UsageError(f"--json and --format {form} ask for different things.")
    if across and not rows:
        raise UsageError("--columns needs --rows.")
    if baseline and not significance:
        raise UsageError("--baseline needs --significance.")
    if plot and (picture := plot.rpartition(".")[2].lower()) not in PICTURES:
        raise UsageError(f"--plot needs a file that ends in .{', .'.join(PICTURES)}.")
    ending = os.path.splitext(output or "")[1].lower()  # noqa: PTH122 (any text that is typed)
    form = "json" if as_json else form or FORMATS.get(ending, "table")
    correct_record()
    against = home.find(baseline) if baseline else None
    comparison = Comparison([*map(home.find, names), *filter(None, [against])])
    metrics, keys = comparison.metrics(asked), comparison.choose(rows, across) if rows else []
    shown = [comparison.common(metrics)] if across else metrics
    if significance:
        from raytrain.search.report.significance import assess

        assess(comparison, shown, comparison.baselines(against, keys), _test_again)
    header, cells = (
        comparison.crossed(keys[0], keys[1], shown) if across else comparison.table(shown)
    )
    if form == "json":
        text = json.dumps(comparison.as_json(), indent=2) + "\n"
    elif form == "csv":
        text = tables.as_csv(header, cells)
    elif form == "table":
        text = columns(tables.as_plain(header, cells, digits)) + "\n"
    else:
        text = (tables.as_latex if form == "latex" else tables.as_markdown)(header, cells, digits)
    if plot:
        if not (curves := comparison.curves(metrics)):
            raise UsageError("--plot: these runs have no curves yet.")
        with written(plot) as file:
            file.write(plots.curves(curves, picture))
    with written(output) as file:
        file.write(printable(text).encode())
        file.flush()
    for warning in comparison.warnings:
        echo(f"Note: {warning}", err=True)


COMMANDS = (tune, compare)
