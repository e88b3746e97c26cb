"""From what a user asked to search to a checked plan. Every check comes before the first write."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from raytrain.config import Config, values
from raytrain.driver.plan import Labels, RunPlan, plan_new_run, plan_run
from raytrain.driver.reporter import Reporter
from raytrain.errors import UsageError
from raytrain.launch.resources import Resources, count
from raytrain.search.record import MAX_TRIALS, Spec
from raytrain.search.request import Request
from raytrain.search.sampler import gridded, next_point, size
from raytrain.search.space import Dimension, Params, shown
from raytrain.settings import registry
from raytrain.settings.until import why_fixed

USUAL_POINTS = 12
COMPANIONS = 24
"""Points in whose company a value is tried. It has to be valid in one."""
UNSEARCHABLE = ("task", "train.monitor", "train.mode", "train.device", "train.threads")
SPLITTING = ("data.seed", "data.val", "data.test", "train.overfit")
"""A search over these would find the easiest validation split. A grid may tabulate them."""


@dataclass(frozen=True)
class Options:
    method: str | None = None
    scheduler: str = "none"
    trials: int | None = None
    seconds: float | None = None
    seeds: int = 1
    interval: int | None = None
    parallel: int | None = None
    test_all: bool = False
    workers: int = 1


def _companions(request: Request) -> list[Params]:
    anywhere = {
        key: replace(each, kind="choice") if each.listed else each
        for key, each in request.space.items()
    }
    points: list[Params] = []
    for _ in range(int(min(COMPANIONS, size(anywhere)))):
        points.append(next_point(anywhere, "random", 0, points, {}))
    return points


def _valid(request: Request, points: list[Params]) -> tuple[Params, Config]:
    """Return the first of the points that is valid, or raise the first one's error."""
    errors = []
    for point in points:
        try:
            return point, registry.configure(request.fixed | point).config
        except UsageError as error:
            errors.append(error)
    raise errors[0]


def _typed(request: Request, key: str, companions: list[Params]) -> Dimension:
    """Check a dimension's options or ends, and give them the type of their setting."""
    dimension, typed = request.space[key], []
    for value in dimension.values:
        config = _valid(request, [point | {key: value} for point in companions])[1]
        typed.append(values(config).get(key))
    told = f"{key}={dimension}"
    if dimension.listed:
        if twice := [each for place, each in enumerate(typed) if each in typed[:place]]:
            raise UsageError(f"{told} has {shown(twice[0])} twice.")
        return replace(dimension, values=tuple(typed))
    if not all(type(each) in (int, float) or each == "none" for each in typed):
        raise UsageError(f"{told}: this setting is not a number. List its values with choice.")
    if dimension.kind != "int" and any(type(each) is int for each in typed):
        raise UsageError(f"{told}: this setting is a whole number. Use int or choice.")
    return dimension


def _frozen_in_pbt(
    request: Request, first: RunPlan, resources: Resources, reporter: Reporter
) -> Iterator[tuple[str, str]]:
    """Yield the searched keys that a trial cannot change as it runs, with the reason."""
    usual = first.outline()
    for key, dimension in request.space.items():
        if not all(type(each) in (int, float) for each in dimension.values):
            yield key, "is not a number"
        elif reason := why_fixed(key, dimension.values[0]):
            yield key, reason
        elif any(
            plan_run(registry.amend(first.task, {key: each}), resources, reporter).outline()
            != usual
            for each in (min(dimension.values), max(dimension.values))
        ):
            yield key, "shapes the model or the steps"


def _method(request: Request, options: Options) -> str:
    space, pbt = request.space, options.scheduler == "pbt"
    if pbt and (options.method == "optuna" or options.seeds > 1):
        raise UsageError(
            "--scheduler pbt starts all its trials together and copies between them, so it goes "
            "with neither --search optuna nor --seeds."
        )
    if options.interval and options.scheduler == "none":
        raise UsageError("--interval needs --scheduler asha or pbt.")
    if "seed" in space and options.seeds > 1:
        raise UsageError("seed is searched, and --seeds would set it too. Use one of them.")
    endless = [key for key, each in space.items() if each.size == math.inf]
    if options.method == "grid" and endless:
        raise UsageError(
            f"--search grid needs listed values, and {endless[0]} is {space[endless[0]]}. "
            f"List some, like {endless[0]}=grid:A,B,C, or fix it."
        )
    if all(each.kind == "grid" for each in space.values()):
        return "grid"
    return options.method or ("random" if pbt else "optuna")


def count_points(spec: Spec, asked: int | None, reporter: Reporter) -> int:
    """Return how many points to draw: whole rounds of the grid, unless a number is asked for."""
    cells, most = int(size(gridded(spec.space, spec.method))), size(spec.space)
    points = asked or cells * USUAL_POINTS
    if points > most and not (asked and spec.scheduler == "pbt"):
        points = int(most)
        if asked:
            reporter.say(f"The space has only {count(points, 'point')}.", "warning")
    if points * len(spec.seeds) > MAX_TRIALS:
        raise UsageError(
            f"That is {points * len(spec.seeds):,} trials, and the limit is {MAX_TRIALS:,}. "
            "Give a lower --trials."
        )
    if points < cells:
        reporter.say(
            f"--trials {points} leaves out some of the grid's {cells:,} points.", "warning"
        )
    if points < 2 and spec.scheduler == "pbt":
        raise UsageError("--scheduler pbt needs at least two trials.")
    return points


def _interval(options: Options, first: RunPlan) -> int:
    plan = first.batches
    planned = math.ceil(plan.steps / plan.in_steps(plan.config.train.eval_every))
    interval = options.interval or max(
        1, min(5, planned // (5 if options.scheduler == "pbt" else 9))
    )
    if options.scheduler != "none" and interval >= planned:
        raise UsageError(
            f"--scheduler {options.scheduler} would first decide after "
            f"{count(interval, 'validation')}, and a trial has only {planned:,}. Lower "
            "train.eval_every, or train for longer."
        )
    return interval


def _one_trial(
    request: Request,
    options: Options,
    labels: Labels,
    resources: Resources,
    reporter: Reporter,
) -> RunPlan:
    """Check the space and one of its points. What PBT cannot change leaves the request."""
    if fixed := [key for key in request.space if key in UNSEARCHABLE]:
        raise UsageError(f"{fixed[0]} cannot be searched: all trials must share it.")
    for key in SPLITTING:
        if key in request.space and request.space[key].kind != "grid":
            raise UsageError(f"{key} changes what trials are scored on. Fix it, or use a grid.")
    companions = _companions(request)
    request.space = {key: _typed(request, key, companions) for key in request.space}
    _method(request, options)
    choices = [value for each in request.space.values() for value in each.values]
    task = registry.configure(request.fixed | _valid(request, companions)[0], None, choices)
    first = plan_new_run(task, labels, resources, reporter)
    if not first.examples()["val"]:
        raise UsageError("A search chooses by validation data, and there is none. Set data.val.")
    if options.scheduler == "pbt":
        for key, reason in list(_frozen_in_pbt(request, first, resources, reporter)):
            if key not in request.suggested or len(request.space) == 1:
                raise UsageError(
                    f"PBT changes settings as a trial runs, and {key} {reason}. Fix it."
                )
            request.leave_out(key)
            request.notes.append(f"PBT leaves {key} out: it {reason}.")
        point = _valid(request, _companions(request))[0]
        task = registry.configure(request.fixed | point, None, choices)
        first = plan_new_run(task, labels, resources, reporter)
    return first


def validate_search(
    request: Request,
    options: Options,
    labels: Labels,
    resources: Resources,
    reporter: Reporter,
) -> tuple[Spec, RunPlan]:
    """Return the search's spec, and one trial's plan, whose data is now prepared."""
    first = _one_trial(request, options, labels, resources, reporter)
    config = first.task.config
    resolved, train = values(config), config.train
    kept = [key for key in (*request.fixed, "train.monitor", "train.mode") if key in resolved]
    spec = Spec(
        fixed={key: resolved[key] for key in kept if key != "seed"},
        space=request.space,
        source=request.source,
        method=_method(request, options),
        scheduler=options.scheduler,
        points=0,
        seconds=options.seconds,
        seeds=tuple(range(config.seed, config.seed + options.seeds)),
        interval=_interval(options, first),
        objective=train.monitor,
        mode=train.mode,
        workers=resources.asked,
        parallel=options.parallel,
        test_all=options.test_all,
    )
    # With only a time limit, the search runs until then.
    endless = options.seconds and not options.trials and options.scheduler != "pbt"
    asked = int(min(MAX_TRIALS // options.seeds, size(spec.space))) if endless else options.trials
    points = count_points(spec, asked, reporter)
    # Recorded, so that `submit --config` on the winner adds in the same order.
    room = (
        resources.gpus() // resources.workers
        if first.placement.device == "cuda"
        else resources.cores()
    )
    busy = resources.workers * min(points * options.seeds, options.parallel or room)
    threads = {"train.threads": train.threads or resources.threads_each(busy)}
    return replace(spec, points=points, fixed=spec.fixed | threads), first
