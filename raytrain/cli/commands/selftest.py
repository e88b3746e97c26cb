"""The command that checks and times the built-in tasks on this machine: selftest."""

from __future__ import annotations

import tempfile
import textwrap
import time
from contextlib import chdir, closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from raytrain.cli.display.output import duration, echo, echo_json, json_option

if TYPE_CHECKING:
    from raytrain.selftest.promises import Check
    from raytrain.selftest.speed import Speed
    from raytrain.selftest.suite import Suite

CHECK = "  {:16}{:15}{:9}{:9}{:9}{:9}{:12}{}"
SPEED = "  {:32}{:6}{:>10}{:>12}{:>11}{:>7}{:>11}{:>7}"
ERROR_LINES = 25


def _check_line(check: Check) -> str:
    marks = ("FAILED" if each == "failed" else each for each in check.promises.values())
    difference = "" if check.difference is None else f"{check.difference:.1e}"
    return CHECK.format(check.task, check.mode, *marks, difference, f"{check.tolerance:.0e}")


def _speed_line(speed: Speed) -> str:
    name = f"{speed.task}, {speed.model}"
    if not (speed.ok and speed.examples_per_s and speed.bare_examples_per_s):
        return f"  {name:32}{'FAILED' if speed.error else 'not run'}"
    rates = speed.examples_per_s, speed.bare_examples_per_s
    return SPEED.format(
        *(name, speed.precision, f"{speed.step_ms:,.1f}", *(f"{each:,.0f}" for each in rates)),
        f"{rates[0] / rates[1]:.2f}",
        *(f"{share:.1%}" for share in (speed.data_wait_share, speed.flop_utilisation)),
    )


def fit_to_paste(text: str, folder: str) -> str:
    """Keep the end of a command's output, without the folders that name the user."""
    first, *rest = text.replace(folder, "…").replace(f"{Path.home()}/", "~/").strip().splitlines()
    return "\n".join([first, *["…"] * (len(rest) > ERROR_LINES), *rest[-ERROR_LINES:]])


def _run(suite: Suite, folder: str, as_json: bool) -> dict[str, Any]:
    from raytrain.selftest import machine
    from raytrain.selftest.promises import PROMISES

    def say(text: str) -> None:
        echo(text, err=as_json)

    facts, checks, speeds = machine.describe(suite.gpus), [], []
    errors = [("GPUs", suite.gpus.problem)] if suite.gpus.problem else []
    say("\n".join(f"{name:10}{text}" for name, text in facts.items()))
    say(f"\nPromises, on {suite.groups()}:")
    say(CHECK.format("TASK", "PRECISION", *map(str.upper, PROMISES), "DIFFERENCE", "TOLERANCE"))
    with closing(suite.promises()) as results:
        for check in results:
            say(_check_line(check))
            check.errors = [fit_to_paste(each, folder) for each in check.errors]
            name = f"{check.task}, {check.mode}"
            errors += [(name, each) for each in check.errors]
            checks.append(asdict(check) | {"ok": check.ok})
    say("\nA step on one worker, beside a bare loop. MFU is of a large matrix product's rate here:")
    say(
        SPEED.format(
            "MODEL", "", "STEP, MS", "EXAMPLES/S", "BARE LOOP", "RATIO", "DATA WAIT", "MFU"
        )
    )
    for speed in suite.speeds():
        say(_speed_line(speed))
        if speed.error:
            speed.error = fit_to_paste(speed.error, folder)
            errors.append((f"{speed.task}, {speed.model}", speed.error))
        speeds.append(asdict(speed) | {"ok": speed.ok})
    for name, text in errors:
        say(f"\nFAILED {name}:\n{textwrap.indent(text, '  ')}")
    return {
        "ok": not errors and all(each["ok"] for each in (*checks, *speeds)),
        **{"machine": facts, "gpu_problem": suite.gpus.problem, "groups": suite.groups()},
        **{"checks": checks, "speeds": speeds},
    }


@click.command(short_help="Check and time the built-in tasks on this machine.")
@click.option("--quick", is_flag=True, help="Only each task's default precision, within 2 minutes.")
@json_option
@click.pass_obj
def selftest(started: float, quick: bool, as_json: bool) -> int:
    """Hold the built-in tasks to the promises on this machine's devices, and time them.

    It needs no data, network, Ray or MLflow, leaves nothing behind, and ends within 8 minutes.

    \b
    raytrain selftest --quick
    """
    from raytrain.testing.commands import start_server

    with tempfile.TemporaryDirectory(prefix="raytrain-selftest-") as folder, chdir(folder):
        start_server()
        from raytrain.selftest.suite import Suite

        report = _run(Suite(Path(folder), quick, started), folder, as_json)
    seconds, lines = time.time() - started, [*report["checks"], *report["speeds"]]
    passed = sum(each["ok"] for each in lines)
    result = "Passed" if report["ok"] else "FAILED"
    echo(f"\n{result}: {passed} of {len(lines)} lines are ok, in {duration(seconds)}.", err=as_json)
    if any("not run" in e.get("promises", {}).values() for e in lines) or any(
        not (each["ok"] or each["error"]) for each in report["speeds"]
    ):
        echo("What was not run did not fit into the time limit.", err=as_json)
    if as_json:
        echo_json(report | {"quick": quick, "seconds": round(seconds, 1)})
    return 0 if report["ok"] else 1


COMMANDS = (selftest,)
