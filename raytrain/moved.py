"""The one list of modules and names that have moved since a release. The old ones still import.

Runs keep their task's code and exports name a module, so those must go on working as written.
"""

import pkgutil
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

MODULES = {
    ("", "settings"): "resolve configs=files registry taskfile",
    ("", "storage"): "s3",
    ("", "system"): "processes=subprocess memory",
    (
        "cli",
        "cli.commands",
    ): "asking=predict_input cluster deploy manage=runs new search tools=tasks train use=model",
    ("cli", "cli.display"): "display=progress leaderboard output reference",
    ("cli", "cli.remote"): "remote=client parcel=request",
    ("data", "storage"): "fetch=download cache",
    (
        "engine",
        "engine",
    ): (
        "accord=sync assessor=evaluator loop=trainer progress=state preparing=prepare "
        "norms=buffer_sync"
    ),
    ("engine", "engine.checkpoint"): "saver=checkpointer best=average initial=init",
    ("engine", "engine.monitor"): "meter=metrics stragglers failures bandwidth reports",
    ("engine", "engine.optim"): "optimiser=optimizer schedule=scheduler",
    ("engine", "inference"): "saved=model inference=predict served=serving",
    ("engine", "nn"): "dropout largest=topk",
    (
        "launch",
        "driver",
    ): "driver=submit resume scoring=evaluate doctor supervisor diagnosis=watchdog",
    ("launch", "launch"): "crew=base team=local",
    ("launch", "launch.cluster"): "jobs nodes preflight=capacity probe frames=log_stream staging",
    (
        "launch",
        "launch.ray",
    ): (
        "local_ray=launcher private_ray=connection link nested ray_host=host cluster_host "
        "ray_worker=worker loopback=env fork_server fork_client cluster=on_cluster"
    ),
    ("launch", "system"): "spinning=openmp",
    (
        "launch",
        "tuning",
    ): "vetting=validate tuning=submit trial tune_host=tuner tune_actor=trainable",
    ("runs", "storage"): "folder=local bucket=s3_folder segments root=paths",
    ("search", "search"): "agenda=scheduler points=sampler population=pbt",
    ("search", "search.report"): "chronicle=reporter comparison=compare plots tables",
    (
        "tasks.federated",
        "tasks.federated.data",
    ): "data=dataset encode newdata partition schema splitting words draws readers",
    (
        "tasks.federated",
        "tasks.federated.training",
    ): "algorithms dealing=assignment gradients round sampling server variates",
    (
        "tasks.federated.readers",
        "tasks.federated.data.readers",
    ): "cifar folders glove idx leaf listing locate sentiment140 snli source table unlabelled",
    ("tasks.recommendation", "tasks.recommendation"): "account=report",
    (
        "tasks.recommendation",
        "tasks.recommendation.data",
    ): (
        "build catalogue examples=dataset filters histories interactions lists negatives newdata "
        "requests roles=schema sources splits values"
    ),
    ("tasks.recommendation", "tasks.recommendation.evaluation"): "evaluation=evaluate ranking",
    (
        "tasks.recommendation",
        "tasks.recommendation.models.base",
    ): "recommender factors sequential dots",
    ("tasks.translation", "tasks.translation"): "translate=predictor",
    (
        "tasks.translation",
        "tasks.translation.data",
    ): (
        "batches data=dataset encode holdout languages locate newdata requests text vocabulary "
        "formats"
    ),
    ("tasks.translation", "tasks.translation.models"): "search=beam_search hub",
    (
        "tasks.translation.formats",
        "tasks.translation.data.formats",
    ): "aligned delimited part records tmx",
    (
        "tasks.vqa",
        "tasks.vqa.data",
    ): (
        "columns data=dataset encode features frames heads locate media questions sampling "
        "sources tokens usable vocabulary words"
    ),
    ("tasks.vqa", "tasks.vqa.models"): "backbones encoders fetch fusion model=lrce pretrained swin",
}
"""From a package to a package: modules, as `name` or `old=new`."""
NAMES = {
    "engine.evaluate": "Portion=SplitView",
    "engine.inference": "Trained=InferenceModel",
    "engine.largest": "largest=topk",
    "engine.loading": "ahead=prefetch",
    "engine.plan": "Slice=MicroBatch",
    "engine.saved": "Saved=SavedModel",
}
"""Of an old module: `old=new`, where `new` is a name in its new place, or `module:name`."""


def _pairs(text: str) -> dict[str, str]:
    return {old: new or old for old, _, new in (each.partition("=") for each in text.split())}


PLACES = {
    f"raytrain.{source}.{old}".replace("..", "."): f"raytrain.{target}.{new}"
    for (source, target), modules in MODULES.items()
    for old, new in _pairs(modules).items()
}


def _old_name(module: str, name: str) -> Any:
    if not (new := _pairs(NAMES.get(module.removeprefix("raytrain."), "")).get(name)):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    place = "raytrain." if ":" in new else f"{PLACES.get(module, module)}:"
    return pkgutil.resolve_name(place + new)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        else:
            moved = vars(import_module(PLACES[self.name]))
            vars(module).update({k: v for k, v in moved.items() if not k.startswith("__")})
        vars(module)["__getattr__"] = partial(_old_name, self.name)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not (path and name.startswith("raytrain.")):
            return None
        if name not in PLACES and name.removeprefix("raytrain.") not in NAMES:
            return None
        if (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _Loader(name, spec.origin)
            return spec
        spec = ModuleSpec(name, _Loader(name, ""))
        spec.submodule_search_locations = [name]  # it may have been a package
        return spec


sys.meta_path.insert(0, _Finder())
